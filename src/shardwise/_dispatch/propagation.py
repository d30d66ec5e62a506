"""Sharding propagation: derives the layouts of a call's operands and results from the labels of its rule.

Each split operand *offers* its splits for the labels of its split dims. The offers are merged, and every tensor with
such a label is then split so. In `a @ b`, if `a` is split along its rows, so is the result, and `b` stays whole. If `a`
is split along the inner dim, `b` is cut to match, and each rank gets a partial value of the result. Where offers
conflict, the choice that sends the fewest elements wins.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from shardwise._dispatch.call import Call, Operand, parameters_of
from shardwise._dispatch.registry import DimLabels, Labels, Rule
from shardwise._layout import Layout, Split
from shardwise._layout.guessing import is_large
from shardwise._layout.layout import axes_of, same_splits
from shardwise._layout.sizes import guard_or_false, known, statically_known_true

SplitsByLabel = dict[Hashable, tuple[Split, ...]]
"""The splits that are offered or chosen for each label."""


class Sharding(NamedTuple):
    """The layouts in which one call runs."""

    inputs: list[Layout]
    """The layout to which each operand is moved."""
    gradients: list[Layout]
    """The layout in which the local op's backward leaves each operand's gradient."""
    outputs: list[Layout]
    """The layout in which the local op leaves each result, before any partial values are reduced."""
    blocked: bool
    """Whether an operand is split along a dim that the op needs whole."""
    gathered: list[Operand]
    """The operands that lose a split on the way to their layouts."""
    is_empty: bool
    """Whether this rank's share of the work is empty."""
    contracts: bool
    """Whether the op sums over some dim, so that a plain operand is a weight."""


def propagate(
    call: Call, rule: Rule, dims: DimLabels, partials: tuple[tuple[int, str], ...] = (), follow_first: bool = False
) -> Sharding:
    """Choose the layouts for a call whose dims have the labels `dims`.

    The reductions in `partials` stay pending in all operands and results. With `follow_first`, only the splits of the
    first operand are used, as a write needs, whose target cannot move.
    """
    offers, blocked = [], False
    for operand, labels in zip(call.operands, dims.inputs, strict=True):
        offer: SplitsByLabel = {}
        for dim in operand.layout.split_dims:
            label, size = labels[dim], operand.tensor.shape[dim]
            if may_split(call, dims, label, size):
                offer[label] = operand.layout.on(dim)
            elif label is None or not (dims.broadcasts and guard_or_false(size == 1)):
                blocked = True
        offers.append(offer)

    options = [_merge_offers(offers[:1] if follow_first else offers)]
    if not follow_first:
        rivals = [offer for offer in offers if not _agrees(offer, options[0])]
        options += [_merge_offers([offer, *offers]) for offer in rivals]
        if len(options) == 2 and call.keeps_split and not call.traced and torch.Tag.pointwise in call.op.tags:
            options = options[::-1] if _is_better_centred(options[1], options[0]) else options
    if blocked and not follow_first and not call.op.is_view:
        options = [_move_lost_splits(call, dims, cuts) for cuts in options]
    if call.keeps_split and not follow_first and any(label in dims.summed for label in options[0]) and _is_large(call):
        # Each rank's partial value would be as large as the whole result.
        options.append(
            _move_lost_splits(call, dims, {k: cuts for k, cuts in options[0].items() if k not in dims.summed})
        )
    shardings = [_sharding_from(call, rule, dims, cuts, partials, blocked) for cuts in options]
    return _cheapest(call, shardings) if len(shardings) > 1 else shardings[0]


def _is_better_centred(cuts: SplitsByLabel, other: SplitsByLabel) -> bool:
    """Return whether `cuts` are those of `other`, shifted a little, and more even.

    In a stencil such as `u[2:] + u[:-2] - 2 * u[1:-1]`, the sum so takes the cuts of the middle slice, which the
    remaining operands and the target have too.
    """
    if [(k, s.axes, s.outer) for k in cuts for s in cuts[k]] != [(k, s.axes, s.outer) for k in other for s in other[k]]:
        return False
    ours, theirs = ([n for splits in side.values() for s in splits for n in s.sizes] for side in (cuts, other))
    if any(8 * abs(a - b) > min(a, b) for a, b in zip(ours, theirs, strict=True)):
        return False
    return (sum(n * n for n in ours), theirs) < (sum(n * n for n in theirs), ours)


