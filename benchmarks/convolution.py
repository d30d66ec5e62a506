"""A training step of a convolutional stack, against one rank's share of it run alone; and its memory."""

import copy
import gc

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Shard

import shardwise
from shardwise import ShardTensor
from shardwise._testing import RankPool, rank_mesh
from shardwise._testing.saved import saved_bytes

from .harness import Timings, interleave, print_table, verdict
from .memory import UNMAP_ON_FREE, peak_bytes

TIME_TARGET, SAVED_TARGET, CHANNELS, WIDTH = 1.25, 1.2, 32, 256


def stack() -> nn.Module:
    layers = [(nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1), nn.GroupNorm(4, CHANNELS), nn.SiLU()) for _ in range(4)]
    return nn.Sequential(*(layer for group in layers for layer in group)).to(rank_mesh().device_type)


def field(height: int) -> ShardTensor:
    mesh = rank_mesh()
    local = torch.randn(1, CHANNELS, height // mesh.size(), WIDTH, device=mesh.device_type)
    return ShardTensor.from_local(local, mesh, [Shard(2)])


def step(model: nn.Module, x: Tensor) -> None:
    model.zero_grad()
    model(x).square().mean().backward()


def timed(height: int, rounds: int) -> Timings:
    alone, x = stack(), field(height)
    unmarked, synced, share = copy.deepcopy(alone), shardwise.sync(copy.deepcopy(alone)), x.to_local()
    variants = {
        "one rank's share alone": lambda: step(alone, share),
        "split, after sync": lambda: step(synced, x),
        "split, without sync": lambda: step(unmarked, x),
    }
    return interleave(variants, rounds)


def memory(height: int) -> tuple[int, int]:
    """This rank's bytes saved for backward, and the peak of a step. One rank alone gets a plain tensor."""
    model, x = shardwise.sync(stack()), field(height)
    given = x if rank_mesh().size() > 1 else x.to_local()
    step(model, given)
    with saved_bytes(model.parameters()) as saved:
        kept = model(given)
    del kept
    gc.collect()
    return saved.bytes, peak_bytes(lambda: step(model, given))


def main(quick: bool) -> None:
    height = 64 if quick else 512
    with RankPool(2) as pool:
        timings = Timings.of_slowest(pool.run(timed, height, 3 if quick else 30, timeout=600))
    baseline, rows = next(iter(timings.seconds)), []
    for name in timings.seconds:
        ratio = timings.ratio(name, baseline)
        target = verdict(ratio, TIME_TARGET) if "after" in name else ""
        rows.append([name, f"{timings.milliseconds(name):.0f}", f"{ratio:.2f}", target])
    title = f"Four layers of Conv2d, GroupNorm and SiLU on (1, {CHANNELS}, {height}, {WIDTH})"
    print_table(f"{title}, split by height on 2 ranks", ["Variant", "ms", "Ratio", "Target"], rows)

    found, rows = {}, []
    for ranks in (1, 2, 4):
        with RankPool(ranks, device_type="cpu", env=UNMAP_ON_FREE) as pool:
            saved, peaks = zip(*pool.run(memory, height, timeout=600))
        found[ranks] = sum(saved), max(peaks)
        ratio, share = (ours / alone for ours, alone in zip(found[ranks], found[1]))
        rows.append(
            [str(ranks), f"{ratio:.2f}", verdict(ratio, SAVED_TARGET), f"{max(peaks) / 2**20:.0f}", f"{share:.2f}"]
        )
    header = ["Ranks", "Saved on all ranks, to one process", "Target", "Peak of a rank, MiB", "To one process"]
    print_table(f"{title}: memory", header, rows)
