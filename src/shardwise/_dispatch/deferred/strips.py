"""Computes a box of a record strip by strip, so that no tensor on the way is much larger than the box itself."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardwise._dispatch.deferred.evaluation import evaluate, largest_intermediate
from shardwise._dispatch.deferred.nodes import RecordNode
from shardwise._dispatch.deferred.ranges import Box
from shardwise._torch.dispatcher import OpOverload
from shardwise._torch.tracing import active_fake_mode

CPU_STRIP, DEVICE_STRIP = 1 << 20, 1 << 26
"""The most elements that one op computes for a strip, unless a single row takes more."""
REDUCTIONS = {getattr(torch.ops.aten, name).default for name in ("all", "any", "sum", "min", "max")}
"""These ops reduce a whole tensor, and can be applied first to its parts and then to the results of those."""


def strip_size(device: torch.device) -> int:
    return CPU_STRIP if device.type == "cpu" else DEVICE_STRIP


def evaluate_in_strips(node: RecordNode, box: Box, dim: int) -> Iterator[Tensor]:
    """Yield `box` in consecutive parts along `dim`, or in one part if smaller ones would take as much memory."""
    start, stop = box[dim] or (0, node.shape[dim])

    def part(first: int, count: int) -> Box:
        return *box[:dim], (first, min(first + count, stop)), *box[dim + 1 :]

    limit, largest = strip_size(node.device), largest_intermediate(node, box)
    if largest <= limit or 2 * (least := largest_intermediate(node, part(start, 1))) > largest:
        yield evaluate(node, box, keeps=False)
        return
    step = max((stop - start) * max(limit, least) // largest, 1)
    for first in range(start, stop, step):
        yield evaluate(node, part(first, step), keeps=False)


def reduce_in_strips(op: OpOverload, node: RecordNode, kwargs: dict[str, Any]) -> Tensor | None:
    """Compute one of the `REDUCTIONS` strip by strip.

    Return None if that saves no memory, or if a sum would be rounded in another way.
    """
    box, dtype = (None,) * len(node.shape), kwargs.get("dtype") or node.dtype
    rounds = op is torch.ops.aten.sum.default and (dtype.is_floating_point or dtype.is_complex)
    if rounds or active_fake_mode() or not node.shape or largest_intermediate(node, box) <= strip_size(node.device):
        return None
    dim = list(node.shape).index(max(node.shape))
    return op(torch.stack([op(x, **kwargs) for x in evaluate_in_strips(node, box, dim)]), **kwargs)
