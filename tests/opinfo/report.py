"""What a run prints, and whether it meets the targets."""

from collections import Counter
from dataclasses import dataclass

RIGHT_TARGET = 0.99
LOCAL_TARGET = 0.90
WIDTH = 220


def op_lines(name, summary, compiled, verbose):
    """A line for each kind of shortfall. With `verbose`, one for each distinct complaint, and its traceback."""
    counts = summary["counts"]
    ran = sum(counts.values()) - counts.get("skipped", 0)
    kinds = {"failures": None} if compiled else {"failures": None, "not_local": "not-local", "gathers": "gathers"}
    for kind, label in kinds.items():
        found = [entry for entry in summary[kind] if not label or entry["verdict"] == "right"]
        for entry in found if verbose else found[:1]:
            share = "" if label else f" [{ran - counts.get('right', 0)}/{ran}]"
            message = entry["message"] if verbose else entry["message"][:WIDTH]
            yield f"{label or entry['verdict']:9} {name}{share} --case {entry['number']} {entry['case']}: {message}"
            if verbose and entry["details"]:
                yield entry["details"]


@dataclass
class Totals:
    verdicts: Counter
    cases: int
    untested: list[str]
    independent: int
    local: int
    gathering: list[str]
    compiled: bool
    """Traffic is not judged then, because backward is traced, and its gathers announced, during forward."""

    @classmethod
    def of(cls, summaries, compiled):
        values = summaries.values()
        return cls(
            verdicts=Counter(s["verdict"] for s in values if s["verdict"]),
            cases=sum(n for s in values for verdict, n in s["counts"].items() if verdict != "skipped"),
            untested=[name for name, s in summaries.items() if not s["verdict"]],
            independent=sum(bool(s["independent"]) for s in values),
            local=sum(bool(s["independent"]) and not s["not_local"] for s in values),
            gathering=[name for name, s in summaries.items() if s["gathers"]],
            compiled=compiled,
        )

    def targets(self):
        """Pairs of a finding and whether it meets its target."""
        right, ops = self.verdicts["right"], self.verdicts.total()
        others = ", ".join(f"{self.verdicts[v]} {v}" for v in ("WRONG", "hang", "crash", "error"))
        yield f"right: {share(right, ops)} ops, target {RIGHT_TARGET:.0%}", right >= RIGHT_TARGET * ops > 0
        yield f"the rest: {self.verdicts['refused']} refused, {others}", right + self.verdicts["refused"] == ops
        if not self.compiled:
            local = f"local along independent dims: {share(self.local, self.independent)}, target {LOCAL_TARGET:.0%}"
            yield local, self.local >= LOCAL_TARGET * self.independent
            yield f"ops that gather but must not: {' '.join(self.gathering) or 'none'}", not self.gathering

    def __str__(self):
        lines = [f"{self.cases} cases; {len(self.untested)} ops have none that plain torch can run on a dense tensor"]
        return "\n".join(lines + [f"{'ok' if met else 'MISSED':6} {finding}" for finding, met in self.targets()])


def share(part, total):
    return f"{part} of {total} ({part / total:.1%})" if total else "0 of 0"
