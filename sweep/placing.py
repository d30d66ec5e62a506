"""Where an operand lies, and cutting it so with no help from the library."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch.distributed.tensor import Replicate, Shard

from shardwise import ShardTensor


class Place(NamedTuple):
    """A plain tensor has None instead."""

    dims: tuple[int | None, ...]
    """The dim that each mesh axis splits."""
    kind: str = "chunk"

    def __str__(self):
        if all(dim is None for dim in self.dims):
            return "R"
        return "".join("R" if dim is None else f"S{dim}" for dim in self.dims) + f":{self.kind}"


def sizes_for(total, count, kind):
    """The kind "empty" leaves the first rank nothing, and "last" the last."""
    if kind == "chunk":
        step = math.ceil(total / count)
        return [max(0, min(step, total - step * rank)) for rank in range(count)]
    weights = {
        "ragged": [1 + 2 * (rank % 3) for rank in range(count)],
        "empty": range(count),
        "last": range(count)[::-1],
    }[kind]
    cuts = [total * sum(weights[:rank]) // sum(weights) for rank in range(count + 1)]
    if kind == "ragged" and total >= count:  # rounding must not make this one more case of an empty piece
        cuts = [min(max(cut, rank), total - count + rank) for rank, cut in enumerate(cuts)]
    return [end - start for start, end in pairwise(cuts)]


def placed(whole, place, mesh):
    """A new leaf with the values of `whole`."""
    local, sizes = whole.detach(), {}
    if place is None:
        return local.clone(memory_format=torch.contiguous_format)
    for dim in set(place.dims) - {None}:
        axes = [axis for axis, d in enumerate(place.dims) if d == dim]
        index = 0
        for axis in axes:
            index = index * mesh.size(axis) + mesh.get_coordinate()[axis]
        sizes[axes[0]] = sizes_for(whole.shape[dim], math.prod(map(mesh.size, axes)), place.kind)
        local = local.split(sizes[axes[0]], dim)[index]
    placements = [Replicate() if dim is None else Shard(dim) for dim in place.dims]
    local = local.clone(memory_format=torch.contiguous_format)
    return ShardTensor.from_local(local, mesh, placements, sizes, whole.shape)


def is_split(x):
    return isinstance(x, ShardTensor) and any(not (p.is_replicate() or p.is_partial()) for p in x.placements)
