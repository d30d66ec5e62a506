"""A rank is lost in a step or in a save: the others raise, and what was stored before still loads.

The ranks that survive stay alive, with their connections open, so nothing but their own error frees them.
"""

import os
import signal
import time
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import shardwise
from shardwise import ShardError
from shardwise._comm.observers import OBSERVERS, Observer
from shardwise.testing._pool import RankError, RankPool
from tests.compare import split
from tests.helpers.ranks import rank_mesh
from tests.traffic import transport

RANKS = 3
TIMEOUT = 2
"""Of a collective, in seconds. Without it a rank would wait for half an hour."""
PATIENCE = 10 * TIMEOUT
"""For how long the survivors may go on, on a busy machine, before they count as hung."""

slow = pytest.mark.slow


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def lose(victim, job, *args):
    """Run `job`, in which `victim` must be killed. The others must return, having checked their own error."""
    with RankPool(RANKS, device_type="cpu", grace=PATIENCE) as pool, pytest.raises(RankError) as raised:
        pool.run(job, victim, *args, timeout=400)
    outcomes = [report.outcome for report in raised.value.reports]
    assert outcomes == ["crashed" if rank == victim else "returned" for rank in range(RANKS)], str(raised.value)
    assert "Killed by signal 9" in str(raised.value)


def shorten_timeout():
    """Only after the first step, for which the ranks compile at their own pace."""
    dist.barrier()
    shardwise.init(timeout=TIMEOUT)


class Fuse(Observer):
    """Lets the first collective start, and calls `end` in place of the second."""

    def __init__(self, end):
        self.ends = iter([lambda: None, end])

    def on_collective(self, call):
        next(self.ends)()


def loss_of(x, kernel):
    y = shardwise.redistribute(x, placements=[Shard(3)])
    y = shardwise.redistribute(y, placements=[Shard(2)])
    return F.conv2d(y, kernel, padding=1).square().mean()


def train(victim, compiled, phase, carrier, end):
    x = split(torch.ones(1, 2, 18, 12, requires_grad=True), rank_mesh(), 2)
    kernel = torch.ones(2, 2, 3, 3, requires_grad=True)
    forward = torch.compile(loss_of, fullgraph=True) if compiled else loss_of

    def step(fatal=None):
        OBSERVERS.extend([Fuse(end)] if fatal == "forward" else [])
        loss = forward(x, kernel)
        OBSERVERS.extend([Fuse(end)] if fatal == "backward" else [])
        loss.backward()
        return loss.item(), kernel.grad.sum().item()

    with transport(carrier):
        step()
        shorten_timeout()
        with pytest.raises(ShardError, match="a peer has exited, has timed out"):
            step(phase if dist.get_rank() == victim else None)
            step()  # a rank that needed nothing more from the victim learns of it here


@pytest.mark.parametrize(
    ("compiled", "phase", "carrier"),
    [
        (False, "forward", "packed"),
        (False, "backward", "runs"),
        pytest.param(False, "backward", "packed", marks=slow),
        pytest.param(False, "forward", "runs", marks=slow),
        pytest.param(False, "forward", "staged", marks=slow),
        *(pytest.param(True, p, c, marks=slow) for p in ("forward", "backward") for c in ("packed", "runs")),
    ],
)
def test_a_rank_killed_in_a_step_fails_the_others(compiled, phase, carrier):
    lose(1, train, compiled, phase, carrier, die)


@pytest.mark.parametrize("carrier", ["packed", pytest.param("runs", marks=slow)])
def test_a_rank_that_falls_silent_fails_the_others_by_the_timeout(carrier, tmp_path):
    """As when a machine loses power, no connection is closed. The victim dies only once the others have raised."""

    def fall_silent():
        deadline = time.monotonic() + PATIENCE
        while len(os.listdir(tmp_path)) < RANKS - 1:
            assert time.monotonic() < deadline, "the others are still waiting"
            time.sleep(0.05)
        die()

    def job(victim):
        train(victim, False, "forward", carrier, fall_silent)
        (tmp_path / str(dist.get_rank())).touch()

    lose(1, job)


def field_at(step):
    return torch.arange(9 * 2048.0).view(9, 2048) + step / 4


def state_at(step, kind="ragged"):
    return {"field": split(field_at(step), rank_mesh(), 0, kind), "weight": torch.full((5,), float(step))}


@contextmanager
def dying_in(victim, function):
    shorten_timeout()
    with patch(function, die) if dist.get_rank() == victim else patch.dict({}):
        yield


def save_twice(victim, first, second, in_background):
    def save(step, folder):
        if in_background:
            dcp.async_save(state_at(step), checkpoint_id=folder).result()
        else:
            dcp.save(state_at(step), checkpoint_id=folder)

    save(1, first)
    with dying_in(victim, "os.fsync"), pytest.raises(RuntimeError, match="gloo"):
        save(2, second)


@pytest.mark.parametrize(
    ("victim", "in_background"),
    [(0, False), (1, True), pytest.param(1, False, marks=slow), pytest.param(0, True, marks=slow)],
)
def test_a_rank_killed_in_a_checkpoint_leaves_the_last_one(victim, in_background, tmp_path):
    def resume():
        state = state_at(0, "empty")
        with pytest.raises(dcp.CheckpointException):
            dcp.load(state, checkpoint_id=tmp_path / "2")
        dcp.load(state, checkpoint_id=tmp_path / "1")
        assert_close(shardwise.full(state["field"]), field_at(1), rtol=0, atol=0)
        assert state["weight"].eq(1).all()

    lose(victim, save_twice, tmp_path / "1", tmp_path / "2", in_background)
    assert list((tmp_path / "2").glob("*.distcp")), "the save had not begun"
    assert [path.parent.name for path in tmp_path.glob("*/.metadata")] == ["1"]
    with RankPool(2, device_type="cpu") as pool:
        pool.run(resume)


@slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_killed_over_an_older_one_loses_that(tmp_path):
    """Why the manual asks for a new folder each time."""
    lose(1, save_twice, tmp_path, tmp_path, False)
    state = {"field": field_at(0)}
    dcp.load(state, checkpoint_id=tmp_path, no_dist=True)
    assert not state["field"].equal(field_at(1))


@pytest.mark.parametrize(
    ("victim", "function"),
    [
        (1, "os.pwrite"),
        (0, "os.replace"),
        pytest.param(0, "os.pwrite", marks=slow),
        pytest.param(2, "os.fsync", marks=slow),
    ],
)
@pytest.mark.parametrize("dim", [0, pytest.param(1, marks=slow)], ids=["own_blocks", "shared_blocks"])
def test_a_rank_killed_in_a_save_leaves_the_old_file(victim, function, dim, tmp_path):
    def job(victim):
        x = split(field_at(2), rank_mesh(), dim)
        with (
            patch("shardwise._io.files.writing.values.BLOCK_BYTES", 4096),  # so that every rank has some to write
            dying_in(victim, function),
            pytest.raises(ShardError, match="a peer has exited"),
        ):
            shardwise.save(tmp_path / "x.npy", x)

    np.save(tmp_path / "x.npy", field_at(1).numpy())
    old = (tmp_path / "x.npy").read_bytes()
    lose(victim, job)
    assert (tmp_path / "x.npy").read_bytes() == old
    assert os.listdir(tmp_path) == ["x.npy"], "the survivors remove the draft"
