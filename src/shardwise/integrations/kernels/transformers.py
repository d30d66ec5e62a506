"""These rules cover Transformers' recurrent layers, its mixtures of experts, and its code round flash-attn.

Each model's file has its own copy of the recurrences and of their causal convolutions. Most choose between a kernel
from the Hub, one from a package and plain torch, and the rules apply before that choice. The functions for one token of
`generate` need no rule, since their tokens and states are plain.
"""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.parametrize import is_parametrized

from shardwise._api.kernels.attention import are_attention_operands, without_deferral
from shardwise._api.kernels.call import KernelCall
from shardwise._api.kernels.rules import KernelRule
from shardwise._api.kernels.scans import Mamba2State, MatrixState, register_scan
from shardwise._api.kernels.table import register_handler
from shardwise._ops.attention.external_kernels import from_whole_sequences, to_whole_sequences
from shardwise._tensor.conversions import full
from shardwise.integrations.kernels.causal_conv1d import causal_halo, channels_last
from shardwise.integrations.kernels.flash_attn import sinks_for

_MODELS = "transformers.models.*.modeling_*"
_DELTA_SIGNATURE = "query key value g beta chunk_size initial_state output_final_state use_qk_l2norm_in_kernel"

_CONVOLUTION = KernelRule("hidden_states: b c t, weight: c _, bias: c -> b c t", halo=causal_halo, unread="**")


@register_handler(f"{_MODELS}:causal_conv1d_fn", "hidden_states weight bias activation dilation")
def _convolve(call: KernelCall) -> Any:
    """Convolve with a halo. Packed documents need causal-conv1d, which has no dilation and wants the channels last."""
    if call.get("seq_idx") is None:
        return call.run_with_rule(_CONVOLUTION)

    def run(x: Tensor, initial_states: None, **others: Any) -> Any:
        return call.run(hidden_states=x, **others)

    return channels_last(run, call["hidden_states"].mT, call["weight"], call["bias"], call["seq_idx"], None).mT


for _name, _gate in ("torch_chunk_gated_delta_rule", "b t h"), ("chunk_kimi_delta_attention", "b t h _"):
    register_scan(
        f"{_MODELS}:{_name}",
        _DELTA_SIGNATURE,
        f"query: b t h _, key: b t h _, value: b t h _, g: {_gate}, beta: b t h, initial_state: b h _ _, "
        "cu_seqlens: _ -> b t h _, b h _ _",
        MatrixState("value"),
        unless="cu_seqlens",
        grouped="h",
        unread="**",
    )

register_scan(
    f"{_MODELS}:mamba2_chunk_scan",
    "hidden_states dt A B C chunk_size D dt_bias initial_states dt_softplus dt_limit return_final_states",
    "hidden_states: b t h _, dt: b t h, A: h, B: b t h _, C: b t h _, D: h, dt_bias: h, initial_states: b h _ _, "
    "z: b t h _, seq_idx: b t -> b t h _, b h _ _",
    Mamba2State("hidden_states"),
    unless="seq_idx cu_seqlens",
    grouped="h",
    unread="**",
)

register_scan(
    f"{_MODELS}:mamba_selective_scan",
    "hidden_states dt A B C D z delta_bias delta_softplus return_last_state use_mambapy use_associative_scan",
    "hidden_states: b h t, dt: b h t, A: h _, B: b _ t, C: b _ t, D: h, z: b h t, delta_bias: h -> b h t, b h _",
    unread="**",
)

register_scan(
    f"{_MODELS}:rwkv_linear_attention",
    "time_decay time_first key value state return_state",
    "time_decay: h, time_first: h, key: b t h, value: b t h, state: b h -> b t h, b h",
)

register_scan(
    f"{_MODELS}:RecurrentGemmaRglru._rnn_scan",
    "self hidden_states recurrent_gate reset recurrent_states acc_dtype",
    "hidden_states: b t h, recurrent_gate: b t h, reset: b t _, recurrent_states: b h -> b t h, b h",
    unread="self",
)

register_scan(
    f"{_MODELS}:xLSTMBackend.forward",
    "self query key value igate fgate c_initial n_initial m_initial return_last_states mode",
    "query: b h t _, key: b h t _, value: b h t _, igate: b h t, fgate: b h t, c_initial: b h _ _, n_initial: b h _, "
    "m_initial: b h _ -> b h t _, b h _ _, b h _, b h _",
)


