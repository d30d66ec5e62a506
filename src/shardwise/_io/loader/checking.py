"""Checking that the ranks of a replica were given the same batch."""

import threading

import torch

from shardwise._collectives.agreement import Fingerprint, require_same, require_same_tensors
from shardwise._comm.backend import all_gather_object
from shardwise._comm.watchdog import watchdog
from shardwise._io.loader.cutting import CutBatch
from shardwise._layout import MeshInfo

_CALLER = "DataLoader's batch"


class BatchCheck:
    """Compares `Lazy` arrays by their names, unless those differ in the first batch that has any.

    Other names may be those of each machine's own copy of the data, so a few values are compared then. Workers run
    ahead of the rank, so they read those values until the rank has found that they need not.
    """

    def __init__(self, mesh: MeshInfo) -> None:
        self._mesh, self._has_compared_names = mesh, len(mesh.ranks) == 1
        with torch.inference_mode(False):  # a trainer may first use the loader in that mode
            self._goes_by_names = torch.tensor(self._has_compared_names, device="cpu").share_memory_()

    @property
    def needs_values(self) -> bool:
        """Whether a worker must read a few values of each `Lazy` array."""
        return not self._goes_by_names

    def __call__(self, batch: CutBatch) -> None:
        if batch.lazy_names and not self._has_compared_names:
            # Another thread's collective would not come in the same order on all ranks, and nothing is checked there.
            is_checked = (check := watchdog()) is not None and check.thread == threading.get_ident()
            names = all_gather_object(self._mesh, batch.lazy_names) if is_checked else []
            self._goes_by_names.fill_(all(theirs == batch.lazy_names for theirs in names))
            self._has_compared_names = True
        lazy = batch.lazy_values if self.needs_values else list(map(Fingerprint, batch.lazy_names))
        require_same(self._mesh, _CALLER, batch.fingerprints + lazy)
        require_same_tensors(self._mesh.key, _CALLER, batch.on_device)
