"""These rules cover cut-cross-entropy's `linear_cross_entropy`, in Triton and with `impl="torch_compile"`."""

from typing import Any

import torch
import torch.nn.functional as F

from shardwise._api.kernels.call import KernelCall
from shardwise._api.kernels.rules import KernelRule
from shardwise._api.kernels.table import register_handler

_SIGNATURE = "e c targets ignore_index softcap reduction shift"
_EACH = KernelRule("e: ... _, c: _ _, targets: ... -> ...")
_SUM = KernelRule("e: n _, c: _ _, targets: n ->", summed="n")


@register_handler("cut_cross_entropy.cce:cce_linear_cross_entropy", f"{_SIGNATURE} filter_eps")
@register_handler("cut_cross_entropy.torch_compile:torch_compile_linear_cross_entropy", _SIGNATURE)
def _loss(call: KernelCall) -> Any:
    """Compute the loss on each rank's tokens.

    A token's target may lie on the next rank, so targets are shifted here.
    """
    e, targets, ignored, shift = call["e"], call["targets"], call["ignore_index"], call["shift"]
    if call["reduction"] not in ("none", "sum", "mean") or shift not in (False, True):
        return call.run_whole("shardwise has no rule for this reduction or this shift")
    if shift:
        targets = F.pad(targets, (-1, 1), value=ignored)
    if call["reduction"] == "none":
        losses = call.with_arguments(targets=targets, shift=False).run_with_rule(_EACH)
        return losses[..., :-1] if shift else losses
    total = call.with_arguments(
        e=e.flatten(0, -2), targets=targets.flatten(), shift=False, reduction="sum"
    ).run_with_rule(_SUM)
    if call["reduction"] == "sum":
        return total
    count = (targets != ignored).sum()
    return torch.where(count > 0, total / count.clamp(min=1), torch.nan)
