"""The operator sweep: a seeded slice of it, and that it notices each kind of fault.

The sweep runs as a program, because importing torch's operator database changes global settings.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from shardwise import ShardError, ShardTensor

ROOT = Path(__file__).parents[2]


def sweep(folder, *options):
    """The finished process, and the summaries by op."""
    results = folder / "results.json"
    command = [sys.executable, "-m", "tests.opinfo", "--results", results, *options]
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": path}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=600)
    assert results.exists() and "Traceback" not in done.stderr, done.stderr
    return done, json.loads(results.read_text())["2"]


@pytest.mark.slow
def test_slice_is_right(tmp_path):
    done, summaries = sweep(tmp_path, "--slice", "1/28")
    verdicts = [summary["verdict"] for summary in summaries.values() if summary["verdict"]]
    assert len(verdicts) > 20
    assert set(verdicts) <= {"right", "refused"}, done.stdout
    # Shares mean little in a slice, so one refusal stands for the 1% that may refuse.
    assert verdicts.count("refused") <= 1, done.stdout
    assert not any(summary["gathers"] for summary in summaries.values()), done.stdout


def made_up(name, on_split, plain=torch.sin, inplace=None, supports_out=False):
    def samples(op, device, dtype, requires_grad):
        yield SimpleNamespace(input=torch.randn(4, 5, dtype=dtype, requires_grad=requires_grad), args=(), kwargs={})

    return SimpleNamespace(
        name=name,
        variant_test_name="",
        op=lambda x, **kwargs: (on_split if isinstance(x, ShardTensor) else plain)(x, **kwargs),
        inplace_variant=inplace,
        supports_out=supports_out,
        supports_autograd=True,
        supported_dtypes=lambda device: {torch.float64},
        sample_inputs_func=samples,
    )


def throw(error):
    raise error


def once(fault):
    """An op with this fault on rank 1, in just one of its cases."""
    return lambda x: fault() if dist.get_rank() == 1 and x.piece_sizes(0) == (2, 2) else x.sin()


def lose_write(x):
    return x if isinstance(x, ShardTensor) else x.sin_()


FAULTS = {
    "hang": [made_up("sleeps", once(lambda: time.sleep(600)))],
    "crash": [made_up("dies", once(lambda: os.kill(os.getpid(), signal.SIGKILL)))],
    "error": [
        made_up("raises", lambda x: throw(ValueError("no"))),
        made_up("one_rank_refuses", once(lambda: throw(ShardError("no")))),
        made_up("refusals_differ", lambda x: throw(ShardError(f"no, says rank {dist.get_rank()}"))),
    ],
    "refused": [made_up("refuses", lambda x: throw(ShardError("no")))],
    "WRONG": [
        made_up("slightly_off", lambda x: x.sin() + 1e-7),
        made_up("off_on_one_rank", lambda x: x.full_tensor().sin() + dist.get_rank()),
        made_up("other_dtype", lambda x: x.sin().float()),
        made_up("other_shape", lambda x: x.sin()[None]),
        made_up("doubled_gradient", lambda x: 2 * x.sin() - x.detach().sin()),
        made_up("no_gradient", lambda x: x.detach().sin()),
        made_up("writes_input", lambda x: x.sin_()),
        made_up("lost_write", torch.sin, inplace=lose_write),
        made_up("lost_out", lambda x, out=None: x.sin() if out is None else out, supports_out=True),
    ],
    "right": [
        made_up("sound", torch.sin, inplace=torch.Tensor.sin_, supports_out=True),
        made_up("goes_whole", lambda x: x.full_tensor().sin()),
        made_up("along_rows", lambda x: x.full_tensor().sort(1).values, plain=lambda x: x.sort(1).values),
        made_up("mixes_all", lambda x: x - x.mean(), plain=lambda x: x - x.mean()),
    ],
}
op_db = [op for ops in FAULTS.values() for op in ops]


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    return sweep(tmp_path_factory.mktemp("sweep"), "--database", __name__, "--timeout", "6")


@pytest.mark.parametrize(("name", "verdict"), [(op.name, verdict) for verdict, ops in FAULTS.items() for op in ops])
@pytest.mark.slow
def test_verdict(faulty, name, verdict):
    done, summaries = faulty
    assert summaries[name]["verdict"] == verdict, done.stdout
    assert done.returncode == 1


@pytest.mark.parametrize("name", ["sleeps", "dies", "one_rank_refuses"])
@pytest.mark.slow
def test_names_the_fatal_case_and_goes_on(faulty, name):
    summary = faulty[1][name]
    assert "f64[4,5]) as S0:chunk" in summary["failures"][0]["case"]
    assert summary["counts"]["right"] == 5


@pytest.mark.parametrize(
    ("name", "independent", "working"),
    [
        ("sound", "local", None),
        ("goes_whole", "communicates", None),
        ("along_rows", "communicates", "communicates"),
        ("mixes_all", None, "communicates"),
    ],
)
@pytest.mark.slow
def test_finds_independent_dims_and_traffic(faulty, name, independent, working):
    summary = faulty[1][name]
    assert (summary["independent"], summary["working"]) == (independent, working)
    assert bool(summary["not_local"]) == (independent == "communicates")
