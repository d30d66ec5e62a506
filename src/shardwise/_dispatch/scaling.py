"""Gives a ScalingWarning for calls that are correct, but keep memory or time from falling as ranks are added.

Only calls on large tensors are checked.
"""

import math
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from traceback import FrameSummary
from types import FrameType
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

from shardwise._comm.call_log import DEBUG, ERROR, INPUT, REVIEWED, REVIEWERS, CallLog
from shardwise._comm.observers import ACTIVITY
from shardwise._dispatch.call import ArgumentSlot, Call
from shardwise._dispatch.gather import WARNED, no_gather
from shardwise._dispatch.origins import advice_to_split, describe_origins, origins_of, user_frame
from shardwise._dispatch.registry import Program
from shardwise._errors import ScalingWarning
from shardwise._layout import Layout, MeshInfo, guessing
from shardwise._layout.strides import repeated_dims
from shardwise._refusal import refusal
from shardwise._stack import frames, outermost_module_call, owner_of
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.deferred import Deferred
from shardwise._tensor.local import is_weight, takes_split_gradient
from shardwise._tensor.scope import SCOPE
from shardwise._torch.autograd import current_autograd_node
from shardwise._torch.dispatcher import tree_leaves
from shardwise._torch.dynamo import is_past_dynamo, stack_of_graph_node
from shardwise._torch.tracing import is_traced, is_traced_weight, size_hint

PEAK_FACTOR = 8
"""A whole tensor shows in the peak memory once it is so many times as large as a rank's piece of an activation."""
LOOP_COLLECTIVES = 1000
"""So many collectives from one line, in one call of a model, are more than its layers would make."""

_OF_LAYERS = "halo", "ring", "balance", "mask", "bucket", INPUT, ERROR, DEBUG
"""Collectives with these labels are never the steps of a loop along the split dim."""
_USE_SPLIT = "Wrap the model with shardwise.split"
_IF_AN_INPUT = "If it is an input, pass it through shardwise.shard."
_WITHOUT_ORIGIN = f"{_IF_AN_INPUT} If the model draws it at random, only a draw such as randn_like(x) is split."


class _LatestOp(threading.local):
    piece = 0
    """The bytes of an even piece of the split operand of the latest large op."""


_LATEST = _LatestOp()
_HELD_BY_A_MODEL: "WeakSet[UntypedStorage]" = WeakSet()
"""The storages that have been found among a model's own tensors. The search visits every module, so it runs once."""


def _bytes_of(shape: Sequence[int], itemsize: int) -> int:
    return math.prod(map(size_hint, shape)) * itemsize


def _described(x: Tensor) -> str:
    return f"{tuple(map(size_hint, x.shape))}, {_bytes_of(x.shape, x.itemsize):,} bytes"


def _should_warn(mesh: MeshInfo, traced: bool) -> bool:
    """Return whether a warning may be given now.

    Backward is silent, since forward has reported the cause. A compilation runs each op several times, and only one of
    those runs warns.
    """
    if current_autograd_node() is not None or len(mesh.ranks) == 1:
        return False
    if traced and mesh.keeps_split:  # Dynamo's own run defers nothing
        return bool(stack_of_graph_node())
    return not (traced and is_past_dynamo())


def is_significant(count: int) -> bool:
    """Return whether a whole tensor of so many bytes stands out beside this rank's part of the activations."""
    return count >= max(guessing.LARGE, PEAK_FACTOR * _LATEST.piece)


def warn_of_scaling(
    kind: str,
    op: object,
    problem: str | Callable[[], str | None],
    on_all_ranks: bool = True,
    elements: int = 0,
    site: FrameSummary | None = None,
) -> None:
    """Give a ScalingWarning, once for each cause, or raise inside `no_gather(strict=True)`.

    `kind` is "whole" for a whole tensor, "alone" for work on one rank, or "loop" for a loop along the split dim.
    `problem` is the text after the op and its line. It may be a function, which returns None if there turns out to be
    no problem. A warning that is not given `on_all_ranks` never raises.

    A line warns once. So does a whole tensor of so many `elements`, since the lines that use it, or what is made of it,
    would only repeat that. Work on one rank and a loop each warn once in all, since every later line has the same.
    """
    site = site or user_frame()
    line = site.filename, site.lineno
    causes = (
        [("", None, kind)] if kind in ("alone", "loop") else [(*line, kind), *[("", elements, kind)] * bool(elements)]
    )
    refuses = no_gather._strict_depth and on_all_ranks
    if not refuses and (WARNED.intersection(causes) or (kind == "whole" and any(key[:2] == line for key in WARNED))):
        return
    if (text := problem() if callable(problem) else problem) is None:
        return
    message = f"{op} at {site.filename}:{site.lineno} {text}"
    if refuses:
        raise refusal(f"Inside no_gather(strict=True): {message}")
    warnings.warn_explicit(message, ScalingWarning, site.filename, site.lineno or 0)
    WARNED.update(causes)


def with_scaling_check(call: Call, program: Program) -> Program:
    """Wrap `program` in a check of its results if the call has large tensors, and else return it as it is."""
    shapes = [(o.tensor.shape, o.tensor.itemsize) for o in call.operands]
    # The results count only if planning has found their shapes already, which for some ops takes data.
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
    harmless = None  # the spec of an earlier result that gave no cause for a warning

    def watching(*args: Any, **kwargs: Any) -> Any:
        nonlocal harmless
        _LATEST.piece = piece
        results = program(*args, **kwargs)
        spec = results._spec if type(results) is ShardTensor else None
        if (spec is None or spec is not harmless) and _should_warn(mesh, traced):
            tensors = (x for x in tree_leaves(results) if isinstance(x, Tensor) and x.layout is torch.strided)
            causes = [_check_result(op, x, mesh, piece, is_layer) for x in tensors]
            harmless = None if any(causes) else spec
        return results

    return watching


