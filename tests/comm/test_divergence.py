"""By default, ranks that diverge all raise one ShardError with the user's lines, and ranks in step never do."""

import functools
import gc
import inspect
import os
import random
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest.mock import patch

import h5py
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard

import shardwise
from shardwise import ShardError, ShardTensor, collectives
from shardwise._collectives import agreement
from shardwise._comm import call_log, diagnosis, in_flight, store, watchdog
from shardwise._comm.groups import Communicator
from shardwise._comm.threads import inspect_thread
from tests.compare import split
from tests.traffic import on_all_ranks, transport

diverges = pytest.mark.diverges


def sample(seed, shape=(2, 300, 40)):
    return 280 + torch.randn(shape, generator=torch.Generator().manual_seed(int(seed)), device="cpu")


def fails_everywhere(job, match):
    """`job` must raise the same error on all ranks. Afterwards `init` puts them in step again."""
    with pytest.raises(ShardError, match=match) as caught:
        job()
    assert len(set(on_all_ranks(str(caught.value)))) == 1
    shardwise.init()
    return str(caught.value)


def names_a_line_of(function, message):
    source, start = inspect.getsourcelines(function)
    return any(f"{__file__}:{start + i}" in message for i in range(len(source)))


CALLS = {
    "kind": (lambda x, odd: x.full_tensor() if odd else x.sum(), "rank 1: the collective all-gather"),
    "op": (lambda x, odd: x.amax() if odd else x.sum(), "rank 1: the collective all-reduce max"),
    "shape": (lambda x, odd: x[..., : 4 + odd].sum(2), r"rank 1: .* sum of \(1, 2, 5\)"),
    "dtype": (lambda x, odd: x.to(torch.int32 if odd else torch.float32).full_tensor(), "rank 1: .* int32"),
    "layout": (lambda x, odd: x.redistribute(placements=[Shard(1 + 2 * odd)]), "rank 1: .* to split on dim 3"),
    "order": (
        lambda x, odd: (torch.ones(2, 2, 12, 6).transpose(0, int(odd)) + x).full_tensor(),
        r"dims \(1, 0, 2, 3\) in",
    ),
    "halo": (lambda x, odd: F.conv2d(x, torch.ones(1, 2, 3 + 2 * odd, 1)), "rank 1: the collective halo"),
}


@pytest.mark.oldest_torch
@pytest.mark.mesh(3)
@pytest.mark.parametrize(
    ("case", "way"), [*((case, "packed") for case in CALLS), ("shape", "runs"), ("layout", "runs")]
)
def test_different_collectives_never_pair_up(mesh, case, way):
    """Gloo would give garbage for the shorter message, and end the process that gets the longer one."""
    call, match = CALLS[case]
    x = split(torch.ones(1, 2, 12, 6), mesh, 2, "chunk")
    with transport(way):
        call(x, False)
        message = fails_everywhere(lambda: (call(x, dist.get_rank() == 1), x.sum()), match)
    assert names_a_line_of(call, message)
    assert x.sum() == 144


@pytest.mark.mesh(2)
@pytest.mark.parametrize("expected", [0, 1, 3])
def test_a_message_of_another_size_than_expected(mesh, expected):
    def job():
        sizes = [2, expected] if dist.get_rank() == 0 else [2, 2]
        collectives.all_to_all(torch.ones(4), mesh, send_sizes=[2, 2], recv_sizes=sizes).sum()
        collectives.all_reduce(torch.ones(1), "sum", mesh).sum()

    fails_everywhere(job, f"rank 1 sends 8 bytes to rank 0, which expects {4 * expected}")


@pytest.mark.mesh(2, (2, 2))
def test_evaluation_on_rank_0_fails_before_the_optimizers_step(mesh):
    model = shardwise.sync(nn.Conv1d(2, 2, 1))
    x, steps = split(torch.ones(1, 2, 8), mesh, 2), []

    def train():
        for step in range(4):
            model(x).sum().backward()
            steps.append(step)
            if dist.get_rank() == 0:
                with torch.no_grad():
                    model(100 * x).sum()

    assert names_a_line_of(train, fails_everywhere(train, "they make different calls"))
    assert steps == [0]


