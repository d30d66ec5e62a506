"""The foreach and fused ops that optimizers use, over lists that may mix plain and split tensors."""

from typing import Any

import torch
from torch import Tensor

from shardwise._comm.move import move
from shardwise._layout.sizes import equal
from shardwise._tensor.bridge import layout_on, piece
from shardwise._tensor.call import Call, parameters_of
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.mirror import note_write
from shardwise._tensor.rules import rewrites
from shardwise._torch.dispatcher import aten_names, run_generic_kernel, tracking_versions

_FAMILIES = {name.partition(".")[0] for name in aten_names()}


@rewrites(name for name in _FAMILIES if name.startswith("aten::_foreach_"))
def foreach(call: Call) -> Any:
    """One call on all pieces where that is enough, or else torch's own loop over the items."""
    tracked = torch.is_grad_enabled() and any(operand.tensor.requires_grad for operand in call.operands)
    leads = call.args[0]
    if call.op.overloadpacket.__name__.endswith("_") and not tracked:
        items = [operand for operand in call.operands if operand.slot.item is not None]
        alike = all(
            (item := operand.slot.item or 0) < len(leads)
            and equal(operand.tensor.shape, leads[item].shape)
            and operand.layout.matches(layout_on(call.grid, leads[item]).settled)
            for operand in items
        )
        # A mirror would miss this call's writes to its base, and then undo them.
        if alike and not any(getattr(operand.tensor, "_mirror", None) for operand in items):
            return on_pieces(call)
    return run_generic_kernel(call.op, call.args, call.kwargs)


@rewrites("_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_")
def on_pieces(call: Call) -> None:
    """An elementwise update in place. The items at one index work where the first list's item lies."""
    leads, moved = call.args[0], []

    def local(operand: Any) -> Tensor:
        x, item = operand.tensor, operand.slot.item
        follows = item is not None and x.ndim == leads[item].ndim
        layout = layout_on(call.grid, leads[item]).settled if follows else call.grid.whole
        layout = operand.layout if operand.layout.matches(layout) else layout
        found = piece(x, layout)
        if layout is not operand.layout:
            # Fused kernels read raw memory, so all items at an index need the same strides.
            found = torch.empty_like(piece(leads[item], layout), dtype=x.dtype).copy_(found) if follows else found
        if parameters_of(call.op)[operand.name].written:
            moved.append((operand, found, layout))
        return found

    with torch.no_grad():
        args, kwargs = call.mapped(local)
        with tracking_versions():
            call.op(*args, **kwargs)
            for operand, found, layout in moved:
                x = operand.tensor
                if layout is not operand.layout:
                    piece(x, operand.layout).copy_(move(found, x.shape, layout, operand.layout))
                if type(x) is ShardTensor:
                    note_write(x)
                    torch.autograd.graph.increment_version(x)


@rewrites("_amp_foreach_non_finite_check_and_unscale_")
def unscale(call: Call) -> Any:
    """For GradScaler. All ranks must learn of an overflow in any piece, and skip the step together."""
    grads, found, scale = call.args
    if type(found) is ShardTensor or any(operand.layout.pending for operand in call.operands):
        return NotImplemented
    whole = call.grid.whole
    with torch.no_grad(), tracking_versions():
        call.op([piece(grad, layout_on(call.grid, grad)) for grad in grads], found, piece(scale, whole))
        anywhere = whole._replace(pending=tuple((axis, "max") for axis in call.grid.axes))
        found.copy_(move(found, found.shape, anywhere, whole))
        for grad in grads:
            if type(grad) is ShardTensor:
                note_write(grad)
    return None
