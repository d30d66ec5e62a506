"""The ranks' check of each other. It turns a mismatch or a deadlock into the same ShardError on every rank.

A thread of each rank publishes the ends of the rank's call logs in the job's store, a few times a second, and compares
its peers' with them. The first rank to find a fault writes the message to the store. Each rank then disconnects
shardwise's groups, which ends the waits that it is in, and raises that message from every later collective.
"""

import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any
from weakref import WeakSet

import torch.distributed as dist

from shardwise._comm import diagnosis
from shardwise._comm.call_log import ERROR, CallLog, LogEntry
from shardwise._comm.diagnosis import LogReport, RankState, Wait
from shardwise._comm.in_flight import keep_forever
from shardwise._comm.store import SharedNotes, unused_part_of
from shardwise._comm.threads import disconnect, inspect_thread, python_threads, raise_in
from shardwise._errors import ShardError
from shardwise._torch.distributed import calls_started, default_group, existing_groups, world_store

BEAT_SECONDS = 0.25
"""How often a rank reports and compares. Beyond 512 ranks that is rarer, so that the store's load stays the same."""
STUCK_SECONDS = 2.0
"""How long ranks must have waited for each other to count as deadlocked, since a report may be out of date."""
LINGER_SECONDS = 1.0
"""How long a rank that ends waits to hear whether the others have made calls that it has not."""
REPORTED = 6
"""A report holds this many entries of each log."""


