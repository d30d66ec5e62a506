"""The last resort, never hidden: give every rank the whole of an operand."""

import inspect
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ContextDecorator, contextmanager, nullcontext
from traceback import FrameSummary
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._comm.collective_op import CollectiveOp, record
from shardwise._comm.move import move
from shardwise._comm.observers import OBSERVERS
from shardwise._comm.refusal import refusal
from shardwise._comm.transfer import Transfer, finished
from shardwise._compat.dispatcher import schema_of, tracking_versions, tree_map_only
from shardwise._compat.tracing import size_hint, traced_stack
from shardwise._errors import GatherWarning
from shardwise._lowering.call import RUNNING_STATISTICS, Call, Operand, parameters_of
from shardwise._lowering.propagation import loses_split
from shardwise._sharding import Layout
from shardwise._sharding.sizes import equal
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import redistributed, whole
from shardwise._tensor.materialized import overwrite
from shardwise._tensor.placements import placements_of

_LIBRARIES = tuple(os.path.dirname(str(sys.modules[name].__file__)) + os.sep for name in ("torch", "shardwise"))
_WARNED: set[tuple[str, int | None, str]] = set()


class no_gather(ContextDecorator):
    """Within this context, an op that would gather a split tensor raises ShardError instead of warning.

    It applies to the whole process, backward included. Enter it outside compiled functions.
    """

    __module__ = "shardwise"
    _depth = 0

    @torch.compiler.disable
    def __enter__(self) -> None:
        no_gather._depth += 1

    @torch.compiler.disable
    def __exit__(self, *exception: object) -> None:
        no_gather._depth -= 1


@contextmanager
def without_gather_warnings() -> Iterator[None]:
    """Gathers do not warn, and do not use up their call site's one warning."""
    before = set(_WARNED)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", GatherWarning)
        try:
            yield
        finally:
            _WARNED.intersection_update(before)


def gather_warning(call: Call, operands: Sequence[Operand], to_align: bool = False) -> Callable[[], None]:
    """The function to call before each gather of `operands`. `to_align`: only the other operands force it."""
    tensors = " and ".join(
        f"{o.name} {tuple(map(size_hint, o.tensor.shape))} {list(placements_of(o.layout))}" for o in operands
    )
    size = sum(size_hint(operand.tensor.numel()) * operand.tensor.itemsize for operand in operands)
    gather = _Gather(str(call.op), f"{tensors}, {size:,} bytes", to_align, len(operands))
    if not call.traced:
        return gather.announce

    def trace() -> None:
        gather.warn_for_graph()
        nothing = operands[0].tensor._local.new_empty(0)  # type: ignore[attr-defined]
        record("gather warning", CollectiveOp(gather.announce_in_graph), nothing, [], [0])

    return trace


class _Gather(NamedTuple):
    op: str
    what: str
    to_align: bool
    operands: int

    def announce(self) -> None:
        _warn(self.op, self.what, self.to_align)
        self._tell_observers()

    def warn_for_graph(self) -> None:
        """One compilation runs the op several times, and only Dynamo's run knows the user's line."""
        anywhere = "", None, self.op
        if traced_stack() or no_gather._depth or anywhere not in _WARNED:
            _warn(self.op, self.what, self.to_align)
            _WARNED.add(anywhere)

    def announce_in_graph(self, x: Tensor, numbers: list[int]) -> Transfer:
        """The graph may run inside `no_gather`, or come from a cache, so that its backward was never traced here."""
        self.warn_for_graph()
        self._tell_observers()
        return finished(x.new_empty(0))

    def _tell_observers(self) -> None:
        for observer in OBSERVERS:
            observer.gathering(self.op, self.operands)


def gather_warning_for(
    call: Call, moves: Iterable[tuple[Operand, Layout]], to_align: bool = False
) -> Callable[[], None] | None:
    """What to call before moving each operand to its layout, if any loses a split on the way."""
    gathered = [operand for operand, layout in moves if loses_split(operand, layout)]
    return gather_warning(call, gathered, to_align) if gathered else None


def warn_of_gathers(call: Call, moves: Iterable[tuple[Operand, Layout]], to_align: bool = False) -> None:
    if warn := gather_warning_for(call, moves, to_align):
        warn()


def _warn(op: str, what: str, to_align: bool) -> None:
    site = _user_frame()
    reason = (
        "because the operands are split along dims that do not match. Split them alike"
        if to_align
        else "because it cannot work on these pieces. Redistribute to a dim that the op treats independently"
    )
    message = (
        f"{op} at {site.filename}:{site.lineno} gathers {what}, {reason}, or call full_tensor() to gather on purpose."
    )
    if no_gather._depth:
        raise refusal(f"Inside no_gather(): {message}")
    if (site.filename, site.lineno, op) not in _WARNED:
        warnings.warn_explicit(message, GatherWarning, site.filename, site.lineno or 0)
        _WARNED.add((site.filename, site.lineno, op))  # not reached if a filter makes the warning an error


def _user_frame() -> FrameSummary:
    def is_users(filename: str) -> bool:
        return not filename.startswith((*_LIBRARIES, "<eval_with_key", "<frozen")) and "torchinductor" not in filename

    for summary in reversed(traced_stack()):
        if is_users(summary.filename):
            return summary
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return FrameSummary(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name, lookup_line=False)


def whole_arguments(call: Call) -> tuple[list[Any], dict[str, Any]]:
    warn_of_gathers(call, [(operand, call.mesh.whole) for operand in call.operands])
    return call.mapped(lambda operand: whole(operand.tensor))


def gather_and_run(call: Call) -> Any:
    """The op on whole tensors. Writes go back to the pieces, and results are split again where they can be."""
    args, kwargs = whole_arguments(call)

    def split_again(result: Tensor) -> Tensor:
        if result.layout is not torch.strided:
            return result
        if not call.splits_something:
            return redistributed(result, call.mesh.whole)
        for _, _, x, layout in call.operands:
            dims = layout.split_dims
            if dims and x.ndim == result.ndim and equal([x.shape[d] for d in dims], [result.shape[d] for d in dims]):
                return redistributed(result, layout.reduced)
        return result

    declared = schema_of(call.op).is_mutable
    with tracking_versions() if declared else nullcontext():
        results = call.op(*args, **kwargs)
    targets = {}
    for name, slot, x, layout in call.operands:
        if parameters_of(call.op)[name].written:
            value = slot.get(args, kwargs)
            targets[id(value)] = x
            if type(x) is ShardTensor:
                if not equal(value.shape, x.shape):
                    raise refusal(f"{call.op} cannot resize {x!r}. Use the op that returns a new tensor.")
                # Autograd counts no write to running statistics, and would take this one for an error.
                local = move(value.detach(), value.shape, call.mesh.whole, layout)
                overwrite(x, local, counted=name not in RUNNING_STATISTICS)
    return tree_map_only(Tensor, lambda t: targets[id(t)] if id(t) in targets else split_again(t), results)
