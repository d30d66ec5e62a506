"""An error inside one rank's graph, such as an index out of range, must reach the peers that wait for that rank."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from shardwise._collectives.agreement import share_error
from shardwise._errors import ShardError
from shardwise._graph.library import nodes_of
from shardwise._tensor.core import ShardTensor
from shardwise._torch.dynamo import CompiledFn, around_backends


def _sharing_errors(compile_graph: Callable[[], CompiledFn], module: GraphModule, inputs: Sequence[Any]) -> CompiledFn:
    values = (node.meta.get("example_value") for node in nodes_of(module))
    mesh = next((x._spec.layout.mesh for x in values if type(x) is ShardTensor), None)
    graph = compile_graph()
    if mesh is None or len(mesh.ranks) == 1:
        return graph

    def run(*args: Any) -> Any:
        try:
            return graph(*args)
        except Exception as error:
            if not isinstance(error, ShardError):  # the peers raise that too, some of them while they trace
                share_error(mesh, error)
            raise

    return run


around_backends(_sharing_errors)
