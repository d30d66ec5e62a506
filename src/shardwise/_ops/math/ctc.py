"""The CTC loss. Its recursion runs through a whole sequence, so each rank takes whole sequences of some samples."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from shardwise._dispatch.call import Call
from shardwise._dispatch.registry import decomposition
from shardwise._layout.arranging import also_over
from shardwise._ops.math.losses import MEAN, NONE
from shardwise._ops.pieces import own_piece, wrap_result
from shardwise._tensor.local import layout_on, whole


@decomposition("ctc_loss")
def ctc_loss(call: Call) -> Any:
    """Move the split to the samples, and run torch's kernel on each rank's own.

    Calls with bad arguments are left to torch, which then raises the same error on all ranks.
    """
    x, blank, is_batched = call.x, call["blank"], call.x.ndim == 3
    if call.traced or not call.layout.splits or x.ndim not in (2, 3) or not x.numel():
        return NotImplemented
    x = x if is_batched else x.unsqueeze(1)
    steps, samples, classes = x.shape
    frames, lengths = _listed(call["input_lengths"]), _listed(call["target_lengths"])
    if not (_are_counts(frames, samples, steps) and _are_counts(lengths, samples, math.inf) and 0 <= blank < classes):
        return NotImplemented
    targets = _in_rows(whole(call["targets"]), lengths, blank)
    if targets is None or ((targets < 0) | (targets >= classes)).any():
        return NotImplemented
    targets = targets.to(x.device)
    if targets.shape[1] + 2 < classes:
        (x, targets), blank = _only_named_classes(x, targets, blank, frames), 0

    layout = layout_on(call.mesh, x).reduced
    layout = also_over(layout, 1, samples, layout.split_axes or call.layout.split_axes)
    split = layout.plain_split(1)
    if split is None:
        return NotImplemented
    local, own = own_piece(x, layout), split.rows(call.mesh.index(split.axes))
    if local.numel():
        losses = torch.ctc_loss(local, targets[own], frames[own], lengths[own], blank, NONE, call["zero_infinity"])
    else:  # the kernel refuses this, and the rank must still take part in backward
        losses = local.sum((0, 2), dtype=torch.promote_types(x.dtype, torch.float32))
    losses = whole(wrap_result(call, losses, layout.with_splits([split.at(0)])))
    if call["reduction"] == MEAN:
        return (losses / losses.new_tensor(lengths).clamp(min=1)).mean()
    return losses if call["reduction"] == NONE and is_batched else losses.sum()


def _listed(lengths: Tensor | list[int]) -> list[Any]:
    return whole(lengths).flatten().tolist() if isinstance(lengths, Tensor) else list(lengths)


def _are_counts(values: list[Any], samples: int, most: float) -> bool:
    return len(values) == samples and all(type(n) is int and 0 <= n <= most for n in values)


def _in_rows(targets: Tensor, lengths: list[int], blank: int) -> Tensor | None:
    """Return the targets with one row for each sample, padded with blanks, or None if they do not fit the lengths."""
    if targets.ndim == 1 and len(targets) == sum(lengths):
        rows = list(targets.split(lengths))
    elif targets.ndim == 2 and len(targets) == len(lengths) and max(lengths) <= targets.shape[1]:
        rows = [row[:length] for row, length in zip(targets, lengths, strict=True)]
    else:
        return None
    return pad_sequence(rows, batch_first=True, padding_value=blank).long()


def _only_named_classes(x: Tensor, targets: Tensor, blank: int, frames: list[int]) -> tuple[Tensor, Tensor]:
    """Return the same problem with few classes: the blank, a sample's targets, and all others as one.

    The loss does not depend on the other classes, but torch gives each its probability as a gradient. The gradient of
    their log-sum-exp comes to the same.
    """
    steps, samples, classes = x.shape
    turn = targets.new_full((samples, classes), 2).scatter_(1, targets, 1)
    turn[:, blank] = 0
    order = turn.argsort(dim=1, stable=True)
    place, count = order.argsort(dim=1), targets.shape[1] + 1
    if min(frames) < steps:  # the kernel ignores these frames, whatever they hold
        late = torch.arange(steps, device=x.device)[:, None] >= targets.new_tensor(frames)
        x = x.masked_fill(late.unsqueeze(2), 0)
    named = x.gather(2, order[:, :count].expand(steps, samples, count))
    others = x.masked_fill(place < count, -math.inf).logsumexp(2, keepdim=True)
    return torch.cat([named, others], 2), place.gather(1, targets)
