"""Counting what a rank hands to the backend, in eager and in compiled code."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch import Tensor

from shardwise._comm import backend


@dataclass
class Traffic:
    calls: list[str] = field(default_factory=list)
    """The kind of each collective. A batch of sends and receives counts as one."""
    sent: int = 0
    """Bytes for other ranks. An all-reduce counts its whole buffer."""

    @property
    def count(self) -> int:
        return len(self.calls)


def _to_peers(rank: int, got: Tensor, sent: Tensor, counts_got: list[int], counts_sent: list[int]) -> int:
    return sent.nbytes - sent[: counts_sent[rank]].nbytes


def _evenly(group: dist.ProcessGroup, sent: Tensor) -> int:
    return sent.nbytes - sent.nbytes // group.size()


@contextmanager
def traffic() -> Iterator[Traffic]:
    """`with traffic() as seen:` counts the collectives that this rank starts inside the block."""
    seen = Traffic()

    def watched(owner: object, name: str, kind: str, size: Callable[..., int]) -> AbstractContextManager[object]:
        original = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            seen.calls.append(kind)
            seen.sent += size(*args)
            return original(*args, **kwargs)

        return patch.object(owner, name, call)

    group = dist.ProcessGroup
    with (
        watched(
            group,
            "alltoall_base",
            "all_to_all",
            lambda g, *args: _to_peers(g.rank(), *args[:4]) if args[3] else _evenly(g, args[1]),
        ),
        watched(backend, "all_to_all_by_tags", "all_to_all", lambda *args: _to_peers(args[4].rank, *args[:4])),
        watched(group, "allreduce", "all_reduce", lambda _, tensors, *rest: sum(t.nbytes for t in tensors)),
        watched(group, "broadcast", "broadcast", lambda g, ts, options: ts[0].nbytes * (g.rank() == options.rootRank)),
        watched(group, "allgather", "all_gather", lambda g, _, ts, *rest: ts[0].nbytes * (g.size() - 1)),
        watched(dist, "batch_isend_irecv", "pairwise", lambda b: sum(c.tensor.nbytes for c in b if c.op is dist.isend)),
    ):
        yield seen
