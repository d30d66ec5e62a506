"""Running totals."""

from typing import Any

from shardwise._dispatch.call import Call
from shardwise._dispatch.registry import decomposition
from shardwise._layout.arranging import one_range_each, with_split
from shardwise._ops.forms import along, rule
from shardwise._ops.pieces import accumulator, from_all_ranks, joined, own_piece

rule("cumsum cumprod cummax cummin logcumsumexp", along("dim"))


@decomposition("cumsum cumprod")
def running_total(call: Call) -> Any:
    """The local scan, combined with the totals of the ranks before this one."""
    x, dtype, adds = call.x, call.result_dtype, call.name == "cumsum"
    dim = call["dim"] % x.ndim
    layout, split = one_range_each(call.layout.reduced, dim, x.shape[dim])
    local = own_piece(x, layout).to(dtype).to(accumulator(dtype))

    def total(t: Any) -> Any:
        return t.sum(dim, True, dtype=t.dtype) if adds else t.prod(dim, True, dtype=t.dtype)

    rows = with_split(layout, split._replace(sizes=(1,) * len(split.sizes)))
    terms = layout.without(dim).summed_over(split.axes)
    before = total(from_all_ranks(call, total(local), rows, [dim], terms).narrow(dim, 0, call.mesh.index(split.axes)))
    scanned = call.op(local, dim, dtype=local.dtype)
    return joined(call, (scanned + before if adds else scanned * before).to(dtype), layout)