@register_handler(
    f"{_MODELS}:MiniMaxLightningAttention.forward", "self hidden_states position_embeddings attention_mask cache"
)
def _lightning_attention(call: KernelCall) -> Any:
    """Run MiniMax's layer with Mamba-2's scan in place of its inline loop, which is that scan with a step of 1."""
    from transformers.models.mamba2.modeling_mamba2 import apply_mask_to_padding_states, mamba2_chunk_scan

    layer, x, cache = call["self"], call["hidden_states"], call.get("past_key_values", call.get("cache"))
    projected = apply_mask_to_padding_states(layer.act_fn(layer.qkv_proj(x)), call["attention_mask"])
    query, key, value = projected.unflatten(-1, (layer.num_attention_heads, 3, -1)).unbind(-2)
    start = None if cache is None else cache.get_linear_cache(layer.layer_idx)
    read, state = mamba2_chunk_scan(
        value,
        torch.ones_like(value[..., 0]),
        -layer.slope_rate.flatten().float(),
        key,
        query,
        layer.block_size,
        initial_states=None if start is None else start.mT,
        return_final_states=True,
    )
    state = state.mT.to(value.dtype)
    if cache is not None:
        cache.set_linear_cache(layer.layer_idx, state)
    return layer.out_proj(layer.output_gate(x).sigmoid() * layer.norm(read.flatten(2).to(value.dtype))), state


# The experts of mixtures. Each rank routes its own tokens, so none are sorted across ranks or sent.


_KINDS = "auto", "batched_mm", "grouped_mm", "deepgemm_bf16", "sonicmoe"
_BY_TOKEN = KernelRule("hidden_states: n _, top_k_index: n _, top_k_weights: n _ -> n _")


@register_handler(
    " ".join(f"transformers.integrations.moe:{kind}_experts_forward" for kind in _KINDS),
    "self hidden_states top_k_index top_k_weights",
)
def _experts(call: KernelCall) -> Any:
    """Run the experts on this rank's tokens.

    Split experts run op by op, as do those with PEFT's LoRA, no weight of theirs.
    """
    experts = call["self"]
    if is_parametrized(experts) or any(hasattr(weight, "placements") for weight in experts.parameters()):
        return NotImplemented
    return call.run_with_rule(_BY_TOKEN)


# The code round flash-attn, which would otherwise move or gather tokens to take out the padding.


_UTILS = "transformers.modeling_flash_attention_utils"
_OPERANDS = ("query_states", "key_states", "value_states")
_PARAMETERS = """
    attention_mask query_length is_causal dropout position_ids softmax_scale sliding_window use_top_left_mask softcap
    deterministic cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k target_dtype attn_implementation
"""


@register_handler(f"{_UTILS}:_flash_attention_forward", f"{' '.join(_OPERANDS)} {_PARAMETERS}")
def _padded_attention(call: KernelCall) -> Any:
    q, k, v = (call[name] for name in _OPERANDS)
    if call["attention_mask"] is None or call["dropout"] or q.ndim != 4 or not are_attention_operands(q, k, v, 1):
        return NotImplemented
    return _padded_step(call) if q.shape[1] == 1 else without_deferral(_with_heads_exchanged, call)


def _with_heads_exchanged(call: KernelCall) -> Any:
    """Exchange heads for tokens, so that each rank takes the padding out of whole sequences by itself."""
    q, k, v = (call[name] for name in _OPERANDS)
    kernel = sys.modules[_UTILS].lazy_import_flash_attention(call["attn_implementation"])[0][1]
    pieces = to_whole_sequences(
        q, k, v, 1, -1, [call["attention_mask"]], sinks_for(kernel.__module__, call.get("s_aux"))
    )
    if not pieces:
        return NotImplemented
    out = call.run(**dict(zip((*_OPERANDS, "attention_mask", "s_aux"), pieces)))
    return from_whole_sequences(q, k, v, out, None, 1, -1)[0]


def _padded_step(call: KernelCall) -> Any:
    """Attend for one new token. Each sample attends to a slice of its cache, which leaves the keys on their ranks."""
    seen = full(call["attention_mask"]).bool()
    firsts, counts = seen.int().argmax(1), seen.sum(1)
    at = torch.arange(seen.shape[1], device=seen.device) - firsts[:, None]
    if not torch.equal(seen, (at >= 0) & (at < counts[:, None])):
        return NotImplemented
    found = []
    for i, (first, count) in enumerate(torch.stack([firsts, counts], 1).tolist()):
        q, k, v = (call[name][i : i + 1] for name in _OPERANDS)
        operands = q, k[:, first : first + count], v[:, first : first + count]
        dense = dict.fromkeys(["attention_mask", "position_ids", "cu_seq_lens_q"])
        found.append(call.run(**dict(zip(_OPERANDS, operands, strict=True)), **dense))
    return torch.cat(found)
