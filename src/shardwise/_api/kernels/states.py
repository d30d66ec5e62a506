"""Running a linear recurrence on pieces of the sequence, by passing states.

A piece maps the state that enters it to `transition * state + offset`. Each rank finds that map for its own piece, and
one all-gather shares the maps. Each rank then applies those before its own, which gives the state at its first token.
So no rank waits for another's scan, and backward is one reduce-scatter.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise._api.local_map.wrapper import replace_like
from shardwise._collectives.agreement import share_error
from shardwise._dispatch.padding import never_empty
from shardwise._graph.library import graph_call
from shardwise._layout import Layout, Split
from shardwise._layout.arranging import in_ranges
from shardwise._layout.sizes import guard_or_false
from shardwise._ops.pieces import accumulator, shared_piece
from shardwise._refusal import refusal
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import from_local, traced
from shardwise._tensor.spec import dense_spec

Arguments = Mapping[str, Any]
Kernel = Callable[..., Any]
"""The user's kernel on this rank's pieces. Its keyword arguments replace those of the call."""
BATCH, TIME = 0, 1
"""The dims of the values and of the output. A state has the batch first, and then the heads."""


class Effect(NamedTuple):
    """What one piece of the sequence does."""

    transition: Tensor
    """For each head, a matrix that multiplies the state from the left, or a number of shape (1, 1)."""
    offset: Tensor
    """The state that the piece leaves if it starts from zero."""
    output: Callable[[Tensor], Tensor]
    """Gives the piece's output from the state that enters it."""


class Cost(NamedTuple):
    """What passing states takes, for each head."""

    shared: int
    """The elements of a piece's map."""
    extra: int
    """The arithmetic operations for each token beyond those of the kernel itself."""
    own: int
    """Those of the kernel itself."""


class Columns(NamedTuple):
    """A kernel whose state is (batch, heads, K, V), and which treats each of the V columns alike and linearly.

    The delta rule and linear attention are of this kind, whatever their gates. The kernel runs once, with K more
    columns whose values are zero and whose initial state is the identity. In those columns, the final state is the
    transition, and the output says how each token reads the state that enters the piece. The fields name arguments.
    """

    values: str
    state: str = "initial_state"
    final: str = "output_final_state"
    transposed: str = ""
    """A flag with which the kernel's states are (batch, heads, V, K)."""

    def cost(self, arguments: Arguments) -> Cost:
        keys, values = _key_size(arguments), arguments[self.values].shape[-1]
        return Cost(keys * (keys + values), keys * (6 * keys + 2 * values), 6 * keys * values)

    def effect(self, kernel: Kernel, arguments: Arguments) -> Effect:
        values, keys = arguments[self.values], _key_size(arguments)
        batch, _, heads, width = values.shape
        identity = torch.eye(keys, dtype=accumulator(values.dtype), device=values.device)
        probe = self.swapped(F.pad(identity, (width, 0)), arguments).repeat(batch, heads, 1, 1)
        wide, state = kernel(**{self.values: F.pad(values, (0, keys)), self.state: probe, self.final: True})
        from_zero, reads = wide.split([width, keys], -1)
        offset, transition = self.swapped(state, arguments).split([width, keys], -1)

        def output(entering: Tensor) -> Tensor:
            return from_zero + torch.einsum("bthk,bhkv->bthv", reads, entering.to(reads.dtype))

        return Effect(transition, offset, output)

    def swapped(self, state: Any, arguments: Arguments) -> Any:
        """A state, if there is one, from the kernel's order of dims to (K, V), or back."""
        return state.mT.contiguous() if state is not None and arguments.get(self.transposed) else state

    def start(self, arguments: Arguments) -> Tensor | None:
        return self.swapped(arguments[self.state], arguments)

    def result(self, output: Tensor, final: Tensor | None, arguments: Arguments) -> Any:
        return output, self.swapped(final, arguments)


def _key_size(arguments: Arguments) -> int:
    """The kernel's first argument is its queries."""
    return next(iter(arguments.values())).shape[-1]


