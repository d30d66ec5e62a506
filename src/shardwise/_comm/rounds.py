"""Work on several tensors that takes several collectives, as one call of a compiled graph.

The work runs eagerly when the graph does, so its messages may depend on the data and on the peers' sizes.
The calls are in the same chain of effects as those of `graph.py`.
"""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from shardwise._comm.graph import _prepare
from shardwise._comm.pending import arrived
from shardwise._comm.refusal import if_refused
from shardwise._torch.dispatcher import is_traced, never_compile
from shardwise._torch.nodes import never_recomputed
from shardwise._torch.tracing import order_calls

Work = Callable[[list[Tensor], list[int]], Tensor]
"""Its result is new and contiguous, with the first tensor's dtype and device."""

_WORKS: dict[str, Work] = {}


def in_rounds(name: str, work: Work, tensors: Sequence[Tensor], numbers: Sequence[int], shape: Sequence[int]) -> Tensor:
    """`work(tensors, numbers)`, which has `shape`. `name` must tell this work from any other."""
    if not any(map(is_traced, tensors)):
        return work([arrived(x) for x in tensors], list(numbers))
    name = f"{name} {_prepare_rounds()}"
    _WORKS[name] = work
    if_refused(None)
    with never_recomputed():
        return _rounds_op(list(tensors), name, list(numbers), list(shape))  # type: ignore[no-any-return]


@cache
def _prepare_rounds() -> str:
    from shardwise._torch.ordering import lower_as_collective

    lower_as_collective(_rounds_op)
    return _prepare()


@never_compile
def _rounds(tensors: list[Tensor], name: str, numbers: list[int], shape: list[int]) -> Tensor:
    return _WORKS[name]([arrived(x) for x in tensors], numbers)


_LIBRARY = torch.library.Library("shardwise", "FRAGMENT")
_LIBRARY.define(
    "rounds(Tensor[] tensors, str name, SymInt[] numbers, SymInt[] shape) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe, torch.Tag.flexible_layout),
)
_LIBRARY.impl("rounds", _rounds, "CompositeExplicitAutograd")
torch.library.register_fake("shardwise::rounds", lambda xs, name, numbers, shape: xs[0].new_empty(shape), lib=_LIBRARY)
order_calls(_LIBRARY, "shardwise::rounds")
_rounds_op = torch.ops.shardwise.rounds.default
