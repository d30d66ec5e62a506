"""Parses the one-line notation for rules. That of `linear` is "... inner, cols inner, cols? -> ... cols".

Before the arrow is one entry for each tensor argument, and after it one for each result. An entry has one label for
each dim, and dims with the same label are split alike.

- `_` is a dim that must be whole.
- `...` is any number of dims that broadcast.
- `name?` is a leading dim that may be missing.
- An entry may start with the name of its argument, as in "bias: cols".
- `|` separates alternatives. The first that fits the arguments' numbers of dims is used.

Arguments beyond the last entry are whole. Results beyond the last entry repeat it, and their extra trailing dims are
whole. Without an arrow, the results are `...`.
"""

import re
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from shardwise._dispatch.call import Call, parameters_of
from shardwise._dispatch.registry import DimLabels, Labels

_Words = list[str]
"""The words of one entry, such as `["...", "inner"]`."""


class _Alternative(NamedTuple):
    """One of the parts of a pattern that `|` separates."""

    inputs: list[_Words]
    outputs: list[_Words]
    names: list[str | None]
    """For each of `inputs`, the argument that it names, or None."""


class PatternMatch(NamedTuple):
    """One alternative of a pattern, fitted to the operands' numbers of dims."""

    inputs: list[Labels]
    outputs: list[_Words]
    width: int
    """The number of dims that `...` stands for."""
    named: Collection[str]
    """The names of the arguments that have an entry."""

    def result(self, index: int, ndim: int | None = None) -> Labels:
        """Return the labels of the result at `index`. With `ndim`, they are cut to that length, or padded with None."""
        labels = _expand(self.outputs[min(index, len(self.outputs) - 1)], self.width)
        return labels if ndim is None else (labels + [None] * ndim)[:ndim]


class Pattern:
    """A parsed pattern. Calling it labels the dims of a call, so it can serve as `Rule.relate`.

    `summed` lists the labels that the op sums over, and `whole` those that stand for `_`, separated by spaces.
    """

    def __init__(self, text: str, summed: str = "", whole: str = "") -> None:
        self.summed, self.alternatives = frozenset(summed.split()), []
        text = re.sub(r"[\w.]+\s*:|\w+", lambda word: "_" if word[0] in whole.split() else word[0], text)
        for alternative in text.split("|"):
            inputs, arrow, outputs = alternative.partition("->")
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
        """Return the first alternative that fits, or None.

        Each of `operands` is an argument's name and its number of dims. Entries without a name belong to the arguments
        `places`, in that order.
        """
        for alternative in self.alternatives:
            unnamed = iter([place for place in places if place not in alternative.names])
            entries = {
                name or next(unnamed, ""): entry
                for name, entry in zip(alternative.names, alternative.inputs, strict=True)
            }
            found = [_fit_entry(entries.get(name), ndim) for name, ndim in operands]
            inputs: list[Labels] = [labels for labels in found if labels is not None]
            if len(inputs) == len(found):
                width = max((-label for labels in inputs for label in labels if isinstance(label, int)), default=0)
                return PatternMatch(inputs, alternative.outputs, width, entries)
        return None


def _entries(side: str) -> list[_Words]:
    return [entry.split() for entry in side.split(",")]


def _expand(entry: _Words, width: int) -> list[Hashable | None]:
    """Turn an entry into labels. The `width` dims of `...` are labelled -width to -1, so they align from the right."""
    return [
        label
        for word in entry
        for label in (range(-width, 0) if word == "..." else [None if word.rstrip("?") == "_" else word.rstrip("?")])
    ]


def _fit_entry(entry: _Words | None, ndim: int) -> list[Hashable | None] | None:
    """Return the labels that `entry` gives a tensor of `ndim` dims, or None if it does not fit."""
    if entry is None:
        return [None] * ndim
    named = [word for word in entry if word != "..."]
    if ndim < sum(not word.endswith("?") for word in named) or (ndim > len(named) and "..." not in entry):
        return None
    labels = _expand(entry, max(ndim - len(named), 0))
    return labels[len(labels) - ndim :]
