"""This module computes attention on one tile, forward and backward, with the online softmax of flash attention.

It works on plain tensors and ints. A fused kernel takes a tile if it can, and otherwise ordinary ops do.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._layout import Shape
from shardwise._ops.attention.blocks import ALL, Tile
from shardwise._ops.attention.kernels import AttentionKernel, KernelOptions, fused_kernel, repeat_kv
from shardwise._ops.attention.masks import NEGLIGIBLE, Masking
from shardwise._ops.attention.places import Place, indices_of, length_of, within
from shardwise._ops.pieces import accumulation_dtype
from shardwise._ops.random import bits
from shardwise._ops.random.keys import default_generator
from shardwise._plan_seam import in_plan_returns, replaced_in_plan
from shardwise._torch.higher_order import as_top_level_code


class Dropout(NamedTuple):
    """This decides which attention weights dropout keeps: the same for every split, or by tile as fused kernels do."""

    p: float
    noise: Tensor
    """This is a random key or, inside `exact_random`, the mask of this rank's kept weights."""
    seed: Tensor | None
    """For fused dropout, each tile derives its own seed from this number on the host. The key is then unused."""

    def factors(self, kept: Tensor, dtype: torch.dtype) -> Tensor:
        return kept.to(dtype).mul_(0 if self.p == 1 else 1 / (1 - self.p))

    def drawn(self, shape: Shape, places: Sequence[Place], device: torch.device) -> Tensor:
        """Return which weights are kept at `places`, one for each dim, in a score matrix of `shape`."""
        if self.seed is not None:
            kept = torch.empty([length_of(place) for place in places], dtype=torch.bool, device=device)
            generator = torch.Generator(device).manual_seed(_seed_of_tile(self.seed, places))
            return kept.bernoulli_(1 - self.p, generator=generator)
        key, index = self.noise.unbind(), self.noise.new_zeros(())
        for size, place in zip(shape, places, strict=True):
            index = index.unsqueeze(-1) * size + indices_of(place, device)
        return bits.chance(bits.mixed(index.add_(key[0]).mul_(key[2]), key), 1 - self.p)


@contextmanager
def seeded(seed: Tensor, places: Sequence[Place], device: torch.device) -> Iterator[None]:
    """Seed the device's generator for the tile at `places`, since a fused kernel takes no other.

    Its state is then put back. So the ranks' generators stay in step, however much each kernel has drawn.
    """
    generator = default_generator(device)
    state = generator.get_state()
    generator.manual_seed(_seed_of_tile(seed, places))
    try:
        yield
    finally:
        generator.set_state(state)


@in_plan_returns(0)
def _seed_of_tile(seed: Tensor, places: Sequence[Place]) -> int:
    """Derive a tile's seed from its corner. Tiles share a corner only if ranks repeat work or one is empty."""
    corner = [place.start if isinstance(place, slice) else int(place[:1].sum()) for place in places]
    return hash((*seed.tolist(), *corner)) % (1 << 63)


CPU_TILE, DEVICE_TILE = 1 << 20, 1 << 26
"""At most this many scores are held at a time."""

Matmul = Callable[[Tensor, Tensor], Tensor]


class SoftmaxState(NamedTuple):
    """This is the running state of the online softmax, after some of the keys.

    The result is `values / row_sum`, and a key's weight is `exp(score - row_max) / row_sum`.
    """

    values: Tensor
    row_max: Tensor
    row_sum: Tensor

    def rescale(self, row_max: Tensor) -> None:
        """Rescale the state in place to a new maximum that is no smaller."""
        factor = (self.row_max - finite(row_max)).exp_()
        self.values.mul_(factor)
        self.row_sum.mul_(factor)
        self.row_max.copy_(row_max)

    def merge(self, other: "SoftmaxState") -> None:
        """Add, in place, the state of the same rows after other keys."""
        self.rescale(torch.maximum(self.row_max, other.row_max))
        factor = (other.row_max - finite(self.row_max)).exp_()
        self.values.addcmul_(other.values, factor)
        self.row_sum.addcmul_(other.row_sum, factor)


