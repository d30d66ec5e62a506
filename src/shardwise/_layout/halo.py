"""Which rows a rank needs for its part of a windowed op, and which ranks have them.

Convolution, pooling, padding and resizing all state their windows as a `HaloSpec`, so this is the only place that
calculates such ranges.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import islice, product
from typing import NamedTuple

from shardwise._layout.formulas import Formula
from shardwise._layout.layout import MeshInfo, Split, StaticSplit
from shardwise._layout.sizes import ceil_div, cuts_of, statically_known_true, sym_max


class Rows(NamedTuple):
    """A range of rows along one dim, in the form of the arguments of `narrow`."""

    dim: int
    start: int
    length: int

    @property
    def stop(self) -> int:
        return self.start + self.length


Box = tuple[Rows, ...]
"""A box of a tensor, as a range for each dim that it restricts."""


class HaloSpec(NamedTuple):
    """Which rows of the source each range of the result reads, along one split dim.

    Result rows [a, b) read the source rows [(a * step + before) // per, (b * step + after) // per). For a convolution
    with 3 taps and a padding of 1, `before` is -1 and `after` is 1.
    """

    source: Split
    result: Split
    before: int
    after: int
    step: int = 1
    per: int = 1
    edge: str = "constant"
    """What lies outside the tensor, named as the modes of `pad` are."""
    period: int = 1
    """With the edge "replicate", a row outside repeats the nearest row that is a multiple of this away."""

    def first(self, row: int) -> int:
        """The first source row that result row `row` reads."""
        return (row * self.step + self.before) // self.per

    def span(self, row: int, count: int) -> int:
        """How many source rows `count` result rows from `row` on read."""
        if statically_known_true(self.per == 1):
            return count * self.step + self.after - self.before
        return ((row + count) * self.step + self.after) // self.per - self.first(row)

    def read_by(self, results: Rows) -> Rows:
        """The source rows that these result rows read."""
        return Rows(results.dim, self.first(results.start), self.span(results.start, results.length))

    def readers(self, source: Rows, results: Rows) -> Rows:
        """Those of `results` that read any of the `source` rows. If a long stride skips them all, the nearest one."""
        start = ceil_div((source.start + 1) * self.per - self.after, self.step) - 1
        start = min(max(start, results.start), results.stop - 1)
        stop = min(ceil_div(source.stop * self.per - self.before, self.step), results.stop)
        return Rows(results.dim, start, max(stop - start, 1))

    @property
    def is_own_piece(self) -> bool:
        """Whether every rank reads its piece and no more, whatever the symbols' values."""
        if any(isinstance(split.sizes, Formula) for split in (self.source, self.result)):
            unmoved = self.before == 0, self.after == 0, self.step == self.per
            return self.result.sizes is self.source.sizes and all(map(statically_known_true, unmoved))
        pairs = zip(cuts_of(self.source.sizes), cuts_of(self.result.sizes), strict=True)
        return all(
            statically_known_true(self.first(row) == cut)
            and statically_known_true((row * self.step + self.after) // self.per == cut)
            for cut, row in pairs
        )

    @property
    def static(self) -> tuple[StaticSplit, StaticSplit, str]:
        """The part of the spec that a compiled graph is specialised on."""
        return self.source.static, self.result.static, self.edge

    @property
    def flat_sizes(self) -> list[int]:
        """The numbers that `static` leaves out."""
        return [
            *self.source.flat_sizes,
            *self.result.flat_sizes,
            self.before,
            self.after,
            self.step,
            self.per,
            self.period,
        ]

    @staticmethod
    def unflatten(static: tuple[StaticSplit, StaticSplit, str], numbers: Iterator[int]) -> "HaloSpec":
        """Rebuild a spec from its static part and the front of `numbers`."""
        static_source, static_result, edge = static
        source, result = Split.unflatten(static_source, numbers), Split.unflatten(static_result, numbers)
        before, after, step, per, period = islice(numbers, 5)
        return HaloSpec(source, result, before, after, step, per, edge, period)


def sliding(split: Split, total: int, span: int, stride: int, padding: int) -> HaloSpec:
    """The spec of an op that slides a window of `span` rows, and so makes `total` rows, as a convolution does.

    Each window goes to the rank that has its middle, so that parallel branches of a model stay aligned.
    """
    return HaloSpec(
        split, split.recut(total, padding - (span - 1) // 2, 1, stride), -padding, span - stride - padding, stride
    )


def sliding_reach(halo_spec: HaloSpec, overshoots: bool = False) -> tuple[int, int]:
    """The most rows that a rank reads before its piece and after it, for a spec made by `sliding` and any cuts.

    With `overshoots`, the last window may end beyond the padding.
    """
    span, padding = halo_spec.span(0, 1), -halo_spec.before
    repeated = 0 if halo_spec.edge == "constant" else halo_spec.period
    before = sym_max(padding, (span - 1) // 2)
    after = sym_max(padding + (halo_spec.step - 1) * overshoots, span // 2)
    return sym_max(before, repeated), sym_max(after, repeated)


def spreading(split: Split, total: int, span: int, stride: int, padding: int) -> HaloSpec:
    """The spec of an op that spreads each source row over `span` result rows, as a transposed convolution does.

    `span` must be at least `stride`.
    """
    result = split.recut(total, (span - stride) // 2 - padding if statically_known_true(stride == 1) else 0, stride)
    return HaloSpec(split, result, padding - span + stride, padding + stride - 1, 1, stride)


class RowRun(NamedTuple):
    """Consecutive rows of the `owner`'s piece, and their place among the rows that `reader` reads.

    A single source row may fill many places, as with the edge "replicate".
    """

    owner: int
    reader: int
    source: slice
    target: slice
    reversed: bool


class HaloBlock(NamedTuple):
    """A box of one rank's piece, and its place in the extended piece of a rank that reads it."""

    source: Box
    """The box in the owner's piece, without the dims that it spans entirely."""
    target: Box
    """The box in the reader's extended piece, with an entry for each `HaloSpec`."""
    flips: tuple[int, ...]
    shape: tuple[int, ...]
    """The shape of the source box."""
    is_copy: bool
    """Whether the target has the source's rows once each, and in order."""


class HaloPlan(NamedTuple):
    """What one rank copies, sends and receives to extend its piece by its halos."""

    axes: tuple[int, ...]
    """The mesh axes that rows cross. If there are none, no rank communicates."""
    kept: list[HaloBlock]
    sent: dict[int, list[HaloBlock]]
    """The blocks for each peer, by its position along `axes`, in rising order. Most ranks are not peers."""
    received: dict[int, list[HaloBlock]]
    gaps: list[Rows]
    """The rows that no rank supplies."""


def plan_halo(
    mesh: MeshInfo, halo_specs: Sequence[HaloSpec], shape: Sequence[int], extended: Sequence[int]
) -> HaloPlan:
    """Plan the exchange that extends this rank's piece from `shape` to `extended`. All sizes must be plain ints."""
    runs = [list(_all_runs(halo_spec)) for halo_spec in halo_specs]
    crossing = (r for r, found in zip(halo_specs, runs, strict=True) if any(run.owner != run.reader for run in found))
    axes = tuple(sorted(axis for halo_spec in crossing for axis in halo_spec.source.axes))
    here = [mesh.index(halo_spec.source.axes) for halo_spec in halo_specs]
    peers = {tuple(mesh.index(r.source.axes, at) for r in halo_specs): i for i, at in enumerate(mesh.along(axes))}
    dims = [halo_spec.source.dim for halo_spec in halo_specs]

    def part(box: Sequence[RowRun]) -> HaloBlock:
        source = [Rows(dim, r.source.start, r.source.stop - r.source.start) for dim, r in zip(dims, box, strict=True)]
        target = [Rows(dim, r.target.start, r.target.stop - r.target.start) for dim, r in zip(dims, box, strict=True)]
        flips = tuple(dim for dim, run in zip(dims, box, strict=True) if run.reversed)
        lengths = {rows.dim: rows.length for rows in source}
        return HaloBlock(
            tuple(rows for rows in source if rows.length < shape[rows.dim]),
            tuple(target),
            flips,
            tuple(lengths.get(dim, n) for dim, n in enumerate(shape)),
            not flips and all(rows.length == lengths[rows.dim] for rows in target),
        )

    plan = HaloPlan(axes, [], {}, {}, [])
    read = [[run for run in found if run.reader == me] for found, me in zip(runs, here, strict=True)]
    for box in product(*read):
        owner = [run.owner for run in box]
        (plan.kept if owner == here else plan.received.setdefault(peers[tuple(owner)], [])).append(part(box))
    for box in product(*([run for run in found if run.owner == me] for found, me in zip(runs, here, strict=True))):
        if (reader := [run.reader for run in box]) != here:
            plan.sent.setdefault(peers[tuple(reader)], []).append(part(box))
    for dim, found in zip(dims, read, strict=True):
        ends = [0, *sorted(n for run in found for n in (run.target.start, run.target.stop)), extended[dim]]
        plan.gaps.extend(Rows(dim, a, b - a) for a, b in zip(ends[::2], ends[1::2], strict=True) if a < b)
    return plan._replace(sent=dict(sorted(plan.sent.items())), received=dict(sorted(plan.received.items())))


def _all_runs(halo_spec: HaloSpec) -> Iterator[RowRun]:
    cuts = cuts_of(halo_spec.source.sizes)
    for reader, (row, count) in enumerate(zip(cuts_of(halo_spec.result.sizes), halo_spec.result.sizes, strict=False)):
        yield from _runs(halo_spec, cuts, reader, row, count)


def _runs(halo_spec: HaloSpec, cuts: list[int], reader: int, row: int, count: int) -> Iterator[RowRun]:
    """The runs that the rank `reader` reads for `count` result rows from `row` on, of a source with these `cuts`."""
    total, first = cuts[-1], halo_spec.first(row)
    at, end = first, first + halo_spec.span(row, count) if count and total else first
    while at < end:
        start, direction, length = _source_of(halo_spec, at, total)
        length = min(length, end - at)
        if 0 <= start < total:
            owner = bisect_right(cuts, start) - 1
            own, size = start - cuts[owner], halo_spec.source.sizes[owner]
            length = min(length, {1: size - own, -1: own + 1, 0: length}[direction])
            rows = {1: slice(own, own + length), -1: slice(own + 1 - length, own + 1), 0: slice(own, own + 1)}
            yield RowRun(owner, reader, rows[direction], slice(at - first, at - first + length), direction < 0)
        at += length


def _source_of(halo_spec: HaloSpec, at: int, total: int) -> tuple[int, int, int]:
    """Resolve position `at`, which may lie outside the tensor, by the edge mode.

    The result is the row that stands there, the step to the row at the next position, and for how many positions that
    step holds.
    """
    if 0 <= at < total or halo_spec.edge == "circular":
        return at % total, 1, total - at % total
    outside = -at if at < 0 else 1 << 62
    if halo_spec.edge == "reflect":
        return (-at if at < 0 else 2 * (total - 1) - at), -1, outside
    if halo_spec.edge == "replicate":
        nearest = at % halo_spec.period if at < 0 else total - 1 - (total - 1 - at) % halo_spec.period
        return nearest, 0, outside if halo_spec.period == 1 else 1
    return -1, 0, outside
