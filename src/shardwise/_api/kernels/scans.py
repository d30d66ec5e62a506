"""Recurrences along a split sequence: passing states or exchanging heads, whichever costs less."""

import math
from typing import Any

import torch
from torch import Tensor

from shardwise._api.kernels.call import KernelCall
from shardwise._api.kernels.rules import KernelRule
from shardwise._api.kernels.states import BATCH, TIME, Cost, Passing, pass_states
from shardwise._api.kernels.table import handles
from shardwise._graph.library import graph_call
from shardwise._layout import Layout
from shardwise._layout.arranging import axes_on
from shardwise._layout.sizes import ceil_div, guard_or_false, known
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import redistributed, whole
from shardwise._tensor.nests import leaves_of, map_leaves

CPU_OPERATIONS, DEVICE_OPERATIONS = 10, 500
"""The arithmetic operations that a scan does in the time that one byte takes to travel. Both are estimates."""
PASSING_FROM = 1
"""States are passed where exchanging heads would take at least so many times as long."""


class Scan:
    """The handler of a recurrence. In `dims`, `b` is the batch, `t` the time, and `h` the heads or channels.

    The first result is the output, which gets the cuts of the input. The others are states. Those come back whole, so
    that the decoding steps which follow do not communicate. `passing` says how the kernel's states can be passed, if at
    all. `unless` lists arguments, such as the bounds of packed documents, with which they cannot. The other options are
    those of `rule`.
    """

    def __init__(self, dims: str, passing: Passing | None = None, unless: str = "", **options: Any) -> None:
        inputs, outputs = dims.split("->")
        entries = (entry.split(":") for entry in inputs.split(","))
        self.labels = {name.strip(): labels.split() for name, labels in entries}
        self.output = outputs.split(",")[0].split()
        self.passing, self.unless = passing, unless.split()
        self.by_heads = KernelRule(dims, whole="t", **options)
        self.by_heads_alone = KernelRule(dims, whole="b t", **options)

    def __call__(self, call: KernelCall) -> Any:
        tensors = {name: call[name] for name in self.labels if isinstance(call.get(name), Tensor)}
        arguments = {**tensors, **call.arguments}
        tokens = {name: x for name, x in tensors.items() if "t" in self.labels[name]}
        if self.passing is not None and self._passes(call, self.passing, arguments, tokens):
            dims = {name: (self._dim(name, "b"), self._dim(name, "t")) for name in tensors}
            return pass_states(call.run, arguments, dims, self.passing)
        return self._exchanging_heads(call, tokens)

    def _exchanging_heads(self, call: KernelCall, tokens: dict[str, Tensor]) -> Any:
        heads = {name: self._heads(name, x) for name, x in tokens.items()}
        most, changes = max(heads.values()), {}
        for name, x in tokens.items():
            if heads[name] < most:
                changes[name] = _for_all_heads(x, self.labels[name].index("t"), self._dim(name, "h"), most)
        # The output is like the values, which have all the heads.
        alike = [name for name in tokens if self.labels[name] == self.output]
        like = tokens[([name for name in alike if heads[name] == most] or alike)[0]]
        batch = self.output.index("b")
        # With packed documents, the batch is 1 and the states have one row for each document.
        result = call.changed(**changes).by(self.by_heads_alone if like.shape[batch] == 1 else self.by_heads)
        output, *states = leaves_of(result)
        rest = iter(_returned(like, output, states, batch))
        return map_leaves(lambda y, _: next(rest), result)

    def _dim(self, name: str, label: str) -> int | None:
        return self.labels[name].index(label) if label in self.labels[name] else None

    def _heads(self, name: str, x: Tensor) -> int:
        dim = self._dim(name, "h")
        return 1 if dim is None else x.shape[dim]

    def _passes(self, call: KernelCall, passing: Passing, arguments: dict[str, Any], tokens: dict[str, Tensor]) -> bool:
        values = arguments[passing.values]
        if any(arguments.get(name) is not None and arguments[name] is not False for name in self.unless):
            return False
        unread = self.by_heads.unread
        named = call.kernel.parameters if "**" in unread else arguments
        others = [arguments.get(name) for name in named if name not in self.labels and name not in unread]
        if not isinstance(values, ShardTensor) or leaves_of(others):
            return False
        heads = [self._heads(name, x) for name, x in tokens.items()]
        return len(_rows_if_cheaper(values, list(tokens.values()), heads, *passing.cost(arguments))) > 0


