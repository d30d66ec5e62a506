"""Variables as the channels of a tensor. Beside one without levels, a variable has a channel for each level."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, TypeVar

from torch import Tensor

T = TypeVar("T")


class Channels(NamedTuple):
    """The indices of the first dim that one variable takes."""

    start: int
    stop: int
    level: int | None = None
    """The position of the levels among the variable's dims, if it has any."""

    def within(self, rows: slice) -> "Channels":
        """Those that are among `rows`, counted from the first of `rows`."""
        start, stop = (min(max(n, rows.start), rows.stop) - rows.start for n in (self.start, self.stop))
        return Channels(start, stop, self.level)

    def of(self, x: Tensor) -> Tensor:
        """A view of the variable's values in `x`, with the dims in the variable's own order."""
        return x[self.start] if self.level is None else x[self.start : self.stop].movedim(0, self.level)


def level_dims(dims: Sequence[Sequence[str]]) -> list[int | None]:
    """For variables with these dims, the position of the one dim that each has beyond the variable with the fewest."""
    fewest = min(dims, key=len)
    extra = [[at for at, name in enumerate(names) if name not in fewest] for names in dims]
    has_levels = [bool(fewest) and len(found) == len(names) - len(fewest) == 1 for found, names in zip(extra, dims)]
    return [found[0] if has else None for found, has in zip(extra, has_levels, strict=True)]


def without_level(dims: Sequence[T], level: int | None) -> tuple[T, ...]:
    """A variable's shape, or the names of its dims, as those of one channel."""
    return tuple(dim for at, dim in enumerate(dims) if at != level)


def channels_of(counts: Sequence[int], levels: Sequence[int | None]) -> list[Channels]:
    return [Channels(stop - n, stop, level) for stop, n, level in zip(accumulate(counts), counts, levels, strict=True)]
