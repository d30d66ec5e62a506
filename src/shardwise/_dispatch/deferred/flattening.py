"""Flattens a record into plain data, tensors and sizes, so that a compiled graph can compute parts of it as it runs."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor

from shardwise._dispatch.deferred.nodes import CallModes, FillNode, OpNode, RecordNode, SourceNode, WriteNode
from shardwise._torch.dispatcher import OpOverload, op_named
from shardwise._torch.tracing import reproxied, size_hint


class _Size(NamedTuple):
    """Stands for the symbolic size at this position of `FlatRecord.sizes`."""

    position: int


class _OpName(NamedTuple):
    name: str


class FlatNode(NamedTuple):
    """One node of a record as plain data."""

    kind: type[RecordNode]
    operands: tuple[int, ...]
    """The positions of its operands among the nodes."""
    device: torch.device
    modes: CallModes
    data: Any
    """This is the node's recorded call, the geometry and value of a fill, or a source's position among the tensors."""


class FlatRecord(NamedTuple):
    """A record in three parts: constants, and the tensors and sizes that a graph passes as arguments."""

    nodes: list[FlatNode]
    """Each node comes after its operands, so the result is the last."""
    sources: list[Tensor]
    sizes: list[int]


def flatten_record(root: RecordNode, most: int) -> FlatRecord | None:
    """Flatten the record of `root`.

    Return None if a source has more than `most` elements, or if a node holds what no graph can pass on.
    """
    flat, positions, is_plain = FlatRecord([], [], []), dict[RecordNode, int](), True

    def plain(value: Any) -> Any:
        nonlocal is_plain
        if isinstance(value, SymInt):
            flat.sizes.append(reproxied(value))
            return _Size(len(flat.sizes) - 1)
        is_plain &= not isinstance(value, torch.SymFloat | torch.SymBool | Tensor)
        return _OpName(value.name()) if isinstance(value, OpOverload) else value

    for node in sorted(root.record(), key=lambda node: node.number):
        if isinstance(node, SourceNode) and math.prod(map(size_hint, node.shape)) <= most:
            data: Any = len(flat.sources)
            flat.sources.append(node.value)
        elif isinstance(node, FillNode):
            data = _mapped(plain, (node.geometry, node.value))
        elif isinstance(node, OpNode | WriteNode) and not node.keeps_whole:
            data = _mapped(plain, node.step)
        else:
            return None
        positions[node] = len(flat.nodes)
        flat.nodes.append(
            FlatNode(type(node), tuple(positions[x] for x in node.operands), node.device, node.modes, data)
        )
    return flat if is_plain else None


def unflatten_record(flat: FlatRecord) -> RecordNode:
    """Rebuild a record and return its root. It copies the sources, since a graph reuses their memory."""

    def real(value: Any) -> Any:
        if type(value) is _Size:
            return flat.sizes[value.position]
        return op_named(value.name) if type(value) is _OpName else value

    nodes: list[RecordNode] = []
    for kind, positions, device, modes, plain in flat.nodes:
        operands, data = [nodes[i] for i in positions], _mapped(real, plain)
        if kind is SourceNode:
            nodes.append(SourceNode(flat.sources[data].clone(), None))
        elif kind is FillNode:
            nodes.append(FillNode(data[0], device, data[1]))
        else:
            nodes.append(
                OpNode(data, device, operands, False) if kind is OpNode else WriteNode(operands[0], data, operands[1])
            )
        nodes[-1].modes = modes
    return nodes[-1]


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """Apply `change` to every leaf. Unlike a pytree's map, this goes into `torch.Size` and into subclasses of lists."""
    if isinstance(value, dict):
        return {key: _mapped(change, item) for key, item in value.items()}
    if not isinstance(value, list | tuple) or isinstance(value, _Size | _OpName):
        return change(value)
    items: Sequence[Any] = [_mapped(change, item) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else items if isinstance(value, list) else tuple(items)
