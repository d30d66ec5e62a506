"""This module splits a linear recurrence, by passing states or exchanging heads, whichever is cheaper.

A piece maps the state that enters it to `transition * state + offset`. To pass states, each rank finds that map for its
own piece, and one all-gather shares the maps. Each rank then applies those before its own, which gives the state at its
first token. So no rank waits for another's scan, and backward is one reduce-scatter.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise._api.kernels.call import KernelCall
from shardwise._api.kernels.rules import KernelRule
from shardwise._api.kernels.table import register_handler
from shardwise._api.local_map import set_deferral_layout
from shardwise._collectives.agreement import share_error
from shardwise._dispatch.padding import never_empty
from shardwise._graph.library import graph_call
from shardwise._layout import Layout, Split
from shardwise._layout.arranging import axes_on, in_ranges
from shardwise._layout.sizes import ceil_div, guard_or_false, known
from shardwise._ops.pieces import accumulation_dtype, shared_piece
from shardwise._refusal import refusal
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import from_local, redistributed, traced, whole
from shardwise._tensor.nests import leaves_of, map_leaves
from shardwise._tensor.spec import dense_spec

Arguments = Mapping[str, Any]
LocalKernel = Callable[..., Any]
"""This calls the kernel on this rank's pieces. Its keyword arguments replace those of the call."""
BATCH, TIME = 0, 1
"""The values and the output have these dims first. A state has the batch first, and then the heads."""


class StateMap(NamedTuple):
    """This is what one piece of the sequence does to the state that enters it."""

    transition: Tensor
    """For each head, this is a matrix that multiplies the state from the left, or a number of shape (1, 1)."""
    offset: Tensor
    """The piece leaves this state if it starts from zero."""
    output: Callable[[Tensor], Tensor]
    """This function gives the piece's output from the state that enters it."""


class PassingCost(NamedTuple):
    """This is the cost of passing states, for each head."""

    shared: int
    """A piece's map has this many elements."""
    extra: int
    """Passing adds this many arithmetic operations for each token."""
    own: int
    """The kernel itself does this many for each token."""


class MatrixState(NamedTuple):
    """This passes the (batch, heads, K, V) state of a kernel that treats each of the V columns alike and linearly.

    The delta rule and linear attention are of this kind, whatever their gates. The kernel runs once, with K more
    columns whose values are zero and whose initial state is the identity. In those columns, the final state is the
    transition, and the output says how each token reads the state that enters the piece. The fields name arguments.
    """

    values: str
    state: str = "initial_state"
    final: str = "output_final_state"
    transposed: str = ""
    """This names a flag with which the kernel's states are (batch, heads, V, K)."""

    def cost(self, arguments: Arguments) -> PassingCost:
        keys, values = _key_size(arguments), arguments[self.values].shape[-1]
        return PassingCost(keys * (keys + values), keys * (6 * keys + 2 * values), 6 * keys * values)

    def state_map(self, kernel: LocalKernel, arguments: Arguments) -> StateMap:
        values, keys = arguments[self.values], _key_size(arguments)
        batch, _, heads, width = values.shape
        identity = torch.eye(keys, dtype=accumulation_dtype(values.dtype), device=values.device)
        probe = self.swapped(F.pad(identity, (width, 0)), arguments).repeat(batch, heads, 1, 1)
        wide, state = kernel(**{self.values: F.pad(values, (0, keys)), self.state: probe, self.final: True})
        from_zero, reads = wide.split([width, keys], -1)
        offset, transition = self.swapped(state, arguments).split([width, keys], -1)

        def output(entering: Tensor) -> Tensor:
            return from_zero + torch.einsum("bthk,bhkv->bthv", reads, entering.to(reads.dtype))

        return StateMap(transition, offset, output)

    def swapped(self, state: Any, arguments: Arguments) -> Any:
        """Convert a state, if there is one, from the kernel's order of dims to (K, V), or back."""
        return state.mT.contiguous() if state is not None and arguments.get(self.transposed) else state

    def start(self, arguments: Arguments) -> Tensor | None:
        return self.swapped(arguments[self.state], arguments)

    def result(self, output: Tensor, final: Tensor | None, arguments: Arguments) -> Any:
        return output, self.swapped(final, arguments)


