"""Replicas: the ranks of one split a sample between them, and different replicas train on different samples."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import get_worker_info

from shardwise._comm.groups import mesh_info_of


class Replica(NamedTuple):
    """This rank's."""

    number: int
    total: int

    @staticmethod
    def of(split: DeviceMesh, data: DeviceMesh | None = None) -> "Replica":
        """Replicas lie along `data`, by default along all other dims of the mesh that `split` is a slice of."""
        mesh = mesh_info_of(split._get_root_mesh() if data is None else data)
        axes = replica_axes(split) if data is None else mesh.axes
        return Replica(mesh.index(axes), mesh.count(axes))


def replica_axes(split: DeviceMesh) -> tuple[int, ...]:
    """The dims of the whole mesh that `split` does not span. It may be a slice of that mesh, also a flattened one."""
    mesh, splitting = mesh_info_of(split._get_root_mesh()), set(mesh_info_of(split).ranks)
    return tuple(axis for axis in mesh.axes if len(splitting.intersection(map(mesh.rank_at, mesh.along([axis])))) == 1)


def seed_from(*numbers: int) -> int:
    return int(np.random.SeedSequence([number % (1 << 64) for number in numbers]).generate_state(1)[0])


def seed_host(seed: int) -> None:
    """The generators that datasets draw from. A GPU's is left alone."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def host_states() -> tuple[torch.Tensor, tuple, tuple]:
    return torch.get_rng_state(), random.getstate(), np.random.get_state()  # type: ignore[return-value]


def set_host_states(states: tuple[torch.Tensor, tuple, tuple]) -> None:
    torch.set_rng_state(states[0])
    random.setstate(states[1])
    np.random.set_state(states[2])


@contextmanager
def host_states_kept() -> Iterator[None]:
    states = host_states()
    try:
        yield
    finally:
        set_host_states(states)


def show_dataset(dataset: Any) -> None:
    """Make `get_worker_info().dataset` the user's dataset, in a worker that iterates over a wrapper round it.

    That attribute is how a `worker_init_fn` gives each worker its part of a stream. Torch's worker does not read it.
    """
    object.__setattr__(get_worker_info(), "dataset", dataset)
