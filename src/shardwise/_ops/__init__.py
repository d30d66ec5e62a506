"""What shardwise knows about torch's ops, one file per family. Importing this fills the tables."""

from importlib import import_module
from pkgutil import iter_modules

from shardwise._tensor.dispatch import intercept_ops

for _family in iter_modules(__path__):
    import_module(f"{__name__}.{_family.name}")
intercept_ops()
