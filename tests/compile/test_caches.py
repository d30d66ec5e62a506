"""Compiled code from a warm cache, in new processes, is right for all that the first run never saw."""

import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import shardwise
from shardwise import ShardError, ShardTensor
from shardwise._compile import dynamic_dims
from shardwise.testing._pool import RankPool
from tests.compare import check, split
from tests.helpers.ranks import rank_mesh


def hits_and_misses():
    found = counters.pop("aot_autograd", {})
    assert not found.get("autograd_cache_bypass")
    return found.get("autograd_cache_hit", 0), found.get("autograd_cache_miss", 0)


def run(lengths):
    mesh = rank_mesh()
    torch.manual_seed(0)
    dynamic_dims.STATIC_FIRST = False

    def on_split(x, weight):
        return F.conv1d(x.mT, weight, padding=1).transpose(0, 1).softmax(2)

    def on_local(local):
        return ShardTensor.from_local(local, mesh, [Shard(1)]).redistribute(placements=[Shard(2)]).to_local()

    weight = torch.randn(4, 4, 3, device=mesh.device_type, requires_grad=True)
    compiled = torch.compile(on_split, fullgraph=True), torch.compile(on_local, fullgraph=True, dynamic=True)
    for length, kind in lengths:
        whole = torch.randn(3, length, 4, device=mesh.device_type, requires_grad=True)
        part = split(whole, mesh, 1, kind)
        check(on_split, [whole, weight], [part, weight], run=compiled[0])
        assert torch.equal(compiled[1](part.to_local().detach()), whole.chunk(2, 2)[mesh.get_local_rank()])
    return hits_and_misses()


def built_kernels():
    folder = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])
    return {path: path.stat().st_mtime_ns for kind in ("so", "cubin") for path in folder.rglob(f"*.{kind}")}


@pytest.mark.slow
def test_a_new_process_traces_no_backward_and_builds_no_kernel():
    with RankPool(2) as pool:
        pool.run(run, [(14, "chunk")], timeout=400)
    cold = built_kernels()
    with RankPool(2) as pool:
        assert pool.run(run, [(14, "chunk"), (21, "chunk"), (13, "chunk")], timeout=400) == [(2, 0)] * 2
    assert cold and built_kernels() == cold


def afresh(function, **options):
    """Only the caches on disk remember an earlier compilation."""
    torch.compiler.reset()
    counters.clear()
    return torch.compile(function, **{"fullgraph": True, **options})


@pytest.mark.mesh(2, timeout=400)
@pytest.mark.slow
@pytest.mark.oldest_torch
def test_a_guard_on_the_size_of_a_piece_is_kept(mesh):
    """Only the tracing of backward meets this guard, and only an inner tensor has the size."""

    @torch.library.custom_op("shardwise_tests::branches_in_backward", mutates_args=())
    def copy(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    copy.register_fake(torch.empty_like)
    copy.register_autograd(lambda ctx, grad: grad * (2 if grad.shape[0] > 4 else 3))
    for sizes, hits in (((6, 5), 0), ((5, 6), 1), ((3, 4), 0), ((4, 3), 1), ((3, 8), 1), ((8, 3), 1)):
        x = shardwise.shard(torch.randn(sum(sizes), 9, device=mesh.device_type), 0, mesh, sizes=sizes).requires_grad_()
        afresh(lambda x: copy(x.to_local()))(x).sum().backward()
        assert x.grad.to_local().unique().tolist() == [2 if sizes[mesh.get_local_rank()] > 4 else 3]
        assert hits_and_misses() == (hits, 1 - hits), sizes


@pytest.mark.mesh(2, timeout=400)
@pytest.mark.slow
def test_another_split_or_mode_gets_another_graph(mesh):
    def function(x, weight):
        return (x @ weight).square().mean(0)

    weight = torch.randn(6, 6, device=mesh.device_type, requires_grad=True)
    whole = torch.randn(6, 6, device=mesh.device_type, requires_grad=True)
    for dim, options, hits in ((0, {}, 0), (1, {}, 0), (0, {"fullgraph": False}, 0), (1, {}, 1), (0, {}, 1)):
        run = afresh(function, **options)
        check(function, [whole, weight], [split(whole, mesh, dim, "chunk"), weight], run=run, atol=1e-4, rtol=1e-4)
        assert hits_and_misses() == (hits, 1 - hits)


@pytest.mark.mesh(2, timeout=400)
@pytest.mark.slow
def test_a_cached_graph_still_checks_its_writes_and_its_gathers(mesh):
    def writes(a, b):
        return a.mul_(2) + b

    def gathers(x):
        return x.flatten().cummax(0).values

    whole = torch.randn(8, 3, device=mesh.device_type)
    for hits in (0, 1):
        x, run = shardwise.shard(whole, 0, mesh), afresh(writes)
        assert_close(run(x, x.clone()).full_tensor(), whole * 3)
        assert hits_and_misses()[0] == hits
        with pytest.raises(ShardError, match="shares memory with"):
            run(x, x.detach())
    with pytest.warns(shardwise.GatherWarning):
        afresh(gathers)(x)
    run = afresh(gathers)
    assert_close(shardwise.full(run(x)), whole.flatten().cummax(0).values * 2)
    assert hits_and_misses() == (1, 0)
    with shardwise.no_gather(), pytest.raises(ShardError, match="gathers"):
        run(x)


@pytest.mark.mesh(2, timeout=400)
def test_a_users_rule_is_part_of_the_key(mesh):
    @torch.library.custom_op("shardwise_tests::cached_double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double.register_fake(torch.empty_like)
    x = shardwise.shard(torch.ones(8, 3, device=mesh.device_type), 0, mesh)
    with pytest.warns(shardwise.GatherWarning):
        afresh(lambda x: double(x))(x)
    shardwise.rule(double, "... -> ...")
    with shardwise.no_gather():
        assert_close(afresh(lambda x: double(x))(x).to_local(), x.to_local() * 2)


@pytest.mark.mesh(2, timeout=400)
def test_a_graph_with_a_branch_is_traced_in_each_process(mesh):
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x - x.mean(0), lambda x: x * 2, (x,))

    whole = torch.rand(7, 3, device=mesh.device_type)
    assert_close(afresh(function)(split(whole, mesh, 0)).full_tensor(), whole - whole.mean(0))
    assert not counters.pop("aot_autograd")["autograd_cache_saved"]


@pytest.mark.mesh((2, 2), timeout=400)
@pytest.mark.slow
def test_a_mesh_that_is_an_argument_is_part_of_the_key(mesh):
    whole = torch.randn(6, 3, device=mesh.device_type)
    for name in "xyx":
        found = afresh(lambda x, over: shardwise.redistribute(x, over, [Shard(0)]).to_local() * 2)(whole, mesh[name])
        assert_close(found, whole.chunk(2)[mesh.get_local_rank(name)] * 2)
