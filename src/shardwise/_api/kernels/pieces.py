"""This module takes the pieces that a kernel gets, and joins its results.

A graph holds `enter` and `leave` as one node each, with the kernel traced between them. Each looks up the plan anew.
"""

import math
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from shardwise._api.kernels import fallback
from shardwise._api.kernels.draws import HAS_DRAWN, has_drawn
from shardwise._api.kernels.planning import KernelPlan, PlanRequest, RuleDoesNotFit, axes_for, plan_for, scale_layout
from shardwise._api.kernels.rules import RuleLabels
from shardwise._api.local_map import find_stray_weight, tie_to_inputs
from shardwise._collectives.halo import Halo, exchange_halo
from shardwise._dispatch.padding import gate_gradient, with_extra_row
from shardwise._dispatch.propagation import is_omitted_result
from shardwise._dispatch.registry import Labels
from shardwise._graph.library import graph_call
from shardwise._layout import Layout, Split
from shardwise._layout.halo import HaloSpec
from shardwise._layout.sizes import guard_or_false, sym_max, sym_min
from shardwise._refusal import refusal
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import from_local, to_local
from shardwise._tensor.materialized import note_write
from shardwise._tensor.spec import Order, dense_spec, order_of
from shardwise._torch.dynamo import hard_error
from shardwise._torch.tensors import storage_id
from shardwise._torch.tracing import has_traced_a_draw, size_hint, watch_for_draws

HaloWidths = dict[Hashable, tuple[int, int]]


@graph_call
def enter(fields: tuple[Any, ...], widths: Sequence[int], tensors: list[Tensor]) -> list[Tensor]:
    """Return this rank's piece of each operand, for the `fields` of a `PlanRequest`.

    `widths` has the rows before and after a piece, for each label with a halo.
    """
    request = PlanRequest(*fields)
    rule_labels = RuleLabels(*request.rule_labels)
    try:
        plan = plan_for(fields, tensors)
    except RuleDoesNotFit as reason:
        return fallback.enter_whole(request.kernel, request.names, str(reason), tensors)
    if plan.gathered:
        fallback.warn_rule_unused(request.kernel, [(request.names[i], tensors[i]) for i in plan.gathered], plan.reason)
    margins, written = _margins(plan, request, widths), rule_labels.written.split()
    padded = plan.padded
    pieces = []
    for name, x, value, grad, labels in zip(request.names, tensors, plan.inputs, plan.gradients, plan.match.inputs):
        if margins and any(labels[dim] in margins for dim in value.split_dims):
            local = _with_halo(x, value, grad, labels, margins)
        else:
            local = to_local(x, value, grad)
        if name in written:
            local = local if _is_written_in_place(x, value, padded) else local.clone()
        elif value.splits and x.is_contiguous():  # a kernel may rely on that, and a cut or a halo is a strided view
            local = local.contiguous()
        pieces.append(_padded(local, x, value, labels, plan, padded, margins) if padded else local)
    if plan.traced:
        watch_for_draws()
    return pieces


def _margins(plan: KernelPlan, request: PlanRequest, widths: Sequence[int]) -> HaloWidths:
    pairs = zip(request.halo, widths[::2], widths[1::2], strict=True)
    return {label: (before, after) for label, before, after in pairs if label in plan.cuts}


def _halo_inside(split: Split, layout: Layout, before: int, after: int) -> tuple[int, int]:
    """Count the halo's rows that lie inside the tensor. The kernel treats the tensor's ends as it always does."""
    start = split.start(layout.mesh)
    return sym_min(before, start), sym_min(after, split.total - start - split.size(layout.mesh))


def _with_halo(x: Tensor, value: Layout, grad: Layout, labels: Labels, margins: HaloWidths) -> Tensor:
    splits = [(split, margins[labels[split.dim]]) for split in value.splits if labels[split.dim] in margins]
    local = to_local(x, value, grad)
    halo_specs = [HaloSpec(split, split, -before, after) for split, (before, after) in splits]
    local = exchange_halo(local, Halo(value.mesh, halo_specs, local.shape), None)
    for split, (before, after) in splits:
        size, (first, last) = split.size(value.mesh), _halo_inside(split, value, before, after)
        if not guard_or_false(size == 0):  # an empty rank has got a whole window of zeros
            local = local.narrow(split.dim, before - first, first + size + last)
    return local


def _padded(
    local: Tensor,
    x: Tensor,
    value: Layout,
    labels: Labels,
    plan: KernelPlan,
    padded: list[Hashable],
    margins: HaloWidths,
) -> Tensor:
    """Give an empty piece a dummy row, or a dummy group of rows, along each label that is `padded`."""
    if local.requires_grad:  # whatever the dummy row gives, it adds nothing to a gradient
        local = gate_gradient(local, local.new_zeros((), dtype=torch.bool))
    for dim in value.split_dims:
        if labels[dim] in padded and labels[dim] not in margins:
            rows = x.shape[dim] // sym_max(math.prod(split.extent for split in plan.cuts[labels[dim]]), 1)
            fill = 0.5 if x.is_floating_point() or x.is_complex() else x.dtype is torch.bool
            local = with_extra_row(local, dim, fill, sym_max(rows, 1))
    return local


