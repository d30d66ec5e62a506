"""Ranks compare notes through the job's store, which unlike a collective can tell who is missing, and why."""

import json
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from shardwise._compat.worlds import world_store
from shardwise._errors import ShardError
from shardwise._tools.sites import Sites, frames, owner_of
from shardwise._tools.text import ranks_named

BEAT_SECONDS = 0.25
"""How often a rank tells where it is, and looks where those are that it waits for."""
STUCK_SECONDS = 10.0
"""How long a rank may sit in a torch.distributed call with a rank that is waiting for it here."""

Note = dict[str, Any]
"""What a rank is about to do: "does" and "at" in words, and whatever the judge needs."""
Judge = Callable[[dict[int, Note]], str]
"""From all ranks' notes to what is wrong, or the empty string."""

_AGREED = "agreed"


class Rendezvous:
    """Those of one debug block. Each set of ranks numbers its own."""

    def __init__(self, block: int, timeout: float) -> None:
        self.timeout = timeout
        self._prefix = f"shardwise/debug/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{block}"
        self._world = world_store()
        self._process = os.getpid()
        """A forked child is no rank, and must keep off the connection to the store that it has inherited."""
        self._held: Counter[tuple[int, ...]] = Counter()
        self._waiting: Note | None = None
        self._thread, self._over = threading.get_ident(), threading.Event()
        self._reporter = threading.Thread(target=self._report, name="shardwise.debug", daemon=True)
        self._reporter.start()

    def close(self, how: str) -> None:
        if os.getpid() != self._process:
            return
        self._over.set()
        self._reporter.join(1)
        self._publish({"gone": how})

    def hold(self, ranks: Sequence[int], note: Note, judge: Judge) -> None:
        """Wait until all `ranks` have brought a note. If the judge objects, all raise the same error."""
        if os.getpid() != self._process:
            return
        self._world = world_store()
        assert self._world is not None
        (store, rank), members = self._world, tuple(sorted(ranks))
        self._held[members] += 1
        number = self._held[members]
        key = self._key(members, number)
        try:
            store.set(f"{key}/{rank}", json.dumps(note))
            if store.add(f"{key}/count", 1) == len(members):
                notes = map(json.loads, store.multi_get([f"{key}/{member}" for member in members]))
                store.compare_set(f"{key}/verdict", "", judge(dict(zip(members, notes))) or _AGREED)
                for name in (*members, "count", "verdict") if number > 1 else ():
                    store.delete_key(f"{self._key(members, number - 1)}/{name}")
            else:
                self._waiting = {"does": note["does"], "at": note["at"], "ranks": members, "number": number}
                self._await_verdict(store, key, members)
            verdict = store.get(f"{key}/verdict").decode()
        except dist.DistError as error:
            raise ShardError(
                f"Rank {rank} waits at {note['at']}, with {note['does']}, but the job's store is gone. The rank that "
                f"hosts it, usually rank 0, has ended without making this call. The store said: {error}"
            ) from error
        finally:
            self._waiting = None
        if verdict != _AGREED:
            raise ShardError(verdict)

    def _key(self, members: tuple[int, ...], number: int) -> str:
        return f"{self._prefix}/{','.join(map(str, members))}/{number}"

    def _await_verdict(self, store: dist.Store, key: str, members: tuple[int, ...]) -> None:
        began = looked = time.monotonic()
        # Each absent rank's last report, and since when it has been the same.
        seen: dict[int, tuple[Note, float]] = {}
        while not store.check([f"{key}/verdict"]):
            now = time.monotonic()
            time.sleep(min(1e-4 + (now - began) / 10, 0.02))
            if now - looked < BEAT_SECONDS:
                continue
            looked, absent = now, [rank for rank in members if not store.check([f"{key}/{rank}"])]
            for rank in absent:
                name = f"{self._prefix}/report/{rank}"
                report = json.loads(store.get(name)) if store.check([name]) else {}
                seen[rank] = seen[rank] if rank in seen and seen[rank][0] == report else (report, now)
                began = now if report.get("compiling") else began
            late = now - began > self.timeout
            lost = [rank for rank in absent if self._cannot_come(seen[rank][0], now - seen[rank][1])]
            if lost or (absent and late):
                reports = {rank: seen[rank][0] for rank in lost or absent}
                store.compare_set(f"{key}/verdict", "", self._missing(set(members) - set(absent), reports, not lost))

    def _cannot_come(self, report: Note, seconds: float) -> bool:
        assert self._world is not None
        if self._world[1] not in report.get("ranks", ()):
            return "gone" in report
        if "number" in report:  # it waits for this rank elsewhere
            return bool(report["number"] > self._held[tuple(report["ranks"])])
        return seconds > STUCK_SECONDS

    def _missing(self, present: set[int], reports: dict[int, Note], timed_out: bool) -> str:
        assert self._waiting is not None
        by_state: dict[str, list[int]] = {}
        for rank, report in reports.items():
            state = "not heard from: it has died, or is not under shardwise.debug()"
            if report:
                state = report.get("gone") or f"{report.get('does', 'last seen')} at {report['at']}"
            by_state.setdefault(state, []).append(rank)
        lines = [f"  {ranks_named(present)}: {self._waiting['does']} at {self._waiting['at']}"]
        lines += [f"  {ranks_named(ranks)}: {state}" for state, ranks in by_state.items()]
        title = f"The ranks have diverged: {ranks_named(reports)} did not make this call"
        fix = "All ranks of a mesh must make the same calls in the same order."
        if timed_out:
            title += f" within {self.timeout:g} s"
            fix += " If a rank is only slow, raise debug(timeout=) or SHARDWISE_DEBUG_TIMEOUT."
        return "\n".join([f"{title}.", *lines, fix])

    def _report(self) -> None:
        last = None
        while not self._over.wait(BEAT_SECONDS):
            report = self._waiting or _whereabouts(self._thread)
            if report != last and self._publish(report):
                last = report

    def _publish(self, report: Note) -> bool:
        world = self._world = world_store() or self._world  # the store outlives a destroyed group
        if world is not None:
            with suppress(RuntimeError):  # its host has ended, and so nobody is asking
                world[0].set(f"{self._prefix}/report/{world[1]}", json.dumps(report))
        return world is not None


def _whereabouts(thread: int) -> Note:
    """Seen from another thread."""
    frame = sys._current_frames().get(thread)
    report: Note = {"at": str(Sites.caller(frame))}
    for found in frames(frame):
        owner, name = owner_of(found.f_code.co_filename), found.f_code.co_name
        if owner in ("torch/_dynamo/convert_frame.py", "torch/_inductor/compile_fx.py"):
            report["compiling"] = True
        elif owner == "torch/distributed/distributed_c10d.py" and "group" in found.f_code.co_varnames:
            report["does"] = f"torch.distributed.{name}"
            with suppress(ValueError, KeyError, TypeError, RuntimeError):  # the group is being made or destroyed
                if name not in ("send", "recv"):
                    report["ranks"] = dist.get_process_group_ranks(found.f_locals.get("group"))
    return report
