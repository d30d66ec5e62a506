"""Under autocast, the uses of a weight share one cast, as they do in one process.

Autocast's own cache takes only leaves, and what an op gets of a synced weight has passed two nodes (`weight_uses.py`).
So the inner node makes the cast. Only its memory is shared: each use keeps its nodes, so the order of backward does not
depend on what a rank has found here.
"""

import threading
from collections.abc import Callable
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from shardwise._torch.autocast import keep_as_long_as_casts


class Casts(dict[tuple[int, int, torch.dtype | None], Any]):
    """By a weight's id and version, and the dtype, its last cast. That keeps the weight, and so its id, alive.

    A matrix's cast is referred to weakly, so that a checkpoint frees it. No op saves a bias's, which must be kept here.
    """


class _Region(threading.local):
    def __init__(self) -> None:
        self.casts: Callable[[], Casts | None] = lambda: None


_REGION = _Region()


def casts_of_region(weight: Tensor) -> Casts:
    """They end with the outermost `torch.autocast`, since a write to a weight need not change its version."""
    if not torch.is_autocast_cache_enabled():
        return Casts()
    if (casts := _REGION.casts()) is None:
        casts = Casts()
        keep_as_long_as_casts(casts, weight)
        _REGION.casts = ref(casts)
    return casts


def forget_casts() -> None:
    """A backward pass inside autocast ends them too, since an optimizer's step follows."""
    if casts := _REGION.casts():
        casts.clear()
