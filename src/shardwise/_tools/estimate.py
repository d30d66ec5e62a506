"""The result of `plan`, as data and as text."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardwise._errors import ranks_named
from shardwise._tools.sites import Site
from shardwise._tools.text import amount, counted, table
from shardwise._tools.trace import Choice, Record, choice_table, summary, traffic_table

_ROWS = 10


class Held(NamedTuple):
    """The memory that one line has allocated, and that is still in use at the peak."""

    bytes: int
    file: str
    line: int
    module: str
    backward: bool

    @property
    def site(self) -> Site:
        return Site(self.file, self.line, self.module, self.backward)


@dataclass(frozen=True)
class RankPlan:
    """The memory and the traffic of one rank's step."""

    memory: list[Held]
    """What is held at the peak, largest first."""
    peak_at: Site
    records: list[Record]
    choices: list[Choice]
    """How each call of attention was divided among the ranks."""
    host: int = 0
    """The most bytes that the rank has offloaded to the host at any time."""

    @property
    def peak(self) -> int:
        return sum(held.bytes for held in self.memory)

    @property
    def bytes(self) -> int:
        """The bytes that the rank sends, as `trace` counts them."""
        return sum(record.bytes for record in self.records)


@dataclass(frozen=True, repr=False)
class Plan:
    """The estimate for one step on a mesh of `shape`. `peak`, `bytes` and `host` are the largest of any rank."""

    shape: tuple[int, ...]
    device_type: str
    ranks: dict[int, RankPlan]
    """The estimates of the ranks that were simulated."""
    notes: list[str]
    """The assumptions that the plan had to make."""
    dim: Any = None
    """The dims that were split, as given or as recommended."""
    advice: list[str] = field(default_factory=list)
    """If `memory` was given, this says which split fits, and what limits the scaling."""

    @property
    def peak(self) -> int:
        return max(rank.peak for rank in self.ranks.values())

    @property
    def bytes(self) -> int:
        return max(rank.bytes for rank in self.ranks.values())

    @property
    def host(self) -> int:
        return max(rank.host for rank in self.ranks.values())

    def __repr__(self) -> str:
        count = math.prod(self.shape)
        mesh = f" as {' x '.join(map(str, self.shape))}" * (len(self.shape) > 1)
        some = f", of which {ranks_named(self.ranks)} were simulated" * (len(self.ranks) < count)
        totals = [[str(i), amount(r.peak), amount(r.bytes), str(len(r.records))] for i, r in self.ranks.items()]
        fullest = max(self.ranks, key=lambda i: self.ranks[i].peak)
        busiest = max(self.ranks, key=lambda i: self.ranks[i].bytes)
        records = self.ranks[busiest].records
        parts = [
            "\n".join(self.advice),
            f"One step on {counted(count, f'{self.device_type} rank')}{mesh}{some}\n"
            + table([["rank", "peak memory", "sent", "collectives"], *totals], right=range(4)),
            f"Memory of rank {fullest} {_memory(self.ranks[fullest])}",
            f"A rank also offloads up to {amount(self.host)} to the host." * bool(self.host),
            f"Traffic of rank {busiest}: {summary(records)}\n{traffic_table(records, _ROWS)}" * bool(records),
            choice_table(self.ranks[busiest].choices),
            "\n".join(self.notes),
        ]
        return "\n\n".join(filter(None, parts))


def _memory(rank: RankPlan) -> str:
    rows = [["line", "module", "made in", "held"]]
    for held in rank.memory[:_ROWS]:
        site = held.site
        rows.append([site.place * bool(site.file), site.module, site.phase * bool(site.file), amount(held.bytes)])
    rest, at = sum(held.bytes for held in rank.memory[_ROWS:]), rank.peak_at
    where = f", in the {at.phase} of {at.place}" * bool(at.file) + f" ({at.module})" * bool(at.file and at.module)
    return f"at its peak{where}\n{table(rows, right=[3])}" + f"\nand {amount(rest)} elsewhere" * bool(rest)
