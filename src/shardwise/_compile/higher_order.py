"""The rules for higher-order ops on ShardTensors. An op that has no rule is refused."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd import Function
from torch.fx import GraphModule

from shardwise._compile.control_flow import (
    Body,
    Branches,
    ControlFlow,
    Loop,
    describe_value,
    is_differentiable,
    needs_gradient,
)
from shardwise._compile.control_flow_op import record_flow
from shardwise._graph.library import nodes_of, uses_shardwise
from shardwise._refusal import refusal
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import traced
from shardwise._torch.dispatcher import tree_leaves
from shardwise._torch.dynamo import CompiledFn, around_backends, as_hard_error, dynamo_frame, hard_error, is_past_dynamo
from shardwise._torch.functions import make_apply
from shardwise._torch.higher_order import intercept_higher_order_ops, is_higher_order, run_inline
from shardwise._torch.patches import HIGHER_ORDER, REGIONS, require


def _cond(predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Any:
    return _branch(Branches("torch.cond", (if_false, if_true), bool), predicate, operands)


def _switch(index: Any, branches: Sequence[Body], operands: Sequence[Any]) -> Any:
    return _branch(Branches("switch", branches, int), index, operands)


def _branch(flow: Branches, choice: Any, operands: Sequence[Any]) -> Any:
    if isinstance(choice, torch.SymBool):
        choice = torch.scalar_tensor(choice, dtype=torch.bool, device="cpu")
    return _control(flow, [choice, *operands])


def _while_loop(condition: Body, step: Body, carried: Sequence[Any], captured: Sequence[Any], **hints: Any) -> Any:
    return _control(Loop("torch.while_loop", (condition, step), len(carried)), [*carried, *captured])


def _control(flow: ControlFlow, operands: list[Any]) -> tuple[Any, ...]:
    """Put a branch or a loop into the graph if an operand is traced, and otherwise run it."""
    if any(isinstance(x, Tensor) and traced(x) for x in operands):
        return tuple(record_flow(flow, operands))
    results, _ = flow.run(operands)
    trained = [x for x in operands if needs_gradient(x)]
    positions = [i for i, x in enumerate(results) if trained and is_differentiable(x)]
    if positions:
        tied = _tied(len(positions), *(results[i] for i in positions), *trained)
        for i, x in zip(positions, tied, strict=True):
            results[i] = x
    return tuple(results)


class _Tied(Function):
    """Pass the first `count` tensors on, and tie them to the others, which are the operands.

    An operand that the path did not use thus gets zeros as its gradient, as it does in torch.
    """

    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*tensors[count:])
        ctx.set_materialize_grads(False)  # the zeros would have the global size
        return tuple(x.detach() for x in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, *grads, *map(torch.zeros_like, ctx.saved_tensors)


_tied = make_apply(_Tied)


def _region(body: Body, identifier: str | None, *operands: Any) -> Any:
    """Run a `nested_compile_region` inline, so that the collectives of each call join the graph's chain of effects."""
    return run_inline(body, operands)


RULES: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "switch": _switch,
    "while_loop": _while_loop,
    "invoke_subgraph": _region,
}
"""For the name of each supported op, the function that takes its arguments."""
KEPT_IN_PROCESS = {"cond", "switch", "while_loop"}
"""The ops whose bodies a compiled graph finds in a table, so that no other process can use that graph."""

_FIXES = {
    "map_impl": "Use torch.vmap or a Python loop",
    "scan": "Use torch.while_loop or a Python loop",
}


def _handle(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if name in RULES:
        return RULES[name](*args, **kwargs)
    split = [describe_value(x) for x in tree_leaves((args, kwargs)) if type(x) is ShardTensor]
    error = refusal(
        f"The higher-order op {name} got {' and '.join(split) or 'a body that calls shardwise'}, and has no rule for "
        f"that. {_FIXES.get(name, 'Run it on the pieces with shardwise.local_map')}, or call full_tensor() first."
    )
    # Dynamo records some of these ops without running them.
    raise hard_error(str(error)) if dynamo_frame() and is_past_dynamo() else error


_OURS: WeakKeyDictionary[GraphModule, bool] = WeakKeyDictionary()


def _is_ours(body: GraphModule) -> bool:
    """Return whether Dynamo saw shardwise in `body`, which may then communicate although all its operands are plain."""
    if body not in _OURS:
        _OURS[body] = uses_shardwise(body, ShardTensor)
    return _OURS[body]


def _refuse_unpatched(
    compile_graph: Callable[[], CompiledFn], module: GraphModule, inputs: Sequence[Any]
) -> CompiledFn:
    """Compile a graph, unless it has a higher-order op whose patch this version of torch has not allowed."""
    with as_hard_error():
        for name in {node.target.name() for node in nodes_of(module) if is_higher_order(node.target)}:
            require(HIGHER_ORDER)
            if name == "invoke_subgraph":
                require(REGIONS)
    return compile_graph()


intercept_higher_order_ops(_handle, _is_ours)
around_backends(_refuse_unpatched)
