"""How far a process group of the user's has come."""

from typing import Any

import torch.distributed as dist


def calls_started(group: dist.ProcessGroup) -> int:
    """A count that grows with each call on the group, or 0 if its backends keep none."""
    backends: list[Any] = [group._get_backend(device) for device in group._device_types]
    try:
        return sum(backend._get_sequence_number_for_group() for backend in backends)
    except RuntimeError:
        return 0
