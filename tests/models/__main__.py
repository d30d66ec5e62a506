"""Run unmodified models on split inputs, and compare output, loss, gradients and buffers with one process.

By default every split runs eagerly, two run under aot_eager, and one under Inductor. --mode or --split narrows
that; both together run all of their pairs. The exit status is 1 if a run fails, or gathers in an op that its case
does not declare.
"""

import argparse
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path

from tests.helpers.ranks import preload
from tests.long_runs import ROOT
from tests.models import rank, report, results, table
from tests.models.case import Case
from tests.models.cases import CASES
from tests.models.plan import MODES, SPLITS, runs_of
from tests.models.runner import run_case


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.models", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"names or shell patterns, given first: {', '.join(CASES)}")
    add("--mode", nargs="+", action="extend", choices=MODES, default=[])
    add("--split", nargs="+", action="extend", choices=SPLITS, default=[])
    add("--failed", action="store_true", help="only runs that have no stored result, or one that did not pass")
    add("--timeout", type=float, default=1200, help="seconds until a run counts as hung (default 1200)")
    add("--verbose", "-v", action="store_true", help="print tracebacks, and every wrong tensor")
    add("--results", type=Path, default=ROOT / "models-results.json", help="the file that results are merged into")
    add("--report", action="store_true", help="print the stored results, and run nothing")
    add("--table", action="store_true", help="write docs/models.md from the stored results, and run nothing")
    return parser.parse_args()


def select(patterns: Sequence[str]) -> list[Case]:
    if unknown := [pattern for pattern in patterns if not any(fnmatchcase(name, pattern) for name in CASES)]:
        sys.exit(f"No case matches {', '.join(unknown)}. The cases are {', '.join(CASES)}.")
    return [case for name, case in CASES.items() if any(fnmatchcase(name, pattern) for pattern in patterns or ["*"])]


def prepare(cases: Sequence[Case], compiles: bool) -> None:
    modules = sorted({module for case in cases for module in case.needs})
    if missing := sorted(name for name in {module.partition(".")[0] for module in modules} if not find_spec(name)):
        sys.exit(f"These cases need {', '.join(missing)}. Run `make models`, or `pip install '.[models]'`.")
    preload(rank.__name__, "torch._dynamo", *modules, *(["torch._inductor.compile_fx"] if compiles else []))


def main() -> int:
    options = parse()
    stored = results.load(options.results)
    if options.table:
        page = ROOT / "docs" / "models.md"
        _, heading, section = page.read_text().partition(table.ZOO_HEADING)
        page.write_text(f"{table.page(list(CASES.values()), stored)}\n{heading}{section}")
        return 0
    cases = select(options.names)
    if not any(runs_of(case, options.mode, options.split) for case in cases):
        sys.exit("These cases split one dim only, so they have no run on a 2x2 mesh.")
    if not options.report:
        prepare(cases, compiles=options.mode != ["eager"])

    passed = []
    for case in cases:
        runs = runs_of(case, options.mode, options.split)
        known = {run: stored[key] for run in runs if (key := (case.name, *run)) in stored}
        if options.failed:
            runs = [run for run in runs if run not in known or not known[run].passes(case)]
        old = ((*run, known[run]) for run in runs if run in known)
        for mode, split, result in old if options.report else run_case(case, runs, options.timeout):
            print(*report.lines(case, mode, split, result, options.verbose), sep="\n", flush=True)
            if not options.report:
                results.merge(options.results, {(case.name, mode, split): result})
            passed.append(result.passes(case))
    print(f"\n{sum(passed)} of {len(passed)} runs pass.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
