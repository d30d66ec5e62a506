"""Peak memory of `load` and `save`, in pieces, at a usual size and at ten times that."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import h5py
import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import zarr
from torch import Tensor
from torch.distributed.tensor import Shard, distribute_tensor

import shardwise
from tests.helpers.ranks import rank_mesh

from .checks import expect, ramp
from .harness import print_table
from .libraries import DTENSOR, LIBRARIES, PHYSICSNEMO, SHARDWISE, Failure, pools, wrapper
from .memory import UNMAP_ON_FREE, peak_bytes

SHAPE, CHUNKS = (4, 2048, 2048), (1, 512, 512)

Store = tuple[Callable[[], object], Callable[[], Tensor]]
"""How to save a tensor, and how to load it again."""


def npy(path: Path, x: Tensor, dim: int) -> Store:
    return lambda: shardwise.save(path, x), lambda: shardwise.load(path, dim, x.device_mesh)


def in_zarr(path: Path, x: Tensor, dim: int) -> Store:
    array = _zarr_array(path, x)
    return lambda: shardwise.save(array, x), lambda: shardwise.load(array, dim, x.device_mesh)


def in_h5py(path: Path, x: Tensor, dim: int) -> Store:
    def save() -> None:
        with ExitStack() as opened:
            file = opened.enter_context(h5py.File(path, "w")) if dist.get_rank() == 0 else None
            shardwise.save(None if file is None else file.create_dataset("x", x.shape, "f4"), x)

    def load() -> Tensor:
        with h5py.File(path) as file:
            return shardwise.load(file["x"], dim, x.device_mesh)

    return save, load


def npy_by_gathering(path: Path, x: Tensor, dim: int) -> Store:
    """DTensor has no reader or writer of arrays. Each rank cuts its piece from a memory map."""

    def save() -> None:
        whole = x.full_tensor()
        if dist.get_rank() == 0:
            np.save(path, whole.cpu().numpy())

    def load() -> Tensor:
        whole = torch.from_numpy(np.load(path, mmap_mode="c"))
        return distribute_tensor(whole, x.device_mesh, [Shard(dim)], src_data_rank=None)

    return save, load


def in_checkpoint(path: Path, x: Tensor, dim: int) -> Store:
    def load() -> Tensor:
        state = {"x": torch.empty_like(x)}
        checkpoint.load(state, checkpoint_id=path)
        return state["x"]

    return lambda: checkpoint.save({"x": x}, checkpoint_id=path), load


def by_zarr_reader(path: Path, x: Tensor, dim: int) -> Store:
    """PhysicsNeMo's reader splits dim 0 only, and it has no writer of split tensors."""
    from physicsnemo.datapipes import Dataset, ZarrReader

    array, mesh = _zarr_array(path, x), x.device_mesh

    def save() -> None:
        whole = x.full_tensor()
        if dist.get_rank() == 0:
            array[:] = whole.cpu().numpy()

    def load() -> Tensor:
        reader = ZarrReader(path, domain_parallel={"placements": {"x": "shard"}}, device_mesh=mesh)
        sample, _ = Dataset(reader, device=x.device)[0]
        return sample["x"]

    return save, load


def _zarr_array(path: Path, x: Tensor) -> zarr.Array:
    sample = path / "sample.zarr"
    if dist.get_rank() == 0:
        zarr.create_group(sample).create_array("x", shape=tuple(x.shape), dtype="f4", chunks=CHUNKS)
    dist.barrier()
    return zarr.open_array(sample / "x")


CASES = [
    (SHARDWISE, ".npy", npy, 1),
    (SHARDWISE, ".npy", npy, 2),
    (SHARDWISE, "zarr", in_zarr, 1),
    (SHARDWISE, "h5py", in_h5py, 1),
    (DTENSOR, ".npy, saved by gathering", npy_by_gathering, 1),
    (DTENSOR, "distributed checkpoint", in_checkpoint, 1),
    (PHYSICSNEMO, "zarr, saved by gathering", by_zarr_reader, 0),
]


def measure(path: Path, library: str, store: Callable[..., Store], dim: int, shape: tuple[int, ...]) -> list[float]:
    """What saving takes beyond the piece, and what loading takes with it."""
    local, loaded = ramp(shape, Shard(dim)), []
    save, load = store(path, wrapper(library)(local, rank_mesh(), Shard(dim)), dim)
    peaks = peak_bytes(save), peak_bytes(lambda: loaded.append(load()))
    expect("values", [loaded[0].to_local()], [local])
    return [peak / local.nbytes for peak in peaks]


def main(quick: bool) -> None:
    warm_up, rows = (2, *CHUNKS[1:]), []
    with pools(2, UNMAP_ON_FREE) as run:
        for library, name, store, dim in (case for case in CASES if case[0] in LIBRARIES):
            for shape in [warm_up, SHAPE] + ([] if quick else [(10 * SHAPE[0], *SHAPE[1:])]):
                with tempfile.TemporaryDirectory() as folder:
                    ranks = run(library, measure, Path(folder, "x.npy"), library, store, dim, shape)
                if isinstance(ranks, Failure):
                    rows.append([library, name, str(dim), str(shape), ranks.reason, ""])
                    break
                if shape != warm_up:
                    rows.append([library, name, str(dim), str(shape), *(f"{max(peak):.2f}" for peak in zip(*ranks))])
    header = ["Library", "Format", "Split dim", "Shape", "Save, beyond the piece", "Load, with the piece"]
    print_table("Peak memory on the worse of 2 ranks, in pieces of float32", header, rows)
