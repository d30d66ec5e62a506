"""What a loader's worker does with samples: collate them, and keep this rank's rows. Nothing here communicates."""

import dataclasses
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from shardwise._api.batches import split_dim_of
from shardwise._collectives.agreement import Fingerprint
from shardwise._errors import ShardError
from shardwise._io.files.arrays import name_of
from shardwise._io.files.opening import Lazy
from shardwise._io.files.reading import Reader, some_values
from shardwise._layout import Layout, MeshInfo, Shape, Split
from shardwise._layout.held import box_held
from shardwise._tensor.core import from_piece
from shardwise._tensor.nests import is_graph, join_by_key, leaves_of, map_leaves
from shardwise._tensor.placements import Dim, by_position, layout_along
from shardwise._tensor.subclasses import strip_subclass


@dataclasses.dataclass
class _Stack:
    """One `Lazy` from each sample of a batch."""

    sources: Sequence[Lazy]


class _Piece:
    def __init__(self, local: Tensor, shape: Shape, splits: tuple[Split, ...]) -> None:
        self.local, self.shape, self.splits = local, shape, splits


@dataclasses.dataclass
class CutBatch:
    """On its way from a worker to the rank."""

    batch: Any = None
    fingerprints: list[Fingerprint] = dataclasses.field(default_factory=list)
    on_device: list[Tensor] = dataclasses.field(default_factory=list)
    """Tensors that the dataset made on a GPU, whose fingerprints would have to wait for it."""
    lazy_names: list[str] = dataclasses.field(default_factory=list)
    lazy_values: list[Fingerprint] = dataclasses.field(default_factory=list)
    """Of a few values of each `Lazy` array, if they were asked for."""

    def pin_memory(self) -> "CutBatch":
        for piece in leaves_of(self.batch, _Piece):
            piece.local = piece.local.pin_memory()
        return self

    def joined(self, mesh: MeshInfo, device_type: str) -> Any:
        def join(piece: _Piece, _: Dim) -> Tensor:
            local = piece.local.to(device_type, non_blocking=True)
            return from_piece(local, piece.shape, Layout(mesh, piece.splits))

        return map_leaves(join, self.batch, None, _Piece)


def collate(samples: Sequence[Any]) -> Any:
    """As torch's default, but it takes arrays that have not been read, and PyG's graphs."""
    first = samples[0]
    if isinstance(first, Lazy):
        return _Stack(samples)
    if is_graph(first):
        return import_module("torch_geometric.data").Batch.from_data_list(samples)
    return join_by_key(collate, samples) if leaves_of(first, Lazy) else default_collate(list(samples))


def cut(batch: Any, dim: Dim, mesh: MeshInfo, reads_fingerprints: bool) -> CutBatch:
    found = CutBatch()

    def piece_of(x: Tensor | Lazy | _Stack, dim: Dim) -> _Piece:
        def layout_of(shape: Shape, names: Sequence[str] = ()) -> Layout:
            is_label = isinstance(x, Tensor) and x is not batch and _is_named(dim)
            own = None if is_label else by_position(dim, names)
            return layout_along(shape, split_dim_of(torch.empty(shape, device="meta"), own, x is batch), mesh, None)

        if not isinstance(x, Tensor):
            return _read(x.sources if isinstance(x, _Stack) else x, layout_of, found, reads_fingerprints)
        shape, layout = tuple(x.shape), layout_of(tuple(x.shape))
        local = strip_subclass(x.detach())
        if local.is_cpu:
            found.fingerprints.append(Fingerprint.of(local))
        else:
            found.on_device.append(local)
        # A view would carry all of the batch's memory to the rank.
        local = local[box_held(layout, shape)].clone(memory_format=torch.contiguous_format) if layout.splits else local
        return _Piece(local.contiguous(), shape, layout.splits)

    found.batch = map_leaves(piece_of, map_leaves(_as_tensor, batch, None, np.ndarray), dim, (Tensor, Lazy, _Stack))
    return found


def _is_named(dim: Dim) -> bool:
    return any(isinstance(one, str) for one in (dim if isinstance(dim, tuple) else [dim]))


def _as_tensor(values: np.ndarray, _: Dim) -> Any:
    return torch.as_tensor(values) if values.dtype.kind in "biufc" else values


def _read(
    source: Lazy | Sequence[Lazy], layout_of: Callable[..., Layout], batch: CutBatch, reads_fingerprints: bool
) -> _Piece:
    lazies = [source] if isinstance(source, Lazy) else source
    reader, name = Reader(lazies[0]._dtype, "cpu", alone=True), name_of(lazies[0]._source)
    try:
        report = reader.read(source, layout_of)
        if reads_fingerprints and report.request.shape and 0 not in report.request.shape:
            batch.lazy_values += [Fingerprint.of(some_values(lazy)) for lazy in lazies]
    except Exception as error:
        raise ShardError(f"DataLoader cannot read {name}: {str(error).rstrip('.')}.") from error
    batch.fingerprints.append(Fingerprint(f"{report.request.dtype} {report.request.shape}"))
    batch.lazy_names += map(repr, lazies)
    return _Piece(reader.local, report.request.shape, report.request.splits)
