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
