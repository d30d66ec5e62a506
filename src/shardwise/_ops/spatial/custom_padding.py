"""Running a user's padding function (a rule with `pads=True`) as one copy of the piece and one exchange for the border.

Every rank finds the same `PaddingMap`, and knows all pieces. So it plans alone what it sends and receives, once for
each shape and layout. Backward is the same plan in reverse. A graph has one call for each, which plans at run time.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._comm.exchange import Exchange
from shardwise._comm.groups import MESHES
from shardwise._comm.transfer import Transfer, finished
from shardwise._graph.multi_step_op import run_multi_step_single
from shardwise._layout import Layout, Shape, StaticLayout
from shardwise._layout.arranging import axes_on, in_ranges
from shardwise._layout.cuts import padded
from shardwise._layout.halo import Rows
from shardwise._layout.sizes import dense_strides
from shardwise._ops.indexing.routing import SplitTable, locate
from shardwise._ops.pieces import accumulation_dtype, readonly_piece
from shardwise._ops.spatial.halo_buffer import ReservedRows, from_halo_buffer, rows_to_reserve
from shardwise._ops.spatial.padding_map import NotAPadding, PaddingMap, interior, require_rows_alike, trace_padding
from shardwise._refusal import refusal
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import from_local
from shardwise._tensor.scope import SCOPE
from shardwise._tensor.spec import Order, Spec, dense_spec, order_of
from shardwise._torch.device_cache import device_cache
from shardwise._torch.dispatcher import DisableAutocast, DisableTorchFunction, disable_current_modes
from shardwise._torch.functions import make_apply
from shardwise._torch.tracing import is_traced, size_hint

PADDINGS: dict[str, Callable[[Tensor], Any]] = {}
"""Each padding with its settings, by a name that a graph can hold. Dynamo enters them before any graph runs."""


class PaddingMargins(NamedTuple):
    """The rows that a padding adds before and after each dim, and the order of its result's dims in memory."""

    before: Shape
    after: Shape
    order: Shape


class _SplitPadding(NamedTuple):
    """One padding of one split tensor. Elements move along `dims`, and all rows of the other dims are treated alike."""

    name: str
    dims: Shape
    margins: PaddingMargins
    shape: Shape
    layout: Layout
    reserved: ReservedRows = ReservedRows(0, 0, 0)
    """The rows round this rank's result that are left for a convolution's halo."""

    @property
    def result(self) -> tuple[Shape, Layout]:
        """The shape and the layout of the padded tensor."""
        before, after, _ = self.margins
        shape = tuple(n + a + b for n, a, b in zip(self.shape, before, after, strict=True))
        return shape, self.layout.with_splits(
            s._replace(sizes=padded(s.sizes, before[s.dim], after[s.dim])) if before[s.dim] + after[s.dim] else s
            for s in self.layout.splits
        )


@contextmanager
def _on_the_host(name: str, shape: Shape) -> Iterator[None]:
    """Run plain code whatever the caller has turned on, and refuse a function that turns out to be no padding."""
    like, SCOPE.like = SCOPE.like, None
    try:
        with (
            disable_current_modes(),
            DisableAutocast(),
            torch.inference_mode(False),
            torch.device("cpu"),
            torch.enable_grad(),
        ):
            yield
    except NotAPadding as reason:
        raise refusal(
            f"{name.partition(' ')[0]} has a rule with pads=True, but on an input of shape {shape} it {reason}. "
            "Remove the rule, and it runs op by op, or give the rule to the part that only pads."
        ) from None
    finally:
        SCOPE.like = like


@lru_cache(maxsize=64)
def _cached_map(name: str, dims: Shape, sizes: Shape, ndim: int) -> PaddingMap:
    """Trace the padding on an input with these `sizes` along `dims`, and one row in every other dim."""
    size_of = dict(zip(dims, sizes, strict=True))
    try:
        return trace_padding(PADDINGS[name], tuple(size_of.get(dim, 1) for dim in range(ndim)))
    except (RuntimeError, IndexError, ValueError, AssertionError) as error:
        raise NotAPadding(f"fails with one row in each dim that has a label ({error})") from error


