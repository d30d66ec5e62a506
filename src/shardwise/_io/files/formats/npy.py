"""This module reads and writes boxes of a .npy file.

It uses plain reads and writes, since a memory map would keep the pages that it touched resident.
"""

import io
import math
import os
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from shardwise._io.files.crash_safety import Marks, write_all
from shardwise._io.files.regions import extent_of
from shardwise._layout.held import Slices
from shardwise._layout.route import offset_of
from shardwise._layout.sizes import dense_strides

RUN_BYTES = 4096
"""Contiguous runs shorter than this share pages with other ranks' data, so the span round them is read whole."""


class NpyFile:
    """This is the array in a .npy file, in C order. For a file in Fortran order it is the transposed array."""

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: np.dtype[Any], start: int) -> None:
        self.path, self.shape, self.dtype, self.start = path, shape, dtype, start
        self.size = start + math.prod(shape) * dtype.itemsize

    @staticmethod
    def open(path: Path) -> tuple["NpyFile", bool]:
        """Read a file's header, and return its array and whether the file is in Fortran order."""
        with path.open("rb") as file:
            is_first_version = npy_format.read_magic(file) == (1, 0)
            read_header = npy_format.read_array_header_1_0 if is_first_version else npy_format.read_array_header_2_0
            shape, fortran, dtype = read_header(file)
            found = NpyFile(path, shape[::-1] if fortran else shape, dtype, file.tell())
            size = os.fstat(file.fileno()).st_size
        if size < found.size and not dtype.hasobject:
            raise EOFError(f"it is truncated: it has {size:,} of the {found.size:,} bytes for shape {shape}")
        return found, fortran

    def _has_long_runs(self, box: Slices) -> bool:
        """Return whether the box's contiguous runs are long enough to be worth a read each."""
        dim = self._run_dim(box)
        run = math.prod(extent_of(box)[dim:])
        return run * self.dtype.itemsize >= RUN_BYTES or run >= math.prod(extent_of(box))

    def __getitem__(self, box: Slices) -> np.ndarray:
        with self.path.open("rb", buffering=0) as file:
            if not self._has_long_runs(box):
                return self._read_span(file, box)
            values = np.empty(extent_of(box), self.dtype)
            for offset, run in self._runs(box, values):
                _read(file, offset, run)
            return values

    def write(self, file: io.FileIO, box: Slices, values: np.ndarray) -> None:
        """Store a box that is one contiguous run of the file."""
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
        write_all(file, data, self._offset([rows.start for rows in box]))

    def marks(self, transposed: bool) -> Marks:
        """Return the marks of the file's array, which are also those of numpy's memory map of it."""
        strides, order = [n * self.dtype.itemsize for n in dense_strides(self.shape)], -1 if transposed else 1
        return Marks.of_mapped(self.path, self.start, self.shape[::order], strides[::order])

    def flush(self) -> None:
        with self.path.open("r+b") as file:
            os.fsync(file.fileno())

    def _offset(self, index: list[int]) -> int:
        return self.start + offset_of(index, dense_strides(self.shape)) * self.dtype.itemsize

    def _run_dim(self, box: Slices) -> int:
        """Return the first dim from which on the box is contiguous in the file."""
        return max((dim for dim, n in enumerate(extent_of(box)) if n != self.shape[dim]), default=0)

    def _runs(self, box: Slices, values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the byte offset of each contiguous run of the box, with its place in `values`."""
        first, dim = self._offset([rows.start for rows in box]), self._run_dim(box)
        steps = [step * self.dtype.itemsize for step in dense_strides(self.shape)[:dim]]
        for index in product(*map(range, values.shape[:dim])):
            run: tuple[int | EllipsisType, ...] = (*index, ...)  # the ellipsis keeps a single element an array
            yield first + offset_of(index, steps), values[run]

    def _read_span(self, file: io.FileIO, box: Slices) -> np.ndarray:
        """Read everything from the box's first element to its last, and return a view of the box within that."""
        strides = dense_strides(self.shape)
        span = np.empty(offset_of([n - 1 for n in extent_of(box)], strides) + 1, self.dtype)
        _read(file, self._offset([rows.start for rows in box]), span)
        return np.lib.stride_tricks.as_strided(span, extent_of(box), [n * self.dtype.itemsize for n in strides])


def header_for(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    header = io.BytesIO()
    npy_format.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return header.getvalue()


def _read(file: io.FileIO, offset: int, into: np.ndarray) -> None:
    rest = into.reshape(-1).view(np.uint8)
    while len(rest):
        done = os.preadv(file.fileno(), [rest.data], offset)
        if not done:
            raise EOFError("it was truncated while it was being read")
        rest, offset = rest[done:], offset + done
