"""This module chooses the layouts in which attention runs: as given, after a Ulysses exchange, for a ring, or both.

Layouts here count dims as the scores do: batch dims, then rows, then columns. Choices rest on global sizes only.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shardwise._comm.groups import factored
from shardwise._comm.submeshes import translate_layout
from shardwise._layout import Layout, MeshInfo, Shape, Split
from shardwise._layout.arranging import axes_on, one_range_each, with_free_splits, with_split
from shardwise._layout.layout import axes_of
from shardwise._layout.sizes import ceil_div, guard_or_false, known
from shardwise._ops.attention.settings import attention_settings
from shardwise._refusal import refusal

IMBALANCE = 11, 10
"""Heads are exchanged only if no rank gets more than this fraction (numerator, denominator) of an equal share."""
SHORT = 256
"""With at most this many keys, a mask has too few blocks to be worth skipping, and every rank may keep a plain one."""


class AlignedOperand(NamedTuple):
    """This is an operand's shape and layout, with dims of size 1 in front so that it has as many as the scores."""

    shape: Shape
    layout: Layout

    @classmethod
    def of(cls, shape: Sequence[int], layout: Layout, ndim: int) -> "AlignedOperand":
        extra = ndim - len(shape)
        # Sharing the one row of a dim of size 1 is no gather, and that dim may broadcast.
        splits = [s.at(s.dim + extra) for s in layout.splits if not guard_or_false(shape[s.dim] == 1)]
        return cls((1,) * extra + tuple(shape), Layout(layout.mesh, tuple(splits)))

    @property
    def is_matrix(self) -> bool:
        return not any(guard_or_false(size == 1) for size in self.shape[-2:])

    def layout_following(self, layout: Layout, more: Iterable[Split] = ()) -> Layout:
        """Return a layout with those splits of `layout` and `more` along which this operand does not broadcast."""
        splits = *layout.splits, *more
        return layout.with_splits(split for split in splits if not guard_or_false(self.shape[split.dim] == 1))


class Strategy(NamedTuple):
    """A strategy has the layouts of the operands during the work, and that of the result afterwards."""

    row: int
    """This is the dim of the sequence."""
    result_layout: Layout
    rows: Layout
    """The queries and the result have this layout during the work. Its mesh may be a factored one."""
    keys: Layout
    columns: tuple[Split, ...]
    """These are the splits of the mask's last dim."""
    exchange: str = ""
    """This text says what is exchanged, such as "heads exchanged among 4 ranks"."""

    @property
    def work_axes(self) -> set[int]:
        """Return the mesh axes along which ranks do different work."""
        return self.rows.split_axes | self.keys.split_axes

    @property
    def has_whole_sequences(self) -> bool:
        """Tell whether every rank has all queries and keys of some samples and heads, so that any kernel can run."""
        if any(layout.mesh.count(axes_on(layout, [self.row])) > 1 for layout in (self.rows, self.keys)):
            return False
        ranges = all(self.rows.plain_split(dim) for dim in self.rows.split_dims)
        return ranges and all(guard_or_false(size > 0) for split in self.rows.splits for size in split.sizes)

    @property
    def method(self) -> str:
        """Describe the communication in words. The text is empty if there is none."""
        mesh, along_keys = self.keys.mesh, set(axes_on(self.keys, [self.row]))
        ring, merged = mesh.count(along_keys & self.rows.split_axes), mesh.count(along_keys - self.rows.split_axes)
        parts = [
            self.exchange,
            f"keys passed among {ring} ranks" * (ring > 1),
            f"{merged} results merged" * (merged > 1),
        ]
        return ", ".join(filter(None, parts))


