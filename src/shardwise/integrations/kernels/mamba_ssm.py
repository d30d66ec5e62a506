"""These rules cover mamba_ssm, as a package and as a hub kernel.

Two of its kernels are a whole layer, in which no dim is free throughout. They are taken apart into the library's own
convolution, scan and norm, each of which has a rule.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from shardwise._api.kernels.call import KernelCall
from shardwise._api.kernels.scans import Mamba2State, ScanHandler, register_scan
from shardwise._api.kernels.table import register_handler, register_rule

_MAMBA, _TRITON = "*mamba_ssm*.ops.selective_scan_interface", "*mamba_ssm*.ops.triton"

_SELECTIVE_SCAN = ScanHandler(
    "u: b h t, delta: b h t, A: h _, B: b h _ t, C: b h _ t, D: h, z: b h t, delta_bias: h -> b h t, b h _", grouped="h"
)


@register_handler(f"{_MAMBA}:selective_scan_fn", "u delta A B C D z delta_bias delta_softplus return_last_state")
def _selective_scan(call: KernelCall) -> Any:
    """Scan after an exchange of channels, as the kernel takes no initial state.

    `B` and `C` may lack a dim of groups.
    """
    B, C = [x.unsqueeze(1) if x.ndim == 3 else x for x in (call["B"], call["C"])]
    return _SELECTIVE_SCAN(call.with_arguments(B=B, C=C))


register_scan(
    f"{_TRITON}.ssd_combined:mamba_chunk_scan_combined",
    "x dt A B C chunk_size D z dt_bias initial_states seq_idx cu_seqlens dt_softplus dt_limit return_final_states"
    " return_varlen_states",
    "x: b t h _, dt: b t h, A: h, B: b t h _, C: b t h _, D: h ..., z: b t h _, dt_bias: h, initial_states: b h _ _,"
    " seq_idx: b t, cu_seqlens: _ -> b t h _, b h _ _",
    Mamba2State("x"),
    unless="seq_idx cu_seqlens",
    grouped="h",
)
register_rule(
    f"{_TRITON}.selective_state_update:selective_state_update",
    "state x dt A B C D z dt_bias dt_softplus state_batch_indices",
    "state: b h _ _, x: b h _, dt: b h _, A: h _ _, B: b h _, C: b h _, D: h _, z: b h _, dt_bias: h _ -> b h _"
    " | state: b h _, x: b h, dt: b h, A: h _, B: b _, C: b _, D: h, z: b h, dt_bias: h -> b h",
    grouped="h",
    written="state",
)

# flash-linear-attention has a copy of this norm.
register_rule(
    f"{_TRITON}.layernorm_gated:LayerNormFn fla.modules*.layernorm_gated:LayerNormFn"
    " _fla_*.modules*.layernorm_gated:LayerNormFn",
    "x weight bias z eps group_size norm_before_gate is_rms_norm",
    "x: ... _, weight: _, bias: _, z: ... _ -> ... _",
)
register_rule(
    f"{_TRITON}.layer_norm:LayerNormFn",
    "x weight bias residual x1 weight1 bias1 eps dropout_p rowscale prenorm residual_in_fp32 is_rms_norm"
    " return_dropout_mask",
    "x: ... _, weight: _, bias: _, residual: ... _, x1: ... _, weight1: _, bias1: _, rowscale: ... -> ... _",
    when={"dropout_p": 0.0},  # all ranks would draw the same mask for their pieces
)
register_rule(
    f"{_TRITON}.layer_norm:LayerNormLinearFn",
    "x norm_weight norm_bias linear_weight linear_bias residual eps prenorm residual_in_fp32 is_rms_norm",
    "x: ... _, norm_weight: _, norm_bias: _, linear_weight: _ _, linear_bias: _, residual: ... _ -> ... _",
)


def _module_functions(call: KernelCall, *names: str) -> list[Any]:
    """Return functions of the kernel's own module, or None for each it lacks, so that a hub kernel keeps its build."""
    return [call.kernel.original.__globals__.get(name) for name in names]


_MAMBA_PARTS = "causal_conv1d_fn", "selective_scan_fn"
_MAMBA2_PARTS = "causal_conv1d_fn", "mamba_chunk_scan_combined", "rmsnorm_fn"
_UNFUSED_ARE_MISSING = "its module lacks the unfused kernels into which shardwise takes it apart"


def _checkpointed(name: str, layer: Callable[[KernelCall, Tensor], Any], call: KernelCall) -> Any:
    """Run `layer` on the argument `name`, and save only that for backward.

    A fused kernel recomputes much of its work too. Its parts would save more than twice as much as it does.
    """
    rest = call.with_arguments(**{name: None})  # a checkpoint round the model must be able to free the input
    return checkpoint(lambda x: layer(rest, x), call[name], use_reentrant=False, preserve_rng_state=False)


