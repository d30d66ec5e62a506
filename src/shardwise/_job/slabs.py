"""What reading and writing have in common: going through a box a slab at a time, and failing together."""

import os
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any, TypeVar

from shardwise._comm.objects import from_all
from shardwise._errors import ShardError
from shardwise._layout import Grid
from shardwise._layout.held import Box
from shardwise._layout.sizes import ceil_div

T = TypeVar("T")

SLAB_BYTES = 1 << 22
"""How much of the array one read or write spans, unless a chunk of it is larger."""


def unit_of(array: Any) -> tuple[int, ...] | None:
    """The shape of the blocks in which h5py or zarr stores the array, if it does."""
    unit = getattr(array, "shards", None) or getattr(array, "chunks", None)
    return tuple(unit) if isinstance(unit, tuple) and all(type(n) is int for n in unit) else None


def slabs(shape: Sequence[int], unit: Sequence[int] | None, itemsize: int, box: Box) -> Iterator[tuple[Box, Box]]:
    """The box in parts that cut no stored block: each as it lies in the array, and in the box."""
    block, room = list(unit or [1] * len(shape)), SLAB_BYTES // itemsize
    for n in block:
        room //= n
    for dim in reversed(range(len(shape))):
        count = max(min(room, ceil_div(shape[dim], block[dim])), 1)
        block[dim], room = block[dim] * count, room // count
    ranges = [
        [slice(max(at, rows.start), min(at + n, rows.stop)) for at in range(rows.start // n * n, rows.stop, n)]
        for rows, n in zip(box, block, strict=True)
    ]
    for slab in product(*ranges) if all(rows.stop > rows.start for rows in box) else ():
        yield slab, tuple(slice(s.start - rows.start, s.stop - rows.start) for s, rows in zip(slab, box, strict=True))


def together(grid: Grid | None, failure: str, step: Callable[[], T]) -> list[T]:
    """Every rank's result of `step`. If it fails on any, all raise, with `failure` before the cause."""
    cause, outcome = None, None
    try:
        outcome = step()
    except Exception as error:
        cause = error
    complaint = "" if cause is None else str(getattr(cause, "strerror", None) or cause) or repr(cause)
    own: tuple[Any, str] = outcome, complaint
    outcomes = [own] if grid is None else from_all(grid, own)
    ranks = grid.ranks if grid else (0,)
    failed = {rank: problem for rank, (_, problem) in zip(ranks, outcomes, strict=True) if problem}
    if failed:
        where = "" if len(failed) == len(outcomes) else f" on rank(s) {list(failed)}"
        raise ShardError(f"{failure}{where}: {next(iter(failed.values())).rstrip('.')}.") from cause
    return [outcome for outcome, _ in outcomes]


def name_of(array: Any) -> str:
    """A path or an array, for an error message."""
    if isinstance(array, str | os.PathLike):
        return str(os.fspath(array))
    if where := getattr(array, "filename", None) or getattr(array, "store_path", None):
        return f"the array in {where}"
    return repr(array) if hasattr(array, "file") else f"the {type(array).__name__}"
