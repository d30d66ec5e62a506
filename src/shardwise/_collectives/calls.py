"""The bodies of `shardwise.collectives`. Dynamo records each as one call, without reading it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardwise._collectives.adjoint import as_partial_sum, exchange_rows, linear_move
from shardwise._collectives.arguments import dim_problem, reduction_problem, require, sizes_from, sizes_problem
from shardwise._collectives.gather_sizes import SizeGather
from shardwise._collectives.move import send
from shardwise._collectives.rows import as_rows, swap_counts
from shardwise._comm.groups import MESHES, axis_of, group_with, mesh_info_of, mesh_of_group
from shardwise._graph.library import graph_call
from shardwise._layout import Layout, MeshInfo, Split
from shardwise._layout.cuts import chunks, scaled
from shardwise._layout.formulas import Sizes, total_of
from shardwise._layout.sizes import guard_or_false
from shardwise._refusal import refusal
from shardwise._torch.functions import make_apply
from shardwise._torch.tracing import is_traced

Members = tuple[str, tuple[int, ...]]
"""A group of ranks is given by a mesh's key and some of its axes, which are constants for Dynamo."""


@torch.compiler.assume_constant_result
def members_of_mesh(device_mesh: DeviceMesh, dim: int | str | None) -> Members:
    mesh = mesh_info_of(device_mesh)
    return mesh.key, mesh.axes if dim is None else (axis_of(mesh, dim),)


@torch.compiler.assume_constant_result
def members_of_group(name: str) -> Members:
    return mesh_of_group(name).key, (0,)


@torch.compiler.assume_constant_result
def members_of_ranks(ranks: Any) -> Members:
    if not isinstance(ranks, tuple) or not all(type(rank) is int for rank in ranks):
        raise refusal(f"A group is a mesh, (mesh, dim), a ProcessGroup or a list of ranks, but got {ranks!r}.")
    return mesh_of_group(group_with(ranks), ranks).key, (0,)


def _mesh_and_axes(caller: str, x: Tensor, members: Members) -> tuple[MeshInfo, tuple[int, ...]]:
    if not isinstance(x, Tensor) or hasattr(x, "placements"):
        raise refusal(f"{caller} takes a plain tensor, but got a {type(x).__name__}. Pass its to_local().")
    return MESHES[members[0]], members[1]


def _partial_layout(caller: str, x: Tensor, op: str, mesh: MeshInfo, axes: tuple[int, ...]) -> Layout:
    require(reduction_problem(op, x.dtype), caller, x.shape)
    return Layout(mesh, (), tuple((axis, op) for axis in axes))


@graph_call
def all_reduce(x: Tensor, op: str, members: Members) -> Tensor:
    mesh, axes = _mesh_and_axes("all_reduce", x, members)
    source = _partial_layout("all_reduce", x, op, mesh, axes)
    return linear_move(as_partial_sum(x, x.shape, source), x.shape, source, mesh.whole, axes, False)


@graph_call
def reduce_scatter(x: Tensor, op: str, dim: int, members: Members, sizes: Sequence[int] | None) -> Tensor:
    mesh, axes = _mesh_and_axes("reduce_scatter", x, members)
    source, count = _partial_layout("reduce_scatter", x, op, mesh, axes), mesh.count(axes)
    require(dim_problem(dim, x.ndim), "reduce_scatter", x.shape)
    sizes = chunks(x.shape[dim], count) if sizes is None else sizes_from(sizes, "sizes", count)
    if guard_or_false(total_of(sizes) != x.shape[dim]):
        require(f"The sizes {list(sizes)} must add up to its size in dim {dim}.", "reduce_scatter", x.shape)
    target = Layout(mesh, (Split(dim % x.ndim, axes, sizes),))
    return linear_move(as_partial_sum(x, x.shape, source), x.shape, source, target, axes, False)


def _size_gather(
    caller: str, x: Tensor, dim: int, members: Members, requires_grad: bool, problem: str = ""
) -> SizeGather:
    mesh, axes = _mesh_and_axes(caller, x, members)
    problem = problem or dim_problem(dim, x.ndim)
    splits = () if problem else ((dim % x.ndim, axes),)
    return SizeGather(caller, mesh, axes, splits, f"dim={splits[0][0] if splits else dim}", requires_grad, problem)


@graph_call
def other_sizes(caller: str, x: Tensor, dim: int, members: Members, requires_grad: bool) -> Tensor:
    """Gather the sizes of the ranks' pieces along `dim`, in the form that `SizeGather.sizes` takes."""
    return _size_gather(caller, x, dim, members, requires_grad).take(x)


