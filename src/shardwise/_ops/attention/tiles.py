"""Attention of one rank's queries to one block of keys, in tiles that bound the temporaries. Plain tensors and ints."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._comm.ring import Place, indices_of, length_of, place_of, within
from shardwise._compat.kernels import Kernel, fused_kernel
from shardwise._ops.pieces import accumulator
from shardwise._ops.random import bits
from shardwise._sharding import Layout, Shape

CPU_TILE, DEVICE_TILE = 1 << 20, 1 << 26
"""The most scores that are held at a time."""
SWAMPING = -1e3
"""Below this, a row's bias rounds away so much of its log-sum-exp that blocks cannot be merged by it."""
NEGLIGIBLE = -1e6
"""Beside a key that is not swamped, one with a lower bias has no weight. CUDA's kernels may overflow on it."""

Product = Callable[[Tensor, Tensor], Tensor]


class Softmax(NamedTuple):
    """Attention to some of the keys. The result is `values / total`, and a weight is exp(score - peak) / total."""

    values: Tensor
    peak: Tensor
    total: Tensor

    def lower(self, peak: Tensor) -> None:
        """Rescale in place, for a peak that is no smaller."""
        factor = (self.peak - finite(peak)).exp_()
        self.values.mul_(factor)
        self.total.mul_(factor)
        self.peak.copy_(peak)

    def add(self, other: "Softmax") -> None:
        self.lower(torch.maximum(self.peak, other.peak))
        factor = (other.peak - finite(self.peak)).exp_()
        self.values.addcmul_(other.values, factor)
        self.total.addcmul_(other.total, factor)


def finite(peak: Tensor) -> Tensor:
    """A row that sees no key has no peak."""
    return peak.masked_fill(peak == -torch.inf, 0)


class Tile(NamedTuple):
    rows: slice
    """Among this rank's queries."""
    keys: slice
    """Within the block."""
    diagonal: bool = False
    """Whether some of its keys come after some of its queries."""


