"""Split a tensor over ranks, in pieces of any size, and get what one process would give."""

import os as _os
from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

# First, since it checks that torch is new enough for the rest.
from shardwise import _torch  # noqa: F401

# isort: split
from shardwise import _compile, _ops, collectives, parallel, testing  # noqa: F401
from shardwise._api.batches import gather, scatter, shard
from shardwise._api.factories import arange, empty, linspace, ones, rand, randint, randn, zeros
from shardwise._api.local_map import local_map
from shardwise._api.ordering import order_graph
from shardwise._api.rule import rule
from shardwise._api.split.models import split, unsplit
from shardwise._api.tiling import tile
from shardwise._dispatch.gather import no_gather
from shardwise._errors import GatherWarning, ScalingWarning, ShardError
from shardwise._io.files.reading.load import load
from shardwise._io.files.reading.opening import Lazy
from shardwise._io.files.writing.save import save
from shardwise._io.loader.loader import DataLoader
from shardwise._ops.attention.settings import set_attention
from shardwise._ops.math.contractions import ARRAY_FUNCTIONS as _ARRAY_FUNCTIONS
from shardwise._ops.random.keys import exact_random
from shardwise._runtime.start import init
from shardwise._runtime.sync import no_sync, sync
from shardwise._tensor import ShardTensor
from shardwise._tensor.conversions import full, redistribute
from shardwise.integrations import _metrics  # noqa: F401
from shardwise.integrations import kernels as _kernels  # noqa: F401

if _TYPE_CHECKING:
    from shardwise._tools.debug import debug
    from shardwise._tools.plan import plan
    from shardwise._tools.show import show
    from shardwise._tools.trace import trace

_TOOLS = "debug", "plan", "show", "trace"
"""These are imported on first use."""

__all__ = [
    "DataLoader",
    "GatherWarning",
    "Lazy",
    "ScalingWarning",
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
    "no_sync",
    "ones",
    "order_graph",
    "parallel",
    "plan",
    "rand",
    "randint",
    "randn",
    "redistribute",
    "rule",
    "save",
    "scatter",
    "set_attention",
    "shard",
    "show",
    "split",
    "sync",
    "testing",
    "tile",
    "trace",
    "unsplit",
    "zeros",
]


def __getattr__(name: str) -> object:
    if name in _TOOLS:
        globals()[name] = getattr(_import_module(f"shardwise._tools.{name}"), name)
        return globals()[name]
    # opt_einsum, which tensor libraries build on, looks for these in the package that a tensor's class comes from.
    if name not in _ARRAY_FUNCTIONS:
        raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
    return _ARRAY_FUNCTIONS[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_TOOLS})


if _os.environ.get("SHARDWISE_DEBUG"):
    __getattr__("debug")  # which then checks the whole script
