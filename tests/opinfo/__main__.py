"""Run PyTorch's operator database on split tensors, and compare with one process.

A printed case is repeated by its op's name and `--case N`, with the other options as they were. Its operands
are placed as listed: `S1:ragged` is split along dim 1, `R` is Replicate, and `S0R:chunk` has one entry per mesh axis.
"""

import argparse
import random
import sys
import time
from contextlib import closing
from fnmatch import fnmatchcase
from pathlib import Path

from tests.long_runs import ROOT
from tests.opinfo import report, results, table
from tests.opinfo.runner import Runner
from tests.opinfo.settings import OP_DB, Settings

COMPILED_CASES = 2


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.opinfo", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", help="op names or shell patterns; a name includes its variants. Give them first")
    add("--samples", type=int, default=4, help="main samples for each op (default 4)")
    add("--seed", type=int, default=0)
    add("--slice", type=part, help="K/N for the Kth of N seeded parts of the ops, or a fraction such as 0.1")
    add("--mesh", choices=["2", "3", "2x2"], default="2")
    add("--compile", nargs="?", const="aot_eager", choices=["aot_eager", "inductor"], help="whole, with dynamic sizes")
    add("--limit", type=int, help=f"the most cases for each op (default all, or {COMPILED_CASES} with --compile)")
    add("--case", type=int, help="run only this case, and keep no result")
    add("--failed", action="store_true", help="only ops that failed or missed a target when last run")
    add("--timeout", type=float, help="seconds until a case counts as hung (default 15, or 180 with --compile)")
    add("--verbose", "-v", action="store_true", help="print each distinct complaint, with its traceback")
    add("--results", type=Path, default=ROOT / "sweep-results.json", help="the file that results are merged into")
    add("--database", default=OP_DB, help="a module with an op_db")
    add("--report", action="store_true", help="print the stored results, and run nothing")
    add("--table", action="store_true", help="write docs/operators.md from the stored results, and run nothing")
    return parser.parse_args()


def part(text):
    """The start and end of a slice, as fractions."""
    index, _, count = text.partition("/")
    start, end = ((int(index) - 1) / int(count), int(index) / int(count)) if count and int(count) else (0, float(text))
    if not 0 <= start < end <= 1:
        raise ValueError(text)
    return start, end


def select(names, options, stored):
    def matches(name, pattern):
        return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")

    if unknown := [pattern for pattern in options.patterns if not any(matches(name, pattern) for name in names)]:
        sys.exit(f"No op matches {', '.join(unknown)}.")
    names = [name for name in names if any(matches(name, pattern) for pattern in options.patterns or ["*"])]
    if options.slice:
        start, end = (round(len(names) * fraction) for fraction in options.slice)
        names = random.Random(options.seed).sample(names, len(names))[start:end]
    if options.failed:
        names = [name for name in names if name in stored and results.needs_work(stored[name], options.compile)]
    return sorted(names)


def show(name, summary, options):
    for line in report.op_lines(name, summary, bool(options.compile), options.verbose):
        print(line, flush=True)


def run(settings, options, stored):
    summaries, began = {}, time.monotonic()
    with closing(Runner(settings)) as runner:
        try:
            for name in select(runner.op_names(), options, stored):
                summaries[name] = results.summarise(name, runner.run(name))
                show(name, summaries[name], options)
        finally:
            if options.case is None:
                results.merge(options.results, settings.key, summaries)
    print(f"\n{len(summaries)} ops on mesh {settings.key} in {time.monotonic() - began:.0f} s")
    return summaries


def main():
    options = parse()
    everything = results.load(options.results)
    if options.table:
        if "2" not in everything:
            sys.exit(f"{options.results} has no results for 2 ranks. Run `python -m tests.opinfo` first.")
        (ROOT / "docs").mkdir(exist_ok=True)
        (ROOT / "docs" / "operators.md").write_text(table.page(everything))
        return 0
    settings = Settings(
        database=options.database,
        mesh=tuple(map(int, options.mesh.split("x"))),
        backend=options.compile,
        samples=options.samples,
        seed=options.seed,
        limit=options.limit or (COMPILED_CASES if options.compile else None),
        only=options.case,
        timeout=options.timeout or (180 if options.compile else 15),
    )
    stored = everything.get(settings.key, {})
    if options.report:
        summaries = {name: stored[name] for name in select(list(stored), options, stored)}
        for name, summary in summaries.items():
            show(name, summary, options)
    else:
        summaries = run(settings, options, stored)
    if options.failed and stored and not summaries:
        return 0
    totals = report.Totals.of(summaries, bool(options.compile))
    print(totals)
    return 0 if all(met for _, met in totals.targets()) else 1


if __name__ == "__main__":
    sys.exit(main())
