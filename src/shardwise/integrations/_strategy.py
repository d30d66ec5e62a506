"""This module has what the strategies for Lightning's Trainer and for Fabric share."""

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from shardwise._errors import ShardError
from shardwise._tensor.conversions import full
from shardwise._tensor.placements import Dim
from shardwise.integrations._replicas import Ranks, Replicas

if TYPE_CHECKING:
    from lightning.fabric.strategies import ParallelStrategy as _Strategy
else:  # the Trainer's strategies and Fabric's have no base class in common
    _Strategy = object


class ReplicaStrategy(_Strategy):
    """This mixin makes a Lightning strategy's samplers and reductions count replicas. It must be the first base."""

    root_device: Any
    _replicas: Replicas

    def __init__(self, *args: Any, dim: Dim, ranks: Ranks = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._dim, self._ranks = dim, ranks

    def setup_environment(self) -> None:
        super().setup_environment()
        self._replicas = Replicas(self._ranks, self.root_device.type)
        self._replicas.sync_generators()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self._replicas.count, "rank": self._replicas.number}

    def process_dataloader(self, dataloader: Any) -> Any:
        if isinstance(dataloader, DataLoader):
            self._replicas.seed_workers(dataloader)
        return dataloader

    def _refuse_unshared_stream(self, dataloader: Any, if_shared: str) -> None:
        """Refuse an IterableDataset on several replicas, since Lightning shares samples out only by a sampler."""
        is_stream = isinstance(dataloader, DataLoader) and isinstance(dataloader.dataset, IterableDataset)
        if is_stream and self._replicas.count > 1:
            raise ShardError(
                f"Lightning would give all {self._replicas.count} replicas the whole of this IterableDataset, so each "
                "sample would count that many times. Use shardwise.DataLoader, which shares a stream out. If the "
                f"dataset gives each replica its own samples already, {if_shared}."
            )

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return super().all_gather(full(tensor), self._group_for(group), sync_grads)

    def _group_for(self, group: Any) -> Any:
        return self._replicas.group if group is None or group is dist.group.WORLD else group

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Let every rank vote, since the ranks of one replica might otherwise part ways."""
        votes = torch.tensor(int(decision), device=self.root_device)
        dist.all_reduce(votes)
        return bool(votes == dist.get_world_size() if all else votes)
