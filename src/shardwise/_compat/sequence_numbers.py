"""How far a process group of the user's has come."""

import torch.distributed as dist


def calls_started(group: dist.ProcessGroup) -> int:
    """A count that grows with each call on the group, or 0 if its backends keep none."""
    try:
        return sum(group._get_backend(device)._get_sequence_number_for_group() for device in group._device_types)
    except RuntimeError:
        return 0
