"""`shardwise.local_map` runs a user's function on local pieces, with the gradients that one process would give.

`_enter` takes the pieces of the arguments and weights, and the function runs on those. `_leave` then checks the
results, so that all ranks fail together, and joins them. The first ShardTensor argument, `lead`, decides how the work
is split.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.utils.weak import WeakIdKeyDictionary

from shardwise._collectives.halo import Halo, exchange_halo
from shardwise._comm.backend import all_gather_object
from shardwise._comm.reduce import neutral_element
from shardwise._dispatch.padding import with_masked_gradient
from shardwise._graph.library import graph_call
from shardwise._layout import Layout, Split
from shardwise._layout.arranging import in_ranges
from shardwise._layout.halo import HaloSpec
from shardwise._layout.sizes import equal, guard_or_false, statically_known_true, sym_max
from shardwise._ops.pieces import shared_piece
from shardwise._refusal import refusal
from shardwise._tensor.conversions import checked_from_local
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import from_local, layout_on, redistributed, traced
from shardwise._tensor.nests import leaves_of, map_leaves
from shardwise._tensor.piece_writes import WriteDetector, expose_piece
from shardwise._tensor.placements import mesh_key, placements_of
from shardwise._tensor.scope import SCOPE
from shardwise._tensor.spec import dense_spec
from shardwise._torch.distributed import world_store
from shardwise._torch.functions import make_apply
from shardwise._torch.state import storage_state
from shardwise._torch.tensors import storage_id, with_version

EDGES = ("constant", "circular", "reflect", "replicate")
NO_SPLIT_ARGUMENT = "local_map got no ShardTensor to put a halo round. Split an argument first."


def local_map(
    function: Callable[..., Any],
    *,
    halo: int | Mapping[int, int] = 0,
    edge: str = "constant",
    placements: Sequence[Placement] | None = None,
) -> Callable[..., Any]:
    """Return a function that takes ShardTensors, calls `function` on this rank's pieces, and joins the results.

    Plain tensors and modules among its arguments get the gradients of all ranks, and so does `function` itself if it is
    a module or a module's method. Buffers and random draws inside it are each rank's own.

    Args:
        function: The code to run on plain tensors. Its arguments and results may be nested.
        halo: The number of rows to add on both sides of each split dim, or a dict of such numbers by dim, split or not.
            `function` may use those rows up or keep them.
        edge: What the halo holds beyond the tensor's ends: zeros for "constant", or "circular", "reflect" or
            "replicate" as in `F.pad`.
        placements: The layout of all results, whose sizes are then inferred. `Partial` results are reduced. By default
            the results are split like the first ShardTensor argument.
    """
    widths: Widths = tuple(halo.items()) if isinstance(halo, Mapping) else halo
    rows = list(halo.values()) if isinstance(halo, Mapping) else [halo]
    if edge not in EDGES or not all(type(n) is int and n >= 0 for n in rows):
        raise refusal(f"local_map got halo={halo!r} and edge={edge!r}. Give rows from 0 up, and one of {EDGES}.")
    owner = getattr(function, "__self__", function)

    def on_pieces(*args: Any, **kwargs: Any) -> Any:
        tensors = leaves_of((args, kwargs))
        lead = next((x for x in tensors if isinstance(x, ShardTensor)), None)
        if lead is None:
            if widths:
                raise refusal(NO_SPLIT_ARGUMENT)
            return function(*args, **kwargs)
        modules = leaves_of((owner, args, kwargs), nn.Module)
        slots = [(part._parameters, name) for m in modules for part in m.modules() for name in part._parameters]
        slots = [(table, name) for table, name in slots if table[name] is not None]
        weights = [table[name] for table, name in slots]
        pieces = _enter(lead, [*tensors, *weights], widths, edge)
        rest = iter(pieces)
        args, kwargs = map_leaves(lambda x, _: next(rest), (args, kwargs))
        like = set_deferral_layout(None)  # work on pieces is never cut again, and may call kernels that need memory
        try:
            _set_weights(slots, pieces[len(tensors) :])
            result = function(*args, **kwargs)
        except Exception as error:
            if torch.compiler.is_compiling():
                raise
            raise _shared_failure(lead, error) from error
        finally:
            _set_weights(slots, weights)
            set_deferral_layout(like)
        outputs = _leave(lead, leaves_of(result), pieces, widths, placements)
        if placements is not None:
            outputs = [
                _reduce_partial(checked_from_local(y, mesh_key(lead.device_mesh), placements, "infer", None))
                for y in outputs
            ]
        rest = iter(outputs)
        return map_leaves(lambda y, _: next(rest), result)

    return on_pieces


def set_deferral_layout(like: Layout | None) -> Layout | None:
    """Set the layout that deferred tensors follow in a split model, and return the previous one.

    None turns deferring off, as code that needs real memory requires. This does nothing while compiling.
    """
    if not torch.compiler.is_compiling():
        like, SCOPE.like = SCOPE.like, like
    return like


def _set_weights(slots: list[tuple[dict[str, Any], str]], weights: list[Tensor]) -> None:
    for (table, name), weight in zip(slots, weights, strict=True):
        table[name] = weight


Widths = int | tuple[tuple[int, int], ...]
"""A halo is one width for all split dims, or pairs of a dim and its width."""
_READ_ONLY = WeakIdKeyDictionary()
"""This maps the pieces that the function must not write to, to their `WriteDetector`s."""


def work_layout(lead: ShardTensor) -> Layout:
    """Return the layout of the work: that of `lead`, with one contiguous range of each dim on each rank."""
    return in_ranges(lead._spec.layout, lead.shape, range(lead.ndim))


def _halo_widths(lead: ShardTensor, widths: Widths) -> dict[int, int]:
    """Return the halo's width along each dim that has one."""
    pairs = [(split.dim, widths) for split in work_layout(lead).splits] if isinstance(widths, int) else widths
    if any(not -lead.ndim <= dim < lead.ndim for dim, _ in pairs):
        raise refusal(f"local_map got halo={dict(pairs)} for {lead!r}. Name dims that it has.")
    return {dim % lead.ndim: n for dim, n in pairs if n}


