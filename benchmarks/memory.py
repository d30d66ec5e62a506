"""Peak memory of one reshard, against the bound of its input, its output and one more piece.

A piece is the size of one rank's input. On the CPU the measure is the kernel's high-water mark of resident memory,
which unlike torch's profiler also sees the buffers that gloo allocates, and needs Linux. On GPUs it is the peak of
torch's allocator.
"""

import re
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from tests.helpers.ranks import rank_mesh

from .checks import expect, ramp
from .harness import DEVICE_TYPE, awaited, print_table, rank_counts
from .libraries import LIBRARIES, SHARDWISE, Failure, pools, wrapper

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
    """How far `call` raises the memory of this rank's device. Call it once before, to page in code and fill caches."""
    dist.barrier()  # lets the backend drop its buffers
    if rank_mesh().device_type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["active_bytes.all.current"]
        call()
        # Unlike the allocated bytes, these include freed blocks that another stream still uses.
        return torch.cuda.memory_stats()["active_bytes.all.peak"] - before
    RESET_PEAK.write_text("5")
    before = resident_bytes("VmRSS")
    call()
    return resident_bytes("VmHWM") - before


def measure(library: str, piece: tuple[int, ...], source: Placement, target: Placement, async_op: bool) -> float:
    """This rank's peak beyond its input and its output, in pieces."""
    mesh = rank_mesh()
    whole = [n * mesh.size() if source.is_shard(dim) else n for dim, n in enumerate(piece)]
    terms = range(1, mesh.size() + 1) if source.is_partial() else None
    local = ramp(whole, source).mul_(terms[mesh.get_rank()] if terms else 1)
    x = wrapper(library)(local, mesh, source)

    def reshard() -> torch.Tensor:
        return awaited(x.redistribute(placements=[target], async_op=async_op).to_local())

    result = reshard()
    expect("values", [result], [ramp(whole, target).mul_(sum(terms) if terms else 1)])
    output = result.numel() / local.numel()
    del result
    return peak_bytes(reshard) / local.nbytes - output


def main(quick: bool) -> None:
    if DEVICE_TYPE == "cpu" and not RESET_PEAK.exists():
        print(f"\nPeak memory: not measured, because this system has no {RESET_PEAK}.")
        return
    piece = QUICK_PIECE if quick else PIECE
    for size in (2,) if quick else rank_counts(2, 4):
        # The peers' new interpreters would take minutes more on 4 ranks.
        libraries, rows = LIBRARIES if size == 2 else (SHARDWISE,), []
        with pools(size, UNMAP_ON_FREE) as run:
            for name, move in MOVES.items():
                for async_op in (False, True):
                    found = [run(library, measure, library, piece, *move, async_op) for library in libraries]
                    cells = [ranks.reason if isinstance(ranks, Failure) else f"{max(ranks):z.2f}" for ranks in found]
                    met = "met" if max(found[0]) <= 1 + NOISE else "MISSED"
                    rows.append([name, "async" if async_op else "sync", cells[0], met, *cells[1:]])
        print_table(
            f"Peak memory of one eager reshard beyond its input and output, on the worst of {size} ranks, "
            f"in pieces of {piece} float32",
            ["Move", "Mode", SHARDWISE, "At most 1", *libraries[1:]],
            rows,
        )
