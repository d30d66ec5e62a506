"""The pieces that the function gets."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shardwise._collectives.halo import Halo, exchange_halo
from shardwise._dispatch.padding import with_masked_gradient
from shardwise._graph.library import graph_call
from shardwise._layout import Layout, Split
from shardwise._layout.arranging import in_ranges
from shardwise._layout.halo import HaloSpec
from shardwise._layout.sizes import equal, guard_or_false, statically_known_true
from shardwise._ops.pieces import shared_piece
from shardwise._refusal import refusal
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import layout_on
from shardwise._tensor.piece_writes import expose_piece
from shardwise._torch.tensors import storage_id

Widths = int | tuple[tuple[int, int], ...]
_READ_ONLY = WeakIdKeyDictionary()
"""The pieces that the function must not write to, with the versions that they had."""


def work_of(lead: ShardTensor) -> Layout:
    """How the work is split: as the first ShardTensor argument is, with one range of each dim on each rank."""
    return in_ranges(lead._spec.layout, lead.shape, range(lead.ndim))


def margins_of(lead: ShardTensor, widths: Widths) -> dict[int, int]:
    """The halo's width along each dim that has one."""
    pairs = [(split.dim, widths) for split in work_of(lead).splits] if isinstance(widths, int) else widths
    if any(not -lead.ndim <= dim < lead.ndim for dim, _ in pairs):
        raise refusal(f"local_map got halo={dict(pairs)} for {lead!r}. Name dims that it has.")
    return {dim % lead.ndim: n for dim, n in pairs if n}


@graph_call
def enter(lead: ShardTensor, tensors: list[Tensor], widths: Widths, edge: str) -> list[Tensor]:
    """Tensors with the split dims of `lead` get its cuts, and the halo."""
    work, margins = work_of(lead), margins_of(lead, widths)
    dims = work.split_dims

    def piece_of(x: Tensor) -> Tensor:
        layout = layout_on(work.mesh, x).reduced
        if layout.split_axes - work.split_axes:
            raise refusal(
                f"local_map got {x!r}, which is split over mesh dims that do not split {lead!r}. Put it first."
            )
        same_dims = [split.dim for split in layout.splits] == dims
        alike = same_dims and equal([x.shape[d] for d in dims], [lead.shape[d] for d in dims])
        local = shared_piece(x, work if alike else layout, work)
        if not (alike and margins and type(x) is ShardTensor):
            if type(x) is ShardTensor:
                expose_piece(x)
            return local
        if edge == "reflect" and any(guard_or_false(n >= x.shape[dim]) for dim, n in margins.items()):
            raise refusal(f"local_map cannot reflect halo={margins} off {x!r}. Make it narrower than the tensor.")
        splits = {dim: work.plain_split(dim) or Split(dim, (), (x.shape[dim],)) for dim in margins}
        halo_specs = [HaloSpec(splits[dim], splits[dim], -n, n, edge=edge) for dim, n in margins.items()]
        return exchange_halo(local, Halo(work.mesh, halo_specs, local.shape), None)

    pieces, wanted = list(map(piece_of, tensors)), work.local_shape(lead.shape)
    for rows in [wanted[dim] for dim in dims if dim in margins and not statically_known_true(wanted[dim] > 0)]:
        # The gradients of padding must be zero, even where the function makes them 0 * inf.
        pieces = [
            with_masked_gradient(x, x.new_ones(rows, dtype=torch.bool).any()) if x.requires_grad else x for x in pieces
        ]
    for x, local in zip(tensors, pieces, strict=True):
        own = x._local if type(x) is ShardTensor else x
        if not local.is_inference() and (
            (local.requires_grad and torch.is_grad_enabled()) or storage_id(local) != storage_id(own)
        ):
            _READ_ONLY[local] = local._version
    return pieces


def written_input(pieces: list[Tensor]) -> str:
    """The complaint if the function wrote to a piece that is a copy, or whose history its tensor does not share."""
    for local in pieces:
        if local in _READ_ONLY and _READ_ONLY.pop(local) != local._version:
            return (
                f"The function wrote to an input of shape {tuple(local.shape)} that needs a gradient, or that got a "
                "halo or other cuts. Write to a clone, and return that."
            )
    return ""
