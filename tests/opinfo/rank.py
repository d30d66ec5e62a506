"""A rank's side of the sweep. It writes down each case before running it, so that a hang or crash has a name."""

import faulthandler
import functools
import importlib
import json
import logging
import warnings

import torch
import torch.distributed as dist

from shardwise.testing._worker import without_tf32
from tests.helpers.ranks import rank_mesh
from tests.opinfo.cases import cases_of
from tests.opinfo.judge import compiles_plain, judge, reference
from tests.opinfo.samples import name_of

PLANNING_TIMEOUT = 120


@functools.cache
def _ops(database):
    module = importlib.import_module(database)
    # This wrapper of random ops hides their draws, and cannot be compiled. Trials seed the generator themselves.
    module.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return {name_of(op): op for op in module.op_db}


@functools.cache
def _side_group():
    """Apart from the mesh's groups, so that it cannot pair up with a collective that a case left open."""
    return dist.new_group(backend="gloo")


def op_names(database):
    return list(_ops(database))


def run_op(name, settings, start, folder):
    """Run the op's cases from number `start`, with a line in this rank's journal before and after each."""
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    op, mesh, group = _ops(settings.database)[name], rank_mesh(settings.mesh), _side_group()
    rank = dist.get_rank()
    without_tf32()
    with (folder / f"{rank}.jsonl").open("w", buffering=1) as journal, (folder / f"{rank}.stack").open("w") as stack:

        def note(number, **fields):
            journal.write(json.dumps({"number": number, **fields}) + "\n")

        def allow(seconds):
            faulthandler.dump_traceback_later(seconds, exit=True, file=stack)

        try:
            allow(PLANNING_TIMEOUT)
            cases = cases_of(op, settings, mesh.device_type)
            dist.barrier(group)
            for number, case in enumerate(cases):
                if number < start or settings.only not in (None, number):
                    continue
                allow(settings.timeout)
                # If the process dies here, plain torch has failed.
                note(number, verdict="skipped")
                case, expected = reference(op, case)
                if mesh.device_type == "cuda":
                    torch.cuda.synchronize()  # after a device-side assert every later case would count as skipped
                if expected is None:
                    continue
                note(number, verdict=None, case=str(case), natural=case.natural, along=case.along)
                result = judge(op, case, expected, mesh, settings.backend)
                note(number, **result)
                failed = _compare_notes(result, group)
                if failed and settings.backend:
                    allow(settings.timeout)
                    if not compiles_plain(op, case, expected, settings.backend):
                        note(number, verdict="skipped")
                    dist.barrier(group)
                note(number, finished=True)
        finally:
            faulthandler.cancel_dump_traceback_later()


def _compare_notes(result, group):
    """Whether any rank failed. If they stopped at different points, their collectives are out of step for good."""
    stage = sum(result.get("raised", "").encode())
    notes = torch.tensor([stage, -stage, result["verdict"] != "right"])
    dist.all_reduce(notes, dist.ReduceOp.MAX, group)
    highest, negated_lowest, failed = notes.tolist()
    if highest != -negated_lowest:
        raise RuntimeError("Only some ranks raised.")
    return bool(failed)
