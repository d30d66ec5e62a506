"""Products in which one operand goes round a ring, and is kept by no rank.

Three products are one another's gradients. With `q` split by query, `k` by key, and `w` by query in whole rows:

    scores(q, k) = q @ k.mT        mix(w, k) = w @ k        collect(w, q) = w.mT @ q
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from shardwise._comm.groups import MESHES
from shardwise._graph.multi_step_op import MultiStepOp, run_multi_step
from shardwise._layout import Layout, StaticLayout
from shardwise._ops.pieces import accumulator
from shardwise._ops.ring import Ring
from shardwise._tensor.local import whole
from shardwise._torch.functions import make_apply


class Product(NamedTuple):
    """Its numbers are how many keys there are, how many this rank has, and those of their layout."""

    kind: str
    keys: StaticLayout
    """The splits of the keys' rows, and no others."""

    def output_shapes(self, tensors: Sequence[Tensor], numbers: list[int]) -> list[Tensor]:
        a, b = tensors
        rows = numbers[1] if self.kind == "collect" else a.shape[-2]
        return [a.new_empty(*a.shape[:-2], rows, numbers[0] if self.kind == "scores" else b.shape[-1])]

    def run(self, tensors: Sequence[Tensor], numbers: list[int]) -> list[Tensor]:
        (a, b), (out,) = tensors, self.output_shapes(tensors, numbers)
        layout, wide = self.keys.unflatten(MESHES[self.keys.mesh], islice(numbers, 2, None)), accumulator(a.dtype)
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
        return run_multi_step(product.kind, MultiStepOp(product.run, product.output_shapes), [a, b], numbers)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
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


_product = make_apply(_Product)


def ring_product(kind: str, a: Tensor, k: Tensor, layout: Layout, count: int) -> Tensor:
    """The "scores" or the "mix" of two pieces with one batch shape. `layout` splits the `count` rows of `k` only."""
    return _product(Product(kind, layout.static), [count, k.shape[-2], *layout.flat_sizes], a, k)
