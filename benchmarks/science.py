"""Scientific models, unmodified and with one line, on 2 CPU ranks: their costs to one process's and to a hand port's.

The cases are the `CASES` of every module benchmarks/science_*.py. Those import their libraries inside functions.
"""

import functools
import importlib
import pkgutil
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import shardwise

from .checks import WrongNumbers, expect
from .harness import Timings, interleave, start_table, timing_pool, verdict
from .libraries import OWN_TIMEOUT
from .step_costs import Cost, cost_of, to_one_process
from .stock_models import chosen

MOST_PEAK, MOST_TIME, ROUNDS = 0.62, 0.75, 3


def mean_square(model: Any, *inputs: Any) -> Tensor:
    return model(*inputs).square().mean()


class Case(NamedTuple):
    name: str
    library: str
    """The module without which the case is left out."""
    build: Callable[[bool], tuple[Any, Sequence[Any]]]
    """Given `quick`, makes the model, which may be a function, and its whole inputs. The seed is set before."""
    dim: Any
    """The `dim` of `shardwise.split`."""
    run: Callable[..., Tensor] = mean_square
    """Given the model and the inputs, returns the loss, or the result if the case does not train."""
    trains: bool = True
    split: Callable[[Any, Any], Any] = shardwise.split
    """The one line. Given the model and `dim`, it returns the model to run."""
    port: Callable[..., Callable[[], Tensor]] | None = None
    """Given a new model and the inputs on each rank, returns the hand port's step, which returns what `run` does."""
    tolerance: float = 1e-3


@functools.cache
def cases() -> dict[str, Case]:
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    modules = [importlib.import_module(f".{name}", __package__) for name in names if name.startswith("science_")]
    return {case.name: case for module in modules for case in module.CASES}


class Job:
    """One case's model and inputs, in one process or on a rank."""

    def __init__(self, case: Case, quick: bool, split: bool) -> None:
        torch.manual_seed(0)
        self.case, (self.model, self.inputs) = case, case.build(quick)
        self.module = self.model if isinstance(self.model, nn.Module) else nn.Module()
        if split:
            shardwise.init(device_type="cpu")
            self.model = case.split(self.model, case.dim)
        self.leaves = dict(self.module.named_parameters())
        self.leaves |= {f"input {index}": x for index, x in enumerate(self.inputs) if isinstance(x, Tensor)}

    def step(self) -> Tensor:
        for leaf in self.leaves.values():
            leaf.grad = None
        with torch.set_grad_enabled(self.case.trains):
            result = self.case.run(self.model, *self.inputs)
        if self.case.trains:
            result.backward()
        return result.detach()

    def outcome(self, result: Tensor) -> dict[str, Tensor]:
        gradients = {f"gradient of {name}": leaf.grad for name, leaf in self.leaves.items() if leaf.grad is not None}
        found = {"result": result, **gradients}
        return {name: x.full_tensor() if isinstance(x, shardwise.ShardTensor) else x for name, x in found.items()}


def expect_outcome(got: dict[str, Tensor], want: dict[str, Tensor], tolerance: float) -> None:
    """A gradient that is zero but for rounding, as that of a bias before a norm is, is held to the others' scale."""
    if got.keys() != want.keys():
        raise WrongNumbers(f"gives no {min(got.keys() ^ want.keys())}, or one process gives none")
    expect("results", [got["result"]], [want["result"]], tolerance)
    norms = {name: float(x.norm()) for name, x in want.items() if name != "result"}
    for name, norm in norms.items():
        if not (got[name] - want[name]).norm() <= tolerance * max(norm, statistics.median(norms.values())):
            raise WrongNumbers(f"gives a wrong {name}")


def in_one_process(name: str, quick: bool, rounds: int) -> tuple[Cost, dict[str, Tensor]]:
    job, wanted = Job(cases()[name], quick, split=False), {}
    return cost_of(job.step, job.module, rounds, lambda result: wanted.update(job.outcome(result))), wanted


def on_ranks(name: str, quick: bool, rounds: int, wanted: dict[str, Tensor]) -> tuple[Cost, Timings | None]:
    case = cases()[name]
    job = Job(case, quick, split=True)
    cost = cost_of(job.step, job.module, rounds, lambda x: expect_outcome(job.outcome(x), wanted, case.tolerance))
    if not case.port:
        return cost, None
    other = Job(case, quick, split=False)
    port = case.port(other.model, *other.inputs)
    expect("results, on the side of the port", [port()], [wanted["result"]], case.tolerance)
    return cost, interleave({"ours": job.step, "port": port}, rounds)


def main(quick: bool = False, models: Sequence[str] = ()) -> None:
    names, rounds = chosen(cases(), models, extra="science"), 1 if quick else ROUNDS
    header = ["Model", "Peak", "Target", "CPU time", "Target", "Wall time", "One process, s", "Collectives"]
    print_row = start_table(
        "A step of a scientific model on 2 CPU ranks: the higher rank's figure to one process's",
        [*header, "In the first step", "Sent, KiB", "Gathers", "Wall time to the port's"],
        [max(map(len, names), default=0), 4, 20, 16, 20, 16, 0, 0, 0, 0, 0, 0],
    )
    with timing_pool(1, "cpu") as alone, timing_pool(2, "cpu") as pair:
        for name in names:
            ((one, wanted),) = alone.run(in_one_process, name, quick, rounds, timeout=OWN_TIMEOUT)
            ranks, timings = zip(*pair.run(on_ranks, name, quick, rounds, wanted, timeout=OWN_TIMEOUT))
            peak, cpu_time, wall_time = to_one_process(ranks, one)
            verdicts = ("", "") if quick else (verdict(peak, MOST_PEAK), verdict(cpu_time, MOST_TIME))
            ratios = f"{peak:.2f}", verdicts[0], cpu_time, verdicts[1], wall_time
            sent = max(rank.later.sent for rank in ranks) / 1024
            messages = ranks[0].later.count, ranks[0].first.count, f"{sent:,.0f}", ranks[0].gathers
            to_port = Timings.of_slowest(timings).ratio("ours", "port") if timings[0] else ""
            print_row([name, *ratios, f"{statistics.median(one.wall_seconds):.2f}", *messages, to_port])
