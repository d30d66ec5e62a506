"""What `plan` runs in place of the library's functions that go by the values of tensors.

Each function that is marked `replaced_in_plan` has its substitute here, which takes the same arguments. Where a
substitute assumes something that a real input may not meet, it adds a note to the plan.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from inspect import unwrap

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._api.split.wrapper import runs_unsplit
from shardwise._layout import Layout, MeshInfo
from shardwise._layout.sizes import cuts_of, sizes_between
from shardwise._ops.attention.external_kernels import Attend, AutogradKernel, validated_kernel
from shardwise._ops.attention.tiles import part_starts
from shardwise._ops.attention.varlen import document_starts
from shardwise._ops.indexing.masks import Masked, own_mask
from shardwise._ops.indexing.routing import REPORT_WIDTH, Routing, SplitTable, exchange_reports, search_routing
from shardwise._ops.math.sorting import send_counts
from shardwise._ops.pieces import accumulation_dtype
from shardwise._ops.spatial.grid_sampling import coordinate_range
from shardwise._plan_seam import Substitutes
from shardwise._tensor.offloading import crossing_devices
from shardwise._torch.checkpoints import outside_checkpoints

Note = Callable[[str], None]
"""Adds an assumption to the plan's notes. The text has `{}` for the user's line."""

KEEPS_EVERY_ELEMENT = "The boolean mask at {} is taken to keep every element."


def substitutes(note: Note) -> Substitutes:
    """Return the substitute for each function."""
    return {
        coordinate_range: partial(_own_rows, note),
        crossing_devices: _copy_on_cpu,
        document_starts: _one_document,
        Masked.own_count: _every_row,
        Masked.picked_layout: _unchanged_layout,
        own_mask: partial(_mask_of_ones, note),
        part_starts: _last_parts,
        runs_unsplit: _has_one_rank,
        search_routing: partial(_random_routing, note),
        send_counts: _counts_of_random_keys,
        validated_kernel: _accept_kernel,
    }


def _has_one_rank() -> bool:
    """A plan for one rank stands for the plain model."""
    return dist.get_world_size() == 1


def _copy_on_cpu(x: Tensor) -> Tensor:
    """In a plan the CPU may also stand for the device, and then `cpu()` and `to()` would copy nothing."""
    return x.clone() if x.is_cpu else x


def _accept_kernel(attend: Attend, sizes: object, dtype: torch.dtype, *_: object) -> AutogradKernel:
    """An attention kernel cannot be tried without values, so it counts as one that works on tiles."""
    return AutogradKernel(attend, True, accumulation_dtype(dtype))


def _last_parts(rows: slice, step: int) -> range:
    """Only the peak matters. It comes where one of the widest parts follows another, and the last part is short."""
    return unwrap(part_starts)(rows, step)[-3:]


def _one_document(cu_seqlens: Sequence[Tensor], lengths: Sequence[int]) -> Tensor:
    """Packed tokens count as one document."""
    return unwrap(document_starts)((), lengths)


def _own_rows(note: Note, at: Tensor, layout: Layout, dim: int) -> Sequence[float]:
    """The grid of `grid_sample` is assumed to point at this rank's own rows."""
    note("The grid at {} is taken to stay near its own rows.")
    split = layout.on(dim)[0]
    own = split.rows(layout.mesh.index(split.axes))
    return own.start, own.stop


def _counts_of_random_keys(keys: Tensor, sizes: list[int], mesh: MeshInfo, axes: tuple[int, ...]) -> list[list[int]]:
    """The keys of a sort are assumed to be in random order, so each rank gets a share in proportion to its size."""
    total = max(sum(sizes), 1)
    return [list(sizes_between(size * cut // total for cut in cuts_of(sizes))) for size in sizes]


def _mask_of_ones(note: Note, mask: Tensor, layout: Layout) -> Tensor:
    """What the peers' pieces of a boolean mask keep is unknown, so a split mask is assumed to keep everything."""
    piece = unwrap(own_mask)(mask, layout)
    if layout.mesh.count(layout.split_axes) == 1:
        return piece
    note(KEEPS_EVERY_ELEMENT)
    return torch.ones_like(piece)


def _is_split(masked: Masked) -> bool:
    return masked.layout.mesh.count(axis for split in masked.layout.on(masked.dim) for axis in split.axes) > 1


def _every_row(masked: Masked) -> int:
    return len(masked.mask) if _is_split(masked) else unwrap(Masked.own_count)(masked)


def _unchanged_layout(masked: Masked, count: int) -> Layout:
    """A split mask that keeps everything leaves the cuts where they are."""
    return masked.layout if _is_split(masked) else unwrap(Masked.picked_layout)(masked, count)


class _RandomRouting(Routing):
    """The routing of a look-up whose indices, on every rank, are spread evenly over the table's rows."""

    def _find_ghost_rows(self, table: SplitTable, indices: Sequence[Tensor]) -> None:
        like = indices[0]
        picks, peers, total = math.prod(self.shape), self.mesh.count(self.axes), math.prod(table.shape)
        each, here = min(picks // peers, -(-total // peers)), self.mesh.index(self.axes)
        self.wanted = self.served = [each * (peer != here) for peer in range(peers)]
        self.rows, self.ghosts = like.new_empty(picks, dtype=torch.int64), sum(self.wanted)
        self.remote, self.slots = (like.new_empty(picks - picks // peers, dtype=torch.int64) for _ in range(2))
        # These two exchanges are made only so that the plan counts their traffic.
        exchange_reports(table, like.new_empty(peers, REPORT_WIDTH, dtype=torch.int64))
        self.asked = self.to_owners(like.new_empty(self.ghosts, dtype=torch.int32)).wait().long()


def _random_routing(note: Note, table: SplitTable, indices: Sequence[Tensor], lifetime: int) -> tuple[Routing, int]:
    note("The indices of a look-up at {} are taken as random. Those of a sorted mesh send far less.")
    with outside_checkpoints(), torch.inference_mode(False):
        return _RandomRouting(table, indices), lifetime