@graph_call
def _enter(lead: ShardTensor, tensors: list[Tensor], widths: Widths, edge: str) -> list[Tensor]:
    """Return this rank's piece of each tensor. Those with the split dims of `lead` get its cuts, and the halo."""
    work, margins = work_layout(lead), _halo_widths(lead, widths)
    dims = work.split_dims

    def piece_of(x: Tensor) -> Tensor:
        layout = layout_on(work.mesh, x).reduced
        if layout.split_axes - work.split_axes:
            raise refusal(
                f"local_map got {x!r}, which is split over mesh dims that do not split {lead!r}. Put it first."
            )
        same_dims = [split.dim for split in layout.splits] == dims
        alike = same_dims and equal([x.shape[d] for d in dims], [lead.shape[d] for d in dims])
        local = shared_piece(x, work if alike else layout, work)
        if not (alike and margins and type(x) is ShardTensor):
            if type(x) is ShardTensor:
                expose_piece(x)
            return local
        if edge == "reflect" and any(guard_or_false(n >= x.shape[dim]) for dim, n in margins.items()):
            raise refusal(f"local_map cannot reflect halo={margins} off {x!r}. Make it narrower than the tensor.")
        splits = {dim: work.plain_split(dim) or Split(dim, (), (x.shape[dim],)) for dim in margins}
        halo_specs = [HaloSpec(splits[dim], splits[dim], -n, n, edge=edge) for dim, n in margins.items()]
        return exchange_halo(local, Halo(work.mesh, halo_specs, local.shape), None)

    pieces, wanted = list(map(piece_of, tensors)), work.local_shape(lead.shape)
    for rows in [wanted[dim] for dim in dims if dim in margins and not statically_known_true(wanted[dim] > 0)]:
        # The gradients of padding must be zero, even where the function makes them 0 * inf.
        pieces = [
            with_masked_gradient(x, x.new_ones(rows, dtype=torch.bool).any()) if x.requires_grad else x for x in pieces
        ]
    for i, (x, local) in enumerate(zip(tensors, pieces, strict=True)):
        is_copy = storage_id(local) != storage_id(x._local if type(x) is ShardTensor else x)
        if is_copy or (local.requires_grad and torch.is_grad_enabled()):
            pieces[i] = local = with_version(local)
            # A piece with a halo is a copy for any split, like the result of `F.pad`, so stencils skip the comparison.
            _READ_ONLY[local] = WriteDetector(local.detach(), by_value=is_copy and not margins)
    return pieces


def _find_written_input(pieces: list[Tensor]) -> str:
    """Return an error message if the function wrote to a piece that is a copy or has a history of its own."""
    for local in pieces:
        if local in _READ_ONLY and _READ_ONLY.pop(local).was_written():
            return (
                f"The function wrote to an input of shape {tuple(local.shape)} that needs a gradient, or that got a "
                "halo or other cuts. Write to a clone, and return that."
            )
    return ""


_FAILURE = "local_map cannot join the function's results."