class Watchdog:
    """The thread that compares this rank with its peers, and its state. Each rank has one for the default group."""

    timeout: float | None = None
    """How long a peer may be late for a call. Only `debug` sets a limit."""

    def __init__(self, store: dist.Store, rank: int) -> None:
        self.world, self.rank, self.size = default_group(), rank, dist.get_world_size()
        self.logs: dict[str, CallLog] = {}
        self.groups: WeakSet[dist.ProcessGroup] = WeakSet()
        """The groups that shardwise has made for its collectives."""
        self.users_groups: WeakSet[dist.ProcessGroup] = WeakSet()
        """The user's groups on which shardwise's collectives run."""
        self.own_calls: Counter[str] = Counter()
        """How many of the calls on each of the user's groups were shardwise's, and not made by all members."""
        self.thread = threading.main_thread().ident or 0
        """The thread that runs the program. Inputs and errors of other threads come in no fixed order."""
        self._knows_thread = False
        self.failure = ""
        self.at_end: list[Callable[[], None]] = []
        """These checks are still to be made before the rank ends."""
        store = unused_part_of(store, f"check-{self.size}", rank)
        # A connection serves one call at a time, and the rank's own may be waiting for a key.
        self._notes, self._own_notes = SharedNotes(store.clone()), SharedNotes(store)
        self._lock, self._stop = threading.RLock(), threading.Event()
        self._ending, self._has_store = "", True
        self._has_raised = self._is_interrupted = False
        self._reported = RankState()
        self._stuck: tuple[Any, float] = None, 0.0
        """The state in which this rank has been waiting, and since when."""
        self._watcher = threading.Thread(target=self._watch, name="shardwise-watchdog", daemon=True)
        self._watcher.start()

    def log(self, name: str, ranks: Sequence[int], rank: int, in_one_order: bool) -> CallLog:
        """Return the call log of that name, which is made on first use."""
        if name not in self.logs:
            self.logs[name] = CallLog(name, ranks, rank, in_one_order)
            self.logs[name].failure = self.error if self.failure else None
        return self.logs[name]

    def adopt_thread(self) -> None:
        """Take the first thread that calls this as the one that runs the program.

        Some launchers do not use the main one.
        """
        if not self._knows_thread:
            self.thread, self._knows_thread = threading.get_ident(), True

    def compare_with_first(self, sequence: str, entry: LogEntry, value: Any = None) -> tuple[int, LogEntry, Any]:
        """Compare `entry` with that of the first rank to reach this point of `sequence`, and raise if they differ.

        Returns that rank, its entry and its value. Of two ranks that differ, the later never goes on, and neither waits
        for the other.
        """
        first = own = self.rank, entry._replace(sizes=None), value
        if self._has_store:
            with suppress(RuntimeError):  # its host has ended, which must not stop a correct program
                first = self._own_notes.first_of_next(sequence, own)
        if first[1].hash != entry.hash:
            raise self.fail(diagnosis.different_calls({self.rank: entry, first[0]: first[1]}))
        return first

    def fail(self, message: str) -> ShardError:
        """End the job's collectives for this reason, unless a rank has given one already, and return the error."""
        self._has_raised = True
        self._declare(message)
        return self.error()

    def error(self) -> ShardError:
        self._has_raised = True
        return ShardError(self.failure)

    def poll(self, is_blocked: bool = False) -> str:
        """Publish this rank's report and compare it with the peers', once. Returns the job's failure, or ""."""
        with self._lock:
            if self._has_store and not self.failure:
                try:
                    if found := self._compare(is_blocked):
                        self._declare(found)
                except RuntimeError:
                    self._has_store = False
        return self.failure

    def end(self, how: str) -> bool:
        """Tell the peers that this rank makes no more calls. Returns whether all ranks have ended, and are in step.

        Raises the job's failure, if there is one that this rank has not raised yet.
        """
        has_raised, deadline = self._has_raised, time.monotonic() + LINGER_SECONDS
        with suppress(RuntimeError):
            while self.at_end:
                self.at_end.pop()()
        self._ending = how
        self.stop()
        self.poll()
        ended = 0
        with suppress(RuntimeError):
            ended = self._notes.add("ended", 1) if self._has_store else 0
            ended = self._linger(ended, deadline)
            if self._has_store and ended < self.size and _hosts_store(self.rank):
                # The others stop looking once they have read this, so it comes last, but before the store is gone.
                self._notes.write("closing", True)
                ended = self._linger(ended, time.monotonic() + 3 * BEAT_SECONDS)
        if self.poll():
            self._disconnect(users_too=True)
            if not has_raised:
                raise self.error()
        return ended == self.size and not self.failure

    def _linger(self, ended: int, deadline: float) -> int:
        """Go on comparing until all ranks have ended, or until `deadline`. Returns how many have."""
        while self._has_store and ended < self.size and time.monotonic() < deadline:
            time.sleep(0.02)
            self.poll()
            ended = self._notes.add("ended", 0)
        return ended

    def stop(self) -> None:
        self._stop.set()
        self._watcher.join(LINGER_SECONDS)
        if self.failure:
            self._disconnect()

    def _watch(self) -> None:
        while not self._stop.wait(BEAT_SECONDS * max(1, self.size / 512)) and self._has_store and not self.poll():
            pass
        if self.failure and not self._stop.is_set():
            self._free_thread()

    def _latest(self) -> CallLog | None:
        return max((log for log in list(self.logs.values()) if log.count), key=lambda log: log.time, default=None)

    def _report(self, is_blocked: bool) -> RankState:
        logs = {
            log.name: LogReport(entries, log.peers, log.in_one_order)
            for log in list(self.logs.values())
            if (entries := log.latest(REPORTED))
        }
        if self._ending:
            return RankState(logs, self._ending, has_ended=True)
        if logs != self._reported.logs and not is_blocked:  # it has moved on, so there is no need to look at its stack
            return RankState(logs, "making other calls")
        found = inspect_thread(self._thread_of_calls())
        is_blocked = is_blocked or found.is_waiting or self._is_on_stream() or self._last_call_raised()
        group = found.group.group_name if found.group else ""
        groups = existing_groups() if is_blocked or group else []
        started = {str(g.group_name): calls_started(g) - self.own_calls[g.group_name] for g in groups}
        return RankState(
            logs, found.description, is_blocked, False, found.is_compiling, group * (group in started), started
        )

    def _last_call_raised(self) -> bool:
        latest = self._latest()
        return latest is not None and latest.latest(1)[0].label[0] == ERROR

    def _compare(self, is_blocked: bool) -> str:
        """Exchange reports through the store, and return the message of any fault that they show."""
        own, logs = self._report(is_blocked), list(self.logs.values())
        if own != self._reported:
            self._notes.write(f"report/{self.rank}", own)
            self._reported = own
        peers = list({peer for log in logs if log.count for peer in log.peers})
        failure, has_host_ended, *found = self._notes.read(["failure", "closing", *(f"report/{p}" for p in peers)])
        reports = {self.rank: own} | {peer: report or RankState() for peer, report in zip(peers, found)}

        @cache
        def report_of(rank: int) -> RankState:
            return reports.get(rank) or self._notes.read([f"report/{rank}"])[0] or RankState()

        mismatches = (
            diagnosis.mismatch(log, self.rank, peer, reports[peer])
            for log in logs
            for peer in log.peers
            if peer in reports
        )
        fault = failure or next(filter(None, mismatches), "") or self._endless_wait(report_of)
        if has_host_ended and not fault and not self._ending:
            self._has_store = False  # torch logs a stack trace for each call of a store that is gone
        return fault

    def _endless_wait(self, report_of: Callable[[int], RankState]) -> str:
        """Return a message if this rank waits for one that has ended, is in a deadlock, or has timed out."""
        waits = list(diagnosis.waits_of(self.rank, report_of, self.rank))
        for wait in waits:
            if report_of(wait.on).has_ended:
                return diagnosis.missing(wait, {wait.on: report_of(wait.on).description})
        chain: list[Wait] = diagnosis.deadlock(self.rank, report_of)
        late = next((wait for wait in waits if not report_of(wait.on).is_compiling), None)
        counts = [log.count for log in list(self.logs.values())]
        state, now = (counts, [report_of(wait.on) for wait in chain[:-1]], late is None), time.monotonic()
        if state != self._stuck[0]:
            self._stuck = state, now
        if chain and now - self._stuck[1] > STUCK_SECONDS and not _may_wait_for_others(chain[-1], report_of):
            return diagnosis.missing(chain[0], {wait.rank: wait.call for wait in chain})
        if late and self.timeout is not None and now - self._stuck[1] > self.timeout:
            return diagnosis.missing(late, {late.on: report_of(late.on).description}, self.timeout)
        return ""

    def _declare(self, message: str) -> None:
        """Publish a failure, and adopt the first that any rank has published."""
        with self._lock:
            if self.failure:
                return
            with suppress(RuntimeError):
                message = self._notes.write_first("failure", message)
            self.failure, self._has_raised = message, self._has_raised or self._last_call_raised()
            for log in list(self.logs.values()):
                log.failure = self.error

    def _thread_of_calls(self) -> int:
        """Return the thread of the latest call, or else the program's thread.

        The former may have left Python, as autograd's thread for a GPU does after backward.
        """
        latest = self._latest()
        return latest.thread if latest and latest.thread in python_threads() else self.thread

    def _interrupt(self) -> None:
        if not (self._has_raised or self._is_interrupted or self._ending):
            self._is_interrupted = True
            raise_in(self._thread_of_calls(), self.error)

    def _disconnect(self, users_too: bool = False) -> None:
        """Disconnect shardwise's own groups, which `init` can replace. The user's go only with `users_too`."""
        for groups in (self.groups, self.users_groups)[: 1 + users_too]:
            while groups:
                disconnect(groups.pop())

    def _free_thread(self) -> None:
        """After a failure, see to it that the thread which makes the collectives raises, whatever it waits in."""
        if self._is_on_stream():  # an aborted collective gives garbage and no error, and the host may wait anywhere
            self._interrupt()
            self._disconnect(users_too=True)
        deadline, waited = math.inf, 0.0
        # Gloo fails no message that it is in the middle of, so those that can end get a moment to do so.
        while not self._stop.wait(BEAT_SECONDS / 2):
            found = inspect_thread(self._thread_of_calls())
            is_waiting = any(inspect_thread(thread).is_waiting for thread in python_threads())
            if is_waiting:
                # If the wait outlasts shardwise's own groups, it is on one of the user's.
                self._disconnect(users_too=waited > STUCK_SECONDS / 2)
            elif found.group is not None and not self._has_raised:
                # It raises when the user's collective ends. If the other ranks do not come to that, it is made to end.
                self._interrupt()
                deadline = min(deadline, time.monotonic() + 2 * STUCK_SECONDS)
                if time.monotonic() > deadline:
                    disconnect(found.group)
            waited = (waited + BEAT_SECONDS / 2) * is_waiting

    def _is_on_stream(self) -> bool:
        return any(log.on_stream for log in list(self.logs.values()))


