"""Traffic in flight."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.groups import Communicator
from shardwise._comm.in_flight import Claim, Handles
from shardwise._comm.refusal import lost_rank
from shardwise._compat.distributed import timeout_in
from shardwise._errors import ShardError

_POLL_SECONDS = 1e-3


class Transfer:
    """The backend's handles, and the step that makes the result once they are done."""

    __slots__ = ("_claim", "_finish", "_on_stream", "_result", "_works")

    def __init__(self, works: Sequence[Any], finish: Callable[[], Tensor], on_stream: bool = False) -> None:
        self._works, self._finish, self._on_stream = list(works), finish, on_stream
        self._result: Tensor | None = None

    def detach(self, nbytes: int, device: torch.device) -> None:
        """Call at once if this may never be waited for."""
        if self._works:
            stream = torch.accelerator.current_stream(device) if self._on_stream else None
            self._claim = Claim(Handles(self._works, None, nbytes, stream))

    def wait(self) -> Tensor:
        if self._result is None:
            works, self._works = self._works, []
            finish, self._finish = self._finish, _failed
            try:
                while works:
                    self._await(works.pop())
            except ShardError:
                raise
            except RuntimeError as error:
                works.clear()
                raise lost_rank(error) from error
            self._result = finish()
        return self._result

    def _await(self, work: Any) -> None:
        work.wait()

    def then(self, step: Callable[[Tensor], Tensor]) -> "Transfer":
        finish = self._finish
        self._finish = lambda: step(finish())
        return self


class ShortTransfer(Transfer):
    """For small CPU tensors. Waking a sleeping thread takes as long as the exchange, so this polls first."""

    __slots__ = ()

    def wait(self) -> Tensor:
        # Never `is_completed`: it takes the work's mutex with the GIL held, and under the profiler gloo's thread
        # takes the GIL with that mutex held. The future's flag is read without a lock.
        if self._works:
            done, deadline = self._works[0].get_future().done, time.perf_counter() + _POLL_SECONDS
            while not done() and time.perf_counter() < deadline:
                os.sched_yield()
        return super().wait()


class PairwiseTransfer(Transfer):
    """Unlike a collective, a gloo send or receive is cancelled with its handle, which would strand the peer."""

    __slots__ = ("_timeout",)

    def __init__(
        self, works: Sequence[Any], finish: Callable[[], Tensor], comm: Communicator, device: torch.device
    ) -> None:
        super().__init__(works, finish, comm.on_stream)
        # Gloo's would keep the timeout that their group was made with. On NCCL, passing one blocks the host.
        self._timeout = None if comm.on_stream or comm.options is None else timeout_in(comm.options)
        stream = torch.accelerator.current_stream(device) if comm.on_stream and comm.options is not None else None
        self._claim = Claim(Handles(self._works, self._timeout, 0, stream))

    def detach(self, nbytes: int, device: torch.device) -> None:
        self._claim.handles.bytes = nbytes

    def _await(self, work: Any) -> None:
        work.wait(self._timeout) if self._timeout else work.wait()


def finished(result: Tensor) -> Transfer:
    return Transfer((), lambda: result)


def _failed() -> Tensor:
    raise ShardError("This tensor has no value, because the collective that was to deliver it failed.")
