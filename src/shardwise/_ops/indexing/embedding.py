"""`embedding` with a table whose rows are split, and `one_hot`."""

from typing import Any

import torch

from shardwise._dispatch.call import Call
from shardwise._dispatch.padding import never_empty
from shardwise._dispatch.pattern import Pattern
from shardwise._dispatch.registry import DimLabels, decomposition
from shardwise._layout.arranging import axes_on
from shardwise._layout.sizes import guard_or_false
from shardwise._ops.indexing.lookups import look_up, own_rows
from shardwise._ops.indexing.plan import advanced_index_expr
from shardwise._ops.pieces import call_with, shared_piece, wrap_result
from shardwise._ops.rules import rule
from shardwise._tensor.core import ShardTensor

_LOOKUP = Pattern("_ width, ... -> ... width")


def embedding_labels(call: Call) -> DimLabels | None:
    # The frequencies are those of all indices, and a sparse gradient cannot be summed over ranks.
    return None if call["scale_grad_by_freq"] or call["sparse"] else _LOOKUP(call)


rule("embedding", embedding_labels, takes_empty=True)


@decomposition("embedding")
def split_rows(call: Call) -> Any:
    """Look up rows of a table that is split by rows.

    If all the table's owners have the same indices, each looks up its own rows and gives zeros for the others, and the
    result is their sum. Otherwise the rows are fetched from their owners.
    """
    table, indices = call.operands
    rows, mesh = table.layout.plain_split(0), call.mesh
    if call["sparse"] and type(table.tensor) is ShardTensor:  # its gradient is a ShardTensor, and so dense
        return call_with(call, sparse=False)
    if embedding_labels(call) is None or not axes_on(table.layout, [0]):
        return NotImplemented
    own, wanted = table.layout.reduced, indices.layout.reduced
    if rows is None or own.split_axes & wanted.split_axes:
        return _from_owners(call)
    ndim = indices.tensor.ndim
    result = wanted.with_splits([*wanted.splits, *(s.at(ndim) for s in own.on(1))]).summed_over(rows.axes)

    local, index = shared_piece(table.tensor, own, wanted), shared_piece(indices.tensor, wanted, wanted)
    start, count, padding = rows.start(mesh), rows.size(mesh), call["padding_idx"]
    local = never_empty(local, own, [0], 0)
    mine, index = own_rows(index, start, count, rows.total, local.shape[0])
    padding = (
        padding - start
        if padding >= 0 and guard_or_false(start <= padding) and guard_or_false(padding < start + count)
        else -1
    )
    found = call.op(local, index, padding)
    return wrap_result(call, found.masked_fill(~mine.unsqueeze(-1), 0), result)


def _from_owners(call: Call) -> Any:
    """Fetch the rows as `table[indices]` does. The padding row gets no gradient."""
    index, padding = call["indices"], call["padding_idx"]
    expr = advanced_index_expr(call.x, [index])
    found = look_up(call, expr and expr._replace(wraps=False))
    if found is NotImplemented or not (found.requires_grad and guard_or_false(padding >= 0)):
        return found
    return torch.where((index == padding).unsqueeze(-1), found.detach(), found)


@decomposition("one_hot", "first")
def one_hot(call: Call) -> Any:
    """Keep the result split inside a split model. Torch scatters into plain zeros, and so would give a plain result."""
    x, classes, layout = call.x, call["num_classes"], call.layout.reduced
    if not call.keeps_split or not guard_or_false(x.numel() > 0) or (call.traced and guard_or_false(classes == -1)):
        return NotImplemented
    classes = int(x.max()) + 1 if guard_or_false(classes == -1) else classes
    return wrap_result(call, call.op(shared_piece(x, layout, layout), classes), layout)
