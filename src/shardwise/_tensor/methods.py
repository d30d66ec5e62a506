"""The public methods of ShardTensor that make or move one."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from shardwise._comm.groups import mesh_info_of
from shardwise._tensor import conversions
from shardwise._tensor.core import ShardTensor, method, static_method
from shardwise._tensor.placements import GivenSizes
from shardwise._torch.dynamo import never_compile


@static_method
@never_compile
def from_local(
    local: Tensor,
    device_mesh: DeviceMesh,
    placements: Sequence[Placement],
    sharding_shapes: Literal["infer"] | GivenSizes = "infer",
    global_shape: Sequence[int] | None = None,
) -> ShardTensor:
    """Join each rank's `local` piece. A contiguous piece is shared, unless autograd has computed it.

    `sharding_shapes` tells the pieces' sizes. "infer" finds and checks them with one small collective.
    "chunk" means `torch.chunk`'s sizes of `global_shape`. Explicit sizes are a list with one entry per
    rank, or a dict of such lists by mesh dim.
    """
    return conversions.checked_from_local(
        local, conversions.mesh_key(device_mesh), placements, sharding_shapes, global_shape, True
    )


@static_method
@never_compile
def from_dtensor(dtensor: DTensor) -> ShardTensor:
    """The same tensor as a ShardTensor, differentiably. It shares memory where `from_local` would."""
    return conversions.from_dtensor(dtensor)


@method
@never_compile
def to_dtensor(self: ShardTensor) -> DTensor:
    """The same tensor as a DTensor, differentiably. Pieces are cut again to `torch.chunk`'s sizes."""
    return conversions.to_dtensor(self)


@method
@never_compile
def redistribute(
    self: ShardTensor,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[Placement] | None = None,
    *,
    sizes: GivenSizes | None = None,
    async_op: bool = False,
) -> ShardTensor:
    """The same tensor, placed differently.

    `sizes` takes the forms of `sharding_shapes`. By default a split that stays keeps its sizes, and a
    new one gets `torch.chunk`'s. With `async_op` the call returns at once, and the result waits at first use.
    """
    mesh = self._spec.layout.mesh if device_mesh is None else mesh_info_of(device_mesh)
    return conversions.redistribute_on(self, mesh, placements, sizes, async_op)


@method
@never_compile
def rebalance(self: ShardTensor) -> ShardTensor:
    """The same tensor in pieces whose sizes differ by at most 1, larger ones first. Itself if it is so already."""
    return conversions.rebalanced(self)


@method
@never_compile
def to_local(self: ShardTensor, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
    """This rank's piece, sharing its memory.

    Along a mesh dim that holds copies, gradients are taken as equal on all ranks, unless
    `grad_placements` has `Partial()` there to have them summed.
    """
    return conversions.checked_to_local(self, self._spec.layout, grad_placements)


@method
@never_compile
def full_tensor(self: ShardTensor, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
    """The whole tensor, on every rank. `grad_placements` is as for `to_local`."""
    return conversions.checked_to_local(self, self._spec.layout.mesh.whole, grad_placements, whole=True)