def _all_sizes(caller: str, x: Tensor, dim: int, members: Members, sizes: Any, others: list[int]) -> Sizes:
    """Return each rank's size along `dim`, from the user's `sizes` and the result of `other_sizes`."""
    mesh, axes = _mesh_and_axes(caller, x, members)
    require(dim_problem(dim, x.ndim), caller, x.shape)
    if isinstance(sizes, str):
        if sizes == "infer":
            return _size_gather(caller, x, dim, members, False).sizes(x.shape, others)[0]
        if sizes != "equal":
            require(f'sizes is "infer", "equal" or a list, not {sizes!r}.', caller, x.shape)
        return scaled((1,) * mesh.count(axes), x.shape[dim])
    sizes = sizes_from(sizes, "sizes", mesh.count(axes))
    if guard_or_false(sizes[mesh.index(axes)] != x.shape[dim]):
        problem = f"The sizes {list(sizes)} give rank {dist.get_rank()} another size in dim {dim}."
        require(f'{problem} Correct them, or pass sizes="infer".', caller, x.shape)
    return sizes


@graph_call
def all_gather(x: Tensor, dim: int, members: Members, sizes: Any, others: list[int]) -> Tensor:
    mesh, axes = _mesh_and_axes("all_gather", x, members)
    sizes = _all_sizes("all_gather", x, dim, members, sizes, others)
    shape = list(x.shape)
    shape[dim] = total_of(sizes)
    return linear_move(x, shape, Layout(mesh, (Split(dim % x.ndim, axes, sizes),)), mesh.whole, axes, False)


class _Broadcast(torch.autograd.Function):
    """A broadcast, as an all-gather along a new dim in which only the source rank has a row."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, source: Layout, axes: tuple[int, ...]) -> Tensor:
        ctx.source, ctx.axes = source, axes
        piece = x.unsqueeze(0)[: source.splits[0].size(source.mesh)]
        return send(piece, (1, *x.shape), source, x.shape, source.mesh.whole, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        partial = ctx.source.mesh.whole.summed_over(ctx.axes)
        total = linear_move(grad.unsqueeze(0), (1, *grad.shape), partial, ctx.source, ctx.axes, True)
        return total.sum(0), None, None


_broadcast = make_apply(_Broadcast)


@graph_call
def broadcast(x: Tensor, src: int, members: Members) -> Tensor:
    mesh, axes = _mesh_and_axes("broadcast", x, members)
    count = mesh.count(axes)
    if src not in range(count):
        require(f"src={src!r} is no rank of this group. Use one from 0 to {count - 1}.", "broadcast", x.shape)
    source = Layout(mesh, (Split.one_row(axes, src, mesh),))
    return _broadcast(x, source, axes)


def _rows_problem(x: Tensor, sizes: Sequence[int]) -> str:
    if x.ndim and guard_or_false(sum(sizes) != x.shape[0]):
        return f"send_sizes {list(sizes)} must add up to its {x.shape[0]} rows."
    return dim_problem(0, x.ndim)


@graph_call
def rows_coming(x: Tensor, members: Members, send_sizes: Sequence[int], requires_grad: bool) -> Tensor:
    """Check the ranks' arguments against each other, and return how many rows each will send to this one."""
    mesh, axes = _mesh_and_axes("all_to_all", x, members)
    problem = sizes_problem(send_sizes, "send_sizes", mesh.count(axes)) or _rows_problem(x, send_sizes)
    _size_gather("all_to_all", x, 0, members, requires_grad, problem).take(x)
    if is_traced(x):
        require(problem, "all_to_all", x.shape)
    return swap_counts(x, mesh, axes, sizes_from(send_sizes, "send_sizes"))


@graph_call
def all_to_all(x: Tensor, members: Members, sent: Sequence[int] | None, got: Sequence[int] | None) -> Tensor:
    mesh, axes = _mesh_and_axes("all_to_all", x, members)
    count = mesh.count(axes)
    require(dim_problem(0, x.ndim), "all_to_all", x.shape)
    if sent is None:
        if guard_or_false(x.shape[0] % count != 0):
            require(f"Its rows do not divide among {count} ranks. Pass send_sizes.", "all_to_all", x.shape)
        sent = (x.shape[0] // count,) * count
    sent = sizes_from(sent, "send_sizes", count)
    require(_rows_problem(x, sent), "all_to_all", x.shape)
    got = sent if got is None else sizes_from(got, "recv_sizes", count)
    if guard_or_false(sent[mesh.index(axes)] != got[mesh.index(axes)]):
        problem = f"send_sizes {list(sent)} and recv_sizes {list(got)} must agree on this rank's own rows."
        require(problem, "all_to_all", x.shape)
    return exchange_rows(x, mesh, axes, sent, got, False)


@graph_call
def permute(x: Tensor, destinations: Sequence[int], members: Members, sizes: Any, others: list[int]) -> Tensor:
    mesh, axes = _mesh_and_axes("permute", x, members)
    sizes = _all_sizes("permute", as_rows(x), 0, members, sizes, others)
    here, ranks = mesh.index(axes), range(mesh.count(axes))
    if sorted(sizes_from(destinations, "destinations")) != list(ranks):
        require(f"destinations {list(destinations)} must name each of {list(ranks)} once.", "permute", x.shape)
    sent = [as_rows(x).shape[0] if i == destinations[here] else 0 for i in ranks]
    got = [sizes[i] if destinations[i] == here else 0 for i in ranks]
    return exchange_rows(x, mesh, axes, sent, got, False)