def _may_wait_for_others(wait: Wait, report_of: Callable[[int], RankState]) -> bool:
    """Whether a rank in the user's collective, which seems to wait for this one, may wait for a slow member instead.

    Gloo counts sends and receives among a group's calls, so this rank may have made that call although it has fewer.
    """
    groups = [group for group in existing_groups() if group.group_name == report_of(wait.rank).group]
    return any(report_of(rank).is_working for group in groups for rank in dist.get_process_group_ranks(group))


def _hosts_store(rank: int) -> bool:
    """Whether the store ends with this rank. Rank 0 hosts it, except under torchrun, which has a process for it."""
    return rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


_current: Watchdog | None = None
_is_child = False


def watchdog() -> Watchdog | None:
    """Return the default group's watchdog, which starts on first use, or None if there are no real peers."""
    global _current
    world = world_store()
    if world is None or _is_child:
        return None
    if _current is None or _current.world is not default_group():
        stop_watching()
        _current = Watchdog(*world) if dist.get_world_size() > 1 else None
    return _current


def running_watchdog() -> Watchdog | None:
    """Return the default group's watchdog if it has been started."""
    return _current if _current is not None and _current.world is default_group() else None


def lost_rank(cause: Exception) -> ShardError:
    """Return the error for a collective that failed in the backend. If the ranks have diverged, it says how."""
    if (check := running_watchdog()) and check.poll(is_blocked=True):
        return check.error()
    return ShardError(
        f"A collective failed on rank {dist.get_rank()}: a peer has exited, has timed out, or has not made the "
        f"same call. Look for an earlier error on the other ranks. The backend said: {cause}"
    )


def stop_watching() -> None:
    global _current
    last, _current = _current, None
    if last is not None:
        last.stop()


def announce_end(how: str) -> bool:
    """Call `Watchdog.end`, even if the default group has been destroyed."""
    return _current is None or _current.end(how)


def _after_fork() -> None:
    """Drop the watchdog in a forked child, which must keep off the connections to the store that it has inherited."""
    global _current, _is_child
    keep_forever(_current)
    _current, _is_child = None, _is_child or _current is not None


os.register_at_fork(after_in_child=_after_fork)
