"""Whose code a frame of the Python stack runs, so that messages can name the user's line."""

import os
import sysconfig
from functools import cache
from types import FrameType

import torch

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_PYTHON = sysconfig.get_path("stdlib") + os.sep
_TYPED = ("<stdin", "<string", "<ipython", "<python-input", "<doctest", "<console")
"""The file names of code that the user has typed in."""


@cache
def owner_of(filename: str) -> str:
    """Either "user", "python", or the library and the path within it, such as "shardwise/_collectives/halo.py"."""
    if filename.startswith(_OURS) and not filename.startswith(f"{_OURS}_demo"):
        return "shardwise/" + filename.removeprefix(_OURS).replace(os.sep, "/")
    if filename.startswith(_TORCH):
        return "torch/" + filename.removeprefix(_TORCH).replace(os.sep, "/")
    cache_folder = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or "torchinductor_"
    if (filename.startswith("<") and not filename.startswith(_TYPED)) or cache_folder in filename:
        return "python" if filename.startswith("<frozen") else "torch/_inductor/generated"
    return "python" if filename.startswith(_PYTHON) and "-packages" not in filename else "user"


def user_line(frame: FrameType | None) -> tuple[str, int]:
    """The file and line of the innermost code of the user's, from `frame` outwards. The file is empty without any."""
    while frame is not None and owner_of(frame.f_code.co_filename) != "user":
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)


def place_of(frame: FrameType | None) -> str:
    """The same as "file:line"."""
    file, line = user_line(frame)
    return f"{file}:{line}" if file else "an unknown line"
