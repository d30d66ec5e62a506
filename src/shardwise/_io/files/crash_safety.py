"""Three mechanisms make sure that a save which is cut short never leaves wrong values that `load` would read.

A draft replaces a file whole or not at all: a hidden file beside it is written, and then takes its name.

Marks cover a save in place. They record the parts of an array that a save has begun and not finished, and `load`
refuses to read those. A mark is a small JSON file that names an array and boxes of it. Those of `x.npy` lie in the
folder `x.npy.incomplete`, and those of a Zarr array in `.incomplete` within the array. Each save has a mark of its own,
so that several jobs can write different parts of one array. The folder goes with its last mark.

A journal changes an HDF5 file, and so a NetCDF-4 file, in one step. HDF5 updates its indices in place, and a file whose
update was cut short may never open again. So the library gets a file object that leaves the old bytes alone. What it
writes beyond the old end goes straight to the file, where nothing points to it yet. The old pages that it changes are
held in a temporary file.

To commit, those pages are appended to the file as a journal, copied to their places, and cut off again. Readers ignore
what follows the end of an HDF5 file. Until the journal is whole the file has its old contents, and from then on anyone
can finish the copy. So an append costs its own bytes and a few pages, however large the file is.

Marks and journals outlive the process that wrote them, so later releases must still read their formats.
"""

import errno
import fcntl
import io
import json
import os
import resource
import shutil
import struct
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardwise._io.files.libraries import bases_of, file_of, is_from, library
from shardwise._io.files.regions import Region, overlap
from shardwise._layout.held import Slices
from shardwise._layout.sizes import ceil_div

PAGE_BYTES = 1 << 16
"""A transaction tracks changes to a file's old bytes in pages of this size."""

_FOOTER = struct.Struct("<4q16s")
"""A journal ends with its offset, the size and the number of its pages, the file's new size, and `_SIGNATURE`.

Before this footer come the pages, and then their numbers as int64.
"""
_SIGNATURE = b"shardwise redo 1"


def draft_beside(path: Path) -> Path:
    """Return a new hidden path in the folder of `path`, from where a rename can replace it in one step."""
    return path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex[:12]}.partial")


def check_replaceable(path: Path, *, folder: bool = False) -> None:
    """Raise for a read-only or a special file, which renaming a draft would replace although a write would not."""
    if path.exists() and not (path.is_file() or (folder and path.is_dir())):
        raise OSError("it exists, and is not a regular file")
    if path.exists() and not os.access(path, os.W_OK):
        raise OSError("it is read-only")


def check_disk_space(path: Path, more: int) -> None:
    """Raise if the file cannot grow by this many bytes. Some libraries damage a file when a write fails."""
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    if limit != resource.RLIM_INFINITY and path.stat().st_size + more > limit:
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
    if shutil.disk_usage(path).free < more:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def publish(draft: Path, path: Path) -> None:
    """Replace `path` with its finished draft.

    A folder cannot replace anything in one step. So what it replaces moves to `backup_path` first, where `load` looks
    too.
    """
    if path.exists() and path.is_dir() == draft.is_dir():
        shutil.copymode(path, draft)
    if draft.is_dir() and path.exists():
        remove(backup_path(path))
        path.rename(backup_path(path))
    draft.replace(path)
    remove(backup_path(path))


def backup_path(path: Path) -> Path:
    """Return where the old contents of `path` lie while a folder replaces them."""
    return path.with_name(f".{path.name[:200]}.replaced")


