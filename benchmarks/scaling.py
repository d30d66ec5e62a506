"""Peak memory of activations against ranks, for unmodified models after `shardwise.split`.

python -m benchmarks.scaling [NAME ...] [--chart FILE.svg] picks models, and draws them.
"""

import argparse
import warnings
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import shardwise
from shardwise._tools.memory_tracker import STATE
from shardwise.testing._pool import RankPool
from tests.helpers.activations import dropping_gradients
from tests.helpers.saved import allocator_peak

from .checks import WrongNumbers
from .harness import print_table
from .scaling_models import FAMILIES, Case
from .summary import INK

TARGET_ON_TWO, TARGET_ON_MANY, MANY = 0.6, 20, 32
CHARTED_RANKS = 2, 4, 8, 16, MANY


class Measured(NamedTuple):
    peak: float
    """To one process's."""
    error: float
    """Of the weights' gradients, relative."""
    warnings: list[str]


def _step(case: Case) -> tuple[Tensor, Tensor]:
    loss = case.loss(case.inputs)
    grads = torch.autograd.grad(loss, [w for w in case.model.parameters() if w.requires_grad], allow_unused=True)
    return shardwise.full(loss.detach()), torch.cat([grad.flatten() for grad in grads if grad is not None])


def _backward(case: Case, inputs: dict[str, Any]) -> None:
    """The weights' gradients are dropped as soon as they are made, so that only activations count."""
    with dropping_gradients(case.model.parameters()):
        case.loss(inputs).backward()


def measure(name: str) -> Measured:
    """On each of two ranks, at the small size."""
    shardwise.init()
    torch.manual_seed(0)
    case = FAMILIES[name].build(False)
    wanted, plain_peak = _step(case), allocator_peak(lambda: _backward(case, case.inputs))
    shardwise.split(case.model, case.dim)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        found = _step(case)
    errors = [float((ours - theirs).norm() / theirs.norm()) for ours, theirs in zip(found, wanted, strict=True)]
    if not max(errors) <= 2e-3:
        raise WrongNumbers(f"{name} is off by {errors[0]:.1e} in its loss, and by {errors[1]:.1e} in its gradients")
    ours = [str(w.message) for w in seen if w.category in (shardwise.GatherWarning, shardwise.ScalingWarning)]
    return Measured(allocator_peak(lambda: _backward(case, case.inputs)) / plain_peak, errors[1], ours)


def plans(name: str, counts: Sequence[int]) -> dict[int, Any]:
    """At the real size. One rank runs the model as it comes."""
    FAMILIES[name].build(False)  # some libraries compute as they are imported
    with torch.device("meta"):
        case = FAMILIES[name].build(True)
    if not case.reads_buffers:
        case.model.to("meta")
    step = partial(_backward, case)
    found = {1: shardwise.plan(step, case.inputs, ranks=1)}
    shardwise.split(case.model, case.dim)
    return found | {count: shardwise.plan(step, case.inputs, ranks=count) for count in counts}


def _activations(plan: Any) -> int:
    """Without the weights, and the inputs as the host has them."""
    ranks = plan.ranks.values()
    return max(
        sum(held.bytes for held in rank.memory if held.module not in (STATE.module, "(inputs)")) for rank in ranks
    )


def planned(name: str, counts: Sequence[int]) -> dict[int, int]:
    return {count: _activations(plan) for count, plan in plans(name, counts).items()}


def draw(peaks: dict[str, dict[int, int]], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    inked = dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), INK)
    with matplotlib.rc_context(inked | {"svg.fonttype": "none", "font.sans-serif": "DejaVu Sans", "svg.hashsalt": "-"}):
        figure = Figure(figsize=(7.5, 4.8), layout="constrained")
        axes, colours = figure.subplots(), matplotlib.colormaps["tab20"].colors
        ranks = [1, *CHARTED_RANKS]
        axes.loglog(ranks, [1 / n for n in ranks], "--", color=INK, linewidth=1, label="ideal", base=2)
        for (name, found), colour in zip(peaks.items(), cycle((*colours[::2], *colours[1::2]))):
            axes.plot(list(found), [peak / found[1] for peak in found.values()], ".-", color=colour, label=name)
        axes.set_xticks(ranks, map(str, ranks))
        axes.set_yticks([1 / n for n in ranks], ["1", *(f"1/{n}" for n in ranks[1:])])
        axes.set(xlabel="Ranks", ylabel="Planned peak of activations on a rank,\nto one process's")
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside right upper", frameon=False, fontsize=9)
        figure.savefig(path, transparent=True, metadata={"Date": None})


def main(quick: bool, names: Sequence[str] = (), chart: Path | None = None) -> None:
    rows, peaks, heard = [], {}, []
    for name in names or (["Mistral"] if quick else FAMILIES):
        if missing := [library for library in FAMILIES[name].libraries.split() if not find_spec(library)]:
            print(f"\n{name} is left out, for want of {' and '.join(missing)}. See docs/benchmarks.md.")
            continue
        with RankPool(2, device_type="cpu") as pool:
            small = max(pool.run(measure, name, timeout=900))
        with RankPool(1, device_type="cpu") as pool:
            (peaks[name],) = pool.run(planned, name, CHARTED_RANKS if chart else [MANY], timeout=1800)
        one, gain = peaks[name][1], peaks[name][1] / peaks[name][MANY]
        figures = f"{small.peak:.2f}" + ", missed" * (small.peak > TARGET_ON_TWO), f"{small.error:.0e}"
        real = FAMILIES[name].build.__doc__, f"{one / 2**30:,.0f}", f"{gain:.1f}" + ", missed" * (gain < TARGET_ON_MANY)
        rows.append([name, *figures, *real])
        heard += [f"{name}: {message}" for message in small.warnings]
    header = ["Model", "Peak on 2 ranks", "Gradients' error", "Real size", "One process, GiB", f"Times less on {MANY}"]
    print_table("Peak memory of activations after shardwise.split", header, rows)
    print(*heard, sep="\n")
    if chart:
        draw(peaks, chart)


if __name__ == "__main__":
    from benchmarks import scaling  # so that the ranks can import what they are to run

    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(FAMILIES))
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in FAMILIES]:
        parser.error(f"no model is called {unknown[0]!r}; choose from {', '.join(FAMILIES)}")
    scaling.main(False, options.names, options.chart)
