"""Whether a rank's part of a weight's gradient stays on that rank: for `no_sync`, or for FSDP2 to reduce."""

from typing import Any

import torch
from torch import Tensor

from shardwise._tensor import fsdp
from shardwise._tensor.accumulation import BLOCKS, UNSENT, Ranks, joins_unsent, keeps
from shardwise._torch.nodes import store_grad, stored_grad


def stays(weight: Any, ranks: Ranks) -> bool:
    """Whether the running pass keeps its part of this gradient. The caller then hands on `ranks.size` times that."""
    return bool((fsdp.SHARDED and fsdp.holds(weight, ranks)) or ((BLOCKS or UNSENT) and keeps(weight, ranks)))


def absorbs(weight: Any, part: Tensor, ranks: Ranks) -> bool:
    """Whether this has added `part`, which is of the gradient of a cast of `weight`, to the weight's own gradient.

    Autograd would take it there in the cast's dtype. In that, a multiple may overflow, and what earlier passes have
    accumulated would be rounded.
    """
    if not (stays(weight, ranks) or joins_unsent(weight, ranks)):
        return fsdp.joins_held(weight, part, ranks)
    grad = stored_grad(weight)
    if grad is not None and not grad.is_sparse:
        grad.add_(part, alpha=ranks.size)
    else:
        total = torch.empty_like(weight, dtype=weight.grad_dtype).copy_(part).mul_(ranks.size)
        store_grad(weight, total if grad is None else total.add_(grad))
    return True
