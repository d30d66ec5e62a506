"""This module holds the process's settings for attention over a split sequence."""

from typing import Literal, NamedTuple

from shardwise._errors import ShardError
from shardwise._torch.dynamo import Guarded


class Settings(NamedTuple):
    """These are the arguments of `set_attention`, with None for "auto"."""

    ulysses_degree: int | None = None
    fused_dropout: bool | None = None


ATTENTION = Guarded("attention", Settings(), in_cache_key=True)
attention_settings = ATTENTION.get


def set_attention(
    *, ulysses_degree: int | Literal["auto"] | None = None, fused_dropout: bool | Literal["auto"] | None = None
) -> None:
    """Choose how attention over a split sequence works, for the whole process.

    Call it on all ranks alike, between steps. A setting that you leave out stays as it is. After a change, the graphs
    that depend on it compile again.

    Args:
        ulysses_degree: How many ranks exchange heads with one another. Keys go round a ring between such groups, so 1
            gives a pure ring, and the number of ranks a pure exchange. The initial "auto" chooses from the shapes.
        fused_dropout: Whether dropout runs inside the fused kernels, so that its masks depend on the split. The initial
            "auto" does so on a GPU. False is slower, and gives the same masks for every split.
    """
    changed = ATTENTION.value
    if ulysses_degree is not None:
        if ulysses_degree != "auto" and not (type(ulysses_degree) is int and ulysses_degree > 0):
            raise ShardError(f"ulysses_degree must be 'auto' or a positive int, but is {ulysses_degree!r}.")
        changed = changed._replace(ulysses_degree=None if ulysses_degree == "auto" else ulysses_degree)
    if fused_dropout is not None:
        if isinstance(fused_dropout, str) and fused_dropout != "auto":
            raise ShardError(f"fused_dropout must be 'auto', True or False, but is {fused_dropout!r}.")
        changed = changed._replace(fused_dropout=None if fused_dropout == "auto" else bool(fused_dropout))
    ATTENTION.set(changed)


set_attention.__module__ = "shardwise"
