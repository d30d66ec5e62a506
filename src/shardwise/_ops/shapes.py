"""Views that keep every element: permuting, reshaping and expanding."""

from collections.abc import Hashable
from typing import Any

import torch

from shardwise._comm.refusal import refusal
from shardwise._layout.reshape import reshaped
from shardwise._layout.sizes import holds
from shardwise._layout.strides import spell
from shardwise._ops.forms import dims_named, moving, rule
from shardwise._tensor.call import Call
from shardwise._tensor.rules import Alias, aliases, rewrites

aten = torch.ops.aten
Labels = list[Hashable | None]


def view_rule(ops: str, dims: Any, **options: Any) -> None:
    rule(ops, dims, **{"additive": True, "takes_empty": True, **options})


def transposed(call: Call, labels: Labels) -> Labels:
    if labels:
        a, b = call.get("dim0", 0), call.get("dim1", -1)
        labels[a], labels[b] = labels[b], labels[a]
    return labels


def unsqueezed(call: Call, labels: Labels) -> Labels:
    labels.insert(call["dim"] % (len(labels) + 1), None)
    return labels


def squeezed(call: Call, labels: Labels) -> Labels:
    named = [] if call.get("dim") == [] else dims_named(call, "dim")
    return [label for dim, label in enumerate(labels) if dim not in named or not holds(call.x.shape[dim] == 1)]


view_rule("alias detach lift_fresh _conj", "...")
view_rule("_neg_view", "...", additive=False)
view_rule("view_as_real", "... -> ... _")
view_rule("view_as_complex", "... _ -> ...")
view_rule("view.dtype", "... last -> ... last | ->", additive=False)
view_rule("t transpose", moving(transposed))
view_rule("permute", moving(lambda call, labels: [labels[dim] for dim in call["dims"]]))
view_rule("unsqueeze", moving(unsqueezed))
view_rule("squeeze", moving(squeezed))
view_rule("expand", moving(lambda call, labels: [None] * (len(call["size"]) - len(labels)) + labels), size="size")


@aliases("view.default _reshape_alias squeeze")
def reshape(call: Call) -> Alias:
    shape = call.output.shape
    layout, stays = reshaped(call.x.shape, call.layout, shape)
    local_shape = layout.local_shape(shape)
    return Alias([layout], lambda local: local.view(local_shape), None if stays else (shape, layout))


@rewrites("_unsafe_view")
def unsafe_view(call: Call) -> Any:
    return aten.view.default(*call.args)


@rewrites("as_strided")
def as_strided(call: Call) -> Any:
    """AOTAutograd rebuilds an output that views an input with this. It is spelled in views that have rules."""
    x, offset = call.x, call["storage_offset"]
    start = 0 if offset is None else offset - x.storage_offset()
    steps = spell(x.shape, x.stride(), call["size"], call["stride"], start)
    if steps is None:
        raise refusal(
            f"as_strided({call['size']}, {call['stride']}, {offset}) reads {x!r} in a way that no chain of "
            "views does, and a split tensor has no common memory to read. Call it on full_tensor()."
        )
    x = aten.alias.default(x)
    for name, *arguments in steps:
        x = getattr(aten, name)(x, *arguments)
    return x
