"""Counting the work of eager code. Unlike times, counts do not depend on the machine or its load."""

import gc
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import shardwise
from shardwise._comm import call_log
from shardwise._tensor.deferred import Deferred
from shardwise._torch.dispatcher import OpOverload, TorchDispatchMode, disable_current_modes, tree_leaves
from shardwise._torch.distributed import fake_world
from shardwise.testing._costs import does_work

_PACKAGE = os.path.dirname(shardwise.__file__) + os.sep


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

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is Deferred or hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented
        result = op(*args, **(kwargs or {}))
        if does_work(op):
            self.names[op.overloadpacket.__name__] += 1
            self.bytes += sum(map(_bytes_touched, tree_leaves((_inputs(op, args, kwargs or {}), result))))
        return result


def _inputs(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    outputs = {argument.name for argument in op._schema.arguments if argument.is_out}
    name = op.overloadpacket.__name__
    first_is_unread = name in ("copy_", "fill_", "zero_") or name.startswith("new_") or name.endswith("_like")
    return [*args[first_is_unread:], *(value for key, value in kwargs.items() if key not in outputs)]


def _bytes_touched(x: Any) -> int:
    """An expanded tensor is read once."""
    return min(x.nbytes, x.untyped_storage().nbytes()) if type(x) is Tensor else getattr(x, "nbytes", 0)


@contextmanager
def python_calls() -> Iterator[Counter[str]]:
    """Counts this thread's calls of shardwise's own functions, by name.

    The review of a call log is left out, since it falls on one collective in 256, whichever op makes that.
    """
    calls: Counter[str] = Counter()

    def note(frame: FrameType, event: str, _: Any) -> None:
        code = frame.f_code
        # Python 3.12 inlines comprehensions, so they do not count on any version.
        if event == "call" and code.co_filename.startswith(_PACKAGE) and not code.co_name.endswith("comp>"):
            calls[code.co_qualname] += 1

    gc.disable()  # it would run the destructors of earlier work
    try:
        with patch.object(call_log, "REVIEWERS", []):
            sys.setprofile(note)
            yield calls
    finally:
        sys.setprofile(None)
        gc.enable()


@contextmanager
def among_fake_ranks(rank: int, size: int, device_type: str = "cpu") -> Iterator[DeviceMesh]:
    """Be `rank` of a mesh on torch's fake process group, which sends nothing."""
    all_to_all = dist.ProcessGroup.alltoall_base

    def never_empty(group: Any, got: Tensor, sent: Tensor, counts_got: list[int], counts_sent: list[int]) -> Any:
        # Torch 2.14's fills what arrives from what is sent, and so refuses a rank that only receives.
        if not len(sent):
            with disable_current_modes():
                sent, counts_sent = torch.zeros_like(got), counts_got
        return all_to_all(group, got, sent, counts_got, counts_sent)

    with fake_world(rank, size), patch.object(dist.ProcessGroup, "alltoall_base", never_empty):
        yield init_device_mesh(device_type, (size,))