def _is_written_in_place(x: Tensor, value: Layout, padded: list[Hashable]) -> TypeGuard[ShardTensor]:
    """Tell whether the kernel may write straight to the piece of `x`, and not to a copy that is copied back.

    All ranks decide alike if any has to send.
    """
    if type(x) is not ShardTensor or x._spec.traced or (x.requires_grad and torch.is_grad_enabled()):
        return False
    return x._spec.layout is value and x._materialized is None and not (padded or torch.is_grad_enabled())


@graph_call
def leave(
    fields: tuple[Any, ...],
    widths: Sequence[int],
    tensors: list[Tensor],
    pieces: list[Tensor],
    results: list[Tensor],
    positions: tuple[int, ...],
    counts: list[Tensor],
    has_when: bool,
) -> list[Tensor]:
    """Carry the kernel's writes back, and join its `results`, whose entries in the rule are at `positions`.

    `counts` has this rank's number of items in a mean, or nothing if that is its number of rows. A graph does not
    show whether a random custom op draws in this call, so a rule that `has_when` is taken to exclude those that do.
    """
    request = PlanRequest(*fields)
    rule_labels = RuleLabels(*request.rule_labels)
    try:
        plan = plan_for(fields, tensors)
    except RuleDoesNotFit:
        return fallback.leave_whole(tensors, pieces, results)
    if plan.traced and plan.cuts and has_traced_a_draw(in_custom_ops=not has_when):
        raise hard_error(f"{request.kernel} {HAS_DRAWN}")
    if plan.cuts and (problem := find_stray_weight(results, pieces)):
        raise refusal(f"{request.kernel} has a rule, but its results cannot be joined. {problem}")
    joiner = _Joiner(request, rule_labels, plan, _margins(plan, request, widths), counts)
    targets = {}
    for name, x, local, value, labels in zip(request.names, tensors, pieces, plan.inputs, plan.match.inputs):
        if name in rule_labels.written.split():
            targets[id(local)] = x
            if _is_written_in_place(x, value, joiner.padded):
                increment_version(x)
                note_write(x)
            else:
                x.copy_(joiner.joined(local, labels, f"argument {name!r}"))
    new = [y for y in results if id(y) not in targets]
    if torch.is_grad_enabled() and any(y.requires_grad for y in new):
        # Autograd would not see that a write to a result which is an argument's memory changes that argument too.
        given = {storage_id(x) for x in pieces if x.requires_grad}
        new = [y.clone() if storage_id(y) in given else y for y in new]
        # Eager code may branch on its piece's values, and a rank that has not used a weight must still join its sum.
        inputs = [x for x in pieces if x.requires_grad] if plan.cuts and not plan.traced else []
        tracked = iter(tie_to_inputs([y for y in new if y.requires_grad], inputs, not plan.traced))
        new = [next(tracked) if y.requires_grad else y for y in new]
    rest = iter(new)
    return [
        targets[id(y)] if id(y) in targets else joiner.joined(next(rest), plan.match.result(i, y.ndim), f"result {i}")
        for i, y in zip(positions, results, strict=True)
    ]


