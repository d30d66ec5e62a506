"""A `KernelRule` holds what a user or a table says about a kernel: how the dims of its arguments and results relate."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import cache
from typing import Any, NamedTuple

import torch

from shardwise._dispatch.pattern import Pattern

Widths = Mapping[str, int | tuple[int, int]]
"""This maps a label to the rows of its halo: one number for both sides, or a pair (before, after)."""
_COMPARABLE = str, int, float, tuple, type(None), torch.dtype, Enum


class RuleLabels(NamedTuple):
    """This is the part of a rule that decides layouts. It is all text, so that it can be a constant of a graph."""

    dims: str
    summed: str = ""
    whole: str = ""
    added: str = ""
    grouped: str = ""
    mean: str = ""
    written: str = ""


@cache
def pattern_of(rule_labels: RuleLabels) -> Pattern:
    return Pattern(rule_labels.dims, f"{rule_labels.summed} {rule_labels.mean}", rule_labels.whole)


class ArgumentFunction:
    """This wraps a function whose parameters name some of a kernel's arguments, as in `halo=lambda size: ...`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.names = function, tuple(inspect.signature(function).parameters)

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        return self.function(*[arguments.get(name) for name in self.names])

    def __repr__(self) -> str:
        """Give the same text in every process, since the keys of cached graphs include it."""
        code, cells = getattr(self.function, "__code__", None), getattr(self.function, "__closure__", None) or ()
        facts = code and (code.co_code, code.co_consts, code.co_names, [cell.cell_contents for cell in cells])
        return re.sub(r" at 0x\w+", "", repr((self.names, facts or self.function)))


class KernelRule:
    """A rule labels the dims of a kernel's tensors. The arguments are those of `shardwise.rule`.

    A subclass overrides `run` for a kind of kernel that needs more than labels, and `find_error` for its options.
    """

    def __init__(
        self,
        dims: str,
        *,
        summed: str = "",
        whole: str = "",
        added: str = "",
        grouped: str = "",
        written: str = "",
        unread: str = "",
        halo: Widths | Callable[..., Widths] | None = None,
        mean: str = "",
        count: Callable[..., Any] | None = None,
        when: Mapping[str, Any] | None = None,
    ) -> None:
        self.rule_labels = tuple(RuleLabels(dims, summed, whole, added, grouped, mean, written))
        """These are the fields of `RuleLabels`, as a plain tuple that a graph can hold."""
        self.unread, self.when = tuple(unread.split()), dict(when or {})
        self.named = tuple(re.findall(r"(\w+)\s*:", dims))
        """These arguments have entries by name. They are read even if they come in `**kwargs`."""
        self.halo = ArgumentFunction(halo) if callable(halo) else dict(halo or {})
        self.count = None if count is None else ArgumentFunction(count)
        self.broadcasts = True
        """This is true if the kernel is known to broadcast a dim of size 1, as those of the tables are."""

    def __repr__(self) -> str:
        return repr(vars(self))

    def applies_to(self, arguments: Mapping[str, Any]) -> bool:
        """Tell whether a call's arguments have the values in `when`."""
        for name, wanted in self.when.items():
            value = arguments.get(name)
            if not (value is None if wanted is None else isinstance(value, _COMPARABLE) and value == wanted):
                return False
        return True

    def run(self, call: Any) -> Any:
        """Compute the result of a `KernelCall` that the rule applies to."""
        return call.run_with_rule(self)

    def widths(self, arguments: Mapping[str, Any]) -> tuple[tuple[str, int, int], ...]:
        """Return each label that has a halo, with the rows before a piece and those after it."""
        halo = self.halo(arguments) if isinstance(self.halo, ArgumentFunction) else self.halo
        return tuple(
            [(label, n[0], n[1]) if isinstance(n, tuple | list) else (label, n, n) for label, n in halo.items()]
        )

    def find_error(self, parameters: Sequence[str] | None, tensors: Sequence[str] | None) -> str:
        """Return what is wrong with the rule, as the end of a sentence that starts "The rule ...", or else "".

        `parameters` are the kernel's, and `tensors` those that take tensors. Either is None if only a call can tell.
        """
        rule_labels, labels = RuleLabels(*self.rule_labels), set()
        names = {*f"{rule_labels.added} {rule_labels.written}".split(), *self.unread, *self.when} - {"**"}
        for inputs, outputs, named in Pattern(rule_labels.dims).alternatives:
            words = [word for entry in (*inputs, *outputs) for word in entry]
            if odd := [word for word in words if not re.fullmatch(r"\.\.\.|[^\W\d]\w*\??", word)]:
                return f"has {odd[0]!r}, which is no label. Write names, `_` and `...`, with one arrow."
            if any(entry.count("...") > 1 for entry in (*inputs, *outputs)):
                return "has `...` twice for one tensor. Name the dims that one of them stands for."
            unnamed = named.count(None)
            if None in named[unnamed:]:
                return (
                    "has an entry without a name after one with a name. Put the named entries last. Commas separate "
                    "tensors, and spaces the dims of one."
                )
            if tensors is not None and not any(named) and unnamed != len(tensors):
                return f"labels {unnamed} arguments, but the op has the tensors {tensors}. Give an entry for each."
            labels |= {word.rstrip("?") for word in words}
            names |= {name.partition(".")[0] for name in named if name}
        halo = {} if isinstance(self.halo, ArgumentFunction) else self.halo
        listed = f"{rule_labels.summed} {rule_labels.whole} {rule_labels.grouped} {rule_labels.mean}".split()
        if unknown := {*listed, *halo} - labels:
            return f"has no label {sorted(unknown)}. The options list labels, separated by spaces."
        pairs = [n if isinstance(n, tuple | list) else (n, n) for n in halo.values()]
        if not all(len(pair) == 2 and all(type(n) is int and n >= 0 for n in pair) for pair in pairs):
            return f"has halo={halo}. Give each label a number of rows from 0 up, or a pair (before, after)."
        if self.halo and (rule_labels.summed or rule_labels.mean or rule_labels.written):
            return "has a halo beside `summed`, `mean` or `written`, so shared rows would count twice. Drop one."
        if rule_labels.mean and (rule_labels.summed or rule_labels.added):
            return "has `mean` beside `summed` or `added`. Describe a function that does only one of them."
        if not all(isinstance(value, _COMPARABLE) for value in self.when.values()):
            return f"has when={self.when}. Give numbers, strings, tuples, dtypes, members of an enum or None."
        if self.count and not rule_labels.mean:
            return "has `count` without `mean`. Name the labels that are averaged over."
        names |= {name for f in (self.halo, self.count) if isinstance(f, ArgumentFunction) for name in f.names}
        if parameters is not None and (unknown := {name.partition(".")[0] for name in names} - set(parameters)):
            return f"names {sorted(unknown)}, but the argument names are {list(parameters)}. Use those."
        return ""
