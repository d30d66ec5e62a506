"""Handles ops such as `t_` and `unsqueeze_` on a ShardTensor that is a view or has views.

Autograd relates a plain view to its base by their strides. For a subclass it replays the ops that made the view, and
that record goes wrong once either tensor changes shape. So the Python object of a view is made to stand for a new view,
and autograd sees what `x = x.t()` would show it. A tensor that has views is refused.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._dispatch.call import Call
from shardwise._dispatch.registry import decomposition
from shardwise._layout.sizes import equal
from shardwise._refusal import refusal
from shardwise._tensor.core import IMPL, ShardTensor, make_alias_of, take_state
from shardwise._torch.dispatcher import AutoDispatchBelowADInplaceOrView, skipping_interception
from shardwise._torch.tensors import has_aliases, is_held_by_torch, swap_tensor_impl

_VIEWS = ("t", "transpose", "swapaxes", "swapdims", "squeeze", "unsqueeze", "as_strided")


def _view_in_place(x: ShardTensor, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """Run a method such as `ShardTensor.t_`, for which `name` is "t"."""
    if not is_held_by_torch(x):
        x._was_viewed = False
    if not _is_recorded_view(x) or x.retains_grad:
        return getattr(Tensor, f"{name}_")(x, *args, **kwargs)
    old = _tracked(getattr(Tensor, name), x, args, kwargs)
    _swap(x, old)
    # With a gradient, a new version would have autograd replay the view from its base, past the old one's hooks.
    if not x.requires_grad:
        with torch.no_grad(), AutoDispatchBelowADInplaceOrView():
            make_alias_of(old, x)  # C++ may hold it, say as a `.grad`
        torch.autograd.graph.increment_version(x)
    return x


@decomposition((f"{name}_" for name in _VIEWS), "first")
def called_as_an_op(call: Call) -> Any:
    """Handle a call such as `torch.ops.aten.t_(x)`, which passes the method by.

    The caller may be C++, which knows no Python object, so here the tensor itself changes too.
    """
    x = call.x
    if call.is_below_autograd or type(x) is not ShardTensor:
        return NotImplemented
    _refuse_if_viewed(call.name, x)
    if not _is_recorded_view(x):
        return NotImplemented
    if x.retains_grad:
        raise refusal(f"{call.name}() cannot change {x!r}, a view that retains its gradient. {_fix(call.name)}")
    new = _tracked(getattr(torch.ops.aten, call.name.removesuffix("_")), x, call.args[1:], call.kwargs)
    with skipping_interception():
        call.op(*call.args, **call.kwargs)
    _swap(x, new)
    return x


@decomposition("resize_", "first")
def resize(call: Call) -> Any:
    """Refuse to resize a tensor that is a view or has views."""
    x = call.x
    if not call.is_below_autograd and type(x) is ShardTensor and not equal(x.shape, call["size"]):
        _refuse_if_viewed(call.name, x)
        if _is_recorded_view(x):
            raise refusal(f"resize_() cannot change {x!r}, which is a view. {_fix(call.name)}")
    return NotImplemented


def _refuse_if_viewed(name: str, x: ShardTensor) -> None:
    """Raise if `x` has views, which autograd would replay wrongly once its shape has changed.

    Autograd keeps no record for an inference tensor, and it records the views of a view as views of the base, so both
    are safe.
    """
    if x._was_viewed and x._base is None and not x.is_inference() and has_aliases(x):
        raise refusal(f"{name}() cannot change {x!r} while it has views. {_fix(name)}")


def _fix(name: str) -> str:
    view = "flatten()[:n].view" if name == "resize_" else name.removesuffix("_")
    return f"Write x = x.{view}(...) instead."


def _is_recorded_view(x: Tensor) -> bool:
    """Return whether `x` is a view that autograd would replay, and that can be replaced by a new one.

    A leaf must stay one to get its gradient, and torch itself refuses to change a view of a leaf.
    """
    base = x._base
    if base is None or x.is_inference() or (x.requires_grad and x.is_leaf):
        return False
    return not (torch.is_grad_enabled() and base.requires_grad and base.is_leaf)


def _tracked(view: Callable[..., Any], x: ShardTensor, args: Sequence[Any], kwargs: dict[str, Any]) -> ShardTensor:
    """Take the view so that autograd records it, whatever the current grad mode."""
    with torch.inference_mode(False), torch.enable_grad():
        return view(x, *args, **kwargs)


def _swap(x: ShardTensor, new: ShardTensor) -> None:
    """Have each of the two Python objects stand for the other's tensor."""
    swap_tensor_impl(x, new)
    ours = dict(vars(x))
    take_state(x, vars(new))
    take_state(new, ours)


IMPL.view_in_place = _view_in_place
