"""What reading and writing have in common: going through a box a slab at a time, and failing together."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise, product
from typing import Any, TypeVar

from shardwise._comm.backend import all_gather_object
from shardwise._errors import ShardError
from shardwise._layout import MeshInfo
from shardwise._layout.held import Slices
from shardwise._layout.sizes import ceil_div

T = TypeVar("T")

SLAB_BYTES = 1 << 22
"""How much of the array one read or write spans, unless a chunk of it is larger."""


Unit = Sequence[int | tuple[int, ...]]
"""For each dim the length of a stored chunk, or the lengths of all chunks, as dask has them."""


def slabs(shape: Sequence[int], unit: Unit | None, itemsize: int, box: Slices) -> Iterator[tuple[Slices, Slices]]:
    """The box in parts that cut no stored block: each as it lies in the array, and in the box."""
    if any(rows.stop <= rows.start for rows in box):
        return
    unit, room = unit or [1] * len(shape), SLAB_BYTES // itemsize
    longest = [n if isinstance(n, int) else max(n) for n in unit]
    for n in longest:
        room //= n
    ranges: list[list[slice]] = []
    for dim in reversed(range(len(shape))):
        count = max(min(room, ceil_div(shape[dim], longest[dim])), 1)
        ranges, room = [_ranges(box[dim], unit[dim], count), *ranges], room // count
    for slab in product(*ranges):
        yield slab, tuple(slice(s.start - rows.start, s.stop - rows.start) for s, rows in zip(slab, box, strict=True))


def _ranges(rows: slice, chunks: int | tuple[int, ...], count: int) -> list[slice]:
    """`rows`, cut after every `count` chunks."""
    if isinstance(chunks, int):
        step = chunks * count
        cuts: Sequence[int] = range((rows.start // step + 1) * step, rows.stop, step)
    else:
        cuts = sorted({cut for cut in list(accumulate(chunks, initial=0))[::count] if rows.start < cut < rows.stop})
    return [slice(start, stop) for start, stop in pairwise([rows.start, *cuts, rows.stop])]


def together(mesh: MeshInfo | None, failure: str, step: Callable[[], T]) -> list[T]:
    """Every rank's result of `step`. If it fails on any, all raise, with `failure` before the cause."""
    cause, outcome = None, None
    try:
        outcome = step()
    except Exception as error:
        cause = error
    complaint = "" if cause is None else str(getattr(cause, "strerror", None) or cause) or repr(cause)
    own: tuple[Any, str] = outcome, complaint
    outcomes = [own] if mesh is None else all_gather_object(mesh, own)
    ranks = mesh.ranks if mesh else (0,)
    failed = {rank: problem for rank, (_, problem) in zip(ranks, outcomes, strict=True) if problem}
    if failed:
        where = "" if len(failed) == len(outcomes) else f" on rank(s) {list(failed)}"
        raise ShardError(f"{failure}{where}: {next(iter(failed.values())).rstrip('.')}.") from cause
    return [outcome for outcome, _ in outcomes]


class DeferredError:
    """Keeps an error of one rank until `report`, for a loop in which its peers go on sending."""

    found: Exception | None = None

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self.found = error
        return isinstance(error, Exception)

    def report(self, mesh: MeshInfo | None, failure: str, last_step: Callable[[], object]) -> None:
        """Raise on all ranks if any has found an error, or does so in `last_step`."""

        def finish() -> None:
            if self.found:
                raise self.found
            last_step()

        together(mesh, failure, finish)
