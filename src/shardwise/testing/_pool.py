"""This is the parent's side of a pool of ranks: it starts them, hands them calls, and collects results or stacks."""

import atexit
import contextlib
import functools
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, Self, TypeVar

import torch

from shardwise.testing import _worker as worker

Result = TypeVar("Result")

_START_TIMEOUT = 120.0
_RANK_ENVIRON = {
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}
SHARE_GPU = "SHARDWISE_SHARE_GPU"
"""Set to "gloo" or "nccl", this variable has ranks share the GPUs where there are too few, and talk by that backend."""
PRELOADED = [worker.__name__]
"""The fork server imports these modules, so that each new rank has them already."""
_STARTING = threading.Lock()
"""A start changes this process's environment for a while, so pools in several threads take turns."""


@dataclass(frozen=True)
class RankReport:
    """This says how one rank's call ended, with its traceback or, if it crashed or hung, its stack."""

    outcome: Literal["returned", "raised", "crashed", "hung"]
    details: str = ""


class RankError(RuntimeError):
    """A call failed on at least one rank. The message has each rank's traceback or stack.

    `reports[rank]` has that text as `details`, and an `outcome` of "returned", "raised", "crashed" or "hung".
    """

    def __init__(self, reports: Sequence[RankReport]) -> None:
        self.reports = tuple(reports)
        super().__init__(self.reports)

    def __str__(self) -> str:
        summary = ", ".join(f"rank {rank} {report.outcome}" for rank, report in enumerate(self.reports))
        ranks_by_report: dict[RankReport, list[str]] = {}
        for rank, report in enumerate(self.reports):
            if report.details:
                ranks_by_report.setdefault(report, []).append(f"rank {rank}")
        sections = [
            f"--- {', '.join(ranks)} {report.outcome} ---\n{report.details.rstrip()}"
            for report, ranks in ranks_by_report.items()
        ]
        return "\n\n".join([summary, *sections])


class RankPool:
    """`size` local processes in one process group, kept alive from call to call.

    The ranks start at the first call, and again after a call that failed. They are forked from a
    server that has imported torch, so that takes a fraction of a second. With `env` they are new
    interpreters instead, because torch reads many variables only when it is imported. So they are on
    a machine with GPUs, where the server's imports may have started CUDA, which does not survive a fork.

    `device_type` defaults to "cuda" if there is a GPU for each rank or `SHARE_GPU` is set, else to "cpu".
    `backend` is for CUDA tensors, and defaults to NCCL if there is a GPU for each rank.
    Once one rank has failed, the others get `grace` seconds to finish before they count as hung.
    """

    def __init__(
        self,
        size: int,
        *,
        device_type: str | None = None,
        backend: str | None = None,
        dumps: Callable[[Any], bytes] = worker.pickled_by_value,
        env: Mapping[str, str | os.PathLike[str]] | None = None,
        grace: float = 2.0,
    ) -> None:
        if size < 1:
            raise ValueError(f"A pool needs at least one rank, not {size}.")
        self.size = size
        gpus, shared = torch.cuda.device_count(), os.environ.get(SHARE_GPU)
        self.device_type = device_type or ("cuda" if gpus >= size or (gpus and shared) else "cpu")
        self.backend = backend or ("nccl" if gpus >= size else shared or "gloo")
        self._dumps = dumps
        self._env = None if env is None else {name: os.fspath(value) for name, value in env.items()}
        self._grace, self._owner = grace, os.getpid()
        self._ranks: list[_Rank] = []
        self._folder: Path | None = None

    def run(self, fn: Callable[..., Result], *args: Any, timeout: float | None = 120.0) -> list[Result]:
        """Call `fn(*args)` on every rank and return the results in rank order.

        Raises `RankError` if any rank raises, dies, or is still busy after `timeout` seconds.
        """
        call = self._dumps(functools.partial(fn, *args))
        try:
            if not self._ranks:
                self._start()
            return self._call(call, timeout)
        except BaseException:
            # Collectives may be half done, so these processes cannot serve another call.
            self.close()
            raise

    def close(self) -> None:
        """Stop the ranks. A later call starts new ones."""
        atexit.unregister(self.close)
        if os.getpid() != self._owner:  # a forked child inherits the exit hook
            return
        if all(rank.report and rank.report.outcome == "returned" for rank in self._ranks):
            for rank in self._ranks:
                rank.send(worker.STOP)
            for rank in self._ranks:
                rank.process.join(self._grace)
        for rank in self._ranks:
            rank.process.kill()
        for rank in self._ranks:
            rank.process.join()
            rank.connection.close()
        self._ranks = []
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self) -> None:
        forks = self._env is None and not torch.cuda.device_count()
        context: Any = multiprocessing.get_context("forkserver" if forks else "spawn")
        context.set_forkserver_preload(PRELOADED)
        # Daemon ranks would need no exit hook, but could not start DataLoader workers.
        atexit.register(self.close)
        self._folder = Path(tempfile.mkdtemp(prefix="shardwise-ranks-"))
        with _STARTING, _environ_updated(_RANK_ENVIRON | (self._env or {})), _main_hidden():
            launch = worker.PoolSettings(
                self.size, self.device_type, self.backend, self._dumps, self._folder, dict(os.environ)
            )
            for rank in range(self.size):
                ours, theirs = context.Pipe()
                process = context.Process(target=worker.serve, args=(rank, launch, theirs), name=f"rank-{rank}")
                process.start()
                theirs.close()
                self._ranks.append(_Rank(process, ours, launch.stack_file(rank)))
        self._call(self._dumps(functools.partial(worker.join_group, launch)), _START_TIMEOUT)

    def _call(self, call: bytes, timeout: float | None) -> list[Any]:
        for rank in self._ranks:
            rank.send(call)
        deadline = None if timeout is None else time.monotonic() + timeout
        failed = False
        while busy := [rank for rank in self._ranks if rank.report is None]:
            remaining = None if deadline is None else max(deadline - time.monotonic(), 0)
            # The pipe alone would miss the death of a rank whose own children keep it open.
            events = [event for rank in busy for event in (rank.connection, rank.process.sentinel)]
            ready = wait(events, remaining)
            if not ready:
                break
            for rank in busy:
                if rank.connection in ready or rank.process.sentinel in ready:
                    outcome = rank.receive().outcome
                    if outcome != "returned" and not failed:
                        failed, deadline = True, time.monotonic() + self._grace

        if not failed and not busy:
            return [pickle.loads(rank.result) for rank in self._ranks]
        when = f"{self._grace:g} s after another rank failed" if failed else f"after {timeout:g} s"
        raise RankError([rank.report or rank.report_hang(when) for rank in self._ranks])


