"""Finds what a warning should point at: the user's line, and the weights or buffers that a whole tensor comes from."""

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

_MAX_NAMED = 3
_MAX_NODES = 1000


class Origin(NamedTuple):
    """A weight, buffer or attribute of the running model, from which a whole tensor comes."""

    kind: str
    """This is "weight", "buffer" or "attribute"."""
    path: str
    """The way to the tensor from the outermost module that is running, as in `.layers[0].table`."""
    model: str
    """The name of that outermost module's class."""
    tensor: Tensor
    is_same: bool
    """Whether the whole tensor is this one or a view of it. If not, it is computed from it."""
    others: int
    """The number of other modules that have the same class as its owner, and a tensor of the same name."""


def user_frame() -> FrameSummary:
    """Return the user's line that an op is running for, in eager code or while a graph is traced."""
    for summary in reversed(stack_of_graph_node() or traced_stack()):
        if owner_of(summary.filename) == "user":
            return summary
    file, line = user_line(sys._getframe())
    return FrameSummary(file or "<unknown>", line, "", lookup_line=False)


def origins_of(x: Tensor) -> list[Origin]:
    """Return the model's tensors whose memory `x` shares, or else the weights that its gradient goes to."""
    if is_traced(x) or x.layout is not torch.strided:
        return []
    return origins_by_storage([x.untyped_storage()], True) or origins_by_storage(
        [leaf.untyped_storage() for leaf in _leaves(x)], False
    )


def origins_by_storage(storages: Collection[Any], is_same: bool) -> list[Origin]:
    """Return the running model's tensors that have one of these storages, largest first."""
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


def describe_origins(origins: Sequence[Origin]) -> str:
    """Return a sentence that names the origins, or "" if there are none."""
    if not origins:
        return ""
    names = " and ".join(f"the {origin.kind} `{origin.path.lstrip('.')}`" for origin in origins[:_MAX_NAMED])
    more = f" and {len(origins) - _MAX_NAMED} more" * (len(origins) > _MAX_NAMED)
    return f"It {'is' if origins[0].is_same else 'is computed from'} {names}{more} of {origins[0].model}. "


def advice_to_split(origins: Sequence[Origin], x: Any, dim: int) -> str:
    """Return a sentence with the code that splits one of the origins along what is `dim` in `x`.

    It is "" if none of them has such a dim.
    """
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
    """Yield the nearest weights in whose `.grad` the gradient of `x` ends."""
    nodes: list[Any] = [x.grad_fn] if x.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        if type(leaf := getattr(node, "variable", None)) is nn.Parameter and leaf.layout is torch.strided:
            yield leaf
        new = [earlier for earlier, _ in node.next_functions if earlier is not None and earlier not in seen]
        seen.update(new)
        nodes += new if len(nodes) < _MAX_NODES else []
