"""The public functions that take a plain or a split tensor."""

from collections.abc import Sequence

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement

from shardwise._tensor import entry
from shardwise._tensor.core import GivenSizes, ShardTensor
from shardwise._torch.dispatcher import never_compile


@never_compile
def full(x: Tensor, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
    """The whole of `x` as a plain tensor, on every rank. A plain `x` is returned as it is."""
    return x.full_tensor(grad_placements=grad_placements) if isinstance(x, ShardTensor) else x


@never_compile
def redistribute(
    x: Tensor,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[Placement] | None = None,
    *,
    sizes: GivenSizes | None = None,
    async_op: bool = False,
) -> Tensor:
    """`ShardTensor.redistribute`, for a plain `x` too.

    A plain `x` counts as equal on all ranks of `device_mesh`, and is cut without traffic. Without a mesh it
    is returned as it is, so that one model serves a split input and a plain one.
    """
    if device_mesh is not None:
        return entry.redistribute_on_key(x, entry.mesh_key(device_mesh), placements, sizes, async_op)
    if isinstance(x, ShardTensor):
        return x.redistribute(None, placements, sizes=sizes, async_op=async_op)
    return x
