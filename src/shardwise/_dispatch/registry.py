"""The tables that say how each op works on split tensors.

An op can be registered in three ways, of which the first that fits is the best:

- A *rule* is data. It says how the dims of the operands and results relate, and shared code builds the program.
- A *lowering* builds the program itself, once for each kind of call. It can so work along a split dim.
- A *decomposition* computes the op from other ops, anew on each call.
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
"""A tensor's labels, one for each dim.

Dims with the same label have the same size, or size 1, and are split alike. None marks a dim that must be whole.
"""


class DimLabels(NamedTuple):
    """The labels of all operands and results of one call.

    For a matrix product, `inputs` is `[("rows", "inner"), ("inner", "cols")]`, `outputs` is `[("rows", "cols")]`, and
    `summed` is `{"inner"}`. A label may be split if every output either has it or is a sum over it.
    """

    inputs: Sequence[Labels]
    outputs: Sequence[Labels]
    summed: frozenset[Hashable] = frozenset()
    """The labels that the op sums over. If one of them is split, each rank gets a partial value of the result."""
    broadcasts: bool = True
    """Whether a dim of size 1 stands for any size of its label."""


@dataclass(frozen=True)
class Rule:
    """Describes an op that every rank can run on its own pieces. Register one with `rule` of `shardwise._ops`."""

    relate: Callable[[Call], DimLabels | None]
    """Labels the dims of a call, or returns None if the rule does not cover that call."""
    added: frozenset[str] = frozenset()
    """The arguments that are added to the sum over the summed labels, as a bias is, and so must count only once."""
    size: str | None = None
    """The name of an argument that gives the result's shape. Each rank passes the shape of its piece instead."""
    additive: bool = False
    """Whether `op(a + b)` is `op(a) + op(b)`, so that partial values can pass through without being reduced."""
    passes_gradient: bool = False
    """Whether each operand's gradient is the result's, if all arguments are tensors of one spec, as in `a + b`."""
    reads_values: bool = True
    """Whether the result depends on the values of the operands. That of `zeros_like` does not."""
    takes_empty: bool = False
    """Whether the op is correct on an empty piece, backward included. If not, such a piece is padded with one row."""
    channels_last: Callable[[Call], bool] | None = None
    """Tells whether the kernel keeps a channels-last operand's format, which a run on meta tensors does not show."""


class ViewPlan(NamedTuple):
    """Says how to take a view of a split tensor. The lowering of a view returns this in place of a program."""

    layouts: Sequence[Layout]
    """The layout of each result."""
    take: Callable[[Tensor], Any]
    """Takes the view of this rank's piece."""
    materialized: tuple[Shape, Layout] | None = None
    """The shape and layout to move the tensor to first, if it cannot be viewed where it is."""
    fetch: Callable[[Tensor], Tensor] | None = None
    """Makes the materialised view from the piece, if that takes more than a move. Such a view cannot be written to."""


T = TypeVar("T")
Ops = str | OpOverload | OpOverloadPacket | Iterable[Any]
"""Names some ops: an overload, all overloads of an op, a string such as "add sub.Tensor", or a list of those."""
Program = Callable[..., Any]
"""A program runs one kind of call on this rank's pieces. It takes the op's own arguments, and returns its results.

Everything that follows from shapes and layouts is decided when the program is built. It is cached, so it must hold no
tensor, and therefore no `Call`. If it returns NotImplemented, torch decomposes the op.
"""
Lowering = Callable[[Call], Program]
"""A lowering builds the program for a call, or returns NotImplemented."""
Handler = Callable[[Call], Any]
"""A decomposition's handler computes the result of a call from other ops, or returns NotImplemented."""


class OpTable(Generic[T]):
    """Maps ops to entries. An entry for one overload takes precedence over an entry for all overloads of its op.

    A table is also a decorator: `@table("add sub")` makes a function the entry of those ops.
    """

    def __init__(self) -> None:
        self.entries: dict[str, T] = {}

    def add(self, ops: Ops, entry: T) -> None:
        """Give `ops` their entry. A second one would hide the first, so it raises."""
        names = _names(ops)  # `ops` may be an iterator
        if taken := [name for name in names if name in self.entries]:
            raise ValueError(f"{taken[0]} already has the entry {self.entries[taken[0]]}. Extend that one.")
        self.replace(names, entry)

    def replace(self, ops: Ops, entry: T) -> None:
        """Give `ops` this entry in place of any other, as a user's rule does."""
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
"""Says when a decomposition is tried.

- "first": on every call, before anything else.
- "across": if the op has no rule or its rule needs a split dim whole, and no lowering takes the call.
- "into whole": for the in-place form of the op, before it gathers split values for a target that is whole.
- "sparse": in place of "across", if an operand is a sparse tensor.
"""

RULES: OpTable[Rule] = OpTable()
RULES_BY_TAG: dict[torch.Tag, Rule] = {}
"""The rules for all ops that have one of torch's tags, such as `pointwise`, and no rule of their own."""
lowering: OpTable[Callable[[Call], Any]] = OpTable()
"""`@lowering(ops)` registers a lowering.

It is tried if the op has no rule, or if its rule needs a split dim whole. That of a view returns a `ViewPlan` in place
of a program.
"""
program_wrapper: OpTable[Callable[[Call, Program], Program]] = OpTable()
"""`@program_wrapper(ops)` registers a function that may replace the program which has been planned for a call.

It gets the call and the program, and returns either that program or another around it. This serves special cases that
the cache key does not show, at no cost to the op's other calls. Views and writes have no wrappers.
"""
DECOMPOSITIONS: dict[Stage, OpTable[Decomposition]] = {stage: OpTable() for stage in get_args(Stage)}


def decomposition(
    ops: Ops, stage: Stage = "across", when: Callable[..., Any] | None = None
) -> Callable[[Handler], Handler]:
    """Return a decorator that registers a function as the decomposition of `ops` at `stage`.

    A decomposition of the stage "first" is tried on every call. To keep that cheap, pass `when`, which gets the op's
    own arguments and can rule a call out before a `Call` is made.
    """

    def register(handler: Handler) -> Handler:
        DECOMPOSITIONS[stage].add(ops, Decomposition(handler, when))
        return handler

    return register


def decomposition_for(op: OpOverload | str, stage: Stage) -> Handler | None:
    found = DECOMPOSITIONS[stage].find(op)
    return found.handler if found else None


def works_along_split_dims(op: OpOverload | str) -> bool:
    """Return whether the op has a lowering or a decomposition for calls that its rule cannot keep split."""
    return bool(lowering.find(op) or decomposition_for(op, "across") or decomposition_for(op, "sparse"))


def rule_for(op: OpOverload) -> Rule | None:
    """Return the op's own rule, or else that of one of its tags. Random ops do not get the latter."""
    rule = RULES.find(op)
    if rule is None and torch.Tag.nondeterministic_seeded not in op.tags:
        rule = next((RULES_BY_TAG[tag] for tag in op.tags if tag in RULES_BY_TAG), None)
    return rule
