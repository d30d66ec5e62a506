"""How far a result may be from one process's, and whether it is.

The yardstick for each tensor is the rounding error of one process: the distance between its float32 and float64
results. That follows the model's conditioning, and also serves gradients that cancel to zero.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from shardwise import ShardTensor

FLOAT64_SHARE = 1e-5
"""Of the float32 error. Float64's own rounding is about 2e-9 of it."""
FLOAT32_SHARE = 8.0
"""For a model that rounds to float32 inside, where another order of summation errs as much again."""


def _largest(x: Tensor) -> float:
    return x.abs().max().item() if x.numel() else 0.0


def bounds(exact: Mapping[str, Tensor], rounded: Mapping[str, Tensor], float32_inside: bool) -> dict[str, float]:
    """The largest error that each tensor may have. Integers must be equal."""

    def bound(name: str, x: Tensor) -> float:
        if not (x.is_floating_point() or x.is_complex()):
            return 0.0
        if not (x.isfinite().all() and rounded[name].isfinite().all()):
            raise ValueError(f"The {name} is not finite in one process, so it proves nothing.")
        error = max(_largest(x - rounded[name]), torch.finfo(torch.float32).eps * _largest(x))
        return error * (FLOAT32_SHARE if float32_inside else FLOAT64_SHARE)

    return {name: bound(name, x) for name, x in exact.items()}


def compare(
    found: Mapping[str, Tensor], exact: Mapping[str, Tensor], allowed: Mapping[str, float]
) -> tuple[list[str], float]:
    """What is wrong, and the largest share of its bound that any right tensor uses."""
    faults = [f"{name} is on one side only" for name in sorted(found.keys() ^ exact.keys())]
    worst = 0.0
    for name, expected in exact.items():
        if (x := found.get(name)) is None:
            continue
        if isinstance(x, ShardTensor):
            faults.append(f"{name} is not plain: {x!r}")
        elif (x.shape, x.dtype) != (expected.shape, expected.dtype):
            faults.append(f"{name} is {x.dtype} {tuple(x.shape)}, not {expected.dtype} {tuple(expected.shape)}")
        elif not torch.equal(x, expected):
            error = math.inf if x.dtype is torch.bool else _largest(x - expected)
            if error <= allowed[name]:
                worst = max(worst, error / allowed[name])
            else:
                faults.append(f"{name} is off by {error:.1e}, where {allowed[name]:.1e} is allowed")
    return faults, worst
