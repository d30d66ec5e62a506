"""This is a counter-based generator: each number depends only on a key and on its element's index in the whole tensor.

The hash is SplitMix64's, with a second word of key added halfway, so that two keys do not give shifted copies of one
sequence. Words are int64, and their arithmetic wraps round. The end of the module turns words into the values of each
of torch's distributions.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise._layout import Layout
from shardwise._layout.held import factors_held
from shardwise._ops.fusing import define_fused_op
from shardwise._ops.pieces import accumulation_dtype
from shardwise._torch.device_cache import device_cache
from shardwise._torch.dispatcher import disable_current_modes

Sampler = Callable[[Tensor], Tensor]
"""A sampler maps random words to values, element by element. It may overwrite the words."""

CPU_BLOCK, DEVICE_BLOCK = 1 << 16, 1 << 23
"""This many elements are hashed at a time: on the CPU what its cache holds, elsewhere enough to hide launches."""
_SHORT = 16
"""A vector of indices is short if a piece has this many times its elements."""


def signed(n: int) -> int:
    """Return the int64 that equals `n` modulo 2**64."""
    return (n + (1 << 63)) % (1 << 64) - (1 << 63)


_MULTIPLIERS = tuple(map(signed, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)))
KEY_SIZE = 2 + len(_MULTIPLIERS)


class IndexRange(NamedTuple):
    """This range has the indices `(start + i) * step` for `i < length`.

    A piece's flat indices are all the sums of one index from each of its ranges.
    """

    start: int
    length: int
    step: int


def new_key(device: torch.device, generator: torch.Generator | None = None) -> Tensor:
    """Draw a key: two random words, followed by the hash's multipliers.

    The multipliers are data because a compiler that saw them would assume that no product overflows.
    """
    key = torch.empty(KEY_SIZE, dtype=torch.int64, device=device).random_(-(1 << 63), None, generator=generator)
    for word, multiplier in zip(key[2:], _MULTIPLIERS, strict=True):
        word.fill_(multiplier)
    return key


def sample(key: Tensor, shape: Sequence[int], layout: Layout, sampler: Sampler, traced: bool) -> Tensor:
    """Return this rank's contiguous piece of the random tensor that `key` stands for."""
    local, runs, words = layout.local_shape(shape), _runs(shape, layout), key.unbind()
    block = CPU_BLOCK if key.is_cpu else DEVICE_BLOCK
    if traced or math.prod(local) <= block:  # the compiler fuses the passes, and needs no blocks
        return sampler(mixed(_counters(words, runs), words)).reshape(local)
    out, done = None, 0
    for counters in _blocks(words, runs, block):
        values = sampler(mixed(counters, words))
        out = values.new_empty(math.prod(local)) if out is None else out
        out[done : done + len(values)] = values
        done += len(values)
    assert out is not None
    return out.view(local)


