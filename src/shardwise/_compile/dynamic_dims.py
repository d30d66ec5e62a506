"""Which inputs of a graph get symbols for their split dims and their pieces' sizes."""

from torch.nn import Parameter

from shardwise._tensor.core import IMPL, ShardTensor
from shardwise._torch.dynamo import dynamic_option, frame_compile_id, frame_state, marked_dims

STATIC_FIRST = True
"""Tests turn this off, so that a single call with the default options is traced with symbols."""


def is_dynamic(x: ShardTensor) -> bool:
    """Return whether the function that Dynamo is compiling gets symbols for the sizes of all pieces of its input `x`.

    As in torch, the first graph is static, since it compiles sooner and runs faster. Torch would then make a symbol of
    each size as it changes, at the cost of a graph each time, so any other split makes them all dynamic at once. That
    holds with `dynamic=False` too, where a graph for each split would soon reach the recompile limit.
    """
    if isinstance(x, Parameter):
        return False
    spec, wish = x._spec, dynamic_option()
    if spec.traced or wish or (wish is None and not STATIC_FIRST) or marked_dims(x) & set(spec.layout.split_dims):
        return True
    if (state := frame_state()) is None:
        return True
    # Graphs of plain tensors do not count, since one rank may have compiled those alone.
    first_graph, first_splits = state.setdefault("shardwise", (frame_compile_id(), set()))
    split = spec.layout.splits, spec.offset
    if frame_compile_id() == first_graph:
        first_splits.add(split)
    return split not in first_splits


IMPL.is_dynamic = is_dynamic
