"""The splits and modes, and which of their pairs a case runs."""

from collections.abc import Sequence
from typing import NamedTuple

from shardwise.testing._splits import Kind
from tests.models.case import Case


class Split(NamedTuple):
    mesh: tuple[int, ...]
    kind: Kind
    about: str


def _odd_cut(total: int) -> int:
    """Off the middle, and inside every even stride and patch."""
    return 3 * total // 8 | 1


def _uneven(total: int, count: int) -> list[int]:
    return [_odd_cut(total), total - _odd_cut(total)]


def _awkward(total: int, count: int) -> list[int]:
    return [1, 0, total - 1]


def _thin(total: int, count: int) -> list[int]:
    return [_odd_cut(total), 1, total - _odd_cut(total) - 1]


SPLITS = {
    "even": Split((2,), "chunk", "2 ranks with equal pieces"),
    "uneven": Split((2,), _uneven, "2 ranks, cut at an odd row near 3/8, so inside every stride and patch"),
    "awkward": Split((3,), _awkward, "3 ranks with one row, no rows, and the rest"),
    "thin": Split((3,), _thin, "3 ranks, the middle one with a single row that halos must reach across"),
    "2x2": Split((2, 2), _uneven, "4 ranks, with two dims cut as in `uneven`"),
}
MODES = {"eager": tuple(SPLITS), "aot_eager": ("even", "awkward"), "inductor": ("uneven",)}
"""The splits that each mode runs by default."""


def runs_of(case: Case, modes: Sequence[str] = (), splits: Sequence[str] = ()) -> list[tuple[str, str]]:
    """Pairs of mode and split. Either choice narrows the default pairs; both together give all of their pairs."""
    return [
        (mode, split)
        for mode in modes or MODES
        for split in splits or SPLITS
        if (split in MODES[mode] or (modes and splits)) and len(SPLITS[split].mesh) <= case.mesh_dims
    ]
