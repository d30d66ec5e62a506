"""Training steps of stock models on 2 ranks, against one process: time, host time, kernels and collectives."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import Shard

import shardwise
from shardwise._testing import rank_device, rank_mesh
from shardwise._testing.counting import Kernels, among_fake_ranks
from shardwise._testing.traffic import traffic

from .checks import WrongNumbers, own_part
from .comparison import Figure, Headlines, Step, Variant, compare
from .harness import Timings, print_table, timing_pool, verdict
from .libraries import LIBRARIES, PEERS, PLAIN, SHARDWISE, pools, prepared, reduced, wrapper
from .stock_models import HELD_OUT, MODELS

TARGETS = {"step": 1.25, "host": 2.5, "kernels": 2.0}
ALL_MODELS = MODELS | HELD_OUT
CHANGING = {"ResNet-18": 64, "Llama, 4 layers": 2, "diffusers UNet": 8}
"""Models that take any length, each with the step by which it may grow."""


class Row(NamedTuple):
    step: float
    own_step: float
    """Without traffic."""
    host: float
    kernels: float
    collectives: int
    peers: dict[str, float | str]
    """Each one's step, or why it has none."""


def operands(name: str, size: int) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    model = ALL_MODELS[name]
    return model.build(size).to(rank_device()), model.input(size).to(rank_device())


def step(name: str, model: nn.Module, x: Tensor) -> list[Tensor]:
    model.zero_grad()
    ALL_MODELS[name].loss(model, x).backward()
    return [reduced(weight.grad) for weight in model.parameters() if weight.grad is not None]


def build(name: str, size: int, library: str) -> Step:
    """In one process, every rank runs the whole step, so that the cores are as busy as in a split one."""
    (model, x), dim = operands(name, size), ALL_MODELS[name].dim
    if library != PLAIN:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            wanted = torch.cat([gradient.flatten() for gradient in step(name, model, x)])
            model.zero_grad()
            model, x = prepared(library, model), wrapper(library)(own_part(x, dim).clone(), rank_mesh(), Shard(dim))
            found = torch.cat([gradient.flatten() for gradient in step(name, model, x)])
        # Rounding flips a few ReLUs, which moves single gradients by percents.
        if found.shape != wanted.shape or not (found - wanted).norm() <= 2e-2 * wanted.norm():
            raise WrongNumbers("gives wrong gradients")
    return functools.partial(step, name, model, x)


def time_ratio(
    split: Callable[[], object], plain: Callable[[], object], rounds: int, clock: Callable[[], float] = time.thread_time
) -> float:
    seconds: dict[str, list[float]] = {"split": [], "plain": []}
    for _ in range(rounds):
        for variant, run in (("split", split), ("plain", plain)):
            began = clock()
            run()
            seconds[variant].append(clock() - began)
    return Timings(seconds).ratio("split", "plain")


def on_the_host(name: str, rounds: int) -> tuple[float, float, int]:
    """Host time and kernels to one process's, and collectives. This process plays the last of 2 ranks."""
    (plain, whole), (model, _) = (operands(name, ALL_MODELS[name].tiny_size) for _ in range(2))
    shardwise.sync(model)
    with among_fake_ranks(1, 2, rank_device()) as mesh:
        x = shardwise.shard(whole, ALL_MODELS[name].dim, mesh)
        steps = functools.partial(step, name, model, x), functools.partial(step, name, plain, whole)
        time_ratio(*steps, rounds=3)
        with traffic() as seen, Kernels() as ours:
            steps[0]()
        with Kernels() as theirs:
            steps[1]()
        return time_ratio(*steps, rounds), ours.count / theirs.count, seen.count


def without_traffic(name: str, size: int, rounds: int) -> float:
    """This rank's step on a process group that sends nothing, to half of one process's."""
    (plain, whole), (model, _) = (operands(name, size) for _ in range(2))
    shardwise.sync(model)
    with among_fake_ranks(dist.get_rank(), 2, rank_device()) as mesh:
        x = shardwise.shard(whole, ALL_MODELS[name].dim, mesh)

        def finished(model: nn.Module, x: Tensor) -> float:
            return step(name, model, x)[0].sum().item()  # which waits for a GPU

        steps = functools.partial(finished, model, x), functools.partial(finished, plain, whole)
        time_ratio(*steps, 1, time.perf_counter)
        return 2 * time_ratio(*steps, rounds, time.perf_counter)


