"""An op's cases summed up, and the file that keeps these summaries from run to run."""

from collections import Counter

from tests.long_runs import read_results, write_results
from tests.opinfo.quirks import forbidden_gathers

VERDICTS = ("WRONG", "hang", "crash", "error", "refused", "right")
BEHAVIOURS = ("fails", "refuses", "gathers", "communicates", "random", "local")
"""Both from worst to best."""


def summarise(name, records):
    ran = [record for record in records if record["verdict"] != "skipped"]
    failed = sorted((r for r in ran if r["verdict"] != "right"), key=lambda r: VERDICTS.index(r["verdict"]))
    along = {kind: [r for r in ran if r.get("along") == kind] for kind in ("independent", "working")}
    return {
        "verdict": failed[0]["verdict"] if failed else "right" if ran else None,
        "counts": Counter(record["verdict"] for record in records),
        **{kind: min(map(_behaviour, found), key=BEHAVIOURS.index, default=None) for kind, found in along.items()},
        "failures": _distinct(failed, lambda r: r["message"]),
        "not_local": _distinct(along["independent"], _why_not_local),
        "gathers": _distinct([r for r in ran if r["verdict"] == "right" and r["natural"]], lambda r: _gathers(name, r)),
    }


def needs_work(summary, compiled):
    return bool(summary["failures"] or (not compiled and (summary["not_local"] or summary["gathers"])))


def _behaviour(record):
    if record["verdict"] != "right":
        return "refuses" if record["verdict"] == "refused" else "fails"
    if record["random"]:
        return "random"
    if record["forward"]["gathered"] or record["backward"]["gathered"]:
        return "gathers"
    return "communicates" if record["forward"]["calls"] else "local"


def _why_not_local(record):
    if record["verdict"] != "right":
        return record["verdict"]
    if record["forward"]["gathered"]:
        return "gathers in " + ", ".join(record["forward"]["gathered"])
    if record["forward"]["calls"]:
        return "communicates"
    return None if record["stayed_split"] else "the result is not split"


def _gathers(name, record):
    found = {stage: forbidden_gathers(name, record[stage]["unsplit"]) for stage in ("forward", "backward")}
    return "; ".join(f"{stage} gathers in {', '.join(ops)}" for stage, ops in found.items() if ops)


def _distinct(records, complaint):
    """The first case for each complaint, where those that differ only in their numbers count as one."""
    found = {}
    for record in records:
        if message := complaint(record):
            kept = {key: record.get(key) for key in ("number", "case", "verdict", "details")}
            found.setdefault("".join(filter(str.isalpha, message))[:70], kept | {"message": message})
    return list(found.values())


def load(path):
    """Summaries by the settings' key, and then by op."""
    return read_results(path)


def merge(path, key, summaries):
    results = load(path)
    results.setdefault(key, {}).update(summaries)
    write_results(path, results)
