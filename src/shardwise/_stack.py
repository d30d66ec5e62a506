"""Reads the Python stack, so that messages can name the user's line and the model that is running."""

import os
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from types import FrameType

import torch
from torch import nn

from shardwise._torch.modules import MODULE_CODE

_OURS = os.path.dirname(__file__) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_PYTHON = sysconfig.get_path("stdlib") + os.sep
_TYPED = ("<stdin", "<string", "<ipython", "<python-input", "<doctest", "<console")
"""These start the file names of code that the user has typed in."""


@cache
def owner_of(filename: str) -> str:
    """Return whose code a file holds: "user", "python", or a path such as "shardwise/_collectives/halo.py".

    Only shardwise and torch get a path. Every other library counts as the user's code.
    """
    if filename.startswith(_OURS) and not filename.startswith(f"{_OURS}_demo"):
        return "shardwise/" + filename.removeprefix(_OURS).replace(os.sep, "/")
    if filename.startswith(_TORCH):
        return "torch/" + filename.removeprefix(_TORCH).replace(os.sep, "/")
    cache_folder = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or "torchinductor_"
    if (filename.startswith("<") and not filename.startswith(_TYPED)) or cache_folder in filename:
        return "python" if filename.startswith("<frozen") else "torch/_inductor/generated"
    return "python" if filename.startswith(_PYTHON) and "-packages" not in filename else "user"


def frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield `frame` and its callers, from the innermost outwards."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def user_line(frame: FrameType | None) -> tuple[str, int]:
    """Return the file and line of the user's innermost code from `frame` outwards, or ("", 0) if there is none."""
    while frame is not None and owner_of(frame.f_code.co_filename) != "user":
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)


def place_of(frame: FrameType | None) -> str:
    """Return the result of `user_line` as "file:line"."""
    file, line = user_line(frame)
    return f"{file}:{line}" if file else "an unknown line"


def outermost_module() -> nn.Module | None:
    """Return the outermost module of which any method is running, such as `forward` or `generate`."""
    methods = [frame for frame in frames(sys._getframe(1)) if frame.f_code.co_varnames[:1] == ("self",)]
    owners = (frame.f_locals.get("self") for frame in reversed(methods))
    return next((owner for owner in owners if isinstance(owner, nn.Module)), None)


def outermost_module_call() -> FrameType | None:
    """Return the frame of the outermost `module(...)` call, which identifies one forward pass of the model."""
    calls = [frame for frame in frames(sys._getframe(1)) if frame.f_code is MODULE_CODE]
    return calls[-1] if calls else None
