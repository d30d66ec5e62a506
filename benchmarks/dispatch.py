"""The overhead of small eager ops, with and without a cached plan, and the memory of the plan caches."""

import gc
import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from shardwise import ShardTensor
from shardwise._testing import RankPool, rank_mesh

from .harness import Timings, interleave, print_table, verdict
from .memory import resident_bytes

TARGET, WIDTH, LENGTHS = 0.7, 16, 10_000


def chain(x: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    return F.gelu(F.linear(x + y, weight)).transpose(0, 1).softmax(-1)


def operands(kind: str, rows: int, grad: bool) -> tuple[Tensor, Tensor]:
    """DTensor takes no plain weight, so it gets a replicated one."""
    mesh = rank_mesh()
    x, weight = (torch.randn(shape, device=mesh.device_type) for shape in ((2, rows, WIDTH), (WIDTH, WIDTH)))
    if kind == "shardwise":
        x = ShardTensor.from_local(x, mesh, [Shard(1)], "chunk", (2, rows * mesh.size(), WIDTH))
    elif kind == "DTensor":
        x, weight = DTensor.from_local(x, mesh, [Shard(1)]), DTensor.from_local(weight, mesh, [Replicate()])
    return x.requires_grad_(grad), weight


def step_of(kind: str, rows: int, backward: bool) -> Callable[[], object]:
    """The weight is frozen, so that no variant communicates and only the overhead is left."""
    (x, weight), (y, _) = (operands(kind, rows, backward) for _ in "xy")
    if not backward:
        return lambda: chain(x, y, weight)
    upstream = torch.ones_like(x).transpose(0, 1).contiguous()
    return lambda: torch.autograd.grad(chain(x, y, weight), (x, y), upstream)


KINDS = ("plain", "DTensor", "shardwise")


def cached(backward: bool, rounds: int) -> Timings:
    return interleave({kind: step_of(kind, 8, backward) for kind in KINDS}, rounds, calls=100)


def unplanned(backward: bool, rounds: int) -> Timings:
    """Every call has a length that no call had before."""
    lengths = range(9 + backward, 11 + backward + 2 * rounds, 2)
    steps = {kind: iter([step_of(kind, rows, backward) for rows in lengths]) for kind in KINDS}
    return interleave({kind: lambda kind=kind: next(steps[kind])() for kind in KINDS}, rounds)


def growth(lengths: int) -> list[int]:
    """Resident bytes after each fifth of the lengths. The pieces are tiny, so that only the caches can grow."""
    mesh, found = rank_mesh(), []
    weight, count = torch.randn(WIDTH, WIDTH, device=mesh.device_type), itertools.count(2)
    for _ in range(5):
        for length in itertools.islice(count, lengths // 5):
            sizes = (length // 100 + 1, length % 100 + 1)
            local = torch.randn(2, sizes[mesh.get_local_rank()], WIDTH, device=mesh.device_type)
            x = ShardTensor.from_local(local, mesh, [Shard(1)], sizes)
            chain(x, x, weight).redistribute(placements=[Shard(2)])
        gc.collect()
        found.append(resident_bytes("VmRSS"))
    return found


def main(quick: bool) -> None:
    rounds, rows = 5 if quick else 40, []
    with RankPool(2) as pool:
        for measure, plans in ((cached, "cached"), (unplanned, "first call")):
            for backward in (False, True):
                timings = Timings.of_slowest(pool.run(measure, backward, rounds, timeout=600))
                ratio = timings.ratio("shardwise", "DTensor")
                times = [f"{1e3 * timings.milliseconds(kind):.0f}" for kind in KINDS]
                target = verdict(ratio, TARGET) if measure is cached else ""
                rows.append([plans, "with backward" if backward else "forward", *times, f"{ratio:.2f}", target])
        print_table(
            f"Add, linear, gelu, transpose and softmax on (2, 8, {WIDTH}) a rank, in microseconds",
            ["Plans", "Pass", *KINDS, "To DTensor", "Target"],
            rows,
        )
        lengths = LENGTHS // 10 if quick else LENGTHS
        sizes = pool.run(growth, lengths, timeout=600)[0]
    print_table(
        "Resident memory of one rank, as that chain and a reshard meet new splits",
        ["Splits seen", "MiB"],
        [[f"{(i + 1) * lengths // 5:,}", f"{size / 2**20:.1f}"] for i, size in enumerate(sizes)],
    )
