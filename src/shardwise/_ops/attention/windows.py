"""Tiles for a kernel that takes no bias, and masks windows and packed documents by itself, as flash-attn does."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise._comm.observers import is_pretended
from shardwise._ops.attention.cover import Tile, Tiler
from shardwise._ops.attention.kernels import Window
from shardwise._ops.attention.masks import Masking
from shardwise._ops.attention.team import Team
from shardwise._ops.attention.varlen import Documents
from shardwise._refusal import refusal
from shardwise._torch.device_cache import is_capturing
from shardwise._torch.dispatcher import disable_current_modes

_NO_LIMIT = 1 << 62


class Windows(NamedTuple):
    """If documents are `packed`, the first two extras are where each one's queries start, and where its keys start."""

    documents: Documents
    packed: bool

    def opened(self, team: Team, extras: Sequence[Tensor], causal: bool, movable: bool) -> Masking:
        if self.packed and is_capturing(extras[0].device):
            raise refusal(
                f"Ring attention of {team.shape[-2]} packed tokens reads their cu_seqlens on the host, which it cannot "
                "do while a CUDA graph is captured. Run this step without a CUDA graph."
            )
        with disable_current_modes():
            if self.packed and not is_pretended():
                starts = torch.stack(list(extras[:2])).cpu().long()
            else:
                starts = torch.tensor([[0, count] for count in team.shape[-2:]], device="cpu")
            return Masking(self.documents.schedule(team, [*starts, starts[1].diff()], movable, _tiler))


def _tiler(documents: Documents, query_starts: Tensor, key_starts: Tensor, counts: Tensor) -> Tiler:
    return partial(_tiles, documents, query_starts.tolist(), key_starts.tolist())


def _tiles(
    documents: Documents, query_starts: list[int], key_starts: list[int], rows: slice, keys: slice
) -> list[Tile]:
    """One tile for all the documents that lie wholly in both ranges, and up to three for each that they cut."""
    sides, count = ((query_starts, rows), (key_starts, keys)), len(query_starts) - 1
    touched = range(
        max(0, *(bisect_right(starts, at.start) - 1 for starts, at in sides)),
        min(count, *(bisect_left(starts, at.stop) for starts, at in sides)),
    )
    inside = range(
        max(bisect_left(starts, at.start) for starts, at in sides),
        min(bisect_right(starts, at.stop) - 1 for starts, at in sides),
    )
    tiles = []
    if len(inside) > 1:
        bounds = torch.tensor([starts[inside.start : inside.stop + 1] for starts, _ in sides], device="cpu")
        window = Window(*documents, (bounds - bounds[:, :1]).int(), int(bounds.diff().max()))
        own_rows, own_keys = (slice(*ends) for ends in bounds[:, [0, -1]].tolist())
        tiles.append(Tile(own_rows, own_keys, window=window))
        touched = [*range(touched.start, inside.start), *range(inside.stop, touched.stop)]  # type: ignore[assignment]
    for i in touched:
        own_rows, own_keys = (slice(max(at.start, starts[i]), min(at.stop, starts[i + 1])) for starts, at in sides)
        shift = key_starts[i + 1] - query_starts[i + 1]
        left, right = (_NO_LIMIT if reach < 0 else reach for reach in documents)
        tiles += _in_band(own_rows, own_keys, shift - left, shift + right)
    return [
        tile._replace(rows=_counted_from(tile.rows, rows.start), keys=_counted_from(tile.keys, keys.start))
        for tile in tiles
        if tile.rows.start < tile.rows.stop and tile.keys.start < tile.keys.stop
    ]


def _in_band(rows: slice, keys: slice, low: int, high: int) -> Iterator[Tile]:
    """Query `i` sees the keys from `i + low` to `i + high`. The tiles may be empty.

    The first has the rows that the upper limit cuts off, the last those that only the lower one does, and the second
    is wholly seen. So no row is without keys, and a tile with a window has no more queries than keys. With more,
    flash-attn 2 would take a wide window for none.
    """
    top, bottom = max(rows.start, keys.start - high), min(rows.stop, keys.stop - low)
    upper = min(max(keys.stop - high, top), bottom)
    lower = min(max(keys.start - low + 1, upper), bottom)
    for start, stop, right in ((top, upper, 0), (upper, lower, -1), (lower, bottom, -1)):
        first, end = max(keys.start, start + low), min(keys.stop, stop + high)
        left = end - stop - low if stop - 1 + low > first else -1
        yield Tile(slice(start, stop), slice(first, end), window=Window(left, right))


def _counted_from(part: slice, start: int) -> slice:
    return slice(part.start - start, part.stop - start)
