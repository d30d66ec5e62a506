"""Planning how a *stencil* (a convolution, a pool or an enlargement) runs on this rank.

The op describes its kernel in a `Stencil`. `plan_stencil` then chooses between the two ways in `stencil_autograd.py`,
or leaves the op to autograd where nothing can be gained.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._collectives.halo import Halo, cut, exchange_halo
from shardwise._collectives.margins import Margins
from shardwise._dispatch.call import Call
from shardwise._layout.halo import Box, Rows
from shardwise._layout.sizes import guard_or_false, statically_known_true
from shardwise._ops.spatial.stencil_autograd import (
    BufferedHalo,
    CroppedKernel,
    EdgeStrip,
    LocalKernel,
    StencilPlan,
    StripPlan,
    run_stencil,
)
from shardwise._ops.spatial.windows import Windows

COPY_BYTES = 1 << 20
"""Up to this size, copying a piece into its halo costs less than computing the edges apart."""
DEVICE_FACTOR = 8
"""A GPU copies this many times more bytes than `COPY_BYTES` in the time that launching the strips takes."""
WEIGHT_COPIES = 3
"""However thin a strip is, its forward and backward together cost as much as this many copies of the weight."""


class Stencil(NamedTuple):
    """What a family of ops tells `plan_stencil` about itself. Rows are numbered as in the whole tensors."""

    local: Callable[[Box, Box | None], LocalKernel | None]
    """`local(results, rows)` returns the kernel that computes `results` from `rows`, if all other rows are padding.

    It may return None if torch's op cannot do that. If `rows` is None, the input is exactly the rows that the results
    read, and it must return a kernel.
    """
    reaches: Sequence[tuple[int, int]] | None
    """For each split dim, the most rows that a rank reads before and after its piece, if the op can tell.

    A graph needs them to plan the halo as `Margins`.
    """
    weight_bytes: int = 0
    on_halo: Callable[[Box, Box], LocalKernel] | None = None
    """A convolution's `local` for one part of the halo alone. Its gradients are added to those of the piece."""
    keeps_input: bool = True
    """Whether torch's own autograd node saves the input."""
    gives_indices: bool = False
    """Whether the caller wants the indices of a maximum. Those count the rows of the piece joined with its halo."""


