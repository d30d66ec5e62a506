"""This module has `load`. A rank sees only its own slices, if any, so the ranks agree on the dtype after reading."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardwise._collectives.agreement import Fingerprint
from shardwise._comm.diagnosis import SAME_DATA
from shardwise._comm.groups import mesh_info_of
from shardwise._errors import ShardError
from shardwise._io.files.errors import on_all_ranks
from shardwise._io.files.libraries import name_of
from shardwise._io.files.reading.opening import Lazy
from shardwise._io.files.reading.reader import PieceReader, ReadReport, sample_values, with_nan
from shardwise._layout import MeshInfo
from shardwise._runtime.start import mesh_for
from shardwise._tensor.core import from_piece
from shardwise._tensor.placements import Dim, GivenSizes, by_position, layout_along


def load(
    source: Any,
    dim: Dim,
    device_mesh: DeviceMesh | None = None,
    *,
    sizes: GivenSizes | None = None,
    dtype: torch.dtype | None = None,
    region: Any = None,
    variable: str | Sequence[str] | None = None,
) -> Tensor:
    """Read only this rank's piece of a stored array, and return the split tensor. All ranks of the mesh call this.

    Packed values are decoded, and missing elements become NaN. So an array of integers gives floats if any element is
    missing, and otherwise keeps its dtype. In a loader's workers, use `Lazy` instead.

    Args:
        source: The path of a .npy, NetCDF, HDF5 or Zarr file, an open dataset such as xarray's, or an array that has a
            `shape` and can be sliced. A .npy file may have either memory order and either byte order.
        dim: The dim of the result to split, by position or by name. A tuple has one for each mesh dim.
        device_mesh: The ranks to split over, by default the mesh of `init`.
        sizes: The sizes of the pieces, by default those of `torch.chunk`.
        dtype: The dtype of the result, by default the one that the array's library decodes to.
        region: The part to read: a dict such as `{"time": 3, "level": [0, 5]}`, or an int, a slice or a tuple.
        variable: The name of an array in the dataset, such as "t" or "air/t". A list of them is stacked along a new
            first dim. If only some have a dim of levels, that first dim has a channel for each of their levels.
    """
    device_mesh = mesh_for("load", device_mesh)
    mesh, failure = mesh_info_of(device_mesh), f"load cannot read {name_of(source)}"
    lazy, reader = Lazy(source, region=region, variable=variable), PieceReader(dtype, device_mesh.device_type)
    reports = on_all_ranks(
        mesh,
        failure,
        lambda: reader.read(lazy, lambda shape, names: layout_along(shape, by_position(dim, names), mesh, sizes)),
    )
    first = reports[0].request
    for rank, report in zip(mesh.ranks, reports, strict=True):
        if (other := report.request) != first:
            raise ShardError(
                f"{failure}: rank {mesh.ranks[0]} has {first.dtype} {first.shape} as {first.splits}, but rank {rank} "
                f"has {other.dtype} {other.shape} as {other.splits}. Give every rank the same array and arguments."
            )
    agreed = _agreed_dtype(reports, failure)
    if agreed != first.dtype:
        on_all_ranks(mesh, failure, lambda: reader.cast_to(agreed))
    if first.splits and 0 not in first.shape:
        _compare_samples(lazy, reports, mesh, failure)
    return from_piece(reader.local, first.shape, reader.layout)


def _compare_samples(lazy: Lazy, reports: list[ReadReport], mesh: MeshInfo, failure: str) -> None:
    """Raise if the ranks have been given different data.

    A few values are compared unless all ranks' sources have the same name. Different names are no error, since each
    machine may have its own copy.
    """
    origins = reports[0].origins
    if len(reports) == 1 or (all(origins) and all(report.origins == origins for report in reports)):
        return
    first, *others = on_all_ranks(mesh, failure, lambda: Fingerprint.of(sample_values(lazy)))
    for rank, other in zip(mesh.ranks[1:], others, strict=True):
        if not first.has_values_of(other):
            raise ShardError(f"{failure}: ranks {mesh.ranks[0]} and {rank} got different data. {SAME_DATA}")


def _agreed_dtype(reports: list[ReadReport], failure: str) -> torch.dtype:
    """Return the dtype of the result, from the dtypes and the missing elements that all ranks have seen."""
    seen = set().union(*(report.seen for report in reports))
    if len(seen) > 1:
        raise ShardError(
            f"{failure}: its slices come as {' and '.join(sorted(map(str, seen)))}. "
            "Open it in the same way on every rank, or pass a dtype."
        )
    if not seen:
        return reports[0].request.dtype
    if not any(report.masked for report in reports):
        return seen.pop()
    if any(report.exceeds_float64 for report in reports):
        raise ShardError(
            f"{failure}: its masked elements need NaN, but float64 would round its integers beyond 2**53. "
            "Fill the masked elements, or pass dtype=torch.float64 to accept that."
        )
    return with_nan(seen.pop())
