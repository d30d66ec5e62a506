"""Refusing writes to the numpy array of a gathered tensor.

In one process, a write to `x.numpy()` is a write to `x`. A gathered array is a copy, so `x` would miss it.

The array stays writable, since many libraries ask for that although they only read, and since `torch.from_numpy`
ignores the flag. Its checksum shows a write. One that comes after the tensor has been freed, as in `(x *
2).numpy().sort()`, changes nothing in one process either, and is allowed.
"""

import threading
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from shardwise._collectives.agreement import share_error
from shardwise._refusal import refusal


class _ArrayWatch:
    """Watches an array for writes until it or its tensor is freed, or until `refusing_writes` ends."""

    def __init__(self, x: Any, array: Any, gathered: Tensor) -> None:
        self.tensor, self.mesh, self.was_written = repr(x), x._spec.layout.mesh, False
        self.array = weakref.ref(array)
        self._gathered: Tensor | None = gathered
        self._checksum = _checksum_of(gathered)
        self.ends = [weakref.finalize(owner, self.end) for owner in (array, x.untyped_storage())]

    def end(self) -> None:
        if self._gathered is not None:
            self.was_written, self._gathered = _checksum_of(self._gathered) != self._checksum, None
            for end in self.ends:
                end.detach()


def _checksum_of(x: Tensor) -> int:
    return zlib.crc32(x.numpy(force=True).ravel("K").data)


class _OpenWatches(threading.local):
    current: list[_ArrayWatch] | None = None


_WATCHES = _OpenWatches()


def watch_array(x: Tensor, array: Any, gathered: Tensor) -> None:
    """Watch `array` for writes. It has the memory of `gathered`, which has all values of the ShardTensor `x`."""
    if _WATCHES.current is not None and type(gathered) is Tensor and gathered.is_cpu:
        _WATCHES.current.append(_ArrayWatch(x, array, gathered))


@contextmanager
def refusing_writes() -> Iterator[None]:
    """Raise at the end of the block if a gathered array was written in it.

    An array whose tensor is still alive is read-only from then on.
    """
    watches: list[_ArrayWatch] = []
    before, _WATCHES.current = _WATCHES.current, watches
    try:
        yield
    finally:
        _WATCHES.current = before
        for watch in watches:
            if watch.ends[0].alive and (array := watch.array()) is not None:
                array.flags.writeable = False
            watch.end()
    for watch in watches:
        if watch.was_written:
            error = refusal(
                f"A split model wrote to the numpy array of {watch.tensor}. That array is a copy, so the tensor would "
                "miss the write. Write to the tensor itself, or to x.numpy().copy() if the tensor is not to change."
            )
            share_error(watch.mesh, error)
            raise error
