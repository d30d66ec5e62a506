"""This module has `DataLoader` itself, which keeps the epoch and the position in it."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import islice
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import IterableDataset

from shardwise._collectives.agreement import share_error
from shardwise._comm.groups import mesh_info_of
from shardwise._errors import ShardError
from shardwise._io.loader.cutting import BatchCheck, CutBatch, collate
from shardwise._io.loader.sampling import (
    BatchMaker,
    IndexedBatches,
    StepSampler,
    StreamedBatches,
    UserSampler,
    start_worker,
)
from shardwise._layout.sizes import ceil_div
from shardwise._runtime.replicas import Replica, seed_from
from shardwise._runtime.start import mesh_for
from shardwise._tensor.placements import Dim

_SET_HERE = "generator", "in_order"


class _Progress(NamedTuple):
    """This is a position in the sequence of epochs."""

    epoch: int
    position: int = 0
    """All replicas together have been given this many samples of the epoch, or batches of a batch sampler."""
    read_with: tuple[int, ...] = ()
    """For a stream, this has the samples in a step and the number of workers, on which its order depends."""


class DataLoader:
    """This loader gives batches of ShardTensors, the same to all ranks of a replica and other ones to each replica.

    Each rank keeps only its own rows, and of a `Lazy` array it reads only those. Every pass over the loader is a new
    epoch, even one that ends early. No samples are sent between ranks, but all raise if they got different ones.

    Args:
        dataset: An ordinary dataset, indexed or iterable. Samples may hold tensors, arrays and `Lazy` arrays.
        dim: How to split a batch, as for `shard`. The batch dim counts as dim 0. For a `Lazy` array whose file names
            its dims, it may be a name.
        device_mesh: The ranks that split a sample. The default is the mesh that `init` or the trainer has set by the
            time of the first use.
        batch_size: The number of samples in each replica's batch. With None, they come one by one, without a batch dim.
        shuffle: Whether each epoch has an order of its own.
        sampler: The order of an epoch, as a single process would have it. The loader shares it out among the replicas.
        batch_sampler: A single process's batches, in place of `batch_size`. Each step takes one for each replica.
        seed: The seed of the order, and of the random numbers that the dataset draws. It must be equal on all ranks.
        drop_last: Whether to leave out a last step that is short. Otherwise a few samples are repeated, fewer than
            there are replicas, so that each replica has equally many.
        collate_fn: A function that makes a batch from a list of samples. The default is torch's, extended to PyG's
            graphs.
        data_mesh: The ranks that get different samples, by default those along all other dims of the mesh. Pass it if
            one of those dims is for tensor parallelism.
        **options: Further options of torch's DataLoader, such as `num_workers`. Memory is pinned for a GPU.
    """

    __module__ = "shardwise"

    def __init__(
        self,
        dataset: Any,
        dim: Dim,
        device_mesh: DeviceMesh | None = None,
        *,
        batch_size: int | None = 1,
        shuffle: bool = False,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        seed: int = 0,
        drop_last: bool = False,
        collate_fn: Callable[[Any], Any] | None = None,
        data_mesh: DeviceMesh | None = None,
        **options: Any,
    ) -> None:
        if given := [name for name in _SET_HERE if name in options]:
            raise ShardError(f"DataLoader takes no {given[0]}: all ranks must get the same samples. Use seed.")
        orders = {"shuffle": shuffle or None, "sampler": sampler, "batch_sampler": batch_sampler}
        given = [name for name, value in orders.items() if value is not None]
        if given and isinstance(dataset, IterableDataset):
            raise ShardError(f"DataLoader takes no {given[0]} for an IterableDataset. Let the dataset shuffle itself.")
        given += ["batch_size"] * (batch_sampler is not None and batch_size != 1)
        if len(given) > 1:
            raise ShardError(f"DataLoader got both {given[0]} and {given[1]}, which exclude each other. Pass one.")
        if batch_size is not None and batch_size < 1:
            raise ShardError(f"DataLoader needs a batch_size of at least 1, or None, but got {batch_size}.")
        self.dataset, self.batch_size = dataset, batch_size
        self._dim, self._given_mesh, self._data_mesh, self._options = dim, device_mesh, data_mesh, options
        self._shuffle, self._seed, self._drop_last = shuffle, seed, drop_last
        self._collate = collate_fn or (_unchanged if batch_size is None else collate)
        self._generator = torch.Generator()
        """Torch's loader draws its seeds from this generator, and so leaves the global one as it is."""
        users = sampler if batch_sampler is None else batch_sampler
        self._sampled = None if users is None else UserSampler(users, gives_batches=batch_sampler is not None)
        self._is_stream = isinstance(dataset, IterableDataset)
        self._next = _Progress(0)
        """The next pass starts here."""
        self._reached = _Progress(0)
        """The latest pass has come this far."""
        self._has_loaded = False

    @cached_property
    def _mesh(self) -> DeviceMesh:
        return mesh_for("DataLoader", self._given_mesh)

    @cached_property
    def _batches(self) -> BatchMaker:
        mesh, replica = mesh_info_of(self._mesh), Replica.of(self._mesh, self._data_mesh)
        return BatchMaker(
            self.dataset,
            self._dim,
            mesh,
            replica,
            self.batch_size,
            self._drop_last,
            self._collate,
            self._seed,
            BatchCheck(mesh),
        )

    def _torch_loader(self, dataset: Any, sampler: StepSampler | None = None) -> Any:
        options = {"pin_memory": self._mesh.device_type == "cuda", "generator": self._generator, **self._options}
        options["worker_init_fn"] = partial(start_worker, options.get("worker_init_fn"))
        return torch.utils.data.DataLoader(dataset, batch_size=None, sampler=sampler, collate_fn=_unchanged, **options)

    @cached_property
    def _indexed(self) -> Any:
        return self._torch_loader(
            IndexedBatches(self._batches), StepSampler(self._batches, self._shuffle, self._sampled)
        )

    @property
    def _items(self) -> Any:
        """This is the dataset or the sampler, whichever has the items that a position counts."""
        return self.dataset if self._sampled is None else self._sampled.sampler

    def _count(self) -> int | None:
        """Return the number of items in an epoch, or None. A `BatchSampler` has `__len__` even if it is endless."""
        try:
            return None if self._is_stream else len(self._items)
        except (TypeError, NotImplementedError):
            return None

    def __len__(self) -> int:
        total, size = len(self._items), self._batches.step_size
        return total // size if self._drop_last else ceil_div(total, size)

    def __iter__(self) -> Iterator[Any]:
        mesh, size = self._batches.mesh, self._batches.step_size
        if self._sampled is not None and (chosen := self._sampled.epoch_set_by_user()) is not None:
            self.set_epoch(chosen)
        read_with = self._how_stream_is_read() if self._is_stream else ()
        epoch, position, _ = self._reached = self._next
        self._next = _Progress(epoch + 1)
        for batch in self._cut_batches(epoch, position):
            position += size
            self._reached = _Progress(epoch, position, read_with)
            self._batches.check(batch)
            yield batch.joined(mesh, self._mesh.device_type)
        self._reached = self._next

    def _cut_batches(self, epoch: int, position: int) -> Iterator[CutBatch]:
        """Yield this rank's part of each batch. If a worker dies or a sample is bad, the other ranks raise too."""
        try:
            self._generator.manual_seed(seed_from(self._seed, epoch))
            self._batches.set_epoch(epoch)
            with torch.device("cpu"):
                if self._is_stream:
                    skipped = position // self._batches.step_size
                    batches = islice(self._torch_loader(StreamedBatches(self._batches, epoch)), skipped, None)
                else:
                    self._indexed.sampler.epoch, self._indexed.sampler.start = epoch, position
                    batches = iter(self._indexed)
            yield from batches
        except Exception as error:
            share_error(self._batches.mesh, error)
            raise

    def _how_stream_is_read(self) -> tuple[int, int]:
        """Return the samples in a step and the number of workers. Refuse to resume a stream that had others."""
        size, workers = self._batches.step_size, max(self._options.get("num_workers", 0), 1)
        _, position, before = self._next
        if position and (before != (size, workers) if before else position % size):
            then = f"{before[0]} samples a step and {before[1]} worker(s)" if before else "steps of another size"
            raise ShardError(
                f"DataLoader cannot resume a stream at sample {position}: it was read with {then}, and now there are "
                f"{size} samples a step and {workers} worker(s), so other samples would follow. Keep both numbers, "
                "where a step has batch_size samples for each replica, or resume from the end of an epoch."
            )
        return size, workers

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that of `epoch`. A position that was loaded for this same epoch is kept."""
        self._go_to(self._next if epoch == self._next.epoch else _Progress(epoch))

    def _go_to(self, place: _Progress) -> None:
        self._next = self._reached = place
        if self._sampled is not None:
            self._sampled.epoch_set_by_user()  # this call is the later one, so it counts

    def state_dict(self) -> dict[str, Any]:
        """Return the epoch and the position in it. They are equal on all ranks, and hold for any number of ranks."""
        epoch, position, read_with = self._reached
        if position and (total := self._count()) is not None:
            left = total - position
            if left < (self._batches.step_size if self._drop_last else 1):
                return {"epoch": epoch + 1, "position": 0}
        # The keys never vary, since torch.distributed.checkpoint fails on one that a checkpoint lacks.
        return {"epoch": epoch, "position": (position, *read_with) if read_with else position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on from the epoch and the position in `state`."""
        found = state["position"]
        position, *read_with = map(int, found if isinstance(found, tuple | list) else [found])
        self._go_to(_Progress(int(state["epoch"]), position, tuple(read_with)))
        self._has_loaded = True

    @property
    def batch_sampler(self) -> Any:
        """Lightning tells a loader the trainer's epoch by calling `batch_sampler.sampler.set_epoch` on this."""
        return SimpleNamespace(sampler=SimpleNamespace(set_epoch=self._catch_up))

    def _catch_up(self, epoch: int) -> None:
        """Bring a loader that was made in a later epoch to that epoch. One that is ahead, or has a state, stays."""
        if epoch > self._next.epoch and not self._has_loaded:
            self._go_to(_Progress(epoch))

    def _step_back(self, steps: int) -> None:
        """Go back from a loaded state by the batches that a trainer had fetched, but had not trained on."""
        size = self._batches.step_size
        for _ in range(steps):
            epoch, position, read_with = self._next
            if position:
                self._go_to(_Progress(epoch, max(position - (read_with[0] if read_with else size), 0), read_with))
            elif epoch and self._count() is not None:
                self._go_to(_Progress(epoch - 1, (len(self) - 1) * size))

    def _end_epoch(self) -> None:
        """Leave out the rest of a loaded epoch, which the trainer had ended early."""
        if self._next.position:
            self._go_to(_Progress(self._next.epoch + 1))


def _unchanged(batch: Any) -> Any:
    return batch