class Scores:
    """This rank's rows of a matrix of scores that is never stored. `q` has all the batch dims."""

    def __init__(
        self,
        shape: Shape,
        layout: Layout,
        q: Tensor,
        mask: Tensor | None,
        noise: Tensor | None,
        causal: bool,
        dropout: float,
        scale: float | None,
    ) -> None:
        """`mask` has all columns, or those of the one block. `noise` is a random key, or which weights are kept."""
        self.shape, self.q, self.mask, self.noise = shape, _rows_in_runs(q), mask, noise
        self.causal, self.dropout = causal, dropout
        self.scale = 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale
        self.places = [place_of(layout, dim, size) for dim, size in enumerate(shape[:-1])]
        self.wide = accumulator(q.dtype)

    def kernel_for(self, v: Tensor, forward: bool) -> Kernel | None:
        mask = self.mask
        if self.noise is not None or not v.shape[-1]:
            return None
        if mask is not None and mask.is_floating_point():
            on_cpu = self.q.is_cpu
            if not on_cpu and mask.dtype is not self.q.dtype:  # the kernel would round the mask to the queries' dtype
                return None
            # Where one process has the CPU's fused backward, that rounds the log-sum-exp in the same way.
            if (forward or not on_cpu or self.q.ndim not in (3, 4)) and _swamps(mask, self.causal):
                return None
        return fused_kernel(self.q, v, mask is not None or self.causal)

    def attend(self, state: Softmax, place: Place, k: Tensor, v: Tensor, kernel: Kernel | None) -> None:
        """Add the keys at `place` to `state`."""
        k, v = self._per_head(k), self._per_head(v)
        for tile in self._tiles(place, kernel):
            q, keys, values = self.q[..., tile.rows, :], k[..., tile.keys, :], v[..., tile.keys, :]
            bias, causal = self._bias(tile, place, kernel)
            if kernel:
                if self.mask is not None and self.mask.is_floating_point() and bias is not None:
                    bias = bias.masked_fill(bias < NEGLIGIBLE, -torch.inf)
                out, lse = kernel.forward(*map(_four_dims, (q, keys, values)), self._flat(bias), causal, self.scale)
                peak = lse.reshape(*q.shape[:-1], 1)
                if bias is not None:  # kernels answer 0 for a row without keys
                    peak = peak.masked_fill(bias.amax(-1, keepdim=True) == -torch.inf, -torch.inf)
                found = Softmax(out.reshape(*q.shape[:-1], -1), peak, torch.ones_like(peak))
            else:
                scores = self._scores(q, keys, bias)
                peak = scores.amax(-1, keepdim=True)
                weights = (scores - finite(peak)).exp_()
                total = weights.sum(-1, keepdim=True)
                if self.noise is not None:
                    weights *= self._dropped(tile, place)
                found = Softmax(weights @ values.to(self.wide), peak, total)
            Softmax(*(x[..., tile.rows, :] for x in state)).add(found)

    def gradients(
        self,
        grad: Tensor,
        result: Softmax,
        place: Place,
        k: Tensor,
        v: Tensor,
        kernel: Kernel | None,
        q_grad: Tensor,
        mask_grad: Tensor | None,
    ) -> Tensor:
        """Add to `q_grad` and `mask_grad`, and return the gradients of `k` and `v` side by side.

        `result.values` is the final result.
        """
        shape, width = k.shape[:-1], k.shape[-1]
        k, v, grad = self._per_head(k), self._per_head(v), _rows_in_runs(grad)
        both = k.new_zeros(*k.shape[:-1], width + v.shape[-1], dtype=self.wide)
        for tile in self._tiles(place, kernel):
            q, upstream, out, peak, total = (x[..., tile.rows, :] for x in (self.q, grad, *result))
            keys, values = k[..., tile.keys, :], v[..., tile.keys, :]
            bias, causal = self._bias(tile, place, kernel)
            if kernel:
                tensors = [_four_dims(x) for x in (upstream, q, keys, values, _rows_in_runs(out))]
                lse = _four_dims(peak + total.log()).squeeze(-1)
                terms = kernel.backward(tensors, lse, self._flat(bias), causal, self.scale)
            else:
                weights = self._scores(q, keys, bias).sub_(peak).exp_().div_(total)
                q, keys, values, upstream = (x.to(self.wide) for x in (q, keys, values, upstream))
                kept = weights if self.noise is None else weights * self._dropped(tile, place)
                scores = (upstream @ values.mT).mul_(kept).sub_(weights * (upstream * out).sum(-1, keepdim=True))
                terms = (scores @ keys).mul_(self.scale), (scores.mT @ q).mul_(self.scale), kept.mT @ upstream
                if mask_grad is not None:
                    index = self._index(mask_grad, tile, place)
                    mask_grad[index] += scores.sum_to_size(mask_grad[index].shape)
            targets = q_grad[..., tile.rows, :], both[..., tile.keys, :width], both[..., tile.keys, width:]
            for target, term in zip(targets, terms, strict=True):
                target += term.reshape(target.shape)
        if self._groups(shape):
            both = both.unflatten(-3, (shape[-2], both.shape[-3] // shape[-2])).sum(-3)
        return both.sum_to_size(*shape, both.shape[-1])

    def written_out(self, peak: Tensor, place: Place, k: Tensor, v: Tensor, score: Product, mix: Product) -> Tensor:
        """`values` and `total` side by side, by differentiable ops. The products cover the keys at `place`."""
        tile = Tile(slice(0, self.q.shape[-2]), slice(0, length_of(place)), self.causal)
        scores = score(self.q.to(self.wide) * self.scale, self._per_head(k).to(self.wide))
        bias, _ = self._bias(tile, place, None)
        weights = ((scores if bias is None else scores + bias) - peak).exp()
        kept = weights if self.noise is None else weights * self._dropped(tile, place)
        return torch.cat([mix(kept, self._per_head(v).to(self.wide)), weights.sum(-1, keepdim=True)], -1)

    def _groups(self, shape: Sequence[int]) -> bool:
        """Whether keys of this shape, less the width, have one head for each group of query heads."""
        return len(shape) > 1 and shape[-2] not in (1, self.q.shape[-3])

    def _per_head(self, x: Tensor) -> Tensor:
        if self._groups(x.shape[:-1]):
            x = x.repeat_interleave(self.q.shape[-3] // x.shape[-3], -3)
        return _rows_in_runs(x).expand(*self.q.shape[:-2], -1, -1)

    def _tiles(self, place: Place, kernel: Kernel | None) -> Iterator[Tile]:
        own, rows, keys = self.places[-1], self.q.shape[-2], length_of(place)
        batch = math.prod(self.q.shape[:-2])
        if not (batch and rows and keys):
            return
        if self._needs_no_bias(place, kernel):
            tiles = [Tile(slice(0, rows), slice(0, keys))]
            if self.causal:
                assert isinstance(own, slice) and isinstance(place, slice)
                tiles = _under_the_diagonal(own, place)
            yield from (t for t in tiles if t.rows.start < t.rows.stop and t.keys.start < t.keys.stop)
            return
        if kernel:  # only the bias is held
            batch = 1 if self.mask is None else math.prod(self.mask.shape[:-2])
        step = max((CPU_TILE if self.q.is_cpu else DEVICE_TILE) // (batch * keys), 16)
        for start in range(0, rows, step):
            part = slice(start, min(start + step, rows))
            seen = int((indices_of(place) <= indices_of(within(own, part))[-1]).sum()) if self.causal else keys
            if seen:
                yield Tile(part, slice(0, seen), self.causal)

    def _needs_no_bias(self, place: Place, kernel: Kernel | None) -> bool:
        in_ranges = isinstance(place, slice) and isinstance(self.places[-1], slice)
        return kernel is not None and self.mask is None and (in_ranges or not self.causal)

    def _bias(self, tile: Tile, place: Place, kernel: Kernel | None) -> tuple[Tensor | None, bool]:
        """What to add to the scores, and whether the kernel is to mask them causally."""
        if self._needs_no_bias(place, kernel):
            return None, tile.diagonal
        zero = self.q.new_zeros([1] * self.q.ndim)
        bias = None if self.mask is None else self.mask[self._index(self.mask, tile, place)]
        if bias is not None and bias.dtype is torch.bool:
            bias = zero.where(bias, -torch.inf)
        if tile.diagonal:
            rows, keys = self._indices(tile, place)[-2:]
            bias = (zero if bias is None else bias).where(keys <= rows[:, None], -torch.inf)
        return bias if bias is None else bias.expand(*bias.shape[:-1], length_of(tile.keys)).contiguous(), False

    def _index(self, x: Tensor, tile: Tile, place: Place) -> tuple[Any, ...]:
        """Where a tile is in a tensor that lies like the mask."""
        keys = within(place, tile.keys) if x.shape[-1] == self.shape[-1] else tile.keys
        return ..., slice(None) if x.shape[-2] == 1 else tile.rows, slice(None) if x.shape[-1] == 1 else keys

    def _indices(self, tile: Tile, place: Place) -> list[Tensor]:
        """The tile's indices in the whole matrix, dim by dim."""
        places = [*self.places[:-1], within(self.places[-1], tile.rows), within(place, tile.keys)]
        return [indices_of(place, self.q.device) for place in places]

    def _scores(self, q: Tensor, k: Tensor, bias: Tensor | None) -> Tensor:
        """Forward must not write to a product, which a selective checkpoint may keep and hand out again."""
        scores = (q.to(self.wide) * self.scale) @ k.to(self.wide).mT
        return scores if bias is None else scores + bias

    def _dropped(self, tile: Tile, place: Place) -> Tensor:
        """Dropout's factors. They are those that dropout would draw for the whole matrix of weights."""
        assert self.noise is not None
        if self.noise.dtype is torch.bool:
            kept = self.noise[self._index(self.noise, tile, place)]
        else:
            key, index = self.noise.unbind(), self.noise.new_zeros(())
            for size, indices in zip(self.shape, self._indices(tile, place), strict=True):
                index = index.unsqueeze(-1) * size + indices
            kept = bits.chance(bits.mixed(index.add_(key[0]).mul_(key[2]), key), 1 - self.dropout)
        return kept.to(self.wide).mul_(0 if self.dropout == 1 else 1 / (1 - self.dropout))

    def _flat(self, bias: Tensor | None) -> Tensor | None:
        if bias is not None and bias.ndim > 4:
            bias = bias.expand(*self.q.shape[:-3], -1, -1, -1)
        return bias if bias is None else _four_dims(bias)


def _swamps(mask: Tensor, causal: bool) -> bool:
    """Whether some row may see only keys whose bias is below `SWAMPING`."""
    if not mask.numel():
        return False
    peak = mask if causal else mask.amax(-1)
    return bool(((peak < SWAMPING) & (peak > -torch.inf)).any())


def _under_the_diagonal(rows: slice, keys: slice) -> list[Tile]:
    """The keys before all these queries, the square that the diagonal crosses, and the queries after that square."""
    start, stop = max(rows.start, keys.start), min(rows.stop, keys.stop)

    def tile(top: int, bottom: int, left: int, right: int, diagonal: bool = False) -> Tile:
        return Tile(
            slice(top - rows.start, bottom - rows.start), slice(left - keys.start, right - keys.start), diagonal
        )

    return [
        tile(rows.start, rows.stop, keys.start, min(rows.start, keys.stop)),
        tile(start, stop, start, stop, True),
        tile(max(start, stop), rows.stop, start, stop),
    ]


def _rows_in_runs(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def _four_dims(x: Tensor) -> Tensor:
    return x.flatten(0, -4) if x.ndim >= 4 else x[(None,) * (4 - x.ndim)]
