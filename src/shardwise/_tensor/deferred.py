"""The class of deferred tensors, as far as programs and torch see it. `_dispatch/deferred` has the mechanism."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from shardwise._layout import Layout
from shardwise._refusal import refusal
from shardwise._tensor.core import IMPL
from shardwise._tensor.subclasses import constructor, conversion_to
from shardwise._torch.dispatcher import (
    DisableTorchFunction,
    OpOverload,
    before_data_is_taken,
    disabled_torch_function_impl,
)
from shardwise._torch.dynamo import never_compile
from shardwise._torch.fsdp import is_fsdp_code
from shardwise._torch.state import tensor_state
from shardwise._torch.tensors import can_forbid_reading, dataless_like


class DeferredRecord(Protocol):
    """The recorded computation behind a deferred tensor and all its aliases. `_dispatch/deferred` implements it."""

    is_traced: bool
    """Whether a backend has made it while tracing a graph. Such a tensor keeps its class when it gets memory."""

    def piece(self, x: Deferred, value: Layout, grad: Layout | None) -> Tensor:
        """Compute only this rank's piece of `x`, as `to_local` would give it. Without `grad` it has no history."""

    def value(self, x: Deferred) -> Tensor:
        """Compute the whole of `x`, to be read only. Its gradient goes to `x`."""

    def memory(self, x: Deferred, for_address: bool = False) -> Tensor:
        """Compute the whole of `x`, in the memory that it has from now on. Its gradient goes to `x`."""

    def view_of_memory(self, x: Deferred) -> Tensor:
        """Give `x` memory and return a view of that outside autograd. `x` keeps its class."""

    def make_ordinary(self, x: Deferred) -> None:
        """Turn this very object into an ordinary tensor."""

    def make_all_ordinary(self) -> None:
        """Turn all aliases into ordinary tensors, if they have memory and autograd cannot tell."""

    def make_leaf(self, x: Deferred) -> None:
        """Prepare `x`, which needs no gradient yet, for `requires_grad_()`."""

    def watch_gradient(self, x: Deferred, use: str | None) -> None:
        """Have all later uses send their gradients through `x`. With `use`, raise if an earlier one did not."""


def _reading(name: str) -> Callable[..., Any]:
    """Make a method that calls torch's method `name` on the computed values."""
    return never_compile(lambda self, *args, **kwargs: getattr(self._record.value(self), name)(*args, **kwargs))


def _on_memory(name: str) -> Callable[..., Any]:
    """Make a method that gives the tensor memory, whose address may get out, and calls torch's `name` on that."""
    return never_compile(lambda self, *args, **kwargs: getattr(self._record.memory(self, True), name)(*args, **kwargs))


def _once_ordinary(name: str) -> Callable[..., Any]:
    """Make a method that turns the tensor into an ordinary one, and then calls torch's method `name`."""

    @never_compile
    def method(self: Deferred, *args: Any, **kwargs: Any) -> Any:
        self._record.make_ordinary(self)
        return getattr(self, name)(*args, **kwargs)

    return method


