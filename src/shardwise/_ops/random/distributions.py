"""From random words to the values of each of torch's fills."""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from shardwise._ops.pieces import accumulator
from shardwise._ops.random import bits
from shardwise._torch.dispatcher import disable_current_modes


@lru_cache(maxsize=256)
def _last_below(high: float, low: float, dtype: torch.dtype) -> float:
    """The greatest value of `dtype` below `high`, unless that is below `low` too."""
    with disable_current_modes():
        top, bottom, down = torch.tensor([high, low, -math.inf], dtype=dtype, device="cpu")
        return max((top if top.item() < high else top.nextafter(down)).item(), bottom.item())


def _uniform(z: Tensor, dtype: torch.dtype, low: float, high: float) -> Tensor:
    return bits.unit(z, accumulator(dtype)).mul_(high - low).add_(low).clamp_(max=_last_below(high, low, dtype))


def _normal(z: Tensor, dtype: torch.dtype, mean: float, std: float) -> Tensor:
    return bits.centred(z, accumulator(dtype)).erfinv_().mul_(std * math.sqrt(2)).add_(mean)


def _cauchy(z: Tensor, dtype: torch.dtype, median: float, sigma: float) -> Tensor:
    return bits.centred(z, accumulator(dtype)).mul_(math.pi / 2).tan_().mul_(sigma).add_(median)


def _integers(z: Tensor, dtype: torch.dtype, *bounds: int | None) -> Tensor:
    low, high = (0, *bounds)[-2:] if bounds else (0, None)
    assert low is not None
    if dtype.is_floating_point:
        high = (1 << bits.digits(dtype)) + 1 if high is None else high
        return bits.integers(z, low, high).double().clamp_(max=_last_below(high, low, dtype))
    if high is None:
        high = 2 if dtype is torch.bool else min(torch.iinfo(dtype).max + 1, 1 << 63)
    return bits.integers(z, low, high)


FILLS: dict[str, Callable[..., Tensor]] = {
    "uniform_": _uniform,
    "normal_": _normal,
    "cauchy_": _cauchy,
    "random_": _integers,
    "log_normal_": lambda z, dtype, mean, std: _normal(z, dtype, mean, std).exp_(),
    "exponential_": lambda z, dtype, rate: bits.open_unit(z, accumulator(dtype)).log_().div_(-rate),
    "geometric_": lambda z, dtype, p: bits.open_unit(z, torch.float64).log_().div_(math.log1p(-p)).ceil_(),
}
"""Each takes words, the tensor's dtype, and the op's own arguments."""