def _key_size(arguments: Arguments) -> int:
    """Return K, the width of the queries, which are the kernel's first argument."""
    return next(iter(arguments.values())).shape[-1]


class Mamba2State(NamedTuple):
    """This passes the state of Mamba-2, whose transition is one number for each head and whose offset is one product.

    So the map is found first, and the kernel then runs from the right state. The fields name arguments.
    """

    values: str
    state: str = "initial_states"
    final: str = "return_final_states"

    def cost(self, arguments: Arguments) -> PassingCost:
        size = arguments[self.values].shape[-1] * arguments["B"].shape[-1]
        return PassingCost(size + 1, 2 * size, 6 * size)

    def state_map(self, kernel: LocalKernel, arguments: Arguments) -> StateMap:
        x, keys, exact = arguments[self.values], arguments["B"], accumulation_dtype(arguments[self.values].dtype)
        step = arguments["dt"].to(exact)
        step = step if arguments["dt_bias"] is None else step + arguments["dt_bias"]
        step = (F.softplus(step) if arguments["dt_softplus"] else step).clamp(*arguments["dt_limit"])
        log_decay = step * arguments["A"]
        # Summed from the end, since the total minus a running sum would cancel for the tokens that matter most.
        to_end = F.pad(log_decay, (0, 0, 0, 1)).flip(TIME).cumsum(TIME).flip(TIME).exp()
        dtype = x.dtype if x.dtype is torch.bfloat16 else exact  # a state may be too large for float16
        weighted = x * (step * to_end[:, 1:]).to(dtype)[..., None]
        with torch.autocast(x.device.type, enabled=False):
            offset = torch.einsum("btghp,btgn->bghpn", weighted.unflatten(2, (keys.shape[2], -1)), keys.to(dtype))

        def output(entering: Tensor) -> Tensor:
            return kernel(**{self.state: entering, self.final: False})

        return StateMap(to_end[:, 0, :, None, None], offset.flatten(1, 2).to(exact), output)

    def start(self, arguments: Arguments) -> Tensor | None:
        return arguments[self.state]

    def result(self, output: Tensor, final: Tensor | None, arguments: Arguments) -> Any:
        return output if final is None else (output, final)


StatePassing = MatrixState | Mamba2State


def pass_states(
    kernel: LocalKernel, arguments: Arguments, dims: Mapping[str, tuple[int | None, int | None]], passing: StatePassing
) -> Any:
    """Compute the kernel's result by passing states. `dims` has the batch dim and the time dim of each tensor."""
    lead = arguments[passing.values]
    pieces = _enter(lead, [arguments[name] for name in dims], list(dims.values()))
    local = dict(zip(dims, pieces, strict=True))
    arguments = {**arguments, **local}
    like = set_deferral_layout(None)  # the kernel needs memory, so nothing that it makes is deferred
    try:
        state_map = passing.state_map(lambda **changes: kernel(**{**local, **changes}), arguments)
        finish = bool(arguments[passing.final])
        entering, *final = _share_maps(lead, state_map.transition, state_map.offset, passing.start(arguments), finish)
        return passing.result(_leave(lead, state_map.output(entering)), final[0] if final else None, arguments)
    except Exception as error:
        if not torch.compiler.is_compiling():  # the peers may be waiting for this rank's map
            share_error(lead._spec.layout.mesh, error)
        raise
    finally:
        set_deferral_layout(like)


def _work_layout(lead: ShardTensor) -> Layout:
    return in_ranges(lead._spec.layout, lead.shape, (BATCH, TIME))


