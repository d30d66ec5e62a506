"""What a graph's tracing depends on, beyond what torch's own cache key holds."""

from collections.abc import Sequence
from typing import Any

import torch

from shardwise._comm.async_tensor import AsyncTensor
from shardwise._comm.bucket_op import prepare_buckets
from shardwise._comm.collective_op import GRAPH_CALLS
from shardwise._comm.descriptors import source_digest
from shardwise._compat.aliasing import inner_tensors, storage_id
from shardwise._compat.caches import cache_our_graphs
from shardwise._compat.kernels import kernel_settings
from shardwise._compat.tracing import is_tracing_whole_graph, keep_whole_under_ddp
from shardwise._compat.versions import patching
from shardwise._lowering.registry import USER_RULES
from shardwise._tensor.core import ShardTensor


def _is_ours(module: torch.fx.GraphModule) -> bool:
    graphs = [part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule)]
    return any(
        type(node.meta.get("example_value")) in (ShardTensor, AsyncTensor) or node.target in GRAPH_CALLS
        for graph in graphs
        for node in graph.nodes
    )


def _facts(inputs: Sequence[Any]) -> str:
    prepare_buckets()  # cached code calls the ops' kernels
    tensors = [x for x in inputs if isinstance(x, torch.Tensor) and x.layout is torch.strided]
    storages = [storage_id(inner) for x in tensors for inner in inner_tensors(x)]
    first_user = {storage: i for i, storage in reversed(list(enumerate(storages)))}
    wrappers = [
        (i, type(x).__name__, x.shape, x.stride(), x.storage_offset(), x.requires_grad, x.__tensor_flatten__()[1])
        for i, x in enumerate(inputs)
        if isinstance(x, ShardTensor | AsyncTensor)
    ]
    sizes = [x for x in inputs if isinstance(x, torch.SymInt)]
    aliases = [first_user[storage] for storage in storages]
    return repr(
        (
            source_digest(),
            sorted(USER_RULES.items()),
            is_tracing_whole_graph(),
            kernel_settings(),
            wrappers,
            aliases,
            sizes,
        )
    )


with patching("torch.compile"):
    keep_whole_under_ddp(_is_ours)
    cache_our_graphs(_is_ours, GRAPH_CALLS, _facts)
