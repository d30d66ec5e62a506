"""`shardwise.DataLoader`, and the batches of other libraries."""

import os
import random
import signal
import time
from functools import partial
from itertools import islice
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, RandomSampler, WeightedRandomSampler

import shardwise
from shardwise import DataLoader, Lazy, ShardError, ShardTensor, full
from shardwise._io.loader import cutting
from tests.comm.test_divergence import fails_everywhere
from tests.io.test_datasets import same, weather
from tests.io.test_files import once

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
    for epoch in range(2):
        sampler.set_epoch(epoch)
        batches = list(loader)
        assert len(batches) == len(loader) == 3 and type(batches[0]["x"]) is ShardTensor
        assert [index for indices, _ in seen_in(batches) for index in indices] == list(sampler)
        assert batches[0]["name"] == [f"n{index}" for index in batches[0]["index"]]
        assert_close(seen_in(in_workers), seen_in(batches), atol=0, rtol=0)
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()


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
@pytest.mark.parametrize("kind", [Augmented, Stream])
def test_every_pass_is_an_epoch_however_short(mesh, kind):
    def made(batch_size):
        return DataLoader(kind(), 2, mesh, batch_size=batch_size, shuffle=kind is Augmented)

    whole, looked_at, of_one_batch = made(1), made(1), made(11)
    want = [seen_in(whole) for _ in range(3)]
    assert not torch.equal(want[0][0][1], want[1][0][1])
    assert_close([seen_in([next(iter(looked_at))]) for _ in range(3)], [epoch[:1] for epoch in want], atol=0, rtol=0)
    # A trainer that knows the length does not ask for a batch after the last.
    first_samples = [full(next(iter(of_one_batch))["x"])[:1] for _ in range(3)]
    assert_close(first_samples, [epoch[0][1] for epoch in want], atol=0, rtol=0)


@pytest.mark.mesh(2)
def test_a_pass_inside_another_leaves_it_its_position(mesh):
    loader = DataLoader(Augmented(), 2, mesh, batch_size=2, shuffle=True)
    outer = iter(loader)
    next(outer)
    list(loader)
    next(outer)
    assert loader.state_dict() == {"epoch": 0, "position": 4}


RELEASED = {
    "Augmented": [
        ([1, 4, 5, 9], 1.6203),
        ([3, 6, 10], 1.6933),
        ([3, 0, 9, 2], 1.692),
        ([5, 8, 4, 10], 1.4956),
        ([1, 7, 6], 1.6113),
    ],
    "Stream": [
        ([4, 5, 6, 7], 1.6203),
        ([8, 9, 10], 0.5546),
        ([0, 1, 2, 3], 2.2945),
        ([4, 5, 6, 7], 1.6113),
        ([8, 9, 10], 0.8984),
    ],
}
"""For each kind of dataset, the indices and the first value of the batches that shardwise 0.1.0 (commit 9f9c4e8) gave
after it had written the state {"epoch": 1, "position": 4}."""


@pytest.mark.mesh(2)
@pytest.mark.parametrize("kind", [Augmented, Stream])
def test_a_released_state_resumes_as_it_did(mesh, kind, tmp_path):
    loader = DataLoader(kind(), 2, mesh, batch_size=4, shuffle=kind is Augmented, seed=5)
    next(iter(loader))
    dcp.save({"loader": {"epoch": 1, "position": 4}}, checkpoint_id=tmp_path)
    dcp.load({"loader": loader}, checkpoint_id=tmp_path)
    found = [(indices, round(float(x[0, 0, 0]), 4)) for _ in range(2) for indices, x in seen_in(loader)]
    assert found == RELEASED[kind.__name__]


@pytest.mark.mesh(2)
def test_a_stream_resumes_only_as_it_was_read(mesh, tmp_path):
    stopped = DataLoader(Stream(), 2, mesh, batch_size=2)
    want = seen_in(stopped)
    stopped.set_epoch(0)
    list(islice(stopped, 2))
    dcp.save({"loader": stopped}, checkpoint_id=tmp_path)

    def resumed(**options):
        loader = DataLoader(Stream(), 2, mesh, **options)
        dcp.load({"loader": loader}, checkpoint_id=tmp_path)
        return seen_in(loader)

    assert_close(resumed(batch_size=2), want[2:], atol=0, rtol=0)
    for options in ({"batch_size": 4}, {"batch_size": 2, **WORKERS}):
        with pytest.raises(ShardError, match="cannot resume a stream at sample 4.*2 samples a step and 1 worker"):
            resumed(**options)
    stopped.load_state_dict({"epoch": 0, "position": 3})
    with pytest.raises(ShardError, match="steps of another size"):
        list(stopped)


