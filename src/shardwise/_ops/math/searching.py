"""`searchsorted` in a sequence that is split, such as a cumulative distribution."""

from typing import Any

import torch

from shardwise._dispatch.call import Call
from shardwise._dispatch.functional import plan_result
from shardwise._dispatch.registry import lowering
from shardwise._ops.pieces import own_piece
from shardwise._tensor.local import from_local


@lowering("searchsorted.Tensor")
def search_pieces(call: Call) -> Any:
    """A value's position is the number of items before it, which is the sum of its positions in the pieces."""
    if call.x.ndim != 1 or call["sorter"] is not None or call.operands[1].layout.splits:
        return NotImplemented
    op, layout, whole = call.op, call.layout.reduced, call.mesh.whole
    result = plan_result(call, call.output.shape, None, call.output.dtype, whole.summed_over(layout.split_axes))

    def program(sequence: Any, values: Any, **options: Any) -> Any:
        piece = own_piece(sequence, layout)
        if piece.is_floating_point():  # `sort` puts NaNs last, and the search would count a piece of them as smaller
            piece = piece.detach().nan_to_num(torch.inf, torch.inf, -torch.inf)
        return from_local(op(piece, own_piece(values, whole), **options), *result)

    return program
