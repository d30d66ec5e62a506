"""Under FSDP2, a rank hands on its part of a weight's gradient times the number of ranks, and does not send it.

The true gradient is then the mean over the ranks that split the sample, as in `accumulation.py`. If FSDP2's mesh has
all of those ranks, its own reduction takes that mean, and shardwise sends nothing. Otherwise a part is only held while
FSDP2 does not reduce, and the mean is taken when FSDP2 comes for the gradient.

Taking the mean twice does no harm. So any other code that reads such a `.grad` has it taken there, and finds it whole.
"""

import sys
import weakref
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._tensor.weight_grads.accumulation import GradRanks, average_in_place, union_over_ranks
from shardwise._tensor.weight_grads.grad_reads import GradWatcher
from shardwise._torch.autograd import has_users_hooks, runs_every_node, stored_grad
from shardwise._torch.dynamo import dynamo_frame
from shardwise._torch.fsdp import FSDPWeight, is_fsdp_code
from shardwise._torch.modules import has_backward_hooks


class _GroupReduction:
    """What decides whether the weights that FSDP2 reduces together may keep their parts on their ranks."""

    def __init__(self, sharded: FSDPWeight, ranks: GradRanks) -> None:
        self._sharded, self._ranks = sharded, ranks
        self.is_covered = set(map(ranks.mesh.rank_at, ranks.mesh.along(ranks.axes))) <= sharded.reducing_ranks()
        """Whether FSDP2's reduction includes all the ranks that hold parts."""

    @cached_property
    def is_hooked(self) -> bool:
        """Whether any rank has a hook on these weights or their modules.

        The ranks ask each other once, since loggers often put their hooks on one rank only.
        """
        modules, weights = self._sharded.group.modules, self._sharded.neighbours()
        own = any(map(has_backward_hooks, modules)) or any(map(has_users_hooks, weights))
        return bool(union_over_ranks([0] if own else [], self._ranks))


class _Held(NamedTuple):
    """A weight whose gradient holds this rank's part, times the number of ranks."""

    ranks: GradRanks
    is_covered: bool
    reads: "_HeldReads"
    """The watcher of `.grad`. All entries share it, so it ends with the last of them."""


FSDP_WEIGHTS: dict[int, FSDPWeight] = {}
"""FSDP2's record of each synced weight that has been used, by the id of the unsharded parameter."""
_HELD: dict[int, _Held] = {}
"""The weights whose gradient holds a rank's own part, by the same id."""
_REDUCTIONS: weakref.WeakKeyDictionary[Any, dict[GradRanks, _GroupReduction]] = weakref.WeakKeyDictionary()


def register(key: int, sharded: FSDPWeight) -> None:
    """Record that the parameter with the id `key` is FSDP2's, for as long as its group lives."""
    if key not in FSDP_WEIGHTS:
        weakref.finalize(sharded.group, _forget, key)
    FSDP_WEIGHTS[key] = sharded


def _forget(key: int) -> None:
    FSDP_WEIGHTS.pop(key, None)
    _HELD.pop(key, None)


def holds(weight: Any, ranks: GradRanks) -> bool:
    """Whether the running pass keeps its part of this gradient. The caller then hands on `ranks.size` times that."""
    sharded = _if_accumulating(weight)
    if sharded is None:
        return False
    known = _REDUCTIONS.setdefault(sharded.group, {})
    reduction = known.get(ranks) or known.setdefault(ranks, _GroupReduction(sharded, ranks))
    if sharded.meets_float16 or (sharded.is_reduced and not reduction.is_covered) or reduction.is_hooked:
        return False
    if has_users_hooks(weight):  # only now, since a rank with a hook must answer the others' question too
        return False
    if id(weight) not in _HELD:
        _HELD[id(weight)] = _Held(
            ranks, reduction.is_covered, next(iter(_HELD.values())).reads if _HELD else _HeldReads()
        )
    return _HELD[id(weight)].ranks == ranks


def joins_held(weight: Any, part: Tensor, ranks: GradRanks) -> bool:
    """In the pass in which FSDP2 reduces, add `part` to what earlier passes have held, so that both travel at once.

    Autograd must not get it, since that might add it only after the mean has been taken.
    """
    held = _HELD.get(id(weight))
    if held is None or held.ranks != ranks or (sharded := _if_accumulating(weight)) is None:
        return False
    if has_users_hooks(weight) or (total := sharded.accumulated()) is None:
        return False
    total.add_(part, alpha=ranks.size)
    return True


def _if_accumulating(weight: Any) -> FSDPWeight | None:
    """FSDP2's weight, if the running pass adds to its `.grad`, as that of `autograd.grad` does not."""
    sharded = FSDP_WEIGHTS.get(id(weight))
    if sharded is None or sharded.unsharded is not weight:
        return None
    return sharded if weight.requires_grad and runs_every_node() else None


class _HeldReads(GradWatcher):
    """Takes the mean of a held gradient before the program reads it, or before FSDP2 reduces it over other ranks."""

    def before_use(self, weight: Tensor, replaces: bool) -> None:
        held = _HELD.get(id(weight))
        if held is None or replaces:
            return
        sharded = FSDP_WEIGHTS[id(weight)]
        if not is_fsdp_code(sys._getframe(2)):
            # Dynamo looks at the `.grad` of each input, and one rank may be compiling alone.
            if not dynamo_frame():
                average_in_place([(stored_grad(weight), held.ranks)], " (for a read of an unsharded .grad under FSDP2)")
        elif sharded.is_reduced:
            _release(sharded.neighbours())


def _release(weights: Iterable[Tensor]) -> None:
    """Hand held gradients over to FSDP2, after taking the means that its own reduction will not."""
    released = [(FSDP_WEIGHTS[id(weight)], held) for weight in weights if (held := _HELD.pop(id(weight), None))]
    with torch.no_grad():
        average_in_place([(sharded.accumulated(), held.ranks) for sharded, held in released if not held.is_covered])
