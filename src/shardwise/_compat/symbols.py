"""Shortcuts for arithmetic on symbolic sizes, on which tracing spends most of its time."""

from collections.abc import Callable, Hashable
from functools import cache, wraps
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode
from torch.utils._sympy.functions import FloorDiv

_MEMO = "_shardwise_memo"
_OPERATORS = "add sub mul int_floordiv sym_min sym_max eq ne lt le gt ge and_ or_"


def memo_of(fake_mode: Any) -> dict[Hashable, Any]:
    """A table that lasts for one compilation: Dynamo's run of the ops, and AOTAutograd's three."""
    if fake_mode.shape_env is None:
        return {}
    _remember_arithmetic()
    return vars(fake_mode.shape_env).setdefault(_MEMO, {})  # type: ignore[no-any-return]


def has_memo(shape_env: Any) -> bool:
    """Whether an op of this compilation has met a ShardTensor."""
    return hasattr(shape_env, _MEMO)


def symbolic_key(value: Any) -> Any:
    """Equal for arguments with equal expressions for their sizes. Unlike `==` on those, it adds no guard."""
    if isinstance(value, Tensor):
        return symbolic_key(value.shape), symbolic_key(value.stride()), value.dtype, value.device
    if isinstance(value, list | tuple):
        return tuple(map(symbolic_key, value))
    return type(value), value.node.expr if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else value


@cache
def _remember_arithmetic() -> None:
    """PATCH. Torch works out the same few expressions for every tensor, and prints them for every node.

    Only compilations that have a `memo_of` remember them.
    """
    for name in _OPERATORS.split():
        setattr(SymNode, f"_{name}", _remembering(name, getattr(SymNode, f"_{name}")))
    for name in ("str", "maybe_as_int"):
        setattr(SymNode, name, _remembering_answer(name, getattr(SymNode, name)))


def _remembering(name: str, operator: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    @wraps(operator)
    def remembered(a: SymNode, b: Any) -> Any:
        memo = getattr(a.shape_env, _MEMO, None)
        if memo is None or type(b) is not SymNode:
            return operator(a, b)
        if mode := get_proxy_mode():  # which notes the operation, and then asks for it again without itself
            noted = vars(mode.tracer).setdefault(_MEMO, {})
            operands = name, *(id(n) if n.constant is None else (n.pytype, n.constant) for n in (a, b))
            if operands not in noted:
                noted[operands] = operator(a, b), a, b
            return noted[operands][0]
        key = name, a.expr, b.expr, a.pytype, b.pytype, a._hint, b._hint
        state = memo.get(key)
        if state is None:
            state = memo[key] = vars(operator(a, b))
            if name == "int_floordiv":
                state["_expr"] = _one_division(state["_expr"])
        node = object.__new__(SymNode)  # tracers tell nodes apart by their identity
        vars(node).update(state)
        return node

    return remembered


def _remembering_answer(name: str, question: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @wraps(question)
    def remembered(node: Any) -> Any:
        memo = getattr(node.shape_env, _MEMO, None)
        if memo is None:
            return question(node)
        key = name, node.expr, node.pytype
        answer = memo.get(key, memo)
        if answer is memo:
            answer = memo[key] = question(node)
        return answer

    return remembered


def _one_division(quotient: Any) -> Any:
    """(n // a + c) // b as (n + c * a) // (a * b). Each strided layer would nest the cuts one level deeper."""
    if type(quotient) is not FloorDiv:
        return quotient
    (constant, inner), outer = quotient.args[0].as_coeff_Add(), quotient.args[1]
    if type(inner) is not FloorDiv or not all(n.is_Integer and n > 0 for n in (inner.args[1], outer)):
        return quotient
    return FloorDiv(sympy.Add(inner.args[0], constant * inner.args[1]), inner.args[1] * outer)