class Numbers(IterableDataset):
    """A stream whose workers share it by `give_each_worker_a_part`."""

    def __init__(self, stop):
        self.start, self.stop = 0, stop

    def __iter__(self):
        return iter(range(self.start, self.stop))


def give_each_worker_a_part(worker):
    info = torch.utils.data.get_worker_info()
    size = -(-info.dataset.stop // info.num_workers)
    info.dataset.start, info.dataset.stop = worker * size, min(info.dataset.stop, (worker + 1) * size)


@pytest.mark.mesh(4)
def test_a_worker_init_fn_shares_a_stream_among_workers(mesh):
    space, replica = two_replicas()
    options = {"worker_init_fn": give_each_worker_a_part, **WORKERS}
    assert sorted(map(int, DataLoader(Numbers(11), None, mesh, **options))) == list(range(11))
    assert sorted(map(int, DataLoader(Numbers(12), None, space, **options))) == list(range(replica, 12, 2))


@pytest.mark.mesh(2)
def test_workers_that_outlive_an_epoch_have_the_users_dataset_and_its_epoch(mesh):
    class Epochs(Augmented):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, index):
            return self.epoch + self.offset

    def start(_):
        torch.utils.data.get_worker_info().dataset.offset = 10

    loader = DataLoader(Epochs(), None, mesh, persistent_workers=True, worker_init_fn=start, **WORKERS)
    assert [set(map(int, loader)) for _ in range(2)] == [{10}, {11}]


class Endless:
    def __iter__(self):
        while True:
            yield random.randrange(11)


SAMPLERS = {
    "weighted": lambda: WeightedRandomSampler([0, 1, 0, 3, 1], 12),
    "generator": lambda: RandomSampler(range(11), num_samples=12, generator=torch.Generator().manual_seed(1)),
    "set_epoch": lambda: DistributedSampler(range(12), 1, 0),
    "endless": Endless,
}


@pytest.mark.mesh(4)
@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_is_shared_out_and_resumes(mesh, name):
    space, replica = two_replicas()
    random.seed(dist.get_rank())
    torch.manual_seed(dist.get_rank())
    whole = DataLoader(Augmented(), 2, mesh, batch_size=4, sampler=SAMPLERS[name]())
    want = [seen_in(islice(whole, 3)) for _ in range(2)]
    assert [indices for indices, _ in want[0]] != [indices for indices, _ in want[1]]
    assert len(torch.cat([x for _, x in want[0]]).unique(dim=0)) == 12  # a repeated index is augmented anew
    assert name != "weighted" or {index for indices, _ in want[0] for index in indices} <= {1, 3, 4}

    shared = DataLoader(Augmented(), 2, space, batch_size=2, sampler=SAMPLERS[name](), **WORKERS)
    own = [(indices[replica::2], x[replica::2]) for indices, x in want[0]]
    assert_close(seen_in(islice(shared, 3)), own, atol=0, rtol=0)
    next(iter(shared))
    resumed = DataLoader(Augmented(), 2, mesh, batch_size=4, sampler=SAMPLERS[name]())
    resumed.load_state_dict(shared.state_dict())
    assert_close(seen_in(islice(resumed, 2)), want[1][1:], atol=0, rtol=0)


@pytest.mark.mesh(2)
def test_endless_batches_resume(mesh):
    first, resumed = (DataLoader(Augmented(), 2, mesh, batch_sampler=BatchSampler(Endless(), 3, False)) for _ in "ab")
    batches = iter(first)
    next(batches)
    resumed.load_state_dict(first.state_dict())
    assert_close(seen_in(islice(resumed, 2)), seen_in(islice(batches, 2)), atol=0, rtol=0)


