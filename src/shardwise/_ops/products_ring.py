"""Batched products of two operands that one mesh axis splits along different dims, as in attention written out.

The left operand keeps its rows, and the right one goes round a ring. Three products, each linear in both operands,
are one another's gradients. With `q` split by query, `k` by key, and `w` by query in whole rows:

    scores(q, k) = q @ k.mT        mix(w, k) = w @ k        collect(w, q) = w.mT @ q
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from shardwise._comm.graph import Procedure, perform
from shardwise._comm.groups import GRIDS
from shardwise._comm.ring import Ring
from shardwise._layout import Outline
from shardwise._layout.sizes import equal
from shardwise._ops.attention import mask_piece, piece_for, without_repeats
from shardwise._ops.attention_plan import Part
from shardwise._ops.contractions import equation
from shardwise._ops.forms import accumulator, axes_on, joined
from shardwise._tensor.bridge import layout_on, whole
from shardwise._tensor.call import Call
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.rules import rewrites
from shardwise._torch.dispatcher import applier, autocasting


class Product(NamedTuple):
    """Its numbers are how many keys there are, how many this rank has, and those of their layout."""

    kind: str
    keys: Outline
    """The splits of the keys' rows, and no others."""

    def blanks(self, tensors: Sequence[Tensor], numbers: list[int]) -> list[Tensor]:
        a, b = tensors
        rows = numbers[1] if self.kind == "collect" else a.shape[-2]
        return [a.new_empty(*a.shape[:-2], rows, numbers[0] if self.kind == "scores" else b.shape[-1])]

    def run(self, tensors: Sequence[Tensor], numbers: list[int]) -> list[Tensor]:
        (a, b), (out,) = tensors, self.blanks(tensors, numbers)
        layout, wide = self.keys.filled(GRIDS[self.keys.grid], islice(numbers, 2, None)), accumulator(a.dtype)
        ring = Ring(tuple(sorted(layout.split_axes)), layout, a.ndim - 2, numbers[0])
        if self.kind == "collect":
            return [out.copy_(ring.sums(a[..., place].mT.to(wide) @ b.to(wide) for place in ring.places()))]
        if self.kind == "mix":
            total = torch.zeros_like(out, dtype=wide)
            for place, (block,) in ring.visits(b):
                total += a[..., place].to(wide) @ block.to(wide)
            return [out.copy_(total)]
        for place, (block,) in ring.visits(b):
            out[..., place] = a @ block.mT
        return [out]


class _Product(Function):
    @staticmethod
    def forward(ctx: Any, product: Product, numbers: list[int], a: Tensor, b: Tensor) -> Tensor:
        ctx.product, ctx.numbers = product, numbers
        ctx.save_for_backward(a if ctx.needs_input_grad[3] else None, b if ctx.needs_input_grad[2] else None)
        return perform(str(product), Procedure(product.run, product.blanks), [a, b], numbers)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        (a, b), grad = ctx.saved_tensors, whole(grad)
        formulas = {
            "scores": (("mix", grad, b), ("collect", grad, a)),
            "mix": (("scores", grad, b), ("collect", a, grad)),
            "collect": (("scores", b, grad), ("mix", a, grad)),
        }[ctx.product.kind]
        found = [
            _product(ctx.product._replace(kind=kind), ctx.numbers, *operands) if needed else None
            for (kind, *operands), needed in zip(formulas, ctx.needs_input_grad[2:], strict=True)
        ]
        return None, None, *found


_product = applier(_Product)


@rewrites("bmm.default baddbmm.default matmul.default")
def product_round_a_ring(call: Call) -> Any:
    a, b = (operand.tensor for operand in call.operands[-2:])
    if type(a) is not ShardTensor or type(b) is not ShardTensor or a.ndim != b.ndim or a.ndim < 3:
        return NotImplemented
    ndim, row = a.ndim, a.ndim - 2
    rows, right = (operand.layout.settled for operand in call.operands[-2:])
    axes = axes_on(rows, [row])
    dims = [dim for dim in (row, row + 1) if right.on(dim)]
    if len(dims) != 1 or axes_on(right, dims) != axes or rows.on(row + 1) or not equal(a.shape[:-2], b.shape[:-2]):
        return NotImplemented
    if not right.split_axes <= rows.split_axes:
        return NotImplemented
    assert call.output  # raises for shapes that do not match
    dtype, adds = call.result_dtype, len(call.operands) == 3
    if autocasting():
        a, b = a.to(dtype), b.to(dtype)
    if not (dtype.is_floating_point and all(x.dtype is dtype for x in (a, b))):
        return NotImplemented

    lying = rows.with_splits([*rows.off(row), *right.on(dims[0])])
    left, keys = piece_for(a, rows, ndim, rows.split_axes), piece_for(b, lying, ndim, rows.split_axes)
    kind, keys = ("mix", keys) if dims[0] == row else ("scores", keys.mT)
    layout = rows.with_splits(split.at(row) for split in right.on(dims[0]))
    local = _product(Product(kind, layout.outline), [b.shape[dims[0]], keys.shape[-2], *layout.numbers], left, keys)
    if adds and call["alpha"] != 1:
        local = local * call["alpha"]
    if adds and call["beta"] != 0:
        bias = without_repeats(call.x)
        layout = Part.of(bias.shape, layout_on(call.grid, bias), ndim).taking(rows.splits)
        local = local.add(mask_piece(call, "self", bias, layout, ndim, rows.split_axes).to(dtype), alpha=call["beta"])
    return joined(call, local, rows)


@rewrites("einsum")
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
