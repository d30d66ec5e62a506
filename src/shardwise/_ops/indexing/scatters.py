"""Writing and reducing into a tensor by global indices. The result lies as the target does.

Each rank first reduces its own values by row, so one row travels for each remote row that it names. Where the
ranks hold copies of the target, their terms are summed as a whole.
"""

from typing import Any

import torch
from torch import Tensor

from shardwise._dispatch.call import Call, Operand
from shardwise._dispatch.registry import Handler, decomposition
from shardwise._layout import Layout
from shardwise._layout.arranging import also_over, axes_on, longest, merge_splits
from shardwise._layout.sizes import equal, guard_or_false, statically_known_true
from shardwise._ops.indexing.masks import assign_by_mask
from shardwise._ops.indexing.picks import Picks, Work, by_elements, by_lists, by_rows, counting, from_front, to_front
from shardwise._ops.indexing.remote_rows import distributed_gather, distributed_scatter
from shardwise._ops.pieces import accumulator, joined, own_piece, shared_piece
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import layout_on, redistributed

_OPS = {"sum": "sum", "mean": "sum", "prod": "prod", "amax": "max", "amin": "min"}
_COMBINE: dict[str, Any] = {"sum": torch.add, "prod": torch.mul, "max": torch.maximum, "min": torch.minimum}


def scatters(ops: str) -> Any:
    def register(handler: Handler) -> Handler:
        return decomposition(ops)(decomposition(ops, "into whole")(handler))

    return register


@scatters("index_add index_reduce index_copy")
def into_rows(call: Call) -> Any:
    call.validate()
    picks, values = by_rows(call.x, call["dim"], call["index"]), call["source"]
    if not picks or not equal(values.shape, picks.picked_shape):
        return NotImplemented
    return _scatter(call, picks, values, "put" if call.name == "index_copy" else call.get("reduce", "sum"))


@scatters("index_fill.int_Scalar")
def fill_rows(call: Call) -> Any:
    call.validate()
    return _fill(call, by_rows(call.x, call["dim"], call["index"], wraps=True), call["value"])


@scatters("scatter.src scatter_add scatter_reduce")
def into_elements(call: Call) -> Any:
    call.validate()
    picks, values = by_elements(call), call["src"]
    if not picks or values.ndim != call.x.ndim:
        return NotImplemented
    if type(call.x) is not ShardTensor and not any(o.layout.on(call["dim"] % values.ndim) for o in call.operands):
        return NotImplemented
    for dim, size in enumerate(picks.picked_shape):
        values = values if guard_or_false(values.shape[dim] == size) else values.narrow(dim, 0, size)
    return _scatter(call, picks, values, "put" if call.name == "scatter" else call.get("reduce", "sum"))


@scatters("scatter.value")
def fill_elements(call: Call) -> Any:
    call.validate()
    picks = by_elements(call)
    if not picks or not any(operand.layout.on(call["dim"] % call.x.ndim) for operand in call.operands):
        return NotImplemented
    return _fill(call, picks, call["value"])


@decomposition("index_put _unsafe_index_put")
def assign_by_any_index(call: Call) -> Any:
    found = assign_by_mask(call)
    return assign(call) if found is NotImplemented else found


@decomposition("index_put", "into whole")
def assign(call: Call) -> Any:
    x, values = call.x, call["values"]
    picks = by_lists(x, call["indices"])
    if picks is None:
        return NotImplemented
    call.validate()
    if values.dtype is not x.dtype or len(call["indices"]) > x.ndim:
        return NotImplemented
    if not (call["accumulate"] or values.ndim or _tracked(values)):
        return _fill(call, picks, values)
    shape = picks.picked_shape
    while values.ndim > len(shape) and guard_or_false(values.shape[0] == 1):
        values = values.squeeze(0)
    values = values if values.ndim else values.to(x.device)
    return _scatter(call, picks, values.expand(shape), "sum" if call["accumulate"] else "put")


