"""`shardwise.DataLoader`, and the batches of other libraries."""

import random
from itertools import islice

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close
from torch.utils.data import DistributedSampler, IterableDataset

import shardwise
from shardwise import DataLoader, Lazy, ShardError, ShardTensor, full
from tests.api.test_agreement import mismatches
from tests.api.test_datasets import same, weather
from tests.api.test_files import once
from tests.tensor.test_subclasses import monai_data

pytestmark = pytest.mark.cpu_only

WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}


class Augmented:
    """Draws from all three generators."""

    def __len__(self):
        return 11

    def __getitem__(self, index):
        return {"x": torch.rand(2, 5) + random.random() + np.random.rand(), "index": index, "name": f"n{index}"}


class Stream(IterableDataset):
    def __iter__(self):
        return (Augmented()[index] for index in range(11))


def two_replicas():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "space"))
    return mesh["space"], mesh.get_local_rank("data")


def seen_in(batches):
    return [(batch["index"].tolist(), full(batch["x"])) for batch in batches]


@pytest.mark.mesh(4)
def test_replicas_lie_along_the_dims_that_a_flattened_mesh_leaves(mesh):
    root = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("data", "height", "width"))
    batches = DataLoader(Augmented(), 2, root["height", "width"]._flatten("space"), drop_last=True)
    assert [batch["index"].item() for batch in batches] == list(range(root.get_local_rank("data"), 10, 2))


@pytest.mark.mesh(4)
def test_a_replica_shares_its_samples_and_their_augmentations(mesh):
    space, replica = two_replicas()
    options = {"batch_size": 2, "shuffle": True, "seed": 3}
    loader = DataLoader(Augmented(), 2, space, **options)
    in_workers = DataLoader(Augmented(), 2, space, persistent_workers=True, **WORKERS, **options)
    sampler = DistributedSampler(Augmented(), 2, replica, seed=3)
    random.seed(dist.get_rank())
    states = torch.get_rng_state(), random.getstate()
    with mismatches() as warned:
        for epoch in range(2):
            sampler.set_epoch(epoch)
            batches = list(loader)
            assert len(batches) == len(loader) == 3 and type(batches[0]["x"]) is ShardTensor
            assert [index for indices, _ in seen_in(batches) for index in indices] == list(sampler)
            assert batches[0]["name"] == [f"n{index}" for index in batches[0]["index"]]
            assert_close(seen_in(in_workers), seen_in(batches), atol=0, rtol=0)
    assert not warned and torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()


@pytest.mark.mesh(4)
@pytest.mark.parametrize("kind", [Augmented, Stream])
@pytest.mark.parametrize("drop_last", [False, True])
def test_it_resumes_on_other_ranks(mesh, kind, drop_last):
    def made(mesh, batch_size):
        return DataLoader(kind(), 2, mesh, batch_size=batch_size, shuffle=kind is Augmented, drop_last=drop_last)

    whole = made(mesh, 4)
    want = [seen_in(whole) for _ in range(3)]
    assert [len(indices) for indices, _ in want[0]] == ([4, 4] if drop_last else [4, 4, 3])
    stopped = made(two_replicas()[0], 2)
    list(stopped)
    assert len(list(islice(stopped, 1))) == 1
    resumed = made(mesh, 4)
    resumed.load_state_dict(stopped.state_dict())
    resumed.set_epoch(1)
    assert_close([seen_in(resumed), seen_in(resumed)], [want[1][1:], want[2]], atol=0, rtol=0)


@pytest.mark.mesh(2)
def test_workers_of_a_stream_draw_their_own_numbers(mesh):
    class Drawn(IterableDataset):
        def __iter__(self):
            return ([n, torch.utils.data.get_worker_info().seed % 1000003] for n in torch.randint(1 << 30, (3,)))

    loader = DataLoader(Drawn(), None, mesh, **WORKERS)
    numbers, seeds = zip(*[map(int, batch) for _ in range(2) for batch in loader])
    assert (len(set(numbers)), len(set(seeds))) == (12, 4)


@pytest.mark.mesh(2)
def test_a_look_at_the_first_batch_on_one_rank_is_no_epoch(mesh):
    loader, unseen = (DataLoader(Augmented(), 2, mesh, shuffle=True) for _ in range(2))
    if dist.get_rank() == 0:
        next(iter(loader))
    assert_close(seen_in(loader), seen_in(unseen), atol=0, rtol=0)


class Recorded:
    """An array that gives, for each element read, the number of rows in that read."""

    dtype = np.dtype("f4")

    def __init__(self, rows):
        self.shape = rows, 3

    def __getitem__(self, box):
        return np.full([rows.stop - rows.start for rows in box], box[0].stop - box[0].start, "f4")