@register_handler(
    f"{_MAMBA}:mamba_inner_fn",
    "xz conv1d_weight conv1d_bias x_proj_weight delta_proj_weight out_proj_weight out_proj_bias A B C D delta_bias"
    " B_proj_bias C_proj_bias delta_softplus checkpoint_lvl b_rms_weight c_rms_weight dt_rms_weight b_c_dt_rms_eps",
)
def _mamba_layer(call: KernelCall) -> Any:
    if None in _module_functions(call, *_MAMBA_PARTS):
        return call.run_whole(_UNFUSED_ARE_MISSING)
    # The kernel's backward leaves these norms out, so its gradients are not those of its parts.
    rare = [call.get(name) for name in ("B", "C", "b_rms_weight", "c_rms_weight", "dt_rms_weight")]
    if call["A"].is_complex() or any(x is not None for x in rare):
        return call.run_whole("shardwise cannot take it apart with a complex A, a constant B or C, or RMS norms")
    return _checkpointed("xz", _mamba_in_parts, call)


def _mamba_in_parts(call: KernelCall, xz: Tensor) -> Any:
    convolve, scan = _module_functions(call, *_MAMBA_PARTS)
    A, to_delta = call["A"], call["delta_proj_weight"]
    x, z = xz.chunk(2, 1)
    x = convolve(x, call["conv1d_weight"].squeeze(1), call["conv1d_bias"], activation="silu")
    step, B, C = F.linear(x.mT, call["x_proj_weight"]).split([to_delta.shape[1], A.shape[1], A.shape[1]], -1)
    biased = (B, call["B_proj_bias"]), (C, call["C_proj_bias"])
    B, C = [(y if bias is None else y + bias.to(y.dtype)).mT for y, bias in biased]
    delta = F.linear(step, to_delta).mT
    y = scan(x, delta, A, B, C, call["D"], z, call["delta_bias"], call["delta_softplus"])
    return F.linear(y.mT, call["out_proj_weight"], call["out_proj_bias"])


@register_handler(
    f"{_TRITON}.ssd_combined:mamba_split_conv1d_scan_combined",
    "zxbcdt conv1d_weight conv1d_bias dt_bias A D chunk_size initial_states seq_idx dt_limit return_final_states"
    " activation rmsnorm_weight rmsnorm_eps outproj_weight outproj_bias headdim ngroups norm_before_gate",
)
def _mamba2_layer(call: KernelCall) -> Any:
    if None in _module_functions(call, *_MAMBA2_PARTS):
        return call.run_whole(_UNFUSED_ARE_MISSING)
    return _checkpointed("zxbcdt", _mamba2_in_parts, call)


def _mamba2_in_parts(call: KernelCall, given: Tensor) -> Any:
    convolve, scan, norm = _module_functions(call, *_MAMBA2_PARTS)
    weight, D, groups = call["conv1d_weight"], call["D"], call["ngroups"]
    heads, convolved, norm_weight = D.shape[0], weight.shape[0], call["rmsnorm_weight"]
    width = heads * (call["headdim"] if D.ndim == 1 else D.shape[1])
    keys, mlp = (convolved - width) // 2, (given.shape[-1] - width - convolved - heads) // 2
    gate, up, z, x, dt = given.split([mlp, mlp, width, convolved, heads], -1)
    x = convolve(x.mT, weight, call["conv1d_bias"], seq_idx=call["seq_idx"], activation=call["activation"]).mT
    x, B, C = [y.unflatten(-1, (n, -1)) for y, n in zip(x.split([width, keys, keys], -1), (heads, groups, groups))]
    same = ("chunk_size", "D", "dt_bias", "initial_states", "seq_idx", "dt_limit", "return_final_states")
    own_gate = z.unflatten(-1, (heads, -1)) if norm_weight is None else None
    found = scan(x, dt, call["A"], B, C, z=own_gate, dt_softplus=True, **{name: call[name] for name in same})
    y, *final = found if call["return_final_states"] else [found]
    y = y.flatten(2)
    if norm_weight is not None:
        y = norm(y, norm_weight, None, z, call["rmsnorm_eps"], width // groups, call["norm_before_gate"])
    if mlp:
        y = torch.cat([F.silu(gate) * up, y], -1)
    if call["outproj_weight"] is not None:
        y = F.linear(y, call["outproj_weight"], call["outproj_bias"])
    return (y, *final) if final else y
