"""Descriptors: the strings by which a graph names the work of its calls, and which hold all of that work, pickled.

A graph from a compiler's cache is not traced again, so no table of this process could know its calls.
"""

import base64
import hashlib
import io
import pickle
import zlib
from functools import cache
from pathlib import Path
from typing import Any

from shardwise._comm.groups import MESHES
from shardwise._layout import MeshInfo


@cache
def source_digest() -> str:
    """Return a hash of shardwise's source, which keeps the cached code of other versions from being used."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:8]


class _Pickler(pickle.Pickler):
    """A pickler that writes a mesh as its key, under which `_Unpickler` finds the loading process's own mesh."""

    def persistent_id(self, value: Any) -> str | None:
        return value.key if type(value) is MeshInfo else None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, key: str) -> MeshInfo:
        return MESHES[key]


def descriptor_of(label: str, work: Any) -> str:
    """Return the descriptor of `work`, which starts with `label` for those who read the graph.

    `work` must be made of our module-level functions, partials of those, meshes and plain data.
    """
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    pickler.fast = True  # or equal values would give other bytes if they are one object
    pickler.dump(work)
    return f"{label} {source_digest()} {base64.urlsafe_b64encode(zlib.compress(stream.getvalue())).decode()}"


@cache
def work_of(descriptor: str) -> Any:
    """Return the work that a descriptor holds."""
    pickled = zlib.decompress(base64.urlsafe_b64decode(descriptor.rpartition(" ")[2]))
    return _Unpickler(io.BytesIO(pickled)).load()
