"""This module decomposes the fused inference paths of torch's transformer modules into ops that can be split."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise._dispatch.call import Call
from shardwise._dispatch.registry import decomposition
from shardwise._layout.sizes import guard_or_false
from shardwise._ops.attention.operands import unexpanded_mask
from shardwise._refusal import refusal
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import redistributed, whole
from shardwise._torch.state import peek_tensor_state, tensor_state

_BY_KEY = 1
"""This is the `mask_type` of a (batch, key) mask. The other types broadcast as they are."""


def _hidden(call: Call) -> Tensor | None:
    """Return which scores the call masks. The fused paths take any number but zero for true."""
    mask = call["mask"]
    if mask is None:
        return None
    return unexpanded_mask(mask[:, None, None] if call["mask_type"] == _BY_KEY and mask.ndim == 2 else mask) != 0


def _attended(
    call: Call, inputs: list[Tensor], heads: int, hidden: Tensor | None, weigh: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Return multi-head attention after its output projection and, with `weigh`, the attention weights."""
    q, k, v = (
        F.linear(x, weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)
        for x, weight, bias in zip(inputs, call["qkv_weight"].chunk(3), call["qkv_bias"].chunk(3), strict=True)
    )
    weights = None
    if weigh:
        scores = (q / math.sqrt(q.shape[-1])) @ k.mT
        if hidden is not None:
            scores = scores.masked_fill(_for_rows_of(scores, hidden), -torch.inf)
        weights = scores.softmax(-1)
        out = weights @ v
    else:
        out = F.scaled_dot_product_attention(q, k, v, None if hidden is None else ~hidden)
        if hidden is not None:  # unlike that op, the fused paths give NaN for a row without keys
            out = out.masked_fill(hidden.all(-1, keepdim=True), torch.nan)
    return F.linear(out.transpose(1, 2).flatten(2), call["proj_weight"], call["proj_bias"]), weights


def _for_rows_of(scores: Tensor, hidden: Tensor) -> Tensor:
    """Gather a mask that has one row, since every rank needs all of it."""
    return whole(hidden) if type(scores) is ShardTensor and guard_or_false(hidden.shape[-2] == 1) else hidden


@decomposition("_native_multi_head_attention")
def multi_head_attention(call: Call) -> Any:
    inputs = [call[name] for name in ("query", "key", "value")]
    out, weights = _attended(call, inputs, call["num_head"], _hidden(call), call["need_weights"])
    return out, weights.mean(1) if weights is not None and call["average_attn_weights"] else weights


@decomposition("_transformer_encoder_layer_fwd")
def encoder_layer(call: Call) -> Any:
    x, padding = call["src"], peek_tensor_state(call["src"]).padding
    hidden = _hidden(call) if padding is None else padding[:, None, None]

    def attend(x: Tensor) -> Tensor:
        return _attended(call, [x] * 3, call["num_heads"], hidden)[0]

    def feed(x: Tensor) -> Tensor:
        x = F.linear(x, call["ffn_weight_1"], call["ffn_bias_1"])
        return F.linear(F.gelu(x) if call["use_gelu"] else F.relu(x), call["ffn_weight_2"], call["ffn_bias_2"])

    for number, step in enumerate((attend, feed), 1):
        norm = (x.shape[-1:], call[f"norm_weight_{number}"], call[f"norm_bias_{number}"], call["eps"])
        x = x + step(F.layer_norm(x, *norm)) if call["norm_first"] else F.layer_norm(x + step(x), *norm)
    if padding is not None:
        tensor_state(x).padding = padding
    return x


# nn.TransformerEncoder drops padding by way of a nested tensor, which cannot be split. A padded tensor stands in
# for it, and carries a plain (batch, token) mask of its padding from layer to layer.


def _padding_after(present: Tensor) -> Tensor:
    return torch.arange(present.shape[1], device=present.device) >= whole(present.sum(1, keepdim=True))


@decomposition("_nested_tensor_from_mask_left_aligned", "first")
def padding_is_at_the_end(call: Call) -> bool:
    return not whole((_padding_after(call["mask"]) == call["mask"]).any()).item()


@decomposition("_nested_tensor_from_mask", "first")
def padded_for_nested(call: Call) -> Any:
    if call["mask_check"] and not padding_is_at_the_end(call):
        raise RuntimeError("Mask must be left-aligned without gaps")
    padding = _padding_after(call["mask"])
    x = call["t"].masked_fill(padding.unsqueeze(-1), 0)
    x = x if type(x) is ShardTensor else redistributed(x, call.mesh.whole)
    tensor_state(x).padding = padding
    return x


@decomposition("to_padded_tensor", "first")
def fill_padding(call: Call) -> Any:
    padding = peek_tensor_state(call.x).padding
    if padding is None:
        raise refusal(
            f"{call.x!r} is not nested, or has lost track of its padding in an encoder layer that has hooks or a "
            "forward of its own. Build the nn.TransformerEncoder with enable_nested_tensor=False."
        )
    return call.x.masked_fill(padding.unsqueeze(-1), call["padding"])
