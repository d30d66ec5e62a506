"""Training steps of stock models on 2 ranks, against one process: time, host time, kernels and collectives."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import Shard

import shardwise
from shardwise.testing._pool import RankPool
from shardwise.testing._worker import rank_device
from tests.helpers.counting import among_fake_ranks
from tests.helpers.cuda_norms import norms_as_on_cuda
from tests.helpers.ranks import rank_mesh

from .checks import WrongNumbers, own_part
from .comparison import Headlines, Step, Variant, apart
from .harness import (
    DEVICE_TYPE,
    KEEP_FREED_MEMORY,
    Ratio,
    Timings,
    interleave,
    print_table,
    start_table,
    verdict,
)
from .kernels import QUIET, kernels_of
from .libraries import PEERS, PLAIN, SHARDWISE, Failure, Run, pools, prepared, reduced, wrapper
from .network import DELAY, Collectives, count_collectives, with_late_messages
from .stock_models import HELD_OUT, MODELS, chosen

STEP, LATE, OWN_STEP = "Step, to half of one process's", f"With messages {1e3 * DELAY:g} ms late", "Without traffic"
HOST, KERNELS, ON_CUDA, BLOCKING = "Host time", "Kernels", "With CUDA's norms", "Blocking collectives"
TARGETS = {STEP: 1.35, HOST: 2.3, KERNELS: 1.6, ON_CUDA: 1.6}
ALL_MODELS = MODELS | HELD_OUT
CHANGING = {"ResNet-18": 64, "Llama, 4 layers": 2, "diffusers UNet": 8}
"""Models that take any length, each with the step by which it may grow."""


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
) -> Ratio:
    seconds: dict[str, list[float]] = {"split": [], "plain": []}
    for _ in range(rounds):
        for variant, run in (("split", split), ("plain", plain)):
            began = clock()
            run()
            seconds[variant].append(clock() - began)
    return Timings(seconds).ratio("split", "plain")


def on_the_host(name: str, rounds: int) -> dict[str, float]:
    """Host time and kernels, to one process's. This process plays the last of 2 ranks."""
    (plain, whole), (model, _) = (operands(name, ALL_MODELS[name].tiny_size) for _ in range(2))
    shardwise.sync(model)
    with among_fake_ranks(1, 2, rank_device()) as mesh:
        x = shardwise.shard(whole, ALL_MODELS[name].dim, mesh)
        steps = functools.partial(step, name, model, x), functools.partial(step, name, plain, whole)
        time_ratio(*steps, rounds=3)
        plain_kernels = len(kernels_of(steps[1]))
        cells = {HOST: time_ratio(*steps, rounds), KERNELS: len(kernels_of(steps[0])) / plain_kernels}
        with norms_as_on_cuda() if DEVICE_TYPE == "cpu" else nullcontext():
            steps[0]()
            return cells | {ON_CUDA: len(kernels_of(steps[0])) / plain_kernels}


def without_traffic(name: str, size: int, rounds: int) -> Ratio:
    """This rank's step on a process group that sends nothing, to half of one process's."""
    (plain, whole), (model, _) = (operands(name, size) for _ in range(2))
    shardwise.sync(model)
    with among_fake_ranks(dist.get_rank(), 2, rank_device()) as mesh:
        x = shardwise.shard(whole, ALL_MODELS[name].dim, mesh)

        def finished(model: nn.Module, x: Tensor) -> float:
            return step(name, model, x)[0].sum().item()  # which waits for a GPU

        steps = functools.partial(finished, model, x), functools.partial(finished, plain, whole)
        time_ratio(*steps, 1, time.perf_counter)
        return time_ratio(*steps, rounds, time.perf_counter).times(2)


def with_new_lengths(name: str, rounds: int) -> Ratio:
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


