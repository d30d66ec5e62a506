"""CPU replacements for the kernels of `nn.SyncBatchNorm`, with the demands that torch's CUDA source makes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from shardwise._ops.norm import cuda
from shardwise._ops.pieces import accumulation_dtype, broadcast_along
from shardwise.testing._thresholds import thresholds


def _columns(x: Tensor, *vectors: Tensor | None) -> list[Any]:
    assert x.numel() and all(
        t is None or (t.shape, t.dtype) == (x.shape[1:2], accumulation_dtype(x.dtype)) for t in vectors
    )
    return [t if t is None else broadcast_along(t, 1, x.ndim) for t in vectors]


def batch_norm_stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    _columns(x)
    variance, mean = torch.var_mean(x.to(accumulation_dtype(x.dtype)), [0, *range(2, x.ndim)], correction=0)
    return mean, (variance + eps).rsqrt().nan_to_num(torch.nan, 0.0)


def batch_norm_gather_stats_with_counts(x: Tensor, means: Tensor, invstds: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *running, momentum, eps, counts = rest
    assert means.ndim == 2 and means.shape == invstds.shape and counts.shape == means.shape[:1]
    assert counts.dtype is (x if running[0] is None else running[0]).dtype and means.dtype is accumulation_dtype(
        counts.dtype
    )
    assert counts.sum() < 1 << 31
    shares = counts.unsqueeze(1) / counts.sum()
    mean = (means * shares).sum(0)
    variance = ((invstds.pow(-2) - eps + (means - mean).square()) * shares).sum(0)
    for state, value in zip(running, (mean, variance * counts.sum() / (counts.sum() - 1)), strict=True):
        if state is not None:
            state.data.lerp_(value, momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(x: Tensor, *rest: Any) -> Tensor:
    weight, bias, mean, invstd = _columns(x, *rest[:4])
    y = (x - mean) * invstd * (1 if weight is None else weight) + (0 if bias is None else bias)
    return torch.empty_like(x).copy_(y)


def batch_norm_backward_elemt(grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
    (mean, invstd, weight, plain, products), counts = _columns(x, *rest[:5]), rest[5]
    assert (grad.shape, grad.dtype, counts.dtype) == (x.shape, x.dtype, torch.int32)
    centred = grad - plain / counts.sum() - (x - mean) * (invstd * invstd * products / counts.sum())
    return (centred * (invstd * (1 if weight is None else weight))).to(x.dtype)  # type: ignore[no-any-return]


@contextmanager
def norms_as_on_cuda() -> Iterator[None]:
    """Has split norms on the CPU take the path of a GPU. Each replacement counts as one kernel."""
    library = torch.library.Library("aten", "IMPL")
    for kernel in (batch_norm_stats, batch_norm_gather_stats_with_counts, batch_norm_elemt, batch_norm_backward_elemt):
        library.impl(kernel.__name__, kernel, "CPU")
    try:
        with patch.object(cuda, "DEVICE_TYPES", {"cpu", "cuda"}), thresholds():  # which forgets the programs
            yield
    finally:
        del library  # which takes its kernels along
