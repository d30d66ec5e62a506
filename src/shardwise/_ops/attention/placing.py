"""Taking attention's operands to where a strategy wants them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardwise._dispatch.call import Call, Operand
from shardwise._dispatch.gather import gather_warning_for
from shardwise._layout import Layout, MeshInfo, Shape
from shardwise._layout.sizes import guard_or_false, statically_known_true
from shardwise._ops.attention.exchange import exchange_together
from shardwise._ops.attention.strategy import Aligned, Strategy, choose_strategy
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import layout_on, to_local


class Placing:
    """For scores of `shape`. `operands` are q, k, v and any mask, and are not kept."""

    def __init__(self, mesh: MeshInfo, shape: Shape, operands: Sequence[Tensor], grouped: bool, sparse: bool) -> None:
        ndim, k = len(shape), operands[1]
        parts = [Aligned.of(x.shape, layout_on(mesh, x), ndim) for x in operands]
        grouped = grouped and not guard_or_false(k.shape[-3] == 1) and not guard_or_false(k.shape[-3] == shape[-3])
        self.group = shape[-3] // k.shape[-3] if grouped else 1
        """How many query heads share each head of keys, unless those are broadcast."""
        self.mask = parts[3] if len(parts) > 3 else None
        self.strategy = strategy = choose_strategy(shape, self.group, parts[0], parts[1], parts[2], self.mask, sparse)
        self.layouts = [parts[0].taking(strategy.rows), strategy.keys, strategy.keys]
        """Those of the operands, during the work."""
        if self.mask:
            self.layouts.append(self.mask.taking(strategy.rows, strategy.columns))
        together = exchange_together(operands[:3], self.layouts, strategy.working, self.group)
        self.take = together or _apart(operands[:3], self.layouts, ndim, strategy)
        """From q, k and v to their pieces."""


def _apart(
    operands: Sequence[Tensor], layouts: list[Layout], ndim: int, strategy: Strategy
) -> Callable[..., Sequence[Tensor]]:
    places = [_place(x, layout, ndim, strategy.working) for x, layout in zip(operands, layouts, strict=False)]
    return lambda *tensors: [to_local(x, *place) for x, place in zip(tensors, places, strict=True)]


def without_repeats(mask: Tensor) -> Tensor:
    """An expanded plain mask as it was before, so that it is neither copied nor saved at full size."""
    if type(mask) is not ShardTensor and not mask.requires_grad:
        for dim, step in enumerate(mask.stride()):
            if statically_known_true(step == 0) and guard_or_false(mask.shape[dim] > 1):
                mask = mask.narrow(dim, 0, 1)
    return mask


def _for_own_dims(x: Tensor, layout: Layout, ndim: int) -> Layout:
    layout = layout.with_splits(split.at(split.dim - ndim + x.ndim) for split in layout.splits)
    current = layout_on(layout.mesh, x)
    return current if layout.matches(current) else layout


def _place(x: Tensor, layout: Layout, ndim: int, working: set[int]) -> tuple[Layout, Layout]:
    layout = _for_own_dims(x, layout, ndim)
    copies = working - layout.split_axes
    return layout, layout.summed_over(copies) if copies else layout


def piece_for(x: Tensor, layout: Layout, ndim: int, working: set[int]) -> Tensor:
    """The piece of `x` in a layout for `ndim` dims, where the mesh axes `working` share the work."""
    return to_local(x, *_place(x, layout, ndim, working))


def mask_warning(call: Call, name: str, mask: Tensor, layout: Layout, ndim: int) -> Callable[[], None] | None:
    """What to call if taking the mask to `layout` gathers it. A single row or column may be shared without a word."""
    if mask.ndim < 2 or any(guard_or_false(n == 1) for n in mask.shape[-2:]):
        return None
    operand = Operand(name, call.slot(name), mask, layout_on(layout.mesh, mask))
    return gather_warning_for(call, [(operand, _for_own_dims(mask, layout, ndim))], to_align=True)


def mask_taker(
    call: Call, name: str, like: Tensor, layout: Layout, ndim: int, working: set[int]
) -> Callable[[Tensor], Tensor]:
    """`piece_for` what is added to scores."""
    place, warn = _place(like, layout, ndim, working), mask_warning(call, name, like, layout, ndim)

    def take(mask: Tensor) -> Tensor:
        if warn:
            warn()
        local = to_local(mask, *place)
        # A view would keep the whole mask alive until backward.
        return local.clone() if layout.splits and type(mask) is not ShardTensor and torch.is_grad_enabled() else local

    return take