@diverges
@pytest.mark.mesh(2)
@pytest.mark.parametrize("call", ["barrier", "broadcast_object_list"])
def test_evaluation_on_rank_0_while_the_others_wait_in_torch(mesh, call):
    x, group = split(torch.ones(4), mesh, 0), dist.new_group()
    x.sum()
    with (
        patch.object(watchdog, "STUCK_SECONDS", 0.3),
        pytest.raises(ShardError, match=f"rank 1: torch.distributed.{call}"),
    ):
        if dist.get_rank() == 0:
            x.mean()
        dist.barrier(group) if call == "barrier" else dist.broadcast_object_list([0], group=group)
    dist.barrier()  # rank 0 is still there, and has not joined that call


@pytest.mark.mesh((2, 2))
def test_ranks_that_wait_for_each_other_in_a_circle(mesh):
    axis = "xy"[dist.get_rank() in (0, 3)]
    with patch.object(watchdog, "STUCK_SECONDS", 0.3):
        shardwise.init((2, 2))
        for name in "xy":
            collectives.all_reduce(torch.ones(1), "sum", (mesh, name)).sum()
        message = fails_everywhere(lambda: collectives.all_reduce(torch.ones(1), "sum", (mesh, axis)).sum(), "not make")
    assert "ranks 0-3: the collective all-reduce" in message


@pytest.mark.mesh(2)
def test_a_group_of_the_users_is_disconnected_only_to_end_a_wait_on_it(mesh):
    idle, used = dist.new_group(), dist.new_group()
    assert collectives.all_reduce(torch.ones(1), "sum", idle) == 2
    op = ("min", "max")[dist.get_rank()]
    fails_everywhere(lambda: collectives.all_reduce(torch.ones(1), op, mesh).sum(), "different calls")
    assert collectives.all_reduce(torch.ones(1), "sum", idle) == 2
    fails_everywhere(lambda: collectives.all_reduce(torch.ones(1), op, used).sum(), "different calls")


@pytest.mark.mesh(2)
def test_a_first_collective_that_one_rank_makes_alone(mesh):
    """It has not made its group yet."""
    meshes = [dist.DeviceMesh.from_group(dist.new_group(), mesh.device_type) for _ in range(2)]
    with patch.object(watchdog, "STUCK_SECONDS", 0.3):
        fails_everywhere(lambda: split(torch.ones(4), meshes[dist.get_rank()], 0).sum(), "did not make this call")
    assert [split(torch.ones(4), one, 0).sum() for one in meshes] == [4, 4]


@pytest.mark.cpu_only  # on a GPU, such an index is an assertion in the kernel, which ends the process
@pytest.mark.mesh(2, (2, 2))
@pytest.mark.parametrize("then", ["idles", "goes on"])
def test_an_error_on_one_rank_reaches_the_others(mesh, then, tmp_path):
    index, table = split(torch.tensor([0, 1, 2, 3, 0, 1, 2, 9]), mesh, 0, "chunk"), torch.ones(4, 2)
    match = f"rank {mesh.size() - 1}: raised IndexError: index out of range"
    if dist.get_rank() < mesh.size() - 1:
        with pytest.raises(ShardError, match=match):
            F.embedding(index, table).sum()
        (tmp_path / "told").touch()
    else:
        with pytest.raises(IndexError):
            F.embedding(index, table)
        while then == "idles" and not (tmp_path / "told").exists():
            time.sleep(0.02)
        with pytest.raises(ShardError, match=match):
            F.embedding(index % 4, table).sum()  # the same collective as the others wait in
    dist.barrier()
    shardwise.init()


@pytest.mark.mesh(2)
def test_a_piece_that_contradicts_its_sizes_on_one_rank(mesh):
    def job():
        with suppress(ShardError):
            ShardTensor.from_local(torch.ones(2 + dist.get_rank()), mesh, [Shard(0)], [2, 2], (4,))
        split(torch.ones(4), mesh, 0).sum()

    fails_everywhere(job, "rank 1: raised ShardError: from_local on rank 1 got a piece")


@pytest.mark.mesh(2)
def test_the_stride_of_a_dim_of_size_1_may_differ(mesh):
    whole = torch.arange(48.0).view(1, 4, 12).mT
    own = whole.as_strided(whole.shape, (1, 1, 12)) if dist.get_rank() else whole
    assert shardwise.shard(own, 1, mesh).full_tensor().equal(whole)


