"""Peak memory of one reshard, against the bound of its input, its output and one more piece.

A piece is the size of one rank's input. The measure is the kernel's high-water mark of resident
memory, which unlike torch's profiler also sees the buffers that gloo allocates. It needs Linux.
"""

import re
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from shardwise import ShardTensor
from shardwise._testing import RankPool, rank_mesh

from .harness import awaited, print_table

MOVES = {
    "Shard(1) to Shard(2), long runs": (Shard(1), Shard(2)),
    "Shard(1) to Shard(3), the last dim": (Shard(1), Shard(3)),
    "Shard(1) to Replicate": (Shard(1), Replicate()),
    "Partial to Shard(2)": (Partial(), Shard(2)),
    "Partial to Replicate": (Partial(), Replicate()),
}
PIECE, QUICK_PIECE = (2, 2, 4096, 1024), (2, 2, 1024, 1024)

# In pieces. Resident memory also moves with Python's own allocations.
NOISE = 0.03

# By default glibc keeps freed blocks resident, and their reuse would not show as growth.
UNMAP_ON_FREE = {"MALLOC_MMAP_THRESHOLD_": "65536"}
RESET_PEAK = Path("/proc/self/clear_refs")


def resident_bytes(statistic: str) -> int:
    match = re.search(rf"{statistic}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(match[1])


def peak_bytes(call: Callable[[], object]) -> int:
    """How far `call` raises resident memory. Call it once before, to page in code and fill caches."""
    dist.barrier()  # lets gloo's threads drop their buffers
    RESET_PEAK.write_text("5")
    before = resident_bytes("VmRSS")
    call()
    return resident_bytes("VmHWM") - before


def measure(shape: tuple[int, ...], source: Placement, target: Placement, async_op: bool) -> tuple[float, float]:
    """This rank's output and its peak with the input included, both in pieces."""
    local = torch.ones(shape)
    x = ShardTensor.from_local(local, rank_mesh(), [source])

    def reshard() -> torch.Tensor:
        return awaited(x.redistribute(placements=[target], async_op=async_op).to_local())

    return reshard().numel() / local.numel(), 1 + peak_bytes(reshard) / local.nbytes


def main(quick: bool) -> None:
    if not RESET_PEAK.exists():
        print(f"\nPeak memory: not measured, because this system has no {RESET_PEAK}.")
        return
    shape = QUICK_PIECE if quick else PIECE
    rows = []
    for size in (2,) if quick else (2, 4):
        with RankPool(size, device_type="cpu", env=UNMAP_ON_FREE) as pool:
            for name, (source, target) in MOVES.items():
                for async_op in (False, True):
                    ranks = pool.run(measure, shape, source, target, async_op)
                    output, peak = max(ranks, key=lambda rank: rank[1] - rank[0])
                    extra = peak - 1 - output
                    figures = [f"{value:z.2f}" for value in (output, peak, extra)]
                    met = "met" if extra <= 1 + NOISE else "MISSED"
                    rows.append([name, str(size), "async" if async_op else "sync", *figures, met])
    print_table(
        f"Peak memory of one eager reshard on the worst rank, in pieces of {shape} float32",
        ["Move", "Ranks", "Mode", "Output", "Peak", "Beyond input and output", "At most 1"],
        rows,
    )
