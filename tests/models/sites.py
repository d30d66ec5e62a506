"""Naming the line of a model at which something happened."""

import re
from pathlib import Path

_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_ERROR = re.compile(r"^[\w.]+(?:Error|Exception|Unsupported|Failed|Node|Exit)\w*\b.*", re.MULTILINE)
_ROOT = f"{Path(__file__).parents[2]}/"


def short(site: str) -> str:
    """A path from its package on, which is the same on every machine."""
    return site.rpartition("-packages/")[2].removeprefix(_ROOT)


def headline(traceback: str) -> str:
    """The last error of a traceback, and the innermost line of the model that it shows."""
    errors = _ERROR.findall(traceback) or traceback.strip().splitlines()[-1:]
    sites = [short(f"{file}:{line}") for file, line in _FRAME.findall(traceback)]
    sites = [
        site for site in sites if not site.startswith(("torch/", "shardwise/", "src/", "numpy/", "sympy/", "/", "<"))
    ]
    return errors[-1][:300] + (f" (at {sites[-1]})" if sites else "")
