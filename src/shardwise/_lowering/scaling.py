"""Warnings for what is right, but keeps memory or time from falling with the ranks. Only large calls are watched."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.observers import ACTIVITY
from shardwise._comm.refusal import refusal
from shardwise._compat.dispatcher import current_node, tree_leaves
from shardwise._compat.tracing import is_past_dynamo, size_hint, stack_of_graph_node
from shardwise._errors import ScalingWarning
from shardwise._lowering.call import Call, Slot
from shardwise._lowering.gather import WARNED, no_gather
from shardwise._lowering.registry import Program
from shardwise._lowering.user_line import user_frame
from shardwise._sharding import Layout, MeshInfo, guessing
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.deferred import Deferred
from shardwise._tensor.local import is_weight, takes_split_gradient

_ONE_LINE = "Wrap the model with shardwise.split"


def _bytes_of(shape: Sequence[int], itemsize: int) -> int:
    return math.prod(map(size_hint, shape)) * itemsize


def _described(x: Tensor) -> str:
    return f"{tuple(map(size_hint, x.shape))}, {_bytes_of(x.shape, x.itemsize):,} bytes"


def _is_heard(mesh: MeshInfo, traced: bool) -> bool:
    """Not in backward, since forward has told of the cause, and in only one of a compilation's runs of an op."""
    if current_node() is not None or len(mesh.ranks) == 1:
        return False
    if traced and mesh.keeps_split:  # Dynamo's run has yet to split what the model makes
        return bool(stack_of_graph_node())
    return not (traced and is_past_dynamo())


def warn_of_scaling(kind: str, op: object, problem: str, on_all_ranks: bool = True) -> None:
    """Once for each line, or for work on one rank once for each file, since every later layer then has the same."""
    site = user_frame()
    message = f"{op} at {site.filename}:{site.lineno} {problem}"
    if no_gather._strict_depth and on_all_ranks:
        raise refusal(f"Inside no_gather(strict=True): {message}")
    key = site.filename, None if kind == "alone" else site.lineno, kind
    gathered = any(earlier[:2] == key[:2] for earlier in WARNED)
    if key not in WARNED and not (kind == "whole" and gathered):
        warnings.warn_explicit(message, ScalingWarning, site.filename, site.lineno or 0)
        WARNED.add(key)


def watched(call: Call, program: Program) -> Program:
    """`program`, with a look at its results if they may be large."""
    shapes = [(o.tensor.shape, o.tensor.itemsize) for o in call.operands]
    shapes += [(out.shape, out.dtype.itemsize) for out in vars(call).get("outputs", ()) if out]
    shapes += [(call["size"], call.x.itemsize)] if call.name.startswith("new_") else []
    if max((_bytes_of(*shape) for shape in shapes), default=0) < guessing.LARGE:
        return program
    split = [o for o in call.operands if o.layout.splits]
    if not split:
        return program
    op, mesh, traced = call.op, call.mesh, call.traced
    piece = max(_bytes_of(o.tensor.shape, o.tensor.itemsize) // mesh.count(o.layout.split_axes) for o in split)
    is_layer = any(not o.layout.splits and o.tensor.ndim > 1 and type(o.tensor) is not Deferred for o in call.operands)

    def watching(*args: Any, **kwargs: Any) -> Any:
        results = program(*args, **kwargs)
        if _is_heard(mesh, traced):
            for x in tree_leaves(results):
                if isinstance(x, Tensor) and x.layout is torch.strided:
                    _look_at(op, x, mesh, piece, is_layer)
        return results

    return watching


def _look_at(op: object, x: Tensor, mesh: MeshInfo, piece: int, is_layer: bool) -> None:
    size = _bytes_of(x.shape, x.itemsize)
    if size < guessing.LARGE:
        return
    splits = x._spec.layout.splits if type(x) is ShardTensor else ()
    if not splits and size >= piece:
        remedy = "Start from a split tensor" if mesh.keeps_split else f"{_ONE_LINE}, which keeps such results split"
        warn_of_scaling("whole", op, f"gives a result {_described(x)}, that is whole on every rank. {remedy}.")
    elif is_layer and splits and all(max(map(size_hint, s.sizes)) == size_hint(s.total) for s in splits):
        remedy = (
            "Split another dim" if mesh.keeps_split else f"{_ONE_LINE}, which evens such pieces, or split another dim"
        )
        warn_of_scaling("alone", op, f"runs on one rank alone, which gets all of its result {_described(x)}. {remedy}.")


def cut_warning(call: Call, cuts: Sequence[tuple[Slot, Layout]]) -> Callable[[Any, dict[str, Any]], None] | None:
    """For an op that takes these operands in these layouts, and has no weights. It takes the op's arguments."""
    op, mesh, traced = call.op, call.mesh, call.traced

    def is_cut(x: Tensor, layout: Layout) -> bool:
        return type(x) is not ShardTensor and bool(layout.splits) and _bytes_of(x.shape, x.itemsize) >= guessing.LARGE

    cuts = [(slot, layout) for slot, layout in cuts if is_cut(slot.get(call.args, call.kwargs), layout)]
    if not cuts:
        return None

    def warn(args: Any, kwargs: dict[str, Any]) -> None:
        for slot, layout in cuts if _is_heard(mesh, traced) and ACTIVITY.label != "splitting" else ():
            _look_at_operand(op, slot.get(args, kwargs), layout, mesh)

    return warn


def _look_at_operand(op: object, x: Tensor, layout: Layout, mesh: MeshInfo) -> None:
    if type(x) is Deferred or is_weight(x):
        return
    if x.requires_grad and torch.is_grad_enabled() and not takes_split_gradient(x, layout):
        warn_of_scaling(
            "backward",
            op,
            f"uses a piece of a plain tensor {_described(x)}, whose gradient backward will gather on every rank. "
            "Split that tensor, as in nn.Parameter(shardwise.shard(weight.detach(), dim)).",
        )
        return
    held = _bytes_of([n for n, step in zip(x.shape, x.stride(), strict=True) if size_hint(step)], x.itemsize)
    if held >= guessing.LARGE:
        remedy = "" if mesh.keeps_split else f" If the model makes it, {_ONE_LINE[0].lower()}{_ONE_LINE[1:]}."
        warn_of_scaling(
            "whole",
            op,
            f"uses only a piece of a tensor {_described(x)}, that is whole on every rank. "
            f"Split it with shardwise.shard.{remedy}",
        )
