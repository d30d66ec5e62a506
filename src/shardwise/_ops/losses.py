"""Losses. Each rank adds up its own terms."""

from typing import Any

from shardwise._ops.elementwise import broadcast
from shardwise._ops.forms import accumulator, rule
from shardwise._tensor.call import Call
from shardwise._tensor.rules import Dims, across

NONE, MEAN, SUM = range(3)
ELEMENTWISE = (
    "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits"
)


def unreduced(call: Call) -> Dims | None:
    return broadcast(call) if call["reduction"] == NONE else None


rule(ELEMENTWISE, unreduced, takes_empty=True)


@across(ELEMENTWISE)
def reduced(call: Call) -> Any:
    if call["reduction"] == NONE:
        return NotImplemented
    args, kwargs = list(call.args), dict(call.kwargs)
    call.slot("reduction").put(args, kwargs, NONE)
    terms = call.op(*args, **kwargs)
    total = terms.sum(dtype=accumulator(terms.dtype))
    return (total / terms.numel() if call["reduction"] == MEAN else total).to(terms.dtype)
