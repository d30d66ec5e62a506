"""The kernels that a function runs, and their bytes, from torch's execution trace.

A dispatch mode would change what it counts, because torch's composite ops and derivatives take other paths under one.
"""

import json
import math
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.profiler import ExecutionTraceObserver

from shardwise._torch.dispatcher import OpOverload
from shardwise.testing._costs import does_work

QUIET = {"TORCH_CPP_LOG_LEVEL": "ERROR"}
"""For the environment of a rank that counts kernels. Torch otherwise warns whenever a trace starts or ends."""
_CONTIGUOUS_FORMAT = 0

Node = dict[str, Any]


class Kernel(NamedTuple):
    name: str
    bytes: int
    """Read and written, if it makes one pass over each operand and result."""
    read_again: int = 0
    """A norm's kernel that both reduces and normalises reads its large operands a second time."""


class _Operand(NamedTuple):
    storage: int
    bytes: int


def kernels_of(function: Callable[[], object]) -> list[Kernel]:
    """Run `function`, and return its ops on plain tensors, without views, allocations and the work of collectives."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        observer = ExecutionTraceObserver().register_callback(str(path))
        try:
            observer.start()
            torch.empty(0)
            function()
        finally:
            observer.unregister_callback()
        nodes = sorted(json.loads(path.read_text())["nodes"], key=lambda node: node["id"])
    children = defaultdict(list)
    for node in nodes[1:]:
        children[node["ctrl_deps"]].append(node)
    # The trace numbers storages by address, so a ShardTensor and a meta tensor have the number of an empty tensor.
    no_memory = next(_operands(node["outputs"])[0][0].storage for node in nodes if node["name"] == "aten::empty")

    def is_on_wrappers(node: Node) -> bool:
        operands = (x for side in ("inputs", "outputs") for argument in _operands(node[side]) for x in argument)
        has_wrapper = any(x.bytes and x.storage == no_memory for x in operands)
        return has_wrapper or node["name"] == "PythonSubclass" or any(map(is_on_wrappers, children[node["id"]]))

    def within(parent: Node) -> Iterator[Kernel]:
        for node in children[parent["id"]]:
            if node["name"].startswith("c10d::"):
                continue
            op = _op_of(node)
            if op is None or _is_composite(op) or not does_work(op) or is_on_wrappers(node):
                yield from within(node)
            else:
                yield Kernel(op.overloadpacket.__name__, _bytes_of(node, op), _read_again(node, op))
                yield from copies_within(node, _storages(node))

    def copies_within(parent: Node, operands: set[int]) -> Iterator[Kernel]:
        """A kernel that cannot read a strided operand copies it on any device. Its other copies are the CPU's own."""
        for node in children[parent["id"]]:
            is_copy = node["name"] == "aten::contiguous" and node["inputs"]["values"][1] == _CONTIGUOUS_FORMAT
            yield from within(node) if is_copy and _storages(node) <= operands else copies_within(node, operands)

    return list(within(nodes[0]))


def _storages(node: Node) -> set[int]:
    return {x.storage for argument in _operands(node["inputs"]) for x in argument}


def _op_of(node: Node) -> OpOverload | None:
    schema = next((attribute["value"] for attribute in node["attrs"] if attribute["name"] == "op_schema"), "")
    if not schema:
        return None
    namespace, _, name = schema.partition("(")[0].partition("::")
    name, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")


def _is_composite(op: OpOverload) -> bool:
    has, keys = op.has_kernel_for_dispatch_key, torch.DispatchKey
    return has(keys.CompositeImplicitAutograd) and not has(keys.CPU)


def _operands(side: Node) -> list[list[_Operand]]:
    """Return the tensors in each argument or result. An expanded tensor is read once."""

    def tensors(value: Any, shape: Any, strides: Any) -> list[_Operand]:
        match value:
            case [int(), int(storage), int(), int(count), int(itemsize), str()]:
                distinct = math.prod(n for n, stride in zip(shape, strides) if stride)
                return [_Operand(storage, min(count, distinct) * itemsize)]
            case list():
                return [x for entry in zip(value, shape, strides) for x in tensors(*entry)]
        return []

    return [tensors(*entry) for entry in zip(side["values"], side["shapes"], side["strides"])]


def _read_again(node: Node, op: OpOverload) -> int:
    name = op.overloadpacket.__name__
    if name.removesuffix("_backward") not in ("native_batch_norm", "native_group_norm"):
        return 0
    given = dict(zip((argument.name for argument in op._schema.arguments), node["inputs"]["values"]))
    if not (given.get("training", True) and given.get("train", True) and given.get("output_mask", [True])[0]):
        return 0
    return sum(x.bytes for xs in _operands(node["inputs"])[: 2 if "output_mask" in given else 1] for x in xs)


def _bytes_of(node: Node, op: OpOverload) -> int:
    name, arguments = op.overloadpacket.__name__, op._schema.arguments
    sizes, results = ([sum(x.bytes for x in xs) for xs in _operands(node[side])] for side in ("inputs", "outputs"))
    if name == "convolution_backward":  # each gradient has a kernel of its own, whether in one call or in several
        (upstream, x, weight, *_), wanted = sizes, node["inputs"]["values"][-1]
        return sum(n for n, on in zip((upstream + weight, upstream + x, upstream), wanted) if on) + sum(results)
    overwrites = name in ("copy_", "_foreach_copy_", "fill_", "zero_", "bernoulli_", "uniform_")
    first_is_unread = overwrites or name.startswith("new_") or name.endswith("_like")
    read = sum(n for n, argument in list(zip(sizes, arguments))[first_is_unread:] if not argument.is_out)
    written = sum(n for n, argument in zip(sizes, arguments) if argument.alias_info and argument.alias_info.is_write)
    return read + (sum(results) or written)
