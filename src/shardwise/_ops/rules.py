"""The ways to write a rule."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from shardwise._dispatch.call import Call
from shardwise._dispatch.pattern import Pattern
from shardwise._dispatch.registry import RULES, DimLabels, Ops, Rule

LabelList = list[Hashable | None]
LabelFunction = Callable[[Call], DimLabels | None]


def rule(
    ops: Ops, dims: str | LabelFunction, *, summed: str = "", whole: str = "", added: str = "", **options: Any
) -> None:
    """`dims` is a pattern, or a function for dims that depend on arguments. See `Rule` for the options."""
    options.setdefault("takes_empty", bool(summed))
    relate = Pattern(dims, summed, whole) if isinstance(dims, str) else dims
    RULES.add(ops, Rule(relate, frozenset(added.split()), **options))


def dims_named(call: Call, *names: str, ndim: int | None = None) -> list[int]:
    """The dims that these arguments name, from 0. None or an empty list means all dims."""
    ndim = call.x.ndim if ndim is None else ndim
    found: list[int] = []
    for value in (call.get(name) for name in names):
        found += [value] if isinstance(value, int) else value or range(ndim)
    return [dim % ndim for dim in found] if ndim else []


def along(*names: str) -> LabelFunction:
    """The op works along the dims that these arguments name, and treats the others independently.

    Operands with as many dims as the first match it, and the rest are whole. A result with fewer dims
    has lost the named ones.
    """

    def relate(call: Call) -> DimLabels | None:
        return independent_except(call, dims_named(call, *names))

    return relate


def independent_except(call: Call, dims: Iterable[int]) -> DimLabels:
    ndim, whole = call.x.ndim, set(dims)
    labels: LabelList = [None if dim in whole else dim for dim in range(ndim)]
    inputs = [labels if o.tensor.ndim == ndim else [None] * o.tensor.ndim for o in call.operands]
    ranks = [len(output.shape) if output else 0 for output in call.outputs]
    kept = [label for label in labels if label is not None]
    return DimLabels(inputs, [((labels if n >= ndim else kept) + [None] * n)[:n] for n in ranks], broadcasts=False)


def rearranging(order: Callable[[Call, LabelList], Sequence[Hashable | None]]) -> LabelFunction:
    """A rule for one operand, from a function that rearranges its labels. A label that is lost must be whole."""

    def relate(call: Call) -> DimLabels:
        labels: LabelList = list(range(call.x.ndim))
        return DimLabels([labels], [order(call, list(labels))] * len(call.outputs))

    return relate


def on_cpu(call: Call) -> bool:
    return call.x.device.type == "cpu"


def view_rule(ops: str, dims: Any, **options: Any) -> None:
    rule(ops, dims, **{"additive": True, "takes_empty": True, **options})
