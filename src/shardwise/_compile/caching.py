"""The cache key of a graph with shardwise: what its tracing depends on, beyond what torch's own key holds."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardwise._comm.async_tensor import AsyncTensor
from shardwise._compile.higher_order import KEPT_IN_PROCESS
from shardwise._graph.descriptors import source_digest
from shardwise._graph.library import GRAPH_CALLS, nodes_of, uses_shardwise
from shardwise._tensor.core import ShardTensor
from shardwise._torch.attention import kernel_settings
from shardwise._torch.dynamo import (
    CompiledFn,
    Guarded,
    around_backends,
    is_tracing_whole_graph,
    keep_whole_under_ddp,
    values_in_cache_key,
)
from shardwise._torch.patches import CACHE, is_supported
from shardwise._torch.tensors import inner_tensors, storage_id
from shardwise._torch.tracing import bypass_graph_cache, without_graph_cache

USER_RULES = Guarded[dict[str, str]]("rules", {}, in_cache_key=True)
"""The rules that `shardwise.rule` has registered, by kernel."""


def _facts(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> str:
    """Describe all that a graph's tracing depends on and that torch's key lacks."""
    if any(getattr(node.target, "__name__", None) in KEPT_IN_PROCESS for node in nodes_of(module)):
        bypass_graph_cache("shardwise keeps the bodies of higher-order ops in this process")
    tensors = [x for x in inputs if isinstance(x, torch.Tensor) and x.layout is torch.strided]
    storages = [storage_id(inner) for x in tensors for inner in inner_tensors(x)]
    first_user = {storage: i for i, storage in reversed(list(enumerate(storages)))}
    aliases = [first_user[storage] for storage in storages]
    wrappers = [
        (i, type(x).__name__, x.shape, x.stride(), x.storage_offset(), x.requires_grad, x.__tensor_flatten__()[1])
        for i, x in enumerate(inputs)
        if isinstance(x, ShardTensor | AsyncTensor)
    ]
    sizes = [x for x in inputs if isinstance(x, torch.SymInt)]
    # Torch's key does not tell one mesh from another where they are arguments.
    values = (node.meta.get("example_value") for node in nodes_of(module))
    layouts = [x._spec.layout.static for x in values if type(x) is ShardTensor]
    settings = source_digest(), values_in_cache_key(), is_tracing_whole_graph(), kernel_settings()
    return repr((settings, wrappers, aliases, sizes, layouts))


def _compile_ours(
    compile_graph: Callable[[], CompiledFn], module: torch.fx.GraphModule, inputs: Sequence[Any]
) -> CompiledFn:
    """Compile a graph with shardwise whole under DDP, and under our cache key or, failing that, without the cache."""
    if not uses_shardwise(module, ShardTensor, AsyncTensor):
        return compile_graph()
    keep_whole_under_ddp()
    if not is_supported(CACHE):
        with without_graph_cache():
            return compile_graph()
    from shardwise._torch.caches import caching_our_graph

    with caching_our_graph(GRAPH_CALLS, _facts):
        return compile_graph()


around_backends(_compile_ours)
