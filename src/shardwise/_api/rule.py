"""Rules for users' own ops."""

import re
from typing import Any

from shardwise._compat.dispatcher import Op, OpFamily, op_of
from shardwise._compile.caching import USER_RULES
from shardwise._errors import ShardError
from shardwise._lowering.call import parameters_of
from shardwise._lowering.dispatch import intercept_ops
from shardwise._lowering.pattern import Pattern
from shardwise._ops import forms


def rule(op: Any, dims: str, *, summed: str = "", whole: str = "", added: str = "") -> None:
    """Say how the dims of an op relate, so that it runs on pieces instead of gathering.

    `op` is made by `torch.library.custom_op`, or is an entry of `torch.ops`; it needs a fake kernel.
    `dims` labels the dims of each tensor argument and result, as in "rows inner, inner cols -> rows cols".
    A label that every result has may be split. `summed` lists labels that the op adds up over, which may be
    split too, and `added` the arguments that it adds to that sum. `whole` lists labels that may not be split.
    A later rule for the same op replaces this one, in compiled functions too.
    """
    op = op_of(op)
    if not isinstance(op, Op | OpFamily):
        raise ShardError(f"rule takes an operator, but got {op!r}. Make one with torch.library.custom_op.")
    overloads = [op] if isinstance(op, Op) else [getattr(op, name) for name in op.overloads()]
    tensors = [[p.name for p in parameters_of(overload).values() if p.takes_tensors] for overload in overloads]
    problem = _problem(dims, summed, whole, added, max(tensors, key=len))
    if problem:
        raise ShardError(f"The rule {dims!r} for {op} {problem}")
    forms.rule(op, dims, summed=summed, whole=whole, added=added)
    USER_RULES.set(dict(sorted({**USER_RULES.value, str(op): (dims, summed, whole, added)}.items())))
    intercept_ops(overload.name() for overload in overloads)


def _problem(dims: str, summed: str, whole: str, added: str, tensors: list[str]) -> str:
    labels = set()
    for inputs, outputs in Pattern(dims).forms:
        words = [word for entry in (*inputs, *outputs) for word in entry]
        if odd := [word for word in words if not re.fullmatch(r"\.\.\.|[^\W\d]\w*\??", word)]:
            return f"has {odd[0]!r}, which is no label. Write names, `_` and `...`, with one arrow."
        if any(entry.count("...") > 1 for entry in (*inputs, *outputs)):
            return "has `...` twice for one tensor. Name the dims that one of them stands for."
        if len(inputs) != len(tensors):
            return f"labels {len(inputs)} arguments, but the op has the tensors {tensors}. Give an entry for each."
        labels |= {word.rstrip("?") for word in words}
    if unknown := set(f"{summed} {whole}".split()) - labels:
        return f"has no label {sorted(unknown)}. `summed` and `whole` list labels, separated by spaces."
    if unknown := set(added.split()) - set(tensors):
        return f"adds {sorted(unknown)}, but the op's tensors are {tensors}. `added` lists argument names."
    return ""
