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

from gpu_check.layers import COMPILED
from gpu_check.report import Report, machine
from gpu_check.runner import CHECKS, Ranks, Result, run_checks, run_job, run_timings, sets_of_ranks
from gpu_check.timing import HOT_LAYERS

JOB = "torchrun"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m gpu_check", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", default=["*"], help="shell patterns for the checks' and layers' names, such as '*norm*'")
    add("--report", type=Path, default=Path("gpu-check.md"), help="the file to write (default gpu-check.md)")
    add("--minutes", type=float, default=20, help="checks that have not ended by then fail (default 20)")
    options = parser.parse_args()
    known = [*CHECKS, *HOT_LAYERS, JOB]
    options.names = {name for name in known if any(fnmatchcase(name, pattern) for pattern in options.patterns)}
    if not options.names:
        parser.error(f"nothing matches {options.patterns}. The names are: {'; '.join(dict.fromkeys(known))}")
    if not options.report.parent.is_dir():
        parser.error(f"--report needs a folder that exists, not {options.report.parent}")
    return options


def main() -> int:
    options, began, sets = parse(), time.monotonic(), sets_of_ranks()
    report = Report(sets, [name for name in CHECKS if name in options.names])
    print(machine(), flush=True)

    def tell(name: str, result: Result) -> Result:
        if result.verdict == "FAILED":
            print(f"FAILED {name}: {result.details.strip().splitlines()[-1]}", flush=True)
        return result

    def check(ranks: Ranks, names: list[str]) -> None:
        for name, precision, result in run_checks(ranks, names, began + 60 * options.minutes):
            report.checks[ranks, name, precision] = tell(f"{name}, {precision}, {ranks}", result)
        print(f"{len(names)} checks of {ranks} ended after {time.monotonic() - began:.0f} s", flush=True)

    def start_job(count: int) -> None:
        name = f"{JOB} with {count} rank(s)"
        report.others[name] = tell(name, run_job(count))

    # Compiling takes as long as all the rest, so it gets ranks of its own.
    batches = [[name for name in report.names if (name in COMPILED) == compiled] for compiled in (True, False)]
    with ThreadPoolExecutor(max((os.cpu_count() or 1) // 2, 1)) as threads:
        tasks = [threads.submit(check, ranks, names) for names in batches if names for ranks in sets]
        tasks += [threads.submit(start_job, count) for count in (1, 2) if JOB in options.names]
    for task in tasks:
        task.result()

    timed = [name for name in HOT_LAYERS if name in options.names]
    for name, precision, costs in run_timings(timed, sets[0].device_type):  # last, on a quiet device
        if isinstance(costs, Result):
            report.others[f"timing {name}, {precision}"] = tell(f"timing {name}", costs)
        else:
            report.costs[name, precision] = costs

    options.report.write_text(report.text(time.monotonic() - began))
    print(f"{machine()}\nWrote {options.report} after {time.monotonic() - began:.0f} s.\n{report.summary()}")
    return int(any(result.verdict == "FAILED" for result in report.results.values()))


if __name__ == "__main__":
    sys.exit(main())
