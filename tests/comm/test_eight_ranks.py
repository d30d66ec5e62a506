"""Eight real ranks on a 2x2x2 mesh, against one process."""

import random
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard

import shardwise
from shardwise import ShardTensor
from tests.compare import KINDS, check, split

pytestmark = [pytest.mark.slow, pytest.mark.mesh((2, 2, 2), timeout=900)]


def randn(mesh, *shape):
    return torch.randn(shape, dtype=torch.float64, device=mesh.device_type, requires_grad=True)


def partial_values_of(x, mesh, placements):
    """`x`, which has copies where `placements` are Partial, as unequal terms of a sum."""
    pending = [axis for axis, placement in enumerate(placements) if placement.is_partial()]
    local = x.to_local(grad_placements=placements)
    for axis in pending:
        local = local * (1.25, -0.25)[mesh.get_local_rank(axis)]
    dims = [getattr(placement, "dim", None) for placement in placements]
    sizes = {dims.index(dim): x.piece_sizes(dims.index(dim)) for dim in set(dims) - {None}}
    return ShardTensor.from_local(local, mesh, placements, sizes, x.shape)


@pytest.mark.parametrize("kind", KINDS)
def test_reshards_among_three_axes(mesh, kind):
    """Every layout is a source once, and a target once."""
    layouts = list(product([Shard(0), Shard(1), Shard(2), Replicate(), Partial()], repeat=3))
    targets = random.Random(kind).sample(layouts, len(layouts))
    whole = randn(mesh, 5, 11, 3)
    for source, target in zip(layouts, targets, strict=True):

        def reshard(x, source=source, target=target):
            moved = shardwise.redistribute(partial_values_of(x, mesh, source), mesh, target)
            assert getattr(moved, "placements", (Replicate(),) * 3) == target
            return moved

        part = split(whole, mesh, [getattr(placement, "dim", None) for placement in source], kind)
        try:
            check(torch.clone, [whole], [part], run=reshard)
        except Exception as error:
            raise AssertionError(f"from {source} to {target}") from error


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("norm", [nn.GroupNorm(2, 4), nn.BatchNorm3d(4)], ids=["group", "batch"])
def test_convolutions_split_on_all_three_dims(mesh, norm, kind):
    """The second kernel reaches past the thinnest pieces, and corners come from ranks that differ on every axis."""
    net = nn.Sequential(
        nn.Conv3d(2, 4, 3, padding=1),
        norm,
        nn.SiLU(),
        nn.Conv3d(4, 3, 5, stride=(1, 2, 1), padding=2),
        nn.ConvTranspose3d(3, 2, 3, stride=2),
    ).to(mesh.device_type, torch.float64)
    shardwise.sync(net)
    whole = randn(mesh, 2, 2, 5, 9, 6)
    with shardwise.no_gather():
        got = check(lambda net, x: net(x), [whole], [split(whole, mesh, (2, 3, 4), kind)], net)
    assert got.placements == (Shard(2), Shard(3), Shard(4))


class Attention(nn.Module):
    def __init__(self, heads, causal):
        super().__init__()
        self.heads, self.causal = heads, causal
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


@pytest.mark.parametrize("dims", [(1, 1, 1), (1, 0, 1), (None, 1, 0)], ids=str)
@pytest.mark.parametrize("heads", [8, 1], ids=["exchange", "ring"])
def test_attention_block(mesh, heads, dims):
    whole = randn(mesh, 3, 21, 16)
    for kind, causal in product(KINDS, (False, True)):
        block = Attention(heads, causal).to(mesh.device_type, torch.float64)
        with shardwise.no_gather():
            check(lambda block, x: block(x), [whole], [split(whole, mesh, dims, kind)], block)


@pytest.mark.parametrize("dims", [(0, 1, 2), (2, 0, 2), (1, 1, 1), (1, None, 0)], ids=str)
def test_reductions(mesh, dims):
    def reductions(x):
        several = [f(x, d) for f in (torch.sum, torch.mean, torch.amax, torch.var) for d in (1, (0, 2), (0, 1, 2))]
        return *several, x.logsumexp((1, 2)), x.norm(), x.argmax(), *x.min(1), x.softmax(2), x.cumsum(1)

    whole = randn(mesh, 5, 11, 3)
    for kind in KINDS:
        with shardwise.no_gather():
            check(reductions, [whole], [split(whole, mesh, dims, kind)])


def test_compiled_block(mesh):
    """Two of the three dims are uneven, and half of the ranks have no rows of the third."""

    def block(net, x):
        y = net(x)
        tokens = shardwise.redistribute(y, placements=[Shard(2)] * 3).flatten(3)
        return F.scaled_dot_product_attention(tokens, tokens, tokens), y.mean((2, 4))

    net = nn.Sequential(nn.Conv3d(2, 2, 3, padding=1), nn.GroupNorm(1, 2)).to(mesh.device_type, torch.float64)
    whole = randn(mesh, 1, 2, 9, 7, 3)
    part = split(whole, mesh, (2, 3, 4), lambda total, _: {9: [3, 6], 7: [5, 2], 3: [0, 3]}[total])
    check(block, [whole], [part], net, torch.compile(block, fullgraph=True))