def choose_strategy(
    shape: Shape,
    group: int,
    q: AlignedOperand,
    k: AlignedOperand,
    v: AlignedOperand,
    mask: AlignedOperand | None,
    sparse: bool,
) -> Strategy:
    """Choose the strategy that sends least, for scores of `shape`.

    `group` query heads share each head of `k` and `v`, which have one batch shape. With `sparse`, blocks of scores may
    be hidden, and only a ring then sends no more than is read.
    """
    row, head = len(shape) - 2, len(shape) - 3
    grouped = not guard_or_false(group == 1)

    def per_query(split: Split) -> Split:
        return split.scaled(group) if grouped and split.dim == head else split

    result_layout = q.layout.without(row + 1)
    if q.layout.on(row + 1) and not guard_or_false(shape[row] == 1):
        result_layout = with_split(
            result_layout, _chunked(q.layout, row, shape[row], axes_on(q.layout, [row, row + 1]))
        )
    for part in (k, v):
        result_layout = with_free_splits(result_layout, [per_query(split) for split in part.layout.off(row, row + 1)])
    result_layout = rows = with_free_splits(result_layout, mask.layout.off(row + 1) if mask else ())

    batch = rows.without(row)
    if grouped and rows.on(head):  # cut between groups only
        rows, split = one_range_each(rows, head, shape[head])
        split = split.recut(k.shape[head], 1 - group, 1, group)
        rows, batch = with_split(rows, per_query(split)), with_split(batch, split)
    keys = k.layout_following(batch)

    # No split of the keys is given up: the mesh axes that no batch dim has taken split their rows.
    columns = [split.at(row) for split in mask.layout.on(row + 1)] if mask else []
    axes = (k.layout.split_axes | v.layout.split_axes) - keys.split_axes
    axes |= axes_of(columns) - rows.split_axes
    if not axes or guard_or_false(shape[-1] == 1):
        return Strategy(row, result_layout, rows, keys, ())

    ranks, both_split = rows.mesh.count(axes), axes == set(axes_on(rows, [row]))
    if both_split and _queries_are_few(ranks, q.shape, k.shape):
        rows, both_split = rows.without(row), False
    for degree in _ulysses_degrees(ranks, q, k, sparse) if both_split else ():
        if not (found := _inner_axes(rows.mesh, sorted(axes), degree)):
            continue
        (mesh, inner), fair = found, attention_settings().ulysses_degree is None
        new_rows, new_keys = (_carried(layout, mesh) for layout in (rows, keys))
        ring = set(axes_on(new_rows, [row])) - inner
        for dim in reversed(range(row)):
            if shares := _ulysses_split(new_rows, dim, inner, k, mask, fair):
                new_rows, new_keys = with_split(new_rows.without(row), per_query(shares)), with_split(new_keys, shares)
                if ring:
                    new_rows = with_split(new_rows, _chunked(new_rows, row, shape[row], ring))
                    new_keys = with_split(new_keys, _chunked(new_keys, row, shape[-1], ring))
                what = "heads" if dim == head else "samples"
                return Strategy(row, result_layout, new_rows, new_keys, (), f"{what} exchanged among {degree} ranks")

    offers = (splits for splits in (k.layout.on(row), v.layout.on(row), columns) if axes_of(splits) == axes)
    cuts = next(offers, None) or [_chunked(keys, row, shape[-1], axes)]
    goes_round = bool(axes & rows.split_axes)
    columns = [] if goes_round else [split.at(row + 1) for split in cuts]
    return Strategy(row, result_layout, rows, keys.with_splits([*keys.splits, *cuts]), tuple(columns))


def _carried(layout: Layout, mesh: MeshInfo) -> Layout:
    found = translate_layout(layout, mesh)
    assert found is not None
    return found


def _chunked(layout: Layout, dim: int, size: int, axes: Iterable[int]) -> Split:
    return Split.chunked(dim, tuple(sorted(axes)), size, layout.mesh)


