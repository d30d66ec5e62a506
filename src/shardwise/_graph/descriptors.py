"""A graph names the work of each call by a string that holds all of it.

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
    """Keeps the cached code of other versions out."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:8]


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        return value.key if type(value) is MeshInfo else None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, key: str) -> MeshInfo:
        return MESHES[key]


def descriptor_of(label: str, work: Any) -> str:
    """`work` is made of our module-level functions, partials of those, meshes and plain data. `label` is for people."""
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    pickler.fast = True  # or equal values would give other bytes if they are one object
    pickler.dump(work)
    return f"{label} {source_digest()} {base64.urlsafe_b64encode(zlib.compress(stream.getvalue())).decode()}"


@cache
def work_of(descriptor: str) -> Any:
    pickled = zlib.decompress(base64.urlsafe_b64decode(descriptor.rpartition(" ")[2]))
    return _Unpickler(io.BytesIO(pickled)).load()
