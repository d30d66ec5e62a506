"""The five stock models under torch.compile on 2 ranks: the first step, a warm start, later steps and memory.

Compiling takes nearly all of the time, so each graph is compiled once and serves every figure that it can.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import shardwise
from shardwise.testing._pool import RankPool
from shardwise.testing._worker import rank_device
from tests.helpers.counting import among_fake_ranks
from tests.helpers.ranks import rank_mesh
from tests.helpers.saved import saved_bytes
from tests.helpers.traffic import traffic

from .checks import WrongNumbers
from .harness import DEVICE_TYPE, Ratio, Timings, interleave, start_table, timing_pool, verdict
from .stock_models import MODELS, chosen
from .whole_models import operands, time_ratio

TIMEOUT = 3600
QUICK_MODEL = "ViT, 4 layers"


class _Job(NamedTuple):
    """A model and its input, whole or split, and its compiled loss."""

    model: nn.Module
    x: Tensor
    loss: Callable[[nn.Module, Tensor], Tensor]

    @staticmethod
    def of(name: str, size: int, mesh: Any, **options: Any) -> "_Job":
        model, x = operands(name, size)
        x = x if mesh is None else shardwise.shard(x, MODELS[name].dim, mesh)
        return _Job(model, x, torch.compile(MODELS[name].loss, fullgraph=True, **options))

    def step(self) -> None:
        for weight in self.model.parameters():
            weight.grad = None
        self.loss(self.model, self.x).backward()

    def gradients(self) -> Tensor:
        return torch.cat([weight.grad.flatten() for weight in self.model.parameters() if weight.grad is not None])

    def first_step(self) -> float:
        dist.barrier()
        began = time.perf_counter()
        self.step()
        self.gradients().sum().item()  # which waits for a GPU
        return time.perf_counter() - began

    def saved(self) -> int:
        with saved_bytes(self.model.parameters()) as saved:
            loss = self.loss(self.model, self.x)
        loss.backward()
        return saved.bytes

    def collectives(self) -> str:
        with traffic() as forward:
            loss = self.loss(self.model, self.x)
        with traffic() as backward:
            loss.backward()
        return f"{forward.count} + {backward.count}"

    def check(self, name: str, size: int) -> None:
        """After a step, against one eager process. Rounding flips a few ReLUs, which moves gradients by percents."""
        plain = _Job(*operands(name, size), MODELS[name].loss)
        plain.step()
        if not (self.gradients() - plain.gradients()).norm() <= 2e-2 * plain.gradients().norm():
            raise WrongNumbers(f"{name} gives wrong gradients")


def _load_the_compiler(backend: str) -> None:
    torch.compile(torch.sin, backend=backend)(torch.ones(2, device=rank_device(), requires_grad=True)).sum().backward()


def trace(name: str, size: int, is_split: bool, with_symbols: bool = False) -> tuple[float, int]:
    """In a new process: return the seconds of the first step with aot_eager, and the bytes saved for backward."""
    _load_the_compiler("aot_eager")
    job = _Job.of(name, size, rank_mesh() if is_split else None, backend="aot_eager")
    if with_symbols:
        torch._dynamo.maybe_mark_dynamic(job.x, MODELS[name].dim)
    seconds = job.first_step()
    if is_split:
        job.check(name, size)
    return seconds, job.saved()


def start(name: str, size: int, cache: str) -> tuple[_Job, float]:
    """In a new process: compile the split model under Inductor, with this folder for its caches, and time that."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    _load_the_compiler("inductor")
    job = _Job.of(name, size, rank_mesh())
    seconds = job.first_step()
    job.check(name, size)
    return job, seconds


class ColdRun(NamedTuple):
    """What one rank measures in the process that compiles both the split and the plain model."""

    split_seconds: float
    plain_seconds: float
    steps: Timings
    saved: float
    collectives: str


def run_cold(name: str, size: int, cache: str, rounds: int) -> ColdRun:
    """The split model comes first, so whatever the compiler sets up only once counts against it."""
    split, seconds = start(name, size, cache)
    plain = _Job.of(name, size, None, dynamic=False)
    plain_seconds = plain.first_step()
    steps = interleave({"plain": plain.step, "split": split.step}, rounds)
    return ColdRun(seconds, plain_seconds, steps, split.saved() / plain.saved(), split.collectives())


def run_warm(name: str, size: int, cache: str) -> float:
    return start(name, size, cache)[1]


