"""Inside a split model in a graph. What the mode does for eager code is done to Dynamo's graph, before the backend."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from shardwise._api.local_map.arguments import enter
from shardwise._api.split import made
from shardwise._comm.collective_op import graph_call
from shardwise._compat.compilations import Graph, around_backends
from shardwise._compat.dispatcher import is_traced, tree_leaves
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.scope import SCOPE


@graph_call
def _cut_like(x: Tensor, like: ShardTensor) -> Tensor:
    return made.cut(x, like._spec.layout)


@graph_call
def _filled_like(name: str, values: list[Any], shape: Sequence[int], dtype: torch.dtype, like: ShardTensor) -> Tensor:
    return made.filled(name, values, shape, dtype, like.device, like._spec.layout)


def _value(node: Node) -> Any:
    return node.meta.get("example_value")


def _name_of(node: Node) -> str:
    if node.op == "call_method":
        return str(node.target)
    if node.op != "call_function":
        return ""
    name = getattr(node.target, "__name__", "")
    return name if getattr(operator, name, None) is node.target else made.FUNCTIONS.get(node.target, "")


def _rewrite(module: GraphModule) -> None:
    like: Node | None = None
    rewritten: set[Node] = set()
    """With all that follows from them. Dynamo has taken these for plain."""
    for node in list(module.graph.nodes):
        value = _value(node)
        if node.target in ("to_local", ShardTensor.to_local, enter):
            break
        if type(value) is ShardTensor:
            like = like or (node if value._spec.layout.mesh.keeps_split and value._spec.layout.splits else None)
        elif any(source in rewritten for source in node.all_input_nodes):
            if isinstance(value, Tensor | list | tuple):
                rewritten.add(node)
        elif like and isinstance(value, Tensor) and is_traced(value) and value.device == _value(like).device:
            with module.graph.inserting_before(node):
                if _split(node, like):
                    rewritten.add(node)
    if rewritten:
        module.recompile()
    if like:
        for part in module.children():  # the bodies of checkpoints and of autocast
            if isinstance(part, GraphModule) and _is_inlined(module, part):
                _rewrite(part)


def _is_inlined(module: GraphModule, part: GraphModule) -> bool:
    uses = [
        user
        for node in module.graph.find_nodes(op="get_attr")
        if getattr(module, node.target) is part
        for user in node.users
    ]
    return all(getattr(user.target, "__name__", "") == "tag_activation_checkpoint" for user in uses)


def _split(node: Node, like: Node) -> bool:
    """Make the node's result split, if it should be."""
    name, result, layout = _name_of(node), _value(node), _value(like)._spec.layout
    operands = [x for x in tree_leaves((node.args, node.kwargs)) if type(x) is Node and isinstance(_value(x), Tensor)]
    if "out" in node.kwargs or any(type(_value(x)) is ShardTensor for x in operands):
        return False
    if name in made.GROWING:
        place = made.operand_to_cut([_value(x) for x in operands], result, layout)
        if place is not None:
            cut = node.graph.call_function(_cut_like, (operands[place], like))
            node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda x: cut if x is operands[place] else x)
        return place is not None
    if name not in made.FACTORIES or len(operands) != name.startswith("new_"):
        return False
    if not made.is_worth_making_split(name, result, node.args, dict(node.kwargs), layout):
        return False
    # The factory itself, on the meta device, tells the shape.
    probe = node.graph.create_node(node.op, node.target, node.args, {**node.kwargs, "device": "meta"})
    shape = node.graph.call_method("size", (probe,))
    values = made.values_of(name, node.args, dict(node.kwargs))
    node.op, node.target, node.args, node.kwargs = (
        "call_function",
        _filled_like,
        (name, values, shape, result.dtype, like),
        {},
    )
    return True


def _keep_large_tensors_split(compile_graph: Callable[[], Graph], module: GraphModule, inputs: Sequence[Any]) -> Graph:
    if SCOPE.like is not None or not SCOPE.in_model:  # else an earlier part of this call has taken pieces
        _rewrite(module)
    return compile_graph()


around_backends(_keep_large_tensors_split)
