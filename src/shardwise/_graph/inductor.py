"""Inductor's lowering of our ops, and the patches that make it overlap them and keep a convolution's sizes symbolic.

This module is imported on first use, because Inductor loads slowly. It is the only one outside `_torch` that works with
torch's private classes.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import fallback_handler, register_lowering
from torch._inductor.memory import compute_size_for_scheduler_buffer, get_freeable_input_buf
from torch._inductor.utils import contains_collective, contains_wait
from torch._inductor.virtualized import V
from torch._library.effects import EffectType
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.utils._ordered_set import OrderedSet

from shardwise._graph.schedule import FreedBuffer, ScheduledNode, overlapped_order
from shardwise._torch.patches import changes, replaces
from shardwise._torch.tracing import has_memo

_WAITS: set[Any] = set()
"""The ops that wait for a collective of ours."""
_START = "_shardwise_start"
"""The attribute that leads from the last node of a lowered wait to the node of its start."""


def lower_as_collective(op: Any) -> None:
    """Lower `op` to a collective kernel, which Inductor keeps in order.

    Being an ordered effect is not enough, because torch 2.14 loses those edges.
    """

    @register_lowering(op, type_promotion_kind=None)
    def lower(*args: Any) -> Any:
        results: Any = ir._CollectiveKernel.create_out_of_place(op, *args)
        return [ir.TensorBox.create(x) for x in results]


def lower_as_start_and_wait(op: Any, start: Any, wait: Any, wait_args: Callable[..., Sequence[Any]]) -> None:
    """Lower `op(*args)` to `wait(start(*args), *wait_args(*args))`, so that other work can run between the two."""
    _WAITS.add(wait)

    @register_lowering(op, type_promotion_kind=None)
    def lower(*args: Any) -> Any:
        # Inductor chains each effect behind the last node of the one before, which would be its wait.
        previous = V.graph.effectful_ops.get(EffectType.ORDERED)
        if hasattr(previous, _START):
            V.graph.effectful_ops[EffectType.ORDERED] = getattr(previous, _START)
        # As a collective kernel the start also keeps its place among torch's own collectives.
        started: Any = ir._CollectiveKernel.create_out_of_place(start, *args)
        result = ir.FallbackKernel.create(wait, ir.TensorBox.create(started), *wait_args(*args))
        node: Any
        for node in V.graph.operations[-3:]:
            # Generated code calls the kernels themselves: the dispatcher would cost a tenth of a small exchange.
            if getattr(node, "op_overload", None) in (start, wait):
                node.python_kernel_name = f"torch.ops.{node.op_overload}.kernel"
                node.codegen_size_asserts = node.codegen_alignment_asserts = lambda wrapper: None
        V.graph.unaligned_buffers.discard(result.get_name())
        setattr(V.graph.operations[-1], _START, started)
        return ir.TensorBox.create(result)


@replaces("scheduler")
def _schedule(original: Any, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
    if any(map(_is_our_wait, scheduler.nodes)):
        scheduler.nodes = [scheduler.nodes[i] for i in overlapped_order(*_describe(scheduler))]
    return original(scheduler, *args, **kwargs)


def _is_our_wait(node: Any) -> bool:
    return getattr(node.node, "op_overload", None) in _WAITS


def _describe(scheduler: Any) -> tuple[list[ScheduledNode], list[FreedBuffer]]:
    """Return the scheduler's nodes, and the buffers that its graph frees, as `overlapped_order` takes them."""
    nodes = scheduler.nodes
    producer = {name: i for i, node in enumerate(nodes) for name in node.get_buffer_names()}
    buffers = compute_size_for_scheduler_buffer(scheduler.name_to_buf)  # the bytes that each allocates and frees
    described = [
        ScheduledNode(
            needs={producer[dep.name] for dep in node.unmet_dependencies if dep.name in producer} - {i},
            is_start=contains_collective(node),
            is_wait=_is_our_wait(node) or contains_wait(node),
            nbytes=sum(buffers[name][0] for name in node.get_buffer_names()),
        )
        for i, node in enumerate(nodes)
    ]

    users = defaultdict(set, {name: {i} for name, i in producer.items()})
    for i, node in enumerate(nodes):
        for dep in node.read_writes.reads:
            users[dep.name].add(i)
    inputs = get_freeable_input_buf(nodes, OrderedSet(V.graph.graph_inputs))
    freed = {name: buffers[name][1] for name in producer} | {name: x.mpi_buffer.size_free for name, x in inputs.items()}
    kept = set(V.graph.get_output_names())
    return described, [FreedBuffer(size, users[name]) for name, size in freed.items() if name not in kept]


@changes("convolution's backward")
def _keep_convolutions_dynamic(lowerings: dict[Any, Any]) -> dict[Any, Any]:
    """Leave a convolution's backward with symbolic sizes to ATen, in graphs with shardwise.

    Inductor guards on the strides to choose a layout for Triton templates, which the CPU and CUDA do not use.
    """
    op = torch.ops.aten.convolution_backward.default
    original, by_aten = lowerings[op], fallback_handler(op, add_to_fallback_set=False)

    def is_our_call(node: torch.fx.Node) -> bool:
        # An ordered effect is an argument of the node that calls it.
        return any(getattr(part, "namespace", None) == "shardwise" for part in (node.target, *node.args[1:2]))

    def lower(*args: Any, **kwargs: Any) -> Any:
        node: Any = V.graph.current_node
        is_ours = has_memo(V.graph.sizevars.shape_env) or any(map(is_our_call, node.graph.nodes))
        keeps_symbols = is_ours and has_free_symbols([x.meta["val"] for x in node.args[:2]])
        return (by_aten if keeps_symbols else original)(*args, **kwargs)

    lowerings[op] = lower
    return lowerings