def _tracked(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def _work(call: Call, picks: Picks, values: Tensor | None = None) -> Work | None:
    """None if neither the picks nor the rows are split, or if an operand would have to be gathered."""
    layout, offers = call.layout.reduced, picks.offers(call.mesh)
    theirs = call.mesh.whole if values is None else layout_on(call.mesh, values)
    free = set(axes_on(layout, picks.free))
    offer = [s.at(picks.places.index(s.dim)) for s in theirs.splits if s.dim in picks.places]
    share = merge_splits(call.mesh, picks.shape, [[s for s in offer if not free & set(s.axes)], *offers])
    if not share.splits and not axes_on(layout, picks.dims):
        return None
    lost = {a for s in theirs.splits if not guard_or_false(s.extent == 1) for a in s.axes} - free - share.split_axes
    if values is not None and lost:
        dim = longest(
            picks.shape, [d for d, at in enumerate(picks.places) if not statically_known_true(values.stride(at) == 0)]
        )
        if dim is None:
            return None
        share = also_over(share, dim, picks.shape[dim], lost)
    return Work.of(picks, layout, share)


def _copies(work: Work) -> set[int]:
    """The axes that split the picks, but not the target."""
    return work.share.split_axes - work.source.split_axes


def _reduced(call: Call, work: Work, local: Tensor, op: str, layout: Layout) -> Tensor:
    """This rank's piece, in `layout`, of all ranks' `local` values reduced by row."""
    if op != "sum":  # no all-reduce takes products, or carries NaN through a maximum
        work = work.rows_over(_copies(work))
    table, indices = work.routed(work.unasked)
    rows = from_front(distributed_scatter(local, table, op, *indices), work.picks.dims)
    source = work.source.with_splits(s for s in work.source.splits if s.dim in work.picks.dims or layout.on(s.dim))
    terms = source.summed_over(_copies(work))
    return rows if terms.matches(layout) else own_piece(joined(call, rows, terms), layout)


def _counts(call: Call, work: Work) -> Tensor:
    """How often each row of this rank's piece is named. It broadcasts to the piece."""
    picks, source = work.picks, work.source
    shape = (*work.share.local_shape(picks.shape), *[1] * len(picks.free))
    ones = torch.ones(shape, dtype=torch.int64, device=picks.x.device)
    return _reduced(call, work, ones, "sum", source.without(*picks.free))


def _result(call: Call, work: Work, local: Tensor) -> Tensor:
    return joined(call, local.to(call.x.dtype), work.source, call.output.stride)


def _fill(call: Call, picks: Picks | None, value: Any) -> Any:
    work = picks and _work(call, picks)
    if not work or type(value) is ShardTensor:
        return NotImplemented
    return _result(call, work, own_piece(call.x, work.source).masked_fill(_counts(call, work) > 0, value))


def _scatter(call: Call, picks: Picks, values: Tensor, reduce: str) -> Any:
    x, work = call.x, _work(call, picks, values)
    if work is None or values.dtype is not x.dtype or reduce not in (*_OPS, "put"):
        return NotImplemented
    if reduce == "put" and _copies(work):  # every copy of the target gets all values: a gather
        return NotImplemented
    op = _OPS.get(reduce, reduce)
    if op != "sum" and _tracked(x, values):
        return _by_torchs_formula(call, work)

    own = own_piece(x, work.source)
    local = to_front(shared_piece(values, work.picked, work.source), picks.places)
    if op == "put":
        return _result(call, work, _put(work, own, local))
    if op in ("sum", "prod"):
        local = local.to(torch.int64 if x.dtype is torch.bool else accumulator(x.dtype))
    found = _reduced(call, work, local, op, work.source)
    if not guard_or_false(call.get("alpha", 1) == 1):
        found = found * call["alpha"]
    include_self = call.get("include_self", True)
    if include_self:
        found = _COMBINE[op](own, found)
    if reduce == "mean" or not include_self:
        counts = _counts(call, work)
        if reduce == "mean":
            exact = x.is_floating_point() or x.is_complex()
            found = found.div((counts + int(include_self)).clamp(min=1), rounding_mode=None if exact else "floor")
        found = found if include_self else torch.where(counts > 0, found, own)
    return _result(call, work, found)


def _put(work: Work, own: Tensor, local: Tensor) -> Tensor:
    """Of several values for one row the last stays, as on one CPU."""
    picks, (table, indices) = work.picks, work.routed(work.unasked)
    shape, like = work.share.local_shape(picks.shape), own.new_empty(()).expand(picks.shape)
    turn = torch.zeros((), dtype=torch.int64, device=own.device)
    for dim, size in enumerate(picks.shape):
        turn = turn * size + own_piece(counting(like, dim), work.share.with_splits(work.share.on(dim)))
    turn = (turn + 1).view((*shape, *[1] * len(picks.free)))
    last = distributed_scatter(turn, table, "max", *indices)
    rows = distributed_scatter(
        local.masked_fill(distributed_gather(last, table, shape, *indices) != turn, 0), table, "sum", *indices
    )
    return torch.where(from_front(last, picks.dims) > 0, from_front(rows, picks.dims), own)


def _by_torchs_formula(call: Call, work: Work) -> Tensor:
    """The op as a write to a copy, for which autograd applies its own formula to the split tensors.

    That formula is made of look-ups and sums, and has its own ways with ties, zeros and repeated indices.
    """
    picks = work.picks

    def prepared(operand: Operand) -> Tensor:
        if operand is call.operands[0]:
            return redistributed(call.x, work.source).clone()
        if operand.name != "index" or operand.layout.splits or not work.share.splits:
            return operand.tensor
        # With a plain index, the formula would make the whole of the picked tensor on every rank.
        index = redistributed(picks.indices[picks.dims.index(call["dim"] % call.x.ndim)], work.share)
        if call.get("source") is not None:
            return index
        for dim in picks.free:
            index = index.unsqueeze(dim)  # type: ignore[assignment]
        return index.expand(operand.tensor.shape)

    args, kwargs = call.map_operands(prepared)
    name = call.name.removeprefix("_unsafe_")
    written = getattr(torch.ops.aten, f"{name}_")(*args, **kwargs)
    return _result(call, work, own_piece(written, work.source))
