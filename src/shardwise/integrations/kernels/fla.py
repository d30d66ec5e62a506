"""These rules cover flash-linear-attention, as a package and as a hub kernel: its recurrences, and the layers round
them.

Retention, lightning attention, linear attention, LightNet and `chunk_rwkv7` call the ops below, and need no entry. The
first two must not have one: they compute a head's decay from its index, which an exchange of heads would change.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise._api.kernels.call import KernelCall
from shardwise._api.kernels.rules import KernelRule
from shardwise._api.kernels.scans import MatrixState, ScanHandler, register_scan
from shardwise._api.kernels.table import register_handler, register_rule, with_rule
from shardwise._graph.library import graph_call
from shardwise._layout.arranging import in_ranges
from shardwise._layout.sizes import guard_or_false, sym_max
from shardwise._tensor.conversions import full
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import traced
from shardwise.integrations.kernels.causal_conv1d import causal_halo, last_rows
from shardwise.integrations.kernels.flash_attn import scatter_rows, split_indices_like


def in_fla(module: str, attributes: str) -> str:
    """Return the names of these attributes of a module, in the package and in the hub's builds."""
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
"""These ops are split by an exchange of heads, and never by passing a state from piece to piece.

The first may run in reverse, and has gates for each column of the state, as the last has. GSA has a softmax.
"""


def _with_grouped_states(call: KernelCall) -> Any:
    """Gather a call of GSA in which several heads share a state that the caller passes or gets back.

    The other ops have a state for each head, so an exchange of heads may give a group's keys to several ranks.
    """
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


# Norms, activations, convolutions and losses.


_NORM_OPTIONS = "residual eps prenorm residual_in_fp32 is_rms_norm"
_NORM, _LINEAR = "x weight bias", "x norm_weight norm_bias linear_weight linear_bias"
_ROWS = (
    "x: ... _, y: ... _, g: ... _, residual: ... _, weight: _? _, bias: _,"
    " norm_weight: _, norm_bias: _, linear_weight: _ _, linear_bias: _ -> ... _"
)
"""These labels fit every kernel that works on the rows of the last dim."""

for _module, _functions, _signature in (
    ("layernorm", "LayerNormFunction", f"{_NORM} {_NORM_OPTIONS} num_groups"),
    ("layernorm", "LayerNormLinearFunction", f"{_LINEAR} {_NORM_OPTIONS} num_groups"),
    ("l2norm", "L2NormFunction", "x eps output_dtype"),
    ("activations*", "SigmoidFunction SwishFunction ELUPlusOneFunction", "x"),
    ("activations*", "LogSigmoidFunction", "x temperature"),
    ("activations*", "SwiGLUFunction SigmoidGLUFunction", "x y"),
    ("activations*", "SwiGLULinearFunction SigmoidGLULinearFunction", "x y weight bias"),
    ("activations*", "PowGLUFunction", "x y power"),
    ("activations*", "PowGLULinearFunction", "x y weight bias power"),
):
    register_rule(in_fla(f"modules*.{_module}", _functions), _signature, _ROWS)
register_rule(in_fla("modules.activations*", "FastGeLUFunction SquaredReLUFunction"), "input", "input: ... -> ...")
# Layers keep these Functions' `apply` from a dict, where it may pass their rules by.
register_rule(in_fla("modules.activations.ops", "sigmoid_fwd swish_fwd"), "x", "x: ... -> ...")
register_rule(in_fla("modules.activations.ops", "sigmoid_bwd swish_bwd"), "x dy", "x: ..., dy: ... -> ...")

_BY_ROWS = KernelRule(_ROWS)


@register_handler(in_fla("modules*.fused_norm_gate", "LayerNormGatedFunction"), f"{_NORM} g activation {_NORM_OPTIONS}")
@register_handler(
    in_fla("modules*.fused_norm_gate", "LayerNormGatedLinearFunction"), f"{_LINEAR} g activation {_NORM_OPTIONS}"
)
def _gated_norm(call: KernelCall) -> Any:
    """Run a gated norm by rows. The gate may have any shape with the same rows, so it is reshaped first."""
    x, gate = call["x"], call["g"]
    return (call if gate.shape == x.shape else call.with_arguments(g=gate.reshape(x.shape))).run_with_rule(_BY_ROWS)


