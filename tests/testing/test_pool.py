import ctypes
import os
import resource
import select
import subprocess
import sys
import time
import warnings

import pytest
import torch
import torch.distributed as dist

from shardwise.testing._pool import RankError, RankPool


@pytest.fixture
def pool():
    with RankPool(2, device_type="cpu", grace=0.5) as pool:
        yield pool


def sum_of_ranks(offset=0):
    total = torch.tensor(dist.get_rank() + offset)
    dist.all_reduce(total)
    return total.item()


def on_rank_one(action):
    if dist.get_rank() == 1:
        action()
    dist.barrier()


def failure_of(pool, action, timeout=None):
    with pytest.raises(RankError) as caught:
        pool.run(on_rank_one, action, timeout=timeout)
    assert pool.run(sum_of_ranks) == [1, 1]
    return caught.value


def test_results_come_in_rank_order_from_the_same_processes(pool):
    assert pool.run(dist.get_rank) == [0, 1]
    processes = pool.run(os.getpid)
    assert pool.run(sum_of_ranks, 10) == [21, 21]
    assert pool.run(torch.get_num_threads) == [1, 1]
    assert pool.run(os.getpid) == processes


def test_an_exception_does_not_wait_for_ranks_in_a_collective(pool):
    error = failure_of(pool, lambda: 1 / 0)
    assert [report.outcome for report in error.reports] == ["hung", "raised"]
    assert "in barrier" in error.reports[0].details
    assert "ZeroDivisionError" in error.reports[1].details
    assert all(report.details.strip() in str(error) for report in error.reports)


def test_a_hang_gives_every_stack(pool):
    def oversleep():
        time.sleep(600)

    pool.run(on_rank_one, int)
    error = failure_of(pool, oversleep, timeout=1)
    assert [report.outcome for report in error.reports] == ["hung", "hung"]
    assert "in barrier" in error.reports[0].details
    assert "in oversleep" in error.reports[1].details


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


@pytest.mark.parametrize(("crash", "expected"), [(segfault, "in segfault"), (lambda: os._exit(7), "code 7")])
def test_a_crash_is_reported(pool, crash, expected):
    error = failure_of(pool, crash)
    assert error.reports[1].outcome == "crashed"
    assert expected in error.reports[1].details
    assert "barrier" in error.reports[0].details


def test_closing_ends_the_ranks(pool):
    processes = pool.run(os.getpid)
    pool.close()
    for process in processes:
        with pytest.raises(ProcessLookupError):
            os.kill(process, 0)


@pytest.mark.slow
def test_ranks_leak_no_semaphore():
    script = (
        "import multiprocessing, os, shardwise\n"
        "shardwise.testing.run(lambda: setattr(os, 'kept', multiprocessing.RLock()))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and "leaked" not in done.stderr, done.stderr


def test_env_reaches_the_ranks_only():
    with RankPool(1, env={"SHARDWISE_PROBE": "set"}) as pool:
        assert pool.run(os.getenv, "SHARDWISE_PROBE") == ["set"]
    assert "SHARDWISE_PROBE" not in os.environ


@pytest.mark.slow
def test_busy_ranks_end_when_their_parent_is_killed():
    script = (
        "import os, time; from shardwise.testing._pool import RankPool;"
        "RankPool(2).run(lambda: (os.write(1, b'.'), time.sleep(100)))"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.read(2) == b".."
        parent.kill()
        # The pipe ends once every process that inherited it is gone.
        assert select.select([parent.stdout], [], [], 30)[0]
        assert parent.stdout.read() == b""


@pytest.mark.mesh(2, 3, (2, 2))
@pytest.mark.parametrize("scale", [lambda x: 2 * x])
def test_a_marked_test_runs_on_every_rank(mesh, scale):
    assert mesh.mesh_dim_names == ("x", "y")[: mesh.ndim]
    assert sum_of_ranks(scale(1)) == sum(range(mesh.size())) + 2 * mesh.size()
    assert torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(0).get_state())


@pytest.mark.mesh(2)
def test_pytest_helpers_work_on_ranks():
    answer = 41
    with pytest.raises(AssertionError, match="assert 41 == 42"):
        assert answer == 42
    with pytest.warns(UserWarning, match="careful"):
        warnings.warn("careful", stacklevel=1)
