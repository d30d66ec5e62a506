"""Peak memory of `load` and `save`, in pieces, at a usual size and at ten times that."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import h5py
import torch.distributed as dist
import zarr

import shardwise
from shardwise._testing import RankPool, rank_mesh

from .harness import print_table
from .memory import UNMAP_ON_FREE, peak_bytes

SHAPE, CHUNKS = (4, 2048, 2048), (1, 512, 512)
CASES = [("npy", 1), ("npy", 2), ("zarr", 1), ("h5py", 1)]


def measure(folder: Path, kind: str, dim: int, shape: tuple[int, ...]) -> tuple[float, float]:
    """What saving takes beyond the piece, and what loading takes with it."""
    mesh, path, first = rank_mesh(), folder / f"{kind}-{dim}-{shape[0]}", dist.get_rank() == 0
    x = shardwise.ones(shape, dim=dim, device_mesh=mesh)
    with ExitStack() as files:
        target = path
        if kind == "h5py":
            target = files.enter_context(h5py.File(path, "w")).create_dataset("x", shape, "f4") if first else None
        elif kind == "zarr":
            if first:
                zarr.create_array(path, shape=shape, dtype="f4", chunks=CHUNKS)
            dist.barrier()
            target = zarr.open_array(path)
        saving = peak_bytes(lambda: shardwise.save(target, x))
    dist.barrier()
    with ExitStack() as files:
        source = files.enter_context(h5py.File(path))["x"] if kind == "h5py" else target
        loading = peak_bytes(lambda: shardwise.load(source, dim, mesh))
    return saving / x.to_local().nbytes, loading / x.to_local().nbytes


def main(quick: bool) -> None:
    shapes, rows = [(SHAPE[0] * times, *SHAPE[1:]) for times in ((1,) if quick else (1, 10))], []
    with RankPool(2, device_type="cpu", env=UNMAP_ON_FREE) as pool:
        for kind, dim in CASES:
            with tempfile.TemporaryDirectory() as folder:
                pool.run(measure, Path(folder), kind, dim, (1, *CHUNKS[1:]))  # pages in the libraries
                for shape in shapes:
                    peaks = zip(*pool.run(measure, Path(folder), kind, dim, shape, timeout=600))
                    rows.append([kind, str(dim), str(shape), *(f"{max(peak):.2f}" for peak in peaks)])
    header = ["Format", "Split dim", "Shape", "Save, beyond the piece", "Load, with the piece"]
    print_table("Peak memory on the worse of 2 ranks, in pieces of float32", header, rows)