def on_both_ranks(name: str, size: int, rounds: int) -> tuple[Timings, Collectives | None]:
    variants = {library: build(name, size, library) for library in (PLAIN, SHARDWISE)}
    if DEVICE_TYPE != "cpu":
        return interleave(variants, rounds), None
    variants["late"] = with_late_messages(variants[SHARDWISE])
    return interleave(variants, rounds), count_collectives(variants[SHARDWISE])


def measure(run: Run, alone: RankPool, name: str, quick: bool) -> dict[str, Any]:
    """Return a model's cells, by column. That of a peer which cannot run the model has the reason."""
    size, rounds = (ALL_MODELS[name].tiny_size * 2, 2) if quick else (ALL_MODELS[name].size, 9)
    timings, counts = zip(*run(SHARDWISE, on_both_ranks, name, size, rounds))
    slowest = Timings.of_slowest(timings)
    cells: dict[str, Any] = {STEP: slowest.ratio(SHARDWISE, PLAIN).times(2)}
    if "late" in slowest.seconds:
        cells[LATE], cells[BLOCKING] = slowest.ratio("late", PLAIN).times(2), max(counts)
    cells[OWN_STEP] = max(run(SHARDWISE, without_traffic, name, size, 1 if quick else 5))
    cells |= alone.run(on_the_host, name, 3 if quick else 40)[0]
    for peer in PEERS if name in MODELS else ():
        variants = [
            Variant(library, library, functools.partial(build, name, size, library)) for library in (PLAIN, peer)
        ]
        found = apart(run, *variants, rounds)
        cells[peer] = found.reason if isinstance(found, Failure) else found.ratio.times(2)
    return cells


def show(title: str, names: Sequence[str], row_of: Callable[[str], dict[str, Any]], judged: bool) -> Headlines:
    """Print each row as soon as it is known, and return the mean of the steps."""
    columns = [STEP, LATE, OWN_STEP, HOST, KERNELS, ON_CUDA, BLOCKING, *(PEERS if names[0] in MODELS else ())]
    print_row, rows = start_table(title, ["Model", *columns], [15, 0, 0, 16, 20, 20, 20]), {}

    def print_cells(name: str, cells: Mapping[str, Any]) -> None:
        found = (cells.get(column, "") for column in columns)
        print_row([name, *(f"{cell:.2f}" if type(cell) is float else cell for cell in found)])

    for name in names:
        rows[name] = row_of(name)
        print_cells(name, rows[name])
    means: dict[str, Any] = {
        column: statistics.geometric_mean(row[column] for row in rows.values()) for column in (KERNELS, ON_CUDA)
    }
    for column in columns:
        if all(isinstance(row.get(column), Ratio) for row in rows.values()):
            means[column] = Ratio.mean(row[column] for row in rows.values())
    print_cells("Geometric mean", means)
    if judged:
        print_cells("Target", {column: verdict(means[column], target) for column, target in TARGETS.items()})
    ratios = {SHARDWISE: means[STEP], **{peer: means.get(peer) for peer in PEERS}}
    return {"Small inputs in float32, to half of one process": ratios}


def main(quick: bool, models: Sequence[str] = ()) -> Headlines:
    headlines, tuned, held_out = {}, chosen(MODELS, models), chosen(HELD_OUT, models)
    with pools() as run, RankPool(1, device_type=DEVICE_TYPE, env=KEEP_FREED_MEMORY | QUIET) as alone:
        row_of = functools.partial(measure, run, alone, quick=quick)
        if tuned:
            title = (
                "Training steps of small inputs on 2 ranks. Host time, at tiny sizes, and kernels are to one process's"
            )
            headlines = show(title, tuned, row_of, not quick and len(tuned) == len(MODELS))
        if held_out:
            show("The same for held-out models", held_out, row_of, False)
        if changing := [name for name in CHANGING if name in tuned]:
            rows = [[name, *alone.run(with_new_lengths, name, 2 if quick else 9)] for name in changing]
            print_table("With a new length at every step", ["Model", "Host time, to one process's"], rows)
    return headlines
