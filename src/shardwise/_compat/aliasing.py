"""Who shares a tensor's memory, and which inputs a compiled graph writes to."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from shardwise._compat.versions import before

_HOLDERS_OF_A_GRADIENT = 2 if before("2.13") else 1
"""Python, and on older versions the engine too."""


def storage_id(x: Tensor) -> int:
    """Equal for all aliases of `x`. Unlike an address, it also tells empty tensors and wrappers apart."""
    return x.untyped_storage()._cdata


def has_aliases(x: Tensor) -> bool:
    """Whether another tensor has the storage of `x`."""
    storage = x.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # `x` and `storage`


def is_shared(grad: Tensor) -> bool:
    """In a Function's backward: whether another node of the graph may have been given this memory too."""
    if grad._use_count() > _HOLDERS_OF_A_GRADIENT:  # type: ignore[attr-defined]
        return True
    base, storage = grad._base, grad.untyped_storage()
    if base is not None and base._use_count() > 2:  # type: ignore[attr-defined]  # the view and Python
        return True
    return torch._C._storage_Use_Count(storage._cdata) > (2 if base is None else 3)  # type: ignore[no-any-return]


def may_have_views(x: Tensor) -> bool:
    """A view shares the storage of its base, and holds on to the base itself."""
    return x._use_count() > 1 and has_aliases(x)  # type: ignore[attr-defined]


def has_other_holders(x: Tensor) -> bool:
    """True if C++ holds `x` once, besides its views: each of those holds it twice, and Python once."""
    return x._use_count() % 2 == 0  # type: ignore[attr-defined]


def swap_identities(a: Tensor, b: Tensor) -> None:
    """Have each Python object stand for the other's tensor. Their attributes stay, as do references from C++."""
    torch._C._swap_tensor_impl(a, b)


def keeping_versions(tensors: Sequence[Tensor]) -> AbstractContextManager[None]:
    return torch.autograd._unsafe_preserve_version_counter(tuple(tensors))  # type: ignore[attr-defined, no-any-return]


def inner_tensors(x: Tensor) -> list[Tensor]:
    """The tensors that hold the data of `x`, which may be a wrapper such as a DTensor."""
    if not hasattr(x, "__tensor_flatten__"):
        return [x]
    parts = (getattr(x, name) for name in x.__tensor_flatten__()[0])
    return [inner for part in parts if isinstance(part, Tensor) for inner in inner_tensors(part)]


Graph = Callable[..., Any]
_MUTATED: ContextVar[list[list[bool]] | None] = ContextVar("mutated inputs", default=None)


def wrap_graphs(
    kind: type,
    check: Callable[[Any], None],
    explain: Callable[[list[Any], Sequence[Any]], str],
    wrap: Callable[[Graph, list[Any], list[Any], list[bool]], Graph],
) -> None:
    """PATCH. Run `wrap(graph, inputs, outputs, mutated)` in place of each compiled graph with an input of this kind.

    `inputs` and `outputs` are Dynamo's fake values, and `mutated` says which inputs AOTAutograd saw a write to. A
    backend without AOTAutograd runs the ops one by one, as eager code does, and its graphs are left alone.
    `check` sees each input of the kind before the backend does, which would wrap its errors. If the backend fails,
    `explain(inputs, real_inputs)` may give a cause to add to its error.
    """
    from torch._dynamo.output_graph import OutputGraph
    from torch._functorch._aot_autograd.runtime_wrappers import AOTDedupeWrapper

    compile_graph = OutputGraph.call_user_compiler
    pre_compile, post_compile = AOTDedupeWrapper.pre_compile, AOTDedupeWrapper.post_compile

    @wraps(compile_graph)
    def call_user_compiler(self: Any, module: Any, example_inputs: Any) -> Any:
        inputs = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
        if not any(type(x) is kind for x in inputs):
            return compile_graph(self, module, example_inputs)
        for x in inputs:
            if type(x) is kind:
                check(x)
        outputs = [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]
        found: list[list[bool]] = []
        token = _MUTATED.set(found)
        try:
            graph = compile_graph(self, module, example_inputs)
        except Exception as error:
            if cause := explain(inputs, example_inputs):
                error.add_note(cause)
            raise
        finally:
            _MUTATED.reset(token)
        # AOTAutograd puts the module's own parameters and buffers first.
        return wrap(graph, inputs, outputs, found[-1][-len(inputs) :]) if found else graph

    @wraps(pre_compile)
    def note_mutations(self: Any, *args: Any, fw_metadata: Any) -> Any:
        if _MUTATED.get() is not None:  # on the wrapper, which AOTAutograd's cache stores
            self.shardwise_mutated = [info.mutates_data for info in fw_metadata.input_info]
        return pre_compile(self, *args, fw_metadata=fw_metadata)

    @wraps(post_compile)
    def report_mutations(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (found := _MUTATED.get()) is not None and hasattr(self, "shardwise_mutated"):
            found.append(self.shardwise_mutated)
        return post_compile(self, *args, **kwargs)

    OutputGraph.call_user_compiler = call_user_compiler  # type: ignore[method-assign, assignment]
    AOTDedupeWrapper.pre_compile = note_mutations  # type: ignore[method-assign, assignment]
    AOTDedupeWrapper.post_compile = report_mutations  # type: ignore[method-assign, assignment]
