"""`shardwise.debug` names ranks that diverge, and leaves correct programs alone."""

import inspect
import os
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import ShardError, ShardTensor, collectives
from shardwise._comm import watchdog
from tests.compare import check, split


def unequal_weights(x, mesh, odd):
    layer = nn.Sequential(nn.Linear(3, 3))
    layer[0].bias.data[2] += 1e-6 * odd
    return layer(x)


DIVERGING = {
    "op": (lambda x, mesh, odd: x.sin() if odd else x.cos(), "rank 1: aten.sin"),
    "shape": (lambda x, mesh, odd: x.view(6, 3, *[1] * odd).exp(), r"rank 1: aten.exp.default\(float32\[6, 3, 1\]"),
    "slice": (lambda x, mesh, odd: x[:, : 1 + odd], r"rank 1: aten.slice.* 0, 2\)"),
    "number": (lambda x, mesh, odd: x * (2.0 + odd), "rank 1: aten.mul.* 3.0"),
    "operand": (lambda x, mesh, odd: x + torch.ones(3) * odd, r"`other` differs(.|\n)*rank 1: \[1, 1, 1\]"),
    "input": (lambda x, mesh, odd: shardwise.shard(torch.ones(4) * odd, 0, mesh), "tensor to split differs"),
    "weight": (unequal_weights, "rank 1: 0.bias = "),
    "collective": (lambda x, mesh, odd: x.full_tensor() if odd else x + 1, "rank 1: the collective all-gather"),
    "reduction": (lambda x, mesh, odd: collectives.all_reduce(torch.ones(2 + odd), "sum", mesh), r"1: .* of \(3,\)"),
    "sizes": (
        lambda x, mesh, odd: x.redistribute(placements=[Shard(0)], sizes=[1, 1 + odd, 4 - odd]),
        r"rank \d sends \d+ bytes to rank \d, which expects",
    ),
}


@pytest.mark.mesh(3)
@pytest.mark.parametrize("case", DIVERGING)
def test_all_ranks_raise_the_same_error(mesh, case):
    run, message = DIVERGING[case]
    torch.manual_seed(0)
    x = split(torch.ones(6, 3), mesh, 0, "chunk")
    with shardwise.debug():
        with pytest.raises(ShardError, match=message) as caught:
            run(x, mesh, dist.get_rank() == 1)
        assert x.sum() == 18, "the ranks are in step again"
    source, start = inspect.getsourcelines(run)
    assert any(f"{__file__}:{start + i}" in str(caught.value) for i in range(len(source)))
    messages = [None] * 3
    dist.all_gather_object(messages, str(caught.value))
    assert len(set(messages)) == 1


@pytest.mark.diverges
@pytest.mark.mesh(2)
def test_a_rank_that_leaves(mesh):
    x = split(torch.ones(4, requires_grad=True), mesh, 0)
    with shardwise.debug():
        line = inspect.currentframe().f_lineno + 1
        loss = (x * torch.ones(1, requires_grad=True)).sum()
        if dist.get_rank() == 0:
            with pytest.raises(ShardError, match=rf"rank 0: .* backward of .*:{line}\n  rank 1: left the debug block"):
                loss.backward()


@pytest.mark.diverges
@pytest.mark.mesh(2)
def test_a_rank_in_a_call_of_its_own(mesh):
    x = split(torch.ones(4), mesh, 0)
    with shardwise.debug(), patch.object(watchdog, "STUCK_SECONDS", 0.3):
        line = inspect.currentframe().f_lineno + 2
        with pytest.raises(ShardError, match=rf"rank 1: torch.distributed.barrier at .*:{line}"):
            dist.barrier() if dist.get_rank() else x.full_tensor()


@pytest.mark.diverges
@pytest.mark.mesh(2)
def test_a_rank_that_comes_too_late_raises_too(mesh):
    x, store = split(torch.ones(4), mesh, 0), dist.group.WORLD.get_group_store()
    with shardwise.debug(timeout=0.5):
        while dist.get_rank() == 1 and not store.check(["gave up"]):
            os.sched_yield()
        with pytest.raises(ShardError, match="rank 1 did not make this call within 0.5 s"):
            x.sum()
        store.set("gave up", "")


