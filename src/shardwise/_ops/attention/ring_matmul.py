"""This module splits attention that is written out: batched products whose operands one mesh axis splits differently.

The result is split like the left operand's rows. The right operand goes round a ring and is kept by no rank, unless it
sends less to split both along a batch dim for the product.

Three ring products are one another's gradients. With `q` split by query, `k` by key, and `w` by query in whole rows:

    scores(q, k) = q @ k.mT        mix(w, k) = w @ k        collect(w, q) = w.mT @ q
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from shardwise._collectives.adjoint import linear_move
from shardwise._collectives.send_plan import start_shift
from shardwise._comm.groups import MESHES
from shardwise._comm.transfer import Transfer
from shardwise._dispatch.call import Call
from shardwise._dispatch.registry import decomposition
from shardwise._graph.multi_step_op import MultiStepOp, run_multi_step
from shardwise._layout import Layout, Shape, StaticLayout
from shardwise._layout.arranging import axes_on, with_split
from shardwise._layout.sizes import equal, guard_or_false, known
from shardwise._ops.attention.operands import mask_resharder, piece_for, unexpanded_mask
from shardwise._ops.attention.places import Place, length_of, place_of
from shardwise._ops.attention.settings import attention_settings
from shardwise._ops.attention.strategy import AlignedOperand, balanced_split
from shardwise._ops.math.contractions import equation
from shardwise._ops.pieces import accumulation_dtype, wrap_result
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import layout_on, whole
from shardwise._torch.dispatcher import is_any_autocast_enabled
from shardwise._torch.functions import make_apply


class Ring(NamedTuple):
    """The ranks along `axes`, which pass their pieces round so that each sees them all but holds only two at a time.

    The pieces differ only in their rows, which are the last dim but one. Sizes must be plain ints.
    """

    axes: tuple[int, ...]
    layout: Layout
    dim: int
    """The dim of `layout` that counts the rows."""
    size: int
    """The number of rows of the whole tensor."""

    def places(self) -> list[Place]:
        """Return the rows of each piece, in the order in which the pieces come. The first is this rank's own."""
        mesh = self.layout.mesh
        members, here = list(mesh.along(self.axes)), mesh.index(self.axes)
        return [place_of(self.layout, self.dim, self.size, members[here - step]) for step in range(len(members))]

    def visits(self, *pieces: Tensor) -> Iterator[tuple[Place, Sequence[Tensor]]]:
        """Yield each rank's `pieces` with their place. The next ones travel while the caller works."""
        places, widths = self.places(), [piece.shape[-1] for piece in pieces]
        if len(places) == 1:
            yield places[0], pieces
            return
        block = torch.cat(pieces, -1)
        for place, following in pairwise(places):
            coming = self._shifted(block, 1, length_of(following))
            yield place, block.split(widths, -1)
            block = coming.wait()
        yield places[-1], block.split(widths, -1)

    def sums(self, partials: Iterable[Tensor]) -> Tensor:
        """Return the sum over ranks for this rank's rows, given its partial value for each of `places()` in turn."""
        rest = iter(partials)
        total, coming = next(rest), None
        for step, value in enumerate(rest, 1):
            if coming is not None:
                total += coming.wait()
            coming = self._shifted(value, -step, total.shape[-2])
        return total if coming is None else total.add_(coming.wait())

    def _shifted(self, x: Tensor, steps: int, rows: int) -> Transfer:
        return start_shift(x, self.layout.mesh, self.axes, steps, rows, snapshot=True, purpose="ring")


class RingProduct(NamedTuple):
    """This is the static part of one of the three ring products.

    Its numbers are how many keys there are, how many this rank has, and then the sizes of their layout.
    """

    kind: str
    keys: StaticLayout
    """This layout has the splits of the keys' sequence, and no others."""

    def output_shapes(self, tensors: Sequence[Tensor], numbers: list[int]) -> list[Tensor]:
        a, b = tensors
        rows = numbers[1] if self.kind == "collect" else a.shape[-2]
        return [a.new_empty(*a.shape[:-2], rows, numbers[0] if self.kind == "scores" else b.shape[-1])]

    def run(self, tensors: Sequence[Tensor], numbers: list[int]) -> list[Tensor]:
        (a, b), (out,) = tensors, self.output_shapes(tensors, numbers)
        layout, wide = (
            self.keys.unflatten(MESHES[self.keys.mesh], islice(numbers, 2, None)),
            accumulation_dtype(a.dtype),
        )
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
    def forward(ctx: Any, product: RingProduct, numbers: list[int], a: Tensor, b: Tensor) -> Tensor:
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
    """Compute the "scores" or the "mix" of two pieces with one batch shape. `layout` splits the `count` rows of `k`."""
    return _product(RingProduct(kind, layout.static), [count, k.shape[-2], *layout.flat_sizes], a, k)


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
        source = rows.with_splits([*rows.off(row), *right.on(dims[0])])
        left, keys = piece_for(a, rows, ndim, rows.split_axes), piece_for(b, source, ndim, rows.split_axes)
        kind, keys = ("mix", keys) if dims[0] == row else ("scores", keys.mT)
        layout = rows.with_splits(split.at(row) for split in right.on(dims[0]))
        local = ring_product(kind, left, keys, layout, b.shape[dims[0]])
    if adds and call["alpha"] != 1:
        local = local * call["alpha"]
    if adds and call["beta"] != 0:
        bias = unexpanded_mask(call.x)
        layout = AlignedOperand.of(bias.shape, layout_on(call.mesh, bias), ndim).layout_following(rows)
        bias = mask_resharder(call, "self", bias, layout, ndim, rows.split_axes)(bias)
        local = local.add(bias.to(dtype), alpha=call["beta"])
    return wrap_result(call, local, rows)


def _by_batch(rows: Layout, axes: tuple[int, ...], a: Shape, b: Shape) -> Layout | None:
    """Return a layout that splits a batch dim for the product, if that sends less than a ring does.

    In a training step, an exchange sends both operands and the result once each way, from each rank's own part. A ring
    sends the right operand to every rank twice, and its gradient once.
    """
    (height, depth), width, row = a[-2:], b[-1], len(a) - 2
    if attention_settings().ulysses_degree == 1 or not known(height, depth, width):
        return None
    if not guard_or_false(2 * height * (depth + width) < (3 * rows.mesh.count(axes) - 2) * depth * width):
        return None
    splits = (balanced_split(rows, dim, a[dim], axes) for dim in reversed(range(row)))
    return next((with_split(rows.without(row), split) for split in splits if split), None)


@decomposition("einsum", "first")
def einsum_round_a_ring(call: Call) -> Any:
    """Run an einsum round a ring if it is such a batched product, with its dims in any order."""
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
