"""This module turns a kernel's rule and its operands into the layouts of one call. All ranks reach the same plan."""

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache, reduce
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._api.kernels.rules import RuleLabels, pattern_of
from shardwise._dispatch.call import ArgumentSlot, Geometry, Operand
from shardwise._dispatch.pattern import PatternMatch
from shardwise._dispatch.propagation import loses_split, propagate
from shardwise._dispatch.registry import DimLabels, Labels, Rule
from shardwise._layout import Layout, MeshInfo, Shape, Split, cuts
from shardwise._layout.arranging import axes_on, in_ranges, with_split
from shardwise._layout.layout import axes_of
from shardwise._layout.sizes import guard_or_false
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import common_mesh, layout_on
from shardwise._tensor.spec import Spec
from shardwise._torch.tracing import size_hint


class PlanRequest(NamedTuple):
    """A request has all that planning needs beside the tensors. It passes through a graph as a tuple of constants."""

    kernel: str
    rule_labels: tuple[str, ...]
    names: tuple[str, ...]
    """These name the operands. The items of a list share a name, and a module's weights have ones like "self.bias"."""
    places: tuple[str, ...]
    """These are the arguments that the rule's unnamed entries stand for. An empty name marks one that is None."""
    halo: tuple[str, ...]
    """These labels have a halo."""
    broadcasts: bool
    """If true, the kernel broadcasts a dim of size 1 under any label, and otherwise only for `grouped` and `...`."""


class KernelPlan(NamedTuple):
    """A plan has the layout in which the kernel gets each operand, and that of the operand's gradient."""

    mesh: MeshInfo
    inputs: list[Layout]
    gradients: list[Layout]
    match: PatternMatch
    cuts: dict[Hashable, tuple[Split, ...]]
    """These are the splits of each label that stays split. A grouped label counts whole groups."""
    gathered: list[int]
    """These are the positions of the operands that lose a split."""
    reason: str
    """This says why they lose it, for the warning."""
    traced: bool
    padded: list[Hashable]
    """For these labels this rank gets a dummy row, since it has none and kernels refuse empty tensors."""
    specs: dict[Hashable, tuple[Hashable, Spec]]
    """This caches, by a result's labels, the geometry of its piece in the last eager call and the spec made for it."""


class RuleDoesNotFit(Exception):
    """Planning raises this if the rule does not fit a call. The message is the reason."""


class _GroupedShape(NamedTuple):
    """This stands for an operand in propagation, with a grouped dim counted in groups."""

    shape: Shape
    elements: int

    def numel(self) -> int:
        return self.elements


def plan_for(request: tuple[Any, ...], tensors: Sequence[Tensor]) -> KernelPlan:
    """Return the plan for the fields of a `PlanRequest`, or raise `RuleDoesNotFit`. Eager code caches it."""
    specs = [x._spec for x in tensors if type(x) is ShardTensor]
    meshes = [spec.layout.mesh for spec in specs]
    mesh = reduce(common_mesh, sorted(meshes, key=lambda mesh: not mesh.keeps_split))
    if any(x.layout is not torch.strided or (type(x) is not ShardTensor and hasattr(x, "placements")) for x in tensors):
        raise RuleDoesNotFit("it takes no sparse tensor and no DTensor")
    operands = tuple([(tuple(x.shape), layout_on(mesh, x)) for x in tensors])
    plan = _make_plan if specs[0].traced else _cached_plan
    return plan(request, operands, mesh, specs[0].dtype, specs[0].traced)


