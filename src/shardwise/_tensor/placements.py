"""Translating between layouts and what users write: torch's placements, explicit sizes, and `dim` arguments."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from shardwise._collectives.arguments import dim_problem, reduction_problem, require, sizes_from
from shardwise._comm.groups import axis_of, mesh_info_of
from shardwise._layout import Layout, MeshInfo, Split
from shardwise._layout.cuts import subdivided
from shardwise._layout.formulas import Sizes
from shardwise._layout.sizes import cuts_of, guard_or_false, sizes_between
from shardwise._refusal import refusal
from shardwise._torch.distributed import StridedShard
from shardwise._torch.tracing import size_hint

GivenSizes = Literal["chunk"] | Sequence[Any] | Mapping[int | str, Sequence[Any]]
"""The sizes of pieces as users give them: "chunk", a list with one for each rank, or such lists by mesh dim."""
Dim = int | str | Sequence[Any] | Mapping[Any, Any] | None
"""A dim, or a tuple with a dim or None for each mesh dim. For a batch also a dict by key, or a list by position."""


class ParsedPlacements(NamedTuple):
    """What a list of placements asks for: a layout without its sizes."""

    splits: tuple[tuple[int, tuple[int, ...]], ...]
    """Each split dim, with its mesh axes."""
    partials: tuple[tuple[int, str], ...]
    """Each mesh axis that holds partial values, with their reduction."""


def problem_with(placements: Any, mesh: MeshInfo, ndim: int, dtype: torch.dtype) -> str:
    """Why a tensor cannot be placed so, or the empty string."""
    if not isinstance(placements, Sequence) or len(placements) != len(mesh.shape):
        return (
            f"A mesh of shape {mesh.shape} needs a list of {len(mesh.shape)} placement(s), one per mesh dim, "
            f"but got {placements!r}."
        )
    for placement in placements:
        if type(placement) is Shard:
            problem = dim_problem(placement.dim, ndim)
        elif type(placement) is Partial:
            problem = reduction_problem(placement.reduce_op, dtype)
        else:
            problem = "" if type(placement) is Replicate else "Use Shard(dim), Replicate() or Partial(op)."
        if problem:
            return f"It cannot be placed as {placement!r}. {problem}"
    ops = {p.reduce_op.replace("avg", "sum") for p in placements if type(p) is Partial}
    if len(ops) > 1:
        return f"The value of {list(placements)} would depend on which reduction comes first. Use one kind."
    return ""


def parse(placements: Sequence[Placement], ndim: int) -> ParsedPlacements:
    """Group placements by tensor dim. They must have passed `problem_with`."""
    axes: dict[int, tuple[int, ...]] = {}
    for axis, placement in enumerate(placements):
        if isinstance(placement, Shard):
            axes[placement.dim % ndim] = (*axes.get(placement.dim % ndim, ()), axis)
    partials = tuple((axis, p.reduce_op) for axis, p in enumerate(placements) if isinstance(p, Partial))
    return ParsedPlacements(tuple(sorted(axes.items())), partials)


def named_sizes(given: Any, request: ParsedPlacements, mesh: MeshInfo) -> dict[int, tuple[int, ...]]:
    """The explicit sizes, by tensor dim. An entry may be a piece's size in the split dim, or its whole shape."""
    if isinstance(given, Mapping):
        by_axis = {axis_of(mesh, key): sizes for key, sizes in given.items() if sizes is not None}
    elif given is None or isinstance(given, str) or len(request.splits) != 1:
        raise refusal(
            f'Sizes are "chunk", a list for the one split dim, or a dict of lists by mesh dim; '
            f'from_local also takes "infer". Got {given!r} for {len(request.splits)} split dim(s).'
        )
    else:
        by_axis = {request.splits[0][1][0]: given}
    found = {}
    for dim, axes in request.splits:
        for axis in axes:
            if axis in by_axis:
                entries = by_axis.pop(axis)
                if isinstance(entries, Sequence):
                    entries = [n[dim] if isinstance(n, Sequence) and dim < len(n) else n for n in entries]
                found[dim] = sizes_from(entries, f"The sizes for dim {dim}", mesh.count(axes))
    if by_axis:
        raise refusal(f"Sizes are given for mesh dims {list(by_axis)}, which split nothing. Leave those out.")
    return found


def layout_for(request: ParsedPlacements, shape: Sequence[int], sizes: Any, current: Layout) -> Layout:
    """The layout of a tensor of `shape` that is placed as requested.

    A dim without given sizes keeps what it can of its `current` cuts, unless `sizes` is "chunk".
    """
    mesh, rechunk = current.mesh, isinstance(sizes, str) and sizes == "chunk"
    named = {} if sizes is None or rechunk else named_sizes(sizes, request, mesh)
    splits = []
    for dim, axes in request.splits:
        if dim not in named:
            splits.append(_chunked(dim, axes, shape[dim], mesh, None if rechunk else current.plain_split(dim)))
            continue
        if guard_or_false(sum(named[dim]) != shape[dim]):
            raise refusal(
                f"The sizes {list(named[dim])} add up to {sum(named[dim])}, but dim {dim} of the shape "
                f"{tuple(shape)} has size {shape[dim]}. Make them agree."
            )
        torch._check(sum(named[dim]) == shape[dim])
        splits.append(Split(dim, axes, (*named[dim][:-1], shape[dim] - sum(named[dim][:-1]))))
    return Layout(mesh, tuple(splits), request.partials)


