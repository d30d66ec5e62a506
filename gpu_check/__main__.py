"""Check shardwise on this machine's GPUs against one process, time whole models and hot layers, and write one report.

Without a GPU the same list runs on the CPU. The exit status is 1 if anything failed, or has not run in time.
"""

import argparse
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from gpu_check.job import JOBS
from gpu_check.large_models import LARGE_MODELS
from gpu_check.layers import COMPILED
from gpu_check.report import Report, machine
from gpu_check.runner import CHECKS, FIRST, Ranks, Result, run_checks, run_job, run_timings, sets_of_ranks, timings_of
from gpu_check.timing import HOT_LAYERS

TIMINGS_SHARE = 0.3
"""Of the time allowed, so much is kept for the timings."""


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m gpu_check", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", default=["*"], help="shell patterns for the names, such as '*norm*' or 'step of*'")
    add("--report", type=Path, default=Path("gpu-check.md"), help="the file to write (default gpu-check.md)")
    add(
        "--minutes",
        type=float,
        default=8.5 if torch.cuda.device_count() else 30,
        help="what has not ended by then fails (default 8.5, or 30 without a GPU)",
    )
    options = parser.parse_args()
    known = [*CHECKS, *JOBS, *LARGE_MODELS, *HOT_LAYERS]
    options.names = {name for name in known if any(fnmatchcase(name, pattern) for pattern in options.patterns)}
    if not options.names:
        parser.error(f"nothing matches {options.patterns}. The names are: {'; '.join(dict.fromkeys(known))}")
    if not options.report.parent.is_dir():
        parser.error(f"--report needs a folder that exists, not {options.report.parent}")
    return options


def main() -> int:
    options, began = parse(), time.monotonic()
    checks, jobs = ([name for name in known if name in options.names] for known in (CHECKS, JOBS))
    report, writing = Report(sets_of_ranks(), checks, jobs, timings_of(options.names)), threading.Lock()

    def write() -> None:
        with writing:  # by way of another file, so that a kill leaves a whole report
            draft = options.report.with_name(f"{options.report.name}.part")
            draft.write_text(report.text(time.monotonic() - began))
            draft.replace(options.report)

    print(machine(), flush=True)
    write()
    _fill(report, 60 * options.minutes, write)
    print(f"{machine()}\nWrote {options.report} after {time.monotonic() - began:.0f} s.\n{report.summary()}")
    return int(any(result.verdict in ("FAILED", "not run") for result in report.results.values()))


def _fill(report: Report, seconds: float, write: Callable[[], None]) -> None:
    began = time.monotonic()
    checks_end = began + seconds * (1 - TIMINGS_SHARE)

    def tell(name: str, result: Result) -> Result:
        if result.verdict == "FAILED":
            # Torchrun's own account of a failure comes after the ranks' errors.
            errors = re.findall(r"\b(?!ChildFailed)\w*Error: .*", result.details) or result.details.strip().splitlines()
            print(f"FAILED {name}: {errors[-1]}", flush=True)
        return result

    def check(ranks: Ranks, names: list[str]) -> None:
        for name, precision, result in run_checks(ranks, names, checks_end):
            report.checks[ranks, name, precision] = tell(f"{name}, {precision}, {ranks}", result)
            write()
        print(f"{len(names)} checks of {ranks} ended after {time.monotonic() - began:.0f} s", flush=True)

    def start_job(name: str) -> None:
        report.others[name] = result = tell(name, run_job(name, checks_end))
        write()
        print(f"{name}: {result.verdict} after {time.monotonic() - began:.0f} s", flush=True)

    def start_checks(names: list[str], sets: list[Ranks]) -> list[Future[None]]:
        return [threads.submit(check, ranks, names) for ranks in sets if names]

    # Tasks start in this order. Compiling takes as long as all the rest, so it gets ranks of its own.
    later, full_sets = (
        [name for name in report.names if name not in FIRST],
        [s for s in report.sets if not s.first_only],
    )
    with ThreadPoolExecutor(max((os.cpu_count() or 1) // 2, 1)) as threads:
        tasks = start_checks([name for name in report.names if name in FIRST], list(report.sets))
        tasks += [threads.submit(start_job, name) for name in report.jobs]
        for compiled in (True, False):
            tasks += start_checks([name for name in later if (name in COMPILED) == compiled], full_sets)
    for task in tasks:
        task.result()

    # These come last, on a quiet device.
    for key, found in run_timings(report.timings, report.sets[0].device_type, began + seconds):
        report.add_timing(key, tell(f"timing {', '.join(key)}", found) if isinstance(found, Result) else found)
        write()


if __name__ == "__main__":
    sys.exit(main())
