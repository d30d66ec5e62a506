"""Medians, quantiles and k-th values along a split dim. The values stay where they are, and only counts travel.

Each rank sorts its own piece. The ranks then narrow down the wanted value's bits, a byte at a time, by adding up how
many of their values lie below each of 256 candidates. The number of steps is fixed, so nothing waits for the device.
"""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from shardwise._dispatch.call import Call
from shardwise._dispatch.padding import never_empty
from shardwise._dispatch.registry import decomposition
from shardwise._layout.arranging import after_reducing, also_over, axes_on, one_range_each, one_row_each
from shardwise._layout.sizes import guard_or_false
from shardwise._ops.math.extremes import shared_among_ties
from shardwise._ops.math.sorting import from_sort_keys, to_sort_keys
from shardwise._ops.pieces import all_gather_results, call_with, global_indices, own_piece, shared_piece, wrap_result
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import layout_on, redistributed

ROWS_PER_RANK = 4
"""If another dim has this many rows for each rank, the ranks share out whole rows, which takes one exchange."""
_RUNS = 16
_INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
_WIDE_PLACES = bool(torch.arange(11, dtype=torch.float32, device="cpu").quantile(0.1, interpolation="higher") > 1)
"""Whether this torch finds a quantile's place in float64, where a float32 0.1 times 10 is more than 1."""


