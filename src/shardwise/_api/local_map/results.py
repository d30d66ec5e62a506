"""Checking the function's results, so that all ranks fail together, and joining them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.distributed.tensor import Partial, Replicate, Shard

from shardwise._api.local_map.arguments import Widths, margins_of, work_of, written_input
from shardwise._comm.backend import all_gather_object
from shardwise._comm.reduce import neutral_element
from shardwise._graph.library import graph_call
from shardwise._layout import Layout
from shardwise._layout.sizes import guard_or_false, sym_max
from shardwise._refusal import refusal
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import from_local, redistributed, traced
from shardwise._tensor.piece_writes import note_plain_alias
from shardwise._tensor.placements import placements_of
from shardwise._tensor.spec import dense_spec
from shardwise._torch.distributed import world_store
from shardwise._torch.functions import make_apply
from shardwise._torch.tensors import storage_id

_FAILURE = "local_map cannot join the function's results."


@graph_call
def leave(
    lead: ShardTensor, outputs: list[Tensor], pieces: list[Tensor], widths: Widths, placements: Any
) -> list[Tensor]:
    """Without `placements`, the results are joined here, with the cuts of `lead`."""
    work, problems = work_of(lead), [written_input(pieces), stray_weight(outputs, pieces)]
    wanted, margins = work.local_shape(lead.shape), margins_of(lead, widths)
    if placements is None:
        outputs = [_cropped(y, wanted, margins) for y in outputs]
        problems += [_misfit(y, wanted, work) for y in outputs]
    elif any(type(p) is Replicate and axis in work.split_axes for axis, p in enumerate(placements)):
        problems.append(f"{placements} has Replicate() where the ranks' pieces differ. Use Shard(dim) or Partial(op).")
    elif margins:
        outputs = [_without_padding(y, wanted, margins, work, placements) for y in outputs]
    problem = next(filter(None, problems), "")
    if traced(lead):
        problem = problem and f"{_FAILURE} {problem}"
    else:
        dims = work.split_dims
        forms = [(y.dtype, [n for d, n in enumerate(y.shape) if d not in dims and placements is None]) for y in outputs]
        problem = _agreed(work, problem, forms)
    if problem:
        raise refusal(problem)
    tracked = [x for x in pieces if x.requires_grad]
    if tracked and outputs and torch.is_grad_enabled():
        # Autograd would not see that a write to such a result changes the argument too.
        inputs = set(map(storage_id, tracked))
        outputs = [y.clone() if storage_id(y) in inputs else y for y in outputs]
        outputs = tied(outputs, tracked, not traced(lead))
    return outputs if placements is not None else [_joined(y, work) for y in outputs]


@graph_call
def reduced(y: ShardTensor) -> Tensor:
    layout = y._spec.layout
    if not layout.partials:
        return y
    return redistributed(y, layout.reduced) if layout.splits else y.full_tensor()


def raised(lead: ShardTensor, error: Exception) -> Exception:
    """The peers are waiting in `leave` to hear how the function went."""
    return refusal(_agreed(work_of(lead), f"The function raised {error!r}.", []))


def _agreed(work: Layout, problem: str, forms: list[Any]) -> str:
    """The same complaint on all ranks, if any has one, by one small collective."""
    heard = (
        all_gather_object(work.mesh, (problem, forms)) if world_store() else [(problem, forms)]
    )  # a plan has no peers
    problem = next((f"On rank {r}: {found}" for r, (found, _) in zip(work.mesh.ranks, heard) if found), "")
    if not problem and any(theirs != forms for _, theirs in heard):
        problem = f"The ranks' results differ in dtype or along whole dims: {[theirs for _, theirs in heard]}."
    return problem and f"{_FAILURE} {problem}"


def _cropped(y: Tensor, wanted: Sequence[int], margins: dict[int, int]) -> Tensor:
    """The function may keep the halo's rows or use them up. An empty piece had one row of padding."""
    for dim, n in margins.items():
        if dim < y.ndim and guard_or_false(y.shape[dim] == sym_max(wanted[dim], 1) + 2 * n):
            y = y.narrow(dim, n, wanted[dim])
        elif dim < y.ndim and guard_or_false(wanted[dim] == 0) and guard_or_false(y.shape[dim] == 1):
            y = y.narrow(dim, 0, 0)
    return y


def _without_padding(
    y: Tensor, wanted: Sequence[int], margins: dict[int, int], work: Layout, placements: Any
) -> Tensor:
    """What the function made of an empty piece's padding adds no rows, and nothing to a reduction."""
    axes = [axis for s in work.splits if s.dim in margins and guard_or_false(wanted[s.dim] == 0) for axis in s.axes]
    for placement in [p for axis, p in enumerate(placements) if axis in axes]:
        if isinstance(placement, Shard) and -y.ndim <= placement.dim < y.ndim:
            y = y.narrow(placement.dim, 0, 0)
        elif isinstance(placement, Partial):
            y = y.masked_fill(y.new_ones((), dtype=torch.bool), neutral_element(y.dtype, placement.reduce_op))
    return y


def _misfit(y: Tensor, wanted: Sequence[int], work: Layout) -> str:
    if all(split.dim < y.ndim and not guard_or_false(y.shape[split.dim] != wanted[split.dim]) for split in work.splits):
        return ""
    return (
        f"One has shape {tuple(y.shape)}, which lacks the rows of the piece {tuple(wanted)} in {placements_of(work)}. "
        "Pass placements=[Shard(dim)] for other sizes, or [Partial()] for terms of a sum."
    )


def stray_weight(outputs: list[Tensor], pieces: list[Tensor]) -> str:
    """A weight that the function closes over would get this rank's part of its gradient only."""
    seen: set[Any] = {None, *(x.grad_fn for x in pieces)}
    nodes: list[Any] = [y.grad_fn or torch.autograd.graph.get_gradient_edge(y).node for y in outputs if y.requires_grad]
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
    shape = work.whole_shape(y.shape)
    x: ShardTensor = from_local(y, work, work, dense_spec(shape, None, y.dtype, work, traced(y)))
    if not x.requires_grad:  # the function may have returned its input, or a buffer that it keeps
        note_plain_alias(x)
    return x


class _Tie(Function):
    """Makes every result depend on every input, so that a rank which ignored one still joins its backward.

    It saves a tensor so that, under activation checkpointing, all ranks recompute, and as far as here.
    """

    @staticmethod
    def forward(ctx: Any, count: int, eager: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        if eager:
            ctx.save_for_backward(tensors[0].new_empty(0))
        ctx.set_materialize_grads(False)  # a kernel may skip the work for a result that is only logged
        ctx.others = len(tensors) - count
        return tuple(y.detach() for y in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        _ = ctx.saved_tensors
        return None, None, *grads, *[None] * ctx.others


_tie = make_apply(_Tie)


def tied(outputs: list[Tensor], inputs: list[Tensor], eager: bool) -> list[Tensor]:
    return list(_tie(len(outputs), eager, *outputs, *inputs))
