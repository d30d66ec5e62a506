"""Layers that take kernels of their own on a GPU, and others whose traffic differs there."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any
from unittest import SkipTest
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from gpu_check.attention import ATTENTION
from gpu_check.capture import captured_step
from gpu_check.compare import Function, Step
from gpu_check.training import fused_dropout
from shardwise._comm import exchange
from shardwise.testing._thresholds import thresholds


def _on(shape: tuple[int, ...], dim: int, build: Callable[[], nn.Module], cuda_op: str = "", **options: Any) -> Step:
    return Step(build, lambda: [torch.randn(shape)], [dim], cuda_op, **options)


def _image(build: Callable[[], nn.Module], cuda_op: str = "", **options: Any) -> Step:
    return _on((2, 8, 45, 24), 2, build, cuda_op, **options)


def _of_image(function: Callable[[Tensor], Tensor], cuda_op: str = "") -> Step:
    """After a convolution, so that it gets half precision under autocast."""
    return _image(lambda: nn.Sequential(nn.Conv2d(8, 8, 1), Function(function)), cuda_op)


def _spectral(x: Tensor) -> Tensor:
    spectrum = torch.fft.rfft2(x.to(torch.promote_types(x.dtype, torch.float32)))
    return torch.fft.irfft2(spectrum * spectrum.abs().tanh(), x.shape[-2:])


def _recurrent(lstm: nn.Module, x: Tensor) -> Tensor:
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # many CPUs lack its kernel for bfloat16
        return lstm(x)[0]


def _message_passing(linear: nn.Module, nodes: Tensor, edges: Tensor) -> Tensor:
    return nodes.index_add(0, edges[1], linear(nodes[edges[0]]).to(nodes.dtype))


def _sparse_and_segments(linear: nn.Module, nodes: Tensor) -> Tensor:
    """The second product with a matrix finds its block again. Few sparse kernels take what autocast would give them."""
    x = linear(nodes).double()
    dense = torch.eye(60, dtype=x.dtype, device=x.device).roll(7, 0)
    dense[:, 3] = 0.5
    for matrix in (dense.to_sparse(), dense.to_sparse_csr()):
        x = torch.sparse.mm(matrix, matrix @ x)
    return torch.segment_reduce(x, "mean", lengths=torch.tensor([1, 7, 4] * 5, device=x.device)).to(nodes.dtype)


def _block() -> nn.Module:
    return nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 4, 1))


def _stencils() -> nn.Module:
    """One of each kind of layer that computes its edges apart on a large piece."""
    return nn.Sequential(
        nn.Conv2d(8, 8, 7, 2, 3),
        nn.ConvTranspose2d(8, 8, 4, 2, 1),
        nn.AvgPool2d(3, 2, 1),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"),
    )


def _without_copies(build: Callable[[], nn.Module]) -> Step:
    return _on(
        (1, 8, 192, 16), 2, build, setting=lambda mesh: thresholds(COPY_BYTES=0, WEIGHT_COPIES=0), reaches="_overwrite"
    )


def _encoder() -> nn.Module:
    return nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, activation="gelu", batch_first=True)


def _as_if_many(mesh: DeviceMesh) -> AbstractContextManager[Any]:
    if mesh.device_type == "cuda" and "nccl" not in dist.get_backend_config():
        raise SkipTest("gloo cannot send a CUDA tensor from one rank to another")
    return patch.object(exchange, "FEW_RANKS", 1)


def _point_to_point(step: Any) -> Step:
    """The same check with the sends and receives that halos and rings use on more than 4 ranks."""
    return replace(step, setting=_as_if_many, reaches="Exchange._pairwise")


def _compiled_capture(mesh: DeviceMesh, precision: str) -> None:
    captured_step(mesh, precision, compiled=True)


def _image_to_tokens(block: nn.Module, encoder: nn.Module, x: Tensor) -> Tensor:
    return encoder(block(x).flatten(2).mT.repeat(1, 1, 16))


def _with_running_statistics(convolution: nn.Module, norm: Any, x: Tensor) -> Tensor:
    return norm(convolution(x)) + (norm.running_mean + norm.running_var).view(-1, 1, 1)


def _channels_last(norm: nn.Module) -> nn.Module:
    to_last = Function(lambda x: x.contiguous(memory_format=torch.channels_last))
    return nn.Sequential(nn.Conv2d(8, 8, 1), to_last, norm)


def _with_zeros(norm: Any) -> nn.Module:
    nn.init.zeros_(norm.weight[::3])
    return norm


_CONVOLUTION, _GATHERED_MOMENTS = "cudnn_convolution", "batch_norm_gather_stats_with_counts"

LAYERS: dict[str, Callable[[DeviceMesh, str], float | None]] = {
    **ATTENTION,
    "convolution": _image(lambda: nn.Conv2d(8, 16, 3, padding=1), _CONVOLUTION),
    "halos, point to point": _point_to_point(_image(_block)),
    "ring, point to point": _point_to_point(ATTENTION["flash attention, ring, grouped queries"]),
    "2-D mesh, halos and attention": Step(
        lambda: Function(_image_to_tokens, _block(), _encoder()), lambda: [torch.randn(2, 8, 13, 11)], [(2, 3)]
    ),
    "convolution, large": _on((1, 16, 256, 96), 2, lambda: nn.Conv2d(16, 16, 3, padding=1), _CONVOLUTION),
    "convolution and resizing, edges apart": _without_copies(_stencils),
    "max pooling, edges apart": _without_copies(lambda: nn.MaxPool2d(3, 1, 1)),
    "convolution, replicate padding": _image(lambda: nn.Conv2d(8, 8, 5, 2, 2, padding_mode="replicate"), _CONVOLUTION),
    "convolution, channels last": _image(
        lambda: Function(lambda conv, x: conv(x.contiguous(memory_format=torch.channels_last)), nn.Conv2d(8, 8, 3)),
        _CONVOLUTION,
    ),
    "convolution, depthwise": _image(lambda: nn.Conv2d(8, 8, 7, padding=3, groups=8)),
    "convolution, transposed": _image(lambda: nn.ConvTranspose2d(8, 8, 4, 2, 1), "cudnn_convolution_transpose"),
    "convolution, 3-D": _on((1, 4, 21, 8, 8), 2, lambda: nn.Conv3d(4, 8, 3, padding=1), _CONVOLUTION),
    "batch norm": _image(lambda: nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)), _GATHERED_MOMENTS),
    "batch norm, running statistics": _image(
        lambda: Function(_with_running_statistics, nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)), _GATHERED_MOMENTS
    ),
    "batch norm, channels last": _image(lambda: _channels_last(nn.BatchNorm2d(8)), _GATHERED_MOMENTS),
    "batch norm, eval": _image(lambda: nn.BatchNorm2d(8).eval(), "cudnn_batch_norm"),
    "instance norm": _image(lambda: nn.InstanceNorm2d(8, affine=True)),
    "instance norm, split batch": _on((9, 8, 6, 6), 0, lambda: nn.InstanceNorm2d(8, affine=True), "cudnn_batch_norm"),
    "group norm": _image(_block, _GATHERED_MOMENTS),
    "group norm, channels last, weights of zero": _on(
        (1, 8, 45, 24), 2, lambda: _channels_last(_with_zeros(nn.GroupNorm(2, 8))), "batch_norm_backward_elemt"
    ),
    "layer norm": _image(lambda: nn.Sequential(nn.Linear(24, 24), nn.LayerNorm(24), nn.LayerNorm([45, 24]))),
    "RMS norm": _image(lambda: nn.Sequential(nn.RMSNorm(24, 1e-6), nn.RMSNorm([45, 24], 1e-6)), "_fused_rms_norm"),
    "FFT": _of_image(_spectral, "_fft_c2c"),
    "pooling": _of_image(lambda x: F.adaptive_avg_pool2d(F.avg_pool2d(F.max_pool2d(x, 3, 2, 1), 2), 5)),
    "resizing": _of_image(lambda x: F.interpolate(F.interpolate(x, scale_factor=2), (61, 30), mode="bilinear")),
    "softmax, scan and roll": _of_image(lambda x: x.softmax(2).cumsum(2).roll(3, 2)),
    "cross entropy": Step(
        lambda: Function(lambda head, x, y: F.cross_entropy(head(x), y, reduction="none"), nn.Linear(16, 11)),
        lambda: [torch.randn(90, 16), torch.randint(11, (90,))],
        [0, 0],
    ),
    "embedding": Step(lambda: nn.Embedding(50, 16), lambda: [torch.randint(50, (2, 90))], [1]),
    "look-up and scatter": Step(
        lambda: Function(_message_passing, nn.Linear(8, 8)),
        lambda: [torch.randn(60, 8), torch.randint(60, (2, 300))],
        [0, 1],
    ),
    "sparse products and segments": _on((60, 8), 0, lambda: Function(_sparse_and_segments, nn.Linear(8, 8))),
    "LSTM cell": _on((30, 8), 0, lambda: Function(lambda cell, x: cell(x, (x, x))[0], nn.LSTMCell(8, 8))),
    "LSTM": _on((5, 12, 8), 1, lambda: Function(_recurrent, nn.LSTM(8, 8)), gathers=True),
    "transformer layer": _on((2, 90, 64), 1, _encoder),
}

COMPILED: dict[str, Callable[[DeviceMesh, str], float | None]] = {
    "Inductor, convolution and norm": _image(_block, compiled=True),
    "Inductor, transformer layer": _on((2, 90, 64), 1, _encoder, compiled=True),
    "Inductor, a step as a CUDA graph": _compiled_capture,
    "fused resizing": _on((1, 4, 512, 520), 2, lambda: nn.UpsamplingBilinear2d(scale_factor=1.5), "taps"),
    "fused dropout": fused_dropout,
}
