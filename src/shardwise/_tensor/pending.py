"""Refusing to show `weight.grad` during backward while that gradient is still in a bucket.

One process would have it by then, so a hook that reads it would get None or an old value.
"""

import math
from typing import Any

from torch import Tensor

from shardwise._refusal import refusal
from shardwise._tensor.grad_reads import GradWatcher
from shardwise._tensor.history import leaves_behind
from shardwise._torch.nodes import running_task


class Pending(GradWatcher):
    """The gradients that one backward pass has put into buckets."""

    def __init__(self) -> None:
        self.reached: float = math.inf
        """The last deadline that backward has reached. Deadlines fall."""
        self.added: list[tuple[Any, int]] = []
        """Each gradient's outer node and deadline, until somebody asks."""
        self._deadlines: dict[int, int] = {}
        super().__init__()

    def before_use(self, weight: Tensor, replaces: bool) -> None:
        if running_task() >= 0 and self._holds(weight):
            raise refusal(
                f"The .grad of a synced parameter of shape {tuple(weight.shape)} was used during backward, while the "
                "ranks were still summing it. Use it in its module's register_full_backward_hook, in the parameter's "
                "own register_post_accumulate_grad_hook, or after backward()."
            )

    def _holds(self, weight: Tensor) -> bool:
        added, self.added = self.added, []
        for node, deadline in added:
            self._deadlines.update(dict.fromkeys(map(id, leaves_behind(node.next_functions[0][0])), deadline))
        return self._deadlines.get(id(weight), math.inf) < self.reached
