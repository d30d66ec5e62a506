"""Defers a split model's large plain tensors in a compiled graph. Dynamo takes them for whole, and the backend defers.

Before the backend runs, the calls that lead from a large plain tensor to a split one are wrapped, so that they are
recorded as in eager code. The backend then traces only the rows being computed. No deferred tensor leaves the graph.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import has_side_effect

from shardwise._graph.library import graph_call
from shardwise._layout.guessing import is_large
from shardwise._layout.sizes import known
from shardwise._split.deferred_inputs import DeferredInputs
from shardwise._split.eager import NEW_METHODS, deferrable_name, deferred_call, takes_its_split
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.deferred import Deferred, as_ordinary
from shardwise._tensor.scope import SCOPE
from shardwise._torch.dispatcher import OpOverload, OpOverloadPacket, tree_leaves
from shardwise._torch.dynamo import CompiledFn, around_backends, is_tracing_whole_graph
from shardwise._torch.higher_order import is_higher_order
from shardwise._torch.tensors import storage_id
from shardwise._torch.tracing import TRACED_TYPES
from shardwise._torch.transforms import are_functorch_transforms_active

_FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""The wrapped functions by their full names, which stand for them in a graph and in its cache key.

A method is not listed, and has its bare name there.
"""


@graph_call
@has_side_effect
def _call_in_model(key: str, defers_gradients: bool, like: ShardTensor | None, /, *args: Any, **kwargs: Any) -> Any:
    """Make a wrapped call as a split model would in eager code. `like` has the layout of the model's input."""
    function = _FUNCTIONS.get(key) or getattr(type(args[0]), key)
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    if function in NEW_METHODS:
        defers = type(args[0]) is not ShardTensor or not takes_its_split(args, kwargs)
    else:
        needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        defers = ShardTensor not in map(type, tensors) and (defers_gradients or not needs_grad)
    before = SCOPE.in_model, SCOPE.like
    SCOPE.in_model, SCOPE.like = True, None if like is None else like._spec.layout
    try:
        if defers and not (kwargs.get("requires_grad") or are_functorch_transforms_active()):
            return deferred_call(function, key, args, kwargs)
        return function(*args, **kwargs)
    finally:
        SCOPE.in_model, SCOPE.like = before


@graph_call
def _as_operands(*values: Any) -> list[Any]:
    """Give memory to the deferred operands of a higher-order op."""
    return [as_ordinary(x) for x in values]


@graph_call
def _as_results(*values: Any) -> list[Any]:
    """Give memory to the deferred results of a graph.

    To autograd, a view stays a view of its base. AOTAutograd takes it again, so no `detach` may lie between.
    """
    tracked = [
        x._base if isinstance(x._base, Deferred) else x for x in values if type(x) is Deferred and x.requires_grad
    ]
    bases = {x._record: as_ordinary(x).clone() for x in tracked}

    def result(x: Any) -> Any:
        base = bases.get(x._record) if type(x) is Deferred else None
        if base is None:
            return as_ordinary(x)
        if x.requires_grad and x._base is None:
            return base
        return (base if x.requires_grad else base.detach()).as_strided(x.shape, x.stride(), x.storage_offset())

    return list(map(result, values))


def _value(node: Any) -> Any:
    return node.meta.get("example_value") if type(node) is Node else None


def _plain_tensors(nodes: Iterable[Any]) -> dict[int, Tensor]:
    """Return the plain tensors with dims among the nodes' values. They go by storage, so that aliases count as one."""
    values = tree_leaves([_value(node) for node in nodes])
    return {storage_id(x): x for x in values if type(x) in TRACED_TYPES and x.layout is torch.strided and x.ndim}


def _is_from_a_model(node: Node) -> bool:
    """Return whether the node's value is a split tensor of a split model."""
    x = _value(node)
    return type(x) is ShardTensor and x._spec.layout.mesh.keeps_split and bool(x._spec.layout.splits)


def _is_checkpoint(node: Node) -> bool:
    return is_higher_order(node.target) and node.target.name() == "tag_activation_checkpoint"


def _nodes_in(module: GraphModule) -> Iterator[Node]:
    """Yield the nodes in the order that they run. A checkpoint's body runs in its place, on the same tensors."""
    for node in module.graph.nodes:
        if _is_checkpoint(node):
            yield from (inner for inner in _nodes_in(getattr(module, node.args[0].target)) if inner.op != "output")
        else:
            yield node