def plan_stencil(call: Call, windows: Windows, stencil: Stencil, dtype: torch.dtype) -> Callable[..., Any]:
    """Return a function from a piece of `dtype`, and any weights, to this rank's result.

    If the stencil `gives_indices`, the function returns the result and its indices.
    """
    halo, results = windows.halo, windows.halo.results
    joined = CroppedKernel.of(stencil.local(results, None), results, halo.extended)
    traits = bool(stencil.on_halo), stencil.keeps_input, stencil.gives_indices

    def by_autograd(step: CroppedKernel, read: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
        wanted = slice(None) if stencil.gives_indices else 0
        return lambda x, *weights: step.forward(read(x), *weights)[wanted]

    if not call.traced:
        size, interior = math.prod(halo.shape) * dtype.itemsize, _interior(halo, stencil)
        if interior and not interior.crop and not halo.plan.axes:
            return by_autograd(interior, partial(cut, box=()))
        # `run_stencil` always saves a tensor. If the peers saved none, this rank would rerun more of a checkpoint
        # than they do.
        if windows.own_rows is not None or not (halo.plan.axes or stencil.keeps_input):
            return by_autograd(joined, windows.read)
        edges = None
        if interior:  # joining copies the piece three times in a step, and a crop copies the result and its gradient
            crops = (bool(joined.crop) - bool(interior.crop)) * math.prod(call.output.shape) / call.x.numel()
            edges = (
                _edges(halo, stencil, interior)
                if size * (3 + 2 * crops) > _cost_of_strips(call, halo, stencil)
                else None
            )
        return partial(run_stencil, StencilPlan(halo, joined, edges, size > _copy_bytes(call), *traits))

    margins = Margins.of(halo, stencil.reaches) if stencil.reaches and windows.own_rows is None else None
    if margins is None:
        return by_autograd(joined, windows.read)
    if all(guard_or_false(w.head + w.tail == 0) for w in margins.widths) and not stencil.gives_indices:
        # Windows of one row. The rows after the last one give no more results, so they can stay.
        pairs = zip(results, margins.widths, strict=True)
        box = [Rows(r.dim, w.offset, w.rows - w.offset) for r, w in pairs if not statically_known_true(w.offset == 0)]
        return by_autograd(joined, partial(cut, box=tuple(box)))
    if not stencil.keeps_input:  # the compiler takes an enlargement apart, and fuses the backward of the parts
        return by_autograd(joined, lambda x: exchange_halo(x, margins, None))
    return partial(run_stencil, StencilPlan(margins, joined, None, True, *traits))


class BufferedStencil(NamedTuple):
    """How a convolution runs if its input comes in a halo buffer that fits."""

    own: Rows
    """Where the piece must lie in the buffer."""
    lengths: range
    """The lengths that the buffer may have. Rows beyond the last window are harmless, up to one stride."""
    run: Callable[..., Any]
    """The function from the buffer and the weights to this rank's result."""


def plan_buffered_stencil(call: Call, halo: Halo, stencil: Stencil, dtype: torch.dtype) -> BufferedStencil | None:
    """Plan an eager convolution for an input in a halo buffer. Return None if its halo cannot lie in one."""
    if len(halo.results) != 1 or not halo.plan.axes or not halo.plan.kept or halo.plan.gaps:
        return None
    (piece,), (spec,) = _piece(halo), halo.halo_specs
    own, length = _within(piece, spec.read_by(halo.results[0])), halo.extended[piece.dim]
    joined = CroppedKernel.of(stencil.local(halo.results, None), halo.results, halo.extended)
    size = math.prod(halo.shape) * dtype.itemsize
    # Strips save no copy here, and only hide the exchange.
    edges = _edges(halo, stencil, joined) if size > _cost_of_strips(call, halo, stencil) else None
    plan = StencilPlan(BufferedHalo(halo, own), joined, edges, size > _copy_bytes(call), True, True, False)
    return BufferedStencil(own, range(length, length + spec.step), partial(run_stencil, plan))


def _copy_bytes(call: Call) -> int:
    return COPY_BYTES * (1 if call.x.device.type == "cpu" else DEVICE_FACTOR)


def _cost_of_strips(call: Call, halo: Halo, stencil: Stencil) -> int:
    """Return the cost of computing the edges apart, as the number of bytes that could be copied in that time."""
    strips = min(len(halo.received), 2 * len(halo.results))
    return strips and 3 * _copy_bytes(call) + WEIGHT_COPIES * stencil.weight_bytes * strips


def _piece(halo: Halo) -> Box:
    """Return the rows of the whole input that this rank holds."""
    return tuple(Rows(s.source.dim, s.source.start(halo.mesh), s.source.size(halo.mesh)) for s in halo.halo_specs)


def _interior(halo: Halo, stencil: Stencil) -> CroppedKernel | None:
    """Return the kernel for the piece as it is, or None if its windows cannot be lined up with this rank's results."""
    specs = halo.halo_specs
    if stencil.gives_indices or not all(spec.source.size(halo.mesh) and spec.result.size(halo.mesh) for spec in specs):
        return None
    local = stencil.local(halo.results, _piece(halo))
    return local and CroppedKernel.of(local, halo.results, halo.shape)


def _edges(halo: Halo, stencil: Stencil, interior: CroppedKernel) -> StripPlan | None:
    """Plan the strips at this rank's cuts, or return None if the piece must be joined with its halo instead.

    That is so, for example, if the piece is so thin that one strip would need the halos of both its ends.
    """
    specs, results, piece, strips = halo.halo_specs, halo.results, _piece(halo), []
    if len(specs) > 1 and halo.received and not stencil.on_halo:
        return None
    reads = [spec.read_by(rows) for spec, rows in zip(specs, results, strict=True)]
    for i, (spec, own, read) in enumerate(zip(specs, piece, reads, strict=True)):
        starts = [read.start + part.target[i].start for part in halo.received]
        for is_front in {start < own.start for start in starts if not own.start <= start < own.stop}:
            start, stop = (read.start, own.start) if is_front else (own.stop, read.stop)
            edge = spec.readers(Rows(own.dim, start, stop - start), results[i])
            # Without a weight, the gradient of all rows that these results read is redone. Others read those rows too.
            redone = spec.read_by(edge)
            edge = edge if stencil.on_halo else spec.readers(redone, results[i])
            strip, box = spec.read_by(edge), (*results[:i], edge, *results[i + 1 :])
            if strip.stop > own.stop if is_front else strip.start < own.start:
                return None
            recipe = halo.strip(_within(strip, read))
            if sum(source == 0 for source, _ in recipe.parts) != 1 and not stencil.on_halo:
                return None  # the padding repeats some of the piece's rows
            start, stop = max(redone.start, own.start), min(redone.stop, own.stop)
            places = [_within(Rows(own.dim, start, stop - start), outer) for outer in (own, strip)]
            step = CroppedKernel.of(stencil.local(box, None), box, recipe.shape)
            strips.append(EdgeStrip(_within(edge, results[i]), recipe, step, places))
    if stencil.on_halo is None:
        return StripPlan(interior, strips, [])
    arrivals = []
    for part in halo.received:
        rows = tuple(at._replace(start=at.start + read.start) for at, read in zip(part.target, reads, strict=True))
        box = tuple(spec.readers(*pair) for spec, *pair in zip(specs, rows, results, strict=True))
        step = CroppedKernel.of(stencil.on_halo(box, rows), box, part.shape)
        arrivals.append((tuple(map(_within, box, results)), step))
    return StripPlan(interior, strips, arrivals)


def _within(rows: Rows, outer: Rows) -> Rows:
    """Return `rows` counted from the start of `outer`."""
    return rows._replace(start=rows.start - outer.start)
