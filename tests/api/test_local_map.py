"""`local_map`."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import ShardError, ShardTensor, local_map
from tests.compare import KINDS, check, split

MESHES = pytest.mark.mesh(3, (2, 2))


def field():
    return torch.randn(1, 2, 7, 5, dtype=torch.float64, requires_grad=True)


@MESHES
@pytest.mark.parametrize("edge", ["constant", "circular", "reflect", "replicate"])
def test_a_stencil_with_a_plain_weight(mesh, edge):
    whole, weight = field(), torch.randn(3, 2, 5, 3, dtype=torch.float64, requires_grad=True)

    def want(x, weight):
        return F.conv2d(F.pad(x, (1, 1, 2, 2), edge), weight)

    for kind in KINDS:
        for function in (F.conv2d, lambda x, weight: F.conv2d(x, weight, padding="same")):
            run = local_map(function, halo={2: 2, -1: 1}, edge=edge)
            check(want, [whole, weight], [split(whole, mesh, (2, 3)[: mesh.ndim], kind), weight], run=run)


@MESHES
def test_modules_nested_arguments_and_other_cuts(mesh):
    def function(layer, a, b):
        return layer(a) * b, a > 0

    def run(layer, a, b):
        assert local_map(layer.forward)(a).placements == local_map(layer)(a).placements == a.placements
        found = local_map(lambda layer, pair: {"y": function(layer, *pair)})(layer, pair=[a, b])
        return found["y"]

    wholes, layer = [field(), field()], shardwise.sync(nn.Linear(5, 5).double())
    parts = [split(x, mesh, (2, None)[: mesh.ndim], kind) for x, kind in zip(wholes, ("empty", "ragged"))]
    check(function, wholes, parts, layer, run)


@pytest.mark.mesh(3)
def test_a_rank_that_ignores_its_input_hangs_no_one(mesh):
    def want(x, weight):
        return x.sin() * weight * (torch.arange(7)[:, None] >= 3)

    def own(x, weight):
        return x * weight if dist.get_rank() else torch.zeros(x.shape, dtype=x.dtype)

    whole, weight = field(), torch.randn(5, dtype=torch.float64, requires_grad=True)
    parts = [split(whole, mesh, 2, "chunk"), weight]
    check(want, [whole, weight], parts, run=lambda x, weight: local_map(own, halo=1)(x.sin(), weight))


@pytest.mark.mesh(3)
def test_placements_for_sums_and_other_sizes(mesh):
    whole, weight = field(), torch.randn(5, dtype=torch.float64, requires_grad=True)
    for function, placement in [
        (lambda x, weight: (x * weight).square().sum(2), Partial()),
        (lambda x, weight: (x * weight).repeat_interleave(2, 2).mT, Shard(3)),
    ]:
        run = local_map(function, placements=[placement])
        got = check(function, [whole, weight], [split(whole, mesh, 2, "empty"), weight], run=run)
        assert isinstance(got, ShardTensor) == placement.is_shard()


@pytest.mark.mesh(3)
def test_an_empty_piece_with_a_halo_adds_nothing(mesh):
    whole = (field().detach().abs() + 2).requires_grad_()
    weight = torch.rand(5, dtype=torch.float64, requires_grad=True)
    for function, placements in [
        (lambda x, weight: x.log() * weight, None),
        (lambda x, weight: x.log() * weight, [Shard(2)]),
        (lambda x, weight: (x.log() * weight).sum(2), [Partial()]),
        (lambda x, weight: (x * weight).amin(2), [Partial("min")]),
    ]:
        run = local_map(lambda x, weight, f=function: f(x[:, :, 1:-1], weight), halo=1, placements=placements)
        check(function, [whole, weight], [split(whole, mesh, 2, "empty"), weight], run=run)


@pytest.mark.mesh(3)
def test_all_ranks_recompute_under_checkpointing(mesh):
    def want(x):
        return x.sin() * (torch.arange(7)[:, None] >= 3)

    mapped, whole = local_map(lambda x: x.sin() if dist.get_rank() else torch.zeros_like(x), halo=1), field()
    check(want, [whole], [split(whole, mesh, 2, "chunk")], run=lambda x: checkpoint(mapped, x, use_reentrant=False))


@pytest.mark.plans
def test_it_can_be_planned():
    layer = nn.Conv2d(2, 2, (3, 1)).double()
    found = shardwise.plan(lambda x: local_map(layer, halo=1)(x).sum().backward(), field(), dim=2, ranks=2)
    assert "halo" in [record.kind for record in found.ranks[0].records]


@pytest.mark.mesh(2)
def test_what_would_be_wrong_raises_on_every_rank(mesh):
    x, weight, rank = split(field(), mesh, 2), torch.ones(5, requires_grad=True), dist.get_rank()
    for function, options, message in [
        (lambda x: x * weight if rank else x, {}, r"rank 1: They depend on a tensor of shape \(5,\)"),
        (lambda x: x[:, :, rank:], {}, "lacks the rows"),
        (lambda x: x.sum(), {}, r"\[Partial\(\)\]"),
        (lambda x: x[..., rank:], {}, "along whole dims"),
        (lambda x: x.sum(), {"placements": [Replicate()]}, "has Replicate"),
        (lambda x: x, {"halo": 7, "edge": "reflect"}, "cannot reflect"),
        (lambda x: x * (1 / rank), {}, "rank 0: The function raised ZeroDivisionError"),
        (lambda x: checkpoint(torch.sin, x, use_reentrant=True), {}, "use_reentrant=False"),
        (lambda x: x, {"halo": -1}, "from 0 up"),
    ]:
        with pytest.raises(ShardError, match=message):
            local_map(function, **options)(x)


@pytest.mark.mesh(2, timeout=300)
def test_compiled(mesh):
    layer, whole = nn.Conv2d(2, 2, (3, 1)).double(), field()
    mapped = local_map(lambda layer, x: layer(x).tanh(), halo=1, edge="circular")
    run = torch.compile(mapped, backend="aot_eager", fullgraph=True)
    check(
        lambda layer, x: layer(F.pad(x, (0, 0, 1, 1), "circular")).tanh(), [whole], [split(whole, mesh, 2)], layer, run
    )
