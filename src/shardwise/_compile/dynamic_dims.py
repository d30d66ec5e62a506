"""Which inputs of a graph get symbols for their split dims and their pieces' sizes."""

from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

from torch.nn import Parameter

from shardwise._compat.tracing import DYNAMIC_DIMS, asks_for_static_shapes, dynamo_frame, is_first_graph
from shardwise._tensor.core import ShardTensor

_FIRST_SPLITS: WeakKeyDictionary[CodeType, set[Any]] = WeakKeyDictionary()
"""For a function that is compiled with `dynamic=False`, the splits of its first graph's inputs."""


def is_dynamic(x: ShardTensor) -> bool:
    """By default from the first graph on, so that one graph serves all splits.

    With `dynamic=False`, once the split has changed. A graph for each split would soon reach the recompile limit.
    """
    if isinstance(x, Parameter):
        return False
    frame = dynamo_frame()
    if x._spec.traced or not asks_for_static_shapes(frame):
        return True
    first, split = _FIRST_SPLITS.setdefault(frame.f_code, set()), (x._spec.layout.splits, x._spec.offset)
    if is_first_graph():
        first.add(split)
    return split not in first


class _DynamicDims:
    def __get__(self, x: ShardTensor | None, owner: type) -> Any:
        return self if x is None else set(x._spec.layout.split_dims if is_dynamic(x) else ())


setattr(ShardTensor, DYNAMIC_DIMS, _DynamicDims())
