"""Keeps a write to one element, such as `u[i, j] += 1`, on the rank that owns the element.

A tensor without dims cannot be split, so `u[i, j]` is a materialised view, and taking it is a broadcast. That cannot be
put off in general, since one rank may go on to print the view alone. It is put off where the view is a temporary of a
write, which all ranks make. Such a view is *unfetched*: only its owner has the value.
"""

import dis
import sys
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import torch

from shardwise._dispatch.call import Call
from shardwise._dispatch.registry import Program, program_wrapper
from shardwise._tensor.core import ShardTensor, wrap
from shardwise._tensor.materialized import MaterializedView
from shardwise._torch.autograd import current_autograd_node

_PASS_THROUGH_MODULES = "shardwise.", "torch.overrides", "torch.utils._device"


def is_for_a_write() -> bool:
    """Return whether the view that is being taken is the target of an assignment, or is replayed for a write."""
    node = current_autograd_node()
    if node is not None and node.name().endswith("CopySlices"):
        return True
    frame: FrameType | None = sys._getframe(1)
    while frame and (module := frame.f_globals.get("__name__") or "").startswith(_PASS_THROUGH_MODULES):
        if (module, frame.f_code.co_name) == ("shardwise._dispatch.writes", "_before_write"):
            return True
        frame = frame.f_back
    return frame is not None and frame.f_lasti in _assignments(frame.f_code)


@lru_cache(maxsize=256)
def _assignments(code: CodeType) -> set[int]:
    """Return the offsets of the instructions that index `x` in `x[i] = y` and in `x[i] += y`.

    The second kind is known by the instructions before it, which duplicate `x` and `i` on the stack.
    """
    found, before = set[int](), ["", ""]
    for instruction in dis.get_instructions(code):
        if instruction.opname == "STORE_SUBSCR" or before == ["COPY 2"] * 2 or before[1] == "DUP_TOP_TWO None":
            found.add(instruction.offset)
        before = [before[1], f"{instruction.opname} {instruction.arg}"]
    return found


def _unfetched_view(x: Any) -> MaterializedView | None:
    """Return the materialised view behind `x` if that is one element which has not left its owner, and else None."""
    view = x._materialized if type(x) is ShardTensor else None
    return view if type(view) is MaterializedView and view.is_unfetched else None


def write_on_owner(write: Program) -> Program:
    """Wrap the program of a write to a tensor without dims, so that unfetched elements stay with their owner.

    The other ranks run it on a dummy value, which reaches nothing.
    """

    def program(*args: Any, **kwargs: Any) -> Any:
        target = _unfetched_view(args[0])
        views = [view for view in map(_unfetched_view, args) if target and view]
        views = [view for view in views if target and view.base_spec.layout.matches(target.base_spec.layout)]
        for view in views:
            view.fetch_on_owner()
        try:
            return write(*args, **kwargs)
        finally:
            for view in views:
                view.mark_unfetched()

    return program


def assigns_to_itself(target: Any, value: Any) -> bool:
    """Return whether this is the `copy_` with which `u[i, j] += 1` ends.

    It is skipped, since its backward would copy all of `u` to no effect.
    """
    signs = [
        (view.base_local.is_conj(), view.base_local.is_neg()) for view in map(_unfetched_view, (target, value)) if view
    ]
    return (
        len(signs) == 2
        and signs[0] == signs[1]
        and target._spec is value._spec
        and target._base is value._base is not None
    )


@program_wrapper("clone.default zeros_like.default")
def _copy_on_owner(call: Call, copy: Program) -> Program:
    """Keep an unfetched element with its owner in the ops that a write's backward applies to a view of the gradient."""
    op = call.op
    if call.x.ndim:
        return copy

    def program(x: Any, **kwargs: Any) -> Any:
        view = _unfetched_view(x)
        if view is None or (x.requires_grad and torch.is_grad_enabled()):
            return copy(x, **kwargs)
        local = op(view.base_piece(), **kwargs)
        return wrap(local, view.base_spec.dense.cast(local.dtype)).view(())

    return program