@pytest.mark.mesh(3)
@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_read_only_their_ranks_rows_of_samples_of_any_size(mesh, start):
    samples = [(Lazy(Recorded(rows)), rows) for rows in (8, 2, 30)]
    for x, rows in DataLoader(samples, 1, mesh, num_workers=1, multiprocessing_context=start):
        assert x.shape == (1, rows, 3) and (x.to_local() == x.to_local().shape[1]).all()
        assert x.piece_sizes() == {8: (3, 3, 2), 2: (1, 1, 0), 30: (10, 10, 10)}[int(rows)]


@pytest.mark.mesh(3)
def test_lazy_variables_of_a_packed_file(mesh, tmp_path):
    want, path = weather(), tmp_path / "x.nc"
    once(lambda: want.to_netcdf(path))
    samples = [{"x": Lazy(path, variable=["t2m", "u10"], region=(t, slice(5, 7))), "t": t} for t in range(4)]
    for batch in DataLoader(samples, "lat", mesh, batch_size=2, **WORKERS):
        assert batch["x"].piece_sizes() == (1, 1, 0)
        same(batch["x"], want.to_array().transpose("time", ...)[batch["t"].tolist(), :, 5:])
    with pytest.raises(ShardError, match="cannot be stacked"):
        next(iter(DataLoader([Lazy(Recorded(3)), Lazy(Recorded(4))], 1, mesh, batch_size=2)))
    with pytest.raises(ShardError, match="DataLoader cannot read .*none.npy"):
        next(iter(DataLoader([Lazy(tmp_path / "none.npy")], 1, mesh)))
    with pytest.raises(ShardError, match="takes no sampler"):
        DataLoader(samples, 1, mesh, sampler=range(4))


@pytest.mark.mesh(2)
def test_a_dataset_with_its_own_generator_is_caught(mesh):
    class Unseeded(Augmented):
        def __getitem__(self, index):
            return np.random.default_rng().random(6)

    with mismatches() as warned:
        for _ in DataLoader(Unseeded(), 1, mesh):
            dist.barrier()
    assert len(warned) == 1


@pytest.mark.mesh(2)
def test_graphs_of_pyg_are_batches(mesh):
    if not hasattr(torch.jit, "script"):
        pytest.skip("PyG does not support this torch")
    pytest.importorskip("torch_geometric")
    from torch_geometric.data import Batch, Data, HeteroData

    graphs = [Data(torch.randn(n, 3), torch.randint(n, (2, 2 * n)), y=torch.tensor([n])) for n in (4, 7)]
    want = Batch.from_data_list(graphs)
    (loaded,) = DataLoader(graphs, 0, mesh, batch_size=2, **WORKERS)
    for found in (loaded, shardwise.shard(want, 0, mesh), shardwise.scatter(want, 0, mesh)):
        assert (found.num_graphs, found.num_nodes, found.edge_index.piece_sizes()) == (2, 11, (11, 11))
        assert_close({key: full(value) for key, value in found}, want.to_dict())
    assert type(want.x) is torch.Tensor
    assert shardwise.shard({"graph": want, "x": want.x}, 0, mesh)["graph"] is want  # as released
    mixed = HeteroData(paper={"x": want.x}, paper__cites__paper={"edge_index": want.edge_index})
    found = shardwise.shard(mixed, 0, mesh)
    assert found["paper"].x.piece_sizes() == (6, 5) and found["cites"].edge_index.piece_sizes() == (11, 11)
    assert type(mixed["paper"].x) is torch.Tensor


@pytest.mark.mesh(2)
def test_a_batch_encoding_stays_one(mesh):
    from transformers import BatchEncoding

    ids = torch.arange(14).view(2, 7)
    (text,) = DataLoader(ids, 1, mesh, batch_size=2, collate_fn=lambda rows: BatchEncoding({"ids": torch.stack(rows)}))
    assert type(text) is BatchEncoding and text.ids.piece_sizes() == (4, 3) and torch.equal(full(text.ids), ids)


@pytest.mark.mesh(2)
def test_a_random_crop_of_monai_is_the_same_on_both_ranks(mesh):
    data = monai_data()
    from monai import transforms

    volumes = [{"image": data.MetaTensor(torch.arange(9 * 64.0).view(1, 9, 8, 8))}] * 3
    crops = data.Dataset(volumes, transforms.Compose([transforms.RandSpatialCropd("image", (7, 2, 2))]))
    for batch in DataLoader(crops + crops, 2, mesh):
        assert (full(batch["image"]).diff(dim=2) == 64).all()  # both halves are of one crop
