"""Estimates the memory that a kernel holds only while it runs. A CPU convolution holds as much as its operands."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.buffers import memory_format_of
from shardwise._torch.dispatcher import OpOverload, select_conv_backend

_FORWARD, _BACKWARD = torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default


def workspace(op: OpOverload, args: Sequence[Any], results: Sequence[Tensor], device: torch.device) -> int:
    """Return the bytes that the op needs beyond its operands and results."""
    if device.type != "cpu" or op not in (_FORWARD, _BACKWARD):
        return 0
    y, x, weight, _, *settings = (results[0], *args) if op is _FORWARD else args[:-1]
    backend = _convolution_backend(x, weight, settings)
    if backend in ("Slow2d", "Slow3d"):  # these unfold the input
        window = math.prod(weight.shape[2:])
        return x.shape[0] * weight.shape[1] * window * math.prod(y.shape[2:]) * x.itemsize if window > 1 else 0
    if not backend.startswith("Mkldnn") or memory_format_of(x) is not torch.contiguous_format:
        return 0
    # oneDNN works on copies whose channels come in blocks. It frees that of the input before the result is made.
    block = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
    x_copy, y_copy = (t.nbytes // max(t.shape[1], 1) * math.ceil(t.shape[1] / block) * block for t in (x, y))
    return max(x_copy + y_copy - y.nbytes, y_copy) if op is _FORWARD else x_copy + y_copy


def _convolution_backend(x: Tensor, weight: Tensor, settings: Sequence[Any]) -> str:
    """Return the name of the kernel that torch would choose. `settings` are the arguments after the bias."""
    if x.ndim == 3:  # torch would add this dim too, but copy a transposed input first
        x, weight = x.unsqueeze(2), weight.unsqueeze(2)
        settings = [[n, *given] if isinstance(given, list) else given for n, given in zip((1, 0, 1, 0, 0, 0), settings)]
    return select_conv_backend(x, weight, None, *settings).name
