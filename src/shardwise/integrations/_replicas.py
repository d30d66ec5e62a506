"""This module has what all trainers share: a mesh of replicas, random state that agrees in each, and accumulation."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import get_worker_info

from shardwise._comm.backend import all_gather_object
from shardwise._comm.groups import mesh_info_of
from shardwise._errors import ShardError
from shardwise._runtime.replicas import host_states, seed_from, seed_host, set_host_states
from shardwise._runtime.start import default_mesh, init, mesh_for, sync_generators
from shardwise._runtime.sync import no_sync
from shardwise.collectives import all_gather

Ranks = int | Sequence[int] | None
"""This is the number of ranks that split a sample, or the shape of their mesh."""


class Replicas:
    """This arranges the job's ranks as a mesh with the dims "data" and "split", and makes "split" the default mesh.

    There are `count` replicas of `ranks` ranks each, and this rank belongs to replica `number`.
    """

    def __init__(self, ranks: Ranks, device_type: str) -> None:
        known = default_mesh()
        if ranks is None:
            ranks = known.shape if known is not None else dist.get_world_size() if dist.is_initialized() else 1
        shape = (ranks,) if isinstance(ranks, int) else tuple(ranks)
        names = ("split",) if len(shape) == 1 else tuple(f"split_{axis}" for axis in range(len(shape)))
        is_ours = (
            known is not None and known._get_root_mesh().mesh_dim_names == ("data", *names) and known.shape == shape
        )
        if not is_ours:
            try:
                init((-1, *shape), ("data", *names), split=names, device_type=device_type)
            except ShardError as error:
                raise ShardError(f"The job cannot be divided into replicas of ranks={ranks}. {error}") from None
        self.split = mesh_for("A trainer", None)
        self.mesh = self.split._get_root_mesh()
        self.group = self.mesh.get_group("data")
        """This process group has this rank and those at its place in the other replicas."""
        self.count, self.number, self.ranks = self.mesh.size(0), self.mesh.get_local_rank("data"), self.split.size()
        self.is_first_rank = not any(self.split.get_coordinate() or ())

    def sync_generators(self) -> None:
        """Give a replica's ranks the same random state, also in Python and numpy, which datasets draw from."""
        mesh = mesh_info_of(self.split)
        set_host_states(all_gather_object(mesh, host_states())[0])
        sync_generators(mesh)

    def concatenate(self, x: Tensor, may_differ: bool) -> Tensor:
        """Join all replicas' `x` along dim 0. It may be on the host, whatever the trainer's backend."""
        if self.count > 1:
            x = all_gather(x, 0, (self.mesh, "data"), sizes="infer" if may_differ else "equal")
        return x.clone()  # which waits for the data

    def seed_workers(self, loader: Any) -> None:
        """Seed a loader's workers by the replica. Trainers go by the rank, so a replica's would augment differently."""
        loader.in_order = True  # or else each rank takes the batch that its own workers finish first
        before = loader.worker_init_fn
        if getattr(before, "func", None) is not _start_worker:
            loader.worker_init_fn = partial(_start_worker, before, self.number)


@contextmanager
def accumulating(model: nn.Module, between_replicas: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
    """Send no gradients: neither within the replica nor, by a trainer's or DDP's own context, between replicas."""
    with no_sync(model), between_replicas():
        yield


def _start_worker(before: Callable[[int], None] | None, replica: int, worker: int) -> None:
    if before is not None:
        before(worker)
    info = get_worker_info()
    assert info is not None, "only a loader's worker calls this"
    seed_host(seed_from(info.seed, replica))
