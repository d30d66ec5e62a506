"""Torch's stack of function modes."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.overrides import _get_current_function_mode, _pop_mode_temporarily


def without_innermost(kind: type) -> AbstractContextManager[Any]:
    """Turn the innermost function mode off if it is of this `kind`. Other modes and subclasses go on working."""
    return _pop_mode_temporarily() if type(_get_current_function_mode()) is kind else nullcontext()
