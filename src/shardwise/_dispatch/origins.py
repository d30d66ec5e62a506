"""Which of the running model's weights and buffers a whole tensor comes from, and how to split those from outside."""

import re
import sys
from collections.abc import Collection, Iterator, Sequence
from traceback import FrameSummary
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise._stack import outermost_module, owner_of, user_line
from shardwise._torch.dynamo import stack_of_graph_node, traced_stack
from shardwise._torch.tracing import is_traced

_NAMED = 3
_MOST_NODES = 1000


class Origin(NamedTuple):
    """A tensor that a module holds."""

    kind: str
    """Either "weight", "buffer" or "attribute"."""
    path: str
    """From the outermost module that is running, as in `layers[0].table`."""
    model: str
    """That module's class."""
    tensor: Tensor
    is_same: bool
    """Whether the whole tensor is this one or a view of it, and so is not computed from it."""
    others: int
    """How many other modules of its module's class have a tensor of that name."""


def user_frame() -> FrameSummary:
    for summary in reversed(stack_of_graph_node() or traced_stack()):
        if owner_of(summary.filename) == "user":
            return summary
    file, line = user_line(sys._getframe())
    return FrameSummary(file or "<unknown>", line, "", lookup_line=False)


def origins_of(x: Tensor) -> list[Origin]:
    """Those whose memory `x` has, or else the weights that its gradient goes to."""
    if is_traced(x) or x.layout is not torch.strided:
        return []
    return held_in([x.untyped_storage()], True) or held_in([leaf.untyped_storage() for leaf in _leaves(x)], False)


def held_in(storages: Collection[Any], is_same: bool) -> list[Origin]:
    """The running model's tensors that have one of these storages, largest first."""
    model, wanted = outermost_module(), set(map(id, storages))
    if model is None or not wanted:
        return []
    found: dict[int, Origin] = {}
    for prefix, module in model.named_modules():
        for kind, name, x in _tensors_of(module):
            if id(x.untyped_storage()) in wanted:
                path = re.sub(r"\.(\d+)(?=\.|$)", r"[\1]", f".{prefix}.{name}".replace("..", ".")).replace(
                    "._orig_mod", ""
                )
                alike = (getattr(other, name, None) for other in model.modules() if type(other) is type(module))
                others = sum(isinstance(other, Tensor) for other in alike) - 1
                found.setdefault(id(x), Origin(kind, path, type(model).__name__, x, is_same, others))
    return sorted(found.values(), key=lambda origin: -origin.tensor.nbytes)


def in_words(origins: Sequence[Origin]) -> str:
    """A sentence that names them, or nothing if there are none."""
    if not origins:
        return ""
    names = " and ".join(f"the {origin.kind} `{origin.path.lstrip('.')}`" for origin in origins[:_NAMED])
    more = f" and {len(origins) - _NAMED} more" * (len(origins) > _NAMED)
    return f"It {'is' if origins[0].is_same else 'is computed from'} {names}{more} of {origins[0].model}. "


def splitting(origins: Sequence[Origin], x: Any, dim: int) -> str:
    """A sentence with the code that splits one of them as `x` is along `dim`, or nothing if none has such a dim."""
    for origin in origins:
        shape, stride = origin.tensor.shape, origin.tensor.stride()
        if origin.is_same:  # a view may have cut that dim short, or divided it
            dims = [d for d in range(len(shape)) if 0 < stride[d] <= x.stride(dim) < stride[d] * shape[d]]
        else:
            dims = [d for d in range(len(shape)) if shape[d] == x.shape[dim]]
        if dims:
            name = f"model{origin.path}"
            value = f"shardwise.shard({name}, {dims[0]})"
            if origin.kind == "weight":
                value = f"torch.nn.Parameter(shardwise.shard({name}.detach(), {dims[0]}))"
            also = f", and likewise in the {origin.others} other modules of its class" * bool(origin.others)
            return f"Split it once, before the first step: `{name} = {value}`{also}."
    return ""


def _tensors_of(module: nn.Module) -> Iterator[tuple[str, str, Tensor]]:
    tables = {
        "weight": module.named_parameters(recurse=False),
        "buffer": module.named_buffers(recurse=False),
        "attribute": vars(module).items(),
    }
    for kind, table in tables.items():
        for name, x in table:
            if type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided and not x.is_nested:
                yield kind, name, x


def _leaves(x: Tensor) -> Iterator[Tensor]:
    """The nearest tensors in whose `.grad` the gradient of `x` ends."""
    nodes: list[Any] = [x.grad_fn] if x.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        if type(leaf := getattr(node, "variable", None)) is nn.Parameter and leaf.layout is torch.strided:
            yield leaf
        new = [earlier for earlier, _ in node.next_functions if earlier is not None and earlier not in seen]
        seen.update(new)
        nodes += new if len(nodes) < _MOST_NODES else []
