"""Views that keep every element: permuting, reshaping and expanding."""

from typing import Any

import torch

from shardwise._dispatch.call import Call
from shardwise._dispatch.registry import ViewPlan, decomposition, lowering
from shardwise._layout.reshape import reshaped
from shardwise._layout.sizes import dense_strides, known, statically_known_true
from shardwise._layout.strides import as_strided_to_views
from shardwise._ops.rules import LabelList, rearranging, view_rule
from shardwise._refusal import refusal
from shardwise._tensor.spec import order_of

aten = torch.ops.aten


def transpose_labels(call: Call, labels: LabelList) -> LabelList:
    if labels:
        a, b = call.get("dim0", 0), call.get("dim1", -1)
        labels[a], labels[b] = labels[b], labels[a]
    return labels


def unsqueeze_labels(call: Call, labels: LabelList) -> LabelList:
    labels.insert(call["dim"] % (len(labels) + 1), None)
    return labels


view_rule("alias detach lift_fresh _conj", "...")
view_rule("_neg_view", "...", additive=False)
view_rule("view_as_real", "... -> ... _")
view_rule("view_as_complex", "... _ -> ...")
view_rule("view.dtype", "... last -> ... last | ->", additive=False)
view_rule("t transpose", rearranging(transpose_labels))
view_rule("permute", rearranging(lambda call, labels: [labels[dim] for dim in call["dims"]]))
view_rule("unsqueeze", rearranging(unsqueeze_labels))
view_rule("expand", rearranging(lambda call, labels: [None] * (len(call["size"]) - len(labels)) + labels), size="size")


@lowering("view.default _reshape_alias squeeze")
def reshape(call: Call) -> ViewPlan:
    """Plan a reshape. A squeeze is one too, since on the piece it would also drop a split dim that has one row here."""
    shape = call.output.shape
    layout, stays = reshaped(call.x.shape, call.layout, shape)
    local_shape = layout.local_shape(shape)
    if not known(*local_shape) and any(statically_known_true(split.total == 1) for split in call.layout.splits):
        # Only a piece's size, 0 or 1, makes this a view. Torch would guess which, and assert its guess.
        stays = False
    return ViewPlan([layout], lambda local: local.view(local_shape), None if stays else (shape, layout))


@decomposition("_unsafe_view", "first")
def unsafe_view(call: Call) -> Any:
    return aten.view.default(*call.args)


@decomposition("as_strided", "first")
def as_strided(call: Call) -> Any:
    """Spell `as_strided` in views that have rules. AOTAutograd rebuilds an output that views an input with this op."""
    x, offset = call.x, call["storage_offset"]
    start = 0 if offset is None else offset - x.storage_offset()
    steps = as_strided_to_views(x.shape, x.stride(), call["size"], call["stride"], start)
    if steps is None:
        return NotImplemented
    x = aten.alias.default(x)
    for name, *arguments in steps:
        x = getattr(aten, name)(x, *arguments)
    return x


@lowering("as_strided")
def as_strided_of_whole(call: Call) -> ViewPlan:
    """View a gathered copy where no chain of views can spell the op, if the copy has all that the op reads."""
    x, shape, stride, offset = call.x, call["size"], call["stride"], call["storage_offset"]
    start = 0 if offset is None else offset - x.storage_offset()
    last = start + sum((n - 1) * step for n, step in zip(shape, stride, strict=True))
    dense = dense_strides(x.shape, order_of(x.shape, x.stride()))
    gaps = any(n != 1 and a != b for n, a, b in zip(x.shape, x.stride(), dense, strict=True))
    if gaps or start < 0 or last >= x.numel():
        raise refusal(
            f"as_strided({shape}, {stride}, {offset}) reads memory outside the elements of {x!r}, and a split "
            "tensor has no common memory to read. Take the view of its base, or of full_tensor()."
        )
    whole = call.mesh.whole
    return ViewPlan([whole], lambda local: local.as_strided(shape, stride, start), (tuple(x.shape), whole))
