"""Ranks that split different data are told so, and no program is stopped or made to wait by that check."""

import uuid
import warnings
from contextlib import contextmanager
from unittest.mock import patch

import h5py
import numpy as np
import pytest
import torch
import torch.distributed as dist

import shardwise
from shardwise import MismatchWarning, ShardError
from shardwise._api import agreement
from tests.api.test_files import once


@contextmanager
def mismatches():
    """As in a new job, although the ranks and their store serve many tests."""
    found, job = [], [uuid.uuid4().hex]
    dist.broadcast_object_list(job)
    agreement._told.clear()
    agreement._calls.clear()
    with patch.dict("os.environ", TORCHELASTIC_RESTART_COUNT=job[0]), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [one for one in caught if one.category is MismatchWarning]


def told(step, calls=3):
    with mismatches() as found:
        for _ in range(calls):
            step()
            dist.barrier()
    return found


def sample(seed, shape=(2, 300, 40)):
    return 280 + torch.randn(shape, generator=torch.Generator().manual_seed(int(seed)), device="cpu")


@pytest.mark.mesh(3, (2, 2))
def test_every_rank_is_told_once_with_the_line_and_the_remedy(mesh):
    x = sample(dist.get_rank() == 1)
    model = shardwise.split(torch.nn.ReLU(), 1, mesh)
    for step in (
        lambda: shardwise.shard(x, 1, mesh),
        lambda: shardwise.shard({"same": sample(0), "tokens": x.long().mT}, 1, mesh),
        lambda: shardwise.shard(torch.zeros(5, 4 + dist.get_rank()), 0, mesh),
        lambda: model(x),
    ):
        (warning,) = told(step)
        assert (warning.filename, warning.lineno) == (__file__, step.__code__.co_firstlineno)
        assert "shardwise.DataLoader" in str(warning.message)


@pytest.mark.mesh(2)
def test_equal_data_give_no_warning(mesh):
    rank, x = dist.get_rank(), sample(0)
    x[0, :200] = torch.nan
    assert not told(lambda: shardwise.shard(x * (1 + rank * 1e-7), 1, mesh))  # as two GPUs may round
    assert not told(lambda: shardwise.shard(x.mT.contiguous().mT if rank else x, 1, mesh))
    assert not told(lambda: shardwise.shard({"x": x, "rank": torch.tensor([rank])}, 1, mesh))
    assert not told(lambda: shardwise.shard(torch.empty(4, 0), 0, mesh))


@pytest.mark.mesh(2, timeout=30)
def test_it_neither_waits_nor_raises(mesh):
    state = torch.get_rng_state()
    if dist.get_rank() == 1:
        assert shardwise.shard(sample(1), 1, mesh).shape == (2, 300, 40)
    with mismatches() as found:
        warnings.simplefilter("error")
        for _ in range(2):
            shardwise.shard(sample(dist.get_rank()), 1, mesh)
            dist.barrier()
    assert len(found) == 1 and torch.equal(state, torch.get_rng_state())
    with patch.object(agreement, "world_store", side_effect=dist.DistError("the host has ended")) as store:
        shardwise.shard(sample(0), 1, mesh)
    assert store.called


@pytest.mark.mesh(2)
def test_checks_grow_rare_but_find_a_late_drift(mesh):
    with mismatches() as found, patch.object(agreement, "_compare", wraps=agreement._compare) as checks:
        for step in range(300):
            shardwise.shard(sample(dist.get_rank() * (step > 100), (4, 4)), 0, mesh)
            if step == 200:
                dist.barrier()
    assert len(found) == 1 and checks.call_count <= 10


@pytest.mark.cpu_only
@pytest.mark.mesh(2)
def test_load_tells_other_samples_from_copies(mesh, tmp_path):
    def write():
        for name, seed in (("0", 0), ("1", 1), ("copy0", 0), ("copy1", 0)):
            np.save(tmp_path / f"{name}.npy", sample(seed).numpy())
        with h5py.File(tmp_path / "x.h5", "w") as file:
            file["x"] = sample(0).numpy()

    once(write)
    rank = dist.get_rank()
    assert told(lambda: shardwise.load(tmp_path / f"{rank}.npy", 1, mesh))
    assert told(lambda: shardwise.load(tmp_path / "x.h5", 1, mesh, region=rank))
    assert told(lambda: shardwise.load(np.load(tmp_path / "0.npy", "r")[rank], 1, mesh))
    assert not told(lambda: shardwise.load(tmp_path / f"copy{rank}.npy", 1, mesh))
    assert not told(lambda: shardwise.load(tmp_path / "x.h5", 1, mesh, region=1))
    with shardwise.debug(), pytest.raises(ShardError, match="the tensor to split differs"):
        shardwise.load(tmp_path / f"{rank}.npy", 1, mesh)