def target_for(source: Layout, x: Tensor, placements: Any, sizes: Any) -> Layout:
    """The layout that `redistribute` is asked for."""
    if placements is None or (isinstance(placements, Sequence) and tuple(placements) == placements_of(source)):
        if sizes is None:
            return source
        placements = [Shard(p.dim) if type(p) is StridedShard else p for p in placements_of(source)]
    require(problem_with(placements, source.mesh, x.ndim, x.dtype), "redistribute", x.shape)
    return layout_for(parse(placements, x.ndim), x.shape, sizes, source)


def gradient_for(layout: Layout, x: Tensor, placements: Any) -> Layout:
    """The layout that `grad_placements` gives the gradient of a piece with `layout`."""
    options = [
        [p, Shard(p.dim - x.ndim)] if isinstance(p, Shard | StridedShard) else [Replicate(), Partial(), Partial("avg")]
        for p in placements_of(layout)
    ]
    fits = isinstance(placements, Sequence) and len(placements) == len(options)
    if not fits or any(p not in allowed for p, allowed in zip(placements, options, strict=True)):
        problem = f"Got {placements!r}, but it needs one placement per mesh dim, from {options}."
        require(problem, "grad_placements", x.shape)
    return layout._replace(partials=parse(placements, x.ndim).partials)


def _chunked(dim: int, axes: tuple[int, ...], total: int, mesh: MeshInfo, old: Split | None) -> Split:
    """Split a dim into chunks of chunks, as DTensor does, keeping the cuts of the leading axes that `old` shares."""
    if old is not None and old.axes == axes:
        return old
    sizes: Sizes = (total,)
    shared = 0
    while old is not None and shared < min(len(axes), len(old.axes)) and axes[shared] == old.axes[shared]:
        shared += 1
    if old is not None and shared:
        width = mesh.count(old.axes[shared:])
        sizes = sizes_between(cuts_of(old.sizes)[::width]) if width > 1 else old.sizes
    for axis in axes[shared:]:
        sizes = subdivided(sizes, mesh.shape[axis])
    return Split(dim, axes, sizes)


def placements_of(layout: Layout) -> tuple[Placement, ...]:
    """Torch's placements for `layout`. They do not tell the sizes."""
    placements: list[Placement] = [Replicate() for _ in layout.mesh.shape]
    for axis, op in layout.partials:
        placements[axis] = Partial(op)
    for split in layout.splits:
        plain = layout.plain_split(split.dim) is not None
        for axis in split.axes:
            placements[axis] = (
                Shard(split.dim) if plain else StridedShard(split.dim, split_factor=size_hint(split.outer))
            )
    return tuple(placements)


def sizes_along(layout: Layout, mesh_dim: int | str) -> tuple[int, ...] | None:
    """The body of `ShardTensor.piece_sizes`."""
    axis = axis_of(layout.mesh, mesh_dim)
    split = next((split for split in layout.splits if axis in split.axes), None)
    if split is not None and layout.plain_split(split.dim) is None:
        raise refusal(
            f"A piece is several ranges of dim {split.dim} in a tensor with {describe(layout)}, since that dim "
            f"was flattened. Redistribute it to Shard({split.dim}) to have one range each."
        )
    return None if split is None else tuple(split.sizes)


def describe(layout: Layout) -> str:
    """The placements and sizes of `layout`, as a repr or an error shows them."""
    sizes = {s.axes[0]: s.sizes for s in layout.splits}
    return f"placements={placements_of(layout)}" + (f", sizes={sizes}" if sizes else "")


def placements_for(dim: Dim, mesh: DeviceMesh | MeshInfo) -> list[Placement]:
    """The placements that a `dim` argument, such as that of `shard`, stands for."""
    ndim = len(mesh.shape)
    dims: list[Any] = list(dim) if isinstance(dim, list | tuple) else [dim] * ndim
    if len(dims) != ndim or not all(d is None or type(d) is int for d in dims):
        raise refusal(
            f"dim={dim!r} does not say how to split a tensor over a mesh of shape {tuple(mesh.shape)}. "
            f"Give one dim, or a tuple with a dim or None for each of the {ndim} mesh dim(s). "
            "For a dim for each part of a batch, give a list or a dict."
        )
    return [Replicate() if d is None else Shard(d) for d in dims]


def by_position(dim: Dim, names: Sequence[str]) -> Dim:
    """Replace the names in `dim` by their positions in `names`, which are the dims of a stored array."""
    if isinstance(dim, list | tuple):
        return tuple(by_position(one, names) for one in dim)
    if isinstance(dim, str) and dim not in names:
        known = f"has the dims {tuple(names)}" if names else "has no names for its dims. Give a position"
        raise refusal(f"dim is {dim!r}, but the result {known}.")
    return names.index(dim) if isinstance(dim, str) else dim


def layout_along(shape: Sequence[int], dim: Dim, mesh: MeshInfo, sizes: GivenSizes | None) -> Layout:
    """The layout of a tensor of `shape` that is split as the arguments `dim` and `sizes` say."""
    placements = placements_for(dim, mesh)
    splits = any(placement.is_shard() for placement in placements)
    return target_for(mesh.whole, torch.empty(shape, device="meta"), placements, sizes if splits else None)


@torch.compiler.assume_constant_result
def mesh_key(mesh: DeviceMesh) -> str:
    """The key of a mesh, which is a constant of a graph. Dynamo guards on the mesh itself."""
    return mesh_info_of(mesh).key
