"""Split a tensor over ranks, in pieces of any size, and get what one process would give."""

from shardwise import _ops, collectives, parallel  # noqa: F401
from shardwise._errors import GatherWarning, ShardError
from shardwise._ops.contractions import ARRAY_FUNCTIONS as _ARRAY_FUNCTIONS
from shardwise._ops.random import exact_random
from shardwise._rule import rule
from shardwise._sync import sync
from shardwise._tensor import ShardTensor
from shardwise._tensor.functions import full, redistribute
from shardwise._tensor.gather import no_gather

__all__ = [
    "GatherWarning",
    "ShardError",
    "ShardTensor",
    "collectives",
    "exact_random",
    "full",
    "no_gather",
    "parallel",
    "redistribute",
    "rule",
    "sync",
]


def __getattr__(name: str) -> object:
    """opt_einsum, which tensor libraries build on, looks for these in the package that a tensor's class comes from."""
    if name not in _ARRAY_FUNCTIONS:
        raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
    return _ARRAY_FUNCTIONS[name]