def on_the_host(name: str, rounds: int) -> Ratio:
    """This process plays the last of 2 ranks, on a process group that sends nothing."""
    size = MODELS[name].tiny_size
    plain = _Job.of(name, size, None, dynamic=False)
    plain.step()
    with among_fake_ranks(1, 2, rank_device()) as mesh:
        split = _Job.of(name, size, mesh)
        time_ratio(split.step, plain.step, 3)
        return time_ratio(split.step, plain.step, rounds)


def _on_new_ranks(count: int, function: Callable[..., Any], *args: Any) -> list[Any]:
    with RankPool(count, device_type=DEVICE_TYPE) as pool:
        return pool.run(function, *args, timeout=TIMEOUT)


def _tracing_row(quick: bool, name: str) -> list[Any]:
    def traced(*variant: bool) -> list[float]:
        ranks = _on_new_ranks(2, trace, name, 64 if quick else MODELS[name].size, *variant)
        return [max(figures) for figures in zip(*ranks)]

    rounds = [(traced(False), traced(True)) for _ in range(1 if quick else 3)]
    plain_seconds = statistics.median(plain[0] for plain, _ in rounds)
    return [
        Ratio.of(split[0] / plain[0] for plain, split in rounds),
        traced(True, True)[0] / plain_seconds,
        max(split[1] / plain[1] for plain, split in rounds),
        f"{plain_seconds:.1f}",
    ]


def _inductor_row(cache: str, name: str) -> list[Any]:
    size = MODELS[name].size
    with timing_pool() as pool:
        ranks = pool.run(run_cold, name, size, cache, 11, timeout=TIMEOUT)
    cold, plain = max(rank.split_seconds for rank in ranks), max(rank.plain_seconds for rank in ranks)
    return [
        Timings.of_slowest([rank.steps for rank in ranks]).ratio("split", "plain").times(2),
        cold / plain,
        max(_on_new_ranks(2, run_warm, name, size, cache)) / cold,
        max(rank.saved for rank in ranks),
        f"{cold:.0f}; {plain:.0f}",
        ranks[0].collectives,
    ]


def _show(
    title: str, targets: Mapping[str, float | None], names: Sequence[str], row_of: Callable[[str], list[Any]]
) -> None:
    """Print each model's row as soon as it is known. `targets` has a key for each column."""
    print_row, rows = start_table(title, ["Model", *targets], [max(map(len, MODELS)), *[20] * len(targets)]), []

    def show(label: str, cells: Sequence[Any]) -> None:
        print_row([label, *(f"{cell:.2f}" if type(cell) is float else cell for cell in cells)])

    for name in names:
        rows.append(row_of(name))
        show(name, rows[-1])
    if len(rows) == len(MODELS):
        by_type: dict[type, Callable[..., Any]] = {Ratio: Ratio.mean, float: statistics.geometric_mean}
        means = [by_type.get(type(column[0]), lambda _: "")(column) for column in zip(*rows)]
        show("Geometric mean", means)
        show("Target", [verdict(mean, limit) if limit else "" for mean, limit in zip(means, targets.values())])


def tracing(quick: bool, models: Sequence[str] = ()) -> None:
    _show(
        "The first step with aot_eager on 2 ranks, to the plain model's",
        {"First step": 2.5, "With dynamic sizes": None, "Bytes saved": 0.6, "Plain model, s": None},
        chosen(MODELS, models or [QUICK_MODEL] * quick),
        partial(_tracing_row, quick),
    )


def main(quick: bool, models: Sequence[str] = ()) -> None:
    if quick:  # Inductor takes a minute or more for each model
        return
    targets = {
        "Step, to half of one process's": 1.15,
        "Cold start, to the plain model's": 2.5,
        "Warm start, to a cold one": 0.35,
        "Bytes saved": 0.6,
        "Cold start, s; the plain model's": None,
        "Collectives, forward + backward": None,
    }
    with tempfile.TemporaryDirectory(prefix="shardwise-cache-") as cache:
        _show("Under Inductor on 2 ranks", targets, chosen(MODELS, models), partial(_inductor_row, cache))


def host_time(quick: bool, models: Sequence[str] = ()) -> None:
    if not quick:
        _show(
            "Under Inductor at a tiny size, to one process",
            {"Host time": 1.5},
            chosen(MODELS, models),
            lambda name: _on_new_ranks(1, on_the_host, name, 100),
        )
