"""A user's function on local pieces, with the gradients that one process would give."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from shardwise._comm.calls import graph_call
from shardwise._comm.halo import Halo, extend
from shardwise._comm.objects import from_all
from shardwise._comm.reduce import neutral
from shardwise._comm.refusal import refusal
from shardwise._job.batches import leaves_of, mapped
from shardwise._layout import Layout, Split
from shardwise._layout.halo import Reach
from shardwise._layout.sizes import always, equal, holds, most
from shardwise._ops.forms import shared_piece
from shardwise._ops.windows import in_ranges
from shardwise._tensor.bridge import assemble, layout_on, placed, traced
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.placements import placements_of
from shardwise._tensor.spec import dense_spec
from shardwise._torch.dispatcher import applier
from shardwise._torch.modules import weights_of
from shardwise._torch.worlds import world_store

EDGES = ("constant", "circular", "reflect", "replicate")
_FAILURE = "local_map cannot join the function's results."
Widths = int | tuple[tuple[int, int], ...]


def local_map(
    function: Callable[..., Any],
    *,
    halo: int | Mapping[int, int] = 0,
    edge: str = "constant",
    placements: Sequence[Placement] | None = None,
) -> Callable[..., Any]:
    """`function`, made to take ShardTensors and run on this rank's pieces.

    Results are joined as the first ShardTensor argument lies, or as `placements` says. `halo` adds so many rows
    on both sides of each split dim, or of the dims that it names; beyond the tensor they follow `edge`, a mode
    of `pad`. Plain tensors and modules among the arguments get the gradients of all ranks.
    """
    widths: Widths = tuple(halo.items()) if isinstance(halo, Mapping) else halo
    if edge not in EDGES or not all(type(n) is int and n >= 0 for n in _values(halo)):
        raise refusal(f"local_map got halo={halo!r} and edge={edge!r}. Give rows from 0 up, and one of {EDGES}.")
    owner = getattr(function, "__self__", function)

    def on_pieces(*args: Any, **kwargs: Any) -> Any:
        tensors = leaves_of((args, kwargs))
        lead = next((x for x in tensors if isinstance(x, ShardTensor)), None)
        if lead is None:
            if widths:
                raise refusal("local_map got no ShardTensor to put a halo round. Split an argument first.")
            return function(*args, **kwargs)
        modules = leaves_of((owner, args, kwargs), nn.Module)
        slots = [(weights_of(part), name) for m in modules for part in m.modules() for name in weights_of(part)]
        slots = [(table, name) for table, name in slots if table[name] is not None]
        weights = [table[name] for table, name in slots]
        pieces = _enter(lead, [*tensors, *weights], widths, edge)
        rest = iter(pieces)
        args, kwargs = mapped(lambda x, _: next(rest), (args, kwargs))
        try:
            _put(slots, pieces[len(tensors) :])
            result = function(*args, **kwargs)
        except Exception as error:
            if torch.compiler.is_compiling():
                raise
            raise _raised(lead, error) from error
        finally:
            _put(slots, weights)
        outputs = _leave(lead, leaves_of(result), pieces, widths, placements)
        if placements is not None:
            outputs = [_reduced(ShardTensor.from_local(y, lead.device_mesh, placements)) for y in outputs]
        rest = iter(outputs)
        return mapped(lambda y, _: next(rest), result)

    return on_pieces


def _raised(lead: ShardTensor, error: Exception) -> Exception:
    """The peers are waiting in `_leave` to hear how the function went."""
    return refusal(_agreed(_work(lead), f"The function raised {error!r}.", []))


def _agreed(work: Layout, problem: str, forms: list[Any]) -> str:
    """The same complaint on all ranks, if any has one, by one small collective."""
    heard = from_all(work.grid, (problem, forms)) if world_store() else [(problem, forms)]  # a plan has no peers
    problem = next((f"On rank {r}: {found}" for r, (found, _) in zip(work.grid.ranks, heard) if found), "")
    if not problem and any(theirs != forms for _, theirs in heard):
        problem = f"The ranks' results differ in dtype or along whole dims: {[theirs for _, theirs in heard]}."
    return problem and f"{_FAILURE} {problem}"


def _values(halo: Any) -> list[Any]:
    return list(halo.values()) if isinstance(halo, Mapping) else [halo]


def _put(slots: list[tuple[dict[str, Any], str]], weights: list[Tensor]) -> None:
    for (table, name), weight in zip(slots, weights, strict=True):
        table[name] = weight


def _work(lead: ShardTensor) -> Layout:
    return in_ranges(lead._spec.layout, lead.shape, range(lead.ndim))


def _margins(lead: ShardTensor, widths: Widths) -> dict[int, int]:
    pairs = [(split.dim, widths) for split in _work(lead).splits] if isinstance(widths, int) else widths
    if any(not -lead.ndim <= dim < lead.ndim for dim, _ in pairs):
        raise refusal(f"local_map got halo={dict(pairs)} for {lead!r}. Name dims that it has.")
    return {dim % lead.ndim: n for dim, n in pairs if n}


@graph_call
def _enter(lead: ShardTensor, tensors: list[Tensor], widths: Widths, edge: str) -> list[Tensor]:
    """Tensors with the split dims of `lead` get its cuts, and the halo."""
    work, margins = _work(lead), _margins(lead, widths)
    dims = [split.dim for split in work.splits]

    def piece_of(x: Tensor) -> Tensor:
        layout = layout_on(work.grid, x).settled
        if layout.split_axes - work.split_axes:
            raise refusal(
                f"local_map got {x!r}, which is split over mesh dims that do not split {lead!r}. Put it first."
            )
        alike = [split.dim for split in layout.splits] == dims and equal(
            *([t.shape[d] for d in dims] for t in (x, lead))
        )
        local = shared_piece(x, work if alike else layout, work)
        if not (alike and margins and type(x) is ShardTensor):
            return local
        if edge == "reflect" and any(holds(n >= x.shape[dim]) for dim, n in margins.items()):
            raise refusal(f"local_map cannot reflect halo={margins} off {x!r}. Make it narrower than the tensor.")
        splits = {dim: work.plain_split(dim) or Split(dim, (), (x.shape[dim],)) for dim in margins}
        reaches = [Reach(splits[dim], splits[dim], -n, n, edge=edge) for dim, n in margins.items()]
        return extend(local, Halo(work.grid, reaches, local.shape), None)  # type: ignore[no-any-return]

    pieces, wanted = list(map(piece_of, tensors)), work.local_shape(lead.shape)
    for rows in [wanted[dim] for dim in dims if dim in margins and not always(wanted[dim] > 0)]:
        # The gradients of a dummy row must be zero, even where the function makes them 0 * inf.
        pieces = [_gated(x, rows) if x.requires_grad else x for x in pieces]
    return pieces


def _gated(x: Tensor, rows: int) -> Tensor:
    return torch.where(x.new_ones(rows, dtype=torch.bool).any(), x, x.detach())


@graph_call
def _leave(
    lead: ShardTensor, outputs: list[Tensor], pieces: list[Tensor], widths: Widths, placements: Any
) -> list[Tensor]:
    """Without `placements`, the results are joined here, with the cuts of `lead`."""
    work, problems = _work(lead), [_stray_weight(outputs, pieces)]
    wanted, margins = work.local_shape(lead.shape), _margins(lead, widths)
    if placements is None:
        outputs = [_cropped(y, wanted, margins) for y in outputs]
        problems += [_misfit(y, wanted, work) for y in outputs]
    elif any(type(p) is Replicate and axis in work.split_axes for axis, p in enumerate(placements)):
        problems.append(f"{placements} has Replicate() where the ranks' pieces differ. Use Shard(dim) or Partial(op).")
    elif margins:
        outputs = [_without_dummy(y, wanted, margins, work, placements) for y in outputs]
    problem = next(filter(None, problems), "")
    if traced(lead):
        problem = problem and f"{_FAILURE} {problem}"
    else:
        dims = [split.dim for split in work.splits]
        forms = [(y.dtype, [n for d, n in enumerate(y.shape) if d not in dims and placements is None]) for y in outputs]
        problem = _agreed(work, problem, forms)
    if problem:
        raise refusal(problem)
    tracked = [x for x in pieces if x.requires_grad]
    if tracked and outputs and torch.is_grad_enabled():
        outputs = list(_tie(len(outputs), not traced(lead), *outputs, *tracked))
    return outputs if placements is not None else [_joined(y, work) for y in outputs]


def _cropped(y: Tensor, wanted: Sequence[int], margins: dict[int, int]) -> Tensor:
    """The function may keep the halo's rows or use them up. An empty piece had one dummy row."""
    for dim, n in margins.items():
        if dim < y.ndim and holds(y.shape[dim] == most(wanted[dim], 1) + 2 * n):
            y = y.narrow(dim, n, wanted[dim])
        elif dim < y.ndim and holds(wanted[dim] == 0) and holds(y.shape[dim] == 1):
            y = y.narrow(dim, 0, 0)
    return y


