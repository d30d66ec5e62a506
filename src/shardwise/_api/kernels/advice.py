"""The warning about a kernel that gathers, and the rule that its call suggests."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from shardwise._dispatch.call import ArgumentSlot, Operand
from shardwise._dispatch.gather import ExternalCall, gather_warning
from shardwise._tensor.core import ShardTensor

_LABELS = "nmkjih"


class Dims(NamedTuple):
    """What a suggested rule needs to know of one tensor. Unlike the tensor, this can be kept until backward."""

    shape: Sequence[int]
    split_dims: Sequence[int]
    is_weight: bool

    @classmethod
    def of(cls, x: Tensor) -> "Dims":
        return cls(x.shape, x._spec.split_dims if type(x) is ShardTensor else (), isinstance(x, nn.Parameter))


def announce(kernel: str, tensors: Iterable[tuple[str, Any]], reason: str = "", advice: str = "") -> None:
    """Call this for each gather of a kernel's named `tensors`, with one of the two texts that `ExternalCall` takes."""
    split = [(name, x) for name, x in tensors if type(x) is ShardTensor and x._spec.layout.splits]
    if split:
        operands = [Operand(name, ArgumentSlot(name), x, x._spec.layout) for name, x in split]
        gather_warning(ExternalCall(kernel, split[0][1]._spec.traced, reason, advice), operands)()


def advice_for(name: str, arguments: Mapping[str, Dims], results: Sequence[Dims], written: Sequence[str]) -> str:
    """The end of the warning. The first split argument's split dims get labels, as do dims of their sizes elsewhere."""
    on_purpose = f"To gather on purpose, without this warning, add shardwise.rule({name})."
    lead = next((x for x in arguments.values() if x.split_dims), None)
    if lead is None:
        return f"because it takes their memory and has no rule. {on_purpose}"
    inputs = ", ".join(f"{key}: {_entry(x, lead)}".rstrip() for key, x in arguments.items())
    outputs = [_entry(x, lead) for x in results]
    labels = _LABELS[: len(lead.split_dims)]
    options = f', written="{" ".join(written)}"' if written else ""
    missing = " ".join(label for label in labels if any(label not in entry.split() for entry in outputs))
    sums = f' Add summed="{missing}" if results are sums over that, or mean= and count= for averages.' * bool(missing)
    return (
        f"because it takes their memory and has no rule. If it treats the positions along {' and '.join(labels)} "
        f"independently, this line runs it on the pieces:\n"
        f'    shardwise.rule({name}, "{inputs} -> {", ".join(outputs)}"{options})\n'
        f"Test the rule with shardwise.testing.check_rule.{sums} {on_purpose}"
    )


def _entry(x: Dims, lead: Dims) -> str:
    words = ["_"] * len(x.shape)
    for label, dim in zip(_LABELS, lead.split_dims if x.split_dims or not x.is_weight else (), strict=False):
        fitting = [d for d, size in enumerate(x.shape) if size == lead.shape[dim] and words[d] == "_"]
        if fitting:
            words[min(fitting, key=lambda d: (d not in x.split_dims, d != dim))] = label
    return " ".join(words)
