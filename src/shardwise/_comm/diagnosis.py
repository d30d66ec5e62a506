"""Finds from the ranks' reports why they cannot go on, and words the error. Nothing here communicates."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from shardwise._comm.call_log import ERROR, INPUT, CallLog, LogEntry
from shardwise._errors import ranks_named

SAME_CALLS = (
    "All ranks of a mesh must make the same calls in the same order. Move evaluation, and anything else that uses a "
    "split tensor, out of `if rank == 0`, and branch only on values that are equal on all ranks."
)
SAME_DATA = (
    "Each rank keeps a part of its own data, so the tensor would be a mix of several samples. The usual cause is a "
    "DistributedSampler over all ranks, which trainers add by default, or an augmentation that each rank seeds "
    "differently. Use shardwise.DataLoader, or your trainer's class in shardwise.integrations. If the data differ on "
    "purpose, join them with ShardTensor.from_local."
)
_SAME_ERRORS = "A rank that has raised cannot go on without the others. Fix that error, or let it end the job."


class LogReport(NamedTuple):
    """The latest entries of one of a rank's call logs."""

    entries: list[LogEntry]
    peers: tuple[int, ...]
    in_one_order: bool


class RankState(NamedTuple):
    """The state of one rank, as its watchdog publishes it in the store."""

    logs: Mapping[str, LogReport] = {}
    """The logs that have entries, by name."""
    description: str = "not heard from"
    """What the rank is doing, in words and with the user's line."""
    is_blocked: bool = False
    """Whether the rank cannot go on until its peers have made all the calls that it has made."""
    has_ended: bool = False
    is_compiling: bool = False
    group: str = ""
    """If the rank is in one of the user's own collectives, this is the name of that process group."""
    started: Mapping[str, int] = {}
    """How many calls the rank has started on each of the user's groups."""

    def count(self, log: str) -> int:
        return self.logs[log].entries[-1].number if log in self.logs else 0

    @property
    def is_working(self) -> bool:
        """Whether the rank is known to be able to go on without any other."""
        return bool(self.logs) and not (self.is_blocked or self.group or self.has_ended)


def diverged(cause: str, lines: Mapping[int, str], fix: str) -> str:
    """Return the message that every rank raises. `lines` says, for some of the ranks, what each is doing."""
    ranks: dict[str, list[int]] = {}
    for rank, line in sorted(lines.items()):
        ranks.setdefault(line, []).append(rank)
    listed = [f"  {ranks_named(found)}: {line}" for line, found in ranks.items()]
    return "\n".join([f"The ranks have diverged: {cause}.", *listed[:8], *["  ..."] * (len(listed) > 8), fix])


def different_calls(entries: Mapping[int, LogEntry]) -> str:
    """Return the message for two ranks whose entries, given by rank, should be equal and are not."""
    ours, theirs = entries.values()
    kinds, alike = {ours.label[0], theirs.label[0]}, ours.description == theirs.description
    lines = {rank: f"{' '.join([e.description, *e.label[2:] * alike])} at {e.place}" for rank, e in entries.items()}
    if (ours.label, ours.dtype) == (theirs.label, theirs.dtype):
        return diverged("they have made different calls before these", lines, SAME_CALLS)
    if ERROR in kinds:
        return diverged("only some of them raised an error", lines, _SAME_ERRORS)
    if kinds == {INPUT}:
        return diverged("they got different data", lines, SAME_DATA)
    return diverged("they make different calls", lines, SAME_CALLS)


def unexpected_size(sender: int, sent: int, receiver: int, expected: int, lines: Mapping[int, str]) -> str:
    cause = f"rank {sender} sends {sent:,} bytes to rank {receiver}, which expects {expected:,}"
    return diverged(cause, lines, "Give all ranks the same shapes and sizes.")


def different_sizes(entries: Mapping[int, LogEntry]) -> str:
    """Return a message if one of two ranks sends another amount than the other expects, and else ""."""
    for sender, receiver in (tuple(entries), tuple(entries)[::-1]):
        sending, receiving = entries[sender].sizes, entries[receiver].sizes
        if sending and receiving and (sent := sending[0].get(receiver, 0)) != (expected := receiving[1].get(sender, 0)):
            lines = {rank: f"{entry.description} at {entry.place}" for rank, entry in entries.items()}
            return unexpected_size(sender, sent, receiver, expected, lines)
    return ""


def mismatch(log: CallLog, rank: int, peer: int, report: RankState) -> str:
    """Return a message if the peer's latest entries in `log` differ from this rank's, and else ""."""
    for theirs in report.logs[log.name].entries if log.name in report.logs else ():
        if ours := log.at(theirs.number):
            entries = {rank: ours, peer: theirs}
            if found := different_calls(entries) if ours.hash != theirs.hash else different_sizes(entries):
                return found
    return ""


class Wait(NamedTuple):
    """An edge of the wait-for graph: `rank` cannot go on before the rank `on` has made a call."""

    rank: int
    on: int
    call: str
    """The call that `rank` is in, in words."""
    is_ordered: bool = True
    """Whether all ranks must make this call in one order. Only such waits can prove a deadlock."""


def waits_of(rank: int, report_of: Callable[[int], RankState], origin: int) -> Iterator[Wait]:
    """Yield all that `rank` waits for. Of the members of a user's group, only the rank `origin` is considered."""
    report = report_of(rank)
    for name, log in report.logs.items() if report.is_blocked else ():
        for peer in log.peers:
            made = report_of(peer).count(name)
            if entry := next((entry for entry in log.entries if entry.number > made), None):
                yield Wait(rank, peer, f"{entry.description} at {entry.place}", log.in_one_order)
    first = report_of(origin)
    if rank == origin or report.group not in first.started:
        return
    # A rank with a collective on its stream may have joined that call as well, which then queues behind it.
    lead = report.started[report.group] - first.started[report.group]
    if lead > 0 or (lead == 0 and first.group == report.group):
        yield Wait(rank, origin, report.description)


def deadlock(rank: int, report_of: Callable[[int], RankState]) -> list[Wait]:
    """Return a chain of waits that leads from `rank` back to it, or an empty list if there is none."""
    chains: list[list[Wait]] = [[]]
    seen = {rank}
    while chains:
        chain = chains.pop()
        for wait in waits_of(chain[-1].on if chain else rank, report_of, rank):
            if wait.is_ordered and wait.on == rank:
                return [*chain, wait]
            if wait.is_ordered and wait.on not in seen:
                seen.add(wait.on)
                chains.append([*chain, wait])
    return []


def missing(wait: Wait, others: Mapping[int, str], timeout: float | None = None) -> str:
    """Return the message for a call that one rank will never make, or has not made within `timeout` seconds."""
    cause, lines = f"rank {wait.on} did not make this call", {**others, wait.rank: wait.call}
    if timeout is None:
        return diverged(cause, lines, SAME_CALLS)
    fix = f"{SAME_CALLS} If a rank is only slow, raise debug(timeout=) or SHARDWISE_DEBUG_TIMEOUT."
    return diverged(f"{cause} within {timeout:g} s", lines, fix)