def _for_piece(call: KernelCall, before: int) -> KernelCall:
    """Return the call with the bounds of any packed documents converted to this rank's rows of `x` and their halo."""
    if call["cu_seqlens"] is None:
        return call
    # With all else whole, the kernel runs on the cuts of `x`, for which the bounds are.
    others = [name for name in call.arguments if name not in ("x", "residual") and isinstance(call[name], ShardTensor)]
    call = call.with_arguments(**{name: full(call[name]) for name in others})
    given = [name for name in ("cu_seqlens", "cu_seqlens_cpu") if call.get(name) is not None]
    return call.with_arguments(
        chunk_indices=None, **{name: _own_bounds(call["x"], call[name], before) for name in given}
    )


@graph_call
def _own_bounds(x: Tensor, bounds: Tensor, before: int) -> Tensor:
    """Return the documents' bounds within this rank's piece and the `before` rows of its halo.

    The number of documents stays, so the host need not read them. Those outside the piece become empty.

    The empty ones come last, since releases such as 0.4 give wrong numbers to the documents after an empty one.
    """
    if type(x) is not ShardTensor or not x._spec.layout.on(1):
        return bounds
    layout = in_ranges(x._spec.layout, x.shape, [1])
    start, size = layout.on(1)[0].start(layout.mesh), layout.on(1)[0].size(layout.mesh)
    first = sym_max(start - before, 0)
    rows = before + 1 if guard_or_false(size == 0) else start + size - first
    if traced(x) or bounds.is_inference():
        return _shifted.__wrapped__(bounds, 0, first, rows)
    return _shifted(bounds, bounds._version, first, rows)


@lru_cache(maxsize=4)
def _shifted(bounds: Tensor, version: int, first: int, rows: int) -> Tensor:
    """Shift and clamp the bounds. The result is cached, since fla waits for the GPU to plan each new such tensor."""
    count, ended = len(bounds), (bounds[1:-1] <= first).sum()
    own = F.pad((bounds[:-1] - first).clamp(0, rows), (0, count), value=rows)
    return own[ended + torch.arange(count, device=bounds.device)]


_FROM_STATES = ScanHandler(
    "x: b t h, residual: b t h, weight: h _, bias: h, initial_state: b h _, cache: b h, seq_idx: _ _, cu_seqlens: _,"
    " cu_seqlens_cpu: _, chunk_indices: _ _ -> b t h, b h ..."
)
"""Packed documents that go on from their states must keep their numbers, so the ranks exchange channels."""


_CONVOLUTION = KernelRule(
    "x: b t d, weight: d _, bias: d, initial_state: b d _, seq_idx: b t -> b t d",
    unread="cu_seqlens cu_seqlens_cpu",
    halo=causal_halo,
)


@register_handler(
    in_fla("modules.*conv*", "causal_conv1d"),
    "x weight bias residual initial_state output_final_state activation backend cu_seqlens cu_seqlens_cpu"
    " chunk_indices",
)
def _convolve(call: KernelCall) -> Any:
    x, width, initial = call["x"], call["weight"].shape[-1], call["initial_state"]
    if initial is not None and call["cu_seqlens"] is not None:
        return _FROM_STATES(call)
    y, _ = (
        _for_piece(call, width - 1).with_arguments(residual=None, output_final_state=False).run_with_rule(_CONVOLUTION)
    )
    y = y if call["residual"] is None else (y + call["residual"]).to(y.dtype)
    if not call["output_final_state"]:
        return y, None
    return y, last_rows(x, width, None if initial is None else initial.mT, call["cu_seqlens"]).mT.contiguous()


_UPDATE = KernelRule("x: n d, cache: n d _, residual: n d, weight: d _, bias: d -> n d, n d _", written="cache")


@register_handler(in_fla("modules.*conv*.ops", "causal_conv1d_update"), "x cache residual weight bias activation")
def _convolve_one_token(call: KernelCall) -> Any:
    """Run one step of decoding. The sequences lie along dim 0 of `x`, or along dim 1 if they are packed."""
    shape = call["cache"].shape[:2]
    rows = {name: call[name].reshape(shape) for name in ("x", "residual") if call[name] is not None}
    y, cache = call.with_arguments(**rows).run_with_rule(_UPDATE)
    return y.reshape(call["x"].shape), cache


_SHIFT = KernelRule("x: b t d, cache: b d -> b t d", unread="cu_seqlens cu_seqlens_cpu", halo={"t": (1, 0)})


