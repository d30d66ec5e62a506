"""Marks on the parts of an array that a save in place has begun and not finished, which `load` refuses to read.

A mark is a small JSON file that names an array and boxes of it. Those of `x.npy` lie in the folder `x.npy.incomplete`,
and those of a Zarr array in `.incomplete` within the array. Each save has a mark of its own, so that several jobs can
write different parts of one array. The folder goes with its last mark.
"""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardwise._io.files.arrays import bases_of, file_of
from shardwise._io.files.drafts import look_again
from shardwise._io.files.libraries import is_from, library
from shardwise._io.files.npy import NpyFile
from shardwise._io.files.regions import Region
from shardwise._layout.held import Slices
from shardwise._layout.sizes import dense_strides


class _Folder(NamedTuple):
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def names(self) -> list[str]:
        try:
            return os.listdir(self.path)
        except OSError:
            return []

    def read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def write(self, name: str, data: bytes) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with (self.path / name).open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        except FileNotFoundError:  # another job has just removed the empty folder
            self.write(name, data)
        except OSError:
            self.remove(name)
            raise

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            (self.path / name).unlink()
        with suppress(OSError):
            self.path.rmdir()


class _RemoteFolder(NamedTuple):
    """A prefix in a Zarr store that fsspec or obstore reaches."""

    prefix: Any

    def __str__(self) -> str:
        return str(self.prefix)

    def names(self) -> list[str]:
        async def listed() -> list[str]:
            return [name async for name in self.prefix.store.list_dir(self.prefix.path)]

        return _wait(listed())

    def read(self, name: str) -> bytes:
        found = _wait((self.prefix / name).get())
        return b"" if found is None else found.to_bytes()

    def write(self, name: str, data: bytes) -> None:
        _wait((self.prefix / name).set(library("zarr.buffer.cpu", "zarr").Buffer.from_bytes(data)))

    def remove(self, name: str) -> None:
        _wait((self.prefix / name).delete())


def _wait(coroutine: Any) -> Any:
    return library("zarr.core.sync", "zarr").sync(coroutine)


class Marks(NamedTuple):
    """The marks of one array."""

    folder: _Folder | _RemoteFolder
    array: str = ""
    """Which array of its file this is: the path of a variable, or "@" and the offset, shape and strides of a map."""

    @staticmethod
    def beside(file: str | Path, array: str = "") -> "Marks":
        return Marks(_Folder(Path(f"{os.path.realpath(file)}.incomplete")), array)

    @staticmethod
    def within(zarr_array: Path) -> "Marks":
        return Marks(_Folder(zarr_array / ".incomplete"))

    @staticmethod
    def of(array: Any, transposed: bool = False) -> "Marks | None":
        """None if the array is not known to be stored anywhere."""
        if isinstance(array, NpyFile):
            strides, order = [n * array.dtype.itemsize for n in dense_strides(array.shape)], -1 if transposed else 1
            return Marks.beside(array.path, _mapping(array.start, array.shape[::order], strides[::order]))
        if is_from("zarr", array):
            if type(array.store).__name__ in ("FsspecStore", "ObjectStore"):
                return Marks(_RemoteFolder(array.store_path / ".incomplete"))
            root = getattr(array.store, "root", None)
            return Marks.within(Path(root, array.path)) if root else None
        if file := file_of(array):
            is_netcdf = is_from("netCDF4", array)
            name = f"{array.group().path}/{array.name}" if is_netcdf else getattr(array, "_dset", array).name
            return Marks.beside(file, (name or "").lstrip("/"))
        view, *_ = chain = bases_of(array)
        maps = [base for base in chain if isinstance(base, np.memmap) and base.filename and base.mode != "c"]
        if not maps:
            return None
        offset = maps[-1].offset + view.ctypes.data - maps[-1].ctypes.data
        return Marks.beside(maps[-1].filename or "", _mapping(offset, view.shape, view.strides))

    def add(self, *boxes: Slices) -> str:
        """Mark boxes of the array, and return the mark's name."""
        name, edges = f"{uuid.uuid4().hex[:12]}.json", [[(rows.start, rows.stop) for rows in box] for box in boxes]
        self.folder.write(name, json.dumps({"array": self.array, "boxes": edges}).encode())
        return name

    def has(self, name: str) -> bool:
        """Whether this rank sees a mark that another has added, which shows that they share the storage."""
        if isinstance(self.folder, _Folder):
            look_again(self.folder.path.parent)
        return name in self.folder.names()

    def boxes(self) -> list[Slices]:
        return [box for _, array, boxes in self._all() if array == self.array for box in boxes]

    def clear(self, written: Slices) -> None:
        """Take a box that has been written whole out of all marks, also those of earlier saves."""
        for name, array, boxes in list(self._all()):
            left = [rest for box in boxes if len(box) == len(written) for rest in _without(box, written)]
            if array == self.array and left != boxes:
                if left:
                    self.add(*left)
                self.folder.remove(name)

    def clear_file(self) -> None:
        """Remove the marks of all arrays of a file that has been replaced."""
        for name in self.folder.names():
            if name.endswith(".json"):
                self.folder.remove(name)

    def check(self, region: Region) -> None:
        """Raise if the region reads a marked part. Another map of the same file may overlap this one anywhere."""
        for _, array, boxes in self._all():
            for box in boxes:
                if region.meets(box) if array == self.array else array.startswith("@"):
                    part = ", ".join(f"{rows.start}:{rows.stop}" for rows in box)
                    raise OSError(
                        f"it is incomplete, since a save of the part [{part}] has not finished. Save that part again, "
                        f"or load a region outside it from the path. "
                        f"If you have written it by other means, delete {self.folder}"
                    )

    def _all(self) -> Iterator[tuple[str, str, list[Slices]]]:
        for name in self.folder.names():
            # A mark that is gone is of a save that has finished, and one that is not whole of one that had not begun.
            with suppress(FileNotFoundError, ValueError):
                mark = json.loads(self.folder.read(name))
                yield name, mark["array"], [tuple(slice(*rows) for rows in box) for box in mark["boxes"]]


def _mapping(offset: int, shape: Any, strides: Any) -> str:
    return f"@{offset} {[*shape]} {[stride if n > 1 else 0 for n, stride in zip(shape, strides, strict=True)]}"


def _without(box: Slices, hole: Slices) -> Iterator[Slices]:
    """Boxes that together hold the elements of `box` outside `hole`."""
    if any(rows.start >= rows.stop for rows in box):
        return
    if any(max(i.start, j.start) >= min(i.stop, j.stop) for i, j in zip(box, hole, strict=True)):
        yield box
        return
    for dim, (rows, cut) in enumerate(zip(box, hole, strict=True)):
        for side in (slice(rows.start, cut.start), slice(cut.stop, rows.stop)):
            if side.start < side.stop:
                yield (*box[:dim], side, *box[dim + 1 :])
        box = (*box[:dim], slice(max(rows.start, cut.start), min(rows.stop, cut.stop)), *box[dim + 1 :])