@pytest.mark.mesh(3)
def test_errors_that_all_ranks_raise_leave_them_in_step(mesh):
    x = split(torch.ones(6, 2), mesh, 0, "empty")
    with pytest.raises(RuntimeError, match="same reduction dim|cannot be multiplied"):
        x @ torch.ones(3, 3)
    if dist.get_rank() == 0:
        assert repr(x + 1)
        with pytest.raises(ShardError, match="needs the whole tensor"):
            x.tolist()
    assert x.sum() == 12


@pytest.mark.mesh(3)
@pytest.mark.parametrize("messages", [0, 2])
def test_a_slow_rank_is_no_fault(mesh, messages):
    """Rank 0 waits for rank 1, which waits for rank 2 in a call that rank 0 has already made.

    Gloo counts sends and receives among a group's calls, so after some of those rank 1 seems to be ahead of rank 0.
    """
    x, rank, group = split(torch.ones(6), mesh, 0), dist.get_rank(), dist.new_group()
    for _ in range(messages if rank else 0):
        dist.recv(torch.ones(1), 2, group) if rank == 1 else dist.send(torch.ones(1), 1, group)
    with patch.object(watchdog, "STUCK_SECONDS", 0.1):
        x.sum()
        time.sleep(6 * watchdog.BEAT_SECONDS * (rank == 2))
        dist.gather(torch.ones(1), [torch.ones(1) for _ in range(3)] if rank == 1 else None, dst=1, group=group)
        assert x.sum() == 6


@pytest.mark.parametrize(("started", "is_deadlock"), [(4, True), (5, True), (6, False)])
def test_a_host_that_runs_ahead_of_its_gpu_is_no_fault(started, is_deadlock):
    """Rank 1 is in its fifth call on the user's group, say to unpickle. Rank 0 has queued a collective, and waits."""
    log = call_log.CallLog("log", [0, 1], 0)
    logs = {"log": diagnosis.LogReport([log.add(("halo", ""))], log.peers, True)}
    reports = [
        diagnosis.RankState(logs, is_blocked=True, group="0", started={"0": started}),
        diagnosis.RankState(is_blocked=True, group="0", started={"0": 5}),
    ]
    assert bool(diagnosis.deadlock(0, reports.__getitem__)) == is_deadlock


def in_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


@diverges
@pytest.mark.mesh(2, timeout=60)
def test_evaluation_on_rank_0_after_a_collective_of_another_thread(mesh):
    """On a GPU, the last collective of a step is made by autograd's thread."""
    x, group = split(torch.ones(4), mesh, 0), dist.new_group()
    in_a_thread(x.sum)
    with patch.object(watchdog, "STUCK_SECONDS", 0.3), pytest.raises(ShardError, match="rank 1: .*barrier"):
        if dist.get_rank() == 0:
            x.mean()
        dist.barrier(group)
    dist.barrier()


@pytest.mark.cpu_only
@pytest.mark.mesh(2, timeout=60)
def test_a_thread_that_waits_is_freed_although_another_made_the_latest_call(mesh):
    x = split(torch.ones(4), mesh, 0)
    x.sum()

    def job():
        count = sum(log.count for log in watchdog.watchdog().logs.values())
        with ThreadPoolExecutor(1) as pool:
            total = pool.submit(x.amax if dist.get_rank() else x.sum)
            while count == sum(log.count for log in watchdog.watchdog().logs.values()):
                time.sleep(0.001)
            with suppress(ShardError):
                shardwise.shard(torch.ones(4), 0, mesh)
            total.result()

    fails_everywhere(job, "The ranks have diverged")


@pytest.mark.cpu_only
@pytest.mark.mesh(2, timeout=60)
def test_different_collectives_whose_results_are_dropped(mesh):
    def job():
        for _ in range(2 * in_flight.MOST_DROPPED):
            collectives.all_reduce(torch.ones(1 + dist.get_rank()), "sum", mesh)

    collectives.all_reduce(torch.ones(1), "sum", mesh).sum()
    fails_everywhere(job, "they make different calls")


def compiled_shard(x, mesh):
    return torch.compile(lambda x: shardwise.shard(x, 1, mesh).sum(), backend="aot_eager", fullgraph=True)(x)


@functools.cache
def split_sum(mesh):
    return shardwise.split(lambda x: x.sum(), 1, mesh)


