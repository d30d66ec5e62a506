"""The one way to keep tensors on a device from one call to the next, which is safe beside CUDA graphs.

A captured graph holds the addresses of the tensors that it reads, and no reference to them. And a tensor that is made
during a capture has no values until the graph is replayed.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

import torch

from shardwise._torch.dispatcher import DisableAutocast, disable_current_modes

T = TypeVar("T")

GRAPH_DEVICE = "cuda"
"""The type of device whose work can be captured."""
_READ_BY_GRAPHS: dict[int, object] = {}
"""The values that captures have read, by id. They stay for good, since torch 2.11 does not tell when a graph ends."""


def is_capturing(device: torch.device) -> bool:
    """Return whether work on `device` is now recorded into a CUDA graph instead of being run."""
    return device.type == GRAPH_DEVICE and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def keep_if_captured(value: object, device: torch.device) -> None:
    """Keep `value` alive for good if a capture on `device` is reading its tensors, which another cache may drop."""
    if device.type == GRAPH_DEVICE and is_capturing(device):
        _READ_BY_GRAPHS[id(value)] = value


def device_cache(maxsize: int) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Cache, like `lru_cache`, a function whose last argument is a device and whose result holds tensors on it.

    A result that a capture reads is never freed. One that is missing during a capture is computed inside the graph, and
    not kept. The function runs outside the caller's modes, so that its result suits every later caller.
    """

    def decorate(make: Callable[..., T]) -> Callable[..., T]:
        slot_for = lru_cache(maxsize)(lambda *key: list[T]())

        def cached(*key: Any) -> T:
            slot, device = slot_for(*key), key[-1]
            captured = device.type == GRAPH_DEVICE and is_capturing(device)
            if not slot:
                with disable_current_modes(), DisableAutocast(), torch.inference_mode(False):
                    value = make(*key)
                if captured:
                    return value
                slot.append(value)
            if captured:
                _READ_BY_GRAPHS[id(slot)] = slot
            return slot[0]

        return cached

    return decorate
