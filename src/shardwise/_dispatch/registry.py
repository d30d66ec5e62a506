"""What is known about each op, in three kinds.

A rule is data: it says how an op's dims relate, and shared code makes the program. A lowering makes a program itself.
A decomposition spells an op in other ops, on each call.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar, get_args

import torch
from torch import Tensor

from shardwise._dispatch.call import Call
from shardwise._layout import Layout, Shape
from shardwise._torch.dispatcher import OpOverload, OpOverloadPacket, overload_of

Labels = Sequence[Hashable | None]
"""One label per dim. Dims with one label have one size, or size 1. None marks a dim that must be whole."""


class DimLabels(NamedTuple):
    """A label may be split if every output has it, or lacks it by summing over it."""

    inputs: Sequence[Labels]
    outputs: Sequence[Labels]
    summed: frozenset[Hashable] = frozenset()
    broadcasts: bool = True
    """Whether a dim of size 1 stands for any size of its label."""


@dataclass(frozen=True)
class Rule:
    relate: Callable[[Call], DimLabels | None]
    """None means that the rule does not cover this call."""
    added: frozenset[str] = frozenset()
    """Arguments that are added to the sum over the summed labels, and so must count once."""
    size: str | None = None
    """An argument that is the result's shape."""
    additive: bool = False
    """Whether the op on terms of sums gives a term of the result."""
    passes_gradient: bool = False
    """Whether, given like tensors and nothing else, each one's gradient is the result's."""
    reads_values: bool = True
    """False if the result does not depend on the values of the inputs."""
    takes_empty: bool = False
    """Whether the op is sound on an empty piece. If not, an empty rank pads its piece with one row."""
    channels_last: Callable[[Call], bool] | None = None
    """Whether the kernel answers channels last in kind, which a shape-only run does not tell."""


class ViewPlan(NamedTuple):
    """How to take a view of a split tensor."""

    layouts: Sequence[Layout]
    """Of each result."""
    take: Callable[[Tensor], Any]
    """The view of the local piece."""
    materialized: tuple[Shape, Layout] | None = None
    """The shape and layout to move the tensor to first, if it cannot be viewed where it is."""
    fetch: Callable[[Tensor], Tensor] | None = None
    """Makes the materialised view from the piece, if that is no mere move. Such a view cannot be written to."""


T = TypeVar("T")
Ops = str | OpOverload | OpOverloadPacket | Iterable[Any]
Program = Callable[..., Any]
"""Runs one kind of call on pieces, and takes the op's own arguments. All that follows from shapes and layouts is bound.

It holds no tensor, and so no `Call`. If it returns NotImplemented, torch takes the op apart.
"""
Lowering = Callable[[Call], Program]
"""Builds the program for a call, or returns NotImplemented."""
Handler = Callable[[Call], Any]
"""Computes an op from other ops, or returns NotImplemented."""


class OpTable(Generic[T]):
    """Entries for ops, or for all overloads of an op."""

    def __init__(self) -> None:
        self.entries: dict[str, T] = {}

    def add(self, ops: Ops, entry: T) -> None:
        self.entries.update(dict.fromkeys(_names(ops), entry))

    def __call__(self, ops: Ops) -> Callable[[T], T]:
        def register(entry: T) -> T:
            self.add(ops, entry)
            return entry

        return register

    def find(self, op: OpOverload | str) -> T | None:
        return self.entries.get(_name(op)) or self.entries.get(_name(op).partition(".")[0])


def _name(op: OpOverload | str) -> str:
    name = op if isinstance(op, str) else op.name()
    return name if "." in name else f"{name}.default"


def _names(ops: Any) -> list[str]:
    ops = overload_of(ops)
    if isinstance(ops, str):
        return [name if "::" in name else f"aten::{name}" for name in ops.split()]
    if isinstance(ops, OpOverload | OpOverloadPacket):
        return [_name(ops) if isinstance(ops, OpOverload) else ops._qualified_op_name]
    return [name for op in ops for name in _names(op)]


class Decomposition(NamedTuple):
    handler: Handler
    when: Callable[..., Any] | None


Stage = Literal["first", "across", "into whole", "sparse"]
"""When a decomposition is tried.

"first": on every call, before anything else. "across": if the op's rule would gather, or it has none, and no lowering
takes the call. "into whole": for the in-place form of the op, before it gathers split values for a whole target.
"sparse": in place of "across", if an operand is a sparse tensor.
"""

RULES: OpTable[Rule] = OpTable()
RULES_BY_TAG: dict[torch.Tag, Rule] = {}
"""Rules for whole families, by torch's own tags."""
lowering: OpTable[Callable[[Call], Any]] = OpTable()
"""Tried if an op's rule would gather, or it has none. That of a view returns an `ViewPlan` in place of a program."""
program_wrapper: OpTable[Callable[[Call, Program], Program]] = OpTable()
"""`@program_wrapper(ops)` registers a function that gets a call and the program planned for it, and returns either that
program or one around it. It serves a special case that the cache key does not show, and costs other calls nothing."""
DECOMPOSITIONS: dict[Stage, OpTable[Decomposition]] = {stage: OpTable() for stage in get_args(Stage)}


def decomposition(
    ops: Ops, stage: Stage = "across", when: Callable[..., Any] | None = None
) -> Callable[[Handler], Handler]:
    """At the first stage, `when` takes the op's arguments, and rules calls out before a `Call` is made."""

    def register(handler: Handler) -> Handler:
        DECOMPOSITIONS[stage].add(ops, Decomposition(handler, when))
        return handler

    return register


def decomposition_for(op: OpOverload | str, stage: Stage) -> Handler | None:
    found = DECOMPOSITIONS[stage].find(op)
    return found.handler if found else None


def works_along_split_dims(op: OpOverload | str) -> bool:
    """Whether the op has a way to work along a split dim."""
    return bool(lowering.find(op) or decomposition_for(op, "across") or decomposition_for(op, "sparse"))


def rule_for(op: OpOverload) -> Rule | None:
    rule = RULES.find(op)
    if rule is None and torch.Tag.nondeterministic_seeded not in op.tags:
        rule = next((RULES_BY_TAG[tag] for tag in op.tags if tag in RULES_BY_TAG), None)
    return rule
