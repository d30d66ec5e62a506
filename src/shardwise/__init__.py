"""Split a tensor over ranks, in pieces of any size, and get what one process would give."""

# First, since it checks that torch is new enough for the rest.
from shardwise import _torch  # noqa: F401

# isort: split
from shardwise import _ops, collectives, parallel, testing  # noqa: F401
from shardwise._errors import GatherWarning, ShardError
from shardwise._inspect.debug import debug
from shardwise._inspect.plan import plan
from shardwise._inspect.show import show
from shardwise._inspect.trace import trace
from shardwise._job.batches import gather, scatter, shard
from shardwise._job.factories import arange, empty, linspace, ones, rand, randint, randn, zeros
from shardwise._job.loading import load
from shardwise._job.saving import save
from shardwise._job.start import init
from shardwise._job.sync import sync
from shardwise._local_map.wrapper import local_map
from shardwise._ops.contractions import ARRAY_FUNCTIONS as _ARRAY_FUNCTIONS
from shardwise._ops.keys import exact_random
from shardwise._rule import rule
from shardwise._tensor import ShardTensor
from shardwise._tensor.functions import full, redistribute
from shardwise._tensor.gather import no_gather

__all__ = [
    "GatherWarning",
    "ShardError",
    "ShardTensor",
    "arange",
    "collectives",
    "debug",
    "empty",
    "exact_random",
    "full",
    "gather",
    "init",
    "linspace",
    "load",
    "local_map",
    "no_gather",
    "ones",
    "parallel",
    "plan",
    "rand",
    "randint",
    "randn",
    "redistribute",
    "rule",
    "save",
    "scatter",
    "shard",
    "show",
    "sync",
    "testing",
    "trace",
    "zeros",
]


def __getattr__(name: str) -> object:
    """opt_einsum, which tensor libraries build on, looks for these in the package that a tensor's class comes from."""
    if name not in _ARRAY_FUNCTIONS:
        raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
    return _ARRAY_FUNCTIONS[name]
