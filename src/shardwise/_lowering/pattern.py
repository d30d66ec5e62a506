"""The one-line notation for rules, such as "... inner, cols inner, cols? -> ... cols".

Before the arrow is one entry for each tensor argument, and after it one for each result. An entry has one
label per dim. `_` is a dim that must be whole, `...` is any number of dims that broadcast, and `name?` is a
leading dim that may be missing. Arguments beyond the last entry are whole. Results beyond the last entry
repeat it, and their extra trailing dims are whole. Without an arrow, the results are `...`.
`|` separates alternatives; the first that fits the arguments' numbers of dims is used.
"""

import re
from collections.abc import Hashable
from typing import NamedTuple

from shardwise._lowering.call import Call, parameters_of
from shardwise._lowering.registry import Dims

_Entry = list[str]


class _Form(NamedTuple):
    inputs: list[_Entry]
    outputs: list[_Entry]


class Pattern:
    def __init__(self, text: str, summed: str = "", whole: str = "") -> None:
        self.summed, self.forms = frozenset(summed.split()), []
        text = re.sub(r"\w+", lambda word: "_" if word[0] in whole.split() else word[0], text)
        for form in text.split("|"):
            inputs, arrow, outputs = form.partition("->")
            self.forms.append(_Form(_entries(inputs), _entries(outputs if arrow else "...")))

    def __call__(self, call: Call) -> Dims | None:
        names = [p.name for p in parameters_of(call.op).values() if p.takes_tensors]
        for form in self.forms:
            entries = dict(zip(names, form.inputs, strict=False))
            found = [_labels(entries.get(operand.name), operand.tensor.ndim) for operand in call.operands]
            inputs = [labels for labels in found if labels is not None]
            if len(inputs) == len(found):
                width = max((-label for labels in inputs for label in labels if isinstance(label, int)), default=0)
                ranks = [len(out.shape) if out else 0 for out in call.outputs]
                last = len(form.outputs) - 1
                outputs = [_result(form.outputs[min(i, last)], width, n) for i, n in enumerate(ranks)]
                return Dims(inputs, outputs, self.summed)
        return None


def _entries(side: str) -> list[_Entry]:
    return [entry.split() for entry in side.split(",")]


def _expand(entry: _Entry, width: int) -> list[Hashable | None]:
    """Broadcast dims are labelled by their place from the right."""
    return [
        label
        for word in entry
        for label in (range(-width, 0) if word == "..." else [None if word.rstrip("?") == "_" else word.rstrip("?")])
    ]


def _labels(entry: _Entry | None, ndim: int) -> list[Hashable | None] | None:
    if entry is None:
        return [None] * ndim
    named = [word for word in entry if word != "..."]
    if ndim < sum(not word.endswith("?") for word in named) or (ndim > len(named) and "..." not in entry):
        return None
    labels = _expand(entry, max(ndim - len(named), 0))
    return labels[len(labels) - ndim :]


def _result(entry: _Entry, width: int, ndim: int) -> list[Hashable | None]:
    return (_expand(entry, width) + [None] * ndim)[:ndim]
