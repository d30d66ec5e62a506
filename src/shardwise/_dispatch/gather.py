"""Runs an op on whole tensors as the last resort, and reports every such gather by a warning or an error."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ContextDecorator, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._collectives.move import move
from shardwise._comm.observers import OBSERVERS
from shardwise._comm.transfer import Transfer, finished
from shardwise._dispatch.call import RUNNING_STATISTICS, Call, Operand, parameters_of
from shardwise._dispatch.origins import user_frame
from shardwise._dispatch.propagation import loses_split
from shardwise._errors import GatherWarning, ScalingWarning
from shardwise._graph.collective_op import CollectiveOp, record_collective
from shardwise._layout import Layout
from shardwise._layout.guessing import is_large
from shardwise._layout.sizes import equal, guard_or_false
from shardwise._refusal import refusal
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import redistributed, whole
from shardwise._tensor.materialized import overwrite
from shardwise._tensor.placements import placements_of
from shardwise._tensor.scope import SCOPE
from shardwise._torch.dispatcher import tracking_versions, tree_map_only
from shardwise._torch.dynamo import is_past_dynamo, traced_stack
from shardwise._torch.tracing import size_hint

WARNED: set[tuple[str, int | None, str]] = set()
"""The warnings that have been given: the file, the line, and the op or the kind of warning."""


class no_gather(ContextDecorator):
    """Within this context, an op that would gather a split tensor raises ShardError instead of warning.

    The context applies to the whole process, backward included. Enter it outside compiled functions.

    Args:
        strict: Whether to raise for a ScalingWarning too. Leave it off if the job keeps a large tensor whole on
            purpose.
    """

    __module__ = "shardwise"
    _depth = 0
    _strict_depth = 0

    def __init__(self, *, strict: bool = False) -> None:
        self._strict = bool(strict)

    @torch.compiler.disable
    def __enter__(self) -> None:
        no_gather._depth += 1
        no_gather._strict_depth += self._strict

    @torch.compiler.disable
    def __exit__(self, *exception: object) -> None:
        no_gather._depth -= 1
        no_gather._strict_depth -= self._strict


class ExternalCall(NamedTuple):
    """Takes the place of a `Call` in a warning about something that is no aten op, such as a kernel or `tolist()`."""

    op: str
    traced: bool
    reason: str = ""
    """The reason why a kernel's rule cannot be used."""
    advice: str = ""
    """The end of the warning about a kernel without a rule. It is given once, whatever the size."""


@contextmanager
def without_gather_warnings() -> Iterator[None]:
    """Within this context, gathers do not warn, and do not use up their call site's one warning."""
    before = set(WARNED)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", GatherWarning)
        warnings.simplefilter("ignore", ScalingWarning)
        try:
            yield
        finally:
            WARNED.intersection_update(before)


def gather_warning(
    call: Call | ExternalCall, operands: Sequence[Operand], to_align: bool = False, piece_bytes: int = 0
) -> Callable[[], None]:
    """Return the function to call before each gather of `operands`, which warns, or raises inside `no_gather`.

    `to_align` says that the op could work on these pieces, and only the splits of the other operands force the gather.
    A split model's layouts are guesses, so there a gather warns only if it is large, and exceeds the `piece_bytes` of
    the result. `trace` shows them all.
    """
    tensors = " and ".join(
        f"{o.name} {tuple(map(size_hint, o.tensor.shape))} {list(placements_of(o.layout))}" for o in operands
    )
    size = sum(size_hint(operand.tensor.numel()) * operand.tensor.itemsize for operand in operands)
    guessed, count = operands[0].layout.mesh.keeps_split, sum(o.tensor.numel() * o.tensor.itemsize for o in operands)
    advice = call.advice if isinstance(call, ExternalCall) else ""
    quiet = guessed and not advice and (not is_large([count], 1) or guard_or_false(count <= piece_bytes))
    # Dynamo's own run defers nothing.
    quiet = quiet or (guessed and call.traced and not is_past_dynamo())
    reason = advice or f"{_reason(call, to_align)}, or call full_tensor() to gather on purpose."
    gather = _GatherNotice(str(call.op), f"{tensors}, {size:,} bytes", reason, len(operands), quiet, bool(advice))
    if not call.traced:
        return gather.announce

    def trace() -> None:
        gather.warn_for_graph()
        x = operands[0].tensor
        assert isinstance(x, ShardTensor)
        nothing = x._local.new_empty(0)
        record_collective("gather warning", CollectiveOp(gather.announce_in_graph), nothing, [], [0])

    return trace