class Mamba2(NamedTuple):
    """The scan of Mamba-2. Its transition is one number for each head, and its offset is one matrix product.

    So the map is found first, and the kernel then runs from the right state. The fields name arguments.
    """

    values: str
    state: str = "initial_states"
    final: str = "return_final_states"

    def cost(self, arguments: Arguments) -> Cost:
        size = arguments[self.values].shape[-1] * arguments["B"].shape[-1]
        return Cost(size + 1, 2 * size, 6 * size)

    def effect(self, kernel: Kernel, arguments: Arguments) -> Effect:
        x, keys, exact = arguments[self.values], arguments["B"], accumulator(arguments[self.values].dtype)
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

        return Effect(to_end[:, 0, :, None, None], offset.flatten(1, 2).to(exact), output)

    def start(self, arguments: Arguments) -> Tensor | None:
        return arguments[self.state]

    def result(self, output: Tensor, final: Tensor | None, arguments: Arguments) -> Any:
        return output if final is None else (output, final)


Passing = Columns | Mamba2


def pass_states(
    kernel: Kernel, arguments: Arguments, dims: Mapping[str, tuple[int | None, int | None]], passing: Passing
) -> Any:
    """The kernel's result for split `arguments`. `dims` has the batch dim and the time dim of each tensor."""
    lead = arguments[passing.values]
    pieces = _enter(lead, [arguments[name] for name in dims], list(dims.values()))
    local = dict(zip(dims, pieces, strict=True))
    arguments = {**arguments, **local}
    like = replace_like(None)  # the kernel needs memory, so nothing that it makes is deferred
    try:
        effect = passing.effect(lambda **changes: kernel(**{**local, **changes}), arguments)
        finish = bool(arguments[passing.final])
        entering, *final = _share(lead, effect.transition, effect.offset, passing.start(arguments), finish)
        return passing.result(_leave(lead, effect.output(entering)), final[0] if final else None, arguments)
    except Exception as error:
        if not torch.compiler.is_compiling():  # the peers may be waiting for this rank's map
            share_error(lead._spec.layout.mesh, error)
        raise
    finally:
        replace_like(like)


def _work(lead: ShardTensor) -> Layout:
    return in_ranges(lead._spec.layout, lead.shape, (BATCH, TIME))


def _placed(work: Layout, batch: int | None, time: int | None) -> Layout:
    """The layout of a tensor that has the batch and the time along these dims, if at all."""
    dims = batch, time
    return work.with_splits(split.at(dim) for split in work.splits if (dim := dims[split.dim]) is not None)


@graph_call
def _enter(lead: ShardTensor, tensors: list[Tensor], dims: list[tuple[int | None, int | None]]) -> list[Tensor]:
    """This rank's pieces. An empty one gets a row of zeros, since kernels refuse empty tensors."""
    work = _work(lead)
    for x, (_, time) in zip(tensors, dims, strict=True):
        if time is not None and guard_or_false(x.shape[time] != lead.shape[TIME]):
            raise refusal(f"A scan got {lead!r} and a tensor of shape {tuple(x.shape)}. Give them the same length.")
    layouts = [_placed(work, *pair) for pair in dims]
    return [
        never_empty(shared_piece(x, layout, work), layout, layout.split_dims, 0)
        for x, layout in zip(tensors, layouts, strict=True)
    ]


@graph_call
def _share(lead: ShardTensor, transition: Tensor, offset: Tensor, start: Tensor | None, finish: bool) -> list[Tensor]:
    """The state that enters this rank's piece and, with `finish`, the one that leaves the sequence."""
    work = _work(lead)
    mesh, (time,) = work.mesh, work.on(TIME)
    batch, own = work.local_shape(lead.shape)[BATCH], mesh.index(time.axes)
    if guard_or_false(time.size(mesh) == 0):  # the padding must change nothing, and still take part in backward
        never = offset.new_zeros((), dtype=torch.bool)
        identity = torch.eye(transition.shape[-1], dtype=transition.dtype, device=transition.device)
        transition, offset = transition.where(never, identity), offset.where(never, 0)

    sizes = [transition[0, 0].numel(), offset[0, 0].numel()]
    message = torch.cat([transition.flatten(2), offset.flatten(2)], 2)[None, :batch]
    everywhere = _placed(work, 1, None)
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
    copies = _placed(work, 0, None)  # all ranks have the final state, and one of them takes its gradient
    return [states[own], _joined(states[-1][:batch], copies, copies.summed_over(time.axes))]


@graph_call
def _leave(lead: ShardTensor, output: Tensor) -> Tensor:
    work = _work(lead)
    batch, time = work.local_shape(lead.shape)[:2]
    return _joined(output[:batch, :time], work, work)


def _joined(local: Tensor, layout: Layout, grad: Layout) -> Tensor:
    spec = dense_spec(layout.whole_shape(local.shape), None, local.dtype, layout, traced(local))
    return from_local(local, layout, grad, spec, not layout.splits)