def finite(row_max: Tensor) -> Tensor:
    """Replace the maximum of a row that sees no key, which is -inf, with 0."""
    return row_max.masked_fill(row_max == -torch.inf, 0)


class TileContext(NamedTuple):
    """The context holds what all the tiles of a call share."""

    shape: Shape
    """This is the shape of the whole score matrix."""
    batch: Sequence[Place]
    """This is this rank's part of each batch dim."""
    masking: Masking
    extras: Sequence[Tensor]
    """These are the pattern's tensors."""
    causal: bool
    scale: float
    dropout: Dropout | None
    backends: tuple[int, ...]
    """These fused kernels are tried in turn."""
    kernel: AttentionKernel | None
    """An external kernel, if there is one, takes every tile."""


class Scores:
    """This stands for some rows of a score matrix that is never stored, and computes them tile by tile.

    A tile counts from the first of these rows, and from the first of the keys at `place`.
    """

    def __init__(self, context: TileContext, rows: Place, q: Tensor, mask: Tensor | None) -> None:
        """Take a `q` with all the batch dims, and a `mask` with all columns or those of the only run of keys."""
        self.context, self.rows, self.q, self.mask = context, rows, _last_dim_contiguous(q), mask
        self.wide, self.computed = accumulation_dtype(q.dtype), context.masking.computed
        self.mask_dtype = mask.dtype if mask is not None else self.computed.dtype if self.computed else torch.bool

    def attend(self, state: SoftmaxState, whole: Tile, place: Place, k: Tensor, v: Tensor) -> None:
        """Compute the tile `whole`, and merge it into `state`."""
        for tile, kernel in self._parts(whole, place, k, v):
            (q, keys, values), bias = self._operands(tile, k, v), self._bias(tile, place)
            if kernel:
                if self.mask_dtype.is_floating_point and bias is not None:
                    bias = bias.masked_fill(bias < NEGLIGIBLE, -torch.inf)
                options = self._options(tile, q, bias)
                with self._seeding(tile, place):
                    out, lse, *_ = kernel.forward(_four_dims(q), _four_dims(keys), _four_dims(values), options)
                row_max = lse.reshape(*q.shape[:-1], 1)
                if bias is not None:  # kernels answer 0 for a row without keys
                    row_max = row_max.masked_fill(bias.amax(-1, keepdim=True) == -torch.inf, -torch.inf)
                found = SoftmaxState(out.reshape(*q.shape[:-1], -1), row_max, torch.ones_like(row_max))
            else:
                keys, values = (self._per_head(x) for x in (keys, values))
                scores = self._modified(self._products(q, keys), bias, tile, place, self.context.extras)
                row_max = scores.amax(-1, keepdim=True)
                weights = (scores - finite(row_max)).exp_()
                row_sum = weights.sum(-1, keepdim=True)
                if self.context.dropout:
                    weights *= self._dropped(tile, place)
                found = SoftmaxState(weights @ values, row_max, row_sum)
            SoftmaxState(*(_part(x, tile, tile.rows) for x in state)).merge(found)

    def gradients(
        self,
        given: Sequence[Tensor],
        whole: Tile,
        place: Place,
        k: Tensor,
        v: Tensor,
        sums: Sequence[Tensor],
        trainable: dict[int, Tensor],
    ) -> None:
        """Add a tile's contributions to `sums`, the gradients of q, k and v, and to those of the `trainable` extras.

        `given` are the result's gradient, the result, each row's max and sum, and any gradient of the log-sum-exp.
        """
        for tile, kernel in self._parts(whole, place, k, v):
            operands, bias = self._operands(tile, k, v), self._bias(tile, place)
            rows = [_part(x, tile, tile.rows) for x in given]
            if kernel:
                tile_grads = self._fused_gradients(kernel, rows, operands, bias, tile, place)
            else:
                tile_grads = self._unfused_gradients(rows, operands, bias, tile, place, trainable)
            for grad_sum, tile_grad, at, like in zip(
                sums, tile_grads, (tile.rows, tile.keys, tile.keys), operands, strict=True
            ):
                _add(_part(grad_sum, tile, at), tile_grad if tile_grad.ndim == like.ndim else _like(tile_grad, like))

    def _fused_gradients(
        self,
        kernel: AttentionKernel,
        rows: Sequence[Tensor],
        operands: Sequence[Tensor],
        bias: Tensor | None,
        tile: Tile,
        place: Place,
    ) -> Sequence[Tensor]:
        (grad, out, row_max, row_sum, *lse_grad), options = rows, self._options(tile, operands[0], bias)
        tensors = [_four_dims(_last_dim_contiguous(x)) for x in (grad, *operands, out, *lse_grad)]
        state: list[Tensor] = []
        if options.dropout:  # a short forward pass tells where the kernel's generator starts
            with self._seeding(tile, place):
                q, k, v = (x[:1, :, :64] for x in tensors[1:4])
                state += kernel.forward(q, k, v, options._replace(bias=None, causal=False))[2:]
        return kernel.backward(tensors, _four_dims(row_max + row_sum.log()).squeeze(-1), options, state)

    def _unfused_gradients(
        self,
        rows: Sequence[Tensor],
        operands: Sequence[Tensor],
        bias: Tensor | None,
        tile: Tile,
        place: Place,
        trainable: dict[int, Tensor],
    ) -> Sequence[Tensor]:
        (grad, out, row_max, row_sum, *lse_grad), context = rows, self.context
        grad, q, k, v = grad.to(self.wide), operands[0].to(self.wide), *map(self._per_head, operands[1:])
        modifies, extras = context.masking.modify is not None, list(context.extras)
        with as_top_level_code() if modifies else nullcontext(), torch.set_grad_enabled(modifies):
            products = self._products(q.detach(), k.detach()).requires_grad_(modifies)
            for i in trainable if modifies else ():
                extras[i] = extras[i].detach().requires_grad_()
            scores = self._modified(products, bias, tile, place, extras)
        weights = (scores - row_max).exp_().div_(row_sum)
        kept = weights * self._dropped(tile, place) if context.dropout else weights
        mean = (grad * out).sum(-1, keepdim=True)
        tile_grad = (grad @ v.mT).mul_(kept).sub_(weights * (mean - lse_grad[0] if lse_grad else mean))
        if modifies:
            with as_top_level_code():
                tile_grad, *found = _backward_through(scores, [products, *(extras[i] for i in trainable)], tile_grad)
            for target, extra in zip(trainable.values(), found, strict=True):
                target += extra
        elif trainable:
            index = self._index(trainable[0], tile, place)
            trainable[0][index] += tile_grad.sum_to_size(trainable[0][index].shape)
        return (tile_grad @ k).mul_(context.scale), (tile_grad.mT @ q).mul_(context.scale), kept.mT @ grad

    def differentiable_sums(
        self, row_max: Tensor, place: Place, k: Tensor, v: Tensor, score: Matmul, mix: Matmul
    ) -> Tensor:
        """Return a state's `values` and `row_sum` side by side, by differentiable ops, for the keys at `place`."""
        tile = Tile(slice(0, self.q.shape[-2]), slice(0, length_of(place)), masked=True)
        k, v = (self._per_head(x).expand(*self.q.shape[:-2], -1, -1) for x in (k, v))
        scores, bias = score(self.q.to(self.wide) * self.context.scale, k), self._bias(tile, place)
        weights = ((scores if bias is None else scores + bias) - row_max).exp()
        kept = weights * self._dropped(tile, place) if self.context.dropout else weights
        return torch.cat([mix(kept, v), weights.sum(-1, keepdim=True)], -1)

    def _operands(self, tile: Tile, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the tile's q, k and v, expanded to be alike in all batch dims but the heads."""
        q, k, v = _part(self.q, tile, tile.rows), _part(k, tile, tile.keys), _part(v, tile, tile.keys)
        if k.shape[:-3] != q.shape[:-3]:
            k, v = (x.expand(*q.shape[:-3], -1, -1, -1) for x in (k, v))
        return q, _last_dim_contiguous(k), _last_dim_contiguous(v)

    def _per_head(self, x: Tensor) -> Tensor:
        return repeat_kv(x.to(self.wide), self.q.shape[-3]) if x.ndim > 2 else x.to(self.wide)

    def _kernel(self, tile: Tile, k: Tensor, v: Tensor) -> AttentionKernel | None:
        """Return the kernel that takes the tile, or None if ordinary ops must."""
        context = self.context
        if context.kernel is not None:
            return context.kernel
        if tile.masked and not self.q.is_cpu and self.mask_dtype not in (torch.bool, self.q.dtype):
            return None  # the kernel would round the mask to the queries' dtype
        q, k, v = (self.q, k, v) if self.q.is_cpu else map(_four_dims, self._operands(tile, k, v))
        return fused_kernel(
            context.backends, q, k, v, tile.masked, tile.triangle, context.dropout.p if context.dropout else 0
        )

    def _parts(self, tile: Tile, place: Place, k: Tensor, v: Tensor) -> Iterator[tuple[Tile, AttentionKernel | None]]:
        """Yield the tile in strips of rows whose scores or bias fit in memory, each with its kernel."""
        if not (batch := math.prod(_part(self.q, tile, ALL).shape[:-2])):
            return
        kernel = self._kernel(tile, k, v)
        if kernel and not tile.masked:
            yield tile, kernel
            return
        if kernel and self.computed:  # only the bias is held
            batch = math.prod(self.computed.shape_at(self._places(tile, place))[:-2])
        elif kernel and not self.context.masking.seen:
            batch = 1 if self.mask is None else math.prod(_part(self.mask, tile, ALL).shape[:-2])
        step = max((CPU_TILE if self.q.is_cpu else DEVICE_TILE) // (batch * length_of(tile.keys)), 16)
        for start in part_starts(tile.rows, step):
            rows, keys = slice(start, min(start + step, tile.rows.stop)), tile.keys
            if self.context.causal:
                keys = slice(keys.start, min(keys.stop, _count_to(place, _index_at(self.rows, rows.stop - 1))))
            if keys.start < keys.stop:
                part = Tile(rows, keys, tile.masked or tile.triangle, False, tile.samples)
                yield part, kernel and self._kernel(part, k, v)

    def _bias(self, tile: Tile, place: Place) -> Tensor | None:
        """Return what the masks add to the tile's scores, or None."""
        if not tile.masked:
            return None
        zero, seen = self.q.new_zeros([1] * self.q.ndim), self.context.masking.seen
        bias = None if self.mask is None else self.mask[self._index(self.mask, tile, place)]
        bias = seen(self._indices(tile, place)) if seen else bias
        bias = self.computed.at(self._places(tile, place)) if self.computed else bias
        if bias is not None and bias.dtype is torch.bool:
            bias = zero.where(bias, -torch.inf)
        if self.context.causal:
            rows, keys = (indices_of(at, self.q.device) for at in self._places(tile, place)[-2:])
            bias = (zero if bias is None else bias).where(keys <= rows[:, None], -torch.inf)
        return bias if bias is None else bias.expand(*bias.shape[:-1], length_of(tile.keys)).contiguous()

    def _index(self, x: Tensor, tile: Tile, place: Place) -> tuple[Any, ...]:
        """Return the index of a tile in a tensor that is laid out like the mask."""
        keys = within(place, tile.keys) if x.shape[-1] == self.context.shape[-1] else tile.keys
        samples = () if tile.samples == ALL or len(x) == 1 else (tile.samples,)
        return *samples, ..., ALL if x.shape[-2] == 1 else tile.rows, ALL if x.shape[-1] == 1 else keys

    def _places(self, tile: Tile, place: Place) -> list[Place]:
        """Return the tile's place along each dim of the whole score matrix."""
        batch = self.context.batch
        batch = batch if tile.samples == ALL else [within(batch[0], tile.samples), *batch[1:]]
        return [*batch, within(self.rows, tile.rows), within(place, tile.keys)]

    def _indices(self, tile: Tile, place: Place) -> list[Tensor]:
        return [indices_of(at, self.q.device) for at in self._places(tile, place)]

    def _products(self, q: Tensor, k: Tensor) -> Tensor:
        return (q.to(self.wide) * self.context.scale) @ k.mT

    def _modified(
        self, products: Tensor, bias: Tensor | None, tile: Tile, place: Place, extras: Sequence[Tensor]
    ) -> Tensor:
        """Apply any `score_mod` and the bias, out of place, since a selective checkpoint may reuse `products`."""
        if modify := self.context.masking.modify:
            scores = modify(products, self._indices(tile, place), extras).to(self.wide)
            return scores if bias is None else scores.where(bias == 0, -torch.inf)
        return products if bias is None else products + bias

    def _dropped(self, tile: Tile, place: Place) -> Tensor:
        """Return dropout's factor for each weight of the tile."""
        dropout = self.context.dropout
        assert dropout is not None
        if dropout.noise.dtype is torch.bool:
            return dropout.factors(dropout.noise[self._index(dropout.noise, tile, place)], self.wide)
        return dropout.factors(dropout.drawn(self.context.shape, self._places(tile, place), self.q.device), self.wide)

    def _seeding(self, tile: Tile, place: Place) -> AbstractContextManager[None]:
        dropout = self.context.dropout
        if dropout is None or dropout.seed is None:
            return nullcontext()
        return seeded(dropout.seed, self._places(tile, place), self.q.device)

    def _options(self, tile: Tile, q: Tensor, bias: Tensor | None) -> KernelOptions:
        if bias is not None:
            bias = _four_dims(bias.expand(*q.shape[:-3], -1, -1, -1) if bias.ndim > 4 else bias)
        dropout = self.context.dropout.p if self.context.dropout else 0.0
        return KernelOptions(bias, tile.triangle, self.context.scale, dropout, tile.window)


def _part(x: Tensor, tile: Tile, rows: slice) -> Tensor:
    """Return the tile's samples of `x`, at these rows."""
    return x[..., rows, :] if tile.samples == ALL or len(x) == 1 else x[tile.samples, ..., rows, :]


def _like(tile_grad: Tensor, operand: Tensor) -> Tensor:
    """Reshape a kernel's gradient, which has four dims, to the dims of its operand."""
    return tile_grad.reshape(*operand.shape[:-3], *tile_grad.shape[-min(operand.ndim, 3) :])


def _add(grad_sum: Tensor, tile_grad: Tensor) -> None:
    """Add `tile_grad` to `grad_sum`, summing over query heads that share a head, and over broadcast dims."""
    if tile_grad.shape != grad_sum.shape:
        tile_grad = (
            tile_grad.unflatten(-3, (grad_sum.shape[-3], -1)).sum(-3, dtype=grad_sum.dtype).sum_to_size(grad_sum.shape)
        )
    grad_sum += tile_grad


def _backward_through(scores: Tensor, inputs: Sequence[Tensor], grad: Tensor) -> Sequence[Tensor]:
    if not scores.requires_grad:
        return [torch.zeros_like(x) for x in inputs]
    return torch.autograd.grad(scores, inputs, grad, materialize_grads=True)


def _index_at(place: Place, position: int) -> int:
    return place.start + position if isinstance(place, slice) else int(place[position])


def _count_to(place: Place, index: int) -> int:
    """Count the indices of `place` that are at most `index`. For a range, the count is not clamped to its length."""
    return index + 1 - place.start if isinstance(place, slice) else int((place <= index).sum())


def _last_dim_contiguous(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def _four_dims(x: Tensor) -> Tensor:
    return x.flatten(0, -4) if x.ndim >= 4 else x[(None,) * (4 - x.ndim)]


@replaced_in_plan
def part_starts(rows: slice, step: int) -> range:
    """Return the first row of each part of a tile that is computed `step` rows at a time."""
    return range(rows.start, rows.stop, step)
