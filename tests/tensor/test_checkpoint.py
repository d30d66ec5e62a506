"""torch.distributed.checkpoint with ShardTensors, and the ways of storing one that must refuse."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.tensor import Partial, Shard, distribute_tensor
from torch.testing import assert_close

import shardwise
from shardwise import ShardError, ShardTensor, full
from shardwise.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from tests.compare import split
from tests.helpers.ranks import rank_mesh
from tests.traffic import traffic

EXACT = {"atol": 0, "rtol": 0}


def forms(mesh, kind, first=0, second=1, scale=1):
    """Tensors that lie in every way. With no mesh they are plain."""
    cube = torch.arange(3 * 5 * 4.0).view(3, 5, 4) * scale

    def cut(x, *dims):
        return x.clone() if mesh is None else split(x, mesh, (*dims, *dims)[: mesh.ndim], kind)

    return {
        "one dim": cut(cube, first),
        "two dims": cut(cube, first, second),
        "partly copies": cut(cube, second, None),
        "copies": cut(cube, None),
        "strided": cut(cube, 1, None).flatten(0, 1),
        "strided twice": cut(cube, 1, 2).flatten(),
        "transposed": cut(cube, second, first).permute(2, 0, 1),
        "gaps": cut(cube, first, second)[:, :, 1::2],
        "one row": cut(cube, 0)[1],
        "no elements": cut(cube[:, :0], first),
        "scalar": cut(cube[1, 1, 1], None),
        "in a list": [cut(cube.long(), second), cut(cube.bfloat16(), first)],
    }


def wholes(state):
    return {name: [full(t) for t in x] if isinstance(x, list) else full(x) for name, x in state.items()}


def stored_elements(path, name):
    return sum(
        chunk.sizes.numel() for chunk in dcp.FileSystemReader(path).read_metadata().state_dict_metadata[name].chunks
    )


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize("kind", ["ragged", "empty"])
def test_every_layout_loads_into_another_and_into_plain_tensors(mesh, kind, tmp_path):
    state, want = forms(mesh, kind), forms(None, kind)
    dcp.save(state, checkpoint_id=tmp_path)
    assert stored_elements(tmp_path, "partly copies") == stored_elements(tmp_path, "copies") == 60
    for target in (forms(None, kind, scale=0), forms(mesh, "last", 2, 0, scale=0)):
        dcp.load(target, checkpoint_id=tmp_path)
        assert_close(wholes(target), want, **EXACT)


@pytest.mark.mesh((2, 2))
def test_another_number_of_ranks(mesh, tmp_path):
    pair, four, want = mesh["y"], rank_mesh(4), forms(None, "")
    if mesh.get_local_rank("x") == 0:
        dcp.save(forms(pair, "ragged"), checkpoint_id=tmp_path / "two", process_group=pair.get_group())
    dist.barrier()
    state = forms(four, "empty", 1, 2, scale=0)
    dcp.load(state, checkpoint_id=tmp_path / "two")
    assert_close(wholes(state), want, **EXACT)
    dcp.save(state, checkpoint_id=tmp_path / "four")
    state = forms(pair, "ragged", scale=0)
    dcp.load(state, checkpoint_id=tmp_path / "four", process_group=pair.get_group())
    assert_close(wholes(state), want, **EXACT)


@pytest.mark.mesh(3)
def test_to_and_from_dtensors_and_plain_tensors(mesh, tmp_path):
    whole = torch.randn(4, 7)
    kinds = {
        "plain": torch.clone,
        "torch": lambda x: distribute_tensor(x, mesh, [Shard(0)]),
        "ours": lambda x: split(x, mesh, 1, "empty"),
    }
    dcp.save({name: make(whole) for name, make in kinds.items()}, checkpoint_id=tmp_path)
    for make in (kinds["torch"], kinds["ours"]):
        state = {name: make(torch.zeros(4, 7)) for name in kinds}
        dcp.load(state, checkpoint_id=tmp_path)
        assert_close([x.full_tensor() for x in state.values()], [whole] * 3, **EXACT)


@pytest.mark.mesh(3)
@pytest.mark.parametrize("way", ["default", "writer", pytest.param("process", marks=pytest.mark.slow)])
def test_async_save_stores_the_values_at_the_call(mesh, way, tmp_path):
    state = forms(mesh, "empty")
    options = {"storage_writer": dcp.FileSystemWriter(tmp_path)} if way == "writer" else {"checkpoint_id": tmp_path}
    if way == "process":
        options["async_checkpointer_type"] = AsyncCheckpointerType.PROCESS
    saving = dcp.async_save(state, **options)
    state["one dim"].zero_()
    saving.result()
    target = forms(None, "", scale=0)
    dcp.load(target, checkpoint_id=tmp_path)
    assert_close(target, forms(None, ""), **EXACT)
    assert not any(b"shardwise" in file.read_bytes().replace(bytes(tmp_path), b"") for file in tmp_path.iterdir())


@pytest.mark.mesh(2)
def test_terms_of_a_sum_are_refused_on_every_rank(mesh, tmp_path):
    terms = {"x": ShardTensor.from_local(torch.ones(3), mesh, [Partial()])}
    with pytest.raises(dcp.CheckpointException, match="partial values of a reduction"):
        dcp.save(terms, checkpoint_id=tmp_path)
    with pytest.raises(ShardError, match="partial values of a reduction"):
        dcp.async_save(terms, checkpoint_id=tmp_path)
    assert not (tmp_path / ".metadata").exists()
    dcp.save({"x": torch.ones(3)}, checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match="partial values of a reduction"):
        dcp.load(terms, checkpoint_id=tmp_path)


@pytest.mark.mesh(2)
def test_views_across_the_cuts_stay_in_step(mesh, tmp_path):
    base = split(torch.zeros(12), mesh, 0, lambda total, count: [5, 7])
    view = base.view(3, 4)
    base += torch.arange(12.0)
    dcp.save({"view": view, "base": base + 1}, checkpoint_id=tmp_path)
    state = {"view": torch.zeros(3, 4), "base": base}
    dcp.load(state, checkpoint_id=tmp_path)
    assert_close(state["view"], torch.arange(12.0).view(3, 4))
    assert_close(view.full_tensor(), state["view"] + 1)
    with pytest.raises(dcp.CheckpointException, match="Load into a clone"):
        dcp.load({"view": view}, checkpoint_id=tmp_path)


READER = """
import sys, torch, torch.distributed.checkpoint as dcp
sys.modules["shardwise"] = None
state = {"strided": torch.zeros(15, 4)}
dcp.load(state, checkpoint_id=sys.argv[1])
assert state["strided"].flatten().tolist() == list(range(60))
"""


@pytest.mark.mesh(2)
def test_a_checkpoint_opens_without_shardwise(mesh, tmp_path):
    dcp.save(forms(mesh, "ragged"), checkpoint_id=tmp_path)
    assert not any(b"shardwise" in file.read_bytes().replace(bytes(tmp_path), b"") for file in tmp_path.iterdir())
    if dist.get_rank() == 0:
        subprocess.run([sys.executable, "-W", "ignore", "-c", READER, tmp_path], check=True)


def job(mesh, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 2), nn.Dropout(0.3), nn.Linear(2, 3), nn.BatchNorm1d(3)).double()
    if mesh is not None:
        parallelize_module(model, mesh, {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()})
    return model, torch.optim.AdamW(model.parameters(), 0.1, eps=1e-3)


def train(model, optimizer, steps):
    for _ in range(steps):
        (model(torch.randn(6, 3, dtype=torch.float64)) - 1).pow(4).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return wholes(model.state_dict())


def state_of(model, optimizer):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "random": torch.get_rng_state()}


@pytest.mark.mesh(3)
def test_training_resumes_exactly_here_and_in_one_process(mesh, tmp_path):
    with shardwise.exact_random():
        first = job(mesh, 0)
        train(*first, 2)
        dcp.save(state_of(*first), checkpoint_id=tmp_path)
        want = train(*first, 3)
        assert_close(want, train(*job(None, 0), 5))
        for where, tolerance in ((mesh, EXACT), (None, {})):
            model, optimizer = job(where, 1)
            state = state_of(model, optimizer)
            dcp.load(state, checkpoint_id=tmp_path)
            set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
            torch.set_rng_state(state["random"])
            assert type(optimizer.state[model[0].weight]["exp_avg"]) is (ShardTensor if where else torch.Tensor)
            assert_close(train(model, optimizer, 3), want, **tolerance)


@pytest.mark.mesh(2)
def test_reading_or_storing_a_piece_as_the_whole_refuses_on_one_rank_alone(mesh, tmp_path):
    x, (model, _) = split(torch.randn(4, 3), mesh, 0, "empty"), job(mesh, 0)
    path = tmp_path / f"{dist.get_rank()}.pt"
    with traffic() as seen:
        for read in (ShardTensor.numpy, ShardTensor.tolist, np.asarray, np.array):
            with pytest.raises(ShardError, match=r"shardwise.gather\(x\) or x.full_tensor\(\)"):
                read(x)
        for value in (x, model.state_dict(), model):
            for store in (pickle.dumps, lambda value: torch.save(value, path)):
                with pytest.raises(ShardError, match=r"shardwise.save\(path, x\).*torch.distributed.checkpoint"):
                    store(value)
            with pytest.raises((RuntimeError, OSError)):
                torch.load(path, weights_only=False)
    assert seen.count == 0
