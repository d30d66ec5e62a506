"""Deriving the layouts that ops work in from those of their operands."""

from collections.abc import Iterable, Sequence

from shardwise._layout.layout import Layout, MeshInfo, Shape, Split, axes_of, dims_of
from shardwise._layout.sizes import guard_or_false, known


def axes_on(layout: Layout, dims: Iterable[int]) -> tuple[int, ...]:
    """The mesh axes that split any of `dims`, in rising order."""
    return tuple(sorted(axes_of(split for dim in dims for split in layout.on(dim))))


def with_split(layout: Layout, split: Split) -> Layout:
    """`layout` with `split` in place of whatever splits its dim."""
    return layout.with_splits([*layout.off(split.dim), split])


def one_range_each(layout: Layout, dim: int, size: int) -> tuple[Layout, Split]:
    """The layout nearest to `layout` in which each rank has one range of `dim`, and the split of that dim.

    A dim that was flattened from split ones gives a rank several ranges. It is then cut anew, into chunks.
    """
    split = layout.plain_split(dim)
    if split is None:
        axes = axes_on(layout, [dim])
        split = Split.chunked(dim, axes, size, layout.mesh)
        layout = with_split(layout, split)
    return layout, split


def one_row_each(layout: Layout, dims: Sequence[int]) -> Layout:
    """The layout of the ranks' own reductions over `dims`, stacked: each rank has one row of each reduced dim."""
    rows = [Split(dim, axes, (1,) * layout.mesh.count(axes)) for dim in dims if (axes := axes_on(layout, [dim]))]
    return layout.with_splits([*layout.off(*dims), *rows])


def after_reducing(layout: Layout, dims: Sequence[int], keepdim: bool, op: str = "sum") -> Layout:
    """The layout of the ranks' own reductions over `dims`: partial values along the axes that split those."""
    kept = [s if keepdim else s.at(s.dim - sum(dim < s.dim for dim in dims)) for s in layout.off(*dims)]
    return Layout(layout.mesh, tuple(kept), tuple((axis, op) for axis in axes_on(layout, dims)))


def in_ranges(layout: Layout, shape: Sequence[int], dims: Sequence[int], whole: Sequence[int] = ()) -> Layout:
    """A layout without partial values, in which each rank has one range of each of `dims`, and all of `whole`.

    The axes that split a dim in `whole` move to the longest of `dims`.
    """
    layout = layout.reduced
    if any(map(layout.on, whole)):
        host = dims[0]
        for dim in dims[1:]:
            host = dim if guard_or_false(shape[dim] > shape[host]) else host
        axes = axes_on(layout, [*whole, host])
        split = Split.chunked(host, axes, shape[host], layout.mesh)
        layout = layout.with_splits([*layout.off(*whole, host), split])
    for dim in dims:
        if layout.on(dim):
            layout, _ = one_range_each(layout, dim, shape[dim])
    return layout


def longest(shape: Shape, dims: Iterable[int]) -> int | None:
    """The longest of `dims` that has more than one row. A size that tracing does not know counts as long."""
    best = None
    for dim in dims:
        if not known(shape[dim]):
            return dim
        if guard_or_false(shape[dim] > (1 if best is None else shape[best])):
            best = dim
    return best


def also_over(layout: Layout, dim: int, size: int, axes: Iterable[int]) -> Layout:
    """`layout` with `dim` split over `axes` too, which then split no other dim.

    Of the axes of any other split, `axes` must include all or none.
    """
    both = tuple(sorted({*axes, *axes_on(layout, [dim])}))
    if both == axes_on(layout, [dim]):
        return layout
    rest = layout.with_splits(split for split in layout.splits if not set(split.axes) & set(both))
    return with_split(rest, Split.chunked(dim, both, size, layout.mesh))


def merge_splits(mesh: MeshInfo, shape: Shape, offers: Iterable[Sequence[Split]]) -> Layout:
    """Combine the splits that several operands offer into a layout that uses every axis that any of them uses.

    Offers over more axes come first, and then earlier ones. The first to claim a dim and its axes keeps its cuts.
    """
    layout = mesh.whole
    for offer in sorted(offers, key=lambda offer: -sum(len(split.axes) for split in offer)):
        for dim in dims_of(offer):
            splits = [split for split in offer if split.dim == dim]
            axes = axes_of(splits)
            if layout.on(dim) or axes & layout.split_axes:
                layout = also_over(layout, dim, shape[dim], axes - layout.split_axes)
            else:
                layout = layout.with_splits([*layout.splits, *splits])
    return layout


def with_free_splits(layout: Layout, splits: Sequence[Split]) -> Layout:
    """`layout` with those of `splits` added whose dims and mesh axes it does not use yet."""
    for dim in dims_of(splits):
        offer = [split for split in splits if split.dim == dim]
        if not layout.on(dim) and not axes_of(offer) & layout.split_axes:
            layout = layout.with_splits([*layout.splits, *offer])
    return layout
