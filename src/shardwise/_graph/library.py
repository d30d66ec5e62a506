"""The functions and custom ops of shardwise that a compiled graph may call, and how calls of them are recorded."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch.fx import GraphModule, Node

from shardwise._refusal import note_traced_collective
from shardwise._torch.checkpoints import never_recomputed
from shardwise._torch.dynamo import never_compile
from shardwise._torch.tracing import register_ordered_effect

F = TypeVar("F", bound=Callable[..., Any])


GRAPH_CALLS: list[Callable[..., Any]] = []
"""The functions that `graph_call` has decorated."""


def graph_call(function: F) -> F:
    """Have Dynamo record a call of `function` as one node, which AOTAutograd then traces through."""
    GRAPH_CALLS.append(function)
    return torch.compiler.allow_in_graph(never_compile(function))


def nodes_of(module: GraphModule) -> Iterator[Node]:
    """Yield the nodes of a graph, including those in the bodies of its higher-order ops."""
    return (node for part in module.modules() if isinstance(part, GraphModule) for node in part.graph.nodes)


def uses_shardwise(module: GraphModule, *kinds: type) -> bool:
    """Return whether a graph of Dynamo's calls a function of ours, or has a tensor of one of these types."""
    return any(n.target in GRAPH_CALLS or type(n.meta.get("example_value")) in kinds for n in nodes_of(module))


_LIBRARY = torch.library.Library("shardwise", "DEF")


def define_op(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Define an op in the namespace `shardwise`, with one kernel for all devices, and return its overload."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.cudagraph_unsafe, torch.Tag.flexible_layout))
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"shardwise::{name}", fake, lib=_LIBRARY)
    op = getattr(torch.ops.shardwise, name).default
    op.kernel = kernel  # Inductor's code calls a start or a wait by this name, also when it comes from the cache
    return op


class StartAndWait(NamedTuple):
    """The two ops into which Inductor divides a collective: `op(*args)` is `wait(start(*args), *wait_args(*args))`."""

    start: Any
    wait: Any
    wait_args: Callable[..., Sequence[Any]]


_NOT_LOWERED: dict[Any, StartAndWait | None] = {}
"""The ordered ops for which Inductor has no lowering yet."""


def define_ordered_op(
    schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], halves: StartAndWait | None = None
) -> Any:
    """Define an op that communicates. The calls of all such ops in a graph form one chain of ordered effects."""
    op = define_op(schema, kernel, fake)
    register_ordered_effect(_LIBRARY, op.name())
    _NOT_LOWERED[op] = halves
    return op


def record_ordered(op: Any, *args: Any, on_refusal: Callable[[str], None] | None = None) -> Any:
    """Put a call of an ordered op into the graph being traced. `on_refusal` goes to `note_traced_collective`."""
    prepare_inductor()
    note_traced_collective(on_refusal)
    with never_recomputed():
        return op(*args)


def prepare_inductor() -> None:
    """Register the lowerings of the ordered ops. This waits until a graph needs them, since Inductor loads slowly."""
    from shardwise._graph import inductor

    while _NOT_LOWERED:
        op, halves = _NOT_LOWERED.popitem()
        if halves is None:
            inductor.lower_as_collective(op)
        else:
            inductor.lower_as_start_and_wait(op, *halves)