def _without_dummy(y: Tensor, wanted: Sequence[int], margins: dict[int, int], work: Layout, placements: Any) -> Tensor:
    """What the function made of an empty piece's dummy row adds no rows, and nothing to a reduction."""
    axes = [axis for s in work.splits if s.dim in margins and holds(wanted[s.dim] == 0) for axis in s.axes]
    for placement in [p for axis, p in enumerate(placements) if axis in axes]:
        if isinstance(placement, Shard) and -y.ndim <= placement.dim < y.ndim:
            y = y.narrow(placement.dim, 0, 0)
        elif isinstance(placement, Partial):
            y = y.masked_fill(y.new_ones((), dtype=torch.bool), neutral(y.dtype, placement.reduce_op))
    return y


def _misfit(y: Tensor, wanted: Sequence[int], work: Layout) -> str:
    if all(split.dim < y.ndim and not holds(y.shape[split.dim] != wanted[split.dim]) for split in work.splits):
        return ""
    return (
        f"One has shape {tuple(y.shape)}, which lacks the rows of the piece {tuple(wanted)} in {placements_of(work)}. "
        "Pass placements=[Shard(dim)] for other sizes, or [Partial()] for terms of a sum."
    )


def _stray_weight(outputs: list[Tensor], pieces: list[Tensor]) -> str:
    """A weight that the function closes over would get this rank's part of its gradient only."""
    seen: set[Any] = {None, *(x.grad_fn for x in pieces)}
    nodes: list[Any] = [torch.autograd.graph.get_gradient_edge(y).node for y in outputs if y.requires_grad]
    while nodes and torch.is_grad_enabled():
        if (node := nodes.pop()) not in seen:
            if hasattr(node, "variable"):
                return (
                    f"They depend on a tensor of shape {tuple(node.variable.shape)} that needs a gradient but is no "
                    "argument. Pass it, or its module, as one."
                )
            if node.name() == "CheckpointFunctionBackward":
                return "A reentrant checkpoint in the function hides its weights. Pass use_reentrant=False."
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
    return ""


def _joined(y: Tensor, work: Layout) -> Tensor:
    shape = tuple(work.on(dim)[0].total if work.on(dim) else n for dim, n in enumerate(y.shape))
    return assemble(y, work, work, dense_spec(shape, None, y.dtype, work, traced(y)))  # type: ignore[no-any-return]


@graph_call
def _reduced(y: ShardTensor) -> Tensor:
    layout = y._spec.layout
    return y if not layout.pending else placed(y, layout.settled) if layout.splits else y.full_tensor()


class _Tie(Function):
    """Makes every result depend on every input, so that a rank which ignored one still joins its backward.

    It saves a tensor so that, under activation checkpointing, all ranks recompute, and as far as here.
    """

    @staticmethod
    def forward(ctx: Any, count: int, eager: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        if eager:
            ctx.save_for_backward(tensors[0].new_empty(0))
        ctx.others = len(tensors) - count
        return tuple(y.detach() for y in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        _ = ctx.saved_tensors
        return None, None, *grads, *[None] * ctx.others


_tie = applier(_Tie)
