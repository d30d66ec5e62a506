"""The chunked forms of `F.linear_cross_entropy`. Each rank runs torch's op on its own rows."""

from typing import Any

import torch
from torch import Tensor

from shardwise._dispatch.call import Call, parameters_of
from shardwise._dispatch.padding import never_empty
from shardwise._dispatch.registry import Program, lowering
from shardwise._layout import Layout
from shardwise._layout.arranging import also_over
from shardwise._layout.sizes import ceil_div, sym_max, sym_min
from shardwise._ops.pieces import accumulation_dtype, own_piece, shared_piece
from shardwise._tensor.local import from_local, layout_on
from shardwise._tensor.spec import dense_spec

SMALLEST_CHUNK = 128
"""The ranks share out a chunk of logits down to this many rows, below which a product would leave a GPU idle."""
_WEIGHTS = "linear_weight", "linear_bias", "weight"


@lowering("torch_nn::_linear_cross_entropy_batch_chunked torch_nn::_linear_cross_entropy_batch_chunked_no_reduction")
def chunked_loss(call: Call) -> Program:
    """Plan the loss, for an input that is split by rows and weights that are whole.

    The op with a reduction also returns the gradients that it has computed. Only its own backward reads those, so the
    program returns empty tensors in their place.
    """
    op, mesh, traced, count = call.op, call.mesh, call.traced, call["input"].shape[0]
    layouts = [layout_on(mesh, call[name]) for name in ("input", "target")]
    axes = layouts[0].split_axes | layouts[1].split_axes
    if not axes or any(operand.layout.splits for operand in call.operands if operand.name in _WEIGHTS):
        return NotImplemented
    dtype, names = call.output.dtype, list(parameters_of(op))
    rows = also_over(Layout(mesh, layouts[0].on(0) or layouts[1].on(0)), 0, count, axes)
    chunk, reduction = call["batch_chunk_size"], call.get("reduction")
    chunk = sym_max(ceil_div(chunk, mesh.count(axes)), sym_min(chunk, SMALLEST_CHUNK))

    def program(*args: Any) -> Any:
        given = dict(zip(names, args, strict=True))
        x, target = own_piece(given["input"], rows), own_piece(given["target"], rows)
        given |= {name: shared_piece(given[name], mesh.whole, rows) for name in _WEIGHTS if given[name] is not None}
        given["input"], given["batch_chunk_size"] = never_empty(x, rows, [0], 0), chunk
        given["target"] = never_empty(target, rows, [0], 0 if target.is_floating_point() else given["ignore_index"])
        if reduction is None:
            losses = op(*given.values()).narrow(0, 0, x.shape[0])
            return from_local(losses, rows, rows, dense_spec((count,), None, dtype, rows, traced))
        share = _prepare_mean(given) if reduction == "mean" else None
        loss = op(*given.values())[0].to(accumulation_dtype(dtype))
        parts = loss.unsqueeze(0) if share is None else torch.stack([loss * share, share])
        spec = dense_spec(parts.shape, None, parts.dtype, mesh.whole, traced)
        sums = from_local(parts, mesh.whole.summed_over(axes), mesh.whole, spec, True)
        total = sums[0] if share is None else sums[0] / (count if target.is_floating_point() else sums[1])
        return total.to(dtype), *(x.new_empty(0) for _ in range(3))

    return program


def _prepare_mean(given: dict[str, Any]) -> Tensor:
    """Return what this rank's mean divides by. If that is zero, its gradients would be NaN, so change the targets."""
    target, weight, ignored = given["target"], given["weight"], given["ignore_index"]
    dtype = accumulation_dtype(given["input"].dtype)
    if target.is_floating_point():
        return target.new_full((), target.shape[0], dtype=dtype)
    counts = target != ignored
    share = (counts if weight is None else weight.detach()[target * counts] * counts).sum(dtype=dtype)
    given["target"] = target.masked_fill(share == 0, int(ignored == 0))
    given["weight"] = weight if weight is None else weight.masked_fill(share == 0, 1)
    return share
