"""The recurrences of flash-linear-attention, as a package and as a hub kernel.

Retention, lightning attention, linear attention, LightNet and `chunk_rwkv7` call the ops below, and need no row. The
first two must not have one: they compute a head's decay from its index, which an exchange of heads would change.
"""

from typing import Any

from shardwise._api.kernels.call import KernelCall
from shardwise._api.kernels.scans import MatrixState, register_scan
from shardwise._api.kernels.table import register_handler, register_rule


def in_fla(module: str, attributes: str) -> str:
    """The names of these attributes of a module, in the package and in the hub's builds."""
    return " ".join(f"{root}.{module}:{name}" for root in ("fla", "_fla_*") for name in attributes.split())


_SHARED = "scale initial_state output_final_state cu_seqlens"
_L2NORM, _RAW_GATE = "use_qk_l2norm_in_kernel", "use_gate_in_kernel A_log dt_bias"
_DELTA = f"{_L2NORM} {_RAW_GATE} use_beta_sigmoid_in_kernel allow_neg_eigval state_v_first"
_CHUNKED = "cu_seqlens_cpu disable_recompute safe_gate lower_bound"

_OPS = {
    # The module and the op: its tensors with a vector for each token and head, those with a number, and its options.
    "gated_delta_rule.chunk:chunk_gated_delta_rule": (
        "q k v",
        "g beta",
        f"{_DELTA} cu_seqlens_cpu chunk_indices disable_recompute",
    ),
    "gated_delta_rule.fused_recurrent:fused_recurrent_gated_delta_rule": ("q k v gk gv", "g beta", _DELTA),
    "kda.chunk:chunk_kda": ("q k v g", "beta", f"{_DELTA} {_CHUNKED}"),
    "kda.fused_recurrent:fused_recurrent_kda": ("q k v g", "beta", f"{_DELTA} lower_bound"),
    "gdn2.chunk:chunk_gdn2": ("q k v g b w", "", f"{_L2NORM} {_RAW_GATE} state_v_first {_CHUNKED}"),
    "gdn2.fused_recurrent:fused_recurrent_gdn2": (
        "q k v g b w",
        "",
        f"{_L2NORM} {_RAW_GATE} state_v_first lower_bound",
    ),
    "delta_rule.chunk:chunk_delta_rule": ("q k v", "beta", f"{_L2NORM} cu_seqlens_cpu"),
    "delta_rule.fused_recurrent:fused_recurrent_delta_rule": ("q k v", "beta", _L2NORM),
    "comba.chunk:chunk_comba": ("q k v p", "g beta", f"{_L2NORM} cu_seqlens_cpu"),
    "comba.fused_recurrent:fused_recurrent_comba": ("q k v p", "g beta", _L2NORM),
    "gla.chunk:chunk_gla": ("q k v g", "", "state_v_first cu_seqlens_cpu"),
    "gla.fused_recurrent:fused_recurrent_gla": ("q k v gk gv out", "", "reverse state_v_first"),
    "simple_gla.chunk:chunk_simple_gla": ("q k v", "g", "g_gamma state_v_first cu_seqlens_cpu"),
    "simple_gla.fused_chunk:fused_chunk_simple_gla": ("q k v", "g", "g_gamma"),
    "simple_gla.fused_recurrent:fused_recurrent_simple_gla": ("q k v out", "g", "g_gamma reverse state_v_first"),
    "gsa.chunk:chunk_gsa": ("q k v s g", "", "state_v_first checkpoint_level cu_seqlens_cpu"),
    "gsa.fused_recurrent:fused_recurrent_gsa": ("q k v s g", "", "reverse state_v_first"),
    "rwkv6.chunk:chunk_rwkv6": ("r k v w", "", "u cu_seqlens_cpu"),
    "rwkv6.fused_recurrent:fused_recurrent_rwkv6": ("r k v w", "", "u reverse"),
    "rwkv7.fused_recurrent:fused_mul_recurrent_rwkv7": ("r w k v kk a", "", "reverse"),
    "generalized_delta_rule.dplr.chunk:chunk_dplr_delta_rule": ("q k v a b gk", "", f"{_CHUNKED} chunk_size"),
    "generalized_delta_rule.dplr.fused_recurrent:fused_recurrent_dplr_delta_rule": ("q k v a b gk", "", "reverse"),
    "generalized_delta_rule.iplr.fused_recurrent:fused_recurrent_iplr_delta_rule": ("q k v a b", "", ""),
}
_OTHER_TENSORS = (
    "initial_state: b h _ _, A_log: h, dt_bias: h, g_gamma: h, u: h _,"
    " cu_seqlens: _, cu_seqlens_cpu: _, chunk_indices: _ _"
)
_ONLY_BY_HEADS = "fused_recurrent", "gsa", "gdn2"
"""The first may run in reverse, and has gates for each column of the state, as the last has. GSA has a softmax."""


