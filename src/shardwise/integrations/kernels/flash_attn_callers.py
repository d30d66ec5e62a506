"""The code round flash-attn in Transformers and diffusers, where it would move or gather tokens to take out padding."""

import sys
from typing import Any

import torch

from shardwise._api.kernels.attention import are_attention_operands, without_deferral
from shardwise._api.kernels.call import KernelCall
from shardwise._api.kernels.table import register_handler
from shardwise._ops.attention.external_kernels import from_whole_sequences, to_whole_sequences
from shardwise._tensor.conversions import full
from shardwise.integrations.kernels.flash_attn import sinks_for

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
    """Each rank then takes the padding out of whole sequences by itself."""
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
    """One new token. Each sample attends to a slice of its cache, which leaves the keys on their ranks."""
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


@register_handler(
    "diffusers.models.attention_dispatch:_flash_attention_3", "query key value attn_mask scale is_causal return_lse"
)
def _without_the_op(call: KernelCall) -> Any:
    """Diffusers calls flash-attn 3 from inside a custom op, where it would get whole tensors."""
    if call["attn_mask"] is not None or call["return_lse"]:
        return NotImplemented
    attend = sys.modules["diffusers.models.attention_dispatch"].flash_attn_3_func
    found = attend(call["query"], call["key"], call["value"], softmax_scale=call["scale"], causal=call["is_causal"])
    return found[0] if isinstance(found, tuple) else found
