"""This module decides which samples a replica gets, and which random numbers go into them.

A step takes the next `batch_size` samples for each replica, dealt out in turn as by torch's DistributedSampler. The
host's generators are seeded for each sample, so an augmentation is the same on all ranks of a replica, for any number
of workers, and after a resume.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import count, cycle, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, get_worker_info

from shardwise._errors import ShardError
from shardwise._io.loader.cutting import BatchCheck, CutBatch, cut
from shardwise._layout import MeshInfo
from shardwise._runtime.replicas import (
    Replica,
    host_states,
    host_states_kept,
    seed_from,
    seed_host,
    set_host_states,
    show_dataset,
)
from shardwise._tensor.placements import Dim


class SampleKey(NamedTuple):
    """This names one sample to fetch: its index, and the numbers that seed its augmentation within the epoch."""

    index_in_dataset: Any
    seeds: tuple[int, ...]


class StepSamples(NamedTuple):
    """These are the samples that this replica fetches for one step."""

    epoch: int
    keys: list[SampleKey]


@dataclasses.dataclass
class BatchMaker:
    """This makes this rank's part of a batch from samples. Each worker has a copy."""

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
        """A step has this many samples for all replicas together."""
        return (self.batch_size or 1) * self.replica.total

    def share_of(self, step: Sequence[Any], spare: Sequence[Any]) -> list[Any]:
        """Return this replica's samples. A short step is filled up from `spare`, so that all get equally many."""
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
        """These transforms have generators of their own, as MONAI's do, also behind a Subset or ConcatDataset."""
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


class IndexedBatches(Dataset[CutBatch]):
    """This presents a map-style dataset to torch's loader as one whose items are whole steps' batches."""

    def __init__(self, batches: BatchMaker) -> None:
        self.batches = batches
        self._epoch: int | None = None

    def __getitem__(self, step: StepSamples) -> CutBatch:
        samples = []
        with host_states_kept(), torch.device("cpu"):
            # A persistent worker's copy of the dataset does not see the rank's call of `set_epoch`.
            if self._epoch != step.epoch and get_worker_info():
                self.batches.set_epoch(step.epoch)
            self._epoch = step.epoch
            for index, seeds in step.keys:
                self.batches.reseed(step.epoch, *seeds)
                samples.append(self.batches.dataset[index])
            return self.batches.finish(samples)


class StreamedBatches(IterableDataset[CutBatch]):
    """This yields the batches of an iterable dataset. Every replica goes through all of it, and keeps its share."""

    def __init__(self, batches: BatchMaker, epoch: int) -> None:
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
    """Start a worker of torch's loader, and call the user's `worker_init_fn` with the user's dataset in view."""
    info = get_worker_info()
    assert info is not None and isinstance(info.dataset, IndexedBatches | StreamedBatches)
    show_dataset(info.dataset.batches.dataset)
    if users is not None:
        users(worker)


class UserSampler:
    """This makes the user's sampler or batch sampler give the same order on all ranks, and after a resume."""

    def __init__(self, sampler: Iterable[Any], gives_batches: bool) -> None:
        self.sampler, self.gives_batches = sampler, gives_batches
        chain: list[Any] = [sampler]
        while (inner := getattr(chain[-1], "sampler", None)) is not None and inner is not chain[-1]:
            chain.append(inner)
        for one in chain:
            if getattr(one, "num_replicas", 1) != 1:
                raise ShardError(
                    f"DataLoader got a {type(one).__name__} that keeps the samples of one of {one.num_replicas} "
                    "processes. The loader shares the samples out itself, so give it the sampler of a single process."
                )
        generators = [one.generator for one in chain if isinstance(getattr(one, "generator", None), torch.Generator)]
        self._seeds = [(generator, generator.initial_seed()) for generator in generators]
        self._with_epochs = [one for one in chain if hasattr(one, "set_epoch")]
        self._epochs_seen = [0] * len(self._with_epochs)

    def epoch_set_by_user(self) -> int | None:
        """Return any epoch that the user's own `set_epoch` has given the sampler since the last call."""
        before, self._epochs_seen = self._epochs_seen, [getattr(one, "epoch", 0) for one in self._with_epochs]
        return next((now for old, now in zip(before, self._epochs_seen) if now != old and type(now) is int), None)

    def steps(self, seed: int, epoch: int, start: int, size: int) -> Iterator[list[list[SampleKey]]]:
        """Yield `size` items of the sampler at a time, from item `start` on. The sampler may be endless."""
        for one in self._with_epochs:
            one.set_epoch(epoch)
        self.epoch_set_by_user()
        for generator, initial in self._seeds:
            generator.manual_seed((initial + epoch) % (1 << 64))
        with host_states_kept(), torch.device("cpu"):
            seed_host(seed_from(seed, epoch, -1))
            items, states = islice(enumerate(self.sampler), start, None), host_states()
        while True:
            with host_states_kept(), torch.device("cpu"):
                set_host_states(states)
                step, states = [self._sample_keys(*item) for item in islice(items, size)], host_states()
            if not step:
                return
            yield step

    def _sample_keys(self, place: int, item: Any) -> list[SampleKey]:
        """Return the keys of one item. They are seeded by its place in the order, since an index may come twice."""
        return [SampleKey(key, (place, number)) for number, key in enumerate(item if self.gives_batches else [item])]


class StepSampler:
    """This is the sampler of `IndexedBatches`.

    It stays in the rank, so it also serves workers that outlive an epoch.
    """

    def __init__(self, batches: BatchMaker, shuffle: bool, sampled: UserSampler | None) -> None:
        self.batches, self.shuffle, self.sampled, self.epoch, self.start = batches, shuffle, sampled, 0, 0

    def __iter__(self) -> Iterator[StepSamples]:
        return (
            self._default_order(self.epoch, self.start)
            if self.sampled is None
            else self._users_order(self.sampled, self.epoch)
        )

    def _default_order(self, epoch: int, first: int) -> Iterator[StepSamples]:
        total, size = len(self.batches.dataset), self.batches.step_size
        generator = torch.Generator().manual_seed(self.batches.seed + epoch)
        order: Any = torch.randperm(total, generator=generator, device="cpu").numpy() if self.shuffle else range(total)
        for start in range(first, total - (size - 1) * self.batches.drop_last, size):
            share = map(int, self.batches.share_of(order[start : start + size], order[:size]))
            yield StepSamples(epoch, [SampleKey(index, (index,)) for index in share])

    def _users_order(self, sampled: UserSampler, epoch: int) -> Iterator[StepSamples]:
        size = self.batches.step_size
        for step in sampled.steps(self.batches.seed, epoch, self.start, size):
            if len(step) == size or not self.batches.drop_last:
                yield StepSamples(epoch, [key for item in self.batches.share_of(step, step) for key in item])
