"""Reading this rank's piece of a stored array.

The dtype is that of the slices, which a packed variable's `dtype` does not tell. Masked elements become NaN, so
masked integers become floats. A rank sees only its own slices, if any, so the ranks settle the dtype after reading.
"""

import math
import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardwise._api.files.arrays import (
    applied_packing,
    dtype_of,
    fill_values_in,
    ignored_attributes,
    name_of,
    packing_in,
    unit_of,
)
from shardwise._api.dims import Dim, from_piece, layout_along
from shardwise._api.files.npy import NpyFile
from shardwise._api.files.slabs import slabs, together
from shardwise._api.start import mesh_for
from shardwise._comm.groups import mesh_info_of
from shardwise._errors import ShardError
from shardwise._sharding import Layout, Shape, Split
from shardwise._sharding.held import box_held
from shardwise._tensor.core import Sizes


def load(
    source: Any,
    dim: Dim,
    device_mesh: DeviceMesh | None = None,
    *,
    sizes: Sizes | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Read only this rank's slice of a .npy file, or of an array that has a `shape` and can be sliced.

    Masked elements become NaN. If there are any, an array of integers gives floats on every rank.
    """
    device_mesh = mesh_for("load", device_mesh)
    mesh, failure = mesh_info_of(device_mesh), f"load cannot read {name_of(source)}"
    reader = _Reader(dtype)
    reports = together(mesh, failure, lambda: reader.read(source, dim, device_mesh, sizes))
    first = reports[0].request
    for rank, report in zip(mesh.ranks, reports, strict=True):
        if (other := report.request) != first:
            raise ShardError(
                f"{failure}: rank {mesh.ranks[0]} has {first.dtype} {first.shape} as {first.splits}, but rank {rank} "
                f"has {other.dtype} {other.shape} as {other.splits}. Give every rank the same array and arguments."
            )
    agreed = _agreed_dtype(reports, failure)
    if agreed != first.dtype:
        together(mesh, failure, lambda: reader.hold_as(agreed))
    if ignored := next((report.ignored for report in reports if report.ignored), ""):
        warnings.warn(
            f"load gives the values of {name_of(source)} as they are stored, but {ignored}. To have them decoded, "
            "open the file with netCDF4, with xarray, or with scipy's maskandscale=True.",
            stacklevel=2,
        )
    return from_piece(reader.local, first.shape, reader.layout)


class _Request(NamedTuple):
    """What must be equal on all ranks."""

    shape: Shape
    dtype: torch.dtype
    splits: tuple[Split, ...]


@dataclass
class _Report:
    """What one rank has found in its slices."""

    request: _Request
    seen: set[torch.dtype] = field(default_factory=set)
    """Their dtypes, unless the caller has chosen one."""
    masked: bool = False
    exceeds_float64: bool = False
    ignored: str = ""
    """An attribute by which the values mean something else."""


class _Reader:
    """One rank's piece, while it is read."""

    local: Tensor
    layout: Layout
    report: _Report

    def __init__(self, dtype: torch.dtype | None) -> None:
        self.dtype = dtype

    def read(self, source: Any, dim: Dim, mesh: DeviceMesh, sizes: Sizes | None) -> _Report:
        if hasattr(source, "placements"):
            raise TypeError("it is split already. Use shardwise.shard, or redistribute it")
        array, transposed = NpyFile.open(Path(source)) if isinstance(source, str | os.PathLike) else (source, False)
        shape, claimed = tuple(map(int, array.shape)), _torch_dtype(dtype_of(array))
        whole = shape[::-1] if transposed else shape
        self.layout = layout_along(whole, dim, mesh, sizes)
        self.local = torch.empty(self.layout.local_shape(whole), dtype=self.dtype or claimed, device=mesh.device_type)
        self.report = _Report(_Request(whole, self.local.dtype, self.layout.splits))
        attributes = ignored_attributes(array)
        if packing := packing_in(attributes):
            self.report.ignored = f"it is packed with scale_factor {packing[0]} and add_offset {packing[1]}"
        fills = fill_values_in(attributes)

        order = tuple(range(len(shape)))[:: -1 if transposed else 1]
        box = box_held(self.layout, whole)[:: -1 if transposed else 1]
        for slab, place in slabs(shape, unit_of(array), 8 if applied_packing(array) else claimed.itemsize, box):
            values, mask = _values_and_mask(array[slab])
            self._note_dtype(values.dtype)
            self._note_values(values, mask, fills)
            self.local.permute(order)[place] = values
            if mask is not None:
                self.local.permute(order)[place].masked_fill_(mask.to(self.local.device), math.nan)
        if 0 in shape and applied_packing(array):  # no rank has a slab to tell the dtype by
            self._note_dtype(_values_and_mask(source[...])[0].dtype)
        return self.report

    def hold_as(self, dtype: torch.dtype) -> None:
        self.local = self.local.to(dtype)

    def _note_dtype(self, found: torch.dtype) -> None:
        if self.dtype is not None:
            return
        claimed = self.report.request.dtype
        if _holds(claimed, found):
            found = claimed
        elif not self.report.seen:  # nothing is in the piece yet, so free it before making the right one
            shape, self.local = self.local.shape, self.local.new_empty(0)
            self.local = self.local.new_empty(shape, dtype=found)
        self.report.seen.add(found)

    def _note_values(self, values: Tensor, mask: Tensor | None, fills: list[float]) -> None:
        report = self.report
        if mask is not None:
            if self.dtype and _with_nan(self.dtype) != self.dtype:
                raise TypeError(
                    f"it has masked elements, and {self.dtype} has no NaN. Fill them, or pass a float dtype"
                )
            report.masked = True
            self.hold_as(_with_nan(self.local.dtype))
        if values.is_cpu and values.dtype in (torch.int64, torch.uint64):
            present = values.numpy() if mask is None else values.numpy()[~mask.numpy()]
            report.exceeds_float64 |= max(int(present.max(initial=0)), -int(present.min(initial=0))) > 1 << 53
        for fill in fills:
            if not report.ignored and (values.numpy(force=True) == fill).any():
                report.ignored = f"it has missing elements, which it marks with {fill}"


def _agreed_dtype(reports: list[_Report], failure: str) -> torch.dtype:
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
    return _with_nan(seen.pop())


def _with_nan(dtype: torch.dtype) -> torch.dtype:
    """As in xarray, the smallest of float32 and float64 that holds the integers."""
    if dtype.is_floating_point or dtype.is_complex:
        return dtype
    return torch.float32 if dtype.itemsize <= 2 else torch.float64


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """By numpy's rules, since torch's would let float16 hold int64."""
    if wide == narrow or torch.bfloat16 in (wide, narrow):
        return wide == narrow
    source, target = (torch.empty(0, dtype=dtype, device="cpu").numpy().dtype for dtype in (narrow, wide))
    return np.can_cast(source, target)


def _torch_dtype(dtype: Any) -> torch.dtype:
    if isinstance(dtype, torch.dtype):
        return dtype
    if np.dtype(dtype).kind not in "biufc":
        raise TypeError(f"it holds {dtype} values, and a tensor needs numbers")
    return _tensor_of(np.empty(0, dtype)).dtype


def _values_and_mask(values: Any) -> tuple[Tensor, Tensor | None]:
    """Of one slice. The mask is None if nothing is masked."""
    if isinstance(values, Tensor):
        return values.detach(), None
    if hasattr(type(values), "__dask_graph__"):
        values = values.compute()  # `asarray` would drop the mask
    mask = _tensor_of(np.ma.getmaskarray(values)) if np.ma.isMaskedArray(values) and np.ma.is_masked(values) else None
    return _tensor_of(values), mask


def _tensor_of(values: Any) -> Tensor:
    values = np.asarray(values)
    return torch.from_numpy(np.require(values, values.dtype.newbyteorder("="), ["C", "W", "A"]))
