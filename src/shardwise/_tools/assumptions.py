"""Chooses the values that a dry run gives to code which reads a tensor that has none."""

import math
import sys
from collections import defaultdict
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from shardwise._comm.observers import activity
from shardwise._stack import owner_of
from shardwise._tools.bytecode import Position, is_compared, must_raise, position_at
from shardwise._tools.sites import Site, frames_of_pass
from shardwise._torch.dispatcher import OpOverload

_aten = torch.ops.aten
_KEEP_TRUE = ["mul", "bitwise_and", "logical_and", "all", "any", "_is_all_true", "stack", "cat", "clone", "_to_copy"]
_PRINTING = "__repr__", "__format__"
NEAR_OPS, NEAR_READS = 200, 4
"""An error is blamed on a guess only if it comes within this many ops and guesses of it."""

Expression = tuple[Position, ...]
"""An expression that reads a value is identified by its position and those of the calls that lead to it."""


class Guess(NamedTuple):
    """A value that was made up for a read."""

    expression: Expression
    others: tuple[Any, ...]
    """The other values that are worth trying there."""
    ops: int
    """How many ops had run before the read."""


class Reads:
    """The numbers that Python reads from tensors, by the user's line.

    What follows from small inputs, such as token ids, is really computed, but its values are lost at the first
    collective. A dry run on one rank keeps them, and any rank of a split step would read the same. Other values are
    guessed. `chosen` has the guesses that replace the first one, because the model's own checks refused that.
    """

    def __init__(self, on_one_rank: "Reads | None", chosen: dict[Expression, Any], guesses_integers: bool) -> None:
        self.values: dict[Any, list[Any]] = defaultdict(list)
        self._answers = on_one_rank.values if on_one_rank else {}
        self._chosen, self._guesses_integers = chosen, guesses_integers
        self._guesses: list[Guess] = []
        self.lacked_one = False
        self.ops = 0
        """How many ops have run. Those on scalars do not count, since printing a tensor makes thousands."""

    def note(self, site: Site, x: Tensor, value: Any) -> Any:
        """Record a read, and return its `value`. For None, return what the run on one rank read there, if anything."""
        key = site.place, x.dtype
        answers, count = self._answers.get(key, ()), len(self.values[key])
        if value is None and count < len(answers):
            value = answers[count]
        self.lacked_one |= value is None
        self.values[key].append(value)
        return value

    def guess(self, dtype: torch.dtype, likely: bool) -> Any:
        """Return a value for the current read, or None for an integer that may become a size."""
        stack = [
            f for f in frames_of_pass(sys._getframe(1)) if not owner_of(f.f_code.co_filename).startswith("shardwise/")
        ]
        expression = tuple(position_at(frame.f_code, frame.f_lasti) for frame in stack)
        is_printed = any(at.code.co_name in _PRINTING for at in expression)
        users = [at for at in expression if owner_of(at.code.co_filename) == "user"]
        options: tuple[Any, ...]
        if dtype is torch.bool:
            options = likely, not likely
        elif dtype.is_floating_point or dtype.is_complex:
            options = 0.0, 1.0, 0.5
        elif self._guesses_integers and users and is_compared(users[0]):
            options = 0, 1
        else:
            return None
        if expression not in self._chosen and not is_printed:
            self._guesses.append(Guess(expression, options[1:], self.ops))
        return self._chosen.get(expression, options[0])

    def suspects(self, error: BaseException) -> list[tuple[Expression, Any]]:
        """Return the other guesses that might avoid `error`, latest first."""
        if not _is_failed_check(error):
            return []
        near = [guess for guess in self._guesses[-NEAR_READS:] if self.ops - guess.ops <= NEAR_OPS]
        return list(dict.fromkeys((guess.expression, value) for guess in reversed(near) for value in guess.others))


def _is_failed_check(error: BaseException) -> bool:
    """Whether the model has refused a value. Another guess must not take it round a line that cannot be planned."""
    step = (error.__cause__ or error).__traceback__
    while step and (owner := owner_of(step.tb_frame.f_code.co_filename)) != "shardwise/_tools/dry_run.py":
        if not owner.startswith("shardwise/") and must_raise(step.tb_frame.f_code, step.tb_lasti):
            return True
        step = step.tb_next
    return step is None and isinstance(error, ArithmeticError | ValueError)  # as from `math.log(loss.item())`


def is_true_if_finite(op: OpOverload, args: Any, operands_are: list[bool]) -> bool:
    """Whether the op is a step of `isfinite(x).all()`, which reaches a dry run as `(x == x) * (abs(x) != inf)`."""
    if op is _aten.eq.Tensor:
        return args[0] is args[1]
    if op is _aten.ne.Scalar:
        return bool(args[1] == math.inf)
    return any(operands_are) and all(operands_are) and op.overloadpacket.__name__ in _KEEP_TRUE


def trusting_classes() -> AbstractContextManager[object]:
    """Patch `one_hot` so that a dry run passes its check of the classes.

    Torch reads their range in C++, where a dry run cannot tell a check from a size.
    """
    one_hot = torch.nn.functional.one_hot

    def checked(tensor: Tensor, num_classes: int = -1) -> Tensor:
        with activity("validation" if num_classes != -1 else ""):
            return one_hot(tensor, num_classes)

    return patch.object(torch.nn.functional, "one_hot", checked)


def keeping_every_element(op: OpOverload, args: Any) -> Tensor | None:
    """Return, on the meta device, the largest result of an op that picks by boolean masks. Other ops give None."""
    x = args[0]
    if op is _aten.nonzero.default:
        return torch.empty(x.numel(), x.ndim, dtype=torch.int64, device="meta")
    if op is _aten.masked_select.default:
        return torch.empty(torch.broadcast_shapes(x.shape, args[1].shape).numel(), dtype=x.dtype, device="meta")
    if op is not _aten.index.Tensor:
        return None
    indices: list[Tensor | None] = []
    for index in args[1]:
        if index is not None and index.dtype is torch.bool:
            indices += [torch.empty(index.numel(), dtype=torch.int64, device="meta")] * index.ndim
        else:
            indices.append(None if index is None else torch.empty_like(index, device="meta"))
    return op(torch.empty_like(x, device="meta"), indices)
