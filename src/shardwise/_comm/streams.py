"""Results that are first used on another GPU stream than the one on which their collective began."""

import torch
from torch import Tensor

from shardwise._comm.transfer import Transfer


def on_this_stream(transfer: Transfer, device: torch.device) -> Transfer:
    """`transfer`, made to end on the stream that is current now.

    NCCL's wait holds back only the current stream, and then lets go of the buffers. They belong to this stream,
    which would otherwise reuse them, or read the result, while the data is still on its way.
    """
    if device.type in ("cpu", "meta"):
        return transfer
    origin = torch.accelerator.current_stream(device)

    def finish() -> Tensor:
        current = torch.accelerator.current_stream(device)
        if current == origin:
            return transfer.wait()
        with origin:
            result = transfer.wait()
        current.wait_stream(origin)
        return result

    return Transfer((), finish)
