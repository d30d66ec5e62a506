"""The parent's side of the sweep: runs an op on the ranks, outlives them, and joins their verdicts."""

import json
import math
import os
import tempfile
from pathlib import Path

from shardwise.testing._pool import RankError, RankPool
from tests.helpers.ranks import preload
from tests.long_runs import cause_of
from tests.opinfo import rank

MOST_RESTARTS = 2
"""For one op. It has failed by then, and each further hang would cost a whole timeout."""


class Runner:
    def __init__(self, settings):
        self.settings = settings
        self._folder = tempfile.TemporaryDirectory(prefix="shardwise-sweep-")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(self._folder.name, "inductor")
        preload(rank.__name__, settings.database, "torch._dynamo")
        if settings.backend:
            preload("torch._inductor.compile_fx")
        self._pool = RankPool(math.prod(settings.mesh), grace=1)

    def close(self):
        self._pool.close()
        self._folder.cleanup()

    def op_names(self):
        return self._pool.run(rank.op_names, self.settings.database)[0]

    def run(self, name):
        """A record for each case of the op."""
        records, start = [], 0
        for _ in range(MOST_RESTARTS + 1):
            with tempfile.TemporaryDirectory(dir=self._folder.name) as path:
                folder, failure = Path(path), None
                try:
                    # The ranks keep the time themselves, case by case.
                    self._pool.run(rank.run_op, name, self.settings, start, folder, timeout=None)
                except RankError as error:
                    failure = error
                journals = [_read(folder / f"{r}.jsonl") for r in range(self._pool.size)]
                stacks = "".join(file.read_text() for file in sorted(folder.glob("*.stack")))
            numbers = sorted(set().union(*journals))
            if failure and not numbers:
                return [*records, {"number": start, "case": "(making the cases)", **_broken([], failure, stacks)}]
            for number in numbers:
                notes = [journal.get(number, {"verdict": "skipped"}) for journal in journals]
                begun = [note for note in notes if note["verdict"] != "skipped"]
                if begun and failure and not all(note.get("finished") for note in notes):
                    records.append(begun[0] | _broken(begun, failure, stacks))
                    break
                records.append(_joined(begun) if begun else notes[0])
            if not failure:
                break
            start = number + 1
        if any(record["verdict"] == "error" for record in records):
            self._pool.close()  # ranks of which only some have raised would refuse every later op
        return records


def _read(path):
    notes = {}
    for line in path.read_text().splitlines() if path.exists() else ():
        note = json.loads(line)
        notes.setdefault(note["number"], {}).update(note)
    return notes


def _joined(notes):
    """One record from those of all ranks."""
    for verdict in ("WRONG", "error"):
        if found := [note for note in notes if note["verdict"] == verdict]:
            return found[0]
    first = notes[0]
    if len({(note["verdict"], note["message"]) for note in notes}) > 1:
        return first | {"verdict": "error", "message": "ranks disagree: " + " | ".join(n["message"] for n in notes)}
    if first["verdict"] == "right":
        for stage in ("forward", "backward"):
            ops = {kind: sorted({op for note in notes for op in note[stage][kind]}) for kind in ("gathered", "unsplit")}
            first[stage] = {"calls": max(note[stage]["calls"] for note in notes), **ops}
        first["stayed_split"] = all(note["stayed_split"] for note in notes)
    return first


def _broken(notes, failure, stacks):
    """The verdict on a case that took the ranks down."""
    details = f"{stacks}\n{failure}"
    if (cause := cause_of(failure)).outcome == "crashed" and not stacks:
        return {"verdict": "crash", "message": cause.details.splitlines()[0], "details": details}
    if raised := [note for note in notes if "raised" in note]:
        first = raised[0]
        return {"verdict": "error", "message": f"not on all ranks: {first['message']}", "details": first["details"]}
    if stacks:
        return {"verdict": "hang", "message": " ".join(stacks.split("\n", 3)[0:3:2]), "details": details}
    return {"verdict": "error", "message": str(failure).splitlines()[-1], "details": details}
