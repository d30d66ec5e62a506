"""Which samples a replica gets, and the random numbers that go into them.

A step takes the next `batch_size` samples for each replica, dealt out in turn as by torch's DistributedSampler. The
host's generators are seeded for each sample, so an augmentation is the same on all ranks of a replica, for any number
of workers, and after a resume.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import count, cycle, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, get_worker_info

from shardwise._api.dims import Dim
from shardwise._api.loader.cutting import CutBatch, cut
from shardwise._api.replicas import Replica, host_states_kept, seed_from, seed_host
from shardwise._sharding import MeshInfo


class Step(NamedTuple):
    epoch: int
    indices: list[int]


@dataclasses.dataclass
class Batches:
    """Makes this rank's part of a batch. Each worker has a copy."""

    dataset: Any
    dim: Dim
    mesh: MeshInfo
    replica: Replica
    batch_size: int | None
    drop_last: bool
    collate: Callable[[Any], Any]
    seed: int

    @property
    def step_size(self) -> int:
        """The samples of all replicas."""
        return (self.batch_size or 1) * self.replica.total

    def share_of(self, step: Sequence[Any], spare: Sequence[Any]) -> list[Any]:
        """A short last step is filled up from `spare`, so that all replicas get equally many."""
        filled = [*step, *islice(cycle(spare), -len(step) % self.replica.total)]
        return filled[self.replica.number :: self.replica.total]

    def reseed(self, *numbers: int) -> None:
        seed_host(seed := seed_from(self.seed, *numbers))
        for transform in self._own_generators:
            transform.set_random_state(seed)

    @cached_property
    def _own_generators(self) -> list[Any]:
        """MONAI's transforms have such, also behind a Subset or a ConcatDataset."""
        datasets, found = [self.dataset], []
        for dataset in datasets:
            parts = getattr(dataset, "__dict__", {})
            found += [parts["transform"]] if hasattr(parts.get("transform"), "set_random_state") else []
            inner = dataset.datasets if isinstance(dataset, ConcatDataset) else map(parts.get, ("dataset", "data"))
            datasets += [part for part in inner if isinstance(part, Dataset) and part is not dataset]
        return found

    def finish(self, samples: list[Any]) -> CutBatch:
        return cut(self.collate(samples[0] if self.batch_size is None else samples), self.dim, self.mesh)


class ByStep(Dataset[CutBatch]):
    """Of a dataset that can be indexed."""

    def __init__(self, batches: Batches) -> None:
        self.batches = batches

    def __getitem__(self, step: Step) -> CutBatch:
        samples = []
        with host_states_kept(), torch.device("cpu"):
            for index in step.indices:
                self.batches.reseed(step.epoch, index)
                samples.append(self.batches.dataset[index])
            return self.batches.finish(samples)


class Steps:
    """The sampler of `ByStep`. It stays in the rank, so it also serves workers that outlive an epoch."""

    def __init__(self, batches: Batches, shuffle: bool) -> None:
        self.batches, self.shuffle, self.epoch, self.start = batches, shuffle, 0, 0

    def __iter__(self) -> Iterator[Step]:
        total, size, epoch = len(self.batches.dataset), self.batches.step_size, self.epoch
        generator = torch.Generator().manual_seed(self.batches.seed + epoch)
        order = torch.randperm(total, generator=generator, device="cpu").numpy() if self.shuffle else range(total)
        for start in range(self.start, total - (size - 1) * self.batches.drop_last, size):
            yield Step(epoch, list(map(int, self.batches.share_of(order[start : start + size], order[:size]))))  # type: ignore[arg-type]


class Stream(IterableDataset[CutBatch]):
    """Of a dataset that can only be iterated. Every replica goes through all of it, and keeps its share."""

    def __init__(self, batches: Batches, epoch: int) -> None:
        self.batches, self.epoch = batches, epoch

    def __iter__(self) -> Iterator[CutBatch]:
        worker, samples, size = get_worker_info(), None, self.batches.step_size
        for number in count():
            with host_states_kept(), torch.device("cpu"):
                self.batches.reseed(self.epoch, number, worker.id if worker else 0)
                samples = samples or iter(self.batches.dataset)
                step = list(islice(samples, size))
                if not step or (len(step) < size and self.batches.drop_last):
                    return
                batch = self.batches.finish(self.batches.share_of(step, step))
            yield batch
