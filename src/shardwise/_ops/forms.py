"""The ways to write a rule, and what handlers have in common."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._layout import Layout, Shape, Split
from shardwise._layout.sizes import holds, most
from shardwise._tensor.bridge import assemble, localize
from shardwise._tensor.call import Call
from shardwise._tensor.functional import result_of, with_extra_row
from shardwise._tensor.pattern import Pattern
from shardwise._tensor.rules import RULES, Dims, Ops, Rule

Labels = list[Hashable | None]
Relation = Callable[[Call], Dims | None]


def rule(ops: Ops, dims: str | Relation, *, summed: str = "", whole: str = "", added: str = "", **options: Any) -> None:
    """`dims` is a pattern, or a function for dims that depend on arguments. See `Rule` for the options."""
    options.setdefault("takes_empty", bool(summed))
    relate = Pattern(dims, summed, whole) if isinstance(dims, str) else dims
    RULES.add(ops, Rule(relate, frozenset(added.split()), **options))


def dims_named(call: Call, *names: str, ndim: int | None = None) -> list[int]:
    """The dims that these arguments name, from 0. None or an empty list means all dims."""
    ndim = call.x.ndim if ndim is None else ndim
    found: list[int] = []
    for value in (call.get(name) for name in names):
        found += [value] if isinstance(value, int) else value or range(ndim)
    return [dim % ndim for dim in found] if ndim else []


def along(*names: str) -> Relation:
    """The op works along the dims that these arguments name, and treats the others independently.

    Operands with as many dims as the first match it, and the rest are whole. A result with fewer dims
    has lost the named ones.
    """

    def relate(call: Call) -> Dims | None:
        return independent_except(call, dims_named(call, *names))

    return relate


def independent_except(call: Call, dims: Iterable[int]) -> Dims:
    ndim, whole = call.x.ndim, set(dims)
    labels: list[Hashable | None] = [None if dim in whole else dim for dim in range(ndim)]
    inputs = [labels if o.tensor.ndim == ndim else [None] * o.tensor.ndim for o in call.operands]
    ranks = [len(output.shape) if output else 0 for output in call.outputs]
    kept = [label for label in labels if label is not None]
    return Dims(inputs, [((labels if n >= ndim else kept) + [None] * n)[:n] for n in ranks], broadcasts=False)


def moving(order: Callable[[Call, list[Hashable | None]], Sequence[Hashable | None]]) -> Relation:
    """A rule for one operand, from a function that rearranges its labels. A label that is lost must be whole."""

    def relate(call: Call) -> Dims:
        labels: list[Hashable | None] = list(range(call.x.ndim))
        return Dims([labels], [order(call, list(labels))] * len(call.outputs))

    return relate


def on_cpu(call: Call) -> bool:
    return call.x.device.type == "cpu"


def own_piece(x: Tensor, layout: Layout) -> Tensor:
    """This rank's piece of `x` in `layout`, for work in which each rank's result is its own."""
    return localize(x, layout, layout)


def shared_piece(x: Tensor, layout: Layout, work: Layout) -> Tensor:
    """The same, where the work is split as in `work`: copies of `x` get terms of its gradient."""
    return localize(x, layout, layout.summed_over(work.split_axes - layout.split_axes))


def joined(call: Call, local: Tensor, layout: Layout, stride: Shape | None = None) -> Tensor:
    """The result of `call` that the ranks' `local` make up in `layout`, by default contiguous."""
    shape = list(local.shape)
    for dim in {split.dim for split in layout.splits}:
        shape[dim] = 1
    for split in layout.splits:
        shape[split.dim] *= split.outer * split.total
    return assemble(local, *result_of(call, tuple(shape), stride, local.dtype, layout))  # type: ignore[no-any-return]


def after_reducing(layout: Layout, dims: Sequence[int], keepdim: bool, op: str = "sum") -> Layout:
    """The layout of local reductions over `dims`: the axes that split those are pending."""
    kept = [s if keepdim else s.at(s.dim - sum(dim < s.dim for dim in dims)) for s in layout.off(*dims)]
    return Layout(layout.grid, tuple(kept), tuple((axis, op) for axis in axes_on(layout, dims)))


def one_range_each(layout: Layout, dim: int, size: int) -> tuple[Layout, Split]:
    """`layout`, or the nearest one in which each rank has one range of `dim`; and the split of that dim."""
    split = layout.plain_split(dim)
    if split is None:
        axes = axes_on(layout, [dim])
        split = Split.chunked(dim, axes, size, layout.grid)
        layout = with_split(layout, split)
    return layout, split


def axes_on(layout: Layout, dims: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted({axis for dim in dims for split in layout.on(dim) for axis in split.axes}))


def with_split(layout: Layout, split: Split) -> Layout:
    """`layout` with `split` in place of whatever splits its dim."""
    return layout.with_splits([*layout.off(split.dim), split])


def from_all_ranks(
    call: Call, local: Tensor, layout: Layout, dims: Sequence[int], grad: Layout | None = None
) -> Tensor:
    """The ranks' partial results `local`, which lie as in `layout`, joined along `dims` on every rank.

    By default all ranks go on to compute the same from them.
    """
    shared = layout.with_splits(layout.off(*dims))
    return localize(joined(call, local, layout), shared, grad or shared)


def one_row_each(layout: Layout, dims: Sequence[int]) -> Layout:
    """The layout of local reductions over `dims` that keep them."""
    rows = [Split(dim, axes, (1,) * layout.grid.count(axes)) for dim in dims if (axes := axes_on(layout, [dim]))]
    return layout.with_splits([*layout.off(*dims), *rows])


def never_empty(local: Tensor, layout: Layout, dims: Iterable[int], value: Any) -> Tensor:
    """`local`, with a row that changes no result added along each split dim in which it may have none."""
    for dim in dims:
        if layout.on(dim) and not holds(local.shape[dim] > 0):
            local = with_extra_row(local, dim, value)
    return local


def global_indices(index: Tensor, layout: Layout, dim: int) -> Tensor:
    """Indices along `dim` of this rank's piece, as indices of the whole tensor."""
    found, scale = torch.zeros_like(index), 1
    for split in reversed(layout.on(dim)):
        size = most(split.size(layout.grid), 1)
        row = index // size % most(split.outer, 1)
        found = found + (row * split.total + split.start(layout.grid) + index % size) * scale
        index, scale = index // most(size * split.outer, 1), scale * split.outer * split.total
    return found


def changed(call: Call, /, **arguments: Any) -> Any:
    """The op again, with other values for some arguments."""
    args, kwargs = list(call.args), dict(call.kwargs)
    for name, value in arguments.items():
        call.slot(name).put(args, kwargs, value)
    return call.op(*args, **kwargs)


def along_dim(values: Tensor, dim: int, ndim: int) -> Tensor:
    """A vector, shaped to broadcast along `dim` of a tensor with `ndim` dims."""
    return values.view(-1, *[1] * (ndim - 1 - dim))


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which to add up values of `dtype`."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point or dtype.is_complex else dtype
