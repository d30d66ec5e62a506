"""For a handler that cuts the pieces itself, because the cuts depend on values."""

from typing import Any

import torch
from torch import Tensor

from shardwise._api.kernels.call import KernelCall
from shardwise._api.local_map.results import tied
from shardwise._api.local_map.wrapper import replace_like
from shardwise._collectives.agreement import share_error
from shardwise._layout import MeshInfo
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.nests import leaves_of


def mesh_of(call: KernelCall) -> MeshInfo:
    """That of the first split argument."""
    return next(x for x in leaves_of(list(call.arguments.values())) if type(x) is ShardTensor)._spec.layout.mesh


def run_on_pieces(call: KernelCall, **pieces: Any) -> Any:
    """Run the kernel with `pieces` in place of those arguments. An error on this rank reaches the others."""
    like = replace_like(None)  # the kernel needs memory, so nothing that it makes is deferred
    try:
        result = call.run(**pieces)
    except Exception as error:
        share_error(mesh_of(call), error)
        raise
    finally:
        replace_like(like)
    return depending_on(result, pieces) if isinstance(result, Tensor) else result


def depending_on(result: Tensor, pieces: dict[str, Any]) -> Tensor:
    """`result`, whose backward reaches all `pieces`, as the peers' does, even if the kernel has read none of them."""
    tracked = [x for x in pieces.values() if isinstance(x, Tensor) and x.requires_grad]
    return tied([result], tracked, True)[0] if tracked and torch.is_grad_enabled() else result
