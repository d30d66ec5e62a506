"""These rules cover the graph layers of neuraloperator, as in GINO.

Each rank has its own queries, and the edges that end in them. The integral transform between the search and the sum
needs no entry: it is look-ups and pointwise layers.
"""

from typing import Any

import torch
from torch import Tensor

from shardwise._api.kernels.call import KernelCall, mesh_of, run_on_pieces
from shardwise._api.kernels.table import register_handler
from shardwise._layout import Layout, cuts
from shardwise._layout.arranging import also_over, in_ranges
from shardwise._ops.indexing.segments import allows_partial_sums, reduce_segments, segments_of
from shardwise._ops.pieces import own_piece, shared_piece, split_from_counts, wrap_eager_result
from shardwise._plan_seam import in_plan_returns
from shardwise._tensor.local import layout_on


@register_handler("neuralop.layers.neighbor_search:NeighborSearch", "self data queries radius")
@torch.compiler.disable
@in_plan_returns(NotImplemented)
def _neighbor_search(call: KernelCall) -> Any:
    """Every rank gets the coordinates of all points, and searches them for its own queries."""
    mesh, points, queries = mesh_of(call), call["data"], call["queries"]
    if queries.ndim != 2:
        return NotImplemented
    layout = in_ranges(layout_on(mesh, queries), queries.shape, [0], [1])
    layout = also_over(layout, 0, len(queries), layout_on(mesh, points).split_axes)
    if (split := layout.plain_split(0)) is None:
        return call.run_whole()
    found = run_on_pieces(call, data=shared_piece(points, mesh.whole, layout), queries=own_piece(queries, layout))
    offsets = found.pop("neighbors_row_splits")
    edges = split_from_counts(call.kernel.name, mesh, 0, split.axes, len(found["neighbors_index"]), offsets)
    result = {name: wrap_eager_result(values, Layout(mesh, (edges,))) for name, values in found.items()}
    offsets = offsets[bool(mesh.index(split.axes)) :] + edges.start(mesh)  # only the first rank keeps its 0
    ends = split._replace(sizes=cuts.padded(split.sizes, 1, 0))
    return result | {"neighbors_row_splits": wrap_eager_result(offsets, Layout(mesh, (ends,)))}


@register_handler("neuralop.layers.segment_csr:segment_csr", "src indptr reduction use_scatter")
@torch.compiler.disable
def _segment_csr(call: KernelCall) -> Any:
    """Reduce each rank's own segments. Without torch_scatter, the library's function is a loop over all of them."""
    x, offsets, reduce = call["src"], call["indptr"], call["reduction"]
    dim = offsets.ndim - 1
    segments = (
        segments_of(mesh_of(call), x, dim, offsets, is_sum=allows_partial_sums(reduce, x))
        if x.ndim == dim + 2
        else None
    )
    if segments is None or reduce not in ("sum", "mean"):
        return NotImplemented

    def kernel(reduce: str, local: Tensor, offsets: Tensor) -> Any:
        return run_on_pieces(call, src=local, indptr=offsets, reduction=reduce)

    return reduce_segments(kernel, reduce, segments, x, dim, 1)
