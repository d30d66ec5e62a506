"""The uneven all-to-all that halos, rings, look-ups and small reshards share."""

from collections.abc import Mapping
from functools import cached_property, lru_cache, partial

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._comm.backend import all_to_all, announce_post, post
from shardwise._comm.buffers import without_lazy_signs
from shardwise._comm.call_log import Label
from shardwise._comm.groups import Communicator, communicator_of
from shardwise._comm.transfer import Transfer
from shardwise._layout import MeshInfo
from shardwise._torch.dispatcher import DisableAutocast

FEW_RANKS = 4
"""Up to this many ranks, an all-to-all is quicker than sends to a few peers, although it sends to every rank."""

Counts = Mapping[int, int]
"""The number of rows for or from each peer, by its position along the axes. The positions are in rising order."""


class Exchange:
    """A planned all-to-all. It sends consecutive rows to the ranks in `sent`, and joins those from the ranks in `got`.

    With `few_peers`, as in a halo or a ring, the rows are single elements, and the cost does not grow with the mesh.
    """

    def __init__(
        self, mesh: MeshInfo, axes: tuple[int, ...], sent: Counts, got: Counts, few_peers: bool = False
    ) -> None:
        self._mesh, self._axes, self._sent, self._got, self._few_peers = mesh, axes, sent, got, few_peers
        self._rows, self._ranks = sum(got.values()), ranks_along(mesh, axes)

    @cached_property
    def _counts(self) -> list[list[int]]:
        """The rows sent and the rows received, as lists with an item for every rank."""
        return [[side.get(i, 0) for i in range(len(self._ranks))] for side in (self._sent, self._got)]

    def start(self, x: Tensor, label: Label, snapshot: bool = False) -> Transfer:
        """Start sending the rows of `x`. With `snapshot`, the caller may overwrite `x` at once."""
        comm, x = communicator_of(self._mesh, self._axes, x.device), without_lazy_signs(x)
        pairwise = self._few_peers and len(self._ranks) > FEW_RANKS and comm.pairwise
        if not pairwise and self._ranks != comm.ranks:
            return self._in_group_order(x, comm, label)
        x = x.clone(memory_format=torch.contiguous_format) if snapshot else x.contiguous()
        if pairwise:
            return self._pairwise(x, comm, label)
        sent, got = self._counts
        return self._all_to_all(x, sent, got, comm, label)

    def _all_to_all(self, x: Tensor, sent: list[int], got: list[int], comm: Communicator, label: Label) -> Transfer:
        result = x.new_empty((self._rows, *x.shape[1:]))
        return Transfer([all_to_all(result, x, got, sent, comm, label)], partial(_arrived, result, x), comm.on_stream)

    def _in_group_order(self, x: Tensor, comm: Communicator, label: Label) -> Transfer:
        """Reorder the rows before and after the all-to-all, for a group whose order is not the mesh's."""
        position = {rank: i for i, rank in enumerate(self._ranks)}
        order, parts = [position[rank] for rank in comm.ranks], x.split(self._counts[0])
        sent, got = ([counts[i] for i in order] for counts in self._counts)

        def in_mesh_order(rows: Tensor) -> Tensor:
            by_position = dict(zip(order, rows.split(got), strict=True))
            with DisableAutocast():
                return torch.cat([by_position[i] for i in range(len(order))])

        with DisableAutocast():  # whose `cat` refuses the other half-precision dtype
            leaving = torch.cat([parts[i] for i in order])
        return self._all_to_all(leaving, sent, got, comm, label).then(in_mesh_order)

    def _pairwise(self, x: Tensor, comm: Communicator, label: Label) -> Transfer:
        """Send to and receive from only those peers that have rows."""
        result, ranks = x.new_empty(self._rows), self._ranks
        to_ranks, from_ranks = [{ranks[i]: n for i, n in side.items()} for side in (self._sent, self._got)]
        entry = announce_post(comm, x, to_ranks, from_ranks, label)
        calls = [
            (call, part, ranks[position])
            for call, buffer, counts in ((dist.irecv, result, self._got), (dist.isend, x, self._sent))
            if counts
            for position, part in zip(counts, buffer.split(list(counts.values())), strict=True)
            if part.numel()
        ]
        return post(calls, comm, entry, partial(_arrived, result, x))


def _arrived(result: Tensor, sent: Tensor) -> Tensor:
    """Return `result`. A transfer holds `sent` for as long as the backend does, so that `plan` counts its memory."""
    return result


@lru_cache(maxsize=64)
def one_row_to_each(mesh: MeshInfo, axes: tuple[int, ...]) -> Exchange:
    """Return the exchange in which every rank along `axes` sends one row to each, itself included."""
    counts = dict.fromkeys(range(mesh.count(axes)), 1)
    return Exchange(mesh, axes, counts, counts)


@lru_cache(maxsize=256)
def ranks_along(mesh: MeshInfo, axes: tuple[int, ...]) -> list[int]:
    """Return the world ranks that differ from this one along `axes` only, in the mesh's order."""
    return [mesh.rank_at(at) for at in mesh.along(axes)]
