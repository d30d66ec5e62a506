"""Table look-ups."""

from typing import Any

from shardwise._layout import Layout
from shardwise._layout.sizes import holds
from shardwise._ops.forms import joined, never_empty, rule, shared_piece
from shardwise._ops.indexing import own_rows
from shardwise._tensor.call import Call
from shardwise._tensor.gather import announcer
from shardwise._tensor.pattern import Pattern
from shardwise._tensor.placing import loses_split
from shardwise._tensor.rules import Dims, across

_LOOKUP = Pattern("_ width, ... -> ... width")


def lookup(call: Call) -> Dims | None:
    # The frequencies are those of all indices, and a sparse gradient cannot be summed over ranks.
    return None if call["scale_grad_by_freq"] or call["sparse"] else _LOOKUP(call)


rule("embedding", lookup, takes_empty=True)


@across("embedding")
def split_rows(call: Call) -> Any:
    """Each rank looks up the rows that it has, and gives zeros for the others."""
    table, indices = call.operands
    rows, grid = table.layout.plain_split(0), call.grid
    if rows is None or lookup(call) is None:
        return NotImplemented
    own = table.layout.settled
    wanted = Layout(grid, tuple(s for s in indices.layout.splits if not own.split_axes & set(s.axes)))
    if loses_split(indices, wanted):
        announcer(call, [indices], to_align=True)()
    ndim = indices.tensor.ndim
    result = wanted.with_splits([*wanted.splits, *(s.at(ndim) for s in own.on(1))]).summed_over(rows.axes)

    local, index = shared_piece(table.tensor, own, wanted), shared_piece(indices.tensor, wanted, wanted)
    start, count, padding = rows.start(grid), rows.size(grid), call["padding_idx"]
    local = never_empty(local, own, [0], 0)
    mine, index = own_rows(index, start, count, rows.total, local.shape[0])
    padding = padding - start if padding >= 0 and holds(start <= padding) and holds(padding < start + count) else -1
    found = call.op(local, index, padding)
    return joined(call, found.masked_fill(~mine.unsqueeze(-1), 0), result)
