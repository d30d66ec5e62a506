"""This module cuts a tensor into pieces for a check, with no help from the code under test."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard

from shardwise._tensor import ShardTensor

Kind = str | Callable[[int, int], list[int]]
"""A kind is a name that `sizes_for` knows, or a function of the total and the number of pieces."""


def sizes_for(total: int, count: int, kind: Kind) -> list[int]:
    """Return `count` sizes that add up to `total`.

    "chunk" gives `torch.chunk`'s. "ragged" gives unequal ones, and "filled" does so with none rounded down to zero.
    "empty" leaves the first rank nothing, and "last" the last.
    """
    if callable(kind):
        return kind(total, count)
    if kind == "chunk":
        step = math.ceil(total / count)
        return [max(0, min(step, total - step * rank)) for rank in range(count)]
    ragged = [1 + 2 * (rank % 3) for rank in range(count)]
    rising = list(range(count)) if count > 1 else [1]
    weights = {"ragged": ragged, "filled": ragged, "empty": rising, "last": rising[::-1]}[kind]
    cuts = [total * sum(weights[:rank]) // sum(weights) for rank in range(count + 1)]
    if kind == "filled" and total >= count:
        cuts = [min(max(cut, rank), total - count + rank) for rank, cut in enumerate(cuts)]
    return [end - start for start, end in pairwise(cuts)]


def split(whole: Tensor, mesh: DeviceMesh, dims: int | Sequence[int | None] | None, kind: Kind = "ragged") -> Tensor:
    """Return a leaf ShardTensor with the values of `whole`.

    `dims` has a dim or None for each mesh dim. One dim stands for all mesh dims.
    """
    given = [dims] * mesh.ndim if isinstance(dims, int) or dims is None else dims
    dims = [None if dim is None else dim % whole.ndim for dim in given]
    local, coordinate = whole.detach(), mesh.get_coordinate()
    assert coordinate is not None, "only a rank of the mesh has a piece"
    sizes: dict[int | str, list[int]] = {}
    for dim in {dim for dim in dims if dim is not None}:
        axes = [axis for axis, d in enumerate(dims) if d == dim]
        index = 0
        for axis in axes:
            index = index * mesh.size(axis) + coordinate[axis]
        sizes[axes[0]] = sizes_for(whole.shape[dim], math.prod(map(mesh.size, axes)), kind)
        local = local.split(sizes[axes[0]], dim)[index]
    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    local = local.clone(memory_format=torch.contiguous_format)
    return ShardTensor.from_local(local, mesh, placements, sizes, whole.shape).requires_grad_(whole.requires_grad)
