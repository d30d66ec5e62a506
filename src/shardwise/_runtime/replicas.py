"""Data-parallel replicas and their random generators.

The ranks of one replica split a sample between them, so they must draw the same numbers on the host. Different replicas
train on different samples.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import get_worker_info

from shardwise._comm.groups import mesh_info_of


class Replica(NamedTuple):
    """The number of this rank's replica, and how many replicas there are."""

    number: int
    total: int

    @staticmethod
    def of(split: DeviceMesh, data: DeviceMesh | None = None) -> "Replica":
        """Return this rank's replica along `data`, by default along the dims that `split` lacks of its root mesh."""
        mesh = mesh_info_of(split._get_root_mesh() if data is None else data)
        axes = replica_axes(split) if data is None else mesh.axes
        return Replica(mesh.index(axes), mesh.count(axes))


def replica_axes(split: DeviceMesh) -> tuple[int, ...]:
    """Return the dims of the root mesh that `split` does not span. `split` may be a slice, also a flattened one."""
    mesh, splitting = mesh_info_of(split._get_root_mesh()), set(mesh_info_of(split).ranks)
    return tuple(axis for axis in mesh.axes if len(splitting.intersection(map(mesh.rank_at, mesh.along([axis])))) == 1)


def seed_from(*numbers: int) -> int:
    """Mix any integers into one seed."""
    return int(np.random.SeedSequence([number % (1 << 64) for number in numbers]).generate_state(1)[0])


def seed_host(seed: int) -> None:
    """Seed the generators that datasets draw from. A GPU's generator is left alone."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


class HostStates(NamedTuple):
    """The states of the random generators on the host."""

    torch: Tensor
    python: tuple[Any, ...]
    numpy: dict[str, Any]


def host_states() -> HostStates:
    return HostStates(torch.get_rng_state(), random.getstate(), np.random.get_state())


def set_host_states(states: HostStates) -> None:
    torch.set_rng_state(states.torch)
    random.setstate(states.python)
    np.random.set_state(states.numpy)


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
