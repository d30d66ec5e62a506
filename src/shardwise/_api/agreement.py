"""Noticing that ranks split different data, as they do under a sampler that gives each rank a sample of its own.

The ranks compare a few values through the job's store. Unlike a collective, that waits for no peer, so a call that
only some ranks make cannot hang. Each line of the user's is checked at its first calls, and then ever more rarely.
"""

import base64
import json
import os
import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise._comm.forks import INHERITED
from shardwise._compat.dispatcher import is_traced, without_modes
from shardwise._compat.transforms import in_transform
from shardwise._compat.worlds import world_store
from shardwise._errors import MismatchWarning
from shardwise._lowering.user_line import user_frame
from shardwise._sharding import MeshInfo
from shardwise._tensor.subclasses import unlabelled

SAMPLED_VALUES = 1024
FIRST_CALLS = 4
"""These are all checked. After them only the calls whose number is a power of two are."""

_GOLDEN_STEPS = np.arange(SAMPLED_VALUES) * (5**0.5 - 1) / 2 % 1
"""Fractions that are spread evenly, and fall in step with no dim's size."""
_REMEDY = (
    "Each rank keeps a part of its own data, so the tensor is a mix of several samples. The usual cause is a "
    "DistributedSampler over all ranks, which trainers add by default, or an augmentation that each rank seeds "
    "differently. Use shardwise.DataLoader, or your trainer's class in shardwise.integrations. If the data differ on "
    "purpose, join them with ShardTensor.from_local."
)

_calls: Counter[tuple[str, int, tuple[int, ...]]] = Counter()
_told: set[tuple[str, int, tuple[int, ...]]] = set()


class Fingerprint(NamedTuple):
    """Of one tensor or array."""

    description: str
    values: str = ""
    """A few of them, as float64 in base64."""
    rounding: float = 0.0
    """Each GPU may have computed the tensor for itself, with its own rounding errors."""

    @staticmethod
    def of(x: Tensor) -> "Fingerprint":
        description = f"{x.dtype} {tuple(x.shape)}"
        if x.is_meta or x.layout is not torch.strided or not x.ndim or not x.numel() or is_traced(x):
            return Fingerprint(description)
        places = np.arange(x.numel()) if x.numel() <= SAMPLED_VALUES else (_GOLDEN_STEPS * x.numel()).astype(np.int64)
        with without_modes():
            index = tuple(map(torch.from_numpy, np.unravel_index(places, tuple(x.shape))))
            values = unlabelled(x.detach())[tuple(rows.contiguous() for rows in index)].cpu()
            stored = (values.real + values.imag if x.is_complex() else values).double().numpy()
        rounding = torch.finfo(x.dtype).eps if x.is_floating_point() or x.is_complex() else 0.0
        return Fingerprint(description, base64.b64encode(stored.tobytes()).decode(), rounding)

    def difference(self, other: "Fingerprint") -> str:
        """In words, or the empty string."""
        if self.description != other.description:
            return f"{self.description} against {other.description}"
        ours, theirs = (np.frombuffer(base64.b64decode(side.values)) for side in (self, other))
        if self.values == other.values or len(ours) != len(theirs):
            return ""
        finite = np.isfinite(ours)
        if self.rounding and (finite == np.isfinite(theirs)).all():
            ours, theirs = ours[finite], theirs[finite]
            with np.errstate(all="ignore"):
                if not len(ours) or (ours - theirs).std() + abs((ours - theirs).mean()) <= (
                    1e-3 * ours.std() + self.rounding * abs(ours).mean()
                ):
                    return ""
        return f"other values in {self.description}"


def fingerprints_of(tensors: Sequence[Tensor]) -> list[Fingerprint]:
    """Of those that a rank has whole."""
    return [Fingerprint.of(x) for x in tensors if not hasattr(x, "placements")]


def warn_if_ranks_differ(mesh: MeshInfo, caller: str, fingerprints: Callable[[], list[Fingerprint]]) -> None:
    """Never waits for a peer, and never raises. `fingerprints` is called only if this call is checked."""
    if len(mesh.ranks) == 1 or INHERITED:
        return
    frame = user_frame()
    site = frame.filename, frame.lineno or 0, mesh.ranks
    count = _calls[site] = _calls[site] + 1
    if site in _told or (count > FIRST_CALLS and count & (count - 1)) or in_transform():
        return
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return
    # A program that is right must not be stopped by a store whose host has ended, or by data that cannot be sampled.
    with suppress(Exception):
        place = f"{os.path.basename(site[0])}:{site[1]}/{zlib.crc32(repr(mesh.ranks).encode())}"
        if found := _compare(place, count, fingerprints()):
            _told.add(site)
            _warn(f"{caller} got different data on {found}. {_REMEDY}", *site[:2])


def _compare(place: str, count: int, own: list[Fingerprint]) -> str:
    """The first rank to come leaves its fingerprints for the others. It hears their verdict at its next check."""
    if not own or (world := world_store()) is None:
        return ""
    store, rank = world
    prefix = f"shardwise/agreement/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{place}"
    first, theirs = json.loads(store.compare_set(f"{prefix}/{count}", "", json.dumps([rank, own])))
    for ours, other in zip(own, theirs, strict=False):
        if difference := ours.difference(Fingerprint(*other)):
            store.set(f"{prefix}/verdict", f"ranks {rank} and {first}: {difference}")
            break
    return store.get(f"{prefix}/verdict").decode() if store.check([f"{prefix}/verdict"]) else ""


def _warn(message: str, filename: str, line: int) -> None:
    try:
        warnings.warn_explicit(message, MismatchWarning, filename, line)
    except MismatchWarning as warning:  # a filter has made it an error, which would stop this rank alone
        warnings.showwarning(warning, MismatchWarning, filename, line)