def with_new_lengths(name: str, rounds: int) -> float:
    """Host time to one process's, where no step has the length of an earlier one."""
    (plain, first), (model, _) = (operands(name, ALL_MODELS[name].tiny_size) for _ in range(2))
    dim = ALL_MODELS[name].dim
    lengths = [first.shape[dim] + CHANGING[name] * i for i in range(3 + rounds)]
    wholes = [first.index_select(dim, torch.arange(n, device=first.device) % first.shape[dim]) for n in lengths]
    shardwise.sync(model)
    with among_fake_ranks(1, 2, rank_device()) as mesh:
        ours, theirs = itertools.tee(wholes)
        steps = (
            lambda: step(name, model, shardwise.shard(next(ours), dim, mesh)),
            lambda: step(name, plain, next(theirs)),
        )
        time_ratio(*steps, rounds=3)
        return time_ratio(*steps, rounds)


def measure(names: Sequence[str], quick: bool) -> dict[str, Row]:
    rows = {}
    with pools() as run, timing_pool(1) as alone:
        for name in names:
            size = ALL_MODELS[name].tiny_size * 2 if quick else ALL_MODELS[name].size
            variants = [Variant(lib, lib, functools.partial(build, name, size, lib)) for lib in (PLAIN, *LIBRARIES)]
            results = compare(run, variants, 2 if quick else 9).results
            steps = {v.library: 2 * r.ratio if isinstance(r, Figure) else r.reason for v, r in results.items()}
            (host,) = alone.run(on_the_host, name, 3 if quick else 40)
            own_step = max(run(SHARDWISE, without_traffic, name, size, 1 if quick else 7))
            rows[name] = Row(float(steps[SHARDWISE]), own_step, *host, {peer: steps[peer] for peer in PEERS})
    return rows


def show(title: str, rows: Mapping[str, Row], judged: bool) -> None:
    def cell(value: float | str) -> str:
        return value if isinstance(value, str) else f"{value:.2f}"

    means = {
        field: statistics.geometric_mean(getattr(row, field) for row in rows.values()) for field in Row._fields[:4]
    }
    lines = [
        [name, *map(cell, row[:4]), str(row.collectives), *map(cell, row.peers.values())] for name, row in rows.items()
    ]
    blanks = [""] * (1 + len(PEERS))
    lines.append(["Geometric mean", *map(cell, means.values()), *blanks])
    if judged:
        verdicts = [verdict(mean, TARGETS[field]) if field in TARGETS else "" for field, mean in means.items()]
        lines.append(["Target", *verdicts, *blanks])
    header = ["Model", "Step, to half of one process's", "Without traffic", "Host time", "Kernels", "Collectives"]
    print_table(title, [*header, *(f"Step of {peer}" for peer in PEERS)], lines)


def main(quick: bool) -> Headlines:
    if missing := sorted({model.library for model in ALL_MODELS.values() if not find_spec(model.library)}):
        print(f'\nWhole models are left out, for want of {" and ".join(missing)}: pip install ".[bench]"')
        return {}
    rows = measure(list(MODELS), quick)
    show("Training steps on 2 ranks. Host time, at tiny sizes, and kernels are to one process's", rows, not quick)
    show("The same for held-out models", measure(list(HELD_OUT), quick), False)
    with timing_pool(1) as alone:
        ratios = [[name, f"{alone.run(with_new_lengths, name, 2 if quick else 9)[0]:.2f}"] for name in CHANGING]
    print_table("With a new length at every step", ["Model", "Host time, to one process's"], ratios)
    return {
        f"{name}, to half of one process": {
            SHARDWISE: row.step,
            **{peer: None if isinstance(found, str) else found for peer, found in row.peers.items()},
        }
        for name, row in rows.items()
    }
