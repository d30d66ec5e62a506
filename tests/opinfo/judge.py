"""One rank's verdict on one case."""

import traceback
from dataclasses import replace

import torch

from shardwise import ShardError
from tests.opinfo.compare import TOLERANCES, difference, tolerance_for
from tests.opinfo.quirks import CANCELLING, ILL_CONDITIONED
from tests.opinfo.samples import name_of
from tests.opinfo.trial import Trial


def reference(op, case):
    """The case, less the derivatives that plain torch lacks, and its plain trial. None if plain torch fails."""
    for order in range(case.order, -1, -1):
        case = replace(case, order=order)
        try:
            return case, _consistent(Trial().run(op, case), op, case)
        except Exception:
            continue
    return case, None


def _consistent(trial, op, case):
    """A few of torch's `out=` variants disagree with the op itself, and so are no reference."""
    if case.variant == "out":
        returned = Trial().run(op, replace(case, variant="call")).values["output"]
        tolerance = tolerance_for(trial.values)
        if any(difference(a, b, tolerance) for a, b in zip(trial.values["output"], returned)):
            return None
    return trial


def judge(op, case, expected, mesh, backend):
    trial = Trial()
    try:
        trial.run(op, case, mesh, backend)
    except Exception as error:
        lines = str(error).strip().splitlines() or [""]
        refusal = _refusal_in(error)
        # The compiler's errors end in advice, and begin with the cause.
        line = " ".join(lines[:2]) if backend else lines[-1]
        return {
            "verdict": "refused" if refusal else "error",
            "message": f"in {trial.stage}: {refusal or f'{type(error).__name__}: {line}'}",
            "details": traceback.format_exc(),
            "raised": trial.stage,
        }
    message = _mismatch(op, trial, expected, backend)
    return {
        "verdict": "WRONG" if message else "right",
        "message": message,
        "forward": vars(trial.forward),
        "backward": vars(trial.backward),
        "stayed_split": trial.stayed_split,
        "random": expected.random,
    }


def compiles_plain(op, case, expected, backend):
    try:
        return not _mismatch(op, Trial().run(op, case, backend=backend), expected, backend)
    except Exception:
        return False


def _refusal_in(error):
    while error is not None and not isinstance(error, ShardError):
        error = error.__cause__ or error.__context__ if type(error).__module__.startswith("torch.") else None
    return error


def _mismatch(op, trial, expected, backend):
    # Compiled draws are not promised to equal eager ones.
    tolerance = None if backend and expected.random else tolerance_for(expected.values)
    if tolerance and name_of(op) in ILL_CONDITIONED:
        tolerance = max(tolerance, 1e-5)
    elif tolerance == TOLERANCES[torch.float32] and name_of(op) in CANCELLING:
        tolerance *= 100
    for name, wanted in expected.values.items():
        found = trial.values[name]
        if len(found) != len(wanted):
            return f"{name}: {len(found)} of them, not {len(wanted)}"
        for index, (got, value) in enumerate(zip(found, wanted)):
            if name == "second derivative" and got.shape == value.shape:
                got = torch.where(value.isnan(), value, got)  # where one process has none, any will do
            if problem := difference(got, value, tolerance):
                return f"{name} {index}: {problem}"
    return ""
