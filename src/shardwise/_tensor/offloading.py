"""Offloading saved tensors to the host.

Most ops save plain pieces for backward, but a checkpoint and a user's autograd Function save ShardTensors. A hook that
copies such a tensor into a new buffer of its shape would gather it on every rank, and give backward a plain tensor. So
the hooks that offload get the piece, and what they bring back is wrapped again.
"""

from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from shardwise._comm.async_tensor import waited
from shardwise._comm.observers import activity
from shardwise._plan_seam import replaced_in_plan
from shardwise._tensor.core import ShardTensor, wrap
from shardwise._tensor.deferred import Deferred
from shardwise._tensor.spec import Spec
from shardwise._torch.patches import replaces

OFFLOADING = "offloading"
"""The activity in which `plan` takes new memory to be the host's."""


class _Packed(NamedTuple):
    """A saved tensor while it is offloaded."""

    piece: Any
    """What the original hook has made of the piece, or of a plain tensor."""
    spec: Spec | None
    """The spec of a ShardTensor, or None for a plain tensor."""
    stride: tuple[int, ...]
    """The strides that the piece of a ShardTensor had."""


def offload_pieces(hooks: saved_tensors_hooks) -> None:
    """Have `hooks` pack and unpack only plain tensors. A deferred tensor has no memory, and stays as it is."""
    pack, unpack = hooks.pack_hook, hooks.unpack_hook
    if getattr(pack, "takes_pieces", False):
        return

    def pack_piece(x: Tensor) -> Deferred | _Packed:
        if type(x) is Deferred:
            return x
        piece = waited(x._local if type(x) is ShardTensor else x)
        spec, stride = (x._spec, piece.stride()) if type(x) is ShardTensor else (None, ())
        with activity(OFFLOADING):
            return _Packed(pack(crossing_devices(piece)), spec, stride)

    def unpack_piece(packed: Deferred | _Packed) -> Tensor:
        if isinstance(packed, Deferred):
            return packed
        piece = crossing_devices(unpack(packed.piece))
        return piece if packed.spec is None else _wrapped(piece, packed.spec, packed.stride)

    vars(pack_piece)["takes_pieces"] = True
    hooks.pack_hook, hooks.unpack_hook = pack_piece, unpack_piece


@replaced_in_plan
def crossing_devices(x: Tensor) -> Tensor:
    """Mark a piece that is about to leave its device or has just returned, so that a plan can count the copy."""
    return x


def _wrapped(piece: Tensor, spec: Spec, stride: tuple[int, ...]) -> ShardTensor:
    """Wrap a piece that has come back, with its old strides, which decide the kernels of a checkpoint's second run."""
    if piece.stride() != stride:
        once = piece[tuple(slice(None if step else 1) for step in stride)]
        piece = piece.new_empty_strided(once.shape, stride).copy_(once).expand(piece.shape)
    return wrap(piece.detach(), spec)


@replaces("offload")
def _enter_save_on_cpu(enter: Any, hooks: saved_tensors_hooks, /, *args: Any, **kwargs: Any) -> Any:
    offload_pieces(hooks)
    return enter(hooks, *args, **kwargs)
