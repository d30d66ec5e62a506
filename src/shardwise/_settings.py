"""The process's settings for attention over a split sequence."""

from typing import Literal, NamedTuple

from shardwise._compat.guards import Guarded
from shardwise._errors import ShardError


class Settings(NamedTuple):
    ulysses_degree: int | None = None
    fused_dropout: bool = False


ATTENTION = Guarded("attention", Settings())
attention_settings = ATTENTION.get


def set_attention(*, ulysses_degree: int | Literal["auto"] | None = None, fused_dropout: bool | None = None) -> None:
    """Change how attention over a split sequence works, for the whole process. An argument left out stays as it is.

    Call it on all ranks alike, between steps. After a change, the graphs that depend on it compile again.

    Args:
        ulysses_degree: How many ranks exchange heads with one another. Keys go round a ring between such groups, so 1
            gives a pure ring, and the number of ranks a pure exchange. "auto", the default, takes what sends least.
        fused_dropout: Whether dropout may use fused kernels. Its draws then depend on the split. False by default.
    """
    changed = ATTENTION.value
    if ulysses_degree is not None:
        if ulysses_degree != "auto" and not (type(ulysses_degree) is int and ulysses_degree > 0):
            raise ShardError(f"ulysses_degree must be 'auto' or a positive int, but is {ulysses_degree!r}.")
        changed = changed._replace(ulysses_degree=None if ulysses_degree == "auto" else ulysses_degree)
    if fused_dropout is not None:
        changed = changed._replace(fused_dropout=bool(fused_dropout))
    ATTENTION.set(changed)


set_attention.__module__ = "shardwise"
