"""Torch's switches for the kernels of `scaled_dot_product_attention`, and what differs between its versions."""

import torch
from torch.nn.attention import SDPBackend

from shardwise._torch.versions import before

VARLEN_ATTENTION = "torch_attn::_varlen_attn"
FLEX_TRAINS_CAPTURED_RESULTS = not before("2.14")
"""Whether the unfused backward of `flex_attention` in a graph gives a gradient to a captured tensor that is no leaf."""
FLASH, EFFICIENT, CUDNN, MATH = (
    backend.value
    for backend in (
        SDPBackend.FLASH_ATTENTION,
        SDPBackend.EFFICIENT_ATTENTION,
        SDPBackend.CUDNN_ATTENTION,
        SDPBackend.MATH,
    )
)


def enabled_backends() -> tuple[int, ...]:
    """Return the fused backends that `sdpa_kernel` allows now, in the order in which torch tries them."""
    enabled = {
        FLASH: torch._C._get_flash_sdp_enabled(),
        EFFICIENT: torch._C._get_mem_efficient_sdp_enabled(),
        CUDNN: torch._C._get_cudnn_sdp_enabled(),
    }
    order = torch._C._get_sdp_priority_order()
    # Math takes everything, so nothing after it is tried.
    tried = order[: order.index(MATH)] if torch._C._get_math_sdp_enabled() else order
    return tuple(backend for backend in tried if enabled.get(backend))


def kernel_settings() -> tuple[object, ...]:
    """Return the switches that decide which kernel attention takes."""
    return (
        torch._C._get_flash_sdp_enabled(),
        torch._C._get_mem_efficient_sdp_enabled(),
        torch._C._get_cudnn_sdp_enabled(),
        torch._C._get_math_sdp_enabled(),
        *torch._C._get_sdp_priority_order(),
        torch.are_deterministic_algorithms_enabled(),
    )
