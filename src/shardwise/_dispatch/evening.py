"""In a split model, a large op does not run on a few ranks alone: its operands are first cut anew."""

from typing import Any

from shardwise._dispatch.call import Call
from shardwise._dispatch.registry import Program, rule_for
from shardwise._layout.guessing import balanced_layout, is_large
from shardwise._tensor.local import redistributed

_KEEP_LAYOUT = "clone", "_to_copy", "new_"
"""Autograd makes a leaf's gradient with these."""


def evening(call: Call) -> Program | None:
    rule = rule_for(call.op)
    if not rule or not rule.reads_values or call.name.startswith(_KEEP_LAYOUT):
        return None
    split = [operand for operand in call.operands if operand.layout.splits]
    moves = [
        (o, better) for o in split if (better := balanced_layout(o.layout.reduced, tuple(o.tensor.shape), call.traced))
    ]
    # Beside an even operand, a small lopsided one is a row that broadcasts.
    if not (moves and len(moves) == len(split) and _gives_a_large_result(call)):
        moves = [(o, better) for o, better in moves if is_large(o.tensor.shape, o.tensor.itemsize)]
    op, places = call.op, [(operand.slot, better) for operand, better in moves]

    def program(*args: Any, **kwargs: Any) -> Any:
        moved = list(args)
        for slot, layout in places:
            slot.put(moved, kwargs, redistributed(slot.get(moved, kwargs), layout))
        return op(*moved, **kwargs)

    return program if places else None


def _gives_a_large_result(call: Call) -> bool:
    try:
        return any(out and is_large(out.shape, out.dtype.itemsize) for out in call.outputs)
    except NotImplementedError:  # torch cannot tell without data
        return False
