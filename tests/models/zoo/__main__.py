"""Split stock architectures over 2 ranks, and compare their results and their peak memory with one process.

The exit status is 1 if a result is not right, or if too few of the architectures scale.
"""

import argparse
import sys
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

from tests.helpers.ranks import preload
from tests.long_runs import ROOT
from tests.models.zoo import rank, report, results
from tests.models.zoo.architecture import Architecture
from tests.models.zoo.catalogue import ARCHITECTURES, HELD_OUT
from tests.models.zoo.runner import Runner


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.models.zoo", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"names or shell patterns, given first: {', '.join(ARCHITECTURES)}")
    add("--held-out", choices=["too", "only", "no"], default="too", help="whether to run the tenth that is held out")
    add("--failed", action="store_true", help="only those that have no stored result, or one that did not pass")
    add("--timeout", type=float, default=300, help="seconds until a step counts as hung (default 300)")
    add("--verbose", "-v", action="store_true", help="print tracebacks, and every wrong tensor")
    add("--results", type=Path, default=ROOT / "zoo-results.json", help="the file that results are merged into")
    add("--references", type=Path, help="a folder that keeps one process's results from call to call")
    add("--report", action="store_true", help="print the stored results, and run nothing")
    add("--table", action="store_true", help="write the sweep's part of docs/models.md, and run nothing")
    return parser.parse_args()


def select(patterns: list[str], held_out: str) -> list[Architecture]:
    names = [name for name in ARCHITECTURES if held_out == "too" or (name in HELD_OUT) == (held_out == "only")]
    if unknown := [pattern for pattern in patterns if not any(fnmatchcase(name, pattern) for name in names)]:
        sys.exit(f"Nothing matches {', '.join(unknown)}. The architectures are {', '.join(names)}.")
    return [ARCHITECTURES[name] for name in names if any(fnmatchcase(name, pattern) for pattern in patterns or ["*"])]


def main() -> int:
    options = parse()
    stored = results.load(options.results)
    if options.table:
        report.write_section(ROOT / "docs" / "models.md", stored)
        return 0
    chosen = select(options.names, options.held_out)
    due = [one for one in chosen if not (options.failed and one.name in stored and stored[one.name].passes(one))]
    preload(rank.__name__, "torch._dynamo", *sorted({one.library for one in due}))
    with (
        tempfile.TemporaryDirectory(prefix="shardwise-zoo-") as folder,
        Runner(options.references or Path(folder), options.timeout) as runner,
    ):
        for one in due:
            if not options.report:
                stored[one.name] = runner.run(one)
                results.merge(options.results, one.name, stored[one.name])
            if one.name in stored:
                print(*report.lines(one, stored[one.name], options.verbose), sep="\n", flush=True)
    print(f"\n{report.summary(chosen, stored)}")
    return 0 if all(one.name in stored for one in chosen) and results.meets_target(chosen, stored) else 1


if __name__ == "__main__":
    sys.exit(main())
