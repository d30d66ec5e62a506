"""How to write an op's rule, which labels the dims of its operands and results.

Dims with the same label are split alike, and a dim with the label None must be whole. Most rules are a pattern, as in
`rule("mm", "rows inner, inner cols -> rows cols", summed="inner")`. Where the dims depend on the arguments, a rule is a
function from the call to its labels, as in `rule("cumsum", along("dim"))`.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from shardwise._dispatch.call import Call
from shardwise._dispatch.pattern import Pattern
from shardwise._dispatch.registry import RULES, DimLabels, Ops, Rule

LabelList = list[Hashable | None]
"""One label for each dim of a tensor, in a list that may be edited."""
LabelFunction = Callable[[Call], DimLabels | None]
"""Returns the labels of a call's operands and results, or None if the rule does not cover that call."""


def rule(
    ops: Ops, dims: str | LabelFunction, *, summed: str = "", whole: str = "", added: str = "", **options: Any
) -> None:
    """Register a rule for `ops`, which are aten names with spaces between them.

    `dims` is a pattern (see `_dispatch/pattern.py`) or a function. `summed` names the pattern's labels that the op sums
    over, and `whole` those that must not be split. `added` names the arguments that are added to that sum, such as a
    bias. The other `options` are the fields of `Rule`. An op with summed labels takes empty pieces by default.
    """
    options.setdefault("takes_empty", bool(summed))
    relate = Pattern(dims, summed, whole) if isinstance(dims, str) else dims
    RULES.add(ops, Rule(relate, frozenset(added.split()), **options))


def dims_named(call: Call, *names: str, ndim: int | None = None) -> list[int]:
    """Return the dims that the arguments `names` of `call` name, as numbers from 0.

    An argument that is None or an empty list means all dims. `ndim` is that of the first operand by default.
    """
    ndim = call.x.ndim if ndim is None else ndim
    found: list[int] = []
    for value in (call.get(name) for name in names):
        found += [value] if isinstance(value, int) else value or range(ndim)
    return [dim % ndim for dim in found] if ndim else []


def along(*names: str) -> LabelFunction:
    """Return the rule of an op that works along the dims in its arguments `names`, and treats the others independently.

    Operands with as many dims as the first match it, and the rest are whole. A result with fewer dims has lost the
    named ones.
    """

    def relate(call: Call) -> DimLabels | None:
        return independent_except(call, dims_named(call, *names))

    return relate


def independent_except(call: Call, dims: Iterable[int]) -> DimLabels:
    """Return labels that keep `dims` whole and let all others be split. It is `along` for dims given as numbers."""
    ndim, whole = call.x.ndim, set(dims)
    labels: LabelList = [None if dim in whole else dim for dim in range(ndim)]
    inputs = [labels if o.tensor.ndim == ndim else [None] * o.tensor.ndim for o in call.operands]
    ranks = [len(output.shape) if output else 0 for output in call.outputs]
    kept = [label for label in labels if label is not None]
    return DimLabels(inputs, [((labels if n >= ndim else kept) + [None] * n)[:n] for n in ranks], broadcasts=False)


def rearranging(order: Callable[[Call, LabelList], Sequence[Hashable | None]]) -> LabelFunction:
    """Return the rule of an op that rearranges the dims of one operand, as `permute` does.

    `order` gets the call and the operand's labels, and returns those of the result. A dim whose label is lost must be
    whole.
    """

    def relate(call: Call) -> DimLabels:
        labels: LabelList = list(range(call.x.ndim))
        return DimLabels([labels], [order(call, list(labels))] * len(call.outputs))

    return relate


def on_cpu(call: Call) -> bool:
    return call.x.device.type == "cpu"


def view_rule(ops: str, dims: Any, **options: Any) -> None:
    """Register a rule for views, which by default take empty pieces and keep partial values partial."""
    rule(ops, dims, **{"additive": True, "takes_empty": True, **options})
