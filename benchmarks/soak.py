"""A long training run whose length and split change at every step. Memory and compilations must level off.

Caches fill, and graphs for empty and one-row pieces compile, during the first part of the run. The rest is judged.
"""

import argparse
import ctypes
import gc
import random
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import DeviceMesh

import shardwise
from shardwise.testing._pool import RankPool
from tests.helpers.ranks import rank_mesh

from .harness import describe_machine, print_table
from .memory import RESET_PEAK, resident_bytes

STEPS, QUICK_STEPS = 5000, 500
LENGTHS, QUICK_LENGTHS = range(16, 200), range(8, 11)
"""A full run meets more splits than any cache holds. A quick one has no time to fill them, so it repeats a few."""
SAMPLES, WARM_SAMPLES = 10, 4
WIDTH, HEADS = 8, 2

# Over the 3,000 judged steps of a full run, these catch a leak of 1 KiB, or of one object, a step.
GROWTH_MIB, GROWTH_OBJECTS = 2.0, 2000
WEIGHT_ERROR = 1e-6


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv1d(2, WIDTH, 5, padding=2), nn.GroupNorm(2, WIDTH)
        self.qkv, self.head = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, 2)

    def forward(self, signal: Tensor, target: Tensor) -> Tensor:
        x = F.silu(self.norm(self.conv(signal))).transpose(1, 2)
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).unbind()
        x = x + F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return F.mse_loss(self.head(x).transpose(1, 2), target)


class Sample(NamedTuple):
    step: int
    loss: float
    mib: float
    objects: int
    compilations: int


class Run(NamedTuple):
    samples: list[Sample]
    weights: Tensor
    seconds: float


def batches(steps: int, lengths: range, mesh: DeviceMesh | None) -> Iterator[Sequence[Tensor]]:
    """A signal and its running mean. Of every 50 splits, one has an empty piece and one a piece of one row."""
    rng, values = random.Random(0), torch.Generator().manual_seed(0)
    for step in range(steps):
        length = rng.choice(lengths)
        cut = {10: 0, 20: length - 1}.get(step % 50, rng.randint(2, length - 2))
        signal = torch.randn(2, 2, length, generator=values, dtype=torch.float64)
        batch = signal, F.avg_pool1d(signal, 5, 1, 2)
        yield shardwise.shard(batch, 2, device_mesh=mesh, sizes=(cut, length - cut)) if mesh else batch


def footprint() -> tuple[float, int]:
    """Resident MiB once the allocator has returned what is free, and the number of Python objects."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return resident_bytes("VmRSS") / 2**20, len(gc.get_objects())


def train(mode: str, steps: int, lengths: range) -> Run:
    torch.manual_seed(0)
    # In float64, so that rounding does not part the runs over thousands of updates.
    model, counter = Model().double(), CompileCounterWithBackend("inductor")
    forward = torch.compile(model, backend=counter, fullgraph=True) if mode == "compiled" else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    samples, began = [], time.perf_counter()
    for step, batch in enumerate(batches(steps, lengths, None if mode == "plain" else rank_mesh()), 1):
        optimizer.zero_grad()
        loss = forward(*batch)
        loss.backward()
        optimizer.step()
        if step % (steps // SAMPLES) == 0:
            samples.append(Sample(step, loss.item(), *footprint(), counter.frame_count))
    return Run(samples, nn.utils.parameters_to_vector(model.parameters()).detach(), time.perf_counter() - began)


def growth(runs: Sequence[Run], measure: str) -> float:
    """On the worst rank, from the end of the warm-up to the end."""
    return max(getattr(run.samples[-1], measure) - getattr(run.samples[WARM_SAMPLES - 1], measure) for run in runs)


def report(mode: str, runs: Sequence[Run], plain: Run) -> bool:
    """Print the ranks' runs, and return whether they are flat and right."""
    rows = [
        [
            str(alone.step),
            f"{ranks[0].loss:.6f}",
            f"{alone.loss:.6f}",
            ", ".join(f"{rank.mib:.1f}" for rank in ranks),
            ", ".join(str(rank.objects) for rank in ranks),
            ", ".join(str(rank.compilations) for rank in ranks),
        ]
        for alone, *ranks in zip(plain.samples, *(run.samples for run in runs))
    ]
    header = ["Step", "Loss", "In one process", "Resident MiB", "Python objects", "Compilations"]
    print_table(f"Soak, {mode}, on {len(runs)} ranks: {runs[0].seconds:.0f} s", header, rows)
    error = (torch.stack([run.weights for run in runs]) - plain.weights).abs().max().item()
    checks = [
        ("Growth of resident MiB", growth(runs, "mib"), GROWTH_MIB),
        ("Growth of Python objects", growth(runs, "objects"), GROWTH_OBJECTS),
        ("New compilations", growth(runs, "compilations"), 0),
        ("Largest error of a final weight", error, WEIGHT_ERROR),
    ]
    print_table(
        f"After step {plain.samples[WARM_SAMPLES - 1].step}, on the worst rank",
        ["Measure", "Value", "At most", ""],
        [[name, f"{value:.4g}", f"{limit:g}", "met" if value <= limit else "MISSED"] for name, value, limit in checks],
    )
    return all(value <= limit for _, value, limit in checks)


def main(quick: bool) -> None:
    if not RESET_PEAK.exists():
        print(f"\nSoak: not run, because this system has no {RESET_PEAK}.")
        return
    setting = (QUICK_STEPS, QUICK_LENGTHS) if quick else (STEPS, LENGTHS)
    with RankPool(1, device_type="cpu") as pool:
        (plain,) = pool.run(train, "plain", *setting, timeout=None)
    missed = []
    for mode in ("eager", "compiled"):
        with RankPool(2, device_type="cpu") as pool:
            if not report(mode, pool.run(train, mode, *setting, timeout=None), plain):
                missed.append(mode)
    if missed:
        raise SystemExit(f"The soak missed a limit: {', '.join(missed)}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--quick", action="store_true", help=f"{QUICK_STEPS} steps over a few lengths: a smoke run")
    print(describe_machine(), flush=True)
    main(parser.parse_args().quick)