def remove(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def refresh_nfs_cache(folder: Path) -> None:
    """Open a folder, since an NFS client otherwise remembers for up to a minute that a name did not exist."""
    with suppress(OSError):
        os.close(os.open(folder, os.O_RDONLY))


class _Folder(NamedTuple):
    """This folder of marks is on a file system."""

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
    """This folder of marks is a prefix in a Zarr store that fsspec or obstore reaches."""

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
    """These are the marks of one array, which record the boxes of it that a save has begun and not finished."""

    folder: _Folder | _RemoteFolder
    array: str = ""
    """This names the array in its file: a variable's path, or "@" and a memory map's offset, shape and strides."""

    @staticmethod
    def beside(file: str | Path, array: str = "") -> "Marks":
        return Marks(_Folder(Path(f"{os.path.realpath(file)}.incomplete")), array)

    @staticmethod
    def within(zarr_array: Path) -> "Marks":
        return Marks(_Folder(zarr_array / ".incomplete"))

    @staticmethod
    def of_mapped(file: str | Path, offset: int, shape: Sequence[int], strides: Sequence[int]) -> "Marks":
        """Return the marks of the array that lies at a byte offset of a file, with these strides in bytes."""
        strides = [stride if n > 1 else 0 for n, stride in zip(shape, strides, strict=True)]
        return Marks.beside(file, f"@{offset} {[*shape]} {strides}")

    @staticmethod
    def of(array: Any) -> "Marks | None":
        """Return the marks of an open array, or None if it is not known to be stored anywhere."""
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
        return Marks.of_mapped(maps[-1].filename or "", offset, view.shape, view.strides)

    def add(self, *boxes: Slices) -> str:
        """Mark boxes of the array, and return the mark's name."""
        name, edges = f"{uuid.uuid4().hex[:12]}.json", [[(rows.start, rows.stop) for rows in box] for box in boxes]
        self.folder.write(name, json.dumps({"array": self.array, "boxes": edges}).encode())
        return name

    def has(self, name: str) -> bool:
        """Return whether this rank sees a mark that another has added, which shows that they share the storage."""
        if isinstance(self.folder, _Folder):
            refresh_nfs_cache(self.folder.path.parent)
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
        """Yield the name, the array and the boxes of each mark in the folder."""
        for name in self.folder.names():
            # A mark that is gone is of a save that has finished, and one that is not whole of one that had not begun.
            with suppress(FileNotFoundError, ValueError):
                mark = json.loads(self.folder.read(name))
                yield name, mark["array"], [tuple(slice(*rows) for rows in box) for box in mark["boxes"]]


def _without(box: Slices, hole: Slices) -> Iterator[Slices]:
    """Yield boxes that together hold the elements of `box` outside `hole`."""
    if any(rows.start >= rows.stop for rows in box):
        return
    if overlap(box, hole) is None:
        yield box
        return
    for dim, (rows, cut) in enumerate(zip(box, hole, strict=True)):
        for side in (slice(rows.start, cut.start), slice(cut.stop, rows.stop)):
            if side.start < side.stop:
                yield (*box[:dim], side, *box[dim + 1 :])
        box = (*box[:dim], slice(max(rows.start, cut.start), min(rows.stop, cut.stop)), *box[dim + 1 :])


class Transaction(io.RawIOBase):
    """This is a file object for h5py, whose file keeps its old contents unless `commit` is called before `close`."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("r+b", buffering=0)
        self._old_size: int | None = None
        folder = path.parent if os.access(path.parent, os.W_OK) else None
        self._held = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        self._error: OSError | None = None
        if os.environ.get("HDF5_USE_FILE_LOCKING", "").upper() not in ("FALSE", "0"):
            _lock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the lock that HDF5 itself takes
        _replay(self._file)
        self._old_size = self._size = os.fstat(self._file.fileno()).st_size
        self._changed = np.zeros(ceil_div(self._size, PAGE_BYTES), bool)
        self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self._size = self._position if size is None else size
        return self._size

    def readinto(self, buffer: Any) -> int:
        rest = memoryview(buffer).cast("B")
        length = len(rest)
        while len(rest):
            page, within = divmod(self._position, PAGE_BYTES)
            is_held = page < len(self._changed) and self._changed[page]
            part = rest[: PAGE_BYTES - within]
            found = os.pread((self._held if is_held else self._file).fileno(), len(part), self._position)
            part[:] = found.ljust(len(part), b"\0")
            rest, self._position = rest[len(part) :], self._position + len(part)
        return length

    def write(self, buffer: Any) -> int:
        """Write, and keep any error for `check`. HDF5 cannot close a file after one, and may then crash at exit."""
        data, start = memoryview(buffer).cast("B"), self._position
        self._position += len(data)
        self._size = max(self._size, self._position)
        try:
            if self._error is None:
                self._write(data, start)
        except OSError as error:
            self._error = error.with_traceback(None)  # its frames hold HDF5's buffer
        return len(data)

    def _write(self, data: memoryview, start: int) -> None:
        """Hold back the part of `data` that falls on old pages, and write the rest straight to the file."""
        old = data[: max(len(self._changed) * PAGE_BYTES - start, 0)]
        if len(old):
            first, last = start // PAGE_BYTES, (start + len(old) - 1) // PAGE_BYTES
            for page in {first, last}:
                if not self._changed[page]:
                    write_all(self._held, _page(self._file, page * PAGE_BYTES), page * PAGE_BYTES)
            write_all(self._held, old, start)
            self._changed[first : last + 1] = True
        write_all(self._file, data[len(old) :], start + len(old))

    def check(self) -> None:
        """Raise the first error that a write has met."""
        if self._error is not None:
            raise self._error

    def commit(self) -> None:
        """Append the changed pages as a journal, and copy them to their places once that is on disk."""
        self.check()
        assert self._old_size is not None
        pages, start = np.flatnonzero(self._changed).astype("<i8"), max(self._size, self._old_size)
        self._file.truncate(start)
        if len(pages):
            for number, page in enumerate(pages.tolist()):
                found = _page(self._held, page * PAGE_BYTES).ljust(PAGE_BYTES, b"\0")
                write_all(self._file, found, start + number * PAGE_BYTES)
            end = start + len(pages) * PAGE_BYTES
            write_all(self._file, pages.tobytes(), end)
            os.fsync(self._file.fileno())
            footer = _FOOTER.pack(start, PAGE_BYTES, len(pages), self._size, _SIGNATURE)
            write_all(self._file, footer, end + pages.nbytes)
        os.fsync(self._file.fileno())
        self._old_size = None
        _replay(self._file)

    def close(self) -> None:
        if not self.closed and hasattr(self, "_held"):
            with self._file, self._held:
                if self._old_size is not None:
                    self._file.truncate(self._old_size)
        super().close()


def has_journal(path: str | Path) -> bool:
    with open(path, "rb", buffering=0) as file:
        return _footer_of(file) is not None


def finish_journal(path: Path) -> None:
    """Finish a commit that was killed while it copied its pages, if there is one."""
    if not has_journal(path):
        return
    if not os.access(path, os.W_OK):
        raise OSError("it is incomplete, since a save was killed. Load it once with permission to write, to finish it")
    with path.open("r+b", buffering=0) as file:
        _lock(file, fcntl.LOCK_SH)  # this keeps writers out, and several ranks may copy the same bytes at once
        _replay(file)


def _replay(file: io.FileIO) -> None:
    """If the file ends with a whole journal, copy its pages to their places and cut it off."""
    if (footer := _footer_of(file)) is None:
        return
    start, page_bytes, count, size = footer
    pages = np.frombuffer(os.pread(file.fileno(), 8 * count, start + count * page_bytes), "<i8")
    for number, page in enumerate(pages.tolist()):
        length = max(min(page_bytes, size - page * page_bytes), 0)
        write_all(file, os.pread(file.fileno(), length, start + number * page_bytes), page * page_bytes)
    os.fsync(file.fileno())
    file.truncate(size)


def _footer_of(file: io.FileIO) -> tuple[int, int, int, int] | None:
    """Return the four numbers in `_FOOTER`, or None unless the file ends with a whole journal."""
    end = os.fstat(file.fileno()).st_size - _FOOTER.size
    if end < 0 or len(found := os.pread(file.fileno(), _FOOTER.size, end)) < _FOOTER.size:
        return None
    start, page_bytes, count, size, signature = _FOOTER.unpack(found)
    is_whole = signature == _SIGNATURE and start + count * (page_bytes + 8) == end
    return (start, page_bytes, count, size) if is_whole else None


def _page(file: Any, offset: int) -> bytes:
    return os.pread(file.fileno(), PAGE_BYTES, offset)


def _lock(file: io.FileIO, flags: int) -> None:
    try:
        fcntl.flock(file, flags)
    except BlockingIOError:
        raise OSError("it is open, in this process or another. Close it first") from None
    except OSError:
        pass  # some cluster file systems are mounted without locks


def write_all(file: Any, data: bytes | memoryview, offset: int) -> None:
    """Write at an offset, however few bytes the system takes at a time."""
    rest = memoryview(data)
    while len(rest):
        done = os.pwrite(file.fileno(), rest, offset)
        rest, offset = rest[done:], offset + done
