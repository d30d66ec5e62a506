"""Patches that give older versions of torch what newer ones have. None changes a program without shardwise."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch

from shardwise._compat.symbols import has_memo
from shardwise._compat.versions import before

_IN_OUR_CALL = ContextVar("in_our_call", default=False)
_CONSTANTS: list[Any] = []


def apply_backports(split: type, partials: type) -> None:
    """For our two tensor subclasses: ShardTensor, and the result of a collective."""
    if before("2.16"):
        _keep_saved_strides_symbolic()
    if before("2.14"):
        _offset_views_of_inputs(split)
        _keep_storage_of_fakes(split, lambda x: x._spec.traced)
        _keep_storage_of_fakes(partials, lambda x: x._traced)
    if before("2.12"):
        _pass_meshes_and_placements(split)
        _read_strides_after_sizes(split, partials)
        _donate_tensors_only()


def _keep_saved_strides_symbolic() -> None:
    """PATCH. Where Inductor puts the channels last, backward takes a saved tensor's strides to be those of one call."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    by_hints = ShapeEnv.evaluate_symexpr  # type: ignore[attr-defined]

    @wraps(by_hints)
    def evaluate_symexpr(self: Any, code: str) -> Any:
        return self.deserialize_symexpr(code) if has_memo(self) else by_hints(self, code)

    ShapeEnv.evaluate_symexpr = evaluate_symexpr  # type: ignore[attr-defined, method-assign]


def _constant(index: int) -> Any:
    return _CONSTANTS[index]


def _pass_meshes_and_placements(cls: type) -> None:
    """PATCH. Dynamo cannot put a mesh or a placement into a graph. In a call of ours it becomes a node of its own."""
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables import TensorVariable, TorchInGraphFunctionVariable, distributed

    def as_node(variable: Any) -> Any:
        if not _IN_OUR_CALL.get():
            raise NotImplementedError(str(variable))
        value = variable.value
        index = next((i for i, known in enumerate(_CONSTANTS) if known is value), len(_CONSTANTS))
        _CONSTANTS[index : index + 1] = [value]
        proxy = InstructionTranslator.current_tx().output.create_proxy("call_function", _constant, (index,), {})
        proxy.node.meta["example_value"] = value
        return proxy

    def is_our_tensor(variable: Any) -> bool:
        return variable.class_type is cls

    def is_our_function(variable: Any) -> bool:
        return str(getattr(variable.value, "__module__", "")).startswith("shardwise.")

    for kind in (distributed.PlacementVariable, distributed.DeviceMeshVariable):  # type: ignore[attr-defined]
        kind.as_proxy = as_node
    _note_our_calls(TensorVariable, "call_method", is_our_tensor)
    _note_our_calls(TorchInGraphFunctionVariable, "call_function", is_our_function)
    # Dynamo takes methods of these names for DTensor's, whose arguments are constants. Our sizes need not be.
    for name in ("method_redistribute", "method_to_local"):
        setattr(TensorVariable, name, _unless(is_our_tensor, getattr(TensorVariable, name)))


def _note_our_calls(owner: type, name: str, is_ours: Callable[[Any], bool]) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        token = _IN_OUR_CALL.set(is_ours(self))
        try:
            return original(self, *args, **kwargs)
        finally:
            _IN_OUR_CALL.reset(token)

    setattr(owner, name, call)


def _unless(is_ours: Callable[[Any], bool], handler: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: None if is_ours(self) else handler(self, *args, **kwargs)


def _keep_storage_of_fakes(cls: Any, is_fake: Callable[[Any], bool]) -> None:
    """Torch gives a fake input that has an offset or an alias a storage on "meta", which a wrapper cannot take."""
    original = cls.set_

    def set_(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_fake(self) and args and isinstance(args[0], torch.UntypedStorage):
            return self
        return original(self, *args, **kwargs)

    cls.set_ = set_


def _read_strides_after_sizes(*kinds: type) -> None:
    """PATCH. AOTAutograd gives an output's symbolic strides the values of its symbolic sizes, which come first."""
    from torch._functorch._aot_autograd.schemas import SubclassCreationMeta
    from torch._functorch._aot_autograd.subclass_utils import compute_symint_placeholders

    original = SubclassCreationMeta.compute_outer_size_and_stride

    @wraps(original)
    def size_and_stride(self: Any, all_args: Any, *, curr_start_idx: int) -> Any:
        size, stride = original(self, all_args, curr_start_idx=curr_start_idx)
        if self.original_subclass_type in kinds:
            values = iter(all_args[curr_start_idx + sum(compute_symint_placeholders(self.outer_size)) :])
            symbolic = compute_symint_placeholders(self.outer_stride)
            stride = [next(values) if is_symbolic else n for n, is_symbolic in zip(self.outer_stride, symbolic)]
        return size, stride

    SubclassCreationMeta.compute_outer_size_and_stride = size_and_stride  # type: ignore[method-assign]


def _donate_tensors_only() -> None:
    """PATCH. Behind an effect's token, AOTAutograd takes a graph's last output for a saved tensor, and fails on a size.

    Under Inductor the token is gone by then, and the positions are right.
    """
    from torch._functorch._aot_autograd import graph_compile

    original = graph_compile.collect_fw_donated_buffer_idxs

    @wraps(original)
    def donated(inputs: Any, outputs: Any, gradients: Any, saved: Any) -> Any:
        tensors: list[Any] = [x if isinstance(x, torch.Tensor) else None for x in saved]
        return original(inputs, outputs, gradients, tensors)

    graph_compile.collect_fw_donated_buffer_idxs = donated  # type: ignore[assignment]


def _offset_views_of_inputs(cls: type) -> None:
    """PATCH. An output that views an input has its offset from there, and AOTAutograd does not add the input's own."""
    from torch._functorch._aot_autograd import runtime_wrappers

    original = runtime_wrappers.gen_alias_from_base

    @wraps(original)
    def view_again(base: Any, view: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = type(base) is cls
        if is_ours and base.storage_offset() and base.untyped_storage() is not view.untyped_storage():
            moved = torch.empty(0, dtype=view.dtype, device="meta")
            offset = base.storage_offset() + view.storage_offset()
            view = moved.set_(moved.untyped_storage(), offset, view.shape, view.stride())
        return original(base, view, *args, **kwargs)

    runtime_wrappers.gen_alias_from_base = view_again  # type: ignore[assignment]