def _layout_with_dims(work: Layout, batch: int | None, time: int | None) -> Layout:
    """Return the layout of a tensor that has the batch and the time along these dims, if at all."""
    dims = batch, time
    return work.with_splits(split.at(dim) for split in work.splits if (dim := dims[split.dim]) is not None)


@graph_call
def _enter(lead: ShardTensor, tensors: list[Tensor], dims: list[tuple[int | None, int | None]]) -> list[Tensor]:
    """Return this rank's pieces. An empty one gets a row of zeros, since kernels refuse empty tensors."""
    work = _work_layout(lead)
    for x, (_, time) in zip(tensors, dims, strict=True):
        if time is not None and guard_or_false(x.shape[time] != lead.shape[TIME]):
            raise refusal(f"A scan got {lead!r} and a tensor of shape {tuple(x.shape)}. Give them the same length.")
    layouts = [_layout_with_dims(work, *pair) for pair in dims]
    return [
        never_empty(shared_piece(x, layout, work), layout, layout.split_dims, 0)
        for x, layout in zip(tensors, layouts, strict=True)
    ]


@graph_call
def _share_maps(
    lead: ShardTensor, transition: Tensor, offset: Tensor, start: Tensor | None, finish: bool
) -> list[Tensor]:
    """All-gather the maps. Return the state that enters this rank's piece and, with `finish`, the final state."""
    work = _work_layout(lead)
    mesh, (time,) = work.mesh, work.on(TIME)
    batch, own = work.local_shape(lead.shape)[BATCH], mesh.index(time.axes)
    if guard_or_false(time.size(mesh) == 0):  # the padding must change nothing, and still take part in backward
        never = offset.new_zeros((), dtype=torch.bool)
        identity = torch.eye(transition.shape[-1], dtype=transition.dtype, device=transition.device)
        transition, offset = transition.where(never, identity), offset.where(never, 0)

    sizes = [transition[0, 0].numel(), offset[0, 0].numel()]
    message = torch.cat([transition.flatten(2), offset.flatten(2)], 2)[None, :batch]
    everywhere = _layout_with_dims(work, 1, None)
    rows = everywhere.with_splits([Split(0, time.axes, (1,) * mesh.count(time.axes)), *everywhere.splits])
    maps = shared_piece(_joined(message, rows, rows), everywhere, rows)
    transitions, offsets = never_empty(maps, everywhere, [1], 0).split(sizes, -1)
    transitions, offsets = transitions.unflatten(-1, transition.shape[2:]), offsets.unflatten(-1, offset.shape[2:])

    # These zeros depend on the maps, so that the first rank takes part in the backward of the all-gather too.
    states = [offsets[:0].sum(0) + (0 if start is None else start.to(offsets.dtype))]
    with torch.autocast(offset.device.type, enabled=False):
        for matrix, added in list(zip(transitions.unbind(), offsets.unbind(), strict=True))[: None if finish else own]:
            states.append(added + (matrix * states[-1] if matrix.shape[-1] == 1 else matrix @ states[-1]))
    if not finish:
        return [states[own]]
    copies = _layout_with_dims(work, 0, None)  # all ranks have the final state, and one of them takes its gradient
    return [states[own], _joined(states[-1][:batch], copies, copies.summed_over(time.axes))]


@graph_call
def _leave(lead: ShardTensor, output: Tensor) -> Tensor:
    work = _work_layout(lead)
    batch, time = work.local_shape(lead.shape)[:2]
    return _joined(output[:batch, :time], work, work)


def _joined(local: Tensor, layout: Layout, grad: Layout) -> Tensor:
    spec = dense_spec(layout.whole_shape(local.shape), None, local.dtype, layout, traced(local))
    return from_local(local, layout, grad, spec, not layout.splits)


CPU_OPERATIONS, DEVICE_OPERATIONS = 10, 500
"""A scan does this many arithmetic operations in the time that one byte takes to travel. Both are estimates."""
PASSING_FROM = 1
"""States are passed where exchanging heads would take at least this many times as long."""