def _key_of(node: Node) -> str:
    """Return the name for what the node calls, if that is an op or a function of torch's made of ops, or else ""."""
    target: Any = node.target
    if node.op == "call_method":
        return (
            target
            if isinstance(_value(node.args[0]), Tensor) and deferrable_name(getattr(Tensor, target, None))
            else ""
        )
    if node.op != "call_function":
        return ""
    if isinstance(target, OpOverload | OpOverloadPacket):
        key = str(target)
    elif deferrable_name(target) or getattr(operator, getattr(target, "__name__", ""), None) is target:
        key = f"{getattr(target, '__module__', 'Tensor')}.{target.__name__}"
    else:
        return ""
    return key if _FUNCTIONS.setdefault(key, target) is target else ""


class _GraphCall:
    """A node that could be wrapped, with the storages of the plain tensors that it reads and gives."""

    def __init__(self, node: Node, key: str) -> None:
        self.node, self.key = node, key
        self.reads = _plain_tensors(node.all_input_nodes).keys()
        self.gives = _plain_tensors(node.args[:1] if node.target is operator.setitem else [node])
        """The call's plain results, or the tensor that it writes to."""
        is_new = node.op == "call_method" and getattr(Tensor, key) in NEW_METHODS
        self.has_split_operand = not is_new and any(map(_is_from_a_model, node.all_input_nodes))

    @property
    def gives_a_large_tensor(self) -> bool:
        new = [x for storage, x in self.gives.items() if storage not in self.reads]
        return any(known(*x.shape) and is_large(x.shape, x.itemsize) for x in new)


def _meeting_split_tensors(calls: list[_GraphCall]) -> set[_GraphCall]:
    """Return the calls that will have a split operand.

    Dynamo does not know that a large plain tensor is split once it gets split values, nor that its results are.
    """
    found, split = set[_GraphCall](), set[int]()
    for call in calls:
        if call.has_split_operand or split & call.reads:
            found.add(call)
            targets = _plain_tensors(call.node.args[:1]).values() if call.gives else ()
            if split & call.reads or any(is_large(x.shape, x.itemsize) for x in targets):
                split.update(call.gives)
    return found


def _calls_to_wrap(calls: list[_GraphCall], deferred: set[int]) -> Iterator[_GraphCall]:
    """Yield the calls on the way from a large plain tensor to a split one.

    Other uses of a tensor do not count, since they may be one rank's alone. Only these calls' sizes get guards.
    """
    leading, read = _meeting_split_tensors(calls), set[int]()
    for call in reversed(calls):
        if call in leading or read & call.gives.keys():
            leading.add(call)
            read.update(call.reads)
    for call in calls:
        if call in leading and (deferred & call.reads or call.gives_a_large_tensor):
            deferred.update(call.gives)
            yield call


def _make_operands_ordinary(node: Node) -> None:
    operands = [x for x in node.all_input_nodes if type(_value(x)) in TRACED_TYPES]
    with node.graph.inserting_before(node):
        made = node.graph.call_function(_as_results if node.op == "output" else _as_operands, tuple(operands))
        for i, operand in enumerate(operands):
            item = node.graph.call_function(operator.getitem, (made, i))
            item.meta["example_value"] = _value(operand)
            node.replace_input_with(operand, item)


def _rewrite(module: GraphModule, deferred_inputs: list[Node]) -> bool:
    """Wrap the calls that should defer, and return whether there are any."""
    nodes = list(_nodes_in(module))
    if not any(map(_is_from_a_model, nodes)):
        return False
    calls = [_GraphCall(node, key) for node in nodes if (key := _key_of(node))]
    wrapped = {call.node: call.key for call in _calls_to_wrap(calls, set(_plain_tensors(deferred_inputs)))}
    if not wrapped:
        return False
    # If a graph may break, one rank alone may hand a tensor on whole, and its gradient would then take another route.
    defers_gradients, likes = is_tracing_whole_graph(), dict[Any, Node]()
    for node in nodes:
        if node in wrapped:
            node.args = wrapped[node], defers_gradients, likes.get(node.graph), *node.args
            node.op, node.target = "call_function", _call_in_model
        elif node.op == "output" or is_higher_order(node.target):
            _make_operands_ordinary(node)
        if _is_from_a_model(node):
            likes.setdefault(node.graph, node)
    for part in module.modules():
        if isinstance(part, GraphModule):
            part.recompile()
    return True


def _defer_large_tensors(
    compile_graph: Callable[[], CompiledFn], module: GraphModule, real_inputs: Sequence[Any]
) -> CompiledFn:
    inputs = DeferredInputs(module, real_inputs)
    if _rewrite(module, [inputs.nodes[i] for i in inputs.reads]) and inputs.reads:
        inputs.take_boxes()
    return inputs.compiled(compile_graph)


around_backends(_defer_large_tensors)