INPUTS = {
    "shard": lambda x, mesh: shardwise.shard(x, 1, mesh).sum(),
    "batch": lambda x, mesh: shardwise.shard({"same": sample(0), "tokens": x.long().mT}, 1, mesh)["same"].sum(),
    "bfloat16": lambda x, mesh: shardwise.shard((x - 280).bfloat16(), 1, mesh).sum(),
    "compiled": compiled_shard,
    "model": lambda x, mesh: split_sum(mesh)(x),
    "compiled model": lambda x, mesh: torch.compile(split_sum(mesh), backend="aot_eager", fullgraph=True)(x),
}


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize("case", INPUTS)
def test_different_samples_at_any_step(mesh, case):
    steps = []

    def train():
        for step in range(12):
            INPUTS[case](sample(step + (step == 6 and dist.get_rank() == 1)), mesh)
            steps.append(step)

    message = fails_everywhere(train, "they got different data(.|\n)*shardwise.DataLoader")
    assert __file__ in message and len(steps) in ((6,) if mesh.device_type == "cpu" else (6, 7, 8))


@pytest.mark.mesh(2)
def test_samples_of_different_shapes(mesh):
    x = torch.zeros(5, 4 + dist.get_rank())
    fails_everywhere(lambda: shardwise.shard(x, 0, mesh).sum(), r"rank 1: shard of float32\[5, 5\]")


@pytest.mark.cpu_only
@pytest.mark.mesh(2)
def test_one_sample_that_the_ranks_cut_differently(mesh):
    """The all-reduce is the same on both ranks, and would count some elements twice."""
    x, rank = torch.arange(16.0).view(4, 4), dist.get_rank()
    fails_everywhere(lambda: shardwise.shard(x, rank, mesh).sum(), r"rank 1: shard .* on dim 1 in \[2, 2\]")
    sizes = [2 - rank, 2 + rank]
    fails_everywhere(lambda: shardwise.shard(x, 0, mesh, sizes=sizes).sum(), r"rank 1: .* on dim 0 in \[1, 3\]")
    assert shardwise.shard(x, -2 * rank, mesh, sizes=[2, 2] if rank else None).sum() == 120


@pytest.mark.cpu_only
@pytest.mark.mesh(2)
def test_load_tells_other_samples_from_copies(mesh, tmp_path):
    def write():
        for name, seed in (("0", 0), ("1", 1), ("copy0", 0), ("copy1", 0)):
            np.save(tmp_path / f"{name}.npy", sample(seed).numpy())
        with h5py.File(tmp_path / "x.h5", "w") as file:
            file["x"] = sample(0).numpy()

    rank = dist.get_rank()
    on_all_ranks(None if rank else write())
    for source, region in (
        (tmp_path / f"{rank}.npy", None),
        (tmp_path / "x.h5", rank),
        (np.load(tmp_path / "0.npy", "r")[rank], None),
    ):
        with pytest.raises(ShardError, match="ranks 0 and 1 got different data"):
            shardwise.load(source, 1, mesh, region=region)
    assert shardwise.full(shardwise.load(tmp_path / f"copy{rank}.npy", 1, mesh)).equal(sample(0))
    assert shardwise.full(shardwise.load(tmp_path / "x.h5", 1, mesh, region=1)).equal(sample(0)[1])


@pytest.mark.mesh(2)
def test_equal_data_pass(mesh):
    rank, x = dist.get_rank(), sample(0)
    x[0, :200] = torch.nan
    state = torch.get_rng_state()
    for batch in (
        x * (1 + rank * 1e-7),  # as two GPUs may round
        x.mT.contiguous().mT if rank else x,
        {"x": x, "rank": torch.tensor([rank])},
        torch.empty(4, 0),
        torch.empty(4, 3, device="meta"),
        *(x.nan_to_num().to(dtype) for dtype in (torch.bool, torch.uint16, torch.complex128, torch.float8_e5m2)),
        torch.ones(1, 1).expand(300, 40),
    ):
        shardwise.shard(batch, 1, mesh)
    assert split(torch.ones(4), mesh, 0).sum() == 4 and torch.equal(state, torch.get_rng_state())


@pytest.mark.mesh(2, timeout=60)
def test_no_rank_waits_for_the_check_of_an_input(mesh):
    """Rank 0 gets further ahead than the store has room for, and other threads come in any order."""
    if dist.get_rank():
        dist.barrier()
    for step in range(store.SLOTS + 5):
        shardwise.shard(sample(step, (4, 4)), 0, mesh)
    if not dist.get_rank():
        dist.barrier()
        thread = threading.Thread(target=shardwise.shard, args=(sample(0), 0, mesh))
        thread.start()
        thread.join()
    assert shardwise.shard(torch.ones(4), 0, mesh).sum() == 4
    fails_everywhere(lambda: shardwise.shard(sample(dist.get_rank()), 0, mesh).sum(), "different data")


