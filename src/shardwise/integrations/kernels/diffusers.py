"""This rule lets diffusers' attention reach flash-attn 3 with split tensors."""

import sys
from typing import Any

from shardwise._api.kernels.call import KernelCall
from shardwise._api.kernels.table import register_handler


@register_handler(
    "diffusers.models.attention_dispatch:_flash_attention_3", "query key value attn_mask scale is_causal return_lse"
)
def _without_the_op(call: KernelCall) -> Any:
    """Call flash-attn 3 directly. Diffusers calls it from inside a custom op, where it would get whole tensors."""
    if call["attn_mask"] is not None or call["return_lse"]:
        return NotImplemented
    attend = sys.modules["diffusers.models.attention_dispatch"].flash_attn_3_func
    found = attend(call["query"], call["key"], call["value"], softmax_scale=call["scale"], causal=call["is_causal"])
    return found[0] if isinstance(found, tuple) else found
