"""What older versions of torch do only with a backport. The tests in `tests/compile` cover the other backports."""

from datetime import timedelta
from unittest.mock import Mock, patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

from shardwise import ShardTensor, collectives, shard
from shardwise._torch.distributed import fake_world
from shardwise.testing._pool import RankPool

pytestmark = [pytest.mark.oldest_torch, pytest.mark.cpu_only]


def sum_over_a_column():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("column", "row"))
    if dist.get_rank() < 2:
        assert collectives.all_reduce(torch.ones(()), "sum", mesh["row"]) == 2
    column = dist.new_group(mesh["column"].mesh.tolist(), timedelta(seconds=30), use_local_synchronization=True)
    total = torch.tensor(dist.get_rank())
    dist.all_reduce(total, group=column)
    return int(total)


@pytest.mark.slow
def test_ranks_that_used_different_meshes_can_make_a_group_alone():
    with RankPool(4, device_type="cpu") as pool:
        assert pool.run(sum_over_a_column, timeout=120) == [2, 4, 2, 4]


@pytest.mark.slow
def test_convolutions_with_the_channels_last_have_one_graph_for_all_lengths():
    """Only the graphs are counted, so the kernels are left unbuilt and nothing is sent."""
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, 4, 3, padding=1))
    counter = CompileCounterWithBackend("inductor")
    with (
        fake_world(0, 2),
        patch.object(AsyncCompile, "cpp_pybinding", lambda *_: lambda *_: None),
        patch.object(dist.ProcessGroup, "alltoall_base", lambda *_: Mock()),
        config.patch({"fx_graph_cache": False, "cpp.vec_isa_ok": True, "compile_threads": 1}),
    ):
        mesh, run = init_device_mesh("cpu", (2,)), torch.compile(model, backend=counter, fullgraph=True)
        for sizes in ((11, 13), (17, 12), (14, 19)):
            run(ShardTensor.from_local(torch.ones(2, 3, sizes[0], 7), mesh, [Shard(2)], sizes)).sum().backward()
    torch.compiler.reset()
    assert counter.frame_count == 2  # the first is static


@pytest.mark.mesh(2)
def test_a_kernel_that_takes_no_symbolic_sizes_compiles(mesh):
    """On torch 2.11, the cross entropy of probabilities is one."""
    loss = torch.compile(nn.functional.cross_entropy, backend="aot_eager", fullgraph=True)
    for rows in (9, 12):
        torch.manual_seed(rows)
        logits, target = torch.randn(1, 3, rows, 4), torch.rand(1, 3, rows, 4)
        found = loss(shard(logits, 2, mesh), shard(target, 2, mesh))
        torch.testing.assert_close(found, nn.functional.cross_entropy(logits, target))
