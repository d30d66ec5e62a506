"""This module reshards attention's operands to the layouts that a strategy has chosen."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardwise._collectives.adjoint import linear_move
from shardwise._dispatch.call import Call, Operand
from shardwise._dispatch.gather import gather_warning_for
from shardwise._layout import Layout, MeshInfo, Shape
from shardwise._layout.sizes import equal, guard_or_false, statically_known_true
from shardwise._ops.attention.strategy import AlignedOperand, Strategy, choose_strategy
from shardwise._ops.pieces import readonly_piece
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import layout_on, to_local
from shardwise._tensor.spec import without_repeats


class OperandPlan:
    """The plan chooses a strategy for scores of `shape`, and reshards q, k and v for it.

    `operands` are q, k, v and any mask. The plan does not keep them.
    """

    def __init__(self, mesh: MeshInfo, shape: Shape, operands: Sequence[Tensor], grouped: bool, sparse: bool) -> None:
        ndim, k = len(shape), operands[1]
        parts = [AlignedOperand.of(x.shape, layout_on(mesh, x), ndim) for x in operands]
        grouped = grouped and not guard_or_false(k.shape[-3] == 1) and not guard_or_false(k.shape[-3] == shape[-3])
        self.group = shape[-3] // k.shape[-3] if grouped else 1
        """This many query heads share each head of keys. It is 1 if the keys' heads are broadcast."""
        self.mask = parts[3] if len(parts) > 3 else None
        self.strategy = strategy = choose_strategy(shape, self.group, parts[0], parts[1], parts[2], self.mask, sparse)
        self.layouts = [parts[0].layout_following(strategy.rows), strategy.keys, strategy.keys]
        """The operands have these layouts during the work."""
        if self.mask:
            self.layouts.append(self.mask.layout_following(strategy.rows, strategy.columns))
        together = _reshard_packed(operands[:3], self.layouts, strategy.work_axes, self.group)
        self.reshard = together or _reshard_separately(operands[:3], self.layouts, ndim, strategy)
        """This function maps q, k and v to this rank's pieces in those layouts."""


def _reshard_separately(
    operands: Sequence[Tensor], layouts: list[Layout], ndim: int, strategy: Strategy
) -> Callable[..., Sequence[Tensor]]:
    places = [
        _value_and_grad_layouts(x, layout, ndim, strategy.work_axes)
        for x, layout in zip(operands, layouts, strict=False)
    ]
    return lambda *tensors: [to_local(x, *place) for x, place in zip(tensors, places, strict=True)]


def unexpanded_mask(mask: Tensor) -> Tensor:
    """Undo the expansion of a plain mask, so that it is neither copied nor saved at full size."""
    return mask if type(mask) is ShardTensor or mask.requires_grad else without_repeats(mask)


def _for_own_dims(x: Tensor, layout: Layout, ndim: int) -> Layout:
    """Renumber the dims of a layout for `ndim` dims to those of `x`, which may have fewer."""
    layout = layout.with_splits(split.at(split.dim - ndim + x.ndim) for split in layout.splits)
    current = layout_on(layout.mesh, x)
    return current if layout.matches(current) else layout


def _value_and_grad_layouts(x: Tensor, layout: Layout, ndim: int, work_axes: set[int]) -> tuple[Layout, Layout]:
    layout = _for_own_dims(x, layout, ndim)
    copies = work_axes - layout.split_axes
    return layout, layout.summed_over(copies) if copies else layout


def piece_for(x: Tensor, layout: Layout, ndim: int, work_axes: set[int]) -> Tensor:
    """Return the piece of `x` in a layout for `ndim` dims. Its gradient is summed over the other `work_axes`."""
    return to_local(x, *_value_and_grad_layouts(x, layout, ndim, work_axes))


def mask_warning(call: Call, name: str, mask: Tensor, layout: Layout, ndim: int) -> Callable[[], None] | None:
    """Return a function that warns if resharding the mask to `layout` gathers it, or else None.

    A single row or column may be gathered without a warning.
    """
    if mask.ndim < 2 or any(guard_or_false(n == 1) for n in mask.shape[-2:]):
        return None
    operand = Operand(name, call.slot(name), mask, layout_on(layout.mesh, mask))
    return gather_warning_for(call, [(operand, _for_own_dims(mask, layout, ndim))], to_align=True)


def mask_resharder(
    call: Call, name: str, like: Tensor, layout: Layout, ndim: int, work_axes: set[int]
) -> Callable[[Tensor], Tensor]:
    """Return a function that does `piece_for` on a mask or a bias, and warns if that gathers it."""
    place, warn = _value_and_grad_layouts(like, layout, ndim, work_axes), mask_warning(call, name, like, layout, ndim)

    def take(mask: Tensor) -> Tensor:
        if warn:
            warn()
        local = to_local(mask, *place)
        # A view would keep the whole mask alive until backward.
        return local.clone() if layout.splits and type(mask) is not ShardTensor and torch.is_grad_enabled() else local

    return take


def _reshard_packed(
    operands: Sequence[Tensor], targets: Sequence[Layout], work_axes: set[int], group: int
) -> Callable[..., Sequence[Tensor]] | None:
    """Return a function that sends q, k and v in one all-to-all, as Ulysses does for self-attention.

    Return None unless the three are split alike, and each has to move. `group` query heads share each head of keys and
    values, and are stacked with those on a new dim.
    """
    (q, k, v), target = operands, targets[1]
    source, ndim, grouped = layout_on(target.mesh, k), k.ndim, not statically_known_true(group == 1)
    if ndim < 3 or not equal(k.shape, v.shape) or source.partials or source.matches(target):
        return None
    heads = ndim - 3
    queries = target.with_splits(s.scaled(group) if grouped and s.dim == heads else s for s in target.splits)
    alike = all(source.matches(layout_on(target.mesh, x)) for x in (q, v)) and queries.matches(targets[0])
    if not alike or not equal(q.shape, (*k.shape[:-3], k.shape[-3] * group, *k.shape[-2:])):
        return None
    if not source.split_axes == target.split_axes == work_axes or (grouped and source.on(heads)):
        return None
    if source.on(ndim - 1):
        return None

    def stacked(layout: Layout) -> Layout:
        """Give the layout of the stack, whose tokens come first so that what arrives needs no reordering."""
        return layout.with_splits(s.at(0 if s.dim == ndim - 2 else s.dim + 1) for s in layout.splits)

    shape = (k.shape[-2], *k.shape[:-2], group + 2, k.shape[-1])
    move = shape, stacked(source), stacked(target), (), True
    layouts = [layout_on(target.mesh, x) for x in operands]
    key_heads = source.local_shape(k.shape)[heads]

    def take(*tensors: Tensor) -> Sequence[Tensor]:
        q, k, v = [readonly_piece(x, layout).movedim(-2, 0) for x, layout in zip(tensors, layouts, strict=True)]
        if not grouped:
            # Unbinding comes first, so that backward stacks the gradients in the order in which they are sent.
            return [part.movedim(0, -2) for part in linear_move(torch.stack([q, k, v], -2), *move).unbind(-2)]
        sent = torch.cat([q.unflatten(-2, (key_heads, group)), k.unsqueeze(-2), v.unsqueeze(-2)], -2)
        # Copies, since the queries must be one, and views beside it would keep the queries twice.
        parts = linear_move(sent, *move).split_with_sizes([group, 1, 1], -2)
        return [part.contiguous().flatten(-3, -2).movedim(0, -2) for part in parts]

    return take
