"""`shardwise.trace` and `shardwise.show`."""

import inspect
import threading
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import ShardError, ShardTensor, collectives
from shardwise._torch.distributed import fake_world
from tests.helpers.traffic import traffic


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(2, 4, 3, padding=1), nn.GroupNorm(2, 4)

    def forward(self, x):
        self.line = next_line()
        x = self.conv(x)
        return self.norm(x)


def rows(t):
    return {(r.line, r.module, r.kind, r.backward) for r in t.records}


@pytest.mark.mesh(2, (2, 2))
@pytest.mark.parametrize("threaded", [False, True])
def test_backward_goes_to_the_forward_line_and_module(mesh, threaded):
    net, x = Net(), shardwise.shard(torch.ones(1, 2, 11), 2, mesh).requires_grad_()
    with traffic() as seen, shardwise.trace() as t:
        line = next_line()
        loss = net(x).square().mean()
        thread = threading.Thread(target=loss.backward)
        (thread.start(), thread.join()) if threaded else loss.backward()
    assert (t.bytes, len(t.records)) == (seen.sent, seen.count)
    assert {r.file for r in t.records} == {__file__}
    assert rows(t) == {
        (net.line, "Net.conv", "halo", False),
        (net.line + 1, "Net.norm", "all-reduce", False),
        (line, "", "all-reduce", False),
        (net.line + 1, "Net.norm", "all-reduce", True),
        (net.line, "Net.conv", "halo", True),
        (net.line, "Net.conv", "all-reduce", True),
    }
    assert any(row.split()[:3] == [f"test_trace.py:{net.line}", "Net.conv", "halo"] for row in str(t).splitlines())
    net(x)
    assert len(t.records) == seen.count


@pytest.mark.mesh(2)
def test_checkpoints_and_buckets(mesh):
    net, x = shardwise.sync(Net(), mesh), shardwise.shard(torch.ones(1, 2, 11), 2, mesh)
    with shardwise.trace() as t:
        checkpoint(net, x, use_reentrant=False).sum().backward()
    assert (net.line, "Net.conv", "halo", True) in rows(t)
    assert [r.bytes for r in t.records if r.kind == "bucket"] == [sum(p.nbytes for p in net.conv.parameters())]


@pytest.mark.mesh(3)
def test_counts_every_transport_and_marks_gathers(mesh):
    small, large = shardwise.shard(torch.rand(7), 0, mesh), shardwise.shard(torch.ones(700, 700), 0, mesh)
    with traffic() as seen, shardwise.trace() as t, warnings.catch_warnings():
        warnings.simplefilter("ignore", shardwise.GatherWarning)
        small.cummax(0)
        small.full_tensor()
        large.redistribute(placements=[Shard(1)])
        collectives.all_reduce(torch.ones(50_000), "max", mesh).sum()
        collectives.reduce_scatter(torch.ones(4, dtype=torch.bool), "max", 0, mesh).sum()
        ShardTensor.from_local(torch.ones(dist.get_rank()), mesh, [Shard(0)])
    assert (t.bytes, len(t.records)) == (seen.sent, seen.count)
    kinds = [r.kind for r in t.records if r.kind != "connect"]
    assert kinds == ["all-gather", "all-gather", "reshard", "all-reduce", "reduce-scatter", "sizes"]
    assert [r.gathered_for for r in t.records[:2]] == ["aten.cummax.default", ""]
    assert "<- GATHER for aten.cummax.default" in str(t)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_graphs(mesh, backend):
    x = shardwise.shard(torch.rand(8), 0, mesh).requires_grad_()
    line = next_line()
    f = torch.compile(lambda x: (x.cummax(0)[0] * x.mean()).sum(), backend=backend, fullgraph=True)
    for _ in range(2):  # while it compiles, and afterwards
        with traffic() as seen, shardwise.trace() as t, warnings.catch_warnings():
            warnings.simplefilter("ignore", shardwise.GatherWarning)
            f(x).backward()
        assert (t.bytes, len(t.records)) == (seen.sent, seen.count)
        assert {(r.file, r.line, r.backward) for r in t.records} == {(__file__, line, b) for b in (False, True)}
        assert any(r.gathered_for for r in t.records)


def shown(capsys, x):
    with traffic() as seen:
        shardwise.show(x)
    assert not seen.count
    return capsys.readouterr().out.splitlines()


def test_show_ragged_strided_and_plain(capsys):
    with fake_world(2, 3):
        x = shardwise.shard(torch.ones(2, 8), 1, init_device_mesh("cpu", (3,)), sizes=[6, 0, 2])
        assert shown(capsys, x) == [
            "ShardTensor (2, 8) float32, 64 B, on 3 ranks",
            "mesh dim 0 splits dim 1 into 3 pieces of 0 to 6, 1 empty",
            "rank 0    |########################........|  [:, 0:6]  (2, 6)   48 B",
            "rank 1    |                                |  [:, 6:6]  (2, 0)  empty",
            "rank 2 *  |........................########|  [:, 6:8]  (2, 2)   16 B",
        ]
        assert "|............####............####|  [6:8 of each 8]  (4,)" in shown(capsys, x.flatten())[-1]
    assert shown(capsys, torch.ones(3)) == ["Tensor (3,) float32, 12 B", "plain: every rank holds all of it"]
    with pytest.raises(ShardError, match="got a list"):
        shardwise.show([1])


def test_show_two_mesh_dims(capsys):
    with fake_world(1, 4):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("x", "y"))
        assert shown(capsys, shardwise.shard(torch.ones(5, 4), (0, 1), mesh))[3:] == [
            "dim 0 \\ 1   0:2      2:4",
            "          +--------+----------+",
            "0:3       | rank 0 | rank 1 * |",
            "3:5       | rank 2 | rank 3   |",
            "          +--------+----------+",
        ]
        lines = shown(capsys, shardwise.shard(torch.ones(4), (None, 0), mesh))
        assert lines[1] == "mesh dim 'x' holds 2 copies" and lines[-1].startswith("ranks 1, 3 *")
        terms = ShardTensor.from_local(torch.ones(4), mesh, [Partial(), Replicate()], "chunk", (4,))
        assert shown(capsys, terms)[1] == "mesh dim 'x' holds 2 partial values of a pending sum"


@pytest.mark.parametrize(("shape", "dim"), [((512,), 0), ((16, 32), (0, 1)), ((16, 32), (0, None))])
def test_show_stays_small(capsys, shape, dim):
    with fake_world(200, 512):
        lines = shown(capsys, shardwise.shard(torch.ones(1000, 40), dim, init_device_mesh("cpu", shape)))
    assert len(lines) <= 20 and max(map(len, lines)) <= 120
    assert sum("*" in line for line in lines) == 1
