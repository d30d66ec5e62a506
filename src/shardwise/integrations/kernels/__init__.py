"""The tables of rules for kernel libraries, one module each. They name the kernels, and import no library."""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__, f"{__name__}."):
    import_module(_module.name)
