"""What flash-linear-attention's layers and models have round their recurrences: norms, convolutions and losses."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise._api.kernels.call import KernelCall
from shardwise._api.kernels.rules import KernelRule
from shardwise._api.kernels.scans import ScanHandler
from shardwise._api.kernels.table import register_handler, register_rule, with_rule
from shardwise._graph.library import graph_call
from shardwise._layout.arranging import in_ranges
from shardwise._layout.sizes import guard_or_false, sym_max
from shardwise._tensor.conversions import full
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import traced
from shardwise.integrations.kernels.causal_conv1d import causal_halo, last_rows
from shardwise.integrations.kernels.fla import in_fla

_NORM_OPTIONS = "residual eps prenorm residual_in_fp32 is_rms_norm"
_NORM, _LINEAR = "x weight bias", "x norm_weight norm_bias linear_weight linear_bias"
_ROWS = (
    "x: ... _, y: ... _, g: ... _, residual: ... _, weight: _? _, bias: _,"
    " norm_weight: _, norm_bias: _, linear_weight: _ _, linear_bias: _ -> ... _"
)
"""Fits each kernel that works on the rows of the last dim."""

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
    """The gate may have any shape with the same rows."""
    x, gate = call["x"], call["g"]
    return (call if gate.shape == x.shape else call.with_arguments(g=gate.reshape(x.shape))).run_with_rule(_BY_ROWS)


def _for_piece(call: KernelCall, before: int) -> KernelCall:
    """The call with the bounds of its packed documents, if it has any, in this rank's rows of `x` and their halo."""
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
    """The number of documents stays, so the host need not read them. Those outside the piece become empty.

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
    """All layers get the same tensor, since fla waits for the GPU to plan its chunks for each new one."""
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
    """The sequences lie along the first dim of `x`, or along the second if they are packed."""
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
    """Each token gets its own row of the tables, which then have the cuts of the tokens."""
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
    """The loss may be a mean over the counted tokens, while the penalty on the logits is always one over all rows."""
    x, target = call["x"], call["target"]
    count = (target != call["ignore_index"]).sum().clamp(min=1) if call["reduction"] == "mean" else 1
    penalty = call["l2_penalty_factor"] * count / x.shape[0] if call["use_l2warp"] else 0.0
    return _summed_loss(call.run, x, target, call["weight"], call["bias"], penalty) / count


@with_rule("fused_linear_cross_entropy_loss", "x: n _, target: n, weight: _ _, bias: _, penalty: -> ", summed="n")
def _summed_loss(run: Callable[..., Any], x: Tensor, target: Tensor, weight: Tensor, bias: Any, penalty: Any) -> Any:
    return run(x=x, target=target, weight=weight, bias=bias, reduction="sum", l2_penalty_factor=penalty * x.shape[0])


@register_handler(in_fla("modules.l2warp", "L2Wrap"), "loss logits l2_penalty_factor")
def _penalize_logits(call: KernelCall) -> Any:
    """The library's own backward would make a gradient for the whole logits."""
    logits = call["logits"]
    factor = call["l2_penalty_factor"] / (2 * logits.shape[0] * logits.shape[1])
    penalty = logits.max(-1).values.float().square().sum() * factor
    return call["loss"] + (penalty - penalty.detach()).to(call["loss"].dtype)
