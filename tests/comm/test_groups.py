"""Our process groups beside the user's: other threads, forks, timeouts, and worlds that are made anew."""

import threading
import time
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import shardwise
from shardwise import ShardError, ShardTensor, collectives
from shardwise._comm import in_flight
from shardwise._torch.distributed import existing_groups
from shardwise.testing._pool import RankError, RankPool
from tests.compare import split
from tests.helpers.ranks import rank_mesh
from tests.traffic import TRANSPORTS, in_turn, transport

pytestmark = pytest.mark.cpu_only


def on_new_ranks(job):
    with RankPool(2, device_type="cpu") as pool:
        return pool.run(job, timeout=280)


@pytest.mark.mesh(2, (2, 2))
def test_training_goes_on_during_an_async_save(mesh, tmp_path):
    whole = torch.arange(35.0).view(7, 5)
    x = split(whole, mesh, (0, 1)[: mesh.ndim], "empty")
    for step in range(3):
        saving = dcp.async_save({"x": x + step}, checkpoint_id=tmp_path / str(step))
        for _ in range(30):
            assert_close(x.softmax(0).full_tensor(), whole.softmax(0))
            assert collectives.all_reduce(torch.ones(()), "sum", dist.group.WORLD) == mesh.size()
        saving.result()
    dcp.load({"x": x}, checkpoint_id=tmp_path / "2")
    assert_close(x.full_tensor(), whole + 2)


@pytest.mark.mesh(2)
def test_the_users_collectives_need_no_order_with_ours(mesh):
    """Even the first on a group, which makes its duplicate."""
    group, theirs = dist.new_group([0, 1]), torch.ones(3)
    other = threading.Thread(target=dist.all_reduce, args=(theirs,), kwargs={"group": group})
    if dist.get_rank() == 0:
        other.start()
        time.sleep(0.2)
    assert collectives.all_reduce(torch.ones(1), "sum", DeviceMesh.from_group(group, "cpu")).item() == 2
    if dist.get_rank() == 1:
        other.start()
    other.join()
    assert theirs.tolist() == [2, 2, 2]
    dist.destroy_process_group(group)


@pytest.mark.mesh(3)
def test_ranks_with_different_numbers_of_groups_agree_on_ours(mesh):
    for ranks in ([0, 1], [1, 2], [0, 1, 2]):
        group = dist.new_group(ranks)
        if dist.get_rank() in ranks:
            assert collectives.all_reduce(torch.ones(()), "sum", DeviceMesh.from_group(group, "cpu")) == len(ranks)


@pytest.mark.mesh(2)
def test_first_calls_on_two_groups_may_start_in_any_order(mesh):
    groups = [(number, dist.new_group([0, 1])) for number in (1.0, 2.0)]
    order = groups if dist.get_rank() else groups[::-1]
    sums = {number: collectives.all_reduce(torch.tensor(number), "sum", group) for number, group in order}
    assert {number: total.item() for number, total in sums.items()} == {1: 2, 2: 4}


@pytest.mark.mesh(2)
def test_a_destroyed_group_is_refused_and_its_duplicate_ends(mesh):
    counts = []
    for _ in range(3):
        group = dist.new_group([0, 1])
        x = shardwise.ones(3, dim=0, device_mesh=DeviceMesh.from_group(group, "cpu"))
        assert x.sum() == 3
        counts.append(len(existing_groups()))
        dist.destroy_process_group(group)
        with pytest.raises(ShardError, match="has been destroyed"):
            x.sum()
    assert len(set(counts)) == 1


@pytest.mark.parametrize("used_before", [False, True])
def test_the_timeout_of_the_users_group_applies(used_before):
    def late():
        group = dist.new_group([0, 1])
        mesh = DeviceMesh.from_group(group, "cpu")
        if used_before:
            collectives.all_reduce(torch.ones(1), "sum", mesh).item()
        group.set_timeout(timedelta(seconds=1))
        time.sleep(300 * dist.get_rank())
        collectives.all_reduce(torch.ones(1), "sum", mesh).item()

    with pytest.raises(RankError, match="ShardError: A collective failed on rank 0"):
        on_new_ranks(late)


def test_the_first_call_on_a_mesh_from_init_returns_at_once(tmp_path):
    def job():
        mesh = shardwise.init((2, 1))
        for i, group in enumerate([mesh, (mesh, 0)]):
            total = in_turn(tmp_path / str(i), lambda group=group: collectives.all_reduce(torch.ones(1), "sum", group))
            assert total.item() == 2

    on_new_ranks(job)


