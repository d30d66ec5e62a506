"""This module runs tiles on the inner functions of flash-attn 2 and 3, and of their builds on the hub.

Only those functions take the result and the log-sum-exp over all keys in backward. Their parameters differ between
releases in order and in spelling, so they are passed by name.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise._ops.attention.kernels import KernelOptions, Window
from shardwise._torch.dispatcher import OpOverload, disable_current_modes, overload_of

_UNUSED = """
    alibi_slopes block_table page_table leftpad_k seqused_q seqused_k sequed_q sequed_k rng_state k_new v_new qv out_
    cu_seqlens_k_new kv_batch_idx rotary_cos rotary_sin seqlens_rotary q_descale k_descale v_descale pack_gqa
    scheduler_metadata cp_tot_seqused_k
"""
_GIVEN = """
    q k v out dout softmax_lse dq dk dv cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k softmax_scale causal
    is_causal window_size window_size_left window_size_right softcap deterministic sm_margin
"""
_DEFAULTS: dict[str, Any] = dict.fromkeys(f"{_UNUSED} {_GIVEN}".split())
_DEFAULTS |= {"dropout_p": 0.0, "return_softmax": False, "zero_tensors": False, "attention_chunk": 0}
_DEFAULTS |= {"rotary_interleaved": True, "num_splits": 1, "cp_world_size": 1, "cp_rank": 0}
_KNOWN = {"forward": {*_DEFAULTS, "s_aux"}, "backward": {*_DEFAULTS}}
_WIDTH_STEP = 8
_RETURNS_LSE: dict[str, bool] = {}


class FlashKernel(NamedTuple):
    """This is the `AttentionKernel` of one flash-attn library. It is plain data, so a graph can store it."""

    module: str
    """This is the name of the library's `flash_attn_interface` module."""
    softcap: float
    deterministic: bool
    sm_margin: int

    def forward(self, q: Tensor, k: Tensor, v: Tensor, options: KernelOptions) -> Sequence[Tensor]:
        packed = _is_packed(options)
        out, lse, *_ = self._call("forward", options, _as_theirs({"q": q, "k": k, "v": v}, packed))
        if packed:  # only there may a row see no key, for which flash-attn 2 answers +inf
            out, lse = out[None], lse.masked_fill(lse == torch.inf, -torch.inf)[None]
        return out.transpose(1, 2)[..., : v.shape[-1]], lse

    def backward(
        self, tensors: Sequence[Tensor], lse: Tensor, options: KernelOptions, _: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        packed = _is_packed(options)
        given = _as_theirs(dict(zip(("dout", "q", "k", "v", "out"), tensors, strict=True)), packed)
        grads = {f"d{name}": given[name].new_empty(given[name].shape) for name in "qkv"}
        self._call("backward", options, given | grads | {"softmax_lse": (lse[0] if packed else lse).contiguous()})
        found = [(grad[None] if packed else grad).transpose(1, 2) for grad in grads.values()]
        return [grad[..., : x.shape[-1]] for grad, x in zip(found, tensors[1:4], strict=True)]

    def _call(self, way: str, options: KernelOptions, tensors: dict[str, Tensor]) -> Any:
        left, right, starts, longest = options.window or Window()
        causal = right == 0
        values = {**_DEFAULTS, **tensors, **self._asdict(), "softmax_scale": options.scale}
        values |= {"causal": causal, "is_causal": causal}
        values |= {"window_size": (left, right), "window_size_left": left, "window_size_right": right}
        if starts is not None:
            values["cu_seqlens_q"], values["cu_seqlens_k"] = starts.to(tensors["q"].device, non_blocking=True)
            # Given a longest of 1, flash-attn 2 takes each document to have exactly one query.
            values["max_seqlen_q"] = values["max_seqlen_k"] = max(longest, 2)
        function = _inner(self.module, way, starts is not None)
        return function(**{name: values.get(name) for name in _parameters(function)})


@torch.compiler.assume_constant_result
def is_known(module: str) -> bool:
    """Tell whether we know every parameter of the library's inner functions. Known ones give sinks no gradient."""
    found = [(_inner(module, way, packed), known) for way, known in _KNOWN.items() for packed in (False, True)]
    return all(function and known.issuperset(_parameters(function)) for function, known in found)


@torch.compiler.assume_constant_result
def always_returns_lse(module: str, device: torch.device) -> bool:
    """Call the library to see if it always returns the log-sum-exp. Releases of flash-attn 3 differ in that."""
    if module not in _RETURNS_LSE:
        with disable_current_modes():
            x = torch.zeros(1, 1, 1, 64, dtype=torch.bfloat16, device=device)
            _RETURNS_LSE[module] = isinstance(sys.modules[module].flash_attn_func(x, x, x), tuple)
    return _RETURNS_LSE[module]


def _inner(module: str, way: str, packed: bool) -> Any:
    """Return the library's inner forward or backward. In flash-attn 3, one function serves dense and packed calls."""
    names = vars(sys.modules[module])
    return (packed and names.get(f"_flash_attn_varlen_{way}")) or names.get(f"_flash_attn_{way}")


@cache
def _parameters(function: Callable[..., Any]) -> list[str]:
    """Return the parameter names of a plain function, or of one that `torch.library.custom_op` has wrapped."""
    op = overload_of(function)
    return (
        [p.name for p in op._schema.arguments] if isinstance(op, OpOverload) else list(inspect.signature(op).parameters)
    )


def _is_packed(options: KernelOptions) -> bool:
    return options.window is not None and options.window.starts is not None


def _as_theirs(tensors: dict[str, Tensor], packed: bool) -> dict[str, Tensor]:
    """Lay tensors out for flash-attn: the tokens before the heads, and the width padded to a multiple of 8."""

    def arranged(x: Tensor) -> Tensor:
        x = F.pad(x, (0, missing)) if (missing := -x.shape[-1] % _WIDTH_STEP) else x
        return x[0].transpose(0, 1) if packed else x.transpose(1, 2)

    return {name: arranged(x) for name, x in tensors.items()}
