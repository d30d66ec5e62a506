"""What runs on the ranks: the reference, the split step, and the plain model's compilation."""

import re
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

import shardwise
from shardwise.testing._splits import split
from tests.helpers.ranks import rank_mesh
from tests.helpers.saved import saved_bytes
from tests.helpers.traffic import traffic
from tests.models.case import Case
from tests.models.compare import bounds, compare
from tests.models.plan import Split
from tests.models.results import Gather, Result
from tests.models.sites import short
from tests.models.step import inputs_of, model_of, outcome, step_of

_GATHER = re.compile(r"(\S+) at (.+?:\d+) gathers .*?, ([\d,]+) bytes")


def write_reference(case: Case, path: Path) -> None:
    """Store one process's results, their bounds, and the bytes that it saves for backward."""
    found = {}
    for double in (False, True):
        model, inputs = model_of(case, double), inputs_of(case, double)
        with saved_bytes(_state(model)) as saved:
            output, loss = case.step(model, **inputs)
        loss.backward()
        found[double] = outcome(model, inputs, output, loss)
    torch.save((found[True], bounds(found[True], found[False], bool(case.float32_inside)), saved.bytes), path)


def run_whole(case: Case, mode: str) -> None:
    step_of(case, mode)(model_of(case), **inputs_of(case))[1].backward()


def run_split(case: Case, mode: str, how: Split, reference: Path) -> Result:
    """This rank's result. A call site warns once in a process, so the ranks must be new."""
    mesh = rank_mesh(how.mesh)
    model, inputs = model_of(case), inputs_of(case)
    shardwise.sync(model)
    for name, dims in case.dims.items():
        inputs[name] = split(inputs[name], mesh, dims[: mesh.ndim], how.kind)
        if mode == "aot_eager":  # Inductor gets the default, which is a static graph
            torch._dynamo.maybe_mark_dynamic(inputs[name], dims[: mesh.ndim])

    began = time.perf_counter()
    with _gathers() as gathers:
        with traffic() as forward:
            output, loss = step_of(case, mode)(model, **inputs)
        with traffic() as backward:
            loss.backward()
    seconds = time.perf_counter() - began

    exact, allowed, saved_whole = torch.load(reference, mmap=True)
    faults, bound_used = compare(outcome(model, inputs, output, loss), exact, allowed)
    return Result(
        "WRONG" if faults else "right",
        message=f"{len(faults)} of {len(exact)} tensors, first: {faults[0]}" if faults else "",
        details="\n".join(faults),
        gathers=gathers,
        bound_used=bound_used,
        seconds=seconds,
        sent_forward=[forward.sent],
        sent_backward=[backward.sent],
        saved=[_saved(case, model, inputs)] if mode == "eager" else [],
        saved_whole=saved_whole,
    )


def _state(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


def _saved(case: Case, model: nn.Module, inputs: Mapping[str, Tensor]) -> int:
    """From a pass of its own, because the hooks turn off autograd's checks for overwritten tensors."""
    with saved_bytes(_state(model)) as saved:
        results = case.step(model, **inputs)
    del results
    return saved.bytes


@contextmanager
def _gathers() -> Iterator[list[Gather]]:
    gathers: list[Gather] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", shardwise.GatherWarning)
        yield gathers
    for warning in caught:
        if warning.category is shardwise.GatherWarning:
            match = _GATHER.match(str(warning.message))
            assert match, f"no op, line and size in: {warning.message}"
            gathers.append(Gather(match[1], short(match[2]), int(match[3].replace(",", ""))))