def _ulysses_degrees(ranks: int, q: AlignedOperand, k: AlignedOperand, sparse: bool) -> list[int]:
    """Return the numbers of ranks that could exchange heads, the best first. Each beats a pure ring."""
    wanted = attention_settings().ulysses_degree
    if wanted and ranks % wanted:
        raise refusal(
            f"Attention of queries {q.shape} to keys {k.shape} has its sequence split over {ranks} ranks, which "
            f"ulysses_degree={wanted} does not divide. Give shardwise.set_attention a divisor of {ranks}, or 'auto'."
        )
    divisors = [degree for degree in range(ranks, 1, -1) if (wanted or ranks) % degree == 0]
    if wanted:
        return divisors
    return divisors if not sparse and _exchange_is_cheaper(ranks, q.shape, k.shape) else []


def _exchange_is_cheaper(ranks: int, q: Shape, k: Shape) -> bool:
    """Tell whether a Ulysses exchange sends fewer bytes than a ring in a training step.

    An exchange sends q, k, v and the result once each way. A ring sends k and v to every rank twice, and their
    gradients once. The bytes of a mixture are linear in the ring's length, so they lie in between.
    """
    queries, keys = _row_counts(q, k)
    return guard_or_false(2 * queries <= (3 * ranks - 2) * keys)


def _queries_are_few(ranks: int, q: Shape, k: Shape) -> bool:
    """Tell whether it sends least to give all queries to every rank and merge the results.

    A training step then sends the queries, or a tensor of their size, five times.
    """
    queries, keys = _row_counts(q, k)
    return attention_settings().ulysses_degree is None and guard_or_false((5 * ranks - 4) * queries < 4 * keys)


def _row_counts(q: Shape, k: Shape) -> tuple[int, int]:
    """Count the queries and the keys of all samples and heads. Sizes that tracing does not know count as equal."""
    lengths = (q[-2], k[-2]) if known(q[-2], k[-2]) else (1, 1)
    heads = [math.prod(shape[:-2]) for shape in (q, k)] if known(*q[:-2], *k[:-2]) else (1, 1)
    return lengths[0] * heads[0], lengths[1] * heads[1]


def _inner_axes(mesh: MeshInfo, axes: list[int], degree: int) -> tuple[MeshInfo, set[int]] | None:
    """Return a mesh and the last of `axes` that make up `degree` neighbouring ranks, factoring an axis if need be."""
    inner: set[int] = set()
    for axis in reversed(axes):
        if degree % mesh.shape[axis] == 0:
            inner, degree = {axis, *inner}, degree // mesh.shape[axis]
        elif degree == 1:
            break
        else:
            fits = mesh.shape[axis] % degree == 0
            return (factored(mesh, axis, degree), {later + 1 for later in (axis, *inner)}) if fits else None
    return mesh, inner


def _ulysses_split(
    rows: Layout, dim: int, axes: set[int], k: AlignedOperand, mask: AlignedOperand | None, fair: bool
) -> Split | None:
    """Return a split of the keys' batch dim `dim`, or None beside a large mask, which takes least memory by rows."""
    if fair and mask and mask.is_matrix and not mask.layout.on(dim):
        repeats = guard_or_false(mask.shape[dim] == 1)
        if (repeats and mask.layout.splits) or not guard_or_false(mask.shape[-1] <= SHORT):
            return None
    return balanced_split(rows, dim, k.shape[dim], axes, fair)


def balanced_split(layout: Layout, dim: int, size: int, axes: Iterable[int], fair: bool = True) -> Split | None:
    """Return a split of `dim` over `axes` too, if it gives each rank work, and with `fair` about equal work."""
    joint = *axes_on(layout, [dim]), *sorted(axes)
    count = layout.mesh.count(joint)
    if not known(size) or not guard_or_false(size >= max(count, 2)):
        return None
    if fair and not guard_or_false(ceil_div(size, count) * count * IMBALANCE[1] <= size * IMBALANCE[0]):
        return None
    return Split(dim, joint, (1,) * count).recut(size, 1 - count, size, count)
