"""To and from torch's DTensor, whose pieces always have `torch.chunk`'s sizes."""

from collections.abc import Sequence

from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from shardwise._collectives.arguments import require
from shardwise._comm.buffers import without_lazy_signs
from shardwise._comm.groups import mesh_info_of
from shardwise._comm.reduce import OPS
from shardwise._graph.collective_op import graph_call
from shardwise._layout.sizes import dense_strides
from shardwise._refusal import refusal
from shardwise._tensor import placements as described
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.entry import check_piece, is_activation, note_shared
from shardwise._tensor.local import from_local, to_local, traced
from shardwise._tensor.piece_writes import expose_piece
from shardwise._tensor.spec import dense_spec
from shardwise._torch.distributed import StridedShard, is_in_flight


@graph_call
def from_dtensor(d: DTensor) -> ShardTensor:
    if not isinstance(d, DTensor):
        raise refusal(f"from_dtensor takes a DTensor, not a {type(d).__name__}. Join plain pieces with from_local.")
    mesh, placements = mesh_info_of(d.device_mesh), tuple(map(_nearest, d.placements))
    require(described.problem_with(placements, mesh, d.ndim, d.dtype), "from_dtensor", d.shape)
    if [type(p) for p in placements] != [type(p) for p in d.placements]:
        d = d.redistribute(placements=placements)
    layout = described.layout_for(described.parse(placements, d.ndim), d.shape, "chunk", mesh.whole)
    local = d.to_local(grad_placements=_reduced(placements))
    copies = is_activation(d) or is_in_flight(local)
    local = local.clone() if copies else without_lazy_signs(local)
    check_piece(local, d.shape, layout)
    spec = dense_spec(d.shape, None, d.dtype, layout, traced(local))
    x: ShardTensor = from_local(local if local.requires_grad else local.detach(), layout, layout.reduced, spec)
    if not copies:
        note_shared(x)
        expose_piece(x)
    return x


def to_dtensor(x: ShardTensor) -> DTensor:
    source = x._spec.layout
    layout = described.target_for(source, x, None, "chunk")
    stays = layout.matches(source)
    layout, placements = source if stays else layout, described.placements_of(layout)
    local = to_local(x, layout, layout.reduced).contiguous()
    if stays and is_activation(x):
        local = local.clone()
    elif stays:
        expose_piece(x)
    # Its backward takes the gradient of a Partial tensor as Replicate, as ours does.
    return DTensor.from_local(local, x.device_mesh, placements, shape=x.shape, stride=dense_strides(x.shape))


def _nearest(placement: Placement) -> Placement:
    """DTensor has more kinds, such as the terms of a norm."""
    if type(placement) is StridedShard:
        return Shard(placement.dim)
    known = type(placement) is Shard or (type(placement) is Partial and placement.reduce_op in OPS)
    return placement if known else Replicate()


def _reduced(placements: Sequence[Placement]) -> list[Placement]:
    """Both sides hand over the gradient of the whole tensor, not that of a term."""
    return [Replicate() if isinstance(p, Partial) else p for p in placements]
