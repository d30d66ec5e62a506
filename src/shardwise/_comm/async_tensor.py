"""The result of an eager collective, as a tensor that waits for its data at first use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from shardwise._comm.transfer import Transfer, finished, on_this_stream
from shardwise._layout import Shape
from shardwise._torch.dispatcher import (
    OpOverload,
    before_data_is_taken,
    disabled_torch_function_impl,
    tracking_versions,
    tree_leaves,
    tree_map_only,
)
from shardwise._torch.dynamo import mark_compilation, never_compile
from shardwise._torch.tensors import make_wrapper_subclass, set_geometry
from shardwise._torch.tracing import bypass_graph_cache, is_traced


class AsyncTensor(Tensor):
    """A wrapper subclass that holds a `Transfer`, and waits for it in the first op that needs the values.

    It has no storage while its data is in flight, so nothing can read the buffer before it is filled.
    """

    _transfer: Transfer
    _traced = False
    __torch_function__ = disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(transfer: Transfer, shape: Shape, dtype: torch.dtype, device: torch.device) -> AsyncTensor:
        """Return the result of a transfer that has just been started on the current stream."""
        return AsyncTensor._holding(on_this_stream(transfer, device), shape, dtype, device)

    @staticmethod
    def _holding(transfer: Transfer, shape: Shape, dtype: torch.dtype, device: torch.device) -> AsyncTensor:
        self: AsyncTensor = make_wrapper_subclass(AsyncTensor, shape, dtype=dtype, device=device)
        self._transfer = transfer
        return self

    @staticmethod
    def around(value: Tensor) -> AsyncTensor:
        """Wrap a value that is complete already, as the compiler needs when it rebuilds a flattened input."""
        self = AsyncTensor._holding(finished(value), value.shape, value.dtype, value.device)
        self._traced = is_traced(value)
        return self

    @property
    @never_compile
    def _value(self) -> Tensor:
        # The result is made as the call would have made it, whatever mode its first use is in.
        if torch.is_inference_mode_enabled() == self.is_inference():
            return self._transfer.wait()
        with torch.inference_mode(self.is_inference()):
            return self._transfer.wait()

    @classmethod
    @never_compile
    def __torch_dispatch__(cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in (torch.ops.aten.detach.default, torch.ops.aten.clone.default) and args[0]._traced:
            # Torch makes an input's fake tensor with these. A plain one would have the graph read the wrapper.
            return AsyncTensor.around(op(args[0]._value, **(kwargs or {})))
        if op is torch.ops.aten.detach.default:  # autograd's detaching is no use yet
            return args[0]._alias()
        if not op._schema.is_mutable:
            args, kwargs = tree_map_only(AsyncTensor, waited, (args, kwargs or {}))
            return op(*args, **kwargs)
        operands = [x for x in tree_leaves((args, kwargs)) if type(x) is AsyncTensor]
        with tracking_versions():
            for x in operands:  # the op may reshape it, and its aliases must keep their shape
                x._transfer = x._transfer if x._traced else finished(x._value.detach())
            args, kwargs = tree_map_only(AsyncTensor, waited, (args, kwargs or {}))
            result = op(*args, **kwargs)
        for x in operands:
            if torch.Tag.inplace_view in op.tags or x.shape != x._value.shape:
                _expose(x)
        return result

    def _alias(self) -> AsyncTensor:
        with torch.inference_mode(self.is_inference()):
            alias = AsyncTensor._holding(self._transfer, self.shape, self.dtype, self.device)
        if not self.is_contiguous():
            _expose(alias)
        return alias

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self._transfer = finished(waited(other).detach())

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        if self._traced:
            mark_compilation()
        return ["_value"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: None, shape: Any, stride: Any) -> AsyncTensor:
        return AsyncTensor.around(inner["_value"])

    def _stable_hash_for_caching(self) -> NoReturn:
        """Bypass AOTAutograd's cache, which would lose the guards on the inner tensor's sizes.

        Torch asks for this hash only where shardwise's own cache key is not in use.
        """
        bypass_graph_cache("an input is an AsyncTensor")

    def __coerce_same_metadata_as_tangent__(self, context: Any, expected: type | None = None) -> Tensor | None:
        if expected is Tensor:
            return self._value
        coerce = getattr(self._value, "__coerce_same_metadata_as_tangent__", None)  # once a graph has had shardwise
        return coerce and coerce(context, expected)


def waited(x: Tensor) -> Tensor:
    """Return the data of `x` as a plain tensor outside autograd, after waiting for it if it is in flight."""
    return x._value if type(x) is AsyncTensor else x


def _expose(x: Any) -> None:
    """Wait for an AsyncTensor, and give the wrapper its data's memory and shape."""
    if type(x) is AsyncTensor and not x._traced:
        set_geometry(x, x._value)


# `parameter.data = result` takes the wrapper's own memory, unseen by `__torch_dispatch__`.
before_data_is_taken(lambda target, source: _expose(source))


def _on_value(name: str) -> Callable[..., Any]:
    """Return a method that waits, and then calls the method `name` of the data."""

    @never_compile
    def method(self: AsyncTensor, *args: Any, **kwargs: Any) -> Any:
        value = self._value
        if self.requires_grad and name != "untyped_storage":  # that one is also called while tracing
            value = value.detach().requires_grad_()
        return getattr(value, name)(*args, **kwargs)

    return method


# These read the data without going through the dispatcher.
_READERS = """tolist numpy data_ptr untyped_storage storage share_memory_ is_shared apply_
    __array__ __dlpack__ __deepcopy__ __reduce_ex__ __repr__ __format__"""
for _name in _READERS.split():
    setattr(AsyncTensor, _name, _on_value(_name))
