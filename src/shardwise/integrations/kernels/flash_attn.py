"""These rules cover flash-attn 2, 3 and 4, as packages and as kernels from the hub.

The handler of versions 2 and 3 exchanges heads for tokens if it can, and otherwise runs ring attention on the library's
own kernels. Version 4, and calls with an argument that the handler cannot split, use the rules by heads.
"""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from shardwise._api.kernels.attention import are_attention_operands, without_deferral
from shardwise._api.kernels.call import KernelCall
from shardwise._api.kernels.table import register_handler, register_rule
from shardwise._graph.library import graph_call
from shardwise._layout import Split
from shardwise._layout.sizes import guard_or_false
from shardwise._ops.attention.blockwise import AttentionConfig
from shardwise._ops.attention.external_kernels import attend_with_kernel, from_whole_sequences, to_whole_sequences
from shardwise._ops.attention.flash_attn import FlashKernel, always_returns_lse, is_known
from shardwise._ops.attention.masks import Unmasked
from shardwise._ops.attention.varlen import DocumentMask, WindowMask
from shardwise._tensor.conversions import full
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import redistributed

_INTERFACE = "*flash_attn_interface"
"""This module is at the top level in flash-attn 3, and in a package with a generated name in a hub kernel."""
_BOUNDS = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"
_COMMON = "softmax_scale causal window_size softcap"
_IN_TILES = "deterministic? return_attn_probs? num_splits? pack_gqa? sm_margin? s_aux?"
_BY_HEADS = "alibi_slopes qv q_descale k_descale v_descale seqused_q seqused_k block_table attention_chunk"
_OPTIONS = f"{_COMMON} {_IN_TILES} dropout_p? {' '.join(f'{name}?' for name in _BY_HEADS.split())}"
_OPTIONS_OF_4 = f"{_COMMON} learnable_sink pack_gqa num_splits? deterministic? return_lse? seqused_q? seqused_k?"

# The third result is empty without dropout.
_DENSE = """
    q: b _ h _, k: b _ h _, v: b _ h _, qv: b _ h _, alibi_slopes: b? h, q_descale: b h, k_descale: b h,
    v_descale: b h, s_aux: h, learnable_sink: h -> b _ h _, b h _, _ b h
"""
_PACKED = """
    q: _ h _, k: _ h _, v: _ h _, qv: _ h _, alibi_slopes: _? h, q_descale: _ h, k_descale: _ h, v_descale: _ h,
    s_aux: h, learnable_sink: h, cu_seqlens_q: _, cu_seqlens_k: _, seqused_q: _, seqused_k: _, max_seqlen_q:,
    max_seqlen_k: -> _ h _, h _, _ h
"""


def _attention(call: KernelCall) -> Any:
    token = 0 if "cu_seqlens_q" in call.arguments else 1
    if call.get("dropout_p"):
        return call.run_whole("its dropout draws by the numbers of the heads and of the tokens")
    if any(isinstance(value, Tensor) or value for value in map(call.get, _BY_HEADS.split())):
        return NotImplemented
    if call["q"].ndim != token + 3 or not are_attention_operands(call["q"], call["k"], call["v"], token):
        return NotImplemented
    return without_deferral(_attend_split, call, token)


def _attend_split(call: KernelCall, token: int) -> Any:
    """Attend over whole sequences after an exchange of heads, or else by ring attention."""
    (q, k, v), sinks, module = (call[name] for name in "qkv"), call.get("s_aux"), call.kernel.original.__module__
    left, right = call["window_size"][0], 0 if call["causal"] else call["window_size"][1]
    window_span = left + right + 1 if min(left, right) >= 0 else -1
    bounds = {name: full(call[name]) for name in _BOUNDS if name in call.arguments}
    if pieces := to_whole_sequences(q, k, v, token, window_span, [], sinks_for(module, sinks)):
        found = call.run(**dict(zip(("q", "k", "v", "s_aux"), pieces)), **bounds)
        if not isinstance(found, tuple):
            return from_whole_sequences(q, k, v, found, None, token, window_span)[0]
        return *from_whole_sequences(q, k, v, found[0], found[1], token, window_span), *found[2:]
    if not is_known(module):
        return call.run_whole(
            "the library's inner functions differ from those that shardwise runs the blocks of a ring on"
        )

    asked = call.get("return_attn_probs")
    with_lse = always_returns_lse(module, q.device) if asked is None else bool(asked)
    settings = module, call["softcap"], bool(call.get("deterministic")), call.get("sm_margin", 0)
    starts = list(bounds.values())[:2]
    out, *lse = _ring_attention(
        [q, k, v], starts, sinks, settings, call["softmax_scale"], (left, right, window_span), with_lse
    )
    if with_lse and "dropout_p" in call.arguments:  # flash-attn 2 has +inf for a row without keys
        return out, lse[0].masked_fill(lse[0] == -torch.inf, torch.inf), torch.empty(0, dtype=q.dtype, device=q.device)
    return (out, *lse) if with_lse else out


def sinks_for(module: str, sinks: Tensor | None) -> list[Tensor]:
    """Return a list of any sinks, detached if the library gives them no gradient. A sum over ranks would give zeros."""
    return [] if sinks is None else [sinks.detach() if is_known(module) else sinks]


