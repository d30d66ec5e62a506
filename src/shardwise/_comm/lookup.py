"""Reading and reducing into the rows of a split table, by their global numbers.

Each rank sorts out the distinct rows that it names and does not have. It tells their owners how many, then
which, and then those rows alone travel. A gather and a scatter of sums are each other's backward. They keep nothing
but the indices, and plan again, because a graph cannot keep a plan whose size depends on data.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from shardwise._comm.groups import MESHES
from shardwise._comm.multi_step_op import in_steps
from shardwise._comm.observers import doing, is_pretended, tell_assumption
from shardwise._comm.reduce import neutral
from shardwise._comm.rows import send_rows
from shardwise._compat.dispatcher import applier, without_autocast
from shardwise._sharding import Layout, Outline, Shape, Split
from shardwise._sharding.sizes import cuts_of


class SplitTable(NamedTuple):
    """The leading dims of a tensor, with one index for each. A row is all that lies behind them."""

    shape: Shape
    layout: Layout
    wraps: bool
    """Whether negative indices count from the end."""
    silent: tuple[int, ...] = ()
    """Axes along which all ranks name the same rows. Each serves its own, and nothing travels."""

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(sorted(self.layout.split_axes - set(self.silent)))


class _OutOfBounds(IndexError, RuntimeError):
    """Torch raises one or the other, depending on the op."""


class _Requests:
    """Which rows this rank needs from its peers, and which they need from it."""

    def __init__(self, table: SplitTable, indices: Sequence[Tensor]) -> None:
        self.mesh, self.axes = table.layout.mesh, table.axes
        self.count = math.prod(table.layout.local_shape(table.shape))
        self.shape = torch.broadcast_shapes(*(index.shape for index in indices))
        if is_pretended():
            self._assume(table, indices[0])
            return
        fault = _first_fault(table, indices) if math.prod(self.shape) else None
        if fault or not math.prod(self.shape):
            owner = self.rows = indices[0].new_empty(0, dtype=torch.int64)
        else:
            owner, self.rows = (t.expand(self.shape).reshape(-1) for t in _locate(table, indices))

        # Rows that no peer is asked for get the key -1, which sorts first.
        self.away = (owner != self.mesh.index(self.axes)).nonzero().squeeze(1)
        span, peers = max(math.prod(table.shape), 1), self.mesh.count(self.axes)
        keys = (owner[self.away] * span + self.rows[self.away]).clamp_(min=-1)
        keys, slots = torch.cat([keys.new_full((1,), -1), keys]).unique(return_inverse=True)
        self.slots, keys = slots[1:], keys[1:]
        """For each pick that is `away`, 1 + its place among the distinct rows, or 0 if it is left to a silent peer."""

        news = keys.new_tensor([0, *(fault or (0, -1))]).repeat(peers, 1)
        news[:, 0] = torch.bincount(keys // span, minlength=peers)
        heard = self._send(news, [1] * peers, [1] * peers).tolist()
        for _, index, size in heard:
            if size >= 0:
                raise _OutOfBounds(f"index {index} is out of bounds for a dimension with size {size}")
        self.wanted, self.served = news[:, 0].tolist(), [count for count, _, _ in heard]
        self.asked = self.to_owners((keys % span).to(torch.int32 if span < 2**31 else torch.int64)).long()

    def _assume(self, table: SplitTable, like: Tensor) -> None:
        """Without values, the picks count as spread evenly over the rows, and so do the peers'."""
        tell_assumption("The indices of a look-up at {} are taken as random. Those of a sorted mesh send far less.")
        picks, peers, total = math.prod(self.shape), self.mesh.count(self.axes), math.prod(table.shape)
        each, here = min(picks // peers, -(-total // peers)), self.mesh.index(self.axes)
        self.wanted = self.served = [each * (peer != here) for peer in range(peers)]
        self.rows = like.new_empty(picks, dtype=torch.int64)
        self.away, self.slots = (like.new_empty(picks - picks // peers, dtype=torch.int64) for _ in range(2))
        self._send(like.new_empty(peers, 3, dtype=torch.int64), [1] * peers, [1] * peers)
        self.asked = self.to_owners(like.new_empty(sum(self.wanted), dtype=torch.int32)).long()

    def to_owners(self, rows: Tensor) -> Tensor:
        return self._send(rows, self.wanted, self.served)

    def from_owners(self, rows: Tensor) -> Tensor:
        return self._send(rows, self.served, self.wanted)

    def _send(self, x: Tensor, sent: list[int], got: list[int]) -> Tensor:
        return send_rows(x, self.mesh, self.axes, sent, got, label=("look-up", "")) if self.axes else x


def _first_fault(table: SplitTable, indices: Sequence[Tensor]) -> tuple[int, int] | None:
    """An index that is out of range, and its dim's size."""
    ranges = torch.stack([end.long() for index in indices for end in index.aminmax()]).view(-1, 2).tolist()
    for (low, high), size in zip(ranges, table.shape, strict=True):
        if high >= size or low < (-size if table.wraps else 0):
            return (high if high >= size else low), size
    return None


def _locate(table: SplitTable, indices: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Each pick's owner, which is negative if that is a silent peer, and the row's number in the owner's piece."""
    owner = row = indices[0].new_zeros((), dtype=torch.int64)
    for dim, (index, size) in enumerate(zip(indices, table.shape, strict=True)):
        index, splits = index.long(), table.layout.on(dim)
        index = torch.where(index < 0, index + size, index) if table.wraps else index
        if not splits:
            row = row * size + index
        for split in splits:
            size //= split.extent
            inner = index
            if split.strided or len(splits) > 1:
                inner, row = index // size % split.total, row * split.outer + index // size // split.total % split.outer
            cuts, sizes, owners = map(index.new_tensor, (cuts_of(split.sizes), split.sizes, _owners(table, split)))
            piece = torch.bucketize(inner.contiguous(), cuts[1:-1], right=True)
            owner, row = owner + owners[piece], row * sizes[piece] + inner - cuts[piece]
    return owner, row


def _owners(table: SplitTable, split: Split) -> list[int]:
    """What each piece of `split` adds to its owner's position among the peers."""
    mesh, found = table.layout.mesh, []
    for place in product(*(range(mesh.shape[axis]) for axis in split.axes)):
        at = dict(zip(split.axes, place, strict=True))
        heard = all(at[axis] == mesh.coordinate[axis] for axis in split.axes if axis in table.silent)
        found.append(mesh.index(table.axes, [at.get(axis, 0) for axis in mesh.axes]) if heard else -len(mesh.ranks))
    return found


def _gather(table: SplitTable, x: Tensor, indices: list[Tensor]) -> Tensor:
    requests, ndim = _Requests(table, indices), len(indices)
    row_shape = x.shape[ndim:]

    def read(rows: Tensor) -> Tensor:
        if not requests.count:
            return x.new_empty(len(rows), *row_shape)
        # Flattening the dims would copy an expanded table.
        return x.index_select(0, rows) if ndim == 1 else x[torch.unravel_index(rows, x.shape[:ndim])]

    remote = torch.cat([x.new_zeros(1, *row_shape), requests.from_owners(read(requests.asked))])
    found = read(requests.rows.index_fill(0, requests.away, 0))
    found[requests.away] = remote[requests.slots]
    return found.contiguous().view((*requests.shape, *row_shape)).detach()


def _scatter(op: str, table: SplitTable, values: Tensor, indices: list[Tensor]) -> Tensor:
    requests, dtype = _Requests(table, indices), values.dtype
    row_shape = values.shape[len(requests.shape) :]
    values = values.reshape(len(requests.rows), math.prod(row_shape))
    if op in ("sum", "prod") and dtype in (torch.float16, torch.bfloat16):
        values = values.float()

    def reduce(target: Tensor, rows: Tensor, terms: Tensor) -> Tensor:
        if op == "sum":
            return target.index_add_(0, rows, terms)
        return target.scatter_reduce_(0, rows[:, None].expand_as(terms), terms, op if op == "prod" else f"a{op}")

    # This rank's rows, one for the picks that are left to silent peers, and then those that leave.
    both = values.new_full((requests.count + 1 + sum(requests.wanted), values.shape[1]), neutral(values.dtype, op))
    reduce(both, requests.rows.index_copy(0, requests.away, requests.count + requests.slots), values)
    own = reduce(both[: requests.count], requests.asked, requests.to_owners(both[requests.count + 1 :]))
    return own.to(dtype).view((*table.layout.local_shape(table.shape), *row_shape)).detach()


_Step = Callable[[SplitTable, Tensor, list[Tensor]], Tensor]


def _run(name: str, step: _Step, table: SplitTable, x: Tensor, indices: Sequence[Tensor], shape: Shape) -> Tensor:
    form = (table.layout.outline, table.wraps, table.silent)
    return in_steps(name, partial(_resume, step, *form), [x, *indices], [*table.shape, *table.layout.numbers], shape)


def _resume(
    step: _Step, outline: Outline, wraps: bool, silent: tuple[int, ...], tensors: list[Tensor], numbers: list[int]
) -> Tensor:
    x, *indices = tensors
    layout = outline.filled(MESHES[outline.mesh], iter(numbers[len(indices) :]))
    with without_autocast(), doing("look-up"):
        return step(SplitTable(tuple(numbers[: len(indices)]), layout, wraps, silent), x, indices)


class _DistributedGather(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, table: SplitTable, picks: Shape, *indices: Tensor) -> Tensor:
        ctx.table = table
        ctx.save_for_backward(*indices)
        return _run("fetch", _gather, table, x, indices, (*picks, *x.shape[len(indices) :]))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        indices = ctx.saved_tensors
        return distributed_scatter(grad, ctx.table, "sum", *indices), None, None, *[None] * len(indices)


class _DistributedScatter(Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, table: SplitTable, op: str, *indices: Tensor) -> Tensor:
        ndim = indices[0].ndim
        ctx.reverse = table, tuple(values.shape[:ndim])
        ctx.save_for_backward(*indices)
        shape = (*table.layout.local_shape(table.shape), *values.shape[ndim:])
        return _run(op, partial(_scatter, op), table, values, indices, shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        indices = ctx.saved_tensors
        return distributed_gather(grad, *ctx.reverse, *indices), None, None, *[None] * len(indices)


distributed_gather = applier(_DistributedGather)
"""`distributed_gather(piece, table, shape, *indices)`: the rows at `indices`, which broadcast to `shape`."""
distributed_scatter = applier(_DistributedScatter)
"""From `(values, table, op, *indices)` to this rank's piece of the reduced rows. Only "sum" may need a gradient."""
