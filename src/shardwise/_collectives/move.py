"""Takes this rank's piece from one layout to another, outside autograd.

`move` divides the change into local steps and collectives, and `send` makes one collective. Both plan once for each
pair of layouts.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import islice

import torch
from torch import Tensor

from shardwise._comm import reduce
from shardwise._comm.async_tensor import waited
from shardwise._comm.buffers import without_lazy_signs
from shardwise._comm.groups import MESHES, communicator_of
from shardwise._comm.observers import OBSERVERS
from shardwise._comm.reduce import reduce_stack, start_all_reduce
from shardwise._comm.reshard import start_reshard
from shardwise._comm.transfer import Transfer, finished
from shardwise._graph.collective_op import CollectiveOp, record_collective, result_of_transfer
from shardwise._layout import Layout, Shape, Split, StaticLayout
from shardwise._layout.layout import dims_of, only_cuts, same_splits
from shardwise._layout.route import plan_route
from shardwise._torch.checkpoints import in_selective_checkpoint, len_torch_dispatch_stack, outside_checkpoints
from shardwise._torch.tracing import is_traced

Step = Callable[[Tensor], Tensor]
Starter = Callable[[Tensor, bool], Transfer]
"""A starter begins a planned collective on a piece. Its flag says whether the piece may be overwritten at once."""


def move(
    x: Tensor, shape: Sequence[int], source: Layout, target: Layout, wait: bool = True, order: Shape = ()
) -> Tensor:
    """Return this rank's piece under `target` of a tensor of `shape`, given its piece `x` under `source`.

    The result may be `x` or a view of it. Without `wait`, an eager result that is still in flight is an `AsyncTensor`.
    If the caller has permuted the dims, `order` says how, so that the ranks can check that all have done so alike.
    """
    if source is target:
        return x
    x, lower = without_lazy_signs(x), _steps if is_traced(x) else _cached_steps
    for step in lower(tuple(shape), source, target, wait, order):
        x = step(x)
    return x


def _steps(shape: Shape, source: Layout, target: Layout, wait: bool, order: Shape) -> list[Step]:
    steps: list[Step] = []
    for split in source.splits:
        if _becomes_partial(split, source, target):
            # The piece, padded with zeros, is a partial sum of the whole.
            after = split.total - split.start(source.mesh) - split.size(source.mesh)
            margins = [0, 0] * (len(shape) - 1 - split.dim) + [split.start(source.mesh), after]
            steps.append(partial(torch.nn.functional.pad, pad=margins))
            partials = sorted((*source.partials, *((axis, "sum") for axis in split.axes)))
            source = Layout(source.mesh, source.off(split.dim), tuple(partials))
    deferred = [entry for entry in target.partials if entry not in source.partials]
    kept = tuple(entry for entry in target.partials if entry in source.partials)
    goal = target._replace(partials=kept)
    moves_pieces = not same_splits(source.splits, goal.splits)

    # A reduction that leaves the axis whole is an all-reduce. It goes where the pieces are smaller.
    # Two steps would wait in between, so a call that must not wait sends all partial values in one exchange.
    everywhere = {axis for axis, _ in set(source.partials) - set(kept)} - goal.split_axes
    if everywhere and moves_pieces and wait:
        if len(goal.split_axes) < len(source.split_axes):
            middle = source._replace(partials=tuple(e for e in source.partials if e[0] not in everywhere))
        else:
            middle = goal._replace(partials=tuple(e for e in source.partials if e[0] in everywhere or e in kept))
        steps += _steps(shape, source, middle, True, order)
        source, moves_pieces = middle, middle.splits is not goal.splits

    # Equal copies are their own average, minimum and maximum. Of a sum, one rank keeps the value.
    zeros = any(op == "sum" and target.mesh.coordinate[axis] for axis, op in deferred)
    if source.partials != kept or (moves_pieces and not only_cuts(source, goal)):
        steps.append(lambda x: send(x, shape, source, shape, goal, wait or zeros, order))
    elif moves_pieces:
        steps.append(_cutter([split for split in goal.splits if not source.on(split.dim)], goal, source.is_whole))
    return [*steps, torch.zeros_like] if zeros else steps


_cached_steps = lru_cache(maxsize=1024)(_steps)


def _becomes_partial(split: Split, source: Layout, target: Layout) -> bool:
    """Whether `split` turns into a partial sum along its axes, which needs no communication."""
    summed = all((axis, "sum") in target.partials for axis in split.axes)
    return summed and source.plain_split(split.dim) is split and all(op in ("sum", "avg") for _, op in source.partials)


def send(
    x: Tensor,
    shape: Sequence[int],
    source: Layout,
    new_shape: Sequence[int],
    target: Layout,
    wait: bool = True,
    order: Shape = (),
) -> Tensor:
    """Change the layout, and perhaps the shape, with at most one collective. The result is new and contiguous."""
    x = without_lazy_signs(x)
    if not is_traced(x):
        if len_torch_dispatch_stack() and in_selective_checkpoint():
            with outside_checkpoints():  # it would keep the buffers, which its second run would reduce once more
                return send(x, shape, source, new_shape, target, wait, order)
        transfer = _starter(tuple(shape), source, tuple(new_shape), target, order)(waited(x), not wait)
        return transfer.wait() if wait else result_of_transfer(transfer, x, target.local_shape(new_shape), wait)
    static = (len(shape), source.static, len(new_shape), target.static, order)
    numbers = [*shape, *source.flat_sizes, *new_shape, *target.flat_sizes]
    return record_collective(
        "move", CollectiveOp(partial(_start_in_graph, static)), x, numbers, target.local_shape(new_shape)
    )


def _start_in_graph(
    static: tuple[int, StaticLayout, int, StaticLayout, Shape], x: Tensor, numbers: list[int]
) -> Transfer:
    return _starter_from_sizes(*static, *numbers)(x, False)


@lru_cache(maxsize=1024)
def _starter_from_sizes(
    ndim: int, source: StaticLayout, new_ndim: int, target: StaticLayout, order: Shape, *numbers: int
) -> Starter:
    mesh, rest = MESHES[source.mesh], iter(numbers)
    return _starter(
        tuple(islice(rest, ndim)),
        source.unflatten(mesh, rest),
        tuple(islice(rest, new_ndim)),
        target.unflatten(mesh, rest),
        order,
    )


@lru_cache(maxsize=256)
def _starter(shape: Shape, source: Layout, new_shape: Shape, target: Layout, order: Shape) -> Starter:
    """Plan the collective of `send`: a reshard, an all-reduce, or an exchange followed by a local reduction."""
    mesh, local_shape = source.mesh, target.local_shape(new_shape)
    if 0 in shape:
        return lambda x, snapshot: finished(x.new_empty(local_shape))
    route = plan_route(shape, source, new_shape, target)
    reduced = [entry for entry in source.partials if entry not in target.partials]
    (old, before), (new, after) = _in_words(shape, source, order), _in_words(new_shape, target, order)
    layouts = f"from {old} {before} to {after}"
    if not reduced:
        label = _kind_of(shape, source, new_shape, target), str(new), layouts
        return lambda x, snapshot: start_reshard(x, route, mesh, local_shape, snapshot, label)

    op = "sum" if reduced[0][1] == "avg" else reduced[0][1]
    divisor = mesh.count(axis for axis, kind in reduced if kind == "avg")
    stack = route.target_shape[0]
    all_reduce = bool(route.axes) and (shape, source.splits) == (new_shape, target.splits)
    traffic = math.prod(local_shape) * (stack - 1)
    kind = "reduce-scatter" if target.split_axes - source.split_axes else "all-reduce"
    label = kind, f"{reduced[0][1]} of {old}", layouts

    def start(x: Tensor, snapshot: bool) -> Transfer:
        if all_reduce and not (x.is_cpu and traffic * x.itemsize <= reduce.STACKED_BYTES):
            return start_all_reduce(x, op, divisor, communicator_of(mesh, route.axes, x.device), label)
        stacking = start_reshard(x, route, mesh, (stack, *local_shape), snapshot, label)
        return stacking.then(lambda stacked: reduce_stack(stacked, op, divisor))

    return start


def _in_words(shape: Shape, layout: Layout, order: Shape) -> tuple[Shape, str]:
    """Return, for a label, the shape before it was permuted and the layout in words.

    Where a dim of size 1 lies in memory makes no difference to it.
    """
    dims = order or range(len(shape))
    splits = [f"dim {dims[s.dim]} in {f'{s.outer} x ' * (s.outer != 1)}{list(s.sizes)}" for s in layout.splits]
    words = f"split on {' and '.join(sorted(splits))}" if splits else "whole"
    if (longer := [dim for dim, n in zip(dims, shape, strict=True) if n != 1]) != sorted(longer):
        words += f" with dims {tuple(longer)} in memory"
    return tuple(n for _, n in sorted(zip(dims, shape, strict=True))), words


def _kind_of(shape: Shape, source: Layout, new_shape: Shape, target: Layout) -> str:
    if not source.split_axes - target.split_axes:
        return "reshard"
    return "broadcast" if shape == (1, *new_shape) and source.on(0) else "all-gather"


def _cutter(splits: list[Split], layout: Layout, from_copies: bool) -> Step:
    """Return the step that takes this rank's rows along `splits` from a tensor that has all of them."""
    mesh = layout.mesh
    cuts = [
        (dim, layout.plain_split(dim), [(s, s.start(mesh), s.size(mesh)) for s in layout.on(dim)])
        for dim in dims_of(splits)
    ]

    def cut(x: Tensor) -> Tensor:
        for observer in OBSERVERS if from_copies else ():
            observer.on_cut(x, mesh)
        for dim, plain, factors in cuts:
            if plain:
                x = _rows(x, dim, *factors[0][1:])
                continue
            x = x.unflatten(dim, [n for split, _, _ in factors for n in (split.outer, split.total)])
            for i, (_, start, size) in enumerate(factors):
                x = _rows(x, dim + 2 * i + 1, start, size)
            x = x.flatten(dim, dim + 2 * len(factors) - 1)
        return x

    return cut


def _rows(x: Tensor, dim: int, start: int, size: int) -> Tensor:
    if type(start) is type(size) is type(x.shape[dim]) is int:
        return x.narrow(dim, start, size)
    # With symbolic bounds a slice guards on them, or gets a size of its own. Inductor fuses this as well.
    return x.index_select(dim, torch.arange(size, device=x.device) + start)
