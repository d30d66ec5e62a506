"""The bodies of `shardwise.collectives`. Dynamo records each as one call, without reading it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardwise._comm.adjoint import as_term, exchange_rows, linear_move
from shardwise._comm.arguments import dim_problem, reduction_problem, require, sizes_from, sizes_problem
from shardwise._comm.collective_op import graph_call
from shardwise._comm.gather_sizes import Census
from shardwise._comm.groups import GRIDS, axis_of, grid_of, grid_of_group, group_with
from shardwise._comm.move import send
from shardwise._comm.refusal import refusal
from shardwise._comm.rows import as_rows, swap_counts
from shardwise._compat.dispatcher import applier, is_traced
from shardwise._sharding import Grid, Layout, Split
from shardwise._sharding.cuts import chunks, scaled
from shardwise._sharding.formulas import Sizes, total_of
from shardwise._sharding.sizes import holds

Members = tuple[str, tuple[int, ...]]
"""A grid's key and some of its axes."""


@torch.compiler.assume_constant_result
def members_of_mesh(mesh: DeviceMesh, dim: int | str | None) -> Members:
    grid = grid_of(mesh)
    return grid.key, grid.axes if dim is None else (axis_of(grid, dim),)


@torch.compiler.assume_constant_result
def members_of_group(name: str) -> Members:
    return grid_of_group(name).key, (0,)


@torch.compiler.assume_constant_result
def members_of_ranks(ranks: Any) -> Members:
    if not isinstance(ranks, tuple) or not all(type(rank) is int for rank in ranks):
        raise refusal(f"A group is a mesh, (mesh, dim), a ProcessGroup or a list of ranks, but got {ranks!r}.")
    return grid_of_group(group_with(ranks), ranks).key, (0,)


def _open(caller: str, x: Tensor, members: Members) -> tuple[Grid, tuple[int, ...]]:
    if not isinstance(x, Tensor) or hasattr(x, "placements"):
        raise refusal(f"{caller} takes a plain tensor, but got a {type(x).__name__}. Pass its to_local().")
    return GRIDS[members[0]], members[1]


def _pending(caller: str, x: Tensor, op: str, grid: Grid, axes: tuple[int, ...]) -> Layout:
    require(reduction_problem(op, x.dtype), caller, x.shape)
    return Layout(grid, (), tuple((axis, op) for axis in axes))


@graph_call
def all_reduce(x: Tensor, op: str, members: Members) -> Tensor:
    grid, axes = _open("all_reduce", x, members)
    source = _pending("all_reduce", x, op, grid, axes)
    return linear_move(as_term(x, x.shape, source), x.shape, source, grid.whole, axes, False)


@graph_call
def reduce_scatter(x: Tensor, op: str, dim: int, members: Members, sizes: Sequence[int] | None) -> Tensor:
    grid, axes = _open("reduce_scatter", x, members)
    source, count = _pending("reduce_scatter", x, op, grid, axes), grid.count(axes)
    require(dim_problem(dim, x.ndim), "reduce_scatter", x.shape)
    sizes = chunks(x.shape[dim], count) if sizes is None else sizes_from(sizes, "sizes", count)
    if holds(total_of(sizes) != x.shape[dim]):
        require(f"The sizes {list(sizes)} must add up to its size in dim {dim}.", "reduce_scatter", x.shape)
    target = Layout(grid, (Split(dim % x.ndim, axes, sizes),))
    return linear_move(as_term(x, x.shape, source), x.shape, source, target, axes, False)


def _census(caller: str, x: Tensor, dim: int, members: Members, requires_grad: bool, problem: str = "") -> Census:
    grid, axes = _open(caller, x, members)
    problem = problem or dim_problem(dim, x.ndim)
    splits = () if problem else ((dim % x.ndim, axes),)
    return Census(caller, grid, axes, splits, f"dim={splits[0][0] if splits else dim}", requires_grad, problem)


@graph_call
def other_sizes(caller: str, x: Tensor, dim: int, members: Members, requires_grad: bool) -> Tensor:
    return _census(caller, x, dim, members, requires_grad).take(x)


def _all_sizes(caller: str, x: Tensor, dim: int, members: Members, sizes: Any, others: list[int]) -> Sizes:
    grid, axes = _open(caller, x, members)
    require(dim_problem(dim, x.ndim), caller, x.shape)
    if isinstance(sizes, str):
        if sizes == "infer":
            return _census(caller, x, dim, members, False).sizes(x.shape, others)[0]
        if sizes != "equal":
            require(f'sizes is "infer", "equal" or a list, not {sizes!r}.', caller, x.shape)
        return scaled((1,) * grid.count(axes), x.shape[dim])
    sizes = sizes_from(sizes, "sizes", grid.count(axes))
    if holds(sizes[grid.index(axes)] != x.shape[dim]):
        problem = f"The sizes {list(sizes)} give rank {dist.get_rank()} another size in dim {dim}."
        require(f'{problem} Correct them, or pass sizes="infer".', caller, x.shape)
    return sizes  # type: ignore[no-any-return]


