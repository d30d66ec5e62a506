"""Reading the graphs that Dynamo has made."""

from collections.abc import Iterator

from torch.fx import GraphModule, Node

from shardwise._graph.collective_op import GRAPH_CALLS


def nodes_of(module: GraphModule) -> Iterator[Node]:
    """Those in the bodies of higher-order ops too."""
    return (node for part in module.modules() if isinstance(part, GraphModule) for node in part.graph.nodes)


def uses_shardwise(module: GraphModule, *kinds: type) -> bool:
    """Whether it calls a function of ours, or has a tensor of one of these kinds."""
    return any(n.target in GRAPH_CALLS or type(n.meta.get("example_value")) in kinds for n in nodes_of(module))