class Deferred(Tensor):
    """A large plain tensor inside a split model, whose values are computed when it is known which of them are read."""

    __torch_function__ = disabled_torch_function_impl  # type: ignore[assignment]

    _record: DeferredRecord
    """The computation that this tensor shares with its aliases."""
    _view: Any
    """Which view of the record's value this is."""

    @classmethod
    @never_compile
    def __torch_dispatch__(cls, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """Run an op below autograd: record a view, reduce in strips, or compute the whole operands."""
        return IMPL.dispatch_deferred(op, types, args, kwargs or {})

    @property
    def _traced(self) -> bool:
        return self._record.is_traced

    @property
    @never_compile
    def _graph_input(self) -> Tensor:
        """The tensor that Dynamo sees in place of this one.

        Unless it needs a gradient, it has no values, and is replaced in each call. This tensor itself stays deferred,
        so that the next call's guards pass.
        """
        value: Any = getattr(self._view, "graph_input", None)
        is_reusable = value is not None and not (value.requires_grad or self.requires_grad)
        if is_reusable and (value.shape, value.stride()) == (self.shape, self.stride()):
            return value  # with freezing, Dynamo guards on its id
        if self.requires_grad or not can_forbid_reading():
            self._record.view_of_memory(self)
            value = self._record.value(self)
            value = value if value.requires_grad else value.detach()  # Dynamo would guard on a view's base too
        else:
            with DisableTorchFunction(), torch.inference_mode(self.is_inference()):
                value = dataless_like(self)
        tensor_state(value).deferred = weakref.ref(self)
        self._view.graph_input = value  # guards tell inputs apart by their ids, which are used again once free
        return value

    # Torch's own versions of these read memory, and no op tells of that.

    tolist, __repr__, __format__ = map(_reading, ("tolist", "__repr__", "__format__"))  # type: ignore[assignment]
    numpy, data_ptr, const_data_ptr, __dlpack__ = map(_on_memory, ("numpy", "data_ptr", "const_data_ptr", "__dlpack__"))
    untyped_storage, storage, _typed_storage = map(_on_memory, ("untyped_storage", "storage", "_typed_storage"))
    is_shared, is_pinned, is_set_to = map(_on_memory, ("is_shared", "is_pinned", "is_set_to"))
    __reduce_ex__, __deepcopy__, as_subclass = map(_on_memory, ("__reduce_ex__", "__deepcopy__", "as_subclass"))
    apply_, map_, map2_, share_memory_ = map(_once_ordinary, ("apply_", "map_", "map2_", "share_memory_"))

    __float__, __complex__ = conversion_to("float"), conversion_to("complex")
    __int__, __index__, __bool__ = conversion_to("int"), conversion_to("index"), conversion_to("bool")

    new, new_tensor = constructor("new"), constructor("new_tensor")

    @never_compile
    def requires_grad_(self, mode: bool = True, **options: Any) -> Tensor:
        """Torch's `requires_grad_`, after the tensor has got the memory that a leaf needs."""
        if not self.requires_grad:
            self._record.make_leaf(self)
        return Tensor.requires_grad_(self, options.get("requires_grad", mode))

    def __setattr__(self, name: str, value: Any) -> None:
        """Give the tensor memory before an assignment to `requires_grad` or `data`, which no op reports."""
        if name == "requires_grad" and value and not self.requires_grad:
            self._record.make_leaf(self)
        elif name == "data":
            for x in (self, value):
                if type(x) is Deferred:
                    x._record.make_ordinary(x)
        Tensor.__setattr__(self, name, value)

    @never_compile
    def register_hook(self, hook: Callable[..., Any]) -> Any:
        """Torch's `register_hook`, after making later uses send their gradients through this tensor."""
        # FSDP2 hooks all of a module's results, and only to learn that backward has reached one of them.
        is_fsdp = is_fsdp_code(sys._getframe(1))
        self._record.watch_gradient(self, None if is_fsdp else "register_hook()")
        return Tensor.register_hook(self, hook)

    @never_compile
    def retain_grad(self) -> None:
        """Torch's `retain_grad`, after making later uses send their gradients through this tensor."""
        self._record.watch_gradient(self, "retain_grad()")
        Tensor.retain_grad(self)


def as_ordinary(x: Tensor) -> Tensor:
    """`x`, or if that is deferred, an ordinary tensor with its memory and its history."""
    return x._record.memory(x) if type(x) is Deferred else x


def _refuse_as_data(target: Tensor, source: Tensor) -> None:
    """Refuse `other.data = deferred`, for which torch has already taken hold of the tensor.

    Inside a split model this is never reached, since the assignment is seen in time.
    """
    if type(source) is Deferred:
        raise refusal(
            f"A tensor of shape {tuple(source.shape)} that a split model has left deferred cannot become another's "
            "`data`. Assign its clone()."
        )


before_data_is_taken(_refuse_as_data)
