"""These rules cover causal-conv1d, as a package, as a hub kernel, and inside the hub's mamba-ssm.

The convolution is causal, so each piece needs a halo of the rows before it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise._api.kernels.call import KernelCall
from shardwise._api.kernels.rules import KernelRule
from shardwise._api.kernels.table import register_handler, register_rule, with_rule
from shardwise._tensor.conversions import full

_INTERFACE = "*causal_conv1d*.causal_conv1d_interface"


def causal_halo(weight: Tensor, dilation: int | None = None) -> dict[str, tuple[int, int]]:
    """Return the halo of a causal convolution with this weight.

    Every rank gets the initial state too. On later ranks it only affects the halo's rows, which are cropped.
    """
    return {"t": ((weight.shape[-1] - 1) * (dilation or 1), 0)}


def last_rows(x: Tensor, count: int, earlier: Tensor | None, cu_seqlens: Tensor | None = None) -> Tensor:
    """Return the last `count` rows of each sequence in `x`, which are the state of a convolution.

    `x` is (batch, time, channels). A shorter sequence is preceded by rows of `earlier`, which has the result's shape,
    or else by zeros.
    """
    bounds = torch.arange(2, device=x.device) * x.shape[1] if cu_seqlens is None else full(cu_seqlens).long()
    rows = bounds[1:, None] + torch.arange(-count, 0, device=x.device)
    found = full(x.index_select(1, rows.clamp(min=0).flatten())).reshape(-1, count, x.shape[2])
    from_start = (rows - bounds[:-1, None])[..., None]
    if earlier is None:
        return found.where(from_start >= 0, 0)
    index = (from_start + count).clamp(max=count - 1).expand(earlier.shape)
    return found.where(from_start >= 0, earlier.gather(1, index).to(x.dtype))


_CHANNELS_FIRST = KernelRule("x: b _ t, weight: _ _, bias: _ -> b _ t", halo=causal_halo)


@register_handler(
    f"{_INTERFACE}:causal_conv1d_fn",
    "x weight bias seq_idx initial_states return_final_states final_states_out activation",
)
def _convolve(call: KernelCall) -> Any:
    x, weight, initial, out = call["x"], call["weight"], call["initial_states"], call["final_states_out"]
    if x.stride(1) != 1 and call["seq_idx"] is None and initial is None and not call["return_final_states"]:
        return call.run_with_rule(_CHANNELS_FIRST)
    x, initial = x.mT, None if initial is None else initial.mT
    run = call.with_arguments(return_final_states=False, final_states_out=None).run
    y = channels_last(run, x, weight, call["bias"], call["seq_idx"], initial).mT
    if not call["return_final_states"]:
        return y
    final = last_rows(x, weight.shape[-1] - 1, initial).mT
    if out is not None:
        out.copy_(final.detach())
    return y, final


@with_rule(
    "causal_conv1d_fn", "x: b t _, weight: _ _, bias: _, seq_idx: b t, initial: b _ _ -> b t _", halo=causal_halo
)
def channels_last(run: Callable[..., Any], x: Any, weight: Tensor, bias: Any, seq_idx: Any, initial: Any) -> Any:
    """Convolve with the channels last in memory.

    Only then, with strides that 8 divides, does it take `seq_idx` and states.
    """
    x, initial = [y if y is None else y.reshape(-1).view(y.shape).mT for y in (x, initial)]
    return run(x=x, weight=weight, bias=bias, seq_idx=seq_idx, initial_states=initial).mT


register_rule(
    f"{_INTERFACE}:causal_conv1d_update",
    "x conv_state weight bias activation cache_seqlens conv_state_indices",
    "x: b d, conv_state: b d _, weight: d _, bias: d, cache_seqlens: b -> b d"
    " | x: b d _, conv_state: b d _, weight: d _, bias: d, cache_seqlens: b -> b d _",
    written="conv_state",
)


@register_handler("*causal_conv1d*.causal_conv1d_varlen:causal_conv1d_varlen_states", "x cu_seqlens state_len")
def _states_of_documents(call: KernelCall) -> Tensor:
    return last_rows(call["x"][None], call["state_len"], None, call["cu_seqlens"]).mT
