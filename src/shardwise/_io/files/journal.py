"""Changing an HDF5 file, and so a NetCDF-4 file, in one step.

HDF5 updates its indices in place, and a file whose update was cut short may never open again. So the library gets a
file object that leaves the old bytes alone. What it writes beyond the old end goes straight to the file, where nothing
points to it yet. The old pages that it changes are held in a temporary file.

To commit, those pages are appended to the file as a journal, copied to their places, and cut off again. Readers ignore
what follows the end of an HDF5 file. Until the journal is whole the file has its old contents, and from then on anyone
can finish the copy. So an append costs its own bytes and a few pages, however large the file is.
"""

import fcntl
import io
import os
import struct
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from shardwise._io.files.npy import write_all
from shardwise._layout.sizes import ceil_div

PAGE_BYTES = 1 << 16

_FOOTER = struct.Struct("<4q16s")
"""Ends a journal: where it starts, the size and the number of its pages, the file's new size, and `_SIGNATURE`.

Before it come the pages, and then their numbers as int64.
"""
_SIGNATURE = b"shardwise redo 1"


class Transaction(io.RawIOBase):
    """A file object for h5py. The file keeps its old contents unless `commit` is called before `close`."""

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
        """An error waits for `check`, since HDF5 cannot close a file after one, and may then crash at exit."""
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
