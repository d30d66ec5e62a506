"""Reductions. Along a split dim only partial results travel."""

import math
from typing import Any

from shardwise._ops.forms import accumulator, after_reducing, along, dims_named, joined, own_piece, rule
from shardwise._tensor.call import Call
from shardwise._tensor.rules import across

rule("sum", along("dim"), takes_empty=True, additive=True)
rule("mean", along("dim"), takes_empty=True)
rule(
    "_softmax _log_softmax softmax log_softmax _softmax_backward_data _log_softmax_backward_data",
    along("dim"),
)


@across("sum mean")
def sum_or_mean(call: Call) -> Any:
    dims, keepdim, layout = dims_named(call, "dim"), call.get("keepdim", False), call.layout.settled
    dtype = call.result_dtype
    local = own_piece(call.x, layout).to(call["dtype"] or call.x.dtype)
    total = joined(call, local.sum(dims, keepdim, dtype=accumulator(dtype)), after_reducing(layout, dims, keepdim))
    if call.op.overloadpacket.__name__ == "mean":
        # Averaging the ranks' means would overweight short pieces and give NaN for an empty one.
        total = total / math.prod(call.x.shape[dim] for dim in dims)
    return total.to(dtype)
