"""Merging the results of ranks that have attended with the same queries to different keys."""

import math

import torch
from torch import Tensor

from shardwise._collectives.move import move
from shardwise._comm.exchange import one_row_to_each
from shardwise._layout import Layout, MeshInfo, Shape
from shardwise._ops.attention.tiles import Softmax, finite

MERGED_BYTES = 1 << 22
"""If all ranks' results together take no more, one collective shares them. Larger ones take two all-reduces."""


def fits_one_message(shape: Shape, dtype: torch.dtype, ranks: int) -> bool:
    """`shape` is that of the whole result, so that all ranks choose alike."""
    return math.prod(shape) * dtype.itemsize * ranks <= MERGED_BYTES


def from_each_rank(x: Tensor, mesh: MeshInfo, axes: tuple[int, ...]) -> Tensor:
    """The `x` of each rank along `axes`, stacked in the same order on all."""
    ranks = mesh.count(axes)
    if ranks == 1:
        return x.unsqueeze(0)
    return one_row_to_each(mesh, axes).start(x.expand(ranks, *x.shape), ("merge", str(tuple(x.shape)))).wait()


def merged(state: Softmax, rows: Shape, partial: Layout) -> Softmax:
    """Attention to all keys, from each rank's to its own. `rows` are the whole result's dims but the last."""
    mesh, axes, width = partial.mesh, tuple(axis for axis, _ in partial.partials), state.values.shape[-1]
    if fits_one_message((*rows, width), state.values.dtype, mesh.count(axes)):
        own = torch.cat([state.values, state.total, state.peak], -1)
        both, peaks = from_each_rank(own, mesh, axes).split_with_sizes([width + 1, 1], -1)
        peak = peaks.amax(0)
        both = (both * (peaks - finite(peak)).exp_()).sum(0)
    else:
        highest = partial._replace(partials=tuple((axis, "max") for axis in axes))
        state.lower(peak := move(state.peak, (*rows, 1), highest, partial.reduced))
        both = move(torch.cat([state.values, state.total], -1), (*rows, width + 1), partial, partial.reduced)
    return Softmax(both[..., :-1], peak, both[..., -1:])
