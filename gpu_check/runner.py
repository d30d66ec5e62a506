"""Runs the checks on each set of ranks, and outlives those that hang or crash."""

import os
import pickle
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib.util import find_spec
from itertools import product
from typing import NamedTuple
from unittest import SkipTest

import torch
from torch.distributed.device_mesh import DeviceMesh

from gpu_check import steps, timing
from gpu_check.compare import PRECISIONS
from gpu_check.flash_attn import FLASH_ATTN
from gpu_check.hybrids import HYBRIDS
from gpu_check.job import BACKEND, JOBS
from gpu_check.large_models import LARGE_MODELS
from gpu_check.layers import COMPILED, LAYERS
from gpu_check.losses import LOSSES
from gpu_check.own_kernels import OWN_KERNELS
from gpu_check.parallel import PARALLEL
from gpu_check.recurrent_libraries import RECURRENT_LIBRARIES
from gpu_check.sphere import SPHERE
from gpu_check.split_models import SPLIT_MODELS
from gpu_check.stock_models import MODELS, library_of
from gpu_check.training import TRAINING
from shardwise.testing._pool import RankError, RankPool
from shardwise.testing._worker import without_tf32
from tests.helpers.ranks import rank_mesh

FIRST = [
    "convolution",
    "group norm",
    "flash attention, heads exchanged",
    "flash attention, causal ring",
    "reshard and reduce",
    "halos, point to point",
    "ring, point to point",
    "efficient attention, sliding window",
    "cudnn attention, with a bias",
    *SPLIT_MODELS,
    "DDP",
    "FSDP2",
    "2-D mesh, halos and attention",
    "SyncBatchNorm",
]
"""One check for each thing that most jobs rest on. They run before all others, and in this order."""
_ALL: dict[str, Callable[[DeviceMesh, str], float | None]] = {**PARALLEL, **MODELS, **TRAINING, **LAYERS, **COMPILED}
_ALL |= SPLIT_MODELS | FLASH_ATTN | RECURRENT_LIBRARIES | HYBRIDS | LOSSES | OWN_KERNELS | SPHERE
CHECKS = {name: _ALL[name] for name in (*FIRST, *_ALL)}
CHECK_SECONDS, JOB_SECONDS, COMPILE_SECONDS = 90, 180, 300


class Ranks(NamedTuple):
    size: int
    device_type: str
    backend: str
    first_only: bool = False
    """Whether these ranks run only the `FIRST` checks."""

    def __str__(self) -> str:
        shared = self.device_type == "cuda" and self.size > torch.cuda.device_count()
        return f"{self.size} on {self.backend}" + ", sharing" * shared


class Result(NamedTuple):
    verdict: str
    """"ok", "FAILED", "not run" for want of time, or "left out" for want of a library or a backend."""
    details: str = ""
    share: float | None = None
    """The largest error, as a share of its bound."""


TOO_LATE = Result("not run")
Measured = steps.StepCost | tuple[timing.Cost, timing.Cost]


def sets_of_ranks() -> list[Ranks]:
    """The most telling come first. Ranks that share a GPU are tried on both backends, though NCCL is slow at that."""
    gpus = torch.cuda.device_count()
    if not gpus:
        return [Ranks(count, "cpu", "gloo") for count in (2, 4, 1)]
    on_nccl = [Ranks(count, "cuda", "nccl", first_only=count > max(gpus, 2)) for count in (2, 4, 1)]
    return [*on_nccl, *(Ranks(count, "cuda", "gloo") for count in (2, 4) if count > gpus)]


def _check_on_rank(name: str, precision: str) -> Result:
    without_tf32()
    try:
        return Result("ok", share=CHECKS[name](rank_mesh(), precision))
    except SkipTest as reason:
        return Result("left out", str(reason))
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


def run_job(name: str, deadline: float) -> Result:
    """Under torchrun. It passes if all ranks exit in time with status 0, and the details then name its backend."""
    library, seconds = JOBS[name].library, min(JOB_SECONDS, deadline - time.monotonic())
    if not find_spec(library):
        return Result("left out", f"{library} is not installed")
    if seconds <= 0:
        return TOO_LATE
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={JOBS[name].ranks}", "-m", "gpu_check.job", name]
    environ = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environ) as job:
        try:
            output, errors = job.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            job.terminate()  # a kill would leave its ranks running
            return Result("FAILED", "".join(job.communicate()) + "The time ran out.")
    if job.returncode:
        return Result("FAILED", output + errors)
    return Result("ok", next(line for line in output.splitlines() if line.startswith(BACKEND)))


def timings_of(wanted: Collection[str]) -> list[tuple[str, str]]:
    """Each name with its mode or precision. A failed capture costs a new process, so the eager steps come first."""
    models = [(name, mode) for mode in steps.MODES for name in LARGE_MODELS]
    return [key for key in (*models, *product(timing.HOT_LAYERS, PRECISIONS)) if key[0] in wanted]


def run_timings(
    timings: Sequence[tuple[str, str]], device_type: str, deadline: float
) -> Iterator[tuple[tuple[str, str], Measured | Result]]:
    with RankPool(1, device_type=device_type, dumps=pickle.dumps) as pool:
        for name, variant in timings:
            yield (name, variant), _run_timing(pool, name, variant, deadline)


def _run_timing(pool: RankPool, name: str, variant: str, deadline: float) -> Measured | Result:
    measure: Callable[[str, str], Measured] = steps.measure if name in LARGE_MODELS else timing.measure
    library = LARGE_MODELS[name].model.library if name in LARGE_MODELS else "torch"
    if not find_spec(library):
        return Result("left out", f"{library} is not installed")
    if variant == steps.GRAPH and pool.device_type != "cuda":
        return Result("left out", "there is no GPU")
    seconds = min(CHECK_SECONDS, deadline - time.monotonic())
    try:
        return pool.run(measure, name, variant, timeout=seconds)[0] if seconds > 0 else TOO_LATE
    except RankError as error:
        return Result("FAILED", str(error))