def _reason(call: Call | ExternalCall, to_align: bool) -> str:
    if isinstance(call, ExternalCall) and call.reason:
        return f"{call.reason}. Change the rule"
    if isinstance(call, Call) and not (call.traced or SCOPE.in_model):
        written = [o.tensor for o in call.operands if parameters_of(call.op)[o.name].written]
        if any(type(x) is not ShardTensor and is_large(x.shape, x.itemsize) for x in written):
            return "to write into a plain tensor. Wrap the model or the loss that makes that with shardwise.split"
    if to_align:
        return "because the operands are split along dims that do not match. Split them alike"
    return "because it cannot work on these pieces. Redistribute to a dim that the op treats independently"


class _GatherNotice(NamedTuple):
    """Reports one gather to the user and to the observers. It holds no tensor, so programs and graphs can keep it."""

    op: str
    what: str
    reason: str
    operands: int
    quiet: bool
    is_kernel: bool

    def announce(self) -> None:
        if self.is_kernel:  # one warning for all its call sites, in both passes
            self._warn_once(False)
        elif not self.quiet:
            _warn(self.op, self.what, self.reason)
        self._tell_observers()

    def warn_for_graph(self) -> None:
        """Warn while tracing. A compilation runs the op several times, and only Dynamo's run knows the line."""
        self._warn_once(bool(traced_stack()) and not self.is_kernel)

    def _warn_once(self, for_this_line: bool) -> None:
        anywhere = "", None, self.op
        if not self.quiet and (for_this_line or no_gather._depth or anywhere not in WARNED):
            _warn(self.op, self.what, self.reason)
            WARNED.add(anywhere)

    def announce_in_graph(self, x: Tensor, numbers: list[int]) -> Transfer:
        """Report the gather as a compiled graph runs.

        The graph may run inside `no_gather`, or come from a cache, so that its backward was never traced here.
        """
        self.warn_for_graph()
        self._tell_observers()
        return finished(x.new_empty(0))

    def _tell_observers(self) -> None:
        for observer in OBSERVERS:
            observer.on_gathers(self.op, self.operands)


def gather_warning_for(
    call: Call | ExternalCall, moves: Iterable[tuple[Operand, Layout]], to_align: bool = False
) -> Callable[[], None] | None:
    """Return the `gather_warning` for those operands that lose a split on the way to their layouts, or None."""
    gathered = [operand for operand, layout in moves if loses_split(operand, layout)]
    return gather_warning(call, gathered, to_align) if gathered else None


def warn_of_gathers(call: Call, moves: Iterable[tuple[Operand, Layout]], to_align: bool = False) -> None:
    """Warn now about the operands that lose a split on the way to their layouts."""
    if warn := gather_warning_for(call, moves, to_align):
        warn()


def _warn(op: str, what: str, reason: str) -> None:
    site = user_frame()
    message = f"{op} at {site.filename}:{site.lineno} gathers {what}, {reason}"
    if no_gather._depth:
        raise refusal(f"Inside no_gather(): {message}")
    if (site.filename, site.lineno, op) not in WARNED:
        warnings.warn_explicit(message, GatherWarning, site.filename, site.lineno or 0)
        WARNED.add((site.filename, site.lineno, op))  # not reached if a filter makes the warning an error


def whole_arguments(call: Call) -> tuple[list[Any], dict[str, Any]]:
    """Gather all operands, with a warning, and return the call's `args` and `kwargs` with the whole tensors."""
    warn_of_gathers(call, [(operand, call.mesh.whole) for operand in call.operands])
    return call.map_operands(lambda operand: whole(operand.tensor))


def split_like(result: Tensor, operands: Sequence[tuple[Sequence[int], Layout]], any_ndim: bool = False) -> Tensor:
    """Split a whole result like the first operand whose split dims it has, at the same sizes.

    `operands` are their shapes and layouts. If none fits, the result stays plain.
    """
    for shape, layout in operands if result.layout is torch.strided else ():
        dims = layout.split_dims
        has_dims = dims and (max(dims) < result.ndim if any_ndim else len(shape) == result.ndim)
        if has_dims and equal([shape[d] for d in dims], [result.shape[d] for d in dims]):
            return redistributed(result, layout.reduced)
    return result


def gather_and_run(call: Call) -> Any:
    """Run the op on whole tensors. Writes go back to the pieces, and results are split again where they can be."""
    args, kwargs = whole_arguments(call)

    def split_again(result: Tensor) -> Tensor:
        if not call.has_split_operand and result.layout is torch.strided:
            return redistributed(result, call.mesh.whole)
        return split_like(result, [(operand.tensor.shape, operand.layout) for operand in call.operands])

    declared = call.op._schema.is_mutable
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
