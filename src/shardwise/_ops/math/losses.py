"""Losses. A reduced loss is the unreduced one, which each rank computes for its own elements, followed by a sum."""

from typing import Any

import torch
from torch import Tensor

from shardwise._dispatch.call import Call
from shardwise._dispatch.pattern import Pattern
from shardwise._dispatch.registry import DimLabels, decomposition
from shardwise._ops.math.elementwise import broadcast
from shardwise._ops.pieces import accumulation_dtype, call_with
from shardwise._ops.rules import LabelFunction, rule
from shardwise._tensor.core import ShardTensor

NONE, MEAN, SUM = range(3)
ELEMENTWISE = (
    "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy binary_cross_entropy_with_logits"
)
BY_CLASS = "nll_loss nll_loss2d nll_loss_nd"


def unreduced(relate: LabelFunction) -> LabelFunction:
    """Return a rule that applies `relate` to a loss without a reduction, and covers no other call."""

    def labels(call: Call) -> DimLabels | None:
        return relate(call) if call["reduction"] == NONE else None

    return labels


rule(ELEMENTWISE, unreduced(broadcast), takes_empty=True)
rule("multi_margin_loss", unreduced(Pattern("batch _, batch? -> batch | _?, _? ->")))
rule("multilabel_margin_loss", unreduced(Pattern("batch _, batch _ -> batch | _?, _? ->")))
rule(BY_CLASS, unreduced(Pattern("batch _ ..., batch ... -> batch ... | _, _? ->")))


def _of_classes(weight: Tensor, classes: Tensor) -> Tensor:
    """Return `weight[classes]`, by an op that leaves a split `weight` where it is."""
    return torch.embedding(weight.unsqueeze(1), classes).squeeze(-1)


def _total(losses: Tensor) -> Tensor:
    return losses.sum(dtype=accumulation_dtype(losses.dtype))


@decomposition(f"{ELEMENTWISE} multilabel_margin_loss")
def reduced(call: Call) -> Any:
    if call["reduction"] == NONE:
        return NotImplemented
    losses = call_with(call, reduction=NONE)
    return (_total(losses) / losses.numel() if call["reduction"] == MEAN else _total(losses)).to(losses.dtype)


@decomposition("multi_margin_loss")
def multi_margin(call: Call) -> Any:
    x, target, weight = call.x, call["target"], call["weight"]
    if call["reduction"] != NONE or not call.layout.on(x.ndim - 1):
        return reduced(call)
    shape, index = call.output.shape, target.reshape(*x.shape[:-1], 1)
    others = torch.arange(x.shape[-1], device=x.device) != index
    losses = (call["margin"] - x.gather(-1, index) + x).relu().masked_fill(~others, 0) ** call["p"]
    return (losses if weight is None else losses * _of_classes(weight, index)).mean(-1).reshape(shape)


@decomposition(BY_CLASS)
def negative_log_likelihood(call: Call) -> Any:
    x, target, weight, reduction = call.x, call["target"], call["weight"], call["reduction"]
    dim = min(x.ndim - 1, 1)
    split_classes = bool(call.layout.on(dim)) and target.ndim == x.ndim - 1
    split_weight = type(weight) is ShardTensor
    if reduction == NONE and not (split_classes or split_weight):
        return NotImplemented
    dtype = call.result_dtype  # raises for shapes that do not fit
    counts = target != call["ignore_index"]
    classes = target.long().masked_fill(~counts, 0)
    weights = counts if weight is None else _of_classes(weight, classes).masked_fill(~counts, 0)
    if split_classes:
        losses = -x.gather(dim, classes.unsqueeze(dim)).squeeze(dim).masked_fill(~counts, 0) * weights
    elif split_weight:
        losses = call_with(call, weight=None, reduction=NONE) * weights
    else:
        losses = call_with(call, reduction=NONE)
    if reduction == NONE:
        return losses.to(dtype)
    total = _total(losses)
    if reduction == MEAN:
        count = weights.sum(dtype=total.dtype)
        # With every target ignored the loss is NaN, but its gradient is zero.
        total = torch.where(count == 0, torch.nan, total / count.masked_fill(count == 0, 1))
    return total.to(dtype)