@register_handler(
    in_fla("modules.token_shift*", "token_shift"), "x cu_seqlens cache output_cache chunk_indices cu_seqlens_cpu"
)
def _shift_tokens(call: KernelCall) -> Any:
    cache = call["cache"]
    if cache is not None and call["cu_seqlens"] is not None:
        return _FROM_STATES(call)
    y = _for_piece(call, 1).with_arguments(output_cache=False).run_with_rule(_SHIFT)
    if not call["output_cache"]:
        return y
    return y, last_rows(call["x"], 1, None if cache is None else cache[:, None], call["cu_seqlens"])[:, 0]


_ROTATION = KernelRule("x: b t h _, cos: t _, sin: t _ -> b t h _")


@register_handler(
    in_fla("modules.rotary*", "rotary_embedding"),
    "x cos sin interleaved inplace seqlen_offsets cu_seqlens chunk_indices",
)
def _rotate(call: KernelCall) -> Any:
    """Apply the rotary embedding. Each token gets its own row of the tables, which then have the tokens' cuts."""
    x, offsets, bounds = call["x"], call["seqlen_offsets"], call["cu_seqlens"]
    tokens = x
    if bounds is not None:
        places, bounds = torch.arange(x.shape[1], device=x.device), full(bounds)
        rows = places + (offsets - bounds[:-1])[torch.bucketize(places, bounds[1:-1], right=True)]
    elif isinstance(offsets, Tensor):
        rows, tokens = (offsets[:, None] + torch.arange(x.shape[1], device=x.device)).flatten(), x.flatten(0, 1)[None]
    else:
        rows = slice(offsets, offsets + x.shape[1])
    call = call.with_arguments(x=tokens, cos=call["cos"][rows], sin=call["sin"][rows])
    y = call.with_arguments(inplace=False, seqlen_offsets=0, cu_seqlens=None, chunk_indices=None).run_with_rule(
        _ROTATION
    )
    y = y if tokens is x else y.reshape(x.shape)
    return x.copy_(y) if call["inplace"] else y


_LOSS_OPTIONS = "ignore_index label_smoothing logit_scale logit_softcapping"
register_rule(
    in_fla("modules.fused_cross_entropy*", "cross_entropy_loss"),
    f"logits target {_LOSS_OPTIONS} lse_square_scale inplace_backward",
    "logits: n _, target: n -> n",
)


@register_handler(
    in_fla("modules.fused_linear_cross_entropy*", "fused_linear_cross_entropy_loss"),
    f"x target weight bias {_LOSS_OPTIONS} num_chunks reduction use_l2warp l2_penalty_factor accumulate_grad_in_fp32",
)
def _linear_loss(call: KernelCall) -> Any:
    """Sum the ranks' losses and divide.

    The loss may be a mean over counted tokens, and the penalty is over all rows.
    """
    x, target = call["x"], call["target"]
    count = (target != call["ignore_index"]).sum().clamp(min=1) if call["reduction"] == "mean" else 1
    penalty = call["l2_penalty_factor"] * count / x.shape[0] if call["use_l2warp"] else 0.0
    return _summed_loss(call.run, x, target, call["weight"], call["bias"], penalty) / count


@with_rule("fused_linear_cross_entropy_loss", "x: n _, target: n, weight: _ _, bias: _, penalty: -> ", summed="n")
def _summed_loss(run: Callable[..., Any], x: Tensor, target: Tensor, weight: Tensor, bias: Any, penalty: Any) -> Any:
    return run(x=x, target=target, weight=weight, bias=bias, reduction="sum", l2_penalty_factor=penalty * x.shape[0])


@register_handler(in_fla("modules.l2warp", "L2Wrap"), "loss logits l2_penalty_factor")
def _penalize_logits(call: KernelCall) -> Any:
    """Add the penalty's gradient by torch's ops. The library's backward would make one for the whole logits."""
    logits = call["logits"]
    factor = call["l2_penalty_factor"] / (2 * logits.shape[0] * logits.shape[1])
    penalty = logits.max(-1).values.float().square().sum() * factor
    return call["loss"] + (penalty - penalty.detach()).to(call["loss"].dtype)


# Taking the padding out of a batch, and putting it back.


@register_handler(in_fla("*.utils*", "IndexFirstAxis"), "x indices")
def _unpad(call: KernelCall) -> Any:
    return call["x"].index_select(0, split_indices_like(call["x"], call["indices"]))


@register_handler(in_fla("*.utils*", "IndexPutFirstAxis"), "x indices first_axis_dim")
def _pad_flat(call: KernelCall) -> Any:
    return scatter_rows(call["x"], full(call["indices"]), call["first_axis_dim"])
