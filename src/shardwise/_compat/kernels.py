"""The fused attention kernels that also give each row's log-sum-exp, by which blocks of keys can be merged."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda

aten = torch.ops.aten


class Kernel(NamedTuple):
    """Tensors are (batch, head, row, width), alike in batch and head, and not empty. A causal block is square."""

    forward: Callable[..., Sequence[Tensor]]
    """From q, k, v, bias, causal and scale, to the result and the log-sum-exp."""
    backward: Callable[..., Sequence[Tensor]]
    """From (gradient, q, k, v, result), the log-sum-exp, bias, causal and scale, to the gradients of q, k and v."""


def fused_kernel(q: Tensor, v: Tensor, biased: bool) -> Kernel | None:
    """A kernel for this device, dtype and widths, among those that `sdpa_kernel` allows."""
    if q.is_cpu:
        return _CPU if cuda.flash_sdp_enabled() and q.shape[-1] == v.shape[-1] else None  # type: ignore[no-untyped-call]
    if not q.is_cuda or q.shape[-1] % 8 or v.shape[-1] % 8:
        return None
    with torch.enable_grad():  # some widths have a forward kernel only
        rows, values = (x.new_empty(1, 1, 8, x.shape[-1]).requires_grad_() for x in (q, v))
        probe = cuda.SDPAParams(rows, rows, values, None, 0.0, False, False)
        if not biased and cuda.can_use_flash_attention(probe):
            return _FLASH
        return _EFFICIENT if cuda.can_use_efficient_attention(probe) else None


def kernel_settings() -> tuple[object, ...]:
    """The switches that decide which kernel attention takes."""
    return (
        torch._C._get_flash_sdp_enabled(),
        torch._C._get_mem_efficient_sdp_enabled(),
        torch._C._get_cudnn_sdp_enabled(),
        torch._C._get_math_sdp_enabled(),
        *torch._C._get_sdp_priority_order(),
        torch.are_deterministic_algorithms_enabled(),
    )


def _cpu(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Sequence[Tensor]:
    return torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)


def _cpu_backward(
    tensors: Sequence[Tensor], lse: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> Sequence[Tensor]:
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return tuple(backward(*tensors, lse, 0.0, causal, attn_mask=bias, scale=scale))


def _flash(q: Tensor, k: Tensor, v: Tensor, bias: None, causal: bool, scale: float) -> Sequence[Tensor]:
    return torch._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=scale)[:2]


def _flash_backward(tensors: Sequence[Tensor], lse: Tensor, bias: None, causal: bool, scale: float) -> Sequence[Tensor]:
    lengths, seed = [x.shape[2] for x in tensors[1:3]], lse.new_empty(2, dtype=torch.uint64)
    backward = aten._scaled_dot_product_flash_attention_backward
    return tuple(backward(*tensors, lse.contiguous(), None, None, *lengths, 0.0, causal, seed, seed[0], scale=scale))


def _aligned(bias: Tensor | None, q: Tensor) -> Tensor | None:
    """The memory-efficient kernel wants a bias of full shape, whose rows start at multiples of 16 elements."""
    if bias is None:
        return None
    keys = bias.shape[-1]
    return F.pad(bias.to(q.dtype), (0, -keys % 16)).contiguous()[..., :keys].expand(*q.shape[:3], keys)


def _efficient(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Sequence[Tensor]:
    out, lse, _, _ = torch._scaled_dot_product_efficient_attention(
        q, k, v, _aligned(bias, q), True, 0.0, causal, scale=scale
    )
    return out, lse[..., : q.shape[2]]


def _efficient_backward(
    tensors: Sequence[Tensor], lse: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> Sequence[Tensor]:
    grad, q, k, v, out = tensors
    # The kernel reads these two as its own forward lays them out.
    out = out.transpose(1, 2).contiguous().transpose(1, 2)
    lse = F.pad(lse, (0, 0 if torch.version.hip else -q.shape[2] % 32), value=torch.inf).contiguous()
    seed, wanted = torch.zeros((), dtype=torch.int64, device="cpu"), [True, True, True, False]
    backward = aten._scaled_dot_product_efficient_attention_backward
    return tuple(backward(grad, q, k, v, _aligned(bias, q), out, lse, seed, seed, 0.0, wanted, causal, scale=scale)[:3])


_CPU = Kernel(_cpu, _cpu_backward)
_FLASH = Kernel(_flash, _flash_backward)
_EFFICIENT = Kernel(_efficient, _efficient_backward)
