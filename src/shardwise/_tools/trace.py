"""`shardwise.trace`, which lists the collectives of a block of code by the user's line and module."""

import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple, Self

import torch

from shardwise._comm.observers import OBSERVERS, Collective, Observer
from shardwise._errors import ShardError
from shardwise._tools.sites import Site, Sites
from shardwise._tools.text import amount, counted, table


class Record(NamedTuple):
    """One collective of this rank."""

    kind: str
    bytes: int
    """The bytes sent to other ranks. A large all-reduce counts its buffer once."""
    file: str
    line: int
    """The user's line. In backward, it is the forward line that caused the collective."""
    module: str
    backward: bool
    ranks: tuple[int, ...]
    """The world ranks that take part."""
    gathered_for: str
    """For a gather that the user did not ask for, this is the op that needs it."""


class Choice(NamedTuple):
    """How one call of attention was divided among the ranks."""

    method: str
    file: str
    line: int
    module: str


class Recorder(Observer):
    """The observer that collects the records and choices of `trace` and `plan`."""

    def __init__(self, sites: Sites) -> None:
        self.sites = sites
        self.choices: list[Choice] = []
        self.records: list[Record] = []
        self._announced: dict[int, list[str]] = {}
        """For each thread, this has the op behind each gather that has been announced and not yet made."""

    def on_gathers(self, op: str, count: int) -> None:
        self._announced[threading.get_ident()] = [op] * count

    def on_choice(self, choice: str) -> None:
        self.choices.append(Choice(choice, *self.sites.here()[:3]))

    def on_collective(self, call: Collective) -> None:
        announced = self._announced.get(threading.get_ident())
        op = announced.pop() if announced and call.kind == "all-gather" else ""
        self.records.append(Record(call.kind, call.bytes, *self.sites.here(), tuple(call.ranks), op))


class trace:
    """Within this context, shardwise records this rank's collectives, without communicating.

    After `with shardwise.trace() as t:`, `print(t)` gives a table by line and module. `t.records` has an entry for each
    collective, and `t.choices` has the method of each call of attention. The context applies to the whole process,
    backward included. Enter it outside compiled functions. Direct calls of `torch.distributed` are not recorded.
    """

    __module__ = "shardwise"

    def __init__(self) -> None:
        self._recorder = Recorder(Sites())
        self._stack = ExitStack()
        self.records, self.choices = self._recorder.records, self._recorder.choices

    @torch.compiler.disable
    def __enter__(self) -> Self:
        if self._recorder in OBSERVERS:
            raise ShardError("This trace is running already. Make another with shardwise.trace().")
        self._stack.enter_context(self._recorder.sites.tagging())
        OBSERVERS.append(self._recorder)
        self._stack.callback(OBSERVERS.remove, self._recorder)
        return self

    @torch.compiler.disable
    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    @property
    def bytes(self) -> int:
        """The bytes that this rank has sent in all the recorded collectives."""
        return sum(record.bytes for record in self.records)

    def __repr__(self) -> str:
        return "\n".join(filter(None, [summary(self.records), traffic_table(self.records), choice_table(self.choices)]))


def summary(records: Sequence[Record]) -> str:
    if not records:
        return "No collectives"
    forward, backward = (sum(r.bytes for r in records if r.backward is late) for late in (False, True))
    gathers = sum(record.kind == "all-gather" for record in records)
    text = f"{counted(len(records), 'collective')} sent {amount(forward + backward)}: "
    text += f"{amount(forward)} forward, {amount(backward)} backward"
    return f"{text}, with {counted(gathers, 'gather')}" if gathers else text


def traffic_table(records: Sequence[Record], limit: int | None = None) -> str:
    """Return a table with a row for each line, module and kind, in order of first use, or the `limit` largest."""
    if not records:
        return ""
    groups: dict[tuple[Site, str, str], list[Record]] = {}
    for r in records:
        # A bucket holds the gradients of many lines.
        site = Site(module="(synced weights)") if r.kind == "bucket" else Site(r.file, r.line, r.module)
        groups.setdefault((site, r.kind, r.gathered_for), []).append(r)
    order = list(groups) if limit is None else sorted(groups, key=lambda key: -sum(r.bytes for r in groups[key]))
    rows = [["line", "module", "collective", "forward", "calls", "backward", "calls", ""]]
    for site, kind, op in order[:limit]:
        row = [site.place if kind != "bucket" else "", site.module, kind]
        for late in (False, True):
            sizes = [r.bytes for r in groups[site, kind, op] if r.backward is late]
            row += [amount(sum(sizes)), str(len(sizes))] if sizes else ["-", ""]
        rows.append([*row, f"<- GATHER for {op}" if op else "<- gather" * (kind == "all-gather")])
    rest = [r.bytes for key in order[len(rows) - 1 :] for r in groups[key]]
    return table(rows, right=range(3, 7)) + f"\nand {amount(sum(rest))} elsewhere" * bool(rest)


def choice_table(choices: Sequence[Choice]) -> str:
    """Return a table with a row for each line and method of attention."""
    counts = Counter((Site(choice.file, choice.line).place, choice.method) for choice in choices)
    rows = [[place, str(count), method] for (place, method), count in counts.items()]
    return table([["attention at", "calls", "method"], *rows], right=[1]) if rows else ""
