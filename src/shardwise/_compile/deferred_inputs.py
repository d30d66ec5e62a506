"""A tensor that eager code has left deferred enters a graph as an ordinary one, with its memory and its history."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from shardwise._compat.aliasing import storage_id
from shardwise._compat.compilations import Graph, around_backends, read_inputs_through
from shardwise._compat.dispatcher import is_traced, never_compile, version_of
from shardwise._tensor.deferred import Deferred


def _following_writes(compile_graph: Callable[[], Graph], module: GraphModule, real_inputs: Sequence[Any]) -> Graph:
    """An input that the graph writes to, or returns a view of, must be a view of the deferred tensor to autograd."""
    inputs = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    outputs = [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]
    outputs = [y for y in outputs if isinstance(y, Tensor) and is_traced(y) and y.layout is torch.strided]

    def may_be_written(x: Tensor) -> bool:
        views = [y for y in outputs if storage_id(y) == storage_id(x) and y.requires_grad >= x.requires_grad]
        return not x.is_inference() and (version_of(x) > 0 or bool(views))

    deferred = [i for i, x in enumerate(real_inputs) if type(x) is Tensor and "_deferred" in vars(x)]
    written = {i for i in deferred if may_be_written(inputs[i])}
    graph = compile_graph()
    if not written:
        return graph
    return never_compile(lambda *args: graph(*(_as_view(x) if i in written else x for i, x in enumerate(args))))  # type: ignore[no-any-return]


def _as_view(value: Tensor) -> Tensor:
    """This view has the memory of the deferred tensor, which gives its record up."""
    x = vars(value)["_deferred"]()
    with torch.enable_grad():
        return x.as_strided(x.shape, x.stride(), x.storage_offset())  # type: ignore[no-any-return]


read_inputs_through(Deferred, "_graph_input")
around_backends(_following_writes)