def _map_for(name: str, dims: Shape, shape: Shape) -> PaddingMap:
    return _cached_map(name, dims, tuple(shape[dim] for dim in dims), len(shape))


def margins_of(name: str, dims: Shape, x: ShardTensor) -> PaddingMargins:
    """Return the margins that `PADDINGS[name]` adds to `x`. A graph takes them from the sizes at tracing."""
    return _margins(name, dims, tuple(map(size_hint, x.shape)), x._spec.order, x.dtype)


@lru_cache(maxsize=1024)
def _margins(name: str, dims: Shape, shape: Shape, order: Order, dtype: torch.dtype) -> PaddingMargins:
    with _on_the_host(name, shape):
        # A shape-only run raises for a bad input as one process does, and tells the memory format.
        y = PADDINGS[name](torch.empty_strided(shape, dense_strides(shape, order), dtype=dtype, device="meta"))
        if not isinstance(y, Tensor) or y.ndim != len(shape) or y.dtype is not dtype:
            raise NotAPadding(f"returns something other than one tensor with as many dims, of dtype {dtype}")
        before, after, *_ = _map_for(name, dims, shape)
        added = [a + b for a, b in zip(before, after, strict=True)]
        if any(m != n + rows or (rows and d not in dims) for d, (n, m, rows) in enumerate(zip(shape, y.shape, added))):
            raise NotAPadding("changes the size of a dim that has a label")
        one_row = tuple(n if dim in dims else 1 for dim, n in enumerate(shape))
        for dim in [dim for dim, n in enumerate(shape) if n != one_row[dim]]:
            require_rows_alike(PADDINGS[name], one_row, dim)
    return PaddingMargins(before, after, order_of(y.shape, y.stride()) or tuple(range(y.ndim)))


class _PaddingPlan(NamedTuple):
    """What this rank does. An *element* is one place along the padding's dims, with all rows of the other dims.

    The *pool* has the elements that arrive from peers, and then those of the piece that this rank's own border reads.
    """

    piece: Shape
    result: Shape
    inside: tuple[slice, ...]
    """Where the piece lies in the result."""
    front: Shape
    """The permutation that brings the padding's dims to the front."""
    sources: tuple[Tensor, ...]
    """The places in the piece of the elements that leave, and then of those for the pool."""
    targets: tuple[Tensor, ...]
    """The places in the result of the border's elements."""
    product: tuple[Tensor, Tensor, Tensor]
    """The rows, columns and weights of the sparse matrix from the pool to the border."""
    pool: int
    """The number of elements in the pool."""
    forth: "_Swap"
    back: "_Swap"


class _Swap(NamedTuple):
    """An exchange that replaces the first `leaving` elements of a list by the `arriving` ones of peers."""

    exchange: Exchange | None
    leaving: int
    arriving: int
    label: tuple[str, ...]

    def start(self, elements: Tensor) -> Transfer:
        if self.exchange is None:
            return finished(elements)

        def joined(arrived: Tensor) -> Tensor:
            with DisableAutocast():
                return torch.cat([arrived.view(self.arriving, *elements.shape[1:]), elements[self.leaving :]])

        return self.exchange.start(elements[: self.leaving].reshape(-1), self.label).then(joined)


def _held(elements: Tensor, dims: Shape, shape: Shape, layout: Layout) -> tuple[Tensor, Tensor]:
    """Return each element's owner among the ranks that split `dims`, and its number in the owner's piece."""
    table = SplitTable.of(shape, layout, dims)
    owners, sizes = locate(table, torch.unravel_index(elements, table.shape))
    return owners.expand_as(elements), sizes


