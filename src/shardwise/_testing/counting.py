"""Counting the work of eager code. Unlike times, counts do not depend on the machine or its load."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import Tensor

from shardwise._torch.dispatcher import Op, schema_of, tree_leaves
from shardwise._torch.hollow import TorchDispatchMode

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NO_WORK = ("empty", "_unsafe_view", "resize_", "set_")


class Kernels(TorchDispatchMode):
    """`with Kernels() as kernels:` counts the ops on plain tensors, without views and allocations."""

    unseen = True

    def __init__(self) -> None:
        super().__init__()
        self.names: Counter[str] = Counter()
        self.bytes = 0
        """Read and written, if each kernel makes one pass over its operands and results."""

    @property
    def count(self) -> int:
        return self.names.total()

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        if op.namespace in ("aten", "shardwise") and not op.is_view and not any(word in name for word in _NO_WORK):
            self.names[name] += 1
            self.bytes += sum(map(_bytes_touched, tree_leaves((_inputs(op, args, kwargs or {}), result))))
        return result


def _inputs(op: Op, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    outputs = {argument.name for argument in schema_of(op).arguments if argument.is_out}
    replaces = op.overloadpacket.__name__ in ("copy_", "fill_", "zero_")
    return [*args[replaces:], *(value for name, value in kwargs.items() if name not in outputs)]


def _bytes_touched(x: Any) -> int:
    """An expanded tensor is read once."""
    return min(x.nbytes, x.untyped_storage().nbytes()) if type(x) is Tensor else getattr(x, "nbytes", 0)


@contextmanager
def python_calls() -> Iterator[Counter[str]]:
    """Counts this thread's calls of shardwise's own functions, by name."""
    calls: Counter[str] = Counter()

    def note(frame: FrameType, event: str, _: Any) -> None:
        code = frame.f_code
        # Python 3.12 inlines comprehensions, so they do not count on any version.
        if event == "call" and code.co_filename.startswith(_PACKAGE) and not code.co_name.endswith("comp>"):
            calls[code.co_qualname] += 1

    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(None)
        del calls[python_calls.__qualname__]
