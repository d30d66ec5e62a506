"""A training step of a convolutional stack, against one rank's share of it run alone; and its memory."""

import functools
import gc
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Replicate, Shard

from tests.helpers.ranks import rank_mesh
from tests.helpers.saved import saved_bytes

from .checks import expect, own_part
from .comparison import Figure, Headlines, Step, Variant, compare
from .harness import print_table, rank_counts, verdict
from .libraries import DTENSOR, PEERS, PHYSICSNEMO, PLAIN, SHARDWISE, Failure, pools, prepared, reduced, wrapper
from .memory import UNMAP_ON_FREE, peak_bytes

SUBJECT = "shardwise, after sync"
TIME_TARGET, SAVED_TARGET, CHANNELS, WIDTH = 1.15, 1.2, 32, 256


@dataclass(frozen=True)
class Way:
    library: str
    dim: int = 2
    gather: bool = False
    prepare: bool = True


WAYS = {
    "one rank's share alone": Way(PLAIN),
    SUBJECT: Way(SHARDWISE),
    "shardwise, without sync": Way(SHARDWISE, prepare=False),
    "DTensor": Way(DTENSOR),
    "DTensor, split by width": Way(DTENSOR, dim=3),
    "DTensor, gathered first": Way(DTENSOR, gather=True),
    "PhysicsNeMo": Way(PHYSICSNEMO),
}


def operands(height: int) -> tuple[nn.Module, Tensor]:
    """The stack and the whole field."""
    torch.manual_seed(0)
    layers = [(nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1), nn.GroupNorm(4, CHANNELS), nn.SiLU()) for _ in range(4)]
    model, device = nn.Sequential(*(layer for group in layers for layer in group)), rank_mesh().device_type
    return model.to(device), torch.randn(1, CHANNELS, height, WIDTH, device=device)


def split(height: int, way: Way) -> tuple[nn.Module, Tensor]:
    model, whole = operands(height)
    if way.gather:
        model.register_forward_pre_hook(lambda _, args: args[0].redistribute(placements=[Replicate()]))
    x = wrapper(way.library)(own_part(whole, way.dim).clone(), rank_mesh(), Shard(way.dim))
    return (prepared(way.library, model) if way.prepare else model), x


def step(model: nn.Module, x: Tensor) -> list[Tensor]:
    model.zero_grad()
    model(x).square().mean().backward()
    return [reduced(weight.grad) for weight in model.parameters()]


@functools.cache
def in_one_process(height: int) -> tuple[Tensor, list[Tensor]]:
    model, whole = operands(height)
    return model(whole).detach(), step(model, whole)


def build(height: int, way: Way) -> Step:
    model, x = split(height, way)
    if way.library != PLAIN:
        # TF32 rounds coarsely enough to hide a wrong row.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            result, gradients = in_one_process(height)
            expect("values", [model(x).full_tensor()], [result], 1e-3)
            expect("gradients", step(model, x), gradients, 1e-3)
    return lambda: step(model, x)


def saved(height: int, way: Way) -> int:
    model, x = split(height, way)
    with saved_bytes(model.parameters()) as counted:
        kept = model(x)
    del kept
    return counted.bytes


def peak(height: int, way: Way) -> int:
    model, x = split(height, way)
    step(model, x)
    gc.collect()
    return peak_bytes(lambda: step(model, x))


def memory_rows(height: int, peers: list[str], quick: bool) -> list[list[str]]:
    """The peers run on 2 ranks only. What they save is inside their own wrappers, and is not counted."""
    rows, alone = [], {}
    for ranks in rank_counts(1, 2) if quick else rank_counts(1, 2, 4):
        with pools(ranks, UNMAP_ON_FREE) as run:
            for name in ["one process"] if ranks == 1 else [SUBJECT, *(peers if ranks == 2 else ())]:
                way = WAYS.get(name, Way(PLAIN))
                peaks = run(way.library, peak, height, way)
                if isinstance(peaks, Failure):
                    rows.append([name, str(ranks), "", "", "", peaks.reason])
                    continue
                share = max(peaks) / alone.setdefault("peak", max(peaks))
                row = [name, str(ranks), f"{max(peaks) / 2**20:.0f}", f"{share:.2f}", "", ""]
                if way.library not in PEERS:
                    total = sum(run(way.library, saved, height, way))
                    ratio = total / alone.setdefault("saved", total)
                    row[4:] = f"{ratio:.2f}", verdict(ratio, SAVED_TARGET) if ranks > 1 else ""
                rows.append(row)
    return rows


def main(quick: bool) -> Headlines:
    height = 64 if quick else 512
    variants = [
        Variant(name, way.library, functools.partial(build, height, way))
        for name, way in WAYS.items()
        if way.library in (PLAIN, SHARDWISE, *PEERS)
    ]
    with pools() as run:
        found = compare(run, variants, 3 if quick else 30)
    title = f"Four layers of Conv2d, GroupNorm and SiLU on (1, {CHANNELS}, {height}, {WIDTH})"
    found.show(f"{title}, split by height on 2 ranks", SUBJECT, None if quick else TIME_TARGET)

    right = [v.name for v, result in found.results.items() if v.library in PEERS and isinstance(result, Figure)]
    header = [
        "Variant",
        "Ranks",
        "Peak of a rank, MiB",
        "To one process",
        "Saved on all ranks, to one process",
        "Target",
    ]
    print_table(f"{title}: memory", header, memory_rows(height, right, quick))
    return {"Conv stack, to one rank's share": found.headline(SUBJECT)}
