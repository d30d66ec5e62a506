"""The optional libraries: telling their objects apart without importing them, and importing them on use."""

from importlib import import_module
from types import ModuleType
from typing import Any


def is_from(library: str, array: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == library for kind in type(array).__mro__)


def library(name: str, extra: str) -> ModuleType:
    """Import a library, or say which extra of shardwise installs it."""
    try:
        return import_module(name)
    except ImportError as error:
        raise ImportError(f'this file needs {name}. Install it with: pip install "shardwise[{extra}]"') from error


def from_xarray(module: str) -> ModuleType:
    """Import a module of xarray, which the extra of each format installs."""
    return library(f"xarray.{module}", "netcdf")
