"""Joining tensors."""

from collections.abc import Hashable

from shardwise._ops.forms import along, rule
from shardwise._tensor.call import Call
from shardwise._tensor.rules import Dims


def stacked(call: Call) -> Dims:
    labels: list[Hashable | None] = list(range(call.x.ndim))
    dim = call["dim"] % (len(labels) + 1)
    return Dims([labels] * len(call.operands), [[*labels[:dim], None, *labels[dim:]]])


rule("cat", along("dim"), takes_empty=True, additive=True)
rule("stack", stacked, takes_empty=True, additive=True)