def mask(key: Tensor, shape: Sequence[int], layout: Layout, p: float) -> Tensor | None:
    """Draw booleans as `sample` with `chance` does, but in one fused kernel.

    Return None unless the piece's indices are sums from two short vectors.
    """
    runs, local = _runs(shape, layout), layout.local_shape(shape)
    lengths = [math.prod(run.length for run in runs[:i]) for i in range(len(runs) + 1)]
    if not lengths[-1]:
        return None
    longest, at = min((max(n, lengths[-1] // n), i) for i, n in enumerate(lengths))
    if longest * _SHORT > lengths[-1]:
        return None
    outer, inner = (_indices(tuple(part), key.device) for part in (runs[:at], runs[at:]))
    return _fused_mask(key, outer, inner, key.new_full((), _threshold(p))).view(local)


@device_cache(maxsize=64)
def _indices(runs: tuple[IndexRange, ...], device: torch.device) -> Tensor:
    return _sums(torch.zeros((), dtype=torch.int64, device=device), runs).flatten().clone()


def _mask_of_words(key: Tensor, outer: Tensor, inner: Tensor, threshold: Tensor) -> Tensor:
    words = [key[i] for i in range(KEY_SIZE)]
    return mixed((words[0] + outer.unsqueeze(1) + inner) * words[2], words) < threshold


_fused_mask = define_fused_op(
    "mask(Tensor key, Tensor outer, Tensor inner, Tensor threshold) -> Tensor", _mask_of_words
)


def _runs(shape: Sequence[int], layout: Layout) -> list[IndexRange]:
    """Return the ranges that make up the flat global indices of this rank's piece, the outermost first."""
    runs, step = [], 1
    for dim in reversed(range(len(shape))):
        for start, length, total in reversed(factors_held(layout, dim, shape[dim])):
            runs.append(IndexRange(start, length, step))
            step = step * total
    return runs[::-1]


def _counters(key: Sequence[Tensor], runs: Sequence[IndexRange]) -> Tensor:
    return _sums(key[0], runs) * key[2]


def _sums(index: Tensor, runs: Sequence[IndexRange]) -> Tensor:
    for start, length, step in runs:
        index = index.unsqueeze(-1) + (torch.arange(length, device=index.device) + start) * step
    return index


def _blocks(key: Sequence[Tensor], runs: Sequence[IndexRange], size: int) -> Iterator[Tensor]:
    """Yield the counters in row-major order, at most `size` at a time. Each block is the first plus a constant."""
    rows = [math.prod(run.length for run in runs[i + 1 :]) for i in range(len(runs))]
    at, row = next((i, row) for i, row in enumerate(rows) if row <= size)
    outer, cut, count = runs[:at], runs[at], size // row
    first = _counters(key, [cut._replace(length=min(count, cut.length)), *runs[at + 1 :]]).flatten()
    for indices in product(*(range(run.start, run.start + run.length) for run in outer)):
        offset = sum(index * run.step for index, run in zip(indices, outer, strict=True))
        for i in range(0, cut.length, count):
            yield first[: (cut.length - i) * row] + signed((offset + i * cut.step) * _MULTIPLIERS[0])


def mixed(z: Tensor, key: Sequence[Tensor]) -> Tensor:
    """Apply all but SplitMix64's last step, which changes none of the top 31 bits. `complete` does that one."""
    return _folded(_folded(z, 30).mul_(key[3]).add_(key[1]), 27).mul_(key[4])


def _folded(z: Tensor, shift: int) -> Tensor:
    return z.bitwise_xor_((z >> shift).bitwise_and_((1 << 64 - shift) - 1))


def complete(z: Tensor) -> Tensor:
    """Apply SplitMix64's last step, after which a word's low bits are as good as its high ones."""
    return _folded(z, 31)


def digits(dtype: torch.dtype) -> int:
    """Return the bits of a dtype's mantissa, the hidden one included."""
    return 1 - round(math.log2(torch.finfo(dtype).eps))


def _top(z: Tensor, bits: int) -> Tensor:
    """Return the top bits of each word, as a signed number."""
    return (complete(z) if bits > 31 else z).bitwise_right_shift_(64 - bits)


def unit(z: Tensor, dtype: torch.dtype) -> Tensor:
    """Map words to uniform values in [0, 1)."""
    bits = digits(dtype)
    return _top(z, bits).bitwise_and_((1 << bits) - 1).to(dtype).mul_(2.0**-bits)


def open_unit(z: Tensor, dtype: torch.dtype) -> Tensor:
    """Map words to uniform values in (0, 1), which are finer towards 0, where a logarithm makes its tail."""
    odd = complete(z).bitwise_and_((1 << 63) - 1).bitwise_or_(1)
    return odd.to(dtype).mul_(2.0**-63).clamp_(max=1 - 2.0 ** -digits(dtype))


def centred(z: Tensor, dtype: torch.dtype) -> Tensor:
    """Map words to uniform values in (-1, 1) that are symmetric about 0."""
    bits = digits(dtype)
    return _top(z, bits + 1).bitwise_or_(1).to(dtype).mul_(2.0**-bits)


def chance(z: Tensor, p: float) -> Tensor:
    """Map words to booleans that are true with probability `p`."""
    return z < _threshold(p)


def _threshold(p: float) -> int:
    return min(int(p * 2.0**64), (1 << 64) - 1) - (1 << 63)


def integers(z: Tensor, low: int, high: int) -> Tensor:
    """Map words to uniform integers in [low, high), with the bias of a 64-bit modulus, as in torch."""
    z, span = complete(z), high - low
    if span < 1 << 63:
        return z.remainder_(span).add_(low)
    if span == 1 << 64:
        return z
    return torch.where(z < span - (1 << 63), z, z - signed(span)).add_(signed(low + (1 << 63)))


@lru_cache(maxsize=256)
def _last_below(high: float, low: float, dtype: torch.dtype) -> float:
    """Return the greatest value of `dtype` below `high`, unless that is below `low` too."""
    with disable_current_modes():
        top, bottom, down = torch.tensor([high, low, -math.inf], dtype=dtype, device="cpu")
        return max((top if top.item() < high else top.nextafter(down)).item(), bottom.item())


def _uniform(z: Tensor, dtype: torch.dtype, low: float, high: float) -> Tensor:
    return unit(z, accumulation_dtype(dtype)).mul_(high - low).add_(low).clamp_(max=_last_below(high, low, dtype))


def _normal(z: Tensor, dtype: torch.dtype, mean: float, std: float) -> Tensor:
    return centred(z, accumulation_dtype(dtype)).erfinv_().mul_(std * math.sqrt(2)).add_(mean)


def _cauchy(z: Tensor, dtype: torch.dtype, median: float, sigma: float) -> Tensor:
    return centred(z, accumulation_dtype(dtype)).mul_(math.pi / 2).tan_().mul_(sigma).add_(median)


def _integers(z: Tensor, dtype: torch.dtype, *bounds: int | None) -> Tensor:
    low, high = (0, *bounds)[-2:] if bounds else (0, None)
    assert low is not None
    if dtype.is_floating_point:
        high = (1 << digits(dtype)) + 1 if high is None else high
        return integers(z, low, high).double().clamp_(max=_last_below(high, low, dtype))
    if high is None:
        high = 2 if dtype is torch.bool else min(torch.iinfo(dtype).max + 1, 1 << 63)
    return integers(z, low, high)


FILLS: dict[str, Callable[..., Tensor]] = {
    "uniform_": _uniform,
    "normal_": _normal,
    "cauchy_": _cauchy,
    "random_": _integers,
    "log_normal_": lambda z, dtype, mean, std: _normal(z, dtype, mean, std).exp_(),
    "exponential_": lambda z, dtype, rate: open_unit(z, accumulation_dtype(dtype)).log_().div_(-rate),
    "geometric_": lambda z, dtype, p: open_unit(z, torch.float64).log_().div_(math.log1p(-p)).ceil_(),
}
"""Each of torch's in-place fills has a sampler here, which takes words, the dtype and the op's own arguments."""
