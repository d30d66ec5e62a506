"""What ops with windows share: each rank reads a halo round its piece, and runs the op without padding."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from shardwise._comm.halo import Halo, extend, fold
from shardwise._layout import Layout, Shape, Split
from shardwise._layout.arranging import with_split
from shardwise._layout.halo import Reach
from shardwise._layout.sizes import always, holds
from shardwise._ops.pieces import joined, never_empty, own_piece
from shardwise._tensor.call import Call
from shardwise._torch.transforms import may_checkpoint


def per_dim(values: Sequence[Any] | None, count: int, default: Any = None) -> list[Any]:
    """An argument such as `stride`, which may give one value for all dims, or none."""
    values = [default] if values is None else [values] if isinstance(values, int) else values
    return list(values) * count if len(values) == 1 else list(values or default)


def splits_of(layout: Layout, dims: Sequence[int]) -> list[tuple[int, Split]]:
    """The splits of `dims`, each with its dim's place among those."""
    return [(dims.index(split.dim), split) for split in layout.splits if split.dim in dims]


def cropped(local: Tensor, layout: Layout, starts: dict[int, int] | None = None) -> Tensor:
    """This rank's piece for `layout`, from a result that may have dummy rows or a margin."""
    for split in layout.splits:
        size = layout.local_shape(local.shape)[split.dim]
        if not always(local.shape[split.dim] == size):
            local = local.narrow(split.dim, 0 if holds(size == 0) else (starts or {}).get(split.dim, 0), size)
    return local


class Windows:
    """One op's windows along the split dims of `x`. `local` is its piece for `layout`, if already at hand."""

    def __init__(
        self, call: Call, layout: Layout, reaches: Sequence[Reach], fill: Any = 0, local: Tensor | None = None
    ) -> None:
        self.call, self.result = call, layout
        for reach in reaches:
            self.result = with_split(self.result, reach.result)
        # Kernels refuse empty tensors, or answer them without a gradient.
        others = {split.dim for split in layout.off(*(reach.source.dim for reach in reaches))}
        self.local = never_empty(own_piece(call.x, layout) if local is None else local, layout, others, 0)
        self.halo = Halo(call.grid, reaches, self.local.shape, fill)

    def read(self) -> Tensor:
        view = self._view()
        return extend(self.local, self.halo, None) if view is None else view

    def run(self, op: Callable[..., Any], *weights: Tensor | None) -> Any:
        """`op(self.read(), *weights)`, for an op that saves its input. Only the piece and its halo are kept."""
        x, halo = self.local, self.halo
        tracked = torch.is_grad_enabled() and may_checkpoint()  # `torch.func.grad` forbids checkpoints
        if self.call.traced or not tracked or self._view() is not None:
            return op(self.read(), *weights)
        return checkpoint(
            lambda x, rows, *weights: op(extend(x, halo, rows), *weights),
            *(x, halo.fetch(x.detach()).wait(), *weights),
            use_reentrant=False,
            preserve_rng_state=False,
            determinism_check="none",
        )

    def joined(self, local: Tensor, stride: Shape | None = None, starts: dict[int, int] | None = None) -> Tensor:
        return joined(self.call, cropped(local, self.result, starts), self.result, stride)

    def _view(self) -> Tensor | None:
        """What this rank reads, if that is a part of its piece and no rank needs another's rows."""
        halo = self.halo
        if self.call.traced:
            own = all(reach.is_own_piece and holds(reach.result.size(halo.grid) > 0) for reach in halo.reaches)
            return self.local if own else None
        kept = halo.plan.kept
        if halo.plan.axes or len(kept) != 1 or kept[0].flips or kept[0].shape != halo.extended:
            return None
        return self.local if halo.extended == halo.shape else self.local[kept[0].source]


def overlaid(
    call: Call,
    x: Tensor,
    layout: Layout,
    shape: Sequence[int],
    windows: dict[int, tuple[int, int, int]],
    op: Callable[[Tensor, Shape], Tensor],
) -> Tensor:
    """The adjoint of taking windows: `op(piece, shape)` adds up this rank's, and overlaps go to their owners.

    `windows` has the span, stride and padding for each split dim of `x` that counts windows. The result has `shape`.
    """
    reaches, result = [], layout
    for dim, (span, stride, padding) in windows.items():
        rows = layout.on(dim)[0]
        source = rows.recut(shape[dim], (span - 1) // 2 - padding, stride)
        reaches.append(Reach(source, rows, -padding, span - stride - padding, stride))
        result = with_split(result, source)
    local = never_empty(own_piece(x, layout), layout, layout.split_dims, 0)
    sizes = list(result.local_shape(shape))
    for split in layout.off(*windows):
        sizes[split.dim] = local.shape[split.dim]
    halo = Halo(call.grid, reaches, sizes)
    return joined(call, cropped(fold(op(local, halo.extended), halo), result), result)