def _is_large(call: Call) -> bool:
    return is_large(call.output.shape, call.output.dtype.itemsize)


def preserved_partials(call: Call, rule: Rule) -> tuple[tuple[int, str], ...]:
    """Return the pending reductions of the operands that can pass through the op, as they can in `a + b`."""
    partials = call.layout.partials
    if not partials or not rule.additive or any(op in ("min", "max") for _, op in partials):
        return ()
    named = {operand.name for operand in call.operands}
    numbers = any(p.takes_tensors and p.name not in named for p in parameters_of(call.op).values())
    alike = all(o.layout.partials == partials and o.tensor.dtype == call.result_dtype for o in call.operands)
    return partials if alike and not numbers else ()


def may_split(call: Call, dims: DimLabels, label: Hashable | None, size: int) -> bool:
    """Return whether the dims with this label, one of which has `size`, can be split alike in all tensors."""
    if label is None:
        return False
    for operand, labels in zip(call.operands, dims.inputs, strict=True):
        if labels.count(label) > 1:
            return False
        if label in labels:
            other = operand.tensor.shape[labels.index(label)]
            if not (dims.broadcasts and guard_or_false(other == 1)) and not _same_size(other, size):
                return False
    for output, labels in zip(call.outputs, dims.outputs, strict=True):
        if label in labels:
            assert output is not None
            if labels.count(label) > 1 or not _same_size(output.shape[labels.index(label)], size):
                return False
        elif label not in dims.summed and not (output and is_omitted_result(output.shape)):
            return False
    return True


def is_omitted_result(shape: Sequence[int]) -> bool:
    """Return whether `shape` is (0,), which ops give to a result that was not asked for."""
    return len(shape) == 1 and statically_known_true(shape[0] == 0)


def _same_size(a: int, b: int) -> bool:
    """Return whether two sizes are equal. If they depend on data, they are taken to be, and the graph checks it."""
    if guard_or_false(a != b):
        return False
    torch._check(a == b)
    return True


def _agrees(offer: SplitsByLabel, cuts: SplitsByLabel) -> bool:
    """Return whether `cuts` split every label of `offer` as that does."""
    return all(
        label in cuts and same_splits(_splits_at(splits, 0), _splits_at(cuts[label], 0))
        for label, splits in offer.items()
    )


def _splits_at(splits: Sequence[Split], dim: int) -> list[Split]:
    return [split.at(dim) for split in splits]


def _used_axes(cuts: SplitsByLabel) -> set[int]:
    return axes_of(split for splits in cuts.values() for split in splits)


def _merge_offers(offers: Sequence[SplitsByLabel]) -> SplitsByLabel:
    """Combine the offers. A mesh axis can split only one label, so the earlier offer wins a conflict."""
    cuts: SplitsByLabel = {}
    for label, splits in (item for offer in offers for item in offer.items()):
        if label not in cuts and not any(axes_of(splits) & axes_of(other) for other in cuts.values()):
            cuts[label] = splits
    return cuts


def _move_lost_splits(call: Call, dims: DimLabels, cuts: SplitsByLabel) -> SplitsByLabel:
    """Add splits to `cuts`, so that an operand whose split is unusable is split along its longest free dim instead.

    That is an all-to-all in place of a gather.
    """
    for operand, labels in zip(call.operands, dims.inputs, strict=True):
        shape, taken = operand.tensor.shape, _used_axes(cuts)
        lost = [split for split in operand.layout.splits if not guard_or_false(split.extent == 1)]
        axes = tuple(sorted(axes_of(lost) - taken))
        best = None
        for dim, label in enumerate(labels):
            free = axes and label not in cuts and label not in dims.summed and known(shape[dim])
            longer = free and guard_or_false(shape[dim] > (1 if best is None else shape[best]))
            if longer and may_split(call, dims, label, shape[dim]):
                best = dim
        if best is not None:
            cuts = {**cuts, labels[best]: (Split.chunked(best, axes, shape[best], call.mesh),)}
    return cuts