class ScanHandler:
    """This is the handler of a recurrence. In `dims`, `b` is the batch, `t` the time, and `h` the heads or channels.

    The first result is the output, which gets the cuts of the input. The others are states. Those come back whole, so
    that the decoding steps which follow do not communicate. `passing` says how the kernel's states can be passed, if at
    all. `unless` lists arguments, such as the bounds of packed documents, with which they cannot. The other options are
    those of `rule`.
    """

    def __init__(self, dims: str, passing: StatePassing | None = None, unless: str = "", **options: Any) -> None:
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
        if self.passing is not None and self._should_pass_states(call, self.passing, arguments, tokens):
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
        result = call.with_arguments(**changes).run_with_rule(
            self.by_heads_alone if like.shape[batch] == 1 else self.by_heads
        )
        output, *states = leaves_of(result)
        rest = iter(_lay_out_results(like, output, states, batch))
        return map_leaves(lambda y, _: next(rest), result)

    def _dim(self, name: str, label: str) -> int | None:
        return self.labels[name].index(label) if label in self.labels[name] else None

    def _heads(self, name: str, x: Tensor) -> int:
        dim = self._dim(name, "h")
        return 1 if dim is None else x.shape[dim]

    def _should_pass_states(
        self, call: KernelCall, passing: StatePassing, arguments: dict[str, Any], tokens: dict[str, Tensor]
    ) -> bool:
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


def register_scan(
    names: str, signature: str, dims: str, passing: StatePassing | None = None, unless: str = "", **options: Any
) -> None:
    """Register a recurrence, as `register_rule` does another kernel. `ScanHandler` explains the arguments."""
    register_handler(names, signature)(ScanHandler(dims, passing, unless, **options))


@graph_call
def _rows_if_cheaper(values: ShardTensor, tokens: list[Tensor], heads: list[int], *cost: int) -> Tensor:
    """Return one row if states are to be passed, or else none. Dynamo takes no bool from such a call, but a shape."""
    return torch.empty(int(_passing_is_cheaper(values, tokens, heads, PassingCost(*cost))), 0, device="cpu")


def _passing_is_cheaper(values: ShardTensor, tokens: list[Tensor], heads: list[int], cost: PassingCost) -> bool:
    """Compare both methods' time on the busiest rank, by global sizes. `heads` counts those of `tokens`."""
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
    """Return how often to repeat each group's keys, so that every rank gets a group if there are enough heads."""
    per_group = int(heads // groups)
    return next((n for n in range(1, per_group) if per_group % n == 0 and groups * n >= ranks), max(per_group, 1))


@graph_call
def _for_all_heads(x: Tensor, time: int, dim: int | None, heads: int) -> Tensor:
    """Prepare a tensor that several `heads` read for the exchange. If all do, it is small, and every rank gets it."""
    if type(x) is not ShardTensor:
        return x
    layout = x._spec.layout.reduced
    if dim is None or guard_or_false(x.shape[dim] == 1):
        return _reshard(x, layout.without(time))
    repeats = _repeats(x.shape[dim], heads, layout.mesh.count(axes_on(layout, [time, dim])))
    return x if repeats == 1 else x.repeat_interleave(repeats, dim)


@graph_call
def _lay_out_results(like: Tensor, output: Tensor, states: list[Tensor], batch: int) -> list[Tensor]:
    """Give the output the cuts of `like`, and make the states whole but for a split of the batch."""
    if type(like) is not ShardTensor:
        return [output, *states]
    layout = like._spec.layout.reduced
    fits = not any(guard_or_false(like.shape[dim] != output.shape[dim]) for dim in layout.split_dims)
    rows = layout.with_splits(s.at(0) for s in layout.on(batch) if not guard_or_false(s.extent == 1))
    return [_reshard(output, layout) if fits else output, *(_reshard(x, rows) for x in states)]


def _reshard(x: Tensor, layout: Layout) -> Tensor:
    return redistributed(x, layout) if layout.splits else whole(x)
