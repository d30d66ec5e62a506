"""`shardwise.show`, which draws which rank holds which part of a tensor."""

import math
from collections.abc import Sequence
from itertools import product

from torch import Tensor

from shardwise._errors import ShardError, ranks_named
from shardwise._layout import Layout, Shape, Split
from shardwise._tensor.core import ShardTensor
from shardwise._tools.text import amount, counted, table

_BAR = 32
_ROWS, _COLUMNS = 12, 6
"""Of more pieces than these, only the first, the last, the smallest, the largest and this rank's are drawn."""

Coordinate = Sequence[int]


def show(x: Tensor) -> None:
    """Print which rank holds which part of `x`. It does not communicate, so one rank may call it alone."""
    print(drawing(x))


def drawing(x: Tensor) -> str:
    if not isinstance(x, Tensor) or (hasattr(x, "placements") and not isinstance(x, ShardTensor)):
        raise ShardError(f"show takes a ShardTensor or a plain tensor, but got a {type(x).__name__}.")
    shape = tuple(x.shape)
    title = f"{shape} {str(x.dtype).removeprefix('torch.')}, {amount(math.prod(shape) * x.itemsize)}"
    if not isinstance(x, ShardTensor):
        return f"Tensor {title}\nplain: every rank holds all of it"
    layout = x._spec.layout
    mesh = layout.mesh
    lines = [f"ShardTensor {title}, on {counted(len(mesh.ranks), 'rank')}", *(_role(layout, a) for a in mesh.axes)]
    if len(layout.splits) == 2 and not any(s.strided or len(layout.on(s.dim)) > 1 for s in layout.splits):
        lines.append(_tiles(layout, shape))
    else:
        lines.append(_bars(layout, shape, x.itemsize))
    return "\n".join(lines)


def _role(layout: Layout, axis: int) -> str:
    mesh = layout.mesh
    name = f"mesh dim {mesh.names[axis]!r}" if mesh.names else f"mesh dim {axis}"
    for split in layout.splits:
        if axis in split.axes:
            low, high, empty = min(split.sizes), max(split.sizes), split.sizes.count(0)
            sizes = f"{len(split.sizes)} pieces of {low}" + f" to {high}" * (high > low)
            sizes += f", {empty} empty" * (empty > 0)
            return f"{name} splits dim {split.dim} into {sizes}" + f", in each of {split.outer} blocks" * split.strided
    if op := dict(layout.partials).get(axis):
        return f"{name} holds {counted(mesh.shape[axis], 'partial value')} of a pending {op}"
    return f"{name} holds {mesh.shape[axis]} {'copies' if mesh.shape[axis] > 1 else 'copy'}"


def _holders(layout: Layout) -> dict[tuple[int, ...], list[Coordinate]]:
    """Return the ranks' coordinates, by the number of their piece in each split."""
    mesh = layout.mesh
    found: dict[tuple[int, ...], list[Coordinate]] = {}
    for at in product(*map(range, mesh.shape)):
        found.setdefault(tuple(mesh.index(split.axes, at) for split in layout.splits), []).append(at)
    return dict(sorted(found.items()))


def _who(layout: Layout, holders: list[Coordinate]) -> str:
    return ranks_named(map(layout.mesh.rank_at, holders)) + " *" * (layout.mesh.coordinate in holders)


def _chosen(sizes: Sequence[int], own: int, limit: int) -> list[int | None]:
    """Return the numbers of the pieces to draw, with None for each gap between them."""
    count = len(sizes)
    if count <= limit:
        return list(range(count))
    ends = range(limit // 4)
    kept = sorted({*ends, *(count - 1 - i for i in ends), own, sizes.index(min(sizes)), sizes.index(max(sizes))})
    return [j for before, i in zip([-1, *kept], kept) for j in ([i] if i == before + 1 else [None, i])]


def _range(split: Split, index: int) -> str:
    rows = split.rows(index)
    text = f"{rows.start}:{rows.stop}"
    return f"{text} of each {split.total}" if split.strided else text


def _bars(layout: Layout, shape: Shape, itemsize: int) -> str:
    holders, splits = _holders(layout), layout.splits
    pieces, shapes = list(holders), []
    for piece in pieces:
        own = {s.dim: math.prod(t.outer * t.sizes[i] for t, i in zip(splits, piece) if t.dim == s.dim) for s in splits}
        shapes.append(tuple(own.get(dim, size) for dim, size in enumerate(shape)))
    here = pieces.index(tuple(layout.mesh.index(split.axes) for split in splits))
    rows = []
    for i in _chosen(list(map(math.prod, shapes)), here, _ROWS):
        if i is None:
            rows.append(["...", "", "", "", ""])
            continue
        held = list(zip(splits, pieces[i]))
        where = ", ".join(" x ".join(_range(*h) for h in held if h[0].dim == d) or ":" for d in range(len(shape)))
        size = math.prod(shapes[i]) * itemsize
        bar = _bar([(s, n) for s, n in held if s.dim == splits[0].dim]) if size else " " * _BAR
        who = _who(layout, holders[pieces[i]])
        rows.append([who, f"|{bar}|", f"[{where}]", str(shapes[i]), amount(size) if size else "empty"])
    return table(rows, right=[4])


def _bar(factors: list[tuple[Split, int]]) -> str:
    """Draw one dim, with a mark wherever the piece has some of it. A pattern too fine to draw is drawn coarser."""
    ranges = [(0.0, float(_BAR))]
    for split, index in factors:
        start, outer = split.rows(index).start / split.total, min(split.outer, 4)
        stop = start + split.sizes[index] / split.total
        ranges = [
            (a + (b - a) * (block + start) / outer, a + (b - a) * (block + stop) / outer)
            for a, b in ranges
            for block in range(outer)
        ]
    marked = {i for a, b in ranges for i in range(round(a), round(b)) or [int(a)]}
    return "".join("#" if i in marked else "." for i in range(_BAR))


def _tiles(layout: Layout, shape: Shape) -> str:
    holders, (down, across) = _holders(layout), layout.splits
    rows, columns = (_chosen(s.sizes, layout.mesh.index(s.axes), n) for s, n in ((down, _ROWS), (across, _COLUMNS)))

    def cell(i: int | None, j: int | None) -> str:
        if i is None or j is None:
            return "..."
        return _who(layout, holders[i, j]) + " (empty)" * (not down.sizes[i] * across.sizes[j] * math.prod(shape))

    cells = [[f"dim {down.dim} \\ {across.dim}", *("..." if j is None else _range(across, j) for j in columns)]]
    cells += [["..." if i is None else _range(down, i), *(cell(i, j) for j in columns)] for i in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    rule = " " * widths[0] + " +" + "".join("-" * (n + 2) + "+" for n in widths[1:])
    lines = ["".join(f"{text:{n}} | " for text, n in zip(row, widths)).rstrip() for row in cells]
    return "\n".join([lines[0].replace("|", " ").rstrip(), rule, *lines[1:], rule])
