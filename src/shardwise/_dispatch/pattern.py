"""The one-line notation for rules, such as "... inner, cols inner, cols? -> ... cols".

Before the arrow is one entry for each tensor argument, and after it one for each result. An entry has one
label per dim, and may start with the name of its argument, as in "bias: cols".
`_` is a dim that must be whole, `...` is any number of dims that broadcast, and `name?` is a
leading dim that may be missing. Arguments beyond the last entry are whole. Results beyond the last entry
repeat it, and their extra trailing dims are whole. Without an arrow, the results are `...`.
`|` separates alternatives; the first that fits the arguments' numbers of dims is used.
"""

import re
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from shardwise._dispatch.call import Call, parameters_of
from shardwise._dispatch.registry import DimLabels, Labels

_Entry = list[str]


class _Alternative(NamedTuple):
    inputs: list[_Entry]
    outputs: list[_Entry]
    names: list[str | None]
    """The argument that each of `inputs` names, if it does."""


class PatternMatch(NamedTuple):
    """An alternative of a pattern, fitted to some operands."""

    inputs: list[Labels]
    outputs: list[_Entry]
    width: int
    """The number of dims that `...` stands for."""
    named: Collection[str]
    """The arguments that have an entry."""

    def result(self, index: int, ndim: int | None = None) -> Labels:
        labels = _expand(self.outputs[min(index, len(self.outputs) - 1)], self.width)
        return labels if ndim is None else (labels + [None] * ndim)[:ndim]


class Pattern:
    def __init__(self, text: str, summed: str = "", whole: str = "") -> None:
        self.summed, self.alternatives = frozenset(summed.split()), []
        text = re.sub(r"[\w.]+\s*:|\w+", lambda word: "_" if word[0] in whole.split() else word[0], text)
        for form in text.split("|"):
            inputs, arrow, outputs = form.partition("->")
            parts = [entry.rpartition(":") for entry in inputs.split(",")]
            entries, names = [labels.split() for _, _, labels in parts], [name.strip() or None for name, _, _ in parts]
            self.alternatives.append(_Alternative(entries, _entries(outputs if arrow else "..."), names))

    def __call__(self, call: Call) -> DimLabels | None:
        places = [p.name for p in parameters_of(call.op).values() if p.takes_tensors]
        match = self.match(places, [(operand.name, operand.tensor.ndim) for operand in call.operands])
        if match is None:
            return None
        outputs = [match.result(i, len(out.shape) if out else 0) for i, out in enumerate(call.outputs)]
        return DimLabels(match.inputs, outputs, self.summed)

    def match(self, places: Sequence[str], operands: Sequence[tuple[str, int]]) -> PatternMatch | None:
        """`operands` have a name and a number of dims. `places` are the names for the entries without one."""
        for form in self.alternatives:
            unnamed = iter([place for place in places if place not in form.names])
            entries = {name or next(unnamed, ""): entry for name, entry in zip(form.names, form.inputs, strict=True)}
            found = [_labels(entries.get(name), ndim) for name, ndim in operands]
            inputs: list[Labels] = [labels for labels in found if labels is not None]
            if len(inputs) == len(found):
                width = max((-label for labels in inputs for label in labels if isinstance(label, int)), default=0)
                return PatternMatch(inputs, form.outputs, width, entries)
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
