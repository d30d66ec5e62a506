"""Counting what a rank hands to the backend, in eager and in compiled code."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch import Tensor


@dataclass
class Traffic:
    calls: list[str] = field(default_factory=list)
    """The kind of each collective. A batch of sends and receives counts as one."""
    sent: int = 0
    """Bytes for other ranks. An all-reduce counts its whole buffer."""

    @property
    def count(self) -> int:
        return len(self.calls)


def _to_peers(
    group: dist.ProcessGroup, got: Tensor, sent: Tensor, counts_got: list[int], counts_sent: list[int], *options: Any
) -> int:
    own = counts_sent[group.rank()] if counts_sent else len(sent) // group.size()
    return sent.nbytes - sent[:own].nbytes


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
        watched(group, "alltoall_base", "all_to_all", _to_peers),
        watched(group, "allreduce", "all_reduce", lambda _, tensors, *rest: sum(t.nbytes for t in tensors)),
        watched(group, "broadcast", "broadcast", lambda g, ts, options: ts[0].nbytes * (g.rank() == options.rootRank)),
        watched(group, "allgather", "all_gather", lambda g, _, ts, *rest: ts[0].nbytes * (g.size() - 1)),
        watched(dist, "batch_isend_irecv", "pairwise", lambda b: sum(c.tensor.nbytes for c in b if c.op is dist.isend)),
    ):
        yield seen
