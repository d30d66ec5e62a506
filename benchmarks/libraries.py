"""The libraries under comparison, each on ranks of its own.

PhysicsNeMo patches torch when it is imported, and a failed call leaves collectives half done. With a pool for each
library, neither can touch another's figures.
"""

import functools
import importlib.util
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, distribute_module

import shardwise
from shardwise.testing._pool import RankError, RankPool
from tests.helpers.ranks import rank_mesh

from .checks import WrongNumbers
from .harness import DEVICE_TYPE, KEEP_FREED_MEMORY

PLAIN, SHARDWISE, DTENSOR, PHYSICSNEMO = "plain", "shardwise", "DTensor", "PhysicsNeMo"
PEERS = (DTENSOR, PHYSICSNEMO) if importlib.util.find_spec("physicsnemo") else (DTENSOR,)
LIBRARIES = (SHARDWISE, *PEERS)
OWN_TIMEOUT, PEER_TIMEOUT = 1800, 240

MODES = {
    "compiled": functools.partial(torch.compile, fullgraph=True, dynamic=False),
    "compiled in parts": functools.partial(torch.compile, dynamic=False),
    "eager": lambda function: function,
}

Wrap = Callable[[Tensor, DeviceMesh, Placement], Tensor]


def wrapper(library: str) -> Wrap:
    """On a rank: the library's `from_local` for even pieces, in its form that needs no traffic."""
    if library == PLAIN:
        return lambda local, mesh, placement: local
    if library == DTENSOR:
        return lambda local, mesh, placement: DTensor.from_local(local, mesh, [placement], run_check=False)
    kind = shardwise.ShardTensor if library == SHARDWISE else _physicsnemo().ShardTensor

    def wrap(local: Tensor, mesh: DeviceMesh, placement: Placement) -> Tensor:
        whole = tuple(n * mesh.size() if placement.is_shard(dim) else n for dim, n in enumerate(local.shape))
        return kind.from_local(local, mesh, [placement], sharding_shapes="chunk", global_shape=whole)

    return wrap


def on_pieces(library: str, function: Callable[..., Any], placement: Placement, mode: str) -> Callable[..., Any]:
    """On a rank: `function`, taking a local piece for its first argument.

    PhysicsNeMo's `from_local` breaks the graph, so it stays outside the compiled part.
    """
    mesh, wrap = rank_mesh(), wrapper(library)
    inner = MODES[mode](function) if library == PHYSICSNEMO else function

    def outer(local: Tensor, *rest: Any) -> Any:
        return inner(wrap(local, mesh, placement), *rest)

    return outer if library == PHYSICSNEMO else MODES[mode](outer)


def labelled(name: str, library: str, mode: str) -> str:
    return f"{name}, {mode}" + (" after from_local" if (library, mode) == (PHYSICSNEMO, "compiled") else "")


def prepared(library: str, model: nn.Module) -> nn.Module:
    """On a rank: the model as the library wants it for split inputs."""
    if library == DTENSOR:
        return distribute_module(model, rank_mesh())
    if library == PHYSICSNEMO:
        _physicsnemo().sync_module_over_mesh(model, rank_mesh())
    return shardwise.sync(model) if library == SHARDWISE else model


def reduced(gradient: Tensor) -> Tensor:
    """A weight's gradient, fit for an optimizer. DTensor leaves its sum pending."""
    return gradient if type(gradient) is Tensor else gradient.full_tensor()


def _physicsnemo() -> Any:
    from physicsnemo import domain_parallel

    domain_parallel.register_custom_ops()  # does not happen by itself without CUDA
    return domain_parallel


@dataclass(frozen=True)
class Failure:
    """Why a peer has no figure, in a few words."""

    reason: str


Run = Callable[..., list[Any] | Failure]


@contextmanager
def pools(
    size: int = 2, env: Mapping[str, str] | None = KEEP_FREED_MEMORY, peer_timeout: float = PEER_TIMEOUT
) -> Iterator[Run]:
    """Gives `run(library, function, *args)`, which returns each rank's result.

    A peer that raises, crashes or hangs gives a `Failure`, and gets new ranks. Any other failure ends the run.
    """
    with ExitStack() as stack:
        own, *others = (stack.enter_context(RankPool(size, device_type=DEVICE_TYPE, env=env)) for _ in LIBRARIES)
        of_peer = dict(zip(PEERS, others))

        def run(library: str, function: Callable[..., Any], *args: Any) -> list[Any] | Failure:
            if library not in of_peer:
                return own.run(function, *args, timeout=OWN_TIMEOUT)
            try:
                return of_peer[library].run(_with_short_errors, function, *args, timeout=peer_timeout)
            except RankError as error:
                return _failure(error, peer_timeout)

        yield run


def _with_short_errors(function: Callable[..., Any], *args: Any) -> Any:
    """Makes the traceback end in one line that says what happened."""
    warnings.simplefilter("ignore", FutureWarning)  # a peer's own business, and it would break up the tables
    try:
        return function(*args)
    except WrongNumbers:
        raise
    except Exception as error:
        cause = getattr(error, "inner_exception", error)  # the compiler wraps what its backend raises
        first_sentence = str(cause).strip().partition("\n")[0].partition(". ")[0]
        message = textwrap.shorten(first_sentence, 100, placeholder=" ...")
        raise RuntimeError(f"raises {type(cause).__name__}: {message}".replace("|", "/")) from error


def _failure(error: RankError, timeout: float) -> Failure:
    # A crash makes the other ranks raise, and an exception makes them hang.
    outcomes = {report.outcome: report.details for report in reversed(error.reports)}
    if "crashed" in outcomes:
        return Failure("crashes")
    if "raised" in outcomes:
        return Failure(outcomes["raised"].strip().splitlines()[-1].partition(": ")[2])
    return Failure(f"not done after {timeout:g} s")
