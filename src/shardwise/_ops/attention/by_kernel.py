"""Attention on the user's own kernel: called once on whole sequences where a rank has those, or else on each tile.

Here q, k and v have their tokens along the dim `token`, counted from the front. Their other dims are any samples, the
heads and the width, in that order. `reach` is the most keys that a query sees, or -1 if that is not known.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from torch import Tensor

from shardwise._comm.observers import OBSERVERS, notify_choice
from shardwise._graph.library import graph_call
from shardwise._layout.arranging import axes_on, one_range_each
from shardwise._layout.sizes import guard_or_false
from shardwise._ops.attention.by_index import AttentionByIndex
from shardwise._ops.attention.job import Recipe
from shardwise._ops.attention.masks import Unmasked
from shardwise._ops.attention.placing import piece_for
from shardwise._ops.attention.settings import attention_settings
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import common_mesh, layout_on, redistributed, traced, whole

_PLANS_KEPT = 64
_PLANS: dict[tuple[Any, ...], AttentionByIndex] = {}


def _planned(operands: Sequence[Tensor], token: int, reach: int) -> AttentionByIndex:
    """The operands have not had their tokens moved to the last dim but one."""
    split = [x for x in operands if type(x) is ShardTensor]
    is_traced = traced(split[0])
    key = (token, reach, attention_settings(), *[x._spec if type(x) is ShardTensor else x.shape for x in operands])
    if not is_traced and (known := _PLANS.get(key)):
        return known
    mesh, (q, k, _) = reduce(common_mesh, [x._spec.layout.mesh for x in split]), operands
    # Under a window that is shorter than a piece, a ring sends less than an exchange of heads.
    ranks = mesh.count(axes_on(layout_on(mesh, k), [token]))
    sparse = reach >= 0 and guard_or_false(reach * ranks <= k.shape[token])
    attention, rows = AttentionByIndex(mesh, _rows_last(operands, token), sparse, is_traced), q.ndim - 2
    attention.order = None if token == rows else (*range(token), rows, *range(token, rows), rows + 1)
    if not is_traced:
        if len(_PLANS) >= _PLANS_KEPT:
            _PLANS.clear()
        _PLANS[key] = attention
    return attention


def _rows_last(operands: Sequence[Tensor], token: int) -> list[Tensor]:
    return [x.movedim(token, -2) for x in operands]


def _own_rows(attention: AttentionByIndex, x: Tensor, dim: int) -> Tensor:
    """This rank's piece of a tensor whose first dim is the dim `dim` of the scores."""
    rows = attention.strategy.rows
    layout = rows.with_splits(split.at(0) for split in rows.on(dim % len(attention.shape)))
    return piece_for(x, layout, x.ndim, attention.strategy.working)


@graph_call
def whole_sequences(
    q: Tensor, k: Tensor, v: Tensor, token: int, reach: int, by_sample: Sequence[Tensor], by_head: Sequence[Tensor]
) -> list[Tensor]:
    """This rank's pieces of all these tensors, after an exchange of heads. The list is empty if the call needs tiles.

    The last two arguments have tensors with a row for each sample, and with one for each head of the queries.
    """
    attention = _planned([q, k, v], token, reach)
    if not attention.strategy.has_whole_sequences:
        return []
    if OBSERVERS and attention.strategy.method and not traced(q):
        notify_choice(attention.strategy.method)
    pieces = [x.movedim(-2, token) for x in attention.take(*_rows_last([q, k, v], token))]
    return [*pieces, *(_own_rows(attention, x, 0) for x in by_sample), *(_own_rows(attention, x, -3) for x in by_head)]


@graph_call
def from_whole_sequences(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None, token: int, reach: int
) -> list[Tensor]:
    """The result and any log-sum-exp, from the kernel's for the pieces that `whole_sequences` gave.

    The log-sum-exp has the tokens last. It stays split by heads, so that nothing is sent for it unless it is used.
    """
    attention = _planned([q, k, v], token, reach)
    found = [attention.result(out.movedim(token, -2)).movedim(-2, token)]
    return found if lse is None else [*found, attention.statistic(lse, attention.strategy.rows)]


def in_tiles(
    recipe: Recipe,
    operands: Sequence[Tensor],
    starts: Sequence[Tensor],
    sinks: Tensor | None,
    token: int,
    reach: int,
    with_lse: bool,
) -> list[Tensor]:
    """The result and, `with_lse`, the log-sum-exp, by the kernel of `recipe`. `starts` are its pattern's extras."""
    q, has_mask = operands[0], recipe.causal or not isinstance(recipe.pattern, Unmasked)
    if has_mask:
        operands = [_with_one_range(x, token) for x in operands]
    attention, extras = _planned(operands, token, reach), [whole(x) for x in starts]
    if sinks is not None:
        extras.append(_own_rows(attention, sinks.detach(), -3)[:, None, None])
    recipe = recipe._replace(sinks=sinks is not None)
    out, *lse = attention.run(recipe, _rows_last(operands, token), extras, [], int(with_lse))
    out = out.movedim(-2, token)
    return [out if operands[0] is q else redistributed(out, q._spec.layout.reduced.without(q.ndim - 1)), *lse]  # type: ignore[attr-defined]


def _with_one_range(x: Tensor, token: int) -> Tensor:
    """A kernel masks by position in its tile, so tokens that were flattened with their samples must move first."""
    if type(x) is not ShardTensor or not (layout := x._spec.layout).on(token) or layout.plain_split(token):
        return x
    return redistributed(x, one_range_each(layout.reduced, token, x.shape[token])[0])
