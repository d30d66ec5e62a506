"""What a compiled step sends, keeps for backward and plans, and how often it is traced."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise._tensor.weight_grads import buckets
from tests.compare import check, split
from tests.helpers.saved import saved_bytes
from tests.helpers.traffic import traffic


def compiled(function, backend="aot_eager", **options):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, **{"fullgraph": True, **options}), counter


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.unused = nn.Linear(5, 5), nn.LayerNorm(5), nn.Linear(5, 5)
        self.scale = nn.Parameter(torch.randn(5, dtype=torch.float64))

    def forward(self, x):
        y = checkpoint(self.first, self.norm(self.first(x)), use_reentrant=False)
        return F.linear(y.tanh(), self.first.weight.t().exp()) * self.scale


@pytest.mark.mesh(3, timeout=300)
@pytest.mark.parametrize(("bucket_bytes", "count"), [(buckets.BUCKET_BYTES, 2), (120, 3)])
def test_weight_gradients_travel_in_buckets_of_one_dtype(mesh, bucket_bytes, count):
    model, whole = Tied().to(mesh.device_type), torch.randn(7, 5, device=mesh.device_type, requires_grad=True)
    run, _ = compiled(Tied.__call__)
    with patch.object(buckets, "BUCKET_BYTES", bucket_bytes):
        x = split(whole, mesh, 0, "empty")
        check(Tied.__call__, [whole], [x], model, run, atol=1e-4, rtol=1e-4)
        y = run(model, x.clone()).to_local().sum()
        with traffic() as seen:
            y.backward()
    assert seen.count == count
    assert model.unused.weight.grad is None


@pytest.mark.mesh(2, timeout=300)
def test_a_graph_break_on_one_rank_changes_no_collective(mesh):
    def function(layers, x):
        x = layers[0](x)
        if rank:
            torch._dynamo.graph_break()
        return layers[1](x.tanh())

    layers, rank = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3)).to(mesh.device_type), mesh.get_local_rank()
    whole = torch.randn(7, 4, device=mesh.device_type, requires_grad=True)
    check(function, [whole], [split(whole, mesh, 0)], layers, compiled(function, fullgraph=False)[0])


@pytest.mark.mesh(2, timeout=400)
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_backward_keeps_no_copy_of_a_piece_with_its_halo(mesh, backend):
    def block(stride):
        return nn.Conv2d(8, 8, 3, stride, 1), nn.BatchNorm2d(8), nn.ReLU()

    model, kept = nn.Sequential(*block(1), *block(1), *block(2), *block(1)).to(mesh.device_type), []
    whole = torch.randn(2, 8, 128, 16, device=mesh.device_type)
    for x in (whole, shardwise.shard(whole, 2, mesh)):
        run = torch.compile(model, backend=backend, fullgraph=True)
        with saved_bytes(model.parameters()) as saved:
            y = run(x)
        y.sum().backward()
        kept.append(saved.bytes)
    # Under Inductor, backward works out the ReLUs again. The convolutions' results alone are more than a quarter.
    assert (0.25 if backend == "inductor" else 0.4) < kept[1] / kept[0] < 0.55


@pytest.mark.mesh(2, timeout=300)
def test_dynamic_false_has_no_symbols_until_the_split_changes(mesh):
    def function(x):
        return x.softmax(0)

    run, counter = compiled(function, dynamic=False)
    for rows in (8, 8, *range(9, 20)):
        whole = torch.randn(rows, 3, device=mesh.device_type, requires_grad=True)
        check(function, [whole], [split(whole, mesh, 0, "chunk")], run=run)
    inputs = [[n.meta["example_value"] for n in graph.graph.find_nodes(op="placeholder")] for graph in counter.graphs]
    assert [any(isinstance(x, torch.SymInt) for x in values) for values in inputs] == [False, True]


@pytest.mark.mesh(2, timeout=300)
def test_blocks_that_are_compiled_one_by_one_share_their_graph(mesh):
    def block():
        return nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), nn.GroupNorm(2, 4))

    def function(blocks, x):
        for block in blocks:
            x = run(block, x) if isinstance(x, shardwise.ShardTensor) else block(x)
        return x

    blocks, (run, counter) = nn.ModuleList(block() for _ in range(4)).to(mesh.device_type), compiled(lambda f, x: f(x))
    whole = torch.randn(2, 4, 13, device=mesh.device_type, requires_grad=True)
    check(function, [whole], [split(whole, mesh, 2)], blocks, atol=1e-4, rtol=1e-4)
    assert counter.frame_count == 1