class _Joiner:
    """The joiner makes one tensor of what the kernel has returned on each rank."""

    def __init__(
        self, request: PlanRequest, rule_labels: RuleLabels, plan: KernelPlan, margins: HaloWidths, counts: list[Tensor]
    ):
        self.kernel, self.rule_labels, self.plan = request.kernel, rule_labels, plan
        self.margins, self.counts, self.padded = margins, counts, plan.padded
        self._weight: Any = None

    def joined(self, local: Tensor, labels: Labels, what: str) -> Tensor:
        """Join a local result whose dims have these `labels`. `what` names it in errors."""
        plan, mesh = self.plan, self.plan.mesh
        is_direct = not (plan.traced or self.margins or self.padded or self.counts)
        geometry = is_direct and (local.shape, local.stride(), local.dtype, local.is_meta)
        known_geometry, spec = plan.specs.get(tuple(labels), (None, None))
        if spec is not None and geometry == known_geometry:
            return from_local(local, spec.layout, spec.layout, spec, spec.layout.is_whole)
        splits = [split.at(dim) for dim, label in enumerate(labels) for split in plan.cuts.get(label, ())]
        layout, factors = Layout(mesh, tuple(splits)), {}
        order = _order(local, layout)
        for dim in layout.split_dims:
            local, factors[dim] = self._own_rows(local, layout, dim, labels[dim], what)
        layout = scale_layout(layout, {dim: n for dim, n in factors.items() if not guard_or_false(n == 1)})
        value, dtype = layout, local.dtype
        if self.counts and local.requires_grad and plan.cuts.keys() & labels & set(self.rule_labels.mean.split()):
            raise refusal(
                f"{self.kernel} has a rule with `count`, and its {what} has rows with gradients beside a mean. A rank "
                "without items would lose those. Detach it, or give the rule to a function that has only the mean."
            )
        if lost := [label for label in plan.cuts if label not in labels]:
            if not splits and is_omitted_result(local.shape):  # a result that was not asked for
                return local
            local, value = self._summand(local, lost, what), layout.summed_over(axes_for(plan, lost))
        spec = dense_spec(layout.whole_shape(local.shape), order, local.dtype, layout, plan.traced)
        if is_direct and not lost:
            plan.specs[tuple(labels)] = geometry, spec
        value = value if lost else spec.layout
        result = from_local(local, value, spec.layout, spec, layout.is_whole)
        return result if local.dtype is dtype else result.to(dtype)

    def _own_rows(self, local: Tensor, layout: Layout, dim: int, label: Hashable, what: str) -> tuple[Tensor, int]:
        """Crop the halo and padding from `local` along `dim`. Also return its rows for each row of the label."""
        own, found = layout.local_shape(local.shape)[dim], local.shape[dim]
        first, given = 0, 1 if label in self.padded else own
        if label in self.margins:
            first, last = self.margins[label]
            if label not in self.padded:
                first, last = _halo_inside(layout.on(dim)[0], layout, first, last)
            given = first + given + last
        factor = found // sym_max(given, 1) if label in self.rule_labels.grouped.split() else 1
        if guard_or_false(found != given * factor):
            raise refusal(
                f"The rule {self.rule_labels.dims!r} is not true of {self.kernel}: on a piece with {size_hint(given)} "
                f"rows of {label!r}, its {what} has the shape {tuple(map(size_hint, local.shape))}. Write `_` for a "
                "dim whose size the kernel changes."
            )
        torch._check(found == given * factor)
        if label in self.margins or label in self.padded:
            local = local.narrow(dim, first, own * factor)
        return local, factor

    def _summand(self, local: Tensor, lost: list[Hashable], what: str) -> Tensor:
        """Return this rank's partial value of a result that lacks the split labels `lost`."""
        averaged = self.rule_labels.mean.split()
        if stray := [label for label in lost if label not in (*averaged, *self.rule_labels.summed.split())]:
            raise refusal(
                f"The rule {self.rule_labels.dims!r} is not true of {self.kernel}: its {what} has {local.ndim} dims, "
                f"and lacks the split dim {stray[0]!r}. Give it its labels, or list that one in `summed` or `mean`."
            )
        if any(label in self.padded for label in lost):
            local = torch.where(local.new_zeros((), dtype=torch.bool), local, torch.zeros_like(local))
        if not averaged:
            return local
        weight = self._mean_weight([label for label in lost if label in averaged])
        local = local.to(torch.promote_types(local.dtype, torch.float32))
        if isinstance(weight, Tensor):  # a mean over no items may be NaN
            return torch.where(weight > 0, local, 0) * weight.to(local.dtype)
        return local * weight

    def _mean_weight(self, labels: list[Hashable]) -> Any:
        """Return this rank's fraction of all the items in a mean. If there are none, weigh the ranks by their rows."""
        mesh = self.plan.mesh
        splits = [split for label in labels for split in self.plan.cuts[label]]
        rows = math.prod(s.size(mesh) for s in splits) / sym_max(math.prod(s.total for s in splits), 1)
        if self.counts and self._weight is None:
            count = self.counts[0].detach().double() * (not self.padded)
            spec = dense_spec(count.shape, None, count.dtype, mesh.whole, self.plan.traced)
            total = from_local(count, mesh.whole.summed_over(axes_for(self.plan, labels)), mesh.whole, spec, True)
            self._weight = torch.where(total > 0, count / total, torch.ones_like(total) * rows)
        return self._weight if self.counts else rows


def _order(local: Tensor, layout: Layout) -> Order:
    """Return the order of a result's dims in memory, or None unless all ranks can tell it from their strides."""
    if any(type(size) is not int for size in local.shape) or torch.compiler.is_compiling() or local.is_meta:
        return None
    order = order_of(local.shape, local.stride())
    return order if order and all(min(split.sizes) > 1 for split in layout.splits) else None


@graph_call
def gate_by_count(pieces: list[Tensor], count: Tensor) -> list[Tensor]:
    """Zero the pieces' gradients if this rank has no items in a mean, where a kernel may give NaN."""
    has_items = count > 0
    return [gate_gradient(x, has_items) if x.requires_grad else x for x in pieces]


def require_no_draw(fields: tuple[Any, ...], tensors: list[Tensor], state: Tensor) -> None:
    """Raise if a kernel that ran on split pieces has drawn random numbers since `state` was taken."""
    with suppress(RuleDoesNotFit):
        if has_drawn(tensors[0].device, state) and plan_for(fields, tensors).cuts:
            raise refusal(f"{fields[0]} {HAS_DRAWN}")
