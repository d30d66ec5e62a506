"""This module lists and lowers the sizes at which shardwise changes its method, so that small tensors go as large ones
do.

A new threshold belongs in `_NAMES`, and in `as_at_real_sizes` if `check` should take its other path.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch

from shardwise._api.kernels import scans
from shardwise._api.split import generating
from shardwise._comm import reduce, reshard
from shardwise._dispatch.deferred import nodes, strips
from shardwise._dispatch.dispatch import intercept_ops
from shardwise._layout import guessing
from shardwise._ops.attention import balance, blocks, passes, schedule, sdpa, strategy, tiles
from shardwise._ops.indexing import routing
from shardwise._ops.math import linear_loss, selection
from shardwise._ops.norm import cuda, kernels
from shardwise._ops.random import bits
from shardwise._ops.spatial import stencil
from shardwise._ops.views import appending
from shardwise._tensor.weight_grads import buckets
from shardwise.integrations.kernels import trl

_NAMES = {
    guessing: "LARGE",
    nodes: "COPIED_BYTES",
    reshard: "PACKED_BYTES RUN_BYTES DEVICE_RUNS",
    reduce: "STACKED_BYTES PAIRED_BYTES",
    routing: "KEPT_BYTES",
    buckets: "BUCKET_BYTES",
    stencil: "COPY_BYTES WEIGHT_COPIES",
    linear_loss: "SMALLEST_CHUNK",
    selection: "ROWS_PER_RANK",
    kernels: "VECTORISED_FROM",
    cuda: "GATHERING_RANKS",
    bits: "CPU_BLOCK DEVICE_BLOCK",
    strategy: "SHORT",
    sdpa: "SHORT LONG",
    blocks: "SMALLEST_BLOCK _EDGE",
    balance: "WORTH_MOVING",
    passes: "MERGED_BYTES",
    appending: "SPARE_ROWS",
    generating: "STEP_TOKENS",
    scans: "PASSING_FROM",
    schedule: "CPU_CALL DEVICE_CALL",
    tiles: "CPU_TILE DEVICE_TILE",
    strips: "CPU_STRIP DEVICE_STRIP",
    trl: "TILE_TOKENS NARROWEST_TILE",
}
LONG_SEQUENCES = {"SHORT": 8, "LONG": 8, "SMALLEST_BLOCK": 2, "WORTH_MOVING": 1, "_EDGE": 0}
LONG_SEQUENCES |= {"CPU_CALL": 64, "DEVICE_CALL": 64}
"""With these, attention over some tens of tokens gets the blocks, tiles and moves of a long sequence."""


def _modules_with(name: str) -> list[ModuleType]:
    homes = [module for module, names in _NAMES.items() if name in names.split()]
    if not homes:
        raise KeyError(f"{name} is no size threshold of shardwise's.")
    return homes


def _forget_programs() -> None:
    intercept_ops()
    schedule.ring_group_for.cache_clear()
    appending._specs_after.cache_clear()


@contextmanager
def thresholds(**values: int) -> Iterator[None]:
    """Set thresholds by name, on all ranks alike. Nothing that was planned or stored for other values is used.

    Dynamo keeps the graphs of a function that has run already, until `torch.compiler.reset()`.
    """
    with ExitStack() as stack:
        stack.callback(_forget_programs)
        for name, value in values.items():
            for module in _modules_with(name):
                stack.enter_context(patch.object(module, name, value))
        config: Any = torch.compiler.config
        stack.enter_context(config.patch(cache_key_tag=f"{config.cache_key_tag}{values}"))
        _forget_programs()
        yield


def as_at_real_sizes(positions: int) -> dict[str, int]:
    """Return the thresholds with which a split of so many tokens, pixels or nodes goes the way of a real one.

    A tensor with more than one float for each position is then large, and a few numbers for each channel are not.
    """
    large = max(4 * positions + 1, 64)
    values = dict.fromkeys(["LARGE", "COPIED_BYTES", "RUN_BYTES", "BUCKET_BYTES", "CPU_BLOCK", "DEVICE_BLOCK"], large)
    values |= dict.fromkeys(["PACKED_BYTES", "STACKED_BYTES", "PAIRED_BYTES"], large // 8)
    values |= {"VECTORISED_FROM": 2}
    values |= LONG_SEQUENCES | {"COPY_BYTES": 0, "WEIGHT_COPIES": 0, "DEVICE_RUNS": 1}
    # A few tiles, as in a real call, and not thousands of small ones.
    tile_sizes = ["CPU_CALL", "DEVICE_CALL", "CPU_TILE", "DEVICE_TILE", "CPU_STRIP", "DEVICE_STRIP"]
    values |= dict.fromkeys(tile_sizes, max(positions**2 // 8, 64))
    return {name: min(value, getattr(_modules_with(name)[0], name)) for name, value in values.items()}
