"""The handle of a collective in flight."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.in_flight import Claim, Handles
from shardwise._comm.threads import waits_for_peers
from shardwise._comm.watchdog import lost_rank
from shardwise._errors import ShardError


class Transfer:
    """A collective in flight: the backend's handles, and the step that makes the result from its buffers."""

    __slots__ = ("_claim", "_finish", "_on_stream", "_result", "_works")

    def __init__(self, works: Sequence[Any], finish: Callable[[], Tensor], on_stream: bool = False) -> None:
        self._works, self._finish, self._on_stream = list(works), finish, on_stream
        self._result: Tensor | None = None

    def detach(self, nbytes: int, device: torch.device) -> None:
        """Have the collective completed even if this transfer is dropped. Call it right after the start."""
        if self._works:
            stream = torch.accelerator.current_stream(device) if self._on_stream else None
            self._claim = Claim(Handles(self._works, nbytes, stream))

    @waits_for_peers
    def wait(self) -> Tensor:
        """Wait for the collective, and return its result. Further calls return the same tensor."""
        if self._result is None:
            works, self._works = self._works, []
            finish, self._finish = self._finish, _failed
            try:
                while works:
                    works.pop().wait()
            except ShardError:
                raise
            except RuntimeError as error:
                works.clear()
                raise lost_rank(error) from error
            self._result = finish()
        return self._result

    def then(self, step: Callable[[Tensor], Tensor]) -> "Transfer":
        """Have `step` applied to the result when it is waited for, and return this transfer."""
        finish = self._finish
        self._finish = lambda: step(finish())
        return self


def finished(result: Tensor) -> Transfer:
    """Return a transfer whose result is there already."""
    return Transfer((), lambda: result)


def _failed() -> Tensor:
    raise ShardError("This tensor has no value, because the collective that was to deliver it failed.")


def on_this_stream(transfer: Transfer, device: torch.device) -> Transfer:
    """Return a transfer that completes `transfer` on the stream that is current now, wherever it is waited for.

    NCCL's wait holds back only the current stream, and then lets go of the buffers. They belong to this stream, which
    would otherwise reuse them, or read the result, while the data is still in flight.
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
