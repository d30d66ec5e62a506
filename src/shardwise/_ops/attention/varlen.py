"""`varlen_attn`: documents that are packed along one token dim, with their bounds in `cu_seq_q` and `cu_seq_k`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.attention.varlen  # defines the op
from torch import Tensor

from shardwise._dispatch.call import Call
from shardwise._dispatch.dispatch import intercept_ops
from shardwise._dispatch.registry import decomposition
from shardwise._layout.sizes import equal, guard_or_false
from shardwise._ops.attention.by_index import AttentionByIndex, as_under_autocast
from shardwise._ops.attention.cover import Tiler
from shardwise._ops.attention.job import Recipe
from shardwise._ops.attention.masks import Masking, can_look_at
from shardwise._ops.attention.team import Schedule, Team
from shardwise._refusal import refusal
from shardwise._tensor.local import whole
from shardwise._torch.attention import VARLEN_ATTENTION, enabled_backends
from shardwise._torch.dispatcher import disable_current_modes


class Documents(NamedTuple):
    """The extras are where each document's queries start, where its keys start, and how many keys it has."""

    left: int
    """How far back a query sees. Negative for no limit."""
    right: int

    def opened(self, team: Team, extras: Sequence[Tensor], causal: bool, movable: bool) -> Masking:
        def seen(indices: list[Tensor]) -> Tensor:
            lowest, highest = self.ends(indices[-2][None, :, None], *extras)
            return (indices[-1] >= lowest) & (indices[-1] <= highest)

        if not can_look_at(extras[0], team):
            return Masking(team.dense(False, True, movable), seen=seen)
        return Masking(self.schedule(team, extras, movable), seen=seen, irregular=True)

    def schedule(
        self, team: Team, extras: Sequence[Tensor], movable: bool, tiler_for: Callable[..., Tiler] | None = None
    ) -> Schedule:
        """Waits for the extras, unless they are on the host. `tiler_for` gets this pattern and their copies there."""
        with disable_current_modes():
            bounds = torch.cat(list(extras)).cpu()

        def make() -> Schedule:
            queries = team.grid.queries
            with disable_current_modes():
                on_host = bounds.split([len(x) for x in extras])
                _check_bounds(team, *on_host)
                rows = torch.from_numpy(np.stack([queries.first, queries.last], 1))
                lowest, highest = (end.numpy() for end in self.ends(rows, *on_host))
                tiler = tiler_for and tiler_for(self, *on_host)
                return team.schedule_for(lambda chosen: team.grid.band(lowest[chosen], highest[chosen]), movable, tiler)

        return team.remembered((self, tiler_for, bounds.numpy().tobytes()), make)

    def ends(self, rows: Tensor, query_starts: Tensor, key_starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """The first and the last key that each row sees. As in flash attention, the last query meets the last key."""
        found = torch.searchsorted(query_starts[1:], rows, right=True)
        document = found.clamp(max=len(counts) - 1)
        start, stop = key_starts[document], key_starts[document] + counts[document]
        start = start.where(found == document, stop)  # tokens after the last document see nothing
        own = rows - query_starts[document + 1] + stop
        lowest = start if self.left < 0 else (own - self.left).clamp(start, stop)
        return lowest, stop - 1 if self.right < 0 else (own + self.right).clamp(start - 1, stop - 1)


def _check_bounds(team: Team, query_starts: Tensor, key_starts: Tensor, counts: Tensor) -> None:
    """A kernel would read beyond the tensors."""
    ends = {"q": query_starts, "k": torch.cat([key_starts[:1], key_starts[:-1] + counts])}
    for (name, found), tokens in zip(ends.items(), team.shape[-2:], strict=True):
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
    recipe = Recipe(
        Documents(int(left), 0 if call["is_causal"] else int(right)), False, call["scale"], enabled_backends()
    )
    operands = as_under_autocast([x.transpose(0, 1) for x in (q, k, v)])
    attention = AttentionByIndex(call.mesh, operands, sparse=True, traced=call.traced)
    out, lse = attention.run(recipe, operands, [query_starts, key_starts, counts], [], statistics=1)
    lse = lse.float().masked_fill(lse == -torch.inf, torch.inf)  # flash attention's answer for a row without keys
    return out.transpose(0, 1), lse, torch.zeros(2, dtype=torch.uint64, device=q.device)


intercept_ops([VARLEN_ATTENTION])
