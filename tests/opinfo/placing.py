"""Where an operand lies, and cutting it so with no help from the library."""

from typing import NamedTuple

import torch

from shardwise import ShardTensor
from shardwise.testing._splits import split


class Place(NamedTuple):
    """A plain tensor has None instead."""

    dims: tuple[int | None, ...]
    """The dim that each mesh axis splits."""
    kind: str = "chunk"

    def __str__(self):
        if all(dim is None for dim in self.dims):
            return "R"
        return "".join("R" if dim is None else f"S{dim}" for dim in self.dims) + f":{self.kind}"


def placed(whole, place, mesh):
    """A new leaf with the values of `whole`."""
    if place is None:
        return whole.detach().clone(memory_format=torch.contiguous_format)
    # Rounding must not make a ragged split one more case of an empty piece.
    return split(whole.detach(), mesh, place.dims, "filled" if place.kind == "ragged" else place.kind)


def is_split(x):
    return isinstance(x, ShardTensor) and any(not (p.is_replicate() or p.is_partial()) for p in x.placements)
