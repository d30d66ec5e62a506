"""Pieces with spare rows for a halo, so that `pad` and then a convolution copy a piece once, as one process does.

The result of the pad keeps its piece inside a *halo buffer*, which has a few more rows at each cut. A convolution whose
halo fits writes it there, and runs on the buffer. Its gradient goes back to the pad in the same form. Any other use of
either tensor first copies the piece out. Each rank decides alone, since the exchange is the same in both cases.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._dispatch.call import Call
from shardwise._dispatch.registry import decomposition
from shardwise._layout import Layout, Shape
from shardwise._layout.halo import Rows
from shardwise._tensor.core import ShardTensor, bare_wrapper
from shardwise._tensor.local import from_local, to_local
from shardwise._tensor.spec import Spec
from shardwise._torch.checkpoints import outside_checkpoints, saved_tensor_hooks
from shardwise._torch.functions import make_apply

MAX_RESERVED_ROWS = 8
"""A pad that adds more rows than this along a split dim is not taken for the padding of a convolution."""
_SAME_FORMAT = None, torch.preserve_format


class ReservedRows(NamedTuple):
    """How many rows a buffer has for the halo, before and after this rank's piece along `dim`."""

    dim: int
    before: int
    after: int


def rows_to_reserve(
    shape: Shape, dtype: torch.dtype, layout: Layout, margins: dict[int, tuple[int, int]]
) -> ReservedRows | None:
    """Return the rows to reserve for a halo in the result of a pad that adds these `margins`.

    Return None unless the pad adds a few rows round thick pieces of an image, as it does for a convolution.
    """
    dims = [dim for dim in margins if layout.on(dim)]
    if layout.partials or len(dims) != 1 or not dtype.is_floating_point or len(shape) > 5:
        return None
    split, rows = layout.plain_split(dims[0]), sum(margins[dims[0]])
    if (
        not split
        or min(margins) < 2
        or min(margins[split.dim]) < 0
        or rows > MAX_RESERVED_ROWS
        or min(split.sizes) < 2 * rows
    ):
        return None
    if 0 in layout.local_shape(shape):
        return None
    here = layout.mesh.index(split.axes)
    return ReservedRows(split.dim, rows // 2 if here else 0, rows - rows // 2 if here < len(split.sizes) - 1 else 0)


class HaloBuffer:
    """The lazy source of a ShardTensor's piece, which is the `own` rows of `buffer` until it is copied out."""

    def __init__(self, buffer: Tensor, own: Rows, is_gradient: bool) -> None:
        self.buffer: Tensor | None = buffer
        self.own, self.length, self.is_gradient, self.is_taken = own, buffer.shape[own.dim], is_gradient, False
        self.hooks = saved_tensor_hooks()

    def piece(self, x: ShardTensor) -> Tensor:
        """Copy the piece out for `x`. Aliases that share this source, as after `y.data = x`, get the same piece."""
        if self.buffer is not None:
            with torch.inference_mode(self.buffer.is_inference()), outside_checkpoints():
                self._piece, self.buffer = x._spec.conform(self.buffer.narrow(*self.own)), None
        x._local = self._piece
        return self._piece

    def free_buffer(self) -> Tensor | None:
        """Return the buffer, if it still holds the piece and a halo may be written into it now."""
        if self.buffer is None or self.is_taken or self.buffer.is_inference() != torch.is_inference_mode_enabled():
            return None
        return self.buffer


def _in_buffer(buffer: Tensor, spec: Spec, own: Rows, is_gradient: bool) -> ShardTensor:
    x = bare_wrapper(spec, buffer.device)
    x._source = HaloBuffer(buffer, own, is_gradient)
    return x


def _usable_source(x: Tensor, **_: Any) -> HaloBuffer | None:
    """Return the `HaloBuffer` of `x`, if it has one that a convolution may use now.

    A checkpoint must save the same in both its runs, although a hook may read `x` in only one of them. So it uses no
    `HaloBuffer` that was made outside it, and always uses its own, if need be with new memory.
    """
    source = vars(x).get("_source")
    if type(source) is not HaloBuffer or source.is_gradient or source.hooks != saved_tensor_hooks():
        return None
    return source if source.hooks or source.free_buffer() is not None else None


def take_halo_buffer(x: Tensor, own: Rows, lengths: range) -> Tensor | None:
    """Return the buffer of `x` for the caller to fill, if the piece is its `own` rows and it has one of `lengths`."""
    source = _usable_source(x)
    if not (source and source.own == own and source.length in lengths):
        return None
    buffer, source.is_taken = _buffer_of(x, source), True
    return buffer


@decomposition("_to_copy", "first", when=_usable_source)
def cast_buffer(call: Call) -> Any:
    """Cast the whole buffer and keep it, since autocast casts a convolution's input before shardwise sees the op."""
    x, dtype, source = call.x, call["dtype"], _usable_source(call.x)
    stays = call["device"] in (None, x.device) and call["layout"] in (None, torch.strided) and not call["pin_memory"]
    if not (source and stays and dtype and dtype.is_floating_point) or call["memory_format"] not in _SAME_FORMAT:
        return NotImplemented
    assert isinstance(x, ShardTensor)
    return from_halo_buffer(_buffer_of(x, source).to(dtype, copy=True), x._spec.cast(dtype), source.own, False)


def padded_to(piece: Tensor, own: Rows, length: int) -> Tensor:
    """Return `piece` as the `own` rows among `length` rows of zeros."""
    return torch.constant_pad_nd(piece, [0, 0] * (piece.ndim - 1 - own.dim) + [own.start, length - own.stop])


class _FromHaloBuffer(torch.autograd.Function):
    """Does what `from_local` does, for a piece that is the `own` rows of a buffer.

    With `clears`, the gradient of the buffer's other rows is set to zero, since the pad would add it to the input's.
    """

    @staticmethod
    def forward(ctx: Any, buffer: Tensor, spec: Spec, own: Rows, clears: bool) -> Tensor:
        ctx.set_materialize_grads(False)  # the zeros would have the global size
        ctx.place = spec.layout, own, buffer.shape[own.dim], clears
        return _in_buffer(buffer.detach(), spec, own, False)

    @staticmethod
    def backward(ctx: Any, grad: ShardTensor | None) -> Any:
        if grad is None:
            return None, None, None, None
        (layout, own, length, clears), source = ctx.place, vars(grad).get("_source")
        # A hook may have put any other tensor in the gradient's place.
        fits = type(source) is HaloBuffer and source.is_gradient and source.own == own and source.length == length
        buffer = source.buffer if source and fits and grad._spec.layout is layout else None
        if buffer is None or grad.requires_grad:
            return padded_to(to_local(grad, layout, layout), own, length), None, None, None
        for start, stop in ((0, own.start), (own.stop, length)) if clears else ():
            buffer.narrow(own.dim, start, stop - start).zero_()
        return buffer, None, None, None


class _BufferOf(torch.autograd.Function):
    """Does what `to_local` does, but returns the whole buffer. Only the gradient of the piece's own rows counts."""

    @staticmethod
    def forward(ctx: Any, x: ShardTensor, source: HaloBuffer) -> Tensor:
        ctx.place = x._spec.gradient, source.own
        if (buffer := source.free_buffer()) is not None:
            return buffer.detach()
        with outside_checkpoints():
            return padded_to(x._local, source.own, source.length)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        spec, own = ctx.place
        if grad.requires_grad:
            return from_local(grad.narrow(*own), spec.layout, spec.layout, spec), None
        return _in_buffer(grad, spec, own, True), None


from_halo_buffer = make_apply(_FromHaloBuffer, direct=True)
_buffer_of = make_apply(_BufferOf, direct=True)
