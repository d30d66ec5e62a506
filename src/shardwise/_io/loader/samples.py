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

from shardwise._io.loader.checking import BatchCheck
from shardwise._io.loader.cutting import CutBatch, cut
from shardwise._layout import MeshInfo
from shardwise._runtime.replicas import Replica, host_states_kept, seed_from, seed_host, show_dataset
from shardwise._tensor.placements import Dim


class Draw(NamedTuple):
    """One sample to fetch: its index in the dataset, and the numbers that seed its augmentation within the epoch."""

    index_in_dataset: Any
    seeds: tuple[int, ...]


class Step(NamedTuple):
    epoch: int
    draws: list[Draw]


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
    check: BatchCheck

    @property
    def step_size(self) -> int:
        """The samples of all replicas."""
        return (self.batch_size or 1) * self.replica.total

    def share_of(self, step: Sequence[Any], spare: Sequence[Any]) -> list[Any]:
        """A short last step is filled up from `spare`, so that all replicas get equally many."""
        filled = [*step, *islice(cycle(spare), -len(step) % self.replica.total)]
        return filled[self.replica.number :: self.replica.total]

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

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
        batch = self.collate(samples[0] if self.batch_size is None else samples)
        return cut(batch, self.dim, self.mesh, self.check.needs_values)


class ByStep(Dataset[CutBatch]):
    """Of a dataset that can be indexed."""

    def __init__(self, batches: Batches) -> None:
        self.batches = batches
        self._epoch: int | None = None

    def __getitem__(self, step: Step) -> CutBatch:
        samples = []
        with host_states_kept(), torch.device("cpu"):
            # A persistent worker's copy of the dataset does not see the rank's call of `set_epoch`.
            if self._epoch != step.epoch and get_worker_info():
                self.batches.set_epoch(step.epoch)
            self._epoch = step.epoch
            for index, seeds in step.draws:
                self.batches.reseed(step.epoch, *seeds)
                samples.append(self.batches.dataset[index])
            return self.batches.finish(samples)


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


def start_worker(users: Callable[[int], None] | None, worker: int) -> None:
    """The `worker_init_fn` of torch's loader, which calls the user's."""
    show_dataset(get_worker_info().dataset.batches.dataset)  # type: ignore[union-attr]
    if users is not None:
        users(worker)
