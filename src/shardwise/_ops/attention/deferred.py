"""A mask that a split model has left deferred. Each tile is computed from its record, so its rows never exist."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from shardwise._comm.observers import is_pretended
from shardwise._dispatch.deferred.nodes import OpNode, RecordNode
from shardwise._ops.attention.blocks import Run, States
from shardwise._ops.attention.classifying import Record, classified
from shardwise._ops.attention.masks import Masking, Matrix, next_analysis, numbers_of_all, own_run, shared_out
from shardwise._ops.attention.team import Schedule, Team
from shardwise._ops.ring import Place
from shardwise._torch.device_cache import is_capturing
from shardwise._torch.dispatcher import disable_current_modes


@dataclass
class _Analysis:
    """What all calls with one record share. It must not refer to the record, whose end is its own."""

    number: int
    schedule: Schedule
    swamps: bool
    room: int
    """How many more bytes of tiles may be kept."""
    tiles: dict[Hashable, Tensor] = field(default_factory=dict)


_ANALYSES: WeakKeyDictionary[RecordNode, dict[Hashable, _Analysis]] = WeakKeyDictionary()


class _Tiles(NamedTuple):
    """The `Computed` mask of one call. Without an analysis, it keeps no tile."""

    record: Record
    analysis: _Analysis | None

    @property
    def dtype(self) -> torch.dtype:
        return self.record.dtype

    def shape_at(self, places: Sequence[Place]) -> list[int]:
        return self.record.shape_at(places)

    def at(self, places: Sequence[Place]) -> Tensor:
        analysis = self.analysis
        key = tuple((at.start, at.stop) if isinstance(at, slice) else at.numpy().tobytes() for at in places)
        if analysis and key in analysis.tiles:
            return analysis.tiles[key]
        # A selective checkpoint must see the same ops in both of its runs.
        with disable_current_modes() if analysis else nullcontext():
            tile = self.record.at(places)
        if analysis and (size := tile.untyped_storage().nbytes()) <= analysis.room:
            analysis.tiles[key], analysis.room = tile, analysis.room - size
        return tile


class DeferredMatrix(NamedTuple):
    """The pattern of a mask that is deferred, or was. It has no extras.

    One rank alone may have given the mask memory. So this starts with the same collective as `matrix` does, and all
    ranks go on as `matrix` unless all have a record.
    """

    matrix: Matrix
    node: RecordNode | None
    """The mask's record, unless it has memory."""
    piece: Callable[[], Tensor]
    """Gives the extra of `matrix`."""
    room: int
    """So many bytes of tiles are kept for backward and for later layers."""

    def opened(self, team: Team, extras: Sequence[Tensor], causal: bool, movable: bool) -> Masking:
        if self.node is None:
            return self.matrix.opened(team, [self.piece()], causal, movable)
        record, (base, views) = Record(self.node, self.matrix.dtype), _without_views(self.node)
        key, known = (views, self.matrix, team, causal, movable), _ANALYSES.setdefault(base, {})
        device = self.node.device
        if key not in known and not record.has_tiles:
            return self.matrix.opened(team, [self.piece()], causal, movable)
        if is_pretended() or is_capturing(device):
            swamps = record.dtype.is_floating_point and not is_pretended()
            return Masking(team.dense(causal, True, False), swamps=swamps, computed=_Tiles(record, None))
        analysis, axes = known.get(key), self.matrix.axes(team)
        with disable_current_modes(), torch.inference_mode(False), torch.no_grad():
            # Ranks without a record give numbers from 0 on.
            own = -1 - (analysis.number if analysis else 0)
            numbers = numbers_of_all(own, device, team.mesh, axes) if team.is_large else {own}
            if max(numbers) >= 0:
                return self.matrix.analysed(team, self.piece(), causal, movable)
            if analysis is None or len(numbers) > 1:
                if len(known) > 1:
                    known.clear()
                number = next_analysis(team.mesh, axes) if team.is_large else 0
                analysis = known[key] = _Analysis(number, *_analysed(team, record, causal, movable), self.room)
        return Masking(
            analysis.schedule, (), analysis.swamps, irregular=team.is_large, computed=_Tiles(record, analysis)
        )


def _without_views(node: RecordNode) -> tuple[RecordNode, Hashable]:
    """Each layer may take its own view of one mask. This gives the node that they share, and which view it is."""
    views = []
    while isinstance(node, OpNode) and node.is_view:
        if node.step.op is not torch.ops.aten.slice.Tensor or node.shape != node.operands[0].shape:
            views.append((node.step.op, repr(node.step.args), repr(node.step.kwargs)))
        node = node.operands[0]
    return node, tuple(views)


def _analysed(team: Team, record: Record, causal: bool, movable: bool) -> tuple[Schedule, bool]:
    """The schedule, and whether a row swamps. A rank computes the mask of any queries that it takes over."""
    swamps = False

    def states_in(run: Run) -> States:
        nonlocal swamps
        states, found = classified(team, record, run, causal)
        swamps |= found
        return states

    if not team.is_large:
        if record.dtype.is_floating_point and (run := own_run(team)):
            states_in(run)
        return team.dense(causal, True, False), swamps
    assignment, own = shared_out(team, states_in, record.node.device, movable)
    return team.scheduled(assignment, lambda run: own(run) if run.owner == team.here else states_in(run)), swamps