@graph_call
def _leave(
    lead: ShardTensor, outputs: list[Tensor], pieces: list[Tensor], widths: Widths, placements: Any
) -> list[Tensor]:
    """Check the function's results on all ranks. Without `placements`, also join them, with the cuts of `lead`."""
    work, problems = work_layout(lead), [_find_written_input(pieces), find_stray_weight(outputs, pieces)]
    wanted, margins = work.local_shape(lead.shape), _halo_widths(lead, widths)
    if placements is None:
        outputs = [_cropped(y, wanted, margins) for y in outputs]
        problems += [_find_wrong_shape(y, wanted, work) for y in outputs]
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
        problem = _agree_on_problem(work, problem, forms)
    if problem:
        raise refusal(problem)
    tracked = [x for x in pieces if x.requires_grad]
    if tracked and outputs and torch.is_grad_enabled():
        # Autograd would not see that a write to such a result changes the argument too.
        inputs = set(map(storage_id, tracked))
        outputs = [y.clone() if storage_id(y) in inputs else y for y in outputs]
        outputs = tie_to_inputs(outputs, tracked, not traced(lead))
    return outputs if placements is not None else [_joined(y, work) for y in outputs]


@graph_call
def _reduce_partial(y: ShardTensor) -> Tensor:
    layout = y._spec.layout
    if not layout.partials:
        return y
    return redistributed(y, layout.reduced) if layout.splits else y.full_tensor()


def _shared_failure(lead: ShardTensor, error: Exception) -> Exception:
    """Tell the peers, which are waiting in `_leave`, that the function has raised. Return the error to raise."""
    return refusal(_agree_on_problem(work_layout(lead), f"The function raised {error!r}.", []))


def _agree_on_problem(work: Layout, problem: str, forms: list[Any]) -> str:
    """Return the same error message on all ranks if any has one, or else "". This takes one small collective."""
    heard = (
        all_gather_object(work.mesh, (problem, forms)) if world_store() else [(problem, forms)]
    )  # a plan has no peers
    problem = next((f"On rank {r}: {found}" for r, (found, _) in zip(work.mesh.ranks, heard) if found), "")
    if not problem and any(theirs != forms for _, theirs in heard):
        problem = f"The ranks' results differ in dtype or along whole dims: {[theirs for _, theirs in heard]}."
    return problem and f"{_FAILURE} {problem}"


def _cropped(y: Tensor, wanted: Sequence[int], margins: dict[int, int]) -> Tensor:
    """Crop the halo from a result, unless the function has used it up. An empty piece had one row of padding."""
    for dim, n in margins.items():
        if dim < y.ndim and guard_or_false(y.shape[dim] == sym_max(wanted[dim], 1) + 2 * n):
            y = y.narrow(dim, n, wanted[dim])
        elif dim < y.ndim and guard_or_false(wanted[dim] == 0) and guard_or_false(y.shape[dim] == 1):
            y = y.narrow(dim, 0, 0)
    return y


def _without_padding(
    y: Tensor, wanted: Sequence[int], margins: dict[int, int], work: Layout, placements: Any
) -> Tensor:
    """Discard what the function made of an empty piece's padding, so that it adds no rows and nothing to a sum."""
    axes = [axis for s in work.splits if s.dim in margins and guard_or_false(wanted[s.dim] == 0) for axis in s.axes]
    for placement in [p for axis, p in enumerate(placements) if axis in axes]:
        if isinstance(placement, Shard) and -y.ndim <= placement.dim < y.ndim:
            y = y.narrow(placement.dim, 0, 0)
        elif isinstance(placement, Partial):
            y = y.masked_fill(y.new_ones((), dtype=torch.bool), neutral_element(y.dtype, placement.reduce_op))
    return y


def _find_wrong_shape(y: Tensor, wanted: Sequence[int], work: Layout) -> str:
    """Return an error message if a result lacks the rows of this rank's piece."""
    if all(split.dim < y.ndim and not guard_or_false(y.shape[split.dim] != wanted[split.dim]) for split in work.splits):
        return ""
    return (
        f"One has shape {tuple(y.shape)}, which lacks the rows of the piece {tuple(wanted)} in {placements_of(work)}. "
        "Pass placements=[Shard(dim)] for other sizes, or [Partial()] for partial sums."
    )


def find_stray_weight(outputs: list[Tensor], pieces: list[Tensor]) -> str:
    """Return an error message if the results depend on a weight that is no argument.

    A weight that the function closes over would get only this rank's part of its gradient.
    """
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
        storage_state(x).has_plain_alias = True
    return x


class _Tie(Function):
    """This makes every result depend on every input, so that a rank which ignored one still joins its backward.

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


def tie_to_inputs(outputs: list[Tensor], inputs: list[Tensor], eager: bool) -> list[Tensor]:
    return list(_tie(len(outputs), eager, *outputs, *inputs))
