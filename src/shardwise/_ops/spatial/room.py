"""Pieces with room for a halo, so that `pad` and then a convolution copy a piece once, as one process does.

The result of the pad keeps its piece inside a buffer that has a few more rows at each cut. A convolution whose halo
fits writes it there, and runs on the buffer. Its gradient goes back to the pad in the same form. Any other use of
either tensor first copies the piece out. Each rank decides alone, since the exchange is the same in both cases.
"""

from typing import Any

import torch
from torch import Tensor

from shardwise._compat.checkpoints import outside_checkpoints, saved_tensor_hooks
from shardwise._compat.dispatcher import applier
from shardwise._lowering.call import Call
from shardwise._lowering.registry import decomposition
from shardwise._sharding.halo import Rows
from shardwise._tensor.core import ShardTensor, bare_wrapper
from shardwise._tensor.local import from_local, to_local
from shardwise._tensor.spec import Spec

_SAME_FORMAT = None, torch.preserve_format


class Room:
    """The source of a piece that is the `own` rows of `buffer`."""

    def __init__(self, buffer: Tensor, own: Rows, is_gradient: bool) -> None:
        self.buffer, self.own, self.is_gradient, self.is_free = buffer, own, is_gradient, not is_gradient
        self.hooks = saved_tensor_hooks()
        """A checkpoint must find the same in both its runs, so a buffer is used only in the one that has made it."""

    def piece(self, x: ShardTensor) -> Tensor:
        with torch.inference_mode(self.buffer.is_inference()), outside_checkpoints():
            x._local = x._spec.conform(self.buffer.narrow(*self.own))
        vars(x).pop("_source", None)
        return x._local


def _in_buffer(buffer: Tensor, spec: Spec, own: Rows, is_gradient: bool) -> ShardTensor:
    x = bare_wrapper(spec, buffer.device)
    x._source = Room(buffer, own, is_gradient)
    return x


def _free_room(x: Tensor, **_: Any) -> Room | None:
    room = vars(x).get("_source")
    if type(room) is not Room or not room.is_free or room.hooks != saved_tensor_hooks():
        return None
    return room if room.buffer.is_inference() == torch.is_inference_mode_enabled() else None


def take_room(x: Tensor, own: Rows, lengths: range) -> Tensor | None:
    """The buffer of `x`, if the piece is its `own` rows and it has one of these `lengths`, for the caller to fill."""
    room = _free_room(x)
    if not (room and room.own == own and room.buffer.shape[own.dim] in lengths):
        return None
    room.is_free = False
    return _buffer_of(x, room)  # type: ignore[no-any-return]


@decomposition("_to_copy", "first", when=_free_room)
def cast_with_room(call: Call) -> Any:
    """Autocast casts a convolution's input before shardwise sees the convolution."""
    x, dtype, room = call.x, call["dtype"], _free_room(call.x)
    stays = call["device"] in (None, x.device) and call["layout"] in (None, torch.strided) and not call["pin_memory"]
    if not (room and stays and dtype and dtype.is_floating_point) or call["memory_format"] not in _SAME_FORMAT:
        return NotImplemented
    return with_room(_buffer_of(x, room).to(dtype, copy=True), x._spec.cast(dtype), room.own, False)  # type: ignore[attr-defined]


def padded_to(piece: Tensor, own: Rows, length: int) -> Tensor:
    """`piece` as the `own` rows among `length` rows of zeros."""
    return torch.constant_pad_nd(piece, [0, 0] * (piece.ndim - 1 - own.dim) + [own.start, length - own.stop])


class _WithRoom(torch.autograd.Function):
    """`from_local` for the `own` rows of a buffer. With `clears`, the gradient of its other rows must be zeros."""

    @staticmethod
    def forward(ctx: Any, buffer: Tensor, spec: Spec, own: Rows, clears: bool) -> Tensor:
        ctx.set_materialize_grads(False)  # the zeros would have the global size
        ctx.place = spec.layout, own, buffer.shape[own.dim], clears
        return _in_buffer(buffer.detach(), spec, own, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:  # type: ignore[override]
        if grad is None:
            return None, None, None, None
        (layout, own, length, clears), room = ctx.place, vars(grad).get("_source")
        # A hook may have put any other tensor in the gradient's place.
        fits = type(room) is Room and room.is_gradient and room.own == own and room.buffer.shape[own.dim] == length
        if not (room and fits and grad._spec.layout is layout) or grad.requires_grad:  # type: ignore[attr-defined]
            return padded_to(to_local(grad, layout, layout), own, length), None, None, None
        for start, stop in ((0, own.start), (own.stop, length)) if clears else ():
            room.buffer.narrow(own.dim, start, stop - start).zero_()
        return room.buffer, None, None, None


class _BufferOf(torch.autograd.Function):
    """`to_local` for a piece with its room. Only the gradient of the piece's own rows counts."""

    @staticmethod
    def forward(ctx: Any, x: ShardTensor, room: Room) -> Tensor:
        ctx.place = x._spec.gradient, room.own
        return room.buffer.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        spec, own = ctx.place
        if grad.requires_grad:
            return from_local(grad.narrow(*own), spec.layout, spec.layout, spec), None
        return _in_buffer(grad, spec, own, True), None


with_room = applier(_WithRoom, direct=True)
_buffer_of = applier(_BufferOf, direct=True)
