"""Runs the checks on each set of ranks, and outlives those that hang or crash."""

import os
import pickle
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from itertools import product
from typing import NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh

from gpu_check import timing
from gpu_check.compare import PRECISIONS
from gpu_check.layers import COMPILED, LAYERS
from gpu_check.stock_models import MODELS, library_of
from gpu_check.training import TRAINING
from shardwise._testing import RankError, RankPool, rank_mesh
from shardwise._testing.worker import without_tf32

CHECKS: dict[str, Callable[[DeviceMesh, str], float | None]] = {**LAYERS, **TRAINING, **MODELS, **COMPILED}
CHECK_SECONDS, COMPILE_SECONDS = 90, 300


class Ranks(NamedTuple):
    size: int
    device_type: str
    backend: str

    def __str__(self) -> str:
        shared = self.device_type == "cuda" and self.size > torch.cuda.device_count()
        return f"{self.size} on {self.backend}" + ", sharing" * shared


class Result(NamedTuple):
    verdict: str
    """"ok", "FAILED", or "left out" for want of a library."""
    details: str = ""
    share: float | None = None
    """The largest error, as a share of its bound."""


TOO_LATE = Result("FAILED", "The time ran out before it started.")


def sets_of_ranks() -> list[Ranks]:
    """Ranks that share a GPU are tried on both backends."""
    gpus = torch.cuda.device_count()
    if not gpus:
        return [Ranks(count, "cpu", "gloo") for count in (1, 2, 4)]
    on_nccl = [Ranks(count, "cuda", "nccl") for count in (1, 2, 4) if count <= max(gpus, 2)]
    return [*on_nccl, *(Ranks(count, "cuda", "gloo") for count in (2, 4) if count > gpus)]


def _check_on_rank(name: str, precision: str) -> Result:
    without_tf32()
    try:
        return Result("ok", share=CHECKS[name](rank_mesh(), precision))
    except AssertionError:  # a comparison comes after the collectives, so these ranks can go on
        return Result("FAILED", traceback.format_exc())


def run_checks(ranks: Ranks, names: Sequence[str], deadline: float) -> Iterator[tuple[str, str, Result]]:
    """The name, precision and result of each check, as it ends."""
    with RankPool(ranks.size, device_type=ranks.device_type, backend=ranks.backend, dumps=pickle.dumps) as pool:
        for name in names:
            for precision in PRECISIONS:
                yield name, precision, _run_check(pool, name, precision, deadline)


def _run_check(pool: RankPool, name: str, precision: str, deadline: float) -> Result:
    if not find_spec(library_of(name)):
        return Result("left out", f"{library_of(name)} is not installed")
    seconds = min(COMPILE_SECONDS if name in COMPILED else CHECK_SECONDS, deadline - time.monotonic())
    if seconds <= 0:
        return TOO_LATE
    try:
        results = pool.run(_check_on_rank, name, precision, timeout=seconds)
    except RankError as error:
        return Result("FAILED", str(error))
    return max(results, key=lambda result: (result.verdict != "ok", result.share or 0))


def run_job(count: int, deadline: float) -> Result:
    """Under torchrun. The details name the device and the backend that `init` chose."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={count}", "-m", "gpu_check.job"]
    environ = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environ) as job:
        try:
            output, errors = job.communicate(timeout=min(CHECK_SECONDS, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            job.terminate()  # a kill would leave its ranks running
            return Result("FAILED", "".join(job.communicate()) + "The time ran out.")
    return Result("FAILED", output + errors) if job.returncode else Result("ok", output.splitlines()[-1])


def run_timings(
    names: Sequence[str], device_type: str, deadline: float
) -> Iterator[tuple[str, str, Sequence[timing.Cost] | Result]]:
    with RankPool(1, device_type=device_type, dumps=pickle.dumps) as pool:
        for name, precision in product(names, PRECISIONS):
            seconds = min(CHECK_SECONDS, deadline - time.monotonic())
            try:
                costs = pool.run(timing.measure, name, precision, timeout=seconds)[0] if seconds > 0 else TOO_LATE
            except RankError as error:
                costs = Result("FAILED", str(error))
            yield name, precision, costs
