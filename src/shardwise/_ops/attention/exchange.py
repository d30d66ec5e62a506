"""The exchange of heads in self-attention, in which queries, keys and values travel as one tensor."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardwise._collectives.adjoint import linear_move
from shardwise._layout import Layout
from shardwise._layout.sizes import equal, statically_known_true
from shardwise._ops.pieces import piece_to_read
from shardwise._tensor.local import layout_on


def exchange_together(
    operands: Sequence[Tensor], targets: Sequence[Layout], working: set[int], group: int
) -> Callable[..., Sequence[Tensor]] | None:
    """From q, k and v to their pieces for `targets`. None unless they lie alike, and each has to move.

    `group` query heads share each head of keys and values, and are stacked with those on a new dim.
    """
    (q, k, v), target = operands, targets[1]
    source, ndim, grouped = layout_on(target.mesh, k), k.ndim, not statically_known_true(group == 1)
    if ndim < 3 or not equal(k.shape, v.shape) or source.partials or source.matches(target):
        return None
    heads = ndim - 3
    queries = target.with_splits(s.scaled(group) if grouped and s.dim == heads else s for s in target.splits)
    alike = all(source.matches(layout_on(target.mesh, x)) for x in (q, v)) and queries.matches(targets[0])
    if not alike or not equal(q.shape, (*k.shape[:-3], k.shape[-3] * group, *k.shape[-2:])):
        return None
    if not source.split_axes == target.split_axes == working or (grouped and source.on(heads)):
        return None
    if source.on(ndim - 1):
        return None

    def stacked(layout: Layout) -> Layout:
        """The rows come first, so that what arrives from the peers needs no reordering."""
        return layout.with_splits(s.at(0 if s.dim == ndim - 2 else s.dim + 1) for s in layout.splits)

    shape = (k.shape[-2], *k.shape[:-2], group + 2, k.shape[-1])
    move, lying = (shape, stacked(source), stacked(target), (), True), [layout_on(target.mesh, x) for x in operands]
    key_heads = source.local_shape(k.shape)[heads]

    def take(*tensors: Tensor) -> Sequence[Tensor]:
        q, k, v = [piece_to_read(x, layout).movedim(-2, 0) for x, layout in zip(tensors, lying, strict=True)]
        if not grouped:
            # Unbinding comes first, so that backward stacks the gradients in the order in which they are sent.
            return [part.movedim(0, -2) for part in linear_move(torch.stack([q, k, v], -2), *move).unbind(-2)]
        sent = torch.cat([q.unflatten(-2, (key_heads, group)), k.unsqueeze(-2), v.unsqueeze(-2)], -2)
        # Copies, since the queries must be one, and views beside it would keep the queries twice.
        parts = linear_move(sent, *move).split_with_sizes([group, 1, 1], -2)
        return [part.contiguous().flatten(-3, -2).movedim(0, -2) for part in parts]

    return take
