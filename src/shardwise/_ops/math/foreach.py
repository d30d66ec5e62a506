"""The foreach and fused ops that optimizers use, over lists that may mix plain tensors, split ones and DTensors."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwise._collectives.move import move
from shardwise._dispatch.call import Call, parameters_of
from shardwise._dispatch.registry import decomposition
from shardwise._layout import Layout, Split
from shardwise._layout.sizes import equal
from shardwise._refusal import refusal
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import layout_on, piece
from shardwise._tensor.materialized import note_write
from shardwise._torch.dispatcher import aten_names, run_generic_kernel, tracking_versions
from shardwise._torch.tensors import allow_foreach

_FAMILIES = {name.partition(".")[0] for name in aten_names()}
_NORM = torch.ops.aten._foreach_norm.Scalar

allow_foreach(ShardTensor)


def mesh_by_mesh(call: Call) -> Any:
    """Make one call for the items on each mesh, going by the first list, and one more for the plain items."""
    leads = next(a for a in call.args if isinstance(a, list | tuple))
    groups: dict[Any, list[int]] = {}
    for i, x in enumerate(leads):
        groups.setdefault((x.device_mesh, type(x)) if isinstance(x, ShardTensor | DTensor) else None, []).append(i)

    def part(value: Any, items: list[int]) -> Any:
        if isinstance(value, list | tuple):
            return [value[i] for i in items] if value else value
        if isinstance(value, Tensor) and value is call.get("scalars"):
            return value[items]
        # Clipping scales all gradients by one number, which is a DTensor if any of them is.
        return value.full_tensor() if isinstance(value, DTensor) and not isinstance(leads[items[0]], DTensor) else value

    def run(items: list[int], op: Any) -> Any:
        return op(*(part(a, items) for a in call.args), **{k: part(a, items) for k, a in call.kwargs.items()})

    if any(isinstance(a, list | tuple) and len(a) not in (0, len(leads)) for a in call.args):
        raise RuntimeError(f"{call.op}: all lists must have the length of the first, {len(leads)}.")
    if len(groups) == 1:
        # The items at one index lie on different meshes, and each op on them finds where they meet.
        if not call.op.name().startswith("aten::_foreach_"):
            raise refusal(f"{call.op} needs a parameter, its gradient and its state on one mesh. Pass fused=False.")
        return run(list(range(len(leads))), lambda *args, **kwargs: run_generic_kernel(call.op, args, kwargs))
    results: dict[int, Tensor] = {}
    for items in groups.values():
        results.update(zip(items, run(items, call.op) or (), strict=False))
    return [results[i] for i in range(len(leads))] if call.op._schema.returns else None


@decomposition((name for name in _FAMILIES if name.startswith("aten::_foreach_")), "first")
def foreach(call: Call) -> Any:
    """Make one call on all pieces where that is enough, or else run torch's own loop over the items."""
    if call.has_mixed_meshes:
        return mesh_by_mesh(call)
    tracked = torch.is_grad_enabled() and any(operand.tensor.requires_grad for operand in call.operands)
    if call.op is _NORM and not (tracked or call.traced) and call["dtype"] is None and call["ord"] > 0:
        return norms(call)
    leads = call.args[0]
    if call.name.endswith("_") and not tracked:
        items = [operand for operand in call.operands if operand.slot.item is not None]
        alike = all(
            (item := operand.slot.item or 0) < len(leads)
            and equal(operand.tensor.shape, leads[item].shape)
            and operand.layout.matches(layout_on(call.mesh, leads[item]).reduced)
            for operand in items
        )
        # A materialised view would miss this call's writes to its base, and then undo them.
        if alike and not any(getattr(operand.tensor, "_materialized", None) for operand in items):
            return on_pieces(call)
    return run_generic_kernel(call.op, call.args, call.kwargs)


def norms(call: Call) -> Any:
    """Compute each norm from its pieces' norms, so that tensors split over the same axes share one collective."""
    order, groups = call["ord"], defaultdict(list)
    found = [None] * len(call.operands)
    for i, (_, _, x, layout) in enumerate(call.operands):
        if layout.splits and not layout.partials and x.numel() and x.dtype in (torch.float32, torch.float64):
            groups[tuple(sorted(layout.split_axes)), x.dtype, x.device].append(i)
        else:
            found[i] = torch.linalg.vector_norm(x, order)
    for (axes, _, _), items in groups.items():
        pieces = [piece(call.operands[i].tensor, call.operands[i].layout) for i in items]
        own = torch.stack(call.op([x if x.numel() else x.new_zeros(1) for x in pieces], order))
        count = call.mesh.count(axes)
        rows = Layout(call.mesh, (Split(0, axes, (1,) * count),))
        totals = torch.linalg.vector_norm(move(own[None], (count, len(items)), rows, call.mesh.whole), order, 0)
        for i, total in zip(items, totals, strict=True):
            found[i] = total.clone()
    return found


@decomposition("_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_", "first")
def on_pieces(call: Call) -> Any:
    """Run an elementwise update in place on the pieces. The items at one index are laid out like the first list's."""
    if call.has_mixed_meshes:
        return mesh_by_mesh(call)
    leads, moved = call.args[0], []

    def local(operand: Any) -> Tensor:
        x, item = operand.tensor, operand.slot.item
        follows = item is not None and x.ndim == leads[item].ndim
        layout = layout_on(call.mesh, leads[item]).reduced if follows else call.mesh.whole
        layout = operand.layout if operand.layout.matches(layout) else layout
        found = piece(x, layout)
        if layout is not operand.layout:
            # Fused kernels read raw memory, so all items at an index need the same strides.
            found = torch.empty_like(piece(leads[item], layout), dtype=x.dtype).copy_(found) if follows else found
        if parameters_of(call.op)[operand.name].written:
            moved.append((operand, found, layout))
        return found

    with torch.no_grad():
        args, kwargs = call.map_operands(local)
        with tracking_versions():
            call.op(*args, **kwargs)
            for operand, found, layout in moved:
                x = operand.tensor
                if layout is not operand.layout:
                    piece(x, operand.layout).copy_(move(found, x.shape, layout, operand.layout))
                if type(x) is ShardTensor:
                    note_write(x)
                    torch.autograd.graph.increment_version(x)
    return None


@decomposition("_amp_foreach_non_finite_check_and_unscale_", "first")
def unscale(call: Call) -> Any:
    """Unscale gradients for `GradScaler`. All ranks learn of an overflow in any piece, and skip the same step."""
    if call.has_mixed_meshes:
        return mesh_by_mesh(call)
    grads, found, scale = call.args
    if type(found) is ShardTensor or any(operand.layout.partials for operand in call.operands):
        return NotImplemented
    whole = call.mesh.whole
    with torch.no_grad(), tracking_versions():
        call.op([piece(grad, layout_on(call.mesh, grad)) for grad in grads], found, piece(scale, whole))
        anywhere = whole._replace(partials=tuple((axis, "max") for axis in call.mesh.axes))
        found.copy_(move(found, found.shape, anywhere, whole))
        for grad in grads:
            if type(grad) is ShardTensor:
                note_write(grad)
    return None
