"""Patches that give torch 2.11 what later versions have. Each acts only on graphs with shardwise's tensors or calls."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any

_IN_OUR_CALL = ContextVar("in_our_call", default=False)
_CONSTANTS: list[Any] = []


def _constant(index: int) -> Any:
    return _CONSTANTS[index]


def pass_meshes_and_placements(cls: type) -> None:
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


def ask_inputs_before_caching(*kinds: type) -> None:
    """PATCH. AOTAutograd's cache does not yet ask a subclass for its hash, which is how ours keep graphs out of it."""
    from torch._functorch._aot_autograd import autograd_cache

    original = autograd_cache.autograd_cache_key

    @wraps(original)
    def cache_key(graph: Any, inputs: Any, *rest: Any) -> Any:
        for x in inputs:
            if type(x) in kinds:
                x._stable_hash_for_caching()
        return original(graph, inputs, *rest)

    autograd_cache.autograd_cache_key = cache_key  # type: ignore[assignment]
