"""Helpers for code that starts a `RankPool` or runs on one of its ranks."""

import functools
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardwise.testing._pool import (
    PRELOADED,
    SHARE_GPU,
)
from shardwise.testing._worker import (
    rank_device,
)


def preload(*modules: str) -> None:
    """Import these modules once for all ranks of all pools. Call it before the first pool starts."""
    PRELOADED.extend(modules)


def ranks_in_words() -> str:
    """Describe what this machine's pools run on, for the heading of a report."""
    count, shared = torch.cuda.device_count(), os.environ.get(SHARE_GPU)
    others = f"ranks that share them over {shared}" if count and shared else "CPU ranks with gloo"
    return f"GPUs with NCCL for meshes of up to {count}, else " * bool(count) + others


def rank_mesh(shape: int | tuple[int, ...] | None = None) -> DeviceMesh:
    """Return a mesh over all ranks of this rank's pool, with the dims "x", "y" and "z". Each shape is made once."""
    if shape is None:
        shape = dist.get_world_size()
    return _cached_mesh((shape,) if isinstance(shape, int) else tuple(shape))


@functools.cache
def _cached_mesh(shape: tuple[int, ...]) -> DeviceMesh:
    return init_device_mesh(rank_device(), shape, mesh_dim_names=tuple("xyzuvw"[: len(shape)]))
