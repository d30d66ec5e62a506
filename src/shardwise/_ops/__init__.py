"""What shardwise knows about torch's ops, one package per family. Importing this fills the registry."""

from importlib import import_module
from pkgutil import walk_packages

from shardwise._dispatch.dispatch import intercept_ops

for _module in walk_packages(__path__, f"{__name__}."):
    import_module(_module.name)
intercept_ops()
