"""Methods such as `t_` and `unsqueeze_`, on a view or on a tensor that has views.

Autograd relates a plain view to its base by their strides. For a subclass it replays the ops that made the view, and
that record goes wrong once either tensor changes shape. So the Python object is made to stand for a new view
of the tensor, and autograd sees what `x = x.t()` would show it.
"""

import gc
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.refusal import refusal
from shardwise._compat.aliasing import has_aliases, has_other_holders, may_have_views, swap_identities
from shardwise._compat.dispatcher import never_compile, skipping_interception
from shardwise._compat.tracing import base_of, uncounted_writes
from shardwise._lowering.call import Call
from shardwise._lowering.registry import decomposition
from shardwise._tensor.core import ShardTensor, become, take_state

_VIEWS = ("t", "transpose", "swapaxes", "swapdims", "squeeze", "unsqueeze", "as_strided")


def _method(name: str, view: Callable[..., Any]) -> Callable[..., Any]:
    in_place = getattr(Tensor, f"{name}_")

    @wraps(in_place)
    @never_compile
    def method(self: ShardTensor, *args: Any, **kwargs: Any) -> Any:
        base = base_of(self)
        related = may_have_views(self) if base is None else not _is_read_only(base)
        if related and _can_become_view(self):
            if not _must_stay(self):
                _become_view(self, _tracked(view, self, args, kwargs))
                return self
            vars(self.untyped_storage())["views_misrecorded"] = True  # autograd reads that record at the next write
        # With gradients on, torch itself refuses a leaf.
        tracked = self.requires_grad and not (self.is_leaf and torch.is_grad_enabled())
        if related and base is None and tracked and _has_views(self):
            raise refusal(
                f"{name}_() cannot change {self!r} while it has views, whose gradients would go astray, since it is "
                "a leaf or retains its gradient. Delete the views first."
            )
        with skipping_interception():
            return in_place(self, *args, **kwargs)

    return method


def _become_view(x: ShardTensor, view: ShardTensor) -> None:
    was_base = base_of(x) is None
    _swap(x, view)
    old = view
    if was_base:
        vars(x)["_was_base"] = True
    elif not x.requires_grad:  # no view depends on the old tensor, and C++ may hold it, say as a `.grad`
        with torch.no_grad(), uncounted_writes():
            become(old, x)
    else:  # a new version would have autograd replay the view from its base, past the hooks of the old one
        return
    torch.autograd.graph.increment_version(x)
    x.grad_fn  # noqa: B018  # `register_hook` crashes if it is the first to ask since a new version


def _must_stay(x: ShardTensor) -> bool:
    """Whether autograd refers to this very tensor: to retain its gradient, or as the `.grad` of another."""
    return x.retains_grad or (base_of(x) is None and not x.requires_grad and has_other_holders(x))


def _has_views(x: ShardTensor) -> bool:
    """Exact and slow, so that all ranks refuse alike, and only if they must."""
    gc.collect()
    return any(type(other) is ShardTensor and base_of(other) is x for other in gc.get_objects())


@never_compile
def detach_(self: ShardTensor) -> Tensor:
    """Torch refuses this for a view, which a base has only become here."""
    vars(self).pop("_tracked", None)  # which would keep the graph alive
    if vars(self).pop("_was_base", False) and (base := base_of(self)) is not None:
        base.detach_()
        _swap(self, self.detach())  # type: ignore[arg-type]
        torch.autograd.graph.increment_version(self)
    return Tensor.detach_(self)


def _resizing(name: str) -> Callable[..., Any]:
    """A ShardTensor can only shrink, which takes a view."""
    in_place, restride = getattr(Tensor, f"{name}_"), _method("as_strided", Tensor.as_strided)

    @wraps(in_place)
    @never_compile
    def method(self: ShardTensor, *args: Any, **kwargs: Any) -> Any:
        if self.requires_grad or (base_of(self) is None and not may_have_views(self)):
            return in_place(self, *args, **kwargs)
        resized = in_place(self.data, *args, **kwargs)
        return self if resized.shape == self.shape else restride(self, resized.shape, resized.stride())

    return method


@decomposition((f"{name}_" for name in _VIEWS), "first")
def called_as_an_op(call: Call) -> Any:
    """As in `torch.ops.aten.t_(x)`. The caller may be C++, which knows no Python object, so the tensor does change."""
    x = call.x
    if call.below or type(x) is not ShardTensor or not _can_become_view(x):
        return NotImplemented
    if x.retains_grad and base_of(x) is not None:
        vars(x.untyped_storage())["views_misrecorded"] = True
        return NotImplemented
    if base_of(x) is None:
        if x.requires_grad and torch.is_grad_enabled() and has_aliases(x):
            raise refusal(
                f"{call.op} cannot change {x!r} while it has views, whose gradients would go astray. "
                f"Call it as a method: x.{call.name}(...)."
            )
        return NotImplemented
    new = _tracked(getattr(torch.ops.aten, call.name.removesuffix("_")), x, call.args[1:], call.kwargs)
    with skipping_interception():
        call.op(*call.args, **call.kwargs)
    _swap(x, new)
    return x


def _can_become_view(x: Tensor) -> bool:
    """Autograd keeps no record for an inference tensor, and a leaf must stay one to get its gradient."""
    return not x.is_inference() and not (x.requires_grad and x.is_leaf)


def _is_read_only(base: Tensor) -> bool:
    return torch.is_grad_enabled() and base.requires_grad and base.is_leaf


def _tracked(view: Callable[..., Any], x: ShardTensor, args: Sequence[Any], kwargs: dict[str, Any]) -> ShardTensor:
    with torch.inference_mode(False), torch.enable_grad():
        return view(x, *args, **kwargs)  # type: ignore[no-any-return]


def _swap(x: ShardTensor, new: ShardTensor) -> None:
    swap_identities(x, new)
    ours = dict(vars(x))
    take_state(x, vars(new))
    take_state(new, ours)


for _name in _VIEWS:
    setattr(ShardTensor, f"{_name}_", _method(_name, getattr(Tensor, _name)))
for _name in ("resize", "resize_as"):
    setattr(ShardTensor, f"{_name}_", _resizing(_name))
ShardTensor.detach_ = detach_  # type: ignore[method-assign, assignment]
