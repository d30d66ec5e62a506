"""This module adapts a loader that accelerate has prepared, so that it gives the results of one process.

Accelerate knows how many samples the last step of a stream has only if its first process reads for all, which a
replica's ranks cannot use. So the samples are counted here. They tell `gather_for_metrics` which rows are repeats.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from accelerate.data_loader import BatchSamplerShard, DataLoaderShard, get_sampler
from accelerate.utils import find_batch_size
from torch.utils.data import IterableDataset

from shardwise._runtime.replicas import show_dataset
from shardwise.integrations._replicas import Replicas


class PreparedLoader(DataLoaderShard):
    """This is accelerate's loader, but it also knows the last step of a stream and shuffles as one process does."""

    remainder: int
    counts_steps = False
    """If this is true, each batch comes with the number of samples in its step, not counting repeats."""
    seeds_sampler = False
    """If this is true, accelerate has given the sampler its own generator, which a checkpoint does not store."""
    is_resumed = False
    is_alone = False
    """If this is true there is only one replica, whose last batch is never filled up."""

    def __iter__(self) -> Iterator[Any]:
        # The first epoch keeps accelerate's seed, which `skip_first_batches` finds again after a resume.
        if self.seeds_sampler and (self.iteration or self.is_resumed):
            self.synchronized_generator.manual_seed(int(torch.randint(1 << 62, (), device="cpu")))
        for batch in super().__iter__():
            if self.counts_steps:
                batch, self.remainder = batch
            elif self.end_of_dataloader and isinstance(self.dataset, IterableDataset) and self.is_alone:
                with suppress(TypeError, ValueError, IndexError):  # the batch may have no tensor, or no batch dim
                    self.remainder = find_batch_size(batch)
            yield batch

    def __reduce__(self) -> Any:
        return PreparedLoader, *super().__reduce__()[1:]


def samples_in_short_step(loader: Any) -> int:
    """Return the number of samples in the current step if they are too few for all replicas, and otherwise 0.

    Repeats do not count. With several workers on a stream, each has a last step of its own.
    """
    if not isinstance(loader, PreparedLoader) or loader.is_alone:
        return 0
    return max(loader.remainder, 0) if loader.counts_steps or loader.end_of_dataloader else 0


def prepared_loader(
    loader: Any, prepare: Callable[[Any], Any], replicas: Replicas, splits_batches: bool, for_evaluation: bool
) -> PreparedLoader:
    """Pass `loader` through accelerate's `prepare`.

    With `for_evaluation`, a short last batch is not filled up, so that its mean loss is that of one process. A replica
    that is left with no sample repeats one.
    """
    dataset, collate, stream = loader.dataset, loader.collate_fn, None
    # Accelerate deals out the files of a stream of Hugging Face's datasets, so a replica reads only its own.
    goes_by_files = getattr(dataset, "n_shards", 0) >= replicas.count and not (splits_batches or for_evaluation)
    if isinstance(dataset, IterableDataset) and replicas.count > 1 and not goes_by_files:
        loader, stream = copy.copy(loader), _CountingStream(dataset)
        vars(loader).update(
            dataset=stream,
            collate_fn=partial(_collate_and_count, collate, stream, replicas.number, replicas.count, for_evaluation),
            worker_init_fn=partial(_start_worker, loader.worker_init_fn, dataset),
        )
    has_no_generator = getattr(get_sampler(loader), "generator", False) is None
    found: Any = PreparedLoader.__new__(PreparedLoader)
    vars(found).update(vars(prepare(loader)))
    found.is_alone = replicas.count == 1
    found.seeds_sampler = has_no_generator and found.synchronized_generator is not None
    if stream is not None:
        # `skip_first_batches` makes accelerate's own loader from this one's attributes, so those stay as they were.
        found.counts_steps, found.collate_fn = True, collate
    elif for_evaluation and type(found.batch_sampler) is BatchSamplerShard:
        found.batch_sampler.__class__ = _TrimmedBatchSampler
    return found


class _CountingStream(IterableDataset[Any]):
    """This wraps an iterable dataset, and counts the samples that it has given in the current pass."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.given = dataset, 0

    def __iter__(self) -> Iterator[Any]:
        for given, sample in enumerate(self.dataset, 1):
            self.given = given
            yield sample

    def __len__(self) -> int:
        return len(self.dataset)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.dataset, name)


def _collate_and_count(
    collate: Callable[[Any], Any], stream: _CountingStream, replica: int, replicas: int, trims: bool, samples: list[Any]
) -> tuple[Any, int]:
    """Return the batch, and the samples in its step if that is short, or else 0. The stream is at the step's end."""
    short = stream.given % (len(samples) * replicas)
    return collate(samples[: max(short - replica * len(samples), 1)] if short and trims else samples), short


def _start_worker(before: Callable[[int], None], dataset: Any, worker: int) -> None:
    show_dataset(dataset)
    before(worker)


class _TrimmedBatchSampler(BatchSamplerShard):
    """This gives each replica equally many batches, but does not fill the last one up with repeats."""

    def __iter__(self) -> Iterator[list[int]]:
        left = len(self.batch_sampler.sampler)
        for batch in super().__iter__():
            yield batch[: max(left - self.process_index * len(batch), 1)]
            left -= self.num_processes * len(batch)
