"""Attention written out: batched products of two operands that one mesh axis splits along different dims.

The result is split like the left operand's rows. The right one goes round a ring instead of being gathered, unless
it sends less to split both along a batch dim for the product.
"""

from typing import Any

import torch

from shardwise._collectives.adjoint import linear_move
from shardwise._dispatch.call import Call
from shardwise._dispatch.registry import decomposition
from shardwise._layout import Layout, Shape
from shardwise._layout.arranging import axes_on, with_split
from shardwise._layout.sizes import equal, guard_or_false, known
from shardwise._ops.attention.placing import mask_taker, piece_for, without_repeats
from shardwise._ops.attention.ring_products import ring_product
from shardwise._ops.attention.settings import attention_settings
from shardwise._ops.attention.strategy import Aligned, shared_out
from shardwise._ops.math.contractions import equation
from shardwise._ops.pieces import joined
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import layout_on
from shardwise._torch.dispatcher import is_any_autocast_enabled


@decomposition(
    "bmm.default baddbmm.default matmul.default",
    "first",
    when=lambda *tensors, **_: type(tensors[-1]) is type(tensors[-2]),
)
def product_round_a_ring(call: Call) -> Any:
    a, b = (operand.tensor for operand in call.operands[-2:])
    if type(a) is not ShardTensor or type(b) is not ShardTensor or a.ndim != b.ndim or a.ndim < 3:
        return NotImplemented
    ndim, row = a.ndim, a.ndim - 2
    rows, right = (operand.layout.reduced for operand in call.operands[-2:])
    axes = axes_on(rows, [row])
    dims = [dim for dim in (row, row + 1) if right.on(dim)]
    if len(dims) != 1 or axes_on(right, dims) != axes or rows.on(row + 1) or not equal(a.shape[:-2], b.shape[:-2]):
        return NotImplemented
    if not right.split_axes <= rows.split_axes:
        return NotImplemented
    call.validate()
    dtype, adds = call.result_dtype, len(call.operands) == 3
    if is_any_autocast_enabled():
        a, b = a.to(dtype), b.to(dtype)
    if not (dtype.is_floating_point and all(x.dtype is dtype for x in (a, b))):
        return NotImplemented

    if by_batch := _by_batch(rows, axes, a.shape, b.shape):
        local = piece_for(a, by_batch, ndim, rows.split_axes) @ piece_for(b, by_batch, ndim, rows.split_axes)
        local = linear_move(local, (*a.shape[:-1], b.shape[-1]), by_batch, rows, axes, True)
    else:
        lying = rows.with_splits([*rows.off(row), *right.on(dims[0])])
        left, keys = piece_for(a, rows, ndim, rows.split_axes), piece_for(b, lying, ndim, rows.split_axes)
        kind, keys = ("mix", keys) if dims[0] == row else ("scores", keys.mT)
        layout = rows.with_splits(split.at(row) for split in right.on(dims[0]))
        local = ring_product(kind, left, keys, layout, b.shape[dims[0]])
    if adds and call["alpha"] != 1:
        local = local * call["alpha"]
    if adds and call["beta"] != 0:
        bias = without_repeats(call.x)
        layout = Aligned.of(bias.shape, layout_on(call.mesh, bias), ndim).taking(rows)
        bias = mask_taker(call, "self", bias, layout, ndim, rows.split_axes)(bias)
        local = local.add(bias.to(dtype), alpha=call["beta"])
    return joined(call, local, rows)


def _by_batch(rows: Layout, axes: tuple[int, ...], a: Shape, b: Shape) -> Layout | None:
    """In a training step, an exchange sends both operands and the result once each way, from each rank's own part.
    A ring sends the right operand to every rank twice, and its gradient once."""
    (height, depth), width, row = a[-2:], b[-1], len(a) - 2
    if attention_settings().ulysses_degree == 1 or not known(height, depth, width):
        return None
    if not guard_or_false(2 * height * (depth + width) < (3 * rows.mesh.count(axes) - 2) * depth * width):
        return None
    splits = (shared_out(rows, dim, a[dim], axes) for dim in reversed(range(row)))
    return next((with_split(rows.without(row), split) for split in splits if split), None)


@decomposition("einsum", "first")
def einsum_round_a_ring(call: Call) -> Any:
    """An equation that is such a product, with its dims in any order."""
    if len(call.operands) != 2 or not all(operand.layout.splits for operand in call.operands):
        return NotImplemented
    dims = equation(call)
    assert dims is not None
    (left, right), (result,) = dims.inputs, dims.outputs
    batch = [label for label in result if label in left and label in right]
    rows, columns = ([label for label in result if label not in other] for other in (right, left))
    inner = [label for label in left if label in right and label not in result]
    if not batch or any(len(group) != 1 for group in (rows, columns, inner)):
        return NotImplemented
    if not len(left) == len(right) == len(batch) + 2 or not call.layout.on(left.index(rows[0])):
        return NotImplemented
    a = call.operands[0].tensor.permute([left.index(label) for label in batch + rows + inner])
    b = call.operands[1].tensor.permute([right.index(label) for label in batch + inner + columns])
    if not equal([a.shape[-1]], [b.shape[-2]]):  # einsum broadcasts here too
        return NotImplemented
    found = product_round_a_ring(Call(torch.ops.aten.matmul.default, (a, b), {}))
    return found if found is NotImplemented else found.permute([(batch + rows + columns).index(x) for x in result])