@graph_call
def all_gather(x: Tensor, dim: int, members: Members, sizes: Any, others: list[int]) -> Tensor:
    grid, axes = _open("all_gather", x, members)
    sizes = _all_sizes("all_gather", x, dim, members, sizes, others)
    shape = list(x.shape)
    shape[dim] = total_of(sizes)
    return linear_move(x, shape, Layout(grid, (Split(dim % x.ndim, axes, sizes),)), grid.whole, axes, False)


class _Broadcast(torch.autograd.Function):
    """A gather from one rank's piece, which is the only one with a row."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, source: Layout, axes: tuple[int, ...]) -> Tensor:
        ctx.source, ctx.axes = source, axes
        piece = x.unsqueeze(0)[: source.splits[0].size(source.grid)]
        return send(piece, (1, *x.shape), source, x.shape, source.grid.whole, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        terms = ctx.source.grid.whole.summed_over(ctx.axes)
        total = linear_move(grad.unsqueeze(0), (1, *grad.shape), terms, ctx.source, ctx.axes, True)
        return total.sum(0), None, None


_broadcast = applier(_Broadcast)


@graph_call
def broadcast(x: Tensor, src: int, members: Members) -> Tensor:
    grid, axes = _open("broadcast", x, members)
    count = grid.count(axes)
    if src not in range(count):
        require(f"src={src!r} is no rank of this group. Use one from 0 to {count - 1}.", "broadcast", x.shape)
    source = Layout(grid, (Split.one_row(axes, src, grid),))
    return _broadcast(x, source, axes)  # type: ignore[no-any-return]


def _rows_problem(x: Tensor, sizes: Sequence[int]) -> str:
    if x.ndim and holds(sum(sizes) != x.shape[0]):
        return f"send_sizes {list(sizes)} must add up to its {x.shape[0]} rows."
    return dim_problem(0, x.ndim)


@graph_call
def rows_coming(x: Tensor, members: Members, send_sizes: Sequence[int], requires_grad: bool) -> Tensor:
    grid, axes = _open("all_to_all", x, members)
    problem = sizes_problem(send_sizes, "send_sizes", grid.count(axes)) or _rows_problem(x, send_sizes)
    _census("all_to_all", x, 0, members, requires_grad, problem).take(x)
    if is_traced(x):
        require(problem, "all_to_all", x.shape)
    return swap_counts(x, grid, axes, sizes_from(send_sizes, "send_sizes"))


@graph_call
def all_to_all(x: Tensor, members: Members, sent: Sequence[int] | None, got: Sequence[int] | None) -> Tensor:
    grid, axes = _open("all_to_all", x, members)
    count = grid.count(axes)
    require(dim_problem(0, x.ndim), "all_to_all", x.shape)
    if sent is None:
        if holds(x.shape[0] % count != 0):
            require(f"Its rows do not divide among {count} ranks. Pass send_sizes.", "all_to_all", x.shape)
        sent = (x.shape[0] // count,) * count
    sent = sizes_from(sent, "send_sizes", count)
    require(_rows_problem(x, sent), "all_to_all", x.shape)
    got = sent if got is None else sizes_from(got, "recv_sizes", count)
    if holds(sent[grid.index(axes)] != got[grid.index(axes)]):
        problem = f"send_sizes {list(sent)} and recv_sizes {list(got)} must agree on this rank's own rows."
        require(problem, "all_to_all", x.shape)
    return exchange_rows(x, grid, axes, sent, got, False)  # type: ignore[no-any-return]


@graph_call
def permute(x: Tensor, destinations: Sequence[int], members: Members, sizes: Any, others: list[int]) -> Tensor:
    grid, axes = _open("permute", x, members)
    sizes = _all_sizes("permute", as_rows(x), 0, members, sizes, others)
    here, ranks = grid.index(axes), range(grid.count(axes))
    if sorted(sizes_from(destinations, "destinations")) != list(ranks):
        require(f"destinations {list(destinations)} must name each of {list(ranks)} once.", "permute", x.shape)
    sent = [as_rows(x).shape[0] if i == destinations[here] else 0 for i in ranks]
    got = [sizes[i] if destinations[i] == here else 0 for i in ranks]
    return exchange_rows(x, grid, axes, sent, got, False)  # type: ignore[no-any-return]
