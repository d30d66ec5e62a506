"""This module handles documents that are packed along one token dim, and sliding windows.

`DocumentMask` is the pattern of `varlen_attn`, whose tiles get a bias. `WindowMask` is for a kernel that takes no bias,
and masks windows and documents by itself, as flash-attn does.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.attention.varlen  # defines the op
from torch import Tensor

from shardwise._dispatch.call import Call
from shardwise._dispatch.dispatch import intercept_ops
from shardwise._dispatch.registry import decomposition
from shardwise._layout.sizes import equal, guard_or_false
from shardwise._ops.attention.blocks import Tile, Tiler
from shardwise._ops.attention.blockwise import AttentionConfig, AttentionPlan, as_under_autocast
from shardwise._ops.attention.kernels import Window
from shardwise._ops.attention.masks import Masking, can_inspect
from shardwise._ops.attention.schedule import RingGroup, Schedule
from shardwise._plan_seam import replaced_in_plan
from shardwise._refusal import refusal
from shardwise._tensor.local import whole
from shardwise._torch.attention import VARLEN_ATTENTION, enabled_backends
from shardwise._torch.device_cache import is_capturing
from shardwise._torch.dispatcher import disable_current_modes


class DocumentMask(NamedTuple):
    """This is the pattern of packed documents, with an optional window within each.

    Its extras are where each document's queries start, where its keys start, and how many keys it has.
    """

    left: int
    """A query sees this many keys before its own, and `right` after it. A negative number means no limit."""
    right: int

    def resolve(self, ring: RingGroup, extras: Sequence[Tensor], causal: bool, may_offload: bool) -> Masking:
        def seen(indices: list[Tensor]) -> Tensor:
            lowest, highest = self.ends(indices[-2][None, :, None], *extras)
            return (indices[-1] >= lowest) & (indices[-1] <= highest)

        if not can_inspect(extras[0], ring):
            return Masking(ring.dense(False, True, may_offload), seen=seen)
        return Masking(self.schedule(ring, extras, may_offload), seen=seen, irregular=True)

    def schedule(
        self,
        ring: RingGroup,
        extras: Sequence[Tensor],
        may_offload: bool,
        tiler_for: Callable[..., Tiler] | None = None,
    ) -> Schedule:
        """Return the schedule that skips what documents and windows hide. This waits for extras on a device.

        `tiler_for` gets this pattern, and copies of the extras on the host.
        """
        with disable_current_modes():
            bounds = torch.cat(list(extras)).cpu()

        def make() -> Schedule:
            queries = ring.grid.queries
            with disable_current_modes():
                on_host = bounds.split([len(x) for x in extras])
                _check_bounds(ring, *on_host)
                rows = torch.from_numpy(np.stack([queries.first, queries.last], 1))
                lowest, highest = (end.numpy() for end in self.ends(rows, *on_host))
                tiler = tiler_for and tiler_for(self, *on_host)
                return ring.schedule_for(
                    lambda chosen: ring.grid.band(lowest[chosen], highest[chosen]), may_offload, tiler
                )

        return ring.cached_schedule((self, tiler_for, bounds.numpy().tobytes()), make)

    def ends(self, rows: Tensor, query_starts: Tensor, key_starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """Return the first and the last key that each row sees. As in flash-attn, the last query meets the last key."""
        found = torch.searchsorted(query_starts[1:], rows, right=True)
        document = found.clamp(max=len(counts) - 1)
        start, stop = key_starts[document], key_starts[document] + counts[document]
        start = start.where(found == document, stop)  # tokens after the last document see nothing
        own = rows - query_starts[document + 1] + stop
        lowest = start if self.left < 0 else (own - self.left).clamp(start, stop)
        return lowest, stop - 1 if self.right < 0 else (own + self.right).clamp(start - 1, stop - 1)


def _check_bounds(ring: RingGroup, query_starts: Tensor, key_starts: Tensor, counts: Tensor) -> None:
    """Refuse cumulative lengths with which a kernel would read beyond the tensors."""
    ends = {"q": query_starts, "k": torch.cat([key_starts[:1], key_starts[:-1] + counts])}
    for (name, found), tokens in zip(ends.items(), ring.shape[-2:], strict=True):
        if found[0] < 0 or found[-1] > tokens or (found.diff() < 0).any():
            raise refusal(
                f"Attention got cumulative lengths of {name} from {int(found[0])} to {int(found[-1])}, for {tokens} "
                "tokens. They must rise, and count tokens of the whole tensor."
            )


@decomposition(VARLEN_ATTENTION, "first")
def packed_attention(call: Call) -> Any:
    q, k, v = (call[name] for name in ("query", "key", "value"))
    if call.get("block_table") is not None or any(guard_or_false(x.numel() == 0) for x in (q, k, v)):
        return NotImplemented
    query_starts = whole(call["cu_seq_q"]).long()
    key_starts = None if call["cu_seq_k"] is None else whole(call["cu_seq_k"]).long()
    alike = q.ndim == k.ndim == 3 and equal([*k.shape[:2], k.shape[2]], [*v.shape[:2], q.shape[2]])
    if not alike or key_starts is None or not equal(query_starts.shape, key_starts.shape):
        raise refusal(
            f"varlen_attn got a query {tuple(q.shape)}, a key {tuple(k.shape)} and a value {tuple(v.shape)}. Pass them "
            "as (tokens, heads, width), with a cu_seq_q and a cu_seq_k of one length."
        )
    counts = key_starts.diff() if call.get("seqused_k") is None else whole(call["seqused_k"]).long()
    left, right = call["window_size"] or (-1, -1)
    config = AttentionConfig(
        DocumentMask(int(left), 0 if call["is_causal"] else int(right)), False, call["scale"], enabled_backends()
    )
    operands = as_under_autocast([x.transpose(0, 1) for x in (q, k, v)])
    attention = AttentionPlan(call.mesh, operands, sparse=True, traced=call.traced)
    out, lse = attention.run(config, operands, [query_starts, key_starts, counts], [], statistics=1)
    lse = lse.float().masked_fill(lse == -torch.inf, torch.inf)  # flash attention's answer for a row without keys
    return out.transpose(0, 1), lse, torch.zeros(2, dtype=torch.uint64, device=q.device)


intercept_ops([VARLEN_ATTENTION])


_NO_LIMIT = 1 << 62


class WindowMask(NamedTuple):
    """This pattern gives each tile a `Window` in place of a bias.

    If documents are `packed`, the first two extras are where each one's queries start, and where its keys start.
    """

    documents: DocumentMask
    packed: bool

    def resolve(self, ring: RingGroup, extras: Sequence[Tensor], causal: bool, may_offload: bool) -> Masking:
        if self.packed and is_capturing(extras[0].device):
            raise refusal(
                f"Ring attention of {ring.shape[-2]} packed tokens reads their cu_seqlens on the host, which it cannot "
                "do while a CUDA graph is captured. Run this step without a CUDA graph."
            )
        with disable_current_modes():
            starts = document_starts(extras[:2] if self.packed else (), ring.shape[-2:])
            return Masking(self.documents.schedule(ring, [*starts, starts[1].diff()], may_offload, _tiler))


def _tiler(documents: DocumentMask, query_starts: Tensor, key_starts: Tensor, counts: Tensor) -> Tiler:
    return partial(_tiles, documents, query_starts.tolist(), key_starts.tolist())


def _tiles(
    documents: DocumentMask, query_starts: list[int], key_starts: list[int], rows: slice, keys: slice
) -> list[Tile]:
    """Return one tile for all the documents that lie wholly in both ranges, and up to three for each that they cut."""
    sides, count = ((query_starts, rows), (key_starts, keys)), len(query_starts) - 1
    touched: Sequence[int] = range(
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
        touched = [i for i in touched if i not in inside]
    for i in touched:
        own_rows, own_keys = (slice(max(at.start, starts[i]), min(at.stop, starts[i + 1])) for starts, at in sides)
        shift = key_starts[i + 1] - query_starts[i + 1]
        left, right = (_NO_LIMIT if side < 0 else side for side in documents)
        tiles += _in_band(own_rows, own_keys, shift - left, shift + right)
    return [
        tile._replace(rows=_counted_from(tile.rows, rows.start), keys=_counted_from(tile.keys, keys.start))
        for tile in tiles
        if tile.rows.start < tile.rows.stop and tile.keys.start < tile.keys.stop
    ]


def _in_band(rows: slice, keys: slice, low: int, high: int) -> Iterator[Tile]:
    """Yield three tiles, which may be empty, for a band in which query `i` sees the keys from `i + low` to `i + high`.

    The first has the rows that the upper limit cuts off, the last those that only the lower one does, and the second is
    fully visible. So no row is without keys, and a tile with a window has no more queries than keys. With more,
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


@replaced_in_plan
def document_starts(cu_seqlens: Sequence[Tensor], lengths: Sequence[int]) -> Tensor:
    """Return the `cu_seqlens` of the queries and of the keys on the host, or else those of one document."""
    if cu_seqlens:
        return torch.stack(list(cu_seqlens)).cpu().long()
    return torch.tensor([[0, count] for count in lengths], device="cpu")
