"""The functions and custom ops of shardwise that a graph may call."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.fx import GraphModule, Node

from shardwise._torch.dynamo import never_compile
from shardwise._torch.tracing import register_ordered_effect

F = TypeVar("F", bound=Callable[..., Any])


GRAPH_CALLS: list[Callable[..., Any]] = []


def graph_call(function: F) -> F:
    """Dynamo records a call of `function` as one node, and AOTAutograd traces through it."""
    GRAPH_CALLS.append(function)
    return torch.compiler.allow_in_graph(never_compile(function))


def nodes_of(module: GraphModule) -> Iterator[Node]:
    """Those in the bodies of higher-order ops too."""
    return (node for part in module.modules() if isinstance(part, GraphModule) for node in part.graph.nodes)


def uses_shardwise(module: GraphModule, *kinds: type) -> bool:
    """Whether it calls a function of ours, or has a tensor of one of these kinds."""
    return any(n.target in GRAPH_CALLS or type(n.meta.get("example_value")) in kinds for n in nodes_of(module))


_LIBRARY = torch.library.Library("shardwise", "DEF")


def define_op(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], ordered: bool = False) -> Any:
    """An op of ours. The calls of all `ordered` ones form one chain of effects."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.cudagraph_unsafe, torch.Tag.flexible_layout))
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"shardwise::{name}", fake, lib=_LIBRARY)
    if ordered:
        register_ordered_effect(_LIBRARY, f"shardwise::{name}")
    return getattr(torch.ops.shardwise, name).default