@graph_call
def _ring_attention(
    operands: list[Tensor],
    starts: list[Tensor],
    sinks: Tensor | None,
    settings: tuple[str, float, bool, int],
    scale: float | None,
    window: tuple[int, int, int],
    with_lse: bool,
) -> list[Tensor]:
    """Return the result of attention in blocks on the library's kernel, and the log-sum-exp if it is wanted."""
    # The conversions fix numbers that Dynamo has made symbolic.
    (module, softcap, deterministic, margin), (left, right, window_span) = settings, map(int, window)
    kernel, token = FlashKernel(module, float(softcap), deterministic, int(margin)), 0 if starts else 1
    sees_all = not starts and left < 0 and (right < 0 or guard_or_false(operands[0].shape[token] == 1))
    pattern = Unmasked() if sees_all else WindowMask(DocumentMask(left, right), bool(starts))
    config = AttentionConfig(pattern, False, scale if scale is None else float(scale), (), kernel=kernel)
    out, *lse = attend_with_kernel(config, operands, starts, sinks, token, window_span, with_lse)
    return [out, *(x.detach() for x in lse)]  # the libraries ignore its gradient


def _unpack_and_attend(call: KernelCall) -> Any:
    """Split a packed qkv or kv, and call the function for separate tensors, which runs the same kernels."""
    arguments, module = dict(call.arguments), sys.modules[call.kernel.original.__module__]
    if "kv" in arguments:
        operands = [arguments.pop("q"), *arguments.pop("kv").unbind(-3)]
    elif (heads := arguments.pop("num_heads_q", None)) is not None and call["qkv"].ndim == 4:
        operands = arguments.pop("qkv").split([heads, *[(call["qkv"].shape[2] - heads) // 2] * 2], 2)
    else:
        operands = arguments.pop("qkv").unbind(-3)
    for name in ("cu_seqlens", "max_seqlen"):
        if name in arguments:
            arguments[f"{name}_q"] = arguments[f"{name}_k"] = arguments.pop(name)
    attend = module.flash_attn_varlen_func if "cu_seqlens_q" in arguments else module.flash_attn_func
    found = attend(*operands, **arguments)
    return found[0] if isinstance(found, tuple) and not call.get("return_attn_probs") else found


@register_handler(f"{_INTERFACE}:flash_attn_with_kvcache", "*")
def _with_cache(call: KernelCall) -> Any:
    return call.run_whole("it reads and writes its cache by position")


for _name, _operands, _dims in (("func", "q k v", _DENSE), ("varlen_func", f"q k v {' '.join(_BOUNDS)}", _PACKED)):
    register_handler(f"{_INTERFACE}:flash_attn_{_name}", f"{_operands} {_OPTIONS}")(_attention)
    register_rule(f"{_INTERFACE}:flash_attn_{_name}", f"{_operands} {_OPTIONS}", _dims, grouped="h")
    _names = f"flash_attn.cute.interface:flash_attn_{_name} *flash_attn4*.interface:flash_attn_{_name}"
    register_rule(_names, f"q k v {' '.join(f'{name}?' for name in _BOUNDS)} {_OPTIONS_OF_4}", _dims, grouped="h")
for _name, _operands in {
    "qkvpacked": "qkv num_heads_q?",
    "kvpacked": "q kv",
    "varlen_qkvpacked": "qkv cu_seqlens max_seqlen",
    "varlen_kvpacked": f"q kv {' '.join(_BOUNDS)}",
}.items():
    register_handler(f"{_INTERFACE}:flash_attn_{_name}_func", f"{_operands} {_OPTIONS}")(_unpack_and_attend)


# Putting the padding back after a kernel for packed sequences.


@register_handler(
    "transformers.modeling_flash_attention_utils:_pad_input flash_attn.bert_padding:pad_input",
    "hidden_states indices batch seqlen",
)
def _pad(call: KernelCall) -> Any:
    rows, indices = call["hidden_states"], full(call["indices"])
    if not isinstance(rows, ShardTensor) or not rows._spec.layout.on(0) or not len(indices):
        return call.run(indices=indices)
    return scatter_rows(rows, indices, call["batch"], call["seqlen"])


def scatter_rows(rows: Tensor, indices: Tensor, *shape: int) -> Tensor:
    """Return zeros with these first dims, and `rows` at the flat `indices`. Each rank looks up its own part's rows."""
    numbers = torch.arange(len(indices), device=rows.device)
    sources = split_indices_like(
        rows, numbers.new_full((math.prod(shape),), -1).index_put_((indices,), numbers).view(shape)
    )
    return rows[sources.clamp(min=0)].masked_fill(sources[(..., *[None] * (rows.ndim - 1))] < 0, 0)


@graph_call
def split_indices_like(x: Tensor, indices: Tensor) -> Tensor:
    """Split the last dim of `indices` evenly over the ranks that split `x`, so that the rows it picks are split."""
    if type(x) is not ShardTensor or not x._spec.layout.splits:
        return indices
    layout = x._spec.layout.reduced
    split = Split.chunked(indices.ndim - 1, tuple(sorted(layout.split_axes)), indices.shape[-1], layout.mesh)
    return redistributed(indices, layout.with_splits([split]))