class _SortedRows:
    """This rank's part of each row of `x` along `dim`, sorted. Here a row lies along the last dim.

    A sort takes several times its operand's memory. So unless indices or gradients are wanted, it goes in runs.
    """

    def __init__(self, call: Call, x: Tensor, dim: int | None, with_indices: bool) -> None:
        x = x.reshape(-1) if dim is None else x.movedim(dim, -1)
        self.call, self.dim, self.length, self.with_indices = call, x.ndim - 1, x.shape[-1], with_indices
        self.layout = layout_on(call.mesh, x).reduced
        if with_indices:  # ties are then in the order of the ranks
            self.layout, _ = one_range_each(self.layout, self.dim, self.length)
        self.axes, self.rest = axes_on(self.layout, [self.dim]), self.layout.without(self.dim)
        self.local = own_piece(x, self.layout)
        self.runs: list[Tensor] = []
        for part in [self.local] if with_indices or call.traced else self.local.tensor_split(_RUNS, -1):
            keys, self.order = to_sort_keys(part.detach()).contiguous().sort(stable=True)
            self.runs.append(keys)

    def summed(self, local: Tensor) -> Tensor:
        """Return the sum of `local` over the ranks that split the rows."""
        return own_piece(wrap_result(self.call, local, self.rest.summed_over(self.axes)), self.rest)

    def count_below(self, keys: Tensor) -> Tensor:
        """Return how many values of each whole row are below each of its `keys`."""
        keys = keys.to(self.runs[0].dtype)
        return self.summed(reduce(Tensor.add_, (torch.searchsorted(run, keys) for run in self.runs)))

    def count_numbers(self) -> Tensor:
        """Return how many values of each row are not NaN."""
        run = self.runs[0]
        if not self.local.is_floating_point():
            return torch.full((*run.shape[:-1], 1), self.length, device=run.device)
        return self.count_below(run.new_full((*run.shape[:-1], 1), torch.iinfo(run.dtype).max))

    def pick(self, places: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the values at `places` in each sorted row, and this rank's partial value of their indices."""
        keys, places = self.runs[0], places.expand(*self.local.shape[:-1], -1)
        found, steps = torch.zeros_like(places), torch.arange(-128, 128, device=keys.device)
        for shift in range(8 * keys.itemsize - 8, -1, -8):
            candidates = found.unsqueeze(-1) + steps * (1 << shift)
            below = self.count_below(candidates.flatten(-2)).view(candidates.shape)
            last = (below <= places.unsqueeze(-1)).sum(-1, keepdim=True) - 1
            found = candidates.gather(-1, last).squeeze(-1) + (1 << shift) // 2
        found = found.to(keys.dtype)
        if not self.with_indices:
            return from_sort_keys(found, self.local.dtype), None
        first, stop = (torch.searchsorted(keys, found, right=right) for right in (False, True))
        ties = all_gather_results(
            self.call, (stop - first).unsqueeze(-2), one_row_each(self.layout, [self.dim]), [self.dim]
        )
        earlier = ties[..., : self.call.mesh.index(self.axes), :].sum(-2)
        at = first + places - below.gather(-1, last).squeeze(-1) - earlier
        elsewhere = (at < first) | (at >= stop)
        index = never_empty(self.order, self.layout, [self.dim], 0).gather(-1, at.masked_fill(elsewhere, 0))
        values = never_empty(self.local, self.layout, [self.dim], 0).gather(-1, index).masked_fill(elsewhere, 0)
        return self.summed(values), global_indices(index, self.layout, self.dim).masked_fill(elsewhere, 0)


def _is_one_of_few_rows(call: Call, dim: int | None) -> bool:
    """Return whether `dim` is split, and no whole dim is long enough to take the split over."""
    x, layout = call.x, call.layout
    if not x.ndim or not guard_or_false(x.numel() > 1) or not (x.is_floating_point() or x.dtype in _INTEGERS):
        return False
    call.validate()
    if dim is None:
        return bool(layout.splits)
    axes = axes_on(layout, [dim % x.ndim])
    free = [n for other, n in enumerate(x.shape) if other != dim % x.ndim and not layout.on(other)]
    return bool(axes) and all(guard_or_false(n < ROWS_PER_RANK * call.mesh.count(axes)) for n in free)


def _with_whole_rows(call: Call, dim: int | None) -> Tensor | None:
    """Return the operand with the split of `dim` added to that of another dim, if that is long, or else None.

    Selecting by counts takes 2 KiB a row, which is too much for many rows.
    """
    if dim is None:
        return None
    x, dim, layout = call.x, dim % call.x.ndim, call.layout.reduced
    for other in (split.dim for split in layout.off(dim)):
        axes = axes_on(layout, [dim, other])
        if guard_or_false(x.shape[other] >= ROWS_PER_RANK * call.mesh.count(axes)):
            return redistributed(x, also_over(layout.without(dim), other, x.shape[other], axes))
    return None


def _reduced(call: Call, local: Tensor, dim: int | None) -> Tensor:
    """Wrap `local`, which has an entry for each place in each row, as the result. The places become dim 0."""
    x, count = call.x, local.shape[-1]
    keepdim, local = call.get("keepdim", False), local.movedim(-1, 0)
    if dim is None:
        return wrap_result(call, local.reshape(count, *[1] * (x.ndim * keepdim)), call.mesh.whole)
    layout = after_reducing(call.layout, [dim % x.ndim], keepdim).reduced
    local = local.unsqueeze(dim % x.ndim + 1) if keepdim else local
    return wrap_result(call, local, layout.with_splits(split.at(split.dim + 1) for split in layout.splits))


def _kth(call: Call, x: Tensor, dim: int | None) -> tuple[_SortedRows, Tensor, Any]:
    """Return the sorted rows of `x`, and what their `pick` gives for the call's median or k-th value."""
    rows = _SortedRows(call, x, dim, with_indices=dim is not None)
    if call.name == "kthvalue":
        if not guard_or_false(call["k"] >= 1) or not guard_or_false(call["k"] <= rows.length):
            raise RuntimeError(f"kthvalue(): selected number k out of range for dimension {dim}")
        place = torch.full((1,), call["k"] - 1, device=x.device)
    elif call.name == "nanmedian":
        place = (rows.count_numbers() - 1).clamp(min=0) // 2
    else:  # the first NaN, if there is one
        numbers = rows.count_numbers()
        place = torch.where(numbers < rows.length, numbers, (rows.length - 1) // 2)
    return rows, *rows.pick(place)


@decomposition("median.default nanmedian.default")
def median_of_all(call: Call) -> Any:
    def find(x: Tensor) -> Tensor:
        return _kth(call, x, None)[1].reshape(()).clone()

    if not _is_one_of_few_rows(call, None):
        return NotImplemented
    return shared_among_ties(call.x, find, list(range(call.x.ndim)), True)


@decomposition("median.dim nanmedian.dim kthvalue.default")
def kth_of_rows(call: Call) -> Any:
    dim = call["dim"]
    if not _is_one_of_few_rows(call, dim):
        return NotImplemented
    if (moved := _with_whole_rows(call, dim)) is not None:
        return call_with(call, self=moved)
    rows, values, index = _kth(call, call.x, dim)
    return tuple(_reduced(call, local, dim).squeeze(0).clone() for local in (values, rows.summed(index)))


@decomposition("quantile.default quantile.scalar nanquantile.default nanquantile.scalar")
def quantile(call: Call) -> Any:
    x, q, dim, way = call.x, call["q"], call["dim"], call["interpolation"]
    if call.traced or type(q) is ShardTensor or not _is_one_of_few_rows(call, dim):
        return NotImplemented
    if (moved := _with_whole_rows(call, dim)) is not None:
        return call_with(call, self=moved)
    if not isinstance(q, Tensor):
        q = torch.full((), q, dtype=x.dtype, device=x.device)
    elif q.is_cpu and not ((q >= 0) & (q <= 1)).all():  # on a GPU torch does not check either
        raise RuntimeError("quantile() q values must be in the range [0, 1]")
    rows = _SortedRows(call, x, dim, with_indices=x.requires_grad and torch.is_grad_enabled())
    numbers, last = rows.count_numbers(), rows.length - 1
    shares = shared_piece(q, call.mesh.whole, rows.rest).reshape(-1).to(torch.float64 if _WIDE_PLACES else x.dtype)
    if call.name == "nanquantile":
        places = (shares * (numbers - 1)).clamp(min=0)
    else:
        places = torch.where(numbers < rows.length, last, shares * last)
    below, above = places.long(), places.ceil().long()
    if way in ("linear", "midpoint"):
        weights = (places - below).to(x.dtype) if way == "linear" else 0.5
        lower, higher = rows.pick(torch.cat([below, above], -1))[0].tensor_split(2, -1)
        found = torch.lerp(lower, higher, weights)
    else:
        found, _ = rows.pick({"lower": below, "higher": above, "nearest": places.round().long()}[way])
    result = _reduced(call, found, dim)
    return result if q.ndim else result.squeeze(0).clone()
