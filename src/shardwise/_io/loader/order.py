"""The order of an epoch over a dataset that can be indexed, and the samples that each step takes from it."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch

from shardwise._errors import ShardError
from shardwise._io.loader.samples import Batches, Draw, Step
from shardwise._runtime.replicas import host_states, host_states_kept, seed_from, seed_host, set_host_states


class Sampled:
    """The user's sampler or batch sampler, made to give the same order on all ranks and after a resume."""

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
        """The epoch that the sampler has been given since the last call, by a `set_epoch` other than ours."""
        before, self._epochs_seen = self._epochs_seen, [getattr(one, "epoch", 0) for one in self._with_epochs]
        return next((now for old, now in zip(before, self._epochs_seen) if now != old and type(now) is int), None)

    def steps(self, seed: int, epoch: int, start: int, size: int) -> Iterator[list[list[Draw]]]:
        """The next `size` items of the sampler at a time, from `start` on. The sampler may be endless."""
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
                step, states = [self._draws(*item) for item in islice(items, size)], host_states()
            if not step:
                return
            yield step

    def _draws(self, place: int, item: Any) -> list[Draw]:
        """A sample is seeded by its place in the order, since a sampler may give one index many times."""
        return [Draw(key, (place, number)) for number, key in enumerate(item if self.gives_batches else [item])]


class Steps:
    """The sampler of `ByStep`. It stays in the rank, so it also serves workers that outlive an epoch."""

    def __init__(self, batches: Batches, shuffle: bool, sampled: Sampled | None) -> None:
        self.batches, self.shuffle, self.sampled, self.epoch, self.start = batches, shuffle, sampled, 0, 0

    def __iter__(self) -> Iterator[Step]:
        return self._own(self.epoch, self.start) if self.sampled is None else self._of(self.sampled, self.epoch)

    def _own(self, epoch: int, first: int) -> Iterator[Step]:
        total, size = len(self.batches.dataset), self.batches.step_size
        generator = torch.Generator().manual_seed(self.batches.seed + epoch)
        order: Any = torch.randperm(total, generator=generator, device="cpu").numpy() if self.shuffle else range(total)
        for start in range(first, total - (size - 1) * self.batches.drop_last, size):
            share = map(int, self.batches.share_of(order[start : start + size], order[:size]))
            yield Step(epoch, [Draw(index, (index,)) for index in share])

    def _of(self, sampled: Sampled, epoch: int) -> Iterator[Step]:
        size = self.batches.step_size
        for step in sampled.steps(self.batches.seed, epoch, self.start, size):
            if len(step) == size or not self.batches.drop_last:
                yield Step(epoch, [draw for item in self.batches.share_of(step, step) for draw in item])
