"""What a warm call of each hot layer costs. Lower a figure when you gain, and justify one that rises."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwise
from shardwise._tensor.weight_grads.deadlines import mark_synced
from tests.helpers.counting import Kernels, among_fake_ranks, python_calls
from tests.traffic import traffic

IMAGE, TOKENS = ((2, 8, 32, 6), 2), ((2, 32, 8), 1)


def attention(x):
    return F.scaled_dot_product_attention(x, x, x, is_causal=True)


LAYERS = {
    "gelu": (nn.GELU(), TOKENS),
    "residual": (lambda x: x + x, TOKENS),
    "slice": (lambda x: x[..., :4], TOKENS),
    "chunk": (lambda x: x.chunk(2, -1)[0], TOKENS),
    "linear": (nn.Linear(8, 8), TOKENS),
    "layer norm": (nn.LayerNorm(8), TOKENS),
    "sum": (lambda x: x.sum(1), TOKENS),
    "dropout": (nn.Dropout(), TOKENS),
    "dropout as on a GPU": (lambda x: torch.native_dropout(x, 0.5, True)[0], TOKENS),
    "convolution": (nn.Conv2d(8, 8, 3, padding=1), IMAGE),
    "convolution without a halo": (nn.Conv2d(8, 8, 2, 2), IMAGE),
    "batch norm": (nn.BatchNorm2d(8), IMAGE),
    "group norm": (nn.GroupNorm(2, 8), IMAGE),
    "max pooling": (nn.MaxPool2d(3, 2, 1), IMAGE),
    "bilinear resizing": (nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True), IMAGE),
    "attention, heads exchanged": (attention, ((2, 4, 32, 8), 2)),
    "attention, ring": (attention, ((1, 1, 32, 8), 2)),
}

BUDGETS = {
    "gelu": ((10, 25), (0, 1), (0, 0)),
    "residual": ((8, 30), (0, 1), (0, 0)),
    "slice": ((18, 34), (0, 1), (0, 0)),
    "chunk": ((34, 51), (0, 1), (0, 0)),
    "linear": ((20, 72), (0, 5), (0, 1)),
    "layer norm": ((20, 72), (0, 5), (0, 1)),
    "sum": ((49, 26), (2, 1), (1, 0)),
    "dropout": ((111, 25), (31, 1), (0, 0)),
    "dropout as on a GPU": ((108, 25), (32, 2), (0, 0)),
    "convolution": ((53, 111), (2, 10), (1, 2)),
    "convolution without a halo": ((30, 72), (0, 5), (0, 1)),
    "batch norm": ((49, 50), (11, 11), (1, 1)),
    "group norm": ((42, 51), (12, 14), (1, 1)),
    "max pooling": ((38, 58), (2, 4), (1, 1)),
    "bilinear resizing": ((82, 66), (13, 14), (1, 1)),
    "attention, heads exchanged": ((96, 105), (5, 5), (2, 2)),
    "attention, ring": ((255, 344), (40, 34), (3, 6)),
}
"""Forward and backward: the most Python calls of shardwise's, the kernels beyond the plain layer's, and collectives.

Backward includes the step that gives a split leaf its gradient, and for a layer with weights that of its bucket.
"""


def counted(counter, layer, x):
    x = x.detach().requires_grad_().clone()
    with counter() as forward:
        y = layer(x)
    gradient = y.detach().clone()
    with counter() as backward:
        y.backward(gradient)
    if isinstance(layer, nn.Module):
        layer.zero_grad()
    return forward, backward


def costs(name):
    """On rank 1 of 4, with the weights marked as by `sync`."""
    layer, (shape, dim) = LAYERS[name]
    whole, ours = torch.randn(shape), copy.deepcopy(layer)
    with among_fake_ranks(1, 4) as mesh:
        if isinstance(ours, nn.Module):
            mark_synced(ours)
        x = shardwise.shard(whole, dim, mesh).clone()
        for _ in range(2):
            counted(traffic, ours, x)
        kernels = zip(counted(Kernels, ours, x), counted(Kernels, layer, whole), strict=True)
        return (
            tuple(calls.total() for calls in counted(python_calls, ours, x)),
            tuple(split.count - plain.count for split, plain in kernels),
            tuple(seen.count for seen in counted(traffic, ours, x)),
        )


@pytest.mark.parametrize("name", LAYERS)
def test_a_hot_layer_costs_what_its_budget_says(name):
    (calls, *counts), (most_calls, *exact) = costs(name), BUDGETS[name]
    assert counts == exact
    assert all(found <= most for found, most in zip(calls, most_calls, strict=True)), calls


NORMS = {
    "batch": lambda x, weight: F.batch_norm(x, None, None, weight, weight, True),
    "group": lambda x, weight: F.group_norm(x, 4, weight, weight),
    "instance": lambda x, weight: F.instance_norm(x, weight=weight, bias=weight),
    "layer": lambda x, weight: F.layer_norm(x, x.shape[2:], *[weight[:1].expand(x.shape[2:])] * 2),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_in_bfloat16_moves_at_most_three_times_the_bytes_of_torchs(name):
    whole, weight = torch.randn(4, 16, 256, 64).bfloat16(), torch.ones(16).bfloat16()
    with among_fake_ranks(1, 4) as mesh:
        x = shardwise.shard(whole, 2, mesh).clone()
        with Kernels() as kernels:
            NORMS[name](x, weight)
        assert kernels.bytes <= 3 * 2 * x.to_local().nbytes