@pytest.mark.mesh(4)
def test_samplers_give_the_order_of_one_process(mesh):
    space, replica = two_replicas()

    def indices(mesh, **options):
        loader = DataLoader(Augmented(), 2, mesh, **options)
        found = [batch["index"].tolist() for batch in loader]
        assert len(found) == len(loader)
        return found

    assert indices(mesh, sampler=[7, 7, 2], batch_size=2) == [[7, 7], [2]]
    assert indices(space, sampler=[7, 1, 2]) == [[[7], [2]], [[1], [2]]][replica]
    assert indices(space, sampler=[7, 1, 2], drop_last=True) == [[[7]], [[1]]][replica]
    assert indices(space, batch_sampler=[[3], [0, 1, 2], [4, 5], [6]]) == [[[3], [4, 5]], [[0, 1, 2], [6]]][replica]
    assert indices(mesh, sampler=[]) == []

    sampler, own = DistributedSampler(range(11), 1, 0), DistributedSampler(range(11), 1, 0)
    loader = DataLoader(Augmented(), 2, mesh, batch_sampler=BatchSampler(sampler, 11, False))
    for epoch in (0, 5, 2):
        sampler.set_epoch(epoch)
        own.set_epoch(epoch)
        assert [batch["index"].tolist() for batch in loader] == [list(own)]


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (Augmented(), {"sampler": DistributedSampler(range(4), 2, 0)}, "one of 2 processes"),
        (Augmented(), {"batch_sampler": BatchSampler(DistributedSampler(range(4), 2, 0), 2, True)}, "one of 2"),
        (Augmented(), {"sampler": [0], "shuffle": True}, "both shuffle and sampler"),
        (Augmented(), {"batch_sampler": [[0]], "batch_size": 2}, "both batch_sampler and batch_size"),
        (Stream(), {"sampler": [0]}, "no sampler for an IterableDataset"),
    ],
)
def test_an_order_that_cannot_be_kept_is_refused(dataset, options, message):
    with pytest.raises(ShardError, match=message):
        DataLoader(dataset, 2, **options)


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
    batches = list(DataLoader(samples, 1, mesh, num_workers=1, multiprocessing_context=start))
    assert [int(rows) for _, rows in batches] == [8, 2, 30]
    for x, rows in batches:
        assert x.shape == (1, rows, 3) and (x.to_local() == x.to_local().shape[1]).all()
        assert x.piece_sizes() == {8: (3, 3, 2), 2: (1, 1, 0), 30: (10, 10, 10)}[int(rows)]


@pytest.mark.mesh(3)
def test_lazy_variables_of_a_packed_file(mesh, tmp_path):
    want, path = weather(), tmp_path / "x.nc"
    once(lambda: want.to_netcdf(path))
    samples = [{"x": Lazy(path, variable=["t2m", "u10"], region=(t, slice(5, 7))), "t": t} for t in range(4)]
    batches = list(DataLoader(samples, "lat", mesh, batch_size=2, **WORKERS))
    assert [batch["t"].tolist() for batch in batches] == [[0, 1], [2, 3]]
    for batch in batches:
        assert batch["x"].piece_sizes() == (1, 1, 0)
        same(batch["x"], want.to_array().transpose("time", ...)[batch["t"].tolist(), :, 5:])
    with pytest.raises(ShardError, match="cannot be stacked"):
        next(iter(DataLoader([Lazy(Recorded(3)), Lazy(Recorded(4))], 1, mesh, batch_size=2)))
    with pytest.raises(ShardError, match="DataLoader cannot read .*none.npy"):
        next(iter(DataLoader([Lazy(tmp_path / "none.npy")], 1, mesh)))


@pytest.mark.mesh(2)
def test_a_dataset_with_its_own_generator_is_caught(mesh):
    class Unseeded(Augmented):
        def __getitem__(self, index):
            return np.random.default_rng().random(6)

    fails_everywhere(lambda: [x.sum() for x in DataLoader(Unseeded(), 1, mesh)], "different data")


@pytest.mark.mesh(2)
def test_a_look_on_one_rank_is_caught(mesh):
    loader = DataLoader(Augmented(), 2, mesh)

    def train():
        if dist.get_rank() == 0:
            next(iter(loader))
        return [batch["x"].sum() for batch in loader]

    fails_everywhere(train, "diverged")