def _sharding_from(
    call: Call, rule: Rule, dims: DimLabels, cuts: SplitsByLabel, partials: tuple[tuple[int, str], ...], blocked: bool
) -> Sharding:
    """Work out all layouts of the call, given the splits that have been chosen for its labels."""
    mesh = call.mesh
    working = _used_axes(cuts)

    def layout(labels: Labels, shape: Sequence[int]) -> Layout:
        splits = [
            split
            for dim, label in enumerate(labels)
            if label in cuts and not _broadcasts(shape[dim], cuts[label])
            for split in _splits_at(cuts[label], dim)
        ]
        return Layout(mesh, tuple(splits), partials)

    outputs, summing = [], set()
    for output, labels in zip(call.outputs, dims.outputs, strict=True):
        outputs.append(layout(labels, output.shape if output else ()))
        lost = {a for label in dims.summed if label in cuts and label not in labels for a in axes_of(cuts[label])}
        outputs[-1] = _with_sums(outputs[-1], lost)
        summing |= lost

    inputs, gradients, gathered = [], [], []
    for operand, labels in zip(call.operands, dims.inputs, strict=True):
        value = layout(labels, operand.tensor.shape)
        once = summing if operand.name in rule.added else set()
        gradient = value.summed_over(working - value.split_axes - once)
        value = _with_sums(value, once) if rule.reads_values else value._replace(partials=operand.layout.partials)
        value = operand.layout if value.matches(operand.layout) else value
        inputs.append(value)
        gradients.append(value if not value.partials and not gradient.partials else gradient)
        if loses_split(operand, value):
            gathered.append(operand)
    is_empty = not rule.takes_empty and any(
        guard_or_false(s.size(mesh) == 0) for splits in cuts.values() for s in splits
    )
    return Sharding(inputs, gradients, outputs, blocked, gathered, is_empty, bool(dims.summed))


def loses_split(operand: Operand, layout: Layout) -> bool:
    """Return whether moving the operand to `layout` is a gather. Sharing the one row of a dim of size 1 is not."""
    apart = layout.split_axes | {axis for axis, op in layout.partials if op == "sum"}
    return any(set(s.axes) - apart and not guard_or_false(s.extent == 1) for s in operand.layout.splits)


def _broadcasts(size: int, splits: Sequence[Split]) -> bool:
    """Return whether a dim of `size` is broadcast along a longer dim that has these splits, and so stays whole."""
    return guard_or_false(size == 1) and not guard_or_false(math.prod(split.extent for split in splits) == 1)


def _with_sums(layout: Layout, axes: set[int]) -> Layout:
    return layout._replace(partials=tuple(sorted((*layout.partials, *((a, "sum") for a in axes))))) if axes else layout


def _cheapest(call: Call, shardings: list[Sharding]) -> Sharding:
    """Return the sharding that sends the fewest elements, or if sizes depend on data, gathers the fewest operands."""
    if not known(*(n for operand in call.operands for n in operand.tensor.shape)):
        return min(shardings, key=lambda sharding: len(sharding.gathered))

    def cost(sharding: Sharding) -> int:
        ranks, total = call.mesh.count(call.mesh.axes), 0
        for operand, layout in zip(call.operands, sharding.inputs, strict=True):
            if operand.layout.splits and layout is not operand.layout:
                total += operand.tensor.numel() * (ranks // call.mesh.count(layout.split_axes))
        for output, layout in zip(call.outputs, sharding.outputs, strict=True):
            if output and layout.partials:
                total += 2 * math.prod(output.shape) * (ranks // call.mesh.count(layout.split_axes))
        return total

    best = shardings[0]
    for sharding in shardings[1:]:
        best = sharding if guard_or_false(cost(sharding) < cost(best)) else best
    return best
