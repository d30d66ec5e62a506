"""A deferred mask in a compiled graph. Attention's call carries the record, and builds it again when the graph runs."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise._dispatch.deferred.flattening import FlatNode, FlatRecord, flatten_record, unflatten_record
from shardwise._dispatch.deferred.nodes import RecordNode, SourceNode
from shardwise._ops.attention.classifying import Record
from shardwise._ops.attention.deferred import DeferredMatrix
from shardwise._ops.attention.masks import Masking, Matrix
from shardwise._ops.attention.team import Team
from shardwise._torch.device_cache import is_capturing
from shardwise._torch.dispatcher import disable_current_modes
from shardwise._torch.tracing import size_hint

RECORDS_KEPT = 4

_RECORDS: deque[tuple[FlatRecord, RecordNode]] = deque(maxlen=RECORDS_KEPT)
"""The latest records. Layers, passes and steps that have the same one share its analysis."""


class FlatMatrix(NamedTuple):
    """The extras are the record's sources. Its sizes come after the numbers of `matrix`."""

    matrix: Matrix
    nodes: list[FlatNode]
    size_count: int
    device: torch.device

    def opened(self, team: Team, extras: Sequence[Tensor], causal: bool, movable: bool) -> Masking:
        flat = FlatRecord(self.nodes, list(extras), team.pattern_numbers[len(team.pattern_numbers) - self.size_count :])
        with disable_current_modes():
            node = unflatten_record(flat) if is_capturing(self.device) else _record_of(flat)

        def piece() -> Tensor:
            return Record(node, node.dtype).at(self.matrix.places(team))

        # No tile is kept, since the record outlives the step.
        return DeferredMatrix(self.matrix, node, piece, 0).opened(team, (), causal, movable)


def flat_matrix(matrix: Matrix, node: RecordNode) -> tuple[FlatMatrix, list[Tensor], list[int]] | None:
    """The pattern, its extras and its further numbers. None unless tiles of `node` follow from vectors alone."""
    *batch, rows, columns = map(size_hint, node.shape)
    flat = flatten_record(node, 4 * math.prod(batch) * max(rows, columns))
    if flat is None or not Record(node, node.dtype).has_tiles:
        return None
    return FlatMatrix(matrix, flat.nodes, len(flat.sizes), node.device), flat.sources, flat.sizes


def _record_of(flat: FlatRecord) -> RecordNode:
    for known, node in reversed(_RECORDS):
        if (known.nodes, known.sizes) == (flat.nodes, flat.sizes) and _are_equal(known.sources, flat.sources):
            return node
    node = unflatten_record(flat)
    copies = sorted((x for x in node.record() if isinstance(x, SourceNode)), key=lambda x: x.number)
    _RECORDS.append((flat._replace(sources=[x.value for x in copies]), node))
    return node


def _are_equal(old: Sequence[Tensor], new: Sequence[Tensor]) -> bool:
    """This waits once for each device."""
    if [(x.shape, x.dtype) for x in old] != [(x.shape, x.dtype) for x in new]:
        return False
    flags = [(a == b).all() for a, b in zip(old, new, strict=True)]
    return all(torch.stack([x for x in flags if x.device == at]).all() for at in {x.device for x in flags})
