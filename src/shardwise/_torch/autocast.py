"""How long autocast keeps the casts of weights."""

from typing import Any

from torch import Tensor

from shardwise._torch.dispatcher import without_modes


def keep_as_long_as_casts(value: Any, weight: Tensor) -> None:
    """Keep `value` alive until autocast empties its cache. It must be on, with its cache, for this float32 `weight`.

    Torch does not tell when that is. So autocast gets an empty leaf to cast, and the node of that cast takes `value`.
    The op launches no kernel and saves no tensor, so a checkpoint's two runs need not agree on it.
    """
    with without_modes():
        empty = weight.new_empty(0, 0)
        node: Any = empty.detach().requires_grad_().addmm(empty, empty).grad_fn
    node.next_functions[0][0].metadata["kept"] = value
