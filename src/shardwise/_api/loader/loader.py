"""The loader itself: epochs, the position in one, and the ShardTensors that it gives."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import IterableDataset

from shardwise._api.agreement import warn_if_ranks_differ
from shardwise._api.dims import Dim
from shardwise._api.files.loading import warn_of_raw_values
from shardwise._api.loader.cutting import collate
from shardwise._api.loader.samples import Batches, ByStep, Steps, Stream
from shardwise._api.replicas import Replica, seed_from
from shardwise._api.start import mesh_for
from shardwise._comm.groups import mesh_info_of
from shardwise._errors import ShardError
from shardwise._sharding.sizes import ceil_div

_SET_HERE = "sampler", "batch_sampler", "generator", "in_order"


class DataLoader:
    """Batches of ShardTensors. All ranks of a replica get the same samples, and each replica gets its own.

    Each rank keeps only its own rows, and of a `Lazy` array it reads no others. Every pass over the loader is a new
    epoch. Nothing is sent between ranks.

    Args:
        dataset: An ordinary dataset, indexed or iterable. Samples may hold tensors, arrays and `Lazy` arrays.
        dim: How to split a batch, as for `shard`. The batch dim counts as dim 0.
        device_mesh: The ranks that split a sample. By default those of `init`, or of the trainer, at the first use.
        batch_size: For each replica. With None, samples are given one by one, without a batch dim.
        shuffle: Whether each epoch has an order of its own.
        seed: Of that order, and of the random numbers that the dataset draws. It must be equal on all ranks.
        drop_last: Whether to leave out a last step that is short. Otherwise it repeats fewer samples than there are
            replicas, so that each replica has equally many.
        collate_fn: Makes a batch from a list of samples. By default torch's, which here takes PyG's graphs too.
        data_mesh: The ranks that get different samples. By default all other dims of the mesh. Pass it if one of those
            is for tensor parallelism.
        **options: For torch's DataLoader, such as `num_workers` and `prefetch_factor`. Memory is pinned for a GPU.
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
        seed: int = 0,
        drop_last: bool = False,
        collate_fn: Callable[[Any], Any] | None = None,
        data_mesh: DeviceMesh | None = None,
        **options: Any,
    ) -> None:
        if given := [name for name in _SET_HERE if name in options]:
            raise ShardError(f"DataLoader takes no {given[0]}: it orders the samples itself. Use shuffle and seed.")
        if shuffle and isinstance(dataset, IterableDataset):
            raise ShardError("DataLoader cannot shuffle an IterableDataset. Let the dataset shuffle itself.")
        if batch_size is not None and batch_size < 1:
            raise ShardError(f"DataLoader needs a batch_size of at least 1, or None, but got {batch_size}.")
        self.dataset, self.batch_size = dataset, batch_size
        self._dim, self._given_mesh, self._data_mesh, self._options = dim, device_mesh, data_mesh, options
        self._shuffle, self._seed, self._drop_last = shuffle, seed, drop_last
        self._collate = collate_fn or (_unchanged if batch_size is None else collate)
        self._generator = torch.Generator()
        """With this, torch's loader leaves the global one as it is."""
        self._epoch = 0
        self._position = 0
        """How many samples of the epoch all replicas together have been given."""
        self._start: int | None = None
        """The position at which a pass began that has not come to its end."""

    @cached_property
    def _mesh(self) -> DeviceMesh:
        return mesh_for("DataLoader", self._given_mesh)

    @cached_property
    def _batches(self) -> Batches:
        mesh, replica = mesh_info_of(self._mesh), Replica.of(self._mesh, self._data_mesh)
        return Batches(
            self.dataset, self._dim, mesh, replica, self.batch_size, self._drop_last, self._collate, self._seed
        )

    def _torch_loader(self, dataset: Any, sampler: Steps | None = None) -> Any:
        options = {"pin_memory": self._mesh.device_type == "cuda", "generator": self._generator, **self._options}
        return torch.utils.data.DataLoader(dataset, batch_size=None, sampler=sampler, collate_fn=_unchanged, **options)

    @cached_property
    def _indexed(self) -> Any:
        return self._torch_loader(ByStep(self._batches), Steps(self._batches, self._shuffle))

    def __len__(self) -> int:
        total, size = len(self.dataset), self._batches.step_size
        return total // size if self._drop_last else ceil_div(total, size)

    def __iter__(self) -> Iterator[Any]:
        mesh, size = self._batches.mesh, self._batches.step_size
        if self._start is not None:
            # A look at the first batch is no epoch. Often only one rank takes it.
            is_a_look = self._position <= self._start + size
            self._epoch, self._position = (self._epoch, self._start) if is_a_look else (self._epoch + 1, 0)
        self._start = self._position
        self._generator.manual_seed(seed_from(self._seed, self._epoch))
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(self._epoch)
        with torch.device("cpu"):
            if isinstance(self.dataset, IterableDataset):
                batches = islice(self._torch_loader(Stream(self._batches, self._epoch)), self._position // size, None)
            else:
                self._indexed.sampler.epoch, self._indexed.sampler.start = self._epoch, self._position
                batches = iter(self._indexed)
        for batch in batches:
            self._position += size
            warn_if_ranks_differ(mesh, "DataLoader", lambda batch=batch: batch.fingerprints)  # type: ignore[misc]
            for name, reason in batch.undecoded:
                warn_of_raw_values("DataLoader", name, reason)
            yield batch.joined(mesh, self._mesh.device_type)
        self._epoch, self._position, self._start = self._epoch + 1, 0, None

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that of `epoch`. A position that was loaded for this same epoch is kept."""
        if epoch != self._epoch or self._start is not None:
            self._epoch, self._position, self._start = epoch, 0, None

    def state_dict(self) -> dict[str, int]:
        """The epoch and the position in it. They are equal on all ranks, and hold for any number of ranks."""
        if not isinstance(self.dataset, IterableDataset):
            left = len(self.dataset) - self._position
            if self._position and left < (self._batches.step_size if self._drop_last else 1):
                return {"epoch": self._epoch + 1, "position": 0}
        return {"epoch": self._epoch, "position": self._position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Make the next pass go on from there."""
        self._epoch, self._position, self._start = int(state["epoch"]), int(state["position"]), None


def _unchanged(batch: Any) -> Any:
    return batch
