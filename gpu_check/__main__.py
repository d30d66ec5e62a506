"""Check shardwise on this machine's GPUs against one process, time its hot layers, and write one report.

Without a GPU the same list runs on the CPU. The exit status is 1 if anything failed.
"""

import argparse
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from gpu_check.layers import COMPILED
from gpu_check.report import Report, machine
from gpu_check.runner import CHECKS, Ranks, Result, run_checks, run_job, run_timings, sets_of_ranks
from gpu_check.timing import HOT_LAYERS

JOB = "torchrun"
TIMINGS_SHARE = 0.2
"""Of the time allowed, so much is kept for the timings."""


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m gpu_check", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", default=["*"], help="shell patterns for the checks' and layers' names, such as '*norm*'")
    add("--report", type=Path, default=Path("gpu-check.md"), help="the file to write (default gpu-check.md)")
    add(
        "--minutes",
        type=float,
        default=7.5 if torch.cuda.device_count() else 30,
        help="what has not ended by then fails (default 7.5, or 30 without a GPU)",
    )
    options = parser.parse_args()
    known = [*CHECKS, *HOT_LAYERS, JOB]
    options.names = {name for name in known if any(fnmatchcase(name, pattern) for pattern in options.patterns)}
    if not options.names:
        parser.error(f"nothing matches {options.patterns}. The names are: {'; '.join(dict.fromkeys(known))}")
    if not options.report.parent.is_dir():
        parser.error(f"--report needs a folder that exists, not {options.report.parent}")
    return options


def main() -> int:
    options, began = parse(), time.monotonic()
    report = Report(sets_of_ranks(), [name for name in CHECKS if name in options.names])
    print(machine(), flush=True)
    try:
        _fill(report, options.names, 60 * options.minutes)
    finally:
        options.report.write_text(report.text(time.monotonic() - began))
    print(f"{machine()}\nWrote {options.report} after {time.monotonic() - began:.0f} s.\n{report.summary()}")
    return int(any(result.verdict == "FAILED" for result in report.results.values()))


def _fill(report: Report, wanted: set[str], seconds: float) -> None:
    began = time.monotonic()
    checks_end = began + seconds * (1 - TIMINGS_SHARE)

    def tell(name: str, result: Result) -> Result:
        if result.verdict == "FAILED":
            print(f"FAILED {name}: {result.details.strip().splitlines()[-1]}", flush=True)
        return result

    def check(ranks: Ranks, names: list[str]) -> None:
        for name, precision, result in run_checks(ranks, names, checks_end):
            report.checks[ranks, name, precision] = tell(f"{name}, {precision}, {ranks}", result)
        print(f"{len(names)} checks of {ranks} ended after {time.monotonic() - began:.0f} s", flush=True)

    def start_job(count: int) -> None:
        name = f"{JOB} with {count} rank(s)"
        report.others[name] = tell(name, run_job(count, checks_end))

    # Compiling takes as long as all the rest, so it gets ranks of its own.
    batches = [[name for name in report.names if (name in COMPILED) == compiled] for compiled in (True, False)]
    with ThreadPoolExecutor(max((os.cpu_count() or 1) // 2, 1)) as threads:
        tasks = [threads.submit(check, ranks, names) for names in batches if names for ranks in report.sets]
        tasks += [threads.submit(start_job, count) for count in (1, 2) if JOB in wanted]
    for task in tasks:
        task.result()

    timed = [name for name in HOT_LAYERS if name in wanted]  # last, on a quiet device
    for name, precision, costs in run_timings(timed, report.sets[0].device_type, began + seconds):
        if isinstance(costs, Result):
            report.others[f"timing {name}, {precision}"] = tell(f"timing {name}", costs)
        else:
            report.costs[name, precision] = costs


if __name__ == "__main__":
    sys.exit(main())
