"""Work on several tensors that takes several collectives, as one call of a compiled graph.

The work runs eagerly when the graph does, so its messages may depend on the data and on the peers' sizes.
The calls are in the same chain of effects as those of `graph.py`.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise._comm.async_tensor import arrived
from shardwise._comm.collective_op import define_op, prepare
from shardwise._comm.refusal import if_refused
from shardwise._compat.dispatcher import is_traced, never_compile
from shardwise._compat.nodes import never_recomputed


class Procedure(NamedTuple):
    """What a call does. Its results must be new and contiguous."""

    run: Callable[[list[Tensor], list[int]], list[Tensor]]
    blanks: Callable[[list[Tensor], list[int]], list[Tensor]]
    """Tensors like the results, from the same arguments. The numbers may be symbolic."""


Work = Callable[[list[Tensor], list[int]], Tensor]

_PROCEDURES: dict[str, Procedure] = {}


def perform(name: str, procedure: Procedure, tensors: Sequence[Tensor], numbers: Sequence[int]) -> list[Tensor]:
    """Run a procedure outside autograd, or put a call into the graph. `name` must tell it from any other."""
    if not any(map(is_traced, tensors)):
        return _run(procedure, tensors, numbers)
    name = f"{name} {_prepare()}"
    _PROCEDURES[name] = procedure
    if_refused(None)
    with never_recomputed():
        return _procedure_op(list(tensors), name, list(numbers))  # type: ignore[no-any-return]


def in_rounds(name: str, work: Work, tensors: Sequence[Tensor], numbers: Sequence[int], shape: Sequence[int]) -> Tensor:
    """`perform` for one result of `shape`, with the first tensor's dtype. Eager work is open to autograd."""
    if not any(map(is_traced, tensors)):
        return work([arrived(x) for x in tensors], list(numbers))
    ndim = len(shape)
    procedure = Procedure(lambda xs, ns: [work(xs, ns[ndim:])], lambda xs, ns: [xs[0].new_empty(ns[:ndim])])
    return perform(f"{name} {ndim}", procedure, tensors, [*shape, *numbers])[0]


@cache
def _prepare() -> str:
    from shardwise._compat.inductor import lower_as_collective

    lower_as_collective(_procedure_op)
    return prepare()


def _run(procedure: Procedure, tensors: Sequence[Tensor], numbers: Sequence[int]) -> list[Tensor]:
    with torch.no_grad(), torch.autocast(tensors[0].device.type, enabled=False):
        return procedure.run([arrived(x) for x in tensors], list(numbers))


@never_compile
def _procedure(tensors: list[Tensor], name: str, numbers: list[int]) -> list[Tensor]:
    return _run(_PROCEDURES[name], tensors, numbers)


def _blanks(tensors: list[Tensor], name: str, numbers: list[int]) -> list[Tensor]:
    return _PROCEDURES[name].blanks(tensors, numbers)


_procedure_op = define_op(
    "procedure(Tensor[] tensors, str name, SymInt[] numbers) -> Tensor[]", _procedure, _blanks, ordered=True
)
