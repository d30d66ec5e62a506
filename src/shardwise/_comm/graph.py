"""How traffic appears in a compiled graph: as calls of one op, which plans at run time.

A graph therefore holds no tensor and no guard per peer, whatever the sizes. The calls are chained as
effects, so ranks whose graphs differ, as one with an empty piece does, still make the same calls in the
same order. Inductor runs each call as a start and a wait, as far apart as the data allows.

Work that alternates with traffic once per peer, as a ring does, is one call of a second op in the same chain.
"""

import hashlib
import heapq
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise._comm.pending import Pending, arrived
from shardwise._comm.refusal import if_refused
from shardwise._comm.transfer import Transfer, finished
from shardwise._torch.dispatcher import is_traced, never_compile
from shardwise._torch.nodes import never_recomputed
from shardwise._torch.tracing import order_calls, unknown_size


class Errand(NamedTuple):
    """What a call does. Its result must be new and contiguous."""

    start: Callable[[Tensor, list[int]], Transfer]
    integers: bool = False
    """Whether the result is int64 on the CPU, and not of the input's dtype and device."""


class Procedure(NamedTuple):
    """What a call with many steps does. Its results must be new and contiguous."""

    run: Callable[[list[Tensor], list[int]], list[Tensor]]
    blanks: Callable[[list[Tensor], list[int]], list[Tensor]]
    """Tensors like the results, from the same arguments. The numbers may be symbolic."""


_ERRANDS: dict[str, Errand] = {}
_PROCEDURES: dict[str, Procedure] = {}
_FENCE = Errand(lambda x, _: finished(x.new_empty(0)))


def record(
    name: str,
    errand: Errand,
    x: Tensor,
    numbers: Sequence[int],
    shape: Sequence[int],
    stand_in: Callable[[str], None] | None = None,
) -> Tensor:
    """Put a call into the graph being traced. `name` must tell this errand from any other."""
    name = f"{name} {_prepare()}"
    _ERRANDS[name] = errand
    if_refused(stand_in)
    with never_recomputed():
        return _transfer_op(x, name, numbers, shape)


def perform(name: str, procedure: Procedure, tensors: Sequence[Tensor], numbers: Sequence[int]) -> list[Tensor]:
    """Run a procedure outside autograd, or put a call into the graph. `name` must tell it from any other."""
    if not any(map(is_traced, tensors)):
        return _run(procedure, tensors, numbers)
    name = f"{name} {_prepare()}"
    _PROCEDURES[name] = procedure
    # Inductor keeps starts, but no other effect, in their place among torch's own collectives.
    record("fence", _FENCE, tensors[0].new_empty(0), [], [0])
    with never_recomputed():
        results: list[Tensor] = _procedure_op(tensors, name, numbers)
    record("fence", _FENCE, tensors[0].new_empty(0), [], [0])
    return results


def deliver(transfer: Transfer, like: Tensor, shape: Sequence[int], wait: bool) -> Tensor:
    return transfer.wait() if wait else Pending.of(transfer, tuple(shape), like.dtype, like.device)


def integers_of(table: Tensor) -> list[int]:
    """`table.tolist()`, also under Dynamo, which must inline this to learn of the new symbols."""
    if not torch.compiler.is_compiling():
        return table.tolist()
    return [_integer_op(table, index) for index in range(table.shape[0])]


@cache
def _prepare() -> str:
    """Set Inductor up, and return a digest of our source, which keeps other versions' cached code out."""
    from shardwise._torch.inductor import split_in_two

    split_in_two(
        _transfer_op, {torch.ops.shardwise.start.default: _start, torch.ops.shardwise.wait.default: _wait}, overlap
    )
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:8]


def overlap(needs: list[set[int]], starts: list[bool], waits: list[bool]) -> list[int]:
    """A topological order: first what the next start needs, waits last, and otherwise the order given."""
    count = len(needs)
    users: list[list[int]] = [[] for _ in needs]
    feeds = [i if start else count for i, start in enumerate(starts)]
    for i in reversed(range(count)):
        for j in needs[i]:
            users[j].append(i)
            feeds[j] = min(feeds[j], feeds[i])

    def priority(i: int) -> tuple[bool, int, int]:
        return waits[i], feeds[i], i

    missing = [len(need) for need in needs]
    ready, order = sorted(priority(i) for i in range(count) if not missing[i]), []
    while ready:
        order.append(heapq.heappop(ready)[-1])
        for j in users[order[-1]]:
            missing[j] -= 1
            if not missing[j]:
                heapq.heappush(ready, priority(j))
    return order


@never_compile
def _transfer(x: Tensor, name: str, numbers: list[int], shape: list[int]) -> Tensor:
    return _ERRANDS[name].start(arrived(x), numbers).wait()


@never_compile
def _start(x: Tensor, name: str, numbers: list[int], shape: list[int]) -> Tensor:
    ticket = x.new_empty(0)
    vars(ticket)["transfer"] = _ERRANDS[name].start(x, numbers)
    return ticket


@never_compile
def _wait(ticket: Tensor, x: Tensor, name: str, numbers: list[int], shape: list[int]) -> Tensor:
    transfer: Transfer = vars(ticket).pop("transfer")
    return transfer.wait()


def _run(procedure: Procedure, tensors: Sequence[Tensor], numbers: Sequence[int]) -> list[Tensor]:
    with torch.no_grad(), torch.autocast(tensors[0].device.type, enabled=False):
        return procedure.run([arrived(x) for x in tensors], list(numbers))


@never_compile
def _procedure(tensors: list[Tensor], name: str, numbers: list[int]) -> list[Tensor]:
    return _run(_PROCEDURES[name], tensors, numbers)


def _blanks(tensors: list[Tensor], name: str, numbers: list[int]) -> list[Tensor]:
    return _PROCEDURES[name].blanks(tensors, numbers)


def _result(x: Tensor, name: str, numbers: list[int], shape: list[int]) -> Tensor:
    return x.new_empty(shape, dtype=torch.int64, device="cpu") if _ERRANDS[name].integers else x.new_empty(shape)


_LIBRARY = torch.library.Library("shardwise", "DEF")
_CALL = "Tensor x, str name, SymInt[] numbers, SymInt[] shape"
for _schema, _kernel, _fake in (
    (f"transfer({_CALL}) -> Tensor", _transfer, _result),
    (f"start({_CALL}) -> Tensor", _start, lambda x, *_: x.new_empty(0)),
    (f"wait(Tensor ticket, {_CALL}) -> Tensor", _wait, lambda _, *call: _result(*call)),
    ("procedure(Tensor[] tensors, str name, SymInt[] numbers) -> Tensor[]", _procedure, _blanks),
    # One node per symbol: the partitioner passes no other kind of binding on to the backward graph.
    ("integer(Tensor table, int index) -> SymInt", lambda t, i: int(t[i]), lambda *_: unknown_size()),
):
    _name = _LIBRARY.define(_schema, tags=(torch.Tag.cudagraph_unsafe, torch.Tag.flexible_layout))
    _LIBRARY.impl(_name, _kernel, "CompositeExplicitAutograd")  # type: ignore[arg-type]
    torch.library.register_fake(f"shardwise::{_name}", _fake, lib=_LIBRARY)  # type: ignore[arg-type]
order_calls(_LIBRARY, "shardwise::transfer")
order_calls(_LIBRARY, "shardwise::procedure")
_procedure_op = torch.ops.shardwise.procedure.default
_transfer_op = torch.ops.shardwise.transfer.default
_integer_op = torch.ops.shardwise.integer.default
