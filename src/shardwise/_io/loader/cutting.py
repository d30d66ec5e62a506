"""This module collates samples, keeps this rank's rows, and checks that all ranks of a replica had the same batch.

`collate` and `cut` run in a loader's worker, and do not communicate. `BatchCheck` then runs in the rank itself.
"""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from shardwise._api.batches import split_dim_of
from shardwise._collectives.agreement import Fingerprint, require_same, require_same_tensors
from shardwise._comm.backend import all_gather_object
from shardwise._comm.watchdog import watchdog
from shardwise._errors import ShardError
from shardwise._io.files.libraries import name_of
from shardwise._io.files.reading.opening import Lazy
from shardwise._io.files.reading.reader import PieceReader, sample_values
from shardwise._layout import Layout, MeshInfo, Shape, Split
from shardwise._layout.held import box_held
from shardwise._tensor.core import from_piece
from shardwise._tensor.nests import is_graph, join_by_key, leaves_of, map_leaves
from shardwise._tensor.placements import Dim, by_position, layout_along
from shardwise._tensor.subclasses import strip_subclass

_CALLER = "DataLoader's batch"


@dataclasses.dataclass
class _LazyBatch:
    """This is a batch of unread arrays, with one `Lazy` from each sample."""

    sources: Sequence[Lazy]


class _LocalPiece:
    """This is what a worker sends in place of a ShardTensor: this rank's rows, the whole shape and the cuts."""

    def __init__(self, local: Tensor, shape: Shape, splits: tuple[Split, ...]) -> None:
        self.local, self.shape, self.splits = local, shape, splits


@dataclasses.dataclass
class CutBatch:
    """This is a batch on its way from a worker to the rank, with what the ranks compare of it."""

    batch: Any = None
    fingerprints: list[Fingerprint] = dataclasses.field(default_factory=list)
    on_device: list[Tensor] = dataclasses.field(default_factory=list)
    """The dataset made these tensors on a GPU, so their fingerprints would have to wait for it."""
    lazy_names: list[str] = dataclasses.field(default_factory=list)
    lazy_values: list[Fingerprint] = dataclasses.field(default_factory=list)
    """These are fingerprints of a few values of each `Lazy` array, if they were asked for."""

    def pin_memory(self) -> "CutBatch":
        for piece in leaves_of(self.batch, _LocalPiece):
            piece.local = piece.local.pin_memory()
        return self

    def joined(self, mesh: MeshInfo, device_type: str) -> Any:
        """Return the batch with each piece as a ShardTensor on the device."""

        def join(piece: _LocalPiece, _: Dim) -> Tensor:
            local = piece.local.to(device_type, non_blocking=True)
            return from_piece(local, piece.shape, Layout(mesh, piece.splits))

        return map_leaves(join, self.batch, None, _LocalPiece)


def collate(samples: Sequence[Any]) -> Any:
    """Collate as torch does by default, but also take arrays that have not been read, and PyG's graphs."""
    first = samples[0]
    if isinstance(first, Lazy):
        return _LazyBatch(samples)
    if is_graph(first):
        return import_module("torch_geometric.data").Batch.from_data_list(samples)
    return join_by_key(collate, samples) if leaves_of(first, Lazy) else default_collate(list(samples))


def cut(batch: Any, dim: Dim, mesh: MeshInfo, reads_fingerprints: bool) -> CutBatch:
    """Keep this rank's rows of each tensor and array in a batch. Of a `Lazy` array, read only those."""
    found = CutBatch()

    def piece_of(x: Tensor | Lazy | _LazyBatch, dim: Dim) -> _LocalPiece:
        def layout_of(shape: Shape, names: Sequence[str] = ()) -> Layout:
            is_label = isinstance(x, Tensor) and x is not batch and _is_named(dim)
            own = None if is_label else by_position(dim, names)
            return layout_along(shape, split_dim_of(torch.empty(shape, device="meta"), own, x is batch), mesh, None)

        if not isinstance(x, Tensor):
            return _read(x.sources if isinstance(x, _LazyBatch) else x, layout_of, found, reads_fingerprints)
        shape, layout = tuple(x.shape), layout_of(tuple(x.shape))
        local = strip_subclass(x.detach())
        if local.is_cpu:
            found.fingerprints.append(Fingerprint.of(local))
        else:
            found.on_device.append(local)
        # A view would carry all of the batch's memory to the rank.
        local = local[box_held(layout, shape)].clone(memory_format=torch.contiguous_format) if layout.splits else local
        return _LocalPiece(local.contiguous(), shape, layout.splits)

    found.batch = map_leaves(piece_of, map_leaves(_as_tensor, batch, None, np.ndarray), dim, (Tensor, Lazy, _LazyBatch))
    return found


def _is_named(dim: Dim) -> bool:
    return any(isinstance(one, str) for one in (dim if isinstance(dim, tuple) else [dim]))


def _as_tensor(values: np.ndarray, _: Dim) -> Any:
    return torch.as_tensor(values) if values.dtype.kind in "biufc" else values


def _read(
    source: Lazy | Sequence[Lazy], layout_of: Callable[..., Layout], batch: CutBatch, reads_fingerprints: bool
) -> _LocalPiece:
    lazies = [source] if isinstance(source, Lazy) else source
    reader, name = PieceReader(lazies[0]._dtype, "cpu", alone=True), name_of(lazies[0]._source)
    try:
        report = reader.read(source, layout_of)
        if reads_fingerprints and report.request.shape and 0 not in report.request.shape:
            batch.lazy_values += [Fingerprint.of(sample_values(lazy)) for lazy in lazies]
    except Exception as error:
        raise ShardError(f"DataLoader cannot read {name}: {str(error).rstrip('.')}.") from error
    batch.fingerprints.append(Fingerprint(f"{report.request.dtype} {report.request.shape}"))
    batch.lazy_names += map(repr, lazies)
    return _LocalPiece(reader.local, report.request.shape, report.request.splits)


class BatchCheck:
    """Calling this raises unless all ranks of a replica were given the same batch.

    It compares `Lazy` arrays by their names, unless those differ in the first batch that has any. Other names may be
    those of each machine's own copy of the data, so a few values are compared then. Workers run ahead of the rank, so
    they read those values until the rank has found that they need not.
    """

    def __init__(self, mesh: MeshInfo) -> None:
        self._mesh, self._has_compared_names = mesh, len(mesh.ranks) == 1
        with torch.inference_mode(False):  # a trainer may first use the loader in that mode
            self._goes_by_names = torch.tensor(self._has_compared_names, device="cpu").share_memory_()

    @property
    def needs_values(self) -> bool:
        """While this is true, a worker must read a few values of each `Lazy` array."""
        return not self._goes_by_names

    def __call__(self, batch: CutBatch) -> None:
        if batch.lazy_names and not self._has_compared_names:
            # Another thread's collective would not come in the same order on all ranks, and nothing is checked there.
            is_checked = (check := watchdog()) is not None and check.thread == threading.get_ident()
            names = all_gather_object(self._mesh, batch.lazy_names) if is_checked else []
            self._goes_by_names.fill_(all(theirs == batch.lazy_names for theirs in names))
            self._has_compared_names = True
        lazy = batch.lazy_values if self.needs_values else list(map(Fingerprint, batch.lazy_names))
        require_same(self._mesh, _CALLER, batch.fingerprints + lazy)
        require_same_tensors(self._mesh.key, _CALLER, batch.on_device)