def _check_result(op: object, x: Tensor, mesh: MeshInfo, piece: int, is_layer: bool) -> bool:
    """Warn if the result `x` is large and is whole, or all on one rank. Return whether it is."""
    size = _bytes_of(x.shape, x.itemsize)
    if size < guessing.LARGE:
        return False
    splits = x._spec.layout.splits if type(x) is ShardTensor else ()
    if not splits and size >= piece:
        remedy = "Split another dim" if mesh.keeps_split else f"{_USE_SPLIT}, which keeps such results split"
        problem = f"gives a result {_described(x)}, that is whole on every rank. {remedy}."
        warn_of_scaling("whole", op, problem, elements=size // x.itemsize)
        return True
    if is_layer and splits and all(max(map(size_hint, s.sizes)) == size_hint(s.total) for s in splits):
        remedy = (
            "Split another dim" if mesh.keeps_split else f"{_USE_SPLIT}, which evens such pieces, or split another dim"
        )
        warn_of_scaling("alone", op, f"runs on one rank alone, which gets all of its result {_described(x)}. {remedy}.")
        return True
    return False


def plain_operand_check(
    call: Call, cuts: Sequence[tuple[ArgumentSlot, Layout]]
) -> Callable[[Any, dict[str, Any]], None] | None:
    """Return a check for large plain operands of which the op uses only a piece, or None if the call has none.

    `cuts` are the layouts in which the op takes its operands, none of which is its weight. The check takes the op's
    arguments.
    """
    op, mesh, traced = call.op, call.mesh, call.traced

    def is_cut(x: Tensor, layout: Layout) -> bool:
        return type(x) is not ShardTensor and bool(layout.splits) and _bytes_of(x.shape, x.itemsize) >= guessing.LARGE

    cuts = [(slot, layout) for slot, layout in cuts if is_cut(slot.get(call.args, call.kwargs), layout)]
    if not cuts:
        return None

    def warn(args: Any, kwargs: dict[str, Any]) -> None:
        for slot, layout in cuts if _should_warn(mesh, traced) and ACTIVITY.label != "splitting" else ():
            _check_operand(op, slot.get(args, kwargs), layout, mesh)

    return warn


def _check_operand(op: object, x: Tensor, layout: Layout, mesh: MeshInfo) -> None:
    """Warn that the plain operand `x` is whole on every rank, although only its piece in `layout` is used."""
    is_pipelines_noise = SCOPE.read and not SCOPE.in_model
    if type(x) is Deferred or is_weight(x) or is_traced_weight(x) or is_pipelines_noise:
        return
    repeated = repeated_dims(x.shape, x.stride())
    held = _bytes_of([n for dim, n in enumerate(x.shape) if dim not in repeated], x.itemsize)
    gathers = x.requires_grad and torch.is_grad_enabled() and not takes_split_gradient(x, layout)
    if not gathers and held < guessing.LARGE:
        return
    # Like a weight, a model's own tensor takes no more memory in a step.
    is_harmless_if_own = (
        mesh.keeps_split and not is_significant(held) and not is_traced(x) and x.layout is torch.strided
    )
    if is_harmless_if_own and x.untyped_storage() in _HELD_BY_A_MODEL:
        return

    def problem() -> str | None:
        origins = origins_of(x)
        own = next((origin for origin in origins if origin.is_same), None)
        if own and is_harmless_if_own:
            _HELD_BY_A_MODEL.add(x.untyped_storage())
            return None
        if mesh.keeps_split and is_traced(x):
            remedy = f"Compile the code that makes it too, with fullgraph=True. {_IF_AN_INPUT}"
        elif own or SCOPE.in_model:
            remedy = advice_to_split(origins, x, layout.split_dims[0]) or _WITHOUT_ORIGIN
        else:
            remedy = f"Wrap the model or the loss that makes it with shardwise.split. {_IF_AN_INPUT}"
        state = "whose gradient backward will gather" if gathers else "that is whole"
        return (
            f"uses only a piece of a tensor {_described(x)}, {state} on every rank. {describe_origins(origins)}{remedy}"
        )

    warn_of_scaling("whole", op, problem, elements=_bytes_of(x.shape, 1))


def _check_for_loop(log: CallLog) -> None:
    """Warn if one line has made very many collectives in one call of a model. The log calls this at intervals."""
    if not log.peers or (call := _running_model()) is None:
        return
    # The count is kept in the call's frame, and so ends with it.
    counts = call.f_locals.setdefault("shardwise: collectives", {})
    last, lines = counts.get(log.name, (None, Counter()))
    counts[log.name] = log.count, lines
    if last == log.count - REVIEWED:
        lines.update([entry.place for entry in log.latest(REVIEWED) if entry.label[0] not in _OF_LAYERS])
    for place, count in lines.most_common(1):
        file, _, line = place.rpartition(":")
        if count >= LOOP_COLLECTIVES and file:
            problem = (
                f"has made {count:,} collectives in one call of the model, each of which waits for the other ranks. "
                "If it is in a loop along the split dim, split another dim, such as the batch or the channels."
            )
            warn_of_scaling("loop", "The line", problem, site=FrameSummary(file, int(line), "", lookup_line=False))


def _running_model() -> FrameType | None:
    """Return the frame of the outermost module's call, or else that of a function which `split` has wrapped."""
    inwards = reversed(list(frames(sys._getframe(1))))
    entries = (frame for frame in inwards if owner_of(frame.f_code.co_filename).startswith("shardwise/_api/split/"))
    return outermost_module_call() or next(entries, None)


REVIEWERS.append(_check_for_loop)