@pytest.mark.cpu_only
@pytest.mark.mesh(2)
def test_values_on_a_gpu_are_compared_when_they_have_arrived(mesh):
    """With a fake event in place of the copy from the GPU."""

    class Event:
        has_happened = False

        def query(self):
            return Event.has_happened

        def synchronize(self):
            assert Event.has_happened, "the host waits for the GPU"

    def step(seed):
        return shardwise.shard(sample(seed), 0, mesh).sum()

    with patch.object(agreement, "_to_host", lambda samples: (samples, Event())):
        for seed in (dist.get_rank(), 2, 3):
            step(seed)
        Event.has_happened = True
        fails_everywhere(lambda: step(4), "different data")


@diverges
@pytest.mark.cpu_only
@pytest.mark.mesh(2, timeout=60)
def test_collectives_on_a_stream_are_checked_afterwards(mesh):
    """As on NCCL, these have no tags and pair up. The ranks then do something else, where the error must reach them."""
    x = split(torch.ones(4), mesh, 0, "chunk")
    x.sum()
    for log in watchdog.watchdog().logs.values():
        log.on_stream = True
    as_nccl = {"has_tags": property(lambda _: False), "backend": property(lambda _: "nccl")}
    with patch.multiple(Communicator, create=True, **as_nccl), pytest.raises(ShardError, match="all-reduce max"):
        x.amax() if dist.get_rank() else x.sum()
        while True:
            time.sleep(0.01)


@pytest.mark.slow
@pytest.mark.mesh(call_log.FEW_PEERS + 1, timeout=300)
def test_many_ranks_check_their_neighbours_only(mesh):
    x = split(torch.ones(20), mesh, 0)
    fails_everywhere(lambda: x.amax() if dist.get_rank() == 4 else x.sum(), "rank 4: the collective all-reduce max")
    assert {len(log.peers) for log in watchdog.watchdog().logs.values()} == {2}


@pytest.mark.mesh(1)
def test_reading_another_threads_stack_while_it_frees_tensors(mesh):
    """Freeing a tensor releases the GIL, so a collection in the reading thread would let the frames change under it."""
    main, done, found = threading.get_ident(), threading.Event(), []

    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            time.sleep(1e-5)

    # Frames of many sizes, so that a stale one overlaps other frames' variables.
    functions = []
    for size in range(0, 40, 3):
        body = "".join(f"    v{i} = [{i}]\n" for i in range(size))
        names = {"functions": functions, "random": random, "time": time}
        source = f"def f(depth):\n{body}    return random.choice(functions)(depth - 1) if depth else time.sleep(0)"
        exec(compile(source, __file__, "exec"), names)
        functions.append(names["f"])

    def read():
        try:
            for attempt in range(3000):
                gc.collect(0)
                Garbage()
                gc.set_threshold(gc.get_count()[0] + attempt % 20 + 1, 1 << 20, 1 << 20)
                found.append(inspect_thread(main).description)
        finally:
            done.set()

    thresholds = gc.get_threshold()
    threading.Thread(target=read).start()
    while not done.is_set():
        random.choice(functions)(random.randrange(8))
    gc.set_threshold(*thresholds)
    assert len(found) == 3000 and all(__file__ in doing for doing in found) and gc.isenabled()


def test_a_log_keeps_only_its_latest_entries():
    log = call_log.CallLog("", [0, 1], 0)
    hashes = {log.add(("halo", "")).hash for _ in range(call_log.KEPT + 2)}
    assert len(hashes) == call_log.KEPT + 2 and log.at(2) is None and log.at(3).number == 3


@pytest.mark.mesh(4)
@pytest.mark.parametrize("through", ["init", "sync"])
def test_python_and_numpy_draw_alike_within_a_replica(mesh, through):
    def seed_apart():
        random.seed(dist.get_rank())
        np.random.seed(dist.get_rank())

    seed_apart()
    shardwise.init((2, 2), ("data", "space"), split="space")
    if through == "sync":
        seed_apart()
        shardwise.sync(nn.Linear(1, 1))
    for draws in (on_all_ranks(random.random()), on_all_ranks(np.random.randn())):
        assert draws[0] == draws[1] != draws[2] == draws[3]
    shardwise.init()