def _with_grouped_states(call: KernelCall) -> Any:
    """The other ops have a state for each head, so an exchange of heads may give a group's keys to several ranks."""
    has_states = call["output_final_state"] or call["initial_state"] is not None
    if has_states and call["q"].shape[2] != call["k"].shape[2]:
        return call.run_whole("several heads share each of its states. Repeat k, v, s and g for each head of q")
    return NotImplemented


for _name, (_vectors, _numbers, _options) in _OPS.items():
    _entries = [f"{name}: b t h _" for name in _vectors.split()] + [f"{name}: b t h" for name in _numbers.split()]
    _row = in_fla(*f"ops.{_name}".split(":")), f"{_vectors} {_numbers} {_SHARED} {_options}"
    if _name.endswith("chunk_gsa"):
        register_handler(*_row)(_with_grouped_states)
    register_scan(
        *_row,
        f"{', '.join(_entries)}, {_OTHER_TENSORS} -> b t h _, b h _ _",
        None if any(word in _name for word in _ONLY_BY_HEADS) else MatrixState("v", transposed="state_v_first"),
        unless="cu_seqlens transpose_state_layout",
        grouped="h",
        written="out",
    )

_HGRN = "x: b t h, g: b t h, initial_state: b h, cu_seqlens: _ -> b t h, b h"
register_scan(in_fla("ops.hgrn.chunk", "chunk_hgrn"), "x g initial_state output_final_state", _HGRN)
register_scan(
    in_fla("ops.hgrn.fused_recurrent", "fused_recurrent_hgrn"), "x g initial_state output_final_state cu_seqlens", _HGRN
)
register_scan(
    in_fla("ops.linear_attn.utils", "normalize_with_z_state"),
    "o q k scale z_init reverse cu_seqlens",
    "o: b t h _, q: b t h _, k: b t h _, z_init: b _ h _, cu_seqlens: _ -> b t h _, b _ h _",
)
register_rule(
    in_fla("ops.gsa.gate", "fused_additive_gate"),
    "x initial_state cu_seqlens output_dtype gate_dtype",
    "x: _ _ h _, initial_state: _ _ h _, cu_seqlens: _ -> _ _ h _",
)

# Gates, and RWKV-7's other kernels, work on each token alone.
register_rule(
    in_fla("ops.gated_delta_rule.gate", "fused_gdn_gate"),
    "g A_log dt_bias output_dtype",
    "g: ... _, A_log: _, dt_bias: _ -> ... _",
)
register_rule(
    in_fla("ops.kda.gate", "fused_kda_gate"),
    "g A_log dt_bias lower_bound output_dtype",
    "g: ... _ _, A_log: _, dt_bias: _ -> ... _ _",
)
register_rule(
    in_fla("ops.rwkv7.fused_addcmul", "fused_addcmul_rwkv7"),
    "hidden_states delta xr xw xk xv xa xg",
    "hidden_states: b t _, delta: b t _, xr: _ _ _, xw: _ _ _, xk: _ _ _, xv: _ _ _, xa: _ _ _, xg: _ _ _ -> b t _",
)
register_rule(in_fla("ops.rwkv7.fused_k_update", "fused_k_rwkv7"), "k a ka", "k: b t _, a: b t _, ka: _? _? _ -> b t _")
register_rule(
    in_fla("ops.rwkv7.gate_output_correction", "gate_output_correction"),
    "o r k r_k v g",
    "o: b t _, r: b t _ _, k: b t _ _, r_k: _ _, v: b t _ _, g: b t _ -> b t _",
)
