"""Methods such as `t_` and `unsqueeze_`, on a view or on a tensor that has views.

Autograd relates a plain view to its base by their strides. For a subclass it replays the ops that made the view, and
that record goes wrong once either tensor changes shape. So the Python object is made to stand for a new view
of the tensor, and autograd sees what `x = x.t()` would show it.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.refusal import refusal
from shardwise._tensor.call import Call
from shardwise._tensor.core import ShardTensor, become, take_state
from shardwise._tensor.rules import rewrites
from shardwise._torch.aliasing import has_aliases, may_have_views, swap_identities
from shardwise._torch.dispatcher import never_compile, skipping_interception
from shardwise._torch.tracing import base_of, uncounted_writes

_VIEWS = ("t", "transpose", "swapaxes", "swapdims", "squeeze", "unsqueeze", "as_strided")


def _method(name: str, view: Callable[..., Any]) -> Callable[..., Any]:
    in_place = getattr(Tensor, f"{name}_")

    @wraps(in_place)
    @never_compile
    def method(self: ShardTensor, *args: Any, **kwargs: Any) -> Any:
        base = base_of(self)
        if _can_become_view(self) and (may_have_views(self) if base is None else not _is_read_only(base)):
            other = _tracked(view, self, args, kwargs)
            _swap(self, other)
            if base is not None:  # no view depends on the old tensor, and C++ may hold it, say as a `.grad`
                with torch.no_grad(), uncounted_writes():
                    become(other, self)
            torch.autograd.graph.increment_version(self)
            return self
        # Only a leaf that was viewed, or read by a write, has that hook. With gradients on, torch itself refuses.
        if "_placer" in vars(self) and not torch.is_grad_enabled() and may_have_views(self):
            raise refusal(
                f"{name}_() cannot change the leaf {self!r} while it has views, whose gradients would go astray. "
                "Delete the views first."
            )
        with skipping_interception():
            return in_place(self, *args, **kwargs)

    return method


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


@rewrites(f"{name}_" for name in _VIEWS)
def called_as_an_op(call: Call) -> Any:
    """As in `torch.ops.aten.t_(x)`. The caller may be C++, which knows no Python object, so the tensor does change."""
    x = call.x
    if call.below or type(x) is not ShardTensor or not _can_become_view(x):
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
    if x.retains_grad:  # autograd's weak reference would rule out the swap
        raise refusal(
            f"{x!r} is a view or has one, and cannot change shape in place after retain_grad(). "
            "Call retain_grad() afterwards, or take a new view, as in x = x.t()."
        )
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
