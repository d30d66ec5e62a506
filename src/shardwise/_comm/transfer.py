"""Traffic in flight."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._comm.groups import Team
from shardwise._errors import ShardError
from shardwise._torch.distributed import timeout_of

_POLL_SECONDS = 1e-3


class Transfer:
    """The backend's handles, and the step that makes the result once they are done."""

    __slots__ = ("_finish", "_result", "_works")

    def __init__(self, works: Sequence[Any], finish: Callable[[], Tensor]) -> None:
        self._works, self._finish = list(works), finish
        self._result: Tensor | None = None

    def wait(self) -> Tensor:
        if self._result is None:
            works, self._works = self._works, []
            finish, self._finish = self._finish, _failed
            try:
                while works:
                    self._await(works.pop())
            except RuntimeError as error:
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
        deadline = time.perf_counter() + _POLL_SECONDS
        while self._works and not self._works[0].is_completed() and time.perf_counter() < deadline:
            os.sched_yield()
        return super().wait()


class PairwiseTransfer(Transfer):
    """Unlike a collective, a gloo send or receive is cancelled with its handle, which would strand the peer."""

    __slots__ = ("_timeout",)

    def __init__(self, works: Sequence[Any], finish: Callable[[], Tensor], team: Team, device: torch.device) -> None:
        super().__init__(works, finish)
        # Gloo's would keep the timeout that their group was made with. On NCCL, passing one blocks the host.
        self._timeout = timeout_of(team.group, device) if device.type == "cpu" else None

    def _await(self, work: Any) -> None:
        work.wait(self._timeout) if self._timeout else work.wait()

    def __del__(self) -> None:
        with suppress(RuntimeError):
            for work in self._works:
                self._await(work)


def finished(result: Tensor) -> Transfer:
    return Transfer((), lambda: result)


def lost_rank(cause: Exception) -> ShardError:
    return ShardError(
        f"A collective failed on rank {dist.get_rank()}: a peer has exited, has timed out, or has not made the "
        f"same call. Look for an earlier error on the other ranks. The backend said: {cause}"
    )


def _failed() -> Tensor:
    raise ShardError("This tensor has no value, because the collective that was to deliver it failed.")
