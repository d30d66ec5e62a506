"""Checks of the arguments that `collectives` and ShardTensor have in common.

Each `*_problem` function returns a message, or "" if all is well. So a caller can first send it to the other ranks.
"""

import operator
from collections.abc import Iterable
from typing import Any

import torch

from shardwise._comm.reduce import OPS
from shardwise._refusal import refusal


def dim_problem(dim: Any, ndim: int) -> str:
    if type(dim) is int and -ndim <= dim < ndim:
        return ""
    fix = f"Use a dim from {-ndim} to {ndim - 1}." if ndim else "It has no dim to split; unsqueeze it first."
    return f"Dim {dim!r} is out of range for a tensor with {ndim} dims. {fix}"


def reduction_problem(op: Any, dtype: torch.dtype) -> str:
    if op not in OPS:
        return f"There is no reduction {op!r}. Use one of {', '.join(OPS)}."
    if op == "avg" and not (dtype.is_floating_point or dtype.is_complex):
        return f'The average of {dtype} values is not {dtype}. Cast to a floating dtype, or use "sum".'
    if op in ("min", "max") and dtype.is_complex:
        return f"{dtype} values have no {op}. Reduce their absolute value or their parts."
    return ""


def require(problem: str, caller: str, shape: Iterable[int]) -> None:
    """Raise if there is a `problem` with the tensor of `shape` that `caller` was given."""
    if problem:
        raise refusal(f"{caller} cannot take this tensor of shape {tuple(shape)}. {problem}")


def sizes_problem(given: Any, what: str, count: int | None = None) -> str:
    try:
        sizes = _integers(given)
    except TypeError:
        return f"{what} must be a sequence of integers, but is {given!r}."
    if count is not None and len(sizes) != count:
        return f"{what} must have one size for each of the {count} ranks, but is {list(sizes)}."
    if any(type(n) is int and n < 0 for n in sizes):
        return f"{what} must have no negative size, but is {list(sizes)}."
    return ""


def sizes_from(given: Any, what: str, count: int | None = None) -> tuple[int, ...]:
    """Return any sequence of integers as a tuple of sizes, and raise if `sizes_problem` finds one."""
    problem = sizes_problem(given, what, count)
    if problem:
        raise refusal(problem)
    return _integers(given)


def _integers(given: Any) -> tuple[Any, ...]:
    return tuple(n if isinstance(n, torch.SymInt) else operator.index(n) for n in given)
