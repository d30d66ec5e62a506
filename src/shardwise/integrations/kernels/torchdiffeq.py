"""This handler runs torchdiffeq's explicit solvers on this rank's pieces, since they treat each element alone.

Only the user's function and the norm of the error see ShardTensors. The backward of `odeint_adjoint` is such a call, on
a tuple of the state, its adjoint and the weights' gradients, so the vector that it flattens them into is local.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._api.kernels.call import KernelCall
from shardwise._api.kernels.table import register_handler
from shardwise._api.local_map import set_deferral_layout
from shardwise._collectives.agreement import share_error
from shardwise._layout import Layout
from shardwise._ops.pieces import partial_grad_layout
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import from_local, layout_on, to_local
from shardwise._tensor.nests import leaves_of
from shardwise._tensor.spec import dense_spec
from shardwise._torch.state import storage_state
from shardwise._torch.tensors import preserve_version_counters, version_or_zero
from shardwise._torch.transforms import are_functorch_transforms_active

_EXPLICIT = "dopri8 dopri5 tsit5 bosh3 fehlberg2 adaptive_heun euler midpoint heun2 heun3 rk4 explicit_adams"
_CALLBACKS = "callback_step", "callback_accept_step", "callback_reject_step"


class _StateConverter:
    """This converts the state, the time and the norm between the solver's pieces and the user's ShardTensors.

    Inside the solver, the gradient of a tensor that is not split is this rank's part of a sum.
    """

    def __init__(self, parts: Sequence[Tensor], is_tuple: bool) -> None:
        lead = max(leaves_of(parts, ShardTensor), key=Tensor.numel)
        self.work, self.is_tuple = lead._spec.layout.reduced, is_tuple
        self.whole, self.shapes = self.work.mesh.whole, [x.shape for x in parts]
        self.layouts = [self.work if x.shape == lead.shape else layout_on(self.work.mesh, x).reduced for x in parts]

    def piece(self, x: Tensor, layout: Layout) -> Tensor:
        return to_local(x, layout, partial_grad_layout(layout, self.work))

    def joined(self, local: Tensor, layout: Layout) -> Tensor:
        spec = dense_spec(layout.whole_shape(local.shape), None, local.dtype, layout, False)
        return from_local(local, layout, partial_grad_layout(layout, self.work), spec, layout.is_whole)

    def for_solver(self, y: Any) -> Any:
        parts = zip(y if self.is_tuple else [y], self.shapes, self.layouts, strict=True)
        pieces = tuple(
            self.piece(_shaped(x, shape), layout) if isinstance(x, Tensor) else x for x, shape, layout in parts
        )
        return pieces if self.is_tuple else pieces[0]

    def for_user(self, y: Any, leading_dims: int = 0) -> Any:
        layouts = [layout.with_splits(s.at(s.dim + leading_dims) for s in layout.splits) for layout in self.layouts]
        return tuple(map(self.joined, y, layouts)) if self.is_tuple else self.joined(y, layouts[0])


def _shaped(x: Tensor, shape: torch.Size) -> Tensor:
    """Give a derivative the state's shape, as the solver would by flattening or broadcasting it."""
    if x.shape == shape:
        return x
    return x.reshape(shape) if x.numel() == shape.numel() else x.expand(shape)


def _writes_to(x: Tensor) -> int:
    return storage_state(x).writes if type(x) is ShardTensor else version_or_zero(x)


def _follow_write(target: Tensor, written: Tensor, *aliases: Tensor) -> None:
    """Give `target` the values and the history of `written`. What autograd has saved since that write stays valid."""
    with preserve_version_counters([x for x in (target, written, *aliases) if not x.is_inference()]):
        target.copy_(written)


def _with_deferral_layout(deferral: Layout | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the user's function with deferred tensors turned on again. The solver's own are not deferred."""
    before = set_deferral_layout(deferral)
    try:
        return function(*args, **kwargs)
    finally:
        set_deferral_layout(before)


@register_handler("torchdiffeq._impl.odeint:odeint", "func y0 t rtol atol method options event_fn")
def _odeint(call: KernelCall) -> Any:
    return _solve_on_pieces(call) if _can_solve_on_pieces(call) else NotImplemented


def _can_solve_on_pieces(call: KernelCall) -> bool:
    """Return whether the solver can run on pieces. Any other call runs it on ShardTensors."""
    y0, options = call["y0"], call["options"] or {}
    parts = y0 if isinstance(y0, tuple) else [y0]
    none = sys.modules["torchdiffeq._impl.misc"]._null_callback
    splits = [x._spec.layout.split_axes for x in parts if type(x) is ShardTensor]
    tensors = leaves_of([call["rtol"], call["atol"]])
    return (
        (call["method"] or "dopri5") in _EXPLICIT.split()
        and not are_functorch_transforms_active()
        and call["event_fn"] is None
        and "grid_constructor" not in options
        and all(getattr(call["func"], name, none) is none for name in _CALLBACKS)
        and all(isinstance(x, Tensor) for x in parts)
        and bool(splits)
        and all(axes <= max(leaves_of(parts, ShardTensor), key=Tensor.numel)._spec.layout.split_axes for axes in splits)
        and not any(x.ndim for x in tensors)
        and not any(x.requires_grad or type(x) is ShardTensor for x in (*tensors, *leaves_of(options)))
    )


@torch.compiler.disable
def _solve_on_pieces(call: KernelCall) -> Any:
    y0, options, misc = call["y0"], call["options"] or {}, sys.modules["torchdiffeq._impl.misc"]
    state = _StateConverter(y0, True) if isinstance(y0, tuple) else _StateConverter([y0], False)
    norm = options.get("norm", misc._mixed_norm if state.is_tuple else misc._rms_norm)

    def derivative(t: Tensor, y: Any) -> Any:
        given = state.for_user(y)
        pieces, parts = (y, given) if state.is_tuple else ([y], [given])
        before = list(map(_writes_to, parts))
        found = _with_deferral_layout(deferral, call["func"], state.joined(t, state.whole), given)
        for local, part, layout, count in zip(pieces, parts, state.layouts, before, strict=True):
            if _writes_to(part) != count:  # such as a boundary condition, which changes the solver's state too
                _follow_write(local, state.piece(part, layout))
                if local is start:
                    _follow_write(y0, part, local)
        return state.for_solver(found)

    def global_norm(y: Any) -> Any:
        found = norm(state.for_user(y))
        return state.piece(found, state.whole) if isinstance(found, Tensor) else found

    deferral = set_deferral_layout(None)
    try:
        start, times = state.for_solver(y0), state.piece(call["t"], state.whole)
        return state.for_user(call.run(func=derivative, y0=start, t=times, options={**options, "norm": global_norm}), 1)
    except AssertionError as error:  # the solver checks that the state is finite, of which it sees one piece
        share_error(state.work.mesh, error)
        raise
    finally:
        set_deferral_layout(deferral)
