"""What all windowed ops share: the halo that a rank reads round its piece, and the layout of its results."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._collectives.halo import Halo, cut, exchange_halo, halo_adjoint
from shardwise._dispatch.call import Call
from shardwise._dispatch.functional import plan_result
from shardwise._dispatch.padding import never_empty, with_extra_row
from shardwise._layout import Layout, Shape, Split
from shardwise._layout.arranging import with_split
from shardwise._layout.halo import Box, HaloSpec
from shardwise._layout.layout import dims_of
from shardwise._layout.sizes import guard_or_false, statically_known_true
from shardwise._ops.pieces import own_piece, readonly_piece, wrap_result
from shardwise._tensor.local import from_local


def per_dim(values: Sequence[Any] | None, count: int, default: Any = None) -> list[Any]:
    """Return an argument such as `stride`, which may give one value for all dims or none, as `count` values."""
    values = [default] if values is None else [values] if isinstance(values, int) else values
    return list(values) * count if len(values) == 1 else list(values or default)


def splits_of(layout: Layout, dims: Sequence[int]) -> list[tuple[int, Split]]:
    """Return the splits of `dims`, each with the position of its dim among those."""
    return [(dims.index(split.dim), split) for split in layout.splits if split.dim in dims]


def cropped(local: Tensor, layout: Layout) -> Tensor:
    """Return this rank's piece for `layout`, from a local result that may have rows of padding at its end."""
    for split in layout.splits:
        size = layout.local_shape(local.shape)[split.dim]
        if not statically_known_true(local.shape[split.dim] == size):
            local = local.narrow(split.dim, 0, size)
    return local


class Windows:
    """One op's windows along the split dims of a tensor that lies as in `layout`.

    The simplest use is `windows.wrap_result(call, op(windows.read(windows.piece(x))))`, where `op` does not pad the
    split dims. The object holds no tensor, so a cached program may keep it.
    """

    def __init__(
        self,
        call: Call,
        layout: Layout,
        halo_specs: Sequence[HaloSpec],
        fill: Any = 0,
        piece: Sequence[int] | None = None,
    ) -> None:
        """Plan the halo. `fill` is the value outside the tensor, and `piece` the shape of this rank's piece.

        By default that is the piece of the call's first operand.
        """
        self.layout, self.result, self.traced = layout, layout, call.traced
        for halo_spec in halo_specs:
            self.result = with_split(self.result, halo_spec.result)
        shape = list(layout.local_shape(call.x.shape) if piece is None else piece)
        # Kernels refuse empty tensors, or answer them without a gradient.
        others = dims_of(layout.off(*(halo_spec.source.dim for halo_spec in halo_specs)))
        self._empty_dims = [dim for dim in others if not guard_or_false(shape[dim] > 0)]
        padded = [n + 1 if dim in self._empty_dims else n for dim, n in enumerate(shape)]
        self.halo = Halo(call.mesh, halo_specs, padded, fill)
        self.own_rows = self._own_rows()
        """The part of its piece that this rank reads, if no rank needs another's rows, or else None."""

    def piece(self, x: Tensor) -> Tensor:
        """Return this rank's piece of `x`, ready for `read`."""
        return self.padded(readonly_piece(x, self.layout))

    def padded(self, local: Tensor) -> Tensor:
        """Add a row of zeros to `local` along each empty dim that has no windows."""
        for dim in self._empty_dims:
            local = with_extra_row(local, dim, 0)
        return local

    def read(self, local: Tensor) -> Tensor:
        """Return exactly the rows that this rank's windows cover. This exchanges the halo, and is differentiable."""
        return exchange_halo(local, self.halo, None) if self.own_rows is None else cut(local, self.own_rows)

    def wrap_result(self, call: Call, local: Tensor, stride: Shape | None = None) -> Tensor:
        """Return the split result of `call`, given this rank's results in `local`."""
        return wrap_result(call, cropped(local, self.result), self.result, stride)

    def result_wrapper(self, call: Call, dtype: torch.dtype) -> Callable[[Tensor], Any]:
        """Return `wrap_result` as a function for a program. The result has the shape and strides of the op's first."""
        layout, output = self.result, plan_result(call, call.output.shape, call.output.stride, dtype, self.result)
        own = None if call.traced else layout.local_shape(call.output.shape)
        return lambda local: from_local(local if own and local.shape == own else cropped(local, layout), *output)

    def _own_rows(self) -> Box | None:
        halo = self.halo
        if self.traced:
            own = all(
                halo_spec.is_own_piece and guard_or_false(halo_spec.result.size(halo.mesh) > 0)
                for halo_spec in halo.halo_specs
            )
            return () if own else None
        kept = halo.plan.kept
        if halo.plan.axes or len(kept) != 1 or kept[0].flips or kept[0].shape != halo.extended:
            return None
        return kept[0].source


def overlap_add(
    call: Call,
    x: Tensor,
    layout: Layout,
    shape: Sequence[int],
    windows: dict[int, tuple[int, int, int]],
    op: Callable[[Tensor, Shape], Tensor],
) -> Tensor:
    """Compute the adjoint of taking windows, as `fold` does. The result has `shape`.

    `op(piece, local_shape)` adds up this rank's windows, and what overlaps a cut is then sent to its owner. `windows`
    has the span, stride and padding for each split dim of `x` that counts windows.
    """
    halo_specs, result = [], layout
    for dim, (span, stride, padding) in windows.items():
        rows = layout.on(dim)[0]
        source = rows.recut(shape[dim], (span - 1) // 2 - padding, stride)
        halo_specs.append(HaloSpec(source, rows, -padding, span - stride - padding, stride))
        result = with_split(result, source)
    local = never_empty(own_piece(x, layout), layout, layout.split_dims, 0)
    sizes = list(result.local_shape(shape))
    for split in layout.off(*windows):
        sizes[split.dim] = local.shape[split.dim]
    halo = Halo(call.mesh, halo_specs, sizes)
    return wrap_result(call, cropped(halo_adjoint(op(local, halo.extended), halo), result), result)