def describe_scan(
    names: str, signature: str, dims: str, passing: Passing | None = None, unless: str = "", **options: Any
) -> None:
    """`describe`, for a recurrence. `Scan` explains the arguments."""
    handles(names, signature)(Scan(dims, passing, unless, **options))


@graph_call
def _rows_if_cheaper(values: ShardTensor, tokens: list[Tensor], heads: list[int], *cost: int) -> Tensor:
    """One row if states are to be passed, or else none. Dynamo takes no bool from such a call, but it sees a shape."""
    return torch.empty(int(_passing_is_cheaper(values, tokens, heads, Cost(*cost))), 0, device="cpu")


def _passing_is_cheaper(values: ShardTensor, tokens: list[Tensor], heads: list[int], cost: Cost) -> bool:
    """Compares the time of the busiest rank, from global sizes. `heads` has the number of heads of each of `tokens`."""
    layout, (batch, length, count) = values._spec.layout, values.shape[:3]
    ranks = layout.mesh.count(axes_on(layout, [TIME]))
    if not layout.on(TIME) or layout.off(BATCH, TIME):
        return False
    if not known(batch, length):  # the choice must be the same on all ranks, and states suit any length
        return True
    per_byte = CPU_OPERATIONS if values.device.type == "cpu" else DEVICE_OPERATIONS
    groups = math.gcd(*[int(n) * _repeats(n, count, ranks) for n in heads if n > 1]) or 1  # each goes to one rank
    taken, read = ceil_div(groups, ranks), 0
    for x, n in zip([*tokens, values], [*heads, count], strict=True):  # the output goes back as the values have come
        share = taken * _repeats(n, count, ranks) if n > 1 else groups
        read += x.numel() * x.element_size() * share // groups
    by_heads = batch * length * count * cost.own * taken // groups + per_byte * read * (ranks - 1) // ranks
    maps = (ranks - 1) * batch * count * cost.shared * torch.float32.itemsize
    by_states = batch * ceil_div(length, ranks) * count * (cost.own + cost.extra) + per_byte * maps
    return guard_or_false(by_heads >= PASSING_FROM * by_states)


def _repeats(groups: int, heads: int, ranks: int) -> int:
    """How often to repeat each group's keys, so that every rank gets a group if there are so many heads."""
    per_group = int(heads // groups)
    return next((n for n in range(1, per_group) if per_group % n == 0 and groups * n >= ranks), max(per_group, 1))


@graph_call
def _for_all_heads(x: Tensor, time: int, dim: int | None, heads: int) -> Tensor:
    """A tensor that several of the `heads` read. If all do, it is small beside the rest, and every rank gets it."""
    if type(x) is not ShardTensor:
        return x
    layout = x._spec.layout.reduced
    if dim is None or guard_or_false(x.shape[dim] == 1):
        return _moved(x, layout.without(time))
    repeats = _repeats(x.shape[dim], heads, layout.mesh.count(axes_on(layout, [time, dim])))
    return x if repeats == 1 else x.repeat_interleave(repeats, dim)


@graph_call
def _returned(like: Tensor, output: Tensor, states: list[Tensor], batch: int) -> list[Tensor]:
    """The output on the cuts of `like`, and the states whole, but for a split of the batch."""
    if type(like) is not ShardTensor:
        return [output, *states]
    layout = like._spec.layout.reduced
    fits = not any(guard_or_false(like.shape[dim] != output.shape[dim]) for dim in layout.split_dims)
    rows = layout.with_splits(s.at(0) for s in layout.on(batch) if not guard_or_false(s.extent == 1))
    return [_moved(output, layout) if fits else output, *(_moved(x, rows) for x in states)]


def _moved(x: Tensor, layout: Layout) -> Tensor:
    return redistributed(x, layout) if layout.splits else whole(x)