def _make_plan(
    fields: tuple[Any, ...], given: tuple[tuple[Shape, Layout], ...], mesh: MeshInfo, dtype: torch.dtype, traced: bool
) -> KernelPlan:
    request = PlanRequest(*fields)
    rule_labels = RuleLabels(*request.rule_labels)
    pattern, shapes = pattern_of(rule_labels), [shape for shape, _ in given]
    match = _match_labels(request, rule_labels, shapes)
    sizes = _label_sizes(request.names, shapes, match.inputs, rule_labels.grouped.split())
    kept = _kept_whole(request, rule_labels, shapes, match.inputs, sizes)
    match = match._replace(inputs=[[None if label in kept else label for label in labels] for labels in match.inputs])
    operands, factors = [], []
    for name, (shape, layout), labels in zip(request.names, given, match.inputs, strict=True):
        per_group = {
            dim: shape[dim] // sizes[label]
            for dim, label in enumerate(labels)
            if label in rule_labels.grouped.split() and label in sizes and guard_or_false(shape[dim] > sizes[label])
        }
        layout = in_ranges(layout, shape, [dim for dim, label in enumerate(labels) if label in request.halo])
        facts: Any = _GroupedShape(tuple(n // per_group.get(dim, 1) for dim, n in enumerate(shape)), math.prod(shape))
        operands.append(Operand(name, ArgumentSlot(name), facts, _in_groups(layout, shape, per_group)))
        factors.append(per_group)
    written = [labels for name, labels in zip(request.names, match.inputs) if name in rule_labels.written.split()]
    gives_nothing = bool(written) and match.outputs == [[]] and not pattern.summed
    outputs = [*written, *(match.result(i) for i in range(0 if gives_nothing else len(match.outputs)))]
    shapes_out = [Geometry(tuple(sizes.get(label, 1) for label in labels), (), 0, dtype) for labels in outputs]
    call: Any = SimpleNamespace(
        op=SimpleNamespace(is_view=False), mesh=mesh, keeps_split=False, operands=operands, outputs=shapes_out
    )
    dims = DimLabels(match.inputs, outputs, pattern.summed)
    # What the kernel adds a sum to counts once, as that which it adds to a sum does.
    totals = [
        name
        for name, labels in zip(request.names, match.inputs)
        if name in rule_labels.written.split() and not pattern.summed & set(labels)
    ]
    sharding = propagate(call, Rule(lambda _: dims, frozenset([*rule_labels.added.split(), *totals])), dims)

    chosen: dict[Hashable, tuple[Split, ...]] = {}
    for labels, layout in zip(match.inputs, sharding.inputs, strict=True):
        chosen |= {labels[dim]: layout.on(dim) for dim in layout.split_dims}
    inputs, gradients = (
        [_in_rows(layout, per_group, own) for layout, per_group, (_, own) in zip(side, factors, given, strict=True)]
        for side in (sharding.inputs, sharding.gradients)
    )
    gathered = [i for i, operand in enumerate(operands) if loses_split(operand, sharding.inputs[i])]
    reason = "its rule needs the split dim whole, and has no other label that can take the split"
    if gathered and kept:
        reason = " and ".join(kept.values())
    elif gathered and not sharding.blocked:
        reason = "the operands are split along dims that do not match"
    real = rule_labels.summed.split() if any(value.partials for value in inputs) else ()  # for what is `added` to a sum
    empty = [label for label, splits in chosen.items() if any(guard_or_false(s.size(mesh) == 0) for s in splits)]
    padded = [label for label in empty if label not in real]
    return KernelPlan(mesh, inputs, gradients, match, chosen, gathered, reason, traced, padded, {})


_cached_plan = lru_cache(maxsize=1024)(_make_plan)


def plans_made() -> int:
    """Count how often eager code has asked for a plan, which tells `testing` that a rule has been used."""
    return sum(_cached_plan.cache_info()[:2])


def _match_labels(request: PlanRequest, rule_labels: RuleLabels, shapes: list[Shape]) -> PatternMatch:
    """Give each dim of each operand its label from the rule, or raise `RuleDoesNotFit`."""
    pattern, places = pattern_of(rule_labels), [place for place in request.places if place]
    has_gap = "" in request.places[: request.places.index(places[-1])] if places else False
    for form in pattern.alternatives if has_gap else ():
        if form.names.count(None) > len(set(places) - set(form.names)):
            raise RuleDoesNotFit("an argument is None, and the rule's entries do not say which. Name their arguments")
    match = pattern.match(places, list(zip(request.names, map(len, shapes), strict=True)))
    if match is None:
        dims = {name: len(shape) for name, shape in zip(request.names, shapes, strict=True) if "." not in name}
        raise RuleDoesNotFit(f"its rule {rule_labels.dims!r} does not fit arguments with these numbers of dims: {dims}")
    if missing := [name for name in request.names if name not in match.named and "." not in name]:
        raise RuleDoesNotFit(f"its rule has no entry for the tensor {missing[0]!r}")
    return match


def _label_sizes(
    names: Sequence[str], shapes: list[Shape], inputs: list[Labels], grouped: list[str]
) -> dict[Hashable, int]:
    """Return each label's size, which for a grouped one is the number of groups. A dim of size 1 broadcasts."""
    sizes: dict[Hashable, int] = {}
    owners: dict[Hashable, str] = {}
    for name, shape, labels in zip(names, shapes, inputs, strict=True):
        for label, size in zip(labels, shape, strict=True):
            if label is None or guard_or_false(size == 1):
                continue
            known, owner = sizes.setdefault(label, size), owners.setdefault(label, name)
            if not guard_or_false(known != size):
                continue
            if label in grouped and known and size:
                sizes[label] = math.gcd(int(known), int(size))
                continue
            advice = f". If some heads share others, pass grouped={label!r}" if isinstance(label, str) else ""
            raise RuleDoesNotFit(
                f"the dim {label if isinstance(label, str) else '...'!r} of its rule has the size {size_hint(known)} "
                f"in {owner!r} and {size_hint(size)} in {name!r}{advice}"
            )
    return sizes


def _kept_whole(
    request: PlanRequest, rule_labels: RuleLabels, shapes: list[Shape], inputs: list[Labels], sizes: dict[Hashable, int]
) -> dict[Hashable, str]:
    """Return the labels that this call's sizes do not allow to be split, each with the reason.

    A batch of 1 may stand for many packed documents. Its kernel would reach beyond a piece of their states.
    """
    kept: dict[Hashable, str] = {}
    for name, shape, labels in zip(request.names, shapes, inputs, strict=True):
        for label, size in zip(labels, shape, strict=True):
            if label in rule_labels.mean.split() and guard_or_false(size == 0):
                kept[label] = f"its mean over {label!r} has no rows"
            elif request.broadcasts or not isinstance(label, str) or label in rule_labels.grouped.split():
                continue
            elif label in sizes and guard_or_false(size == 1):
                kept[label] = (
                    f"the dim {label!r} of its rule has the size 1 in {name!r} and {size_hint(sizes[label])} "
                    f"elsewhere. If the kernel broadcasts it, pass grouped={label!r}"
                )
    return kept


def _in_groups(layout: Layout, shape: Shape, per_group: dict[int, int]) -> Layout:
    """Count the grouped dims of `layout` in groups, with new cuts where the old ones fall inside a group."""
    for dim, factor in per_group.items():
        if layout.on(dim):
            split, groups = layout.plain_split(dim), shape[dim] // factor
            sizes = split and cuts.divided(split.sizes, groups, 1, factor)
            chunked = Split.chunked(dim, axes_on(layout, [dim]), groups, layout.mesh)
            layout = with_split(layout, split._replace(sizes=sizes) if split and sizes else chunked)
    return layout


def _in_rows(layout: Layout, per_group: dict[int, int], own: Layout) -> Layout:
    """Undo `_in_groups`. Return `own` itself if the result equals it, since `to_local` compares by identity."""
    layout = scale_layout(layout, per_group)
    return own if layout.matches(own) else layout


def scale_layout(layout: Layout, factors: dict[int, int]) -> Layout:
    """Return `layout` with each row of the dims in `factors` turned into so many rows."""
    last = {split.dim: split for split in layout.splits}
    return layout.with_splits(
        split.scaled(factors[split.dim]) if split.dim in factors and split is last[split.dim] else split
        for split in layout.splits
    )


def axes_for(plan: KernelPlan, labels: Sequence[Hashable]) -> set[int]:
    """Return the mesh axes that split these labels."""
    return axes_of(split for label in labels for split in plan.cuts.get(label, ()))