@pytest.mark.diverges
@pytest.mark.mesh((2, 2))
def test_ranks_that_wait_for_each_other_on_different_meshes(mesh):
    x, row = split(torch.ones(4), mesh, 0), split(torch.ones(4), mesh["y"], 0)
    with shardwise.debug(), pytest.raises(ShardError, match=r"rank 1: aten.cos|ranks? [0-9, ]+: aten.sin"):
        row.cos() if dist.get_rank() == 1 else x.sin()


@pytest.mark.mesh(3, (2, 2))
def test_no_false_alarm_with_empty_pieces(mesh):
    conv = [nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4), nn.MaxPool1d(2)]
    model = nn.ModuleList([nn.Sequential(*conv), nn.TransformerEncoderLayer(4, 1, 8, 0.0, batch_first=True)])
    whole, index = torch.randn(2, 4, 12, requires_grad=True), torch.tensor([5, 0, 3])

    def run(model, x):
        h = model[1](checkpoint(model[0], x, use_reentrant=False).mT)
        return h[:, index], h[h > 0].sum(), h.amax(1)

    with shardwise.debug():
        check(run, [whole], [split(whole, mesh, 2, "empty")], model, atol=1e-4, rtol=1e-4)


@pytest.mark.mesh((2, 2))
def test_no_false_alarm_for_replicas_and_local_work(mesh):
    replica, space = mesh.get_local_rank("x"), mesh["y"]
    with shardwise.debug():
        torch.manual_seed(replica)
        model = shardwise.sync(nn.Sequential(nn.Linear(3, 3), nn.Dropout()), space)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(1 + replica):
            x = ShardTensor.from_local(torch.full((dist.get_rank(), 3), float(dist.get_rank())), space, [Shard(0)])
            loss = F.mse_loss(model(x), shardwise.shard(torch.randn(x.shape), 0, space))
            loss.backward()
            optimizer.step()
            if dist.get_rank() == 0:
                assert repr(loss) and repr(x) and loss.item() > 0 and x.to_local().sum() == 0
        assert collectives.all_reduce(torch.tensor(dist.get_rank()), "sum", mesh) == 6


@pytest.mark.mesh(2)
def test_no_false_alarm_for_targets_that_are_overwritten(mesh):
    copies = shardwise.redistribute(torch.ones(3), mesh, [Replicate()])
    targets = [torch.full((3,), float(dist.get_rank())) for _ in range(3)]
    with shardwise.debug():
        targets[0].copy_(copies)
        torch.abs(copies, out=targets[1])
        weights, grads, momenta = [copies.clone(), torch.ones(3)], [copies, torch.ones(3)], [copies.clone(), targets[2]]
        settings = {"weight_decay": 0.0, "momentum": 0.9, "lr": 0.1, "dampening": 0.0}
        torch._fused_sgd_(weights, grads, momenta, **settings, nesterov=False, maximize=False, is_first_step=True)
    assert all(target.tolist() == [1, 1, 1] for target in targets)


@pytest.mark.mesh(2)
def test_compiled_collectives_are_checked(mesh):
    x = split(torch.ones(4), mesh, 0, "empty")
    total, peak = (torch.compile(f, backend="aot_eager") for f in (lambda x: x.sum(), lambda x: x.amax()))
    with shardwise.debug():
        assert total(x) == 4 and peak(x) == 1
        with pytest.raises(ShardError, match="rank 1: the collective all-reduce max"):
            (peak if dist.get_rank() else total)(x)


@pytest.mark.parametrize("timeout", [0, "soon"])
def test_bad_timeout(timeout):
    with pytest.raises(ShardError, match="positive number"):
        shardwise.debug(timeout)


SCRIPT = """import torch, shardwise
shardwise.init(device_type="cpu")
x = shardwise.shard(torch.ones(4), 0)
print(x.sum().item())
if torch.distributed.get_rank() == 0:
    x.mean()
"""


@pytest.mark.slow
def test_the_variable_covers_an_unmodified_script(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 train.py"
    environ = {**os.environ, "SHARDWISE_DEBUG": "1"}
    run = subprocess.run(
        [sys.executable, *launch.split()], cwd=tmp_path, env=environ, capture_output=True, text=True, timeout=200
    )
    assert run.returncode and run.stdout.count("4.0") == 2
    assert "train.py:6" in run.stderr and "rank 1: ended" in run.stderr