@pytest.mark.mesh(2)
def test_sync_copies_buffers_that_are_not_dense(mesh):
    def buffers(rank):
        dense = torch.eye(4)[: 2 + rank].repeat(2, 1)[:4].triu(rank) * (1 + rank)
        return [dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_bsc((2, 2)), dense[:1].expand(3, 4)]

    model = nn.Linear(2, 2)
    for i, buffer in enumerate(buffers(dist.get_rank())):
        model.register_buffer(f"buffer{i}", buffer)
    shardwise.sync(model)
    for ours, first in zip(model.buffers(), buffers(0), strict=True):
        assert ours.layout == first.layout and ours.to_dense().equal(first.to_dense())


SCRIPT = """import sys, torch, torch.distributed as dist, shardwise
{start}
x = shardwise.shard(torch.ones(4), 0, mesh)
if dist.get_rank() == {rank}:
    {alone}
x.sum()
"""
INIT = 'mesh = shardwise.init(device_type="cpu")'
PATIENT_INIT = f"{INIT}; shardwise._comm.watchdog.LINGER_SECONDS = 60"
"""A rank that ends hears of another only if that is not far behind, which on a busy machine it may be."""


def run_ranks(tmp_path, script):
    """Without torchrun, so that rank 0 hosts the store, and nothing stops a rank but itself."""
    (tmp_path / "train.py").write_text(script)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    job = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "train.py"],
            cwd=tmp_path,
            env={**job, "RANK": rank, "LOCAL_RANK": rank},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        return [(rank.communicate(timeout=200)[1], rank.returncode) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize("rank", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_one_call_too_many_is_found_when_the_others_end(rank, tmp_path):
    found = run_ranks(tmp_path, SCRIPT.format(start=PATIENT_INIT, rank=rank, alone="(100 * x).sum()"))
    assert found[rank][1] == 1
    for errors, _ in found:
        assert "ShardError: The ranks have diverged" in errors and f"rank {1 - rank}: ended" in errors, errors
        assert "TCPStore" not in errors


@pytest.mark.slow
def test_an_uncaught_error_is_quoted_by_the_others(tmp_path):
    found = run_ranks(tmp_path, SCRIPT.format(start=PATIENT_INIT, rank=0, alone="1 / 0"))
    assert [status for _, status in found] == [1, 1] and "rank 0: ended with ZeroDivisionError" in found[1][0]


@pytest.mark.slow
def test_a_rank_may_outlive_the_stores_host(tmp_path):
    script = SCRIPT.format(start=INIT, rank=0, alone="pass") + "import time; time.sleep(5 * dist.get_rank())"
    assert run_ranks(tmp_path, script) == [("", 0)] * 2


def test_tensors_on_the_cpu_travel_beside_a_backend_for_gpus_only(tmp_path):
    """As in the groups that trainers make with NCCL alone."""
    start = 'dist.init_process_group("cuda:gloo"); mesh = dist.DeviceMesh.from_group(dist.group.WORLD, "cpu")'
    script = SCRIPT.format(start=start, rank=0, alone="pass") + "assert x.full_tensor().tolist() == [1] * 4"
    assert [status for _, status in run_ranks(tmp_path, script)] == [0, 0]


def test_a_thread_that_prefetches_may_be_the_first_to_use_the_mesh(tmp_path):
    """Its calls of `shard` come at any point between the collectives. A thread that calls `init` is checked."""
    script = """from concurrent.futures import ThreadPoolExecutor
import sys, torch, torch.distributed as dist, shardwise
mesh, pool = dist.init_device_mesh("cpu", (2,)), ThreadPoolExecutor(1)
batches = (pool.submit(shardwise.shard, torch.ones(4), 0, mesh).result() for _ in range(2))
assert [x.sum() for x in (list(batches) if dist.get_rank() else batches)] == [4, 4]
print("trained", file=sys.stderr)
pool.submit(lambda: (shardwise.init(), shardwise.shard(torch.ones(4) * dist.get_rank(), 0).sum())).result()
"""
    for errors, _ in run_ranks(tmp_path, script):
        assert "trained" in errors and "they got different data" in errors, errors