@dataclass
class _Rank:
    """This is one rank's process, and how its current call ended. `report` is None while that runs."""

    process: BaseProcess
    connection: Connection
    stack_file: Path
    report: RankReport | None = None
    result: bytes = b""

    def send(self, call: bytes) -> None:
        self.report = None
        # A rank that died between calls is reported by receive().
        with contextlib.suppress(OSError):
            # The path goes with each call: test runners extend it as they find modules.
            self.connection.send((sys.path, call))

    def receive(self) -> RankReport:
        answer = None
        with contextlib.suppress(EOFError, OSError):
            answer = self.connection.recv() if self.connection.poll() else None
        match answer:
            case (True, result):
                self.report, self.result = RankReport("returned"), result
            case (False, traceback):
                self.report = RankReport("raised", traceback)
            case _:
                self.process.join(timeout=5)
                self.report = RankReport("crashed", f"{_describe_exit(self.process)}\n{self._stack()}")
        return self.report

    def report_hang(self, when: str) -> RankReport:
        assert self.process.pid is not None, "only started processes are kept"
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.process.pid, worker.DUMP_STACK)
        # Nothing marks the end of a dump, so read until it stops growing.
        stack = ""
        for _ in range(40):
            time.sleep(0.05)
            previous, stack = stack, self._stack()
            if stack and stack == previous:
                break
        return RankReport("hung", f"Still running {when}.\n{stack or 'It gave no stack.'}")

    def _stack(self) -> str:
        return self.stack_file.read_text(errors="replace") if self.stack_file.exists() else ""


def _describe_exit(process: BaseProcess) -> str:
    if process.exitcode is not None and process.exitcode < 0:
        return f"Killed by signal {-process.exitcode} ({signal.strsignal(-process.exitcode)})."
    return f"Exited with code {process.exitcode}."


@contextlib.contextmanager
def _main_hidden() -> Iterator[None]:
    """Hide `__main__`, or each rank would run the script again. What the script defines is pickled by value."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


@contextlib.contextmanager
def _environ_updated(changes: Mapping[str, str]) -> Iterator[None]:
    """Change the environment for a while, since `multiprocessing` has no other way to give a child its own."""
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