@pytest.mark.mesh(2)
@pytest.mark.parametrize("workers", [{}, WORKERS], ids=["in the rank", "in workers"])
def test_lazy_samples_may_be_copies_but_not_other_data(mesh, tmp_path, workers):
    rank, fields = dist.get_rank(), torch.arange(8 * 5 * 3.0).view(8, 5, 3)
    np.save(tmp_path / f"copy{rank}.npy", fields)
    np.save(tmp_path / f"other{rank}.npy", fields + 50 * rank)
    dist.barrier()

    def sums(name, times):
        samples = [Lazy(tmp_path / f"{name}.npy", region=step) for step in times]
        return [float(x.sum()) for x in DataLoader(samples, 1, mesh, **workers)]

    assert sums(f"copy{rank}", range(8)) == sums("copy0", range(8)) == fields.sum((1, 2)).tolist()
    fails_everywhere(lambda: sums(f"other{rank}", range(2)), "different data")
    for name in ("copy0", f"copy{rank}"):
        fails_everywhere(partial(sums, name, [*range(7), rank]), "different data")


@pytest.mark.mesh(2)
def test_values_are_read_for_the_check_only_until_the_names_have_agreed(mesh, tmp_path):
    once(lambda: np.save(tmp_path / "x.npy", np.ones((4, 5))))
    with patch.object(cutting, "sample_values", wraps=cutting.sample_values) as read:
        assert len(list(DataLoader([Lazy(tmp_path / "x.npy")] * 3, 1, mesh))) == 3
    assert read.call_count == 1


@pytest.mark.mesh(2)
@pytest.mark.diverges
@pytest.mark.parametrize("fault", ["bad sample", "dead worker", "short stream"])
def test_a_fault_on_one_rank_reaches_the_other(mesh, fault):
    is_faulty = dist.get_rank() == 1

    class Faulty(IterableDataset):
        def __iter__(self):
            yield torch.ones(4)
            if is_faulty and fault == "bad sample":
                raise OSError("bad chunk")
            if is_faulty and fault == "dead worker":
                time.sleep(0.5)  # the rank is then waiting for this batch
                os.kill(os.getpid(), signal.SIGKILL)
            if not is_faulty:
                yield torch.ones(4)

    message = {"bad sample": "bad chunk", "dead worker": "worker", "short stream": "diverged"}[fault]
    with pytest.raises((ShardError, OSError, RuntimeError), match=message) as caught:
        for x in DataLoader(Faulty(), 1, mesh, num_workers=1, multiprocessing_context="fork"):
            float(x.sum())
        float(x.amax())
    assert is_faulty or isinstance(caught.value, ShardError)
    dist.barrier()  # the faulty rank has stayed alive


@pytest.mark.libraries
@pytest.mark.mesh(2)
def test_graphs_of_pyg_are_batches(mesh):
    from torch_geometric.data import Batch, Data, HeteroData

    graphs = [Data(torch.randn(n, 3), torch.randint(n, (2, 2 * n)), y=torch.tensor([n])) for n in (4, 7)]
    want = Batch.from_data_list(graphs)
    (loaded,) = DataLoader(graphs, 0, mesh, batch_size=2, **WORKERS)
    for found in (loaded, shardwise.shard(want, 0, mesh), shardwise.scatter(want, 0, mesh)):
        assert (found.num_graphs, found.num_nodes, found.edge_index.piece_sizes()) == (2, 11, (11, 11))
        assert_close({key: full(value) for key, value in found}, want.to_dict())
    assert type(want.x) is torch.Tensor
    nested = {"graphs": [want], "step": 3}
    for found in (shardwise.shard(nested, 0, mesh), shardwise.scatter(None if dist.get_rank() else nested, 0, mesh)):
        (graph,) = found["graphs"]
        assert (graph.num_graphs, graph.x.piece_sizes(), graph.edge_index.piece_sizes()) == (2, (6, 5), (11, 11))
        assert_close({key: full(value) for key, value in graph}, want.to_dict())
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


@pytest.mark.libraries
@pytest.mark.mesh(2)
def test_a_random_crop_of_monai_is_the_same_on_both_ranks(mesh):
    from monai import data, transforms

    volumes = [{"image": data.MetaTensor(torch.arange(9 * 64.0).view(1, 9, 8, 8))}] * 3
    crops = data.Dataset(volumes, transforms.Compose([transforms.RandSpatialCropd("image", (7, 2, 2))]))
    batches = list(DataLoader(crops + crops, 2, mesh))
    assert len(batches) == 6
    for batch in batches:
        assert (full(batch["image"]).diff(dim=2) == 64).all()  # both halves are of one crop
