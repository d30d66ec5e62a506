"""The five stock models under torch.compile on 2 ranks: the first step, a warm start, later steps and memory."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import shardwise
from shardwise._testing import RankPool, rank_device, rank_mesh
from shardwise._testing.counting import among_fake_ranks
from shardwise._testing.saved import saved_bytes
from shardwise._testing.traffic import traffic

from .checks import WrongNumbers
from .harness import DEVICE_TYPE, Timings, interleave, print_table, verdict
from .stock_models import MODELS
from .whole_models import operands, time_ratio

TIMEOUT = 3600


class Tracing(NamedTuple):
    """With aot_eager, to the plain model's."""

    first_step: float
    static_first_step: float
    saved: float


class Inductor(NamedTuple):
    warm_start: float
    step: float
    host: float
    saved: float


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

    def check(self, name: str, size: int) -> None:
        """After a step, against one eager process. Rounding flips a few ReLUs, which moves gradients by percents."""
        plain = _Job(*operands(name, size), MODELS[name].loss)
        plain.step()
        if not (self.gradients() - plain.gradients()).norm() <= 2e-2 * plain.gradients().norm():
            raise WrongNumbers(f"{name} gives wrong gradients")


def _load_the_compiler(backend: str) -> None:
    torch.compile(torch.sin, backend=backend)(torch.ones(2, device=rank_device(), requires_grad=True)).sum().backward()


def trace(name: str, size: int, split: bool, dynamic: bool | None) -> tuple[float, int]:
    """In a new process: the seconds of the first step, and the bytes saved for backward."""
    _load_the_compiler("aot_eager")
    job = _Job.of(name, size, rank_mesh() if split else None, backend="aot_eager", dynamic=dynamic)
    seconds = job.first_step()
    job.check(name, size)
    return seconds, job.saved()


def start(name: str, size: int, cache: str) -> float:
    """In a new process: the seconds of the first step under Inductor, with this folder for its caches."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    _load_the_compiler("inductor")
    job = _Job.of(name, size, rank_mesh())
    seconds = job.first_step()
    job.check(name, size)
    return seconds


def fill_cache(name: str, sizes: tuple[int, int]) -> None:
    """Each rank compiles the plain model for one size."""
    _Job.of(name, sizes[dist.get_rank()], None).step()


def steps(name: str, size: int, cache: str, rounds: int) -> tuple[Timings, float, tuple[int, int]]:
    """The times, the saved bytes to the plain model's, and the collectives of forward and of backward."""
    plain, split = _Job.of(name, size, None, dynamic=False), _Job.of(name, size, rank_mesh())
    plain.step()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    timings = interleave({"plain": plain.step, "split": split.step}, rounds)
    with traffic() as forward:
        loss = split.loss(split.model, split.x)
    with traffic() as backward:
        loss.backward()
    return timings, split.saved() / plain.saved(), (forward.count, backward.count)


def on_the_host(name: str, rounds: int) -> float:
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


def measure_tracing(name: str, size: int) -> Tracing:
    plain, dynamic, static = (
        [max(figures) for figures in zip(*_on_new_ranks(2, trace, name, size, *variant))]
        for variant in ((False, None), (True, None), (True, False))
    )
    return Tracing(dynamic[0] / plain[0], static[0] / plain[0], dynamic[1] / plain[1])


def measure_inductor(name: str, size: int) -> tuple[Inductor, float, tuple[int, int]]:
    """Also the seconds of a cold start, and the collectives. Only that start has a new, empty cache."""
    _on_new_ranks(2, fill_cache, name, (size, MODELS[name].tiny_size))
    with tempfile.TemporaryDirectory(prefix="shardwise-cache-") as cache:
        cold, warm = (max(_on_new_ranks(2, start, name, size, cache)) for _ in range(2))
        timings, saved, collectives = zip(*_on_new_ranks(2, steps, name, size, cache, 15))
    (host,) = _on_new_ranks(1, on_the_host, name, 100)
    step = 2 * Timings.of_slowest(timings).ratio("split", "plain")
    return Inductor(warm / cold, step, host, max(saved)), cold, collectives[0]


def _show(title: str, header: list[str], rows: dict[str, Any], targets: Any, more: dict[str, list[str]]) -> None:
    means = [statistics.geometric_mean(column) for column in zip(*rows.values())]
    blanks = [""] * (len(header) - len(means))
    lines = [[name, *(f"{figure:.2f}" for figure in row), *more.get(name, ())] for name, row in rows.items()]
    lines.append(["Geometric mean", *(f"{mean:.2f}" for mean in means), *blanks])
    print_table(title, ["Model", *header], [*lines, ["Target", *map(verdict, means, targets), *blanks]])


def main(quick: bool) -> None:
    if missing := sorted({model.library for model in MODELS.values() if not find_spec(model.library)}):
        print(f'\nCompiled models are left out, for want of {" and ".join(missing)}: pip install ".[bench]"')
        return
    sizes = {"ViT, 4 layers": 64} if quick else {name: model.size for name, model in MODELS.items()}
    _show(
        "With aot_eager on 2 ranks, to the plain model",
        ["First step", "With dynamic=False", "Bytes saved"],
        {name: measure_tracing(name, size) for name, size in sizes.items()},
        Tracing(3, 2, 0.6),
        {},
    )
    if quick:  # Inductor takes minutes for each model
        return
    found = {name: measure_inductor(name, size) for name, size in sizes.items()}
    _show(
        "Under Inductor on 2 ranks",
        [
            "Warm start, to a cold one",
            "Step, to half of one process's",
            "Host time",
            "Bytes saved",
            "Cold start, s",
            "Collectives, forward + backward",
        ],
        {name: row for name, (row, _, _) in found.items()},
        Inductor(0.35, 1.15, 1.5, 0.6),
        {name: [f"{cold:.0f}", "{} + {}".format(*collectives)] for name, (_, cold, collectives) in found.items()},
    )
