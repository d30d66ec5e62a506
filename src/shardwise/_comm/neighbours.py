"""An exchange in which a rank has only a few peers, as in a halo or a ring. Its cost does not grow with the mesh."""

from collections.abc import Mapping
from functools import cached_property, lru_cache

import torch.distributed as dist
from torch import Tensor

from shardwise._comm.buffers import without_lazy_signs
from shardwise._comm.exchange import PACKED_BYTES, all_to_all, connect, post, report_post
from shardwise._comm.groups import communicator_of
from shardwise._comm.observers import OBSERVERS
from shardwise._comm.rows import start_rows
from shardwise._comm.transfer import PairwiseTransfer, ShortTransfer, Transfer
from shardwise._sharding import MeshInfo

FEW_RANKS = 4
"""Up to this many, one all-to-all is quicker. It sends every rank a message, even an empty one."""

Counts = Mapping[int, int]
"""Elements for or from each peer, by its position along the axes, in rising order."""


class Swap:
    """Sends consecutive parts of a vector to the peers in `sent`, and joins those from the peers in `got`."""

    def __init__(self, mesh: MeshInfo, axes: tuple[int, ...], sent: Counts, got: Counts, purpose: str) -> None:
        self._mesh, self._axes, self._sent, self._got = mesh, axes, sent, got
        self._size, self._label = sum(got.values()), (purpose, "")

    @cached_property
    def _counts(self) -> list[list[int]]:
        """What goes to and comes from every rank."""
        return [[side.get(i, 0) for i in range(self._mesh.count(self._axes))] for side in (self._sent, self._got)]

    def start(self, flat: Tensor, snapshot: bool = False) -> Transfer:
        comm, ranks = communicator_of(self._mesh, self._axes, flat.device), _ranks(self._mesh, self._axes)
        collective = len(ranks) <= FEW_RANKS or not comm.pairwise
        if collective and ranks != comm.ranks:
            sent, got = self._counts
            return start_rows(self._mesh, self._axes, flat, [*sent, *got], snapshot, self._label)
        flat = without_lazy_signs(flat)
        flat, result = flat.clone() if snapshot else flat.contiguous(), flat.new_empty(self._size)

        def finish(leaving: Tensor = flat) -> Tensor:
            # The backend holds on to what leaves. So does this, for `shardwise.plan` to see.
            return result

        if collective:
            sent, got = self._counts
            kind = ShortTransfer if flat.is_cpu and flat.nbytes <= PACKED_BYTES else Transfer
            return kind([all_to_all(result, flat, got, sent, comm, self._label)], finish, comm.on_stream)
        connect(comm, flat)
        if OBSERVERS:
            to_ranks, from_ranks = ({ranks[i]: n for i, n in side.items()} for side in (self._sent, self._got))
            report_post(comm, flat, to_ranks, from_ranks, self._label)
        calls = [
            (call, part, ranks[position])
            for call, buffer, counts in ((dist.irecv, result, self._got), (dist.isend, flat, self._sent))
            if counts
            for position, part in zip(counts, buffer.split(list(counts.values())), strict=True)
            if part.numel()
        ]
        return PairwiseTransfer(post(calls, comm), finish, comm, flat.device)


@lru_cache(maxsize=256)
def _ranks(mesh: MeshInfo, axes: tuple[int, ...]) -> list[int]:
    return [mesh.rank_at(at) for at in mesh.along(axes)]