@pytest.mark.mesh(2)
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_raises_at_each_collective(mesh, tmp_path):
    x = split(torch.arange(5.0), mesh, 0)
    arrived = collectives.all_reduce(torch.ones(1), "sum", mesh)
    for _ in range(3):
        assert x.sum() == 10

    def in_worker(call):
        loader = DataLoader([0], collate_fn=lambda _: call(), num_workers=1, multiprocessing_context="fork")
        return next(iter(loader))

    def attempts():
        for call in (
            lambda: shardwise.load(np.ones(4), 0, mesh),
            lambda: shardwise.save(tmp_path / "x.npy", x),
            lambda: ShardTensor.from_local(torch.ones(2), mesh, [Shard(0)]),
            lambda: collectives.all_reduce(torch.ones(1), "sum", [0, 1]),
            x.sum,
            x.full_tensor,
            shardwise.init,
        ):
            with pytest.raises(ShardError, match="forked from a rank"):
                call()
        return arrived.item(), (x + 1).to_local().tolist()

    def start_and_fork():
        under_way = collectives.all_reduce(torch.ones(1), "sum", mesh)
        if dist.get_rank() == 0:
            with pytest.raises(ShardError, match="still on its way at the fork"):
                in_worker(under_way.tolist)
        return under_way

    with pytest.MonkeyPatch.context() as patches:  # a daemon, as a rank of a pool is, may have no children
        patches.setitem(torch.multiprocessing.current_process()._config, "daemon", False)
        with shardwise.debug():
            assert tuple(in_worker(attempts)) == (2, (x + 1).to_local().tolist())
        assert in_turn(tmp_path / "turn", start_and_fork).item() == 2
    assert x.sum() == 10


def test_nothing_of_a_destroyed_world_serves_the_next(tmp_path):
    """The ranks swap places in the second world, and are back in the third."""

    def job():
        whole, first = torch.arange(6.0), dist.get_rank()
        on_split = torch.compile(lambda x: x.cumsum(0), fullgraph=True, backend="aot_eager")
        on_plain = torch.compile(
            lambda x, mesh: collectives.all_gather(x, 0, mesh, sizes="equal"), fullgraph=True, backend="aot_eager"
        )
        earlier = []
        for number, rank in enumerate([first, 1 - first, first]):
            dist.destroy_process_group()
            for x, *_ in earlier:
                with pytest.raises(ShardError, match="has been destroyed"):
                    x.full_tensor()
            dist.init_process_group("gloo", f"file://{tmp_path}/{number}", rank=rank, world_size=2)
            mesh, unused = init_device_mesh("cpu", (2,)), init_device_mesh("cpu", (2,), mesh_dim_names=("a",))
            assert_close(on_plain(whole.chunk(2)[rank], mesh), whole)
            new = shardwise.shard(whole, 0, mesh)
            assert_close(new.full_tensor(), whole)
            assert_close(on_split(new).full_tensor(), whole.cumsum(0))
            for x, old_mesh, old_unused, old_group in earlier:
                for use, *args in [
                    (x.full_tensor,),
                    (x.cumsum, 0),
                    (on_split, x),
                    (torch.add, x, new),
                    (torch.add, new, x),
                    (new.copy_, x),
                    (x.redistribute, mesh),
                    (shardwise.shard, whole, 0, old_mesh),
                    (shardwise.shard, whole, 0, old_unused),
                    (collectives.all_reduce, whole, "sum", old_group),
                ]:
                    with pytest.raises(ShardError, match="has been destroyed"):
                        use(*args)
            earlier.append((new, mesh, unused, dist.group.WORLD))

    on_new_ranks(job)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("way", TRANSPORTS)
@pytest.mark.parametrize("limit", ["count", "bytes"])
def test_dropped_results_do_not_queue_up(mesh, way, limit, tmp_path):
    """Rank 1 starts only once rank 0 has stopped making progress."""
    x, started = split(torch.ones(4, 4), mesh, 0), []

    def release():
        seen = None
        while seen != len(started) or not seen:
            seen = len(started)
            time.sleep(0.3)
        (tmp_path / "draft").write_text(str(seen))
        (tmp_path / "draft").rename(tmp_path / "ahead")

    with transport(way), pytest.MonkeyPatch.context() as patches:
        if limit == "bytes":
            patches.setattr(in_flight, "MOST_DROPPED_BYTES", 100)
        x.redistribute(placements=[Shard(1)])
        if dist.get_rank() == 0:
            threading.Thread(target=release).start()
        while dist.get_rank() and not (tmp_path / "ahead").exists():
            time.sleep(0.01)
        for _ in range(100):
            x.redistribute(placements=[Shard(1)], async_op=True)
            started.append(None)
        assert x.sum() == 16
    assert int((tmp_path / "ahead").read_text()) <= (4 if limit == "bytes" else in_flight.MOST_DROPPED + 1)


@pytest.mark.mesh(2)
def test_no_call_takes_a_works_mutex_with_the_gil_held(mesh):
    """`wait` lets go of the GIL. Under the profiler, gloo's thread takes it while it holds that mutex."""
    x = split(torch.ones(4, 4), mesh, 0)
    with pytest.MonkeyPatch.context() as patches:
        for name in ("is_completed", "is_success", "exception", "result"):
            patches.delattr(dist.Work, name)
        for way in TRANSPORTS:
            with transport(way):
                x.redistribute(placements=[Shard(1)], async_op=True)
                assert x.roll(1, 0).sum() == 16


@pytest.mark.slow
def test_the_profiler_does_not_deadlock():
    """The race needs a busy machine."""

    def job():
        x = split(torch.randn(8, 4, requires_grad=True), rank_mesh(), 0)
        for _ in range(10):
            with torch.profiler.profile():
                for _ in range(100):
                    checkpoint(lambda x: (x - x.mean()).square().mean(), x, use_reentrant=False).backward()
        return x.grad.sum().abs().item()

    assert max(on_new_ranks(job)) < 1e-2
