"""Patches that give older versions of torch what newer ones have. `patches.py` has their reasons and their versions."""

from collections.abc import Callable
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch.distributed import distributed_c10d as c10d

from shardwise._torch.dynamo import dynamo_frame
from shardwise._torch.patches import replaces
from shardwise._torch.tensors import inner_tensors
from shardwise._torch.tracing import has_memo
from shardwise._torch.versions import before

_IN_OUR_CALL = ContextVar("in_our_call", default=False)
_CONSTANTS: list[Any] = []
_OURS = SimpleNamespace()
"""The classes `ShardTensor` and `AsyncTensor`, under those names."""


def backport_for(shard_tensor: type, async_tensor: type) -> None:
    """Tell the backports our two tensor subclasses, which belong to higher layers."""
    _OURS.ShardTensor, _OURS.AsyncTensor = shard_tensor, async_tensor
    if before("2.14"):
        _keep_storage_of_fakes(shard_tensor, lambda x: x._spec.traced)
        _keep_storage_of_fakes(async_tensor, lambda x: x._traced)


def _keep_storage_of_fakes(cls: Any, is_fake: Callable[[Any], bool]) -> None:
    """Have the fake tensors of `cls` ignore `set_` with a storage.

    Torch gives a fake input that has an offset or an alias a storage on "meta", which a wrapper cannot take.
    """
    original = cls.set_

    def set_(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_fake(self) and args and isinstance(args[0], torch.UntypedStorage):
            return self
        return original(self, *args, **kwargs)

    cls.set_ = set_


@replaces("saved strides")
def _keep_saved_strides_symbolic(original: Any, shape_env: Any, /, *args: Any, **kwargs: Any) -> Any:
    if has_memo(shape_env):
        return shape_env.deserialize_symexpr(*args, **kwargs)
    return original(shape_env, *args, **kwargs)


@replaces("views of inputs")
def _view_again(original: Any, base: Any, view: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (
        type(base) is _OURS.ShardTensor
        and base.storage_offset()
        and base.untyped_storage() is not view.untyped_storage()
    ):
        moved = torch.empty(0, dtype=view.dtype, device="meta")
        offset = base.storage_offset() + view.storage_offset()
        view = moved.set_(moved.untyped_storage(), offset, view.shape, view.stride())
    return original(base, view, *args, **kwargs)


@replaces("aliases in bodies")
def _collect_inner_tensors(original: Any, nodes: Any, /, *args: Any, **kwargs: Any) -> Any:
    def fakes_of(node: Any) -> Any:
        value: Any = getattr(node, "meta", {}).get("example_value")
        return inner_tensors(value) if type(value) in vars(_OURS).values() else original([node], *args, **kwargs)

    return [fake for node in nodes for fake in fakes_of(node)]


@replaces("names of groups")
def _name_without_our_groups(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Name a user's group as if ours did not exist.

    Otherwise ranks that have not used the same meshes would choose different names, and wait for each other for ever.
    """
    users = {group: name for group, name in c10d._pg_names.items() if not name.startswith("shardwise-")}
    with patch.object(c10d, "_pg_names", users):
        return original(*args, **kwargs)


@replaces("strides of outputs")
def _read_strides_after_sizes(original: Any, meta: Any, values: Any, /, *args: Any, **kwargs: Any) -> Any:
    size, stride = original(meta, values, *args, **kwargs)
    if meta.original_subclass_type in vars(_OURS).values():
        from torch._functorch._aot_autograd.subclass_utils import compute_symint_placeholders

        strides = iter(values[kwargs["curr_start_idx"] + sum(compute_symint_placeholders(meta.outer_size)) :])
        symbolic = compute_symint_placeholders(meta.outer_stride)
        stride = [next(strides) if is_symbolic else n for n, is_symbolic in zip(meta.outer_stride, symbolic)]
    return size, stride


@replaces("donated buffers")
def _donate_tensors_only(
    original: Any, inputs: Any, outputs: Any, gradients: Any, saved: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Hide the saved values that are no tensors.

    Under Inductor the token is gone by then, and the positions are right.
    """
    tensors = [x if isinstance(x, torch.Tensor) else None for x in saved]
    return original(inputs, outputs, gradients, tensors, *args, **kwargs)


def _constant(index: int) -> Any:
    return _CONSTANTS[index]


@replaces("placement as node", "mesh as node")
def _as_node(original: Any, variable: Any, /, *args: Any, **kwargs: Any) -> Any:
    """In a call of shardwise, record a mesh or a placement as a node that fetches it from `_CONSTANTS`."""
    if not _IN_OUR_CALL.get():
        return original(variable, *args, **kwargs)
    value = variable.value
    index = next((i for i, known in enumerate(_CONSTANTS) if known is value), len(_CONSTANTS))
    _CONSTANTS[index : index + 1] = [value]
    proxy = dynamo_frame().output.create_proxy("call_function", _constant, (index,), {})
    proxy.node.meta["example_value"] = value
    return proxy


@replaces("method call", "function call")
def _note_our_call(original: Any, variable: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Note whether Dynamo is recording a call of shardwise. `variable` is the method's tensor, or the function."""
    module = str(getattr(vars(variable).get("value"), "__module__", ""))
    token = _IN_OUR_CALL.set(vars(variable).get("class_type") is _OURS.ShardTensor or module.startswith("shardwise."))
    try:
        return original(variable, *args, **kwargs)
    finally:
        _IN_OUR_CALL.reset(token)


@replaces("redistribute", "to_local")
def _for_dtensor_only(original: Any, variable: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Skip Dynamo's handling of DTensor's methods, which takes their arguments for constants. Our sizes need not be."""
    return None if variable.class_type is _OURS.ShardTensor else original(variable, *args, **kwargs)
