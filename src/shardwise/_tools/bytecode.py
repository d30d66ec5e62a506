"""Reads from a function's bytecode how it uses the value that it is computing."""

import dis
from functools import lru_cache
from itertools import islice
from types import CodeType
from typing import NamedTuple

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_NEVER_FALL_THROUGH = "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"


class Position(NamedTuple):
    """One instruction of a function.

    Unlike the offset of a call, it stays the same when Python specialises the code.
    """

    code: CodeType
    start: tuple[int, int]
    """The line and column at which its source begins."""
    end: tuple[int, int]
    jump: int
    """This is the offset of a jump, since the jumps of `if a or b` have the same source. It is 0 for the rest."""


def _position(code: CodeType, source: tuple[int | None, ...], jump: int = 0) -> Position:
    line, end_line, column, end_column = (number or 0 for number in source)
    return Position(code, (line, column), (end_line, end_column), jump)


@lru_cache(maxsize=4096)
def position_at(code: CodeType, offset: int) -> Position:
    source = next(islice(code.co_positions(), offset // 2, None))
    return _position(code, source, offset if code.co_code[offset] in _JUMPS else 0)


def is_compared(at: Position) -> bool:
    """Whether the expression is a part of a comparison, as the call is in `assert ids.max().item() < count`."""
    steps = [step for step in dis.get_instructions(at.code) if step.opname == "COMPARE_OP"]
    around = [_position(at.code, step.positions) for step in steps if step.positions]
    return any(found.start <= at.start and at.end <= found.end for found in around)


def must_raise(code: CodeType, offset: int) -> bool:
    """Whether every way on from `offset` ends in a `raise`, as while the message of a failed `assert` is made."""
    steps = list(dis.get_instructions(code))
    numbers = {step.offset: number for number, step in enumerate(steps)}
    left, seen = [max(number for start, number in numbers.items() if start <= offset)], set[int]()
    while left:
        if (number := left.pop()) not in seen:
            seen.add(number)
            step = steps[number]
            left += [numbers[step.argval]] if step.opcode in _JUMPS else []
            left += [number + 1] if step.opname not in _NEVER_FALL_THROUGH and "RETURN" not in step.opname else []
    names = {steps[number].opname for number in seen}
    return "RAISE_VARARGS" in names and not any("RETURN" in name or "YIELD" in name for name in names)