@device_cache(maxsize=256)
def _plan(padding: _SplitPadding, dtype: torch.dtype, device: torch.device) -> _PaddingPlan:
    name, dims, margins, shape, layout, reserved = padding
    mesh, axes, (result_shape, result) = layout.mesh, axes_on(layout, dims), padding.result
    here, count = mesh.index(axes), math.prod(shape[dim] for dim in dims)
    piece, local = layout.local_shape(shape), list(result.local_shape(result_shape))
    with _on_the_host(name, shape):
        before, after, targets, sources, weights = _map_for(name, dims, shape)
        if (before, after) != margins[:2]:
            raise NotAPadding("adds other margins than for the shape that it was compiled for")
        if not (dtype.is_floating_point or dtype.is_complex or torch.equal(weights, weights.round())):
            raise NotAPadding(f"takes fractions of elements of dtype {dtype}")
        readers, targets = _held(targets, dims, result_shape, result)
        border, rows = targets[readers == here].unique(return_inverse=True)
        rows = rows[sources[readers == here] >= 0]
        readers, weights, sources = [column[sources >= 0] for column in (readers, weights, sources)]

        def by_peer(peers: Tensor, elements: Tensor) -> tuple[Tensor, Tensor, list[int]]:
            """Return the distinct elements sorted by peer, each given one's place among them, and each peer's count.

            This rank's own elements come last, and are not counted.
            """
            keys, places = (peers.where(peers != here, mesh.count(axes)) * count + elements).unique(return_inverse=True)
            return keys % count, places, torch.bincount(keys // count, minlength=mesh.count(axes) + 1).tolist()[:-1]

        owners, sources = _held(sources, dims, shape, layout)
        given, _, sent = by_peer(readers[owners == here], sources[owners == here])
        pool, columns, got = by_peer(owners[readers == here], sources[readers == here])
        travels = bool((owners != readers).any())
        product = (
            rows.to(device),
            columns.to(device),
            weights[readers == here, None].to(accumulation_dtype(dtype)).to(device),
        )
        in_piece = torch.stack(torch.unravel_index(given, [piece[dim] for dim in dims]))
        in_result = torch.stack(torch.unravel_index(border, [local[dim] for dim in dims]))
        if reserved.before:
            in_result[dims.index(reserved.dim)] += reserved.before
        source_places, target_places = tuple(in_piece.to(device)), tuple(in_result.to(device))

    others = tuple(dim for dim in range(len(shape)) if dim not in dims)
    width, label = math.prod(piece[dim] for dim in others), ("padding", "", f"of {shape}, by {margins[:2]}")

    def swap(leaving: list[int], arriving: list[int]) -> _Swap:
        out, back = [{peer: n * width for peer, n in enumerate(side) if n} for side in (leaving, arriving)]
        exchange = Exchange(mesh, axes, out, back, few_peers=True) if travels else None
        return _Swap(exchange, sum(leaving), sum(arriving), label)

    first = [0 if any(mesh.index(split.axes) for split in layout.on(dim)) else n for dim, n in enumerate(before)]
    first[reserved.dim] += reserved.before
    local[reserved.dim] += reserved.before + reserved.after
    geometry = piece, tuple(local), interior(tuple(first), piece), (*dims, *others)
    return _PaddingPlan(*geometry, source_places, target_places, product, len(pool), swap(sent, got), swap(got, sent))


def _multiplied(rows: Tensor, columns: Tensor, weights: Tensor, elements: Tensor, count: int) -> Tensor:
    """Multiply a sparse matrix of `count` rows by a list of elements. Half precision is rounded once."""
    rest = elements.shape[1:]
    products = elements.index_select(0, columns).view(len(columns), math.prod(rest)) * weights
    total = products.new_zeros(count, products.shape[1]).index_add_(0, rows, products)
    return total.to(elements.dtype).view(count, *rest)


def _forward(padding: _SplitPadding, x: Tensor) -> Tensor:
    plan, reserved = _plan(padding, x.dtype, x.device), padding.reserved
    arriving = plan.forth.start(x.permute(plan.front)[plan.sources].contiguous())
    y = x.new_empty_strided(plan.result, dense_strides(plan.result, padding.margins.order))
    y[plan.inside] = x
    for start, length in ((0, reserved.before), (plan.result[reserved.dim] - reserved.after, reserved.after)):
        if length:
            y.narrow(reserved.dim, start, length).zero_()
    y.permute(plan.front)[plan.targets] = _multiplied(*plan.product, arriving.wait(), len(plan.targets[0]))
    return y


def _adjoint(padding: _SplitPadding, grad: Tensor) -> Tensor:
    plan = _plan(padding, grad.dtype, grad.device)
    (rows, columns, weights), of_border = plan.product, grad.permute(plan.front)[plan.targets].contiguous()
    returning = plan.back.start(_multiplied(columns, rows, weights, of_border, plan.pool))
    of_x = grad.new_empty_strided(plan.piece, dense_strides(plan.piece, padding.margins.order)).copy_(grad[plan.inside])
    of_x.permute(plan.front).index_put_(plan.sources, returning.wait(), accumulate=True)
    return of_x


def _resume(
    fields: tuple[str, Shape, PaddingMargins],
    static: StaticLayout,
    adjoint: bool,
    tensors: list[Tensor],
    sizes: list[int],
) -> Tensor:
    """Run the padding or its adjoint for a graph. The result has its dims in the order that they have in memory."""
    ndim = tensors[0].ndim
    padding = _SplitPadding(*fields, tuple(sizes[:ndim]), static.unflatten(MESHES[static.mesh], iter(sizes[ndim:])))
    return (_adjoint if adjoint else _forward)(padding, tensors[0]).permute(padding.margins.order)


class _Pad(torch.autograd.Function):
    """Computes the padding of a piece, or its adjoint. Each is the other's backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, padding: _SplitPadding, adjoint: bool) -> Tensor:
        ctx.reverse = padding, not adjoint
        if not is_traced(x):
            with DisableTorchFunction():  # a split model's mode would look at each op
                return (_adjoint if adjoint else _forward)(padding, x)
        (shape, layout), order = (padding.shape, padding.layout) if adjoint else padding.result, padding.margins.order
        work, local = partial(_resume, padding[:3], padding.layout.static, adjoint), layout.local_shape(shape)
        y = run_multi_step_single(
            "padding", work, [x], [*padding.shape, *padding.layout.flat_sizes], [local[dim] for dim in order]
        )
        return y.permute([order.index(dim) for dim in range(x.ndim)])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _pad(grad, *ctx.reverse), None, None


_pad = make_apply(_Pad, direct=True)


def _lowered(name: str, dims: Shape, margins: PaddingMargins, spec: Spec) -> tuple[_SplitPadding, Spec, Rows | None]:
    """Return the padding for an input with `spec`, the result's spec, and its piece's rows in a halo buffer, if any."""
    grown = [dim for dim in dims if margins.before[dim] + margins.after[dim]]
    padding = _SplitPadding(name, dims, margins, spec.shape, in_ranges(spec.layout, spec.shape, grown))
    (shape, layout), order = padding.result, None if list(margins.order) == sorted(margins.order) else margins.order
    result = dense_spec(shape, order, spec.dtype, layout, spec.traced)
    sides = {dim: (margins.before[dim], margins.after[dim]) for dim in grown}
    reserved = None if spec.traced else rows_to_reserve(spec.shape, spec.dtype, padding.layout, sides)
    if reserved is None or not (reserved.before or reserved.after):
        return padding, result, None
    return (
        padding._replace(reserved=reserved),
        result,
        Rows(reserved.dim, reserved.before, layout.local_shape(shape)[reserved.dim]),
    )


_cached_lowered = lru_cache(maxsize=1024)(_lowered)


def paddings_planned() -> int:
    """Return how often eager code has padded by a plan, which tells `testing` that a rule has been used."""
    return sum(_cached_lowered.cache_info()[:2])


def apply_padding(x: ShardTensor, name: str, dims: Shape, margins: PaddingMargins) -> Tensor:
    """Return `PADDINGS[name](x)`. Along a split dim, the first and the last rank get the new rows."""
    padding, spec, own = (_lowered if x._spec.traced else _cached_lowered)(name, dims, margins, x._spec)
    local = _pad(readonly_piece(x, padding.layout), padding, False)
    return from_halo_buffer(local, spec, own, False) if own else from_local(local, spec.layout, spec.layout, spec)
