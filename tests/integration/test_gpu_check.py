"""`make gpu-check`: its whole list runs here too, so that it cannot rot, and its comparison notices faults."""

import ast
import re
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import torch
from torch.distributed.tensor import Shard

import shardwise
from gpu_check import __main__ as command
from gpu_check import parallel, steps
from gpu_check.compare import PRECISIONS, Function
from gpu_check.job import JOBS
from gpu_check.large_models import LARGE_MODELS
from gpu_check.layers import LAYERS
from gpu_check.parallel import PARALLEL
from gpu_check.report import LISTED_OPS, Report
from gpu_check.runner import CHECKS, run_timings, timings_of
from gpu_check.split_models import SPLIT_MODELS
from gpu_check.training import TRAINING
from shardwise import ShardTensor
from shardwise._ops.attention import schedule

ROOT = Path(__file__).parents[2]


@pytest.mark.mesh(2, timeout=400)
@pytest.mark.cpu_only
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.slow
def test_the_eager_checks_pass(mesh, precision):
    for name in (*LAYERS, *TRAINING, *PARALLEL, "torch nn.Transformer"):
        CHECKS[name](mesh, precision)


def test_the_functions_that_checks_must_reach_exist():
    """A check names one in a string, which a rename misses, and most checks run only among the slow tests."""
    defined = set()
    for path in Path(shardwise.__file__).parent.rglob("*.py"):
        for node in ast.parse(path.read_text()).body:
            owner, members = (f"{node.name}.", node.body) if isinstance(node, ast.ClassDef) else ("", [node])
            defined |= {owner + member.name for member in members if isinstance(member, ast.FunctionDef)}
    named = {getattr(check, "reaches", "") for check in CHECKS.values()} - {""}
    assert named and not named - defined


@pytest.mark.mesh(1, 2, 4)
@pytest.mark.cpu_only
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_checks_of_split_models_pass(mesh, precision):
    for name in SPLIT_MODELS:
        CHECKS[name](mesh, precision)


@pytest.mark.mesh(2)
@pytest.mark.cpu_only
@pytest.mark.parametrize(("precision", "error"), [("float32", 1e-5), ("bfloat16", 0.1)])
def test_a_wrong_value_or_gradient_fails(mesh, precision, error):
    def with_fault(fault):
        def layer(convolution, x):
            return fault(convolution(x)) if isinstance(x, ShardTensor) else convolution(x)

        return replace(LAYERS["convolution"], build=lambda: Function(layer, torch.nn.Conv2d(8, 8, 3)))

    with pytest.raises(AssertionError, match="the output is off"):
        with_fault(lambda y: y * (1 + error))(mesh, precision)
    with pytest.raises(AssertionError, match="the gradient of input 0 is off"):
        with_fault(lambda y: y + error * (y - y.detach()))(mesh, precision)


@pytest.mark.mesh(2)
@pytest.mark.cpu_only
def test_a_check_that_misses_its_path_fails(mesh):
    for name, thresholds in (
        ("halos, point to point", {}),
        ("attention, padded keys", {"CPU_CALL": schedule.DEVICE_CALL}),
    ):
        CHECKS[name](mesh, "float32")
        schedule.ring_group_for.cache_clear()
        with patch.dict(vars(schedule), thresholds), pytest.raises(AssertionError, match="did not reach"):
            replace(CHECKS[name], setting=nullcontext)(mesh, "float32")
    schedule.ring_group_for.cache_clear()


@pytest.mark.mesh(4)
@pytest.mark.cpu_only
def test_replicas_that_do_not_average_their_gradients_fail(mesh):
    for name in PARALLEL:
        CHECKS[name](mesh, "float32")
    with (
        patch.object(parallel, "DistributedDataParallel", lambda model, **_: model),
        pytest.raises(AssertionError, match="the update of .* is off"),
    ):
        CHECKS["DDP"](mesh, "bfloat16")


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "names",
    [
        ["step of a UNet", "step of Llama"],
        pytest.param([*LARGE_MODELS], marks=[pytest.mark.slow, pytest.mark.libraries]),
    ],
)
def test_whole_models_are_timed_even_after_one_timing_has_failed(names):
    report = Report([], [], [], [("GELU", "no dtype"), *timings_of(names)])
    for key, found in run_timings(report.timings, "cpu", time.monotonic() + 900):
        report.add_timing(key, found)
    assert report.summary() == f"0 passed, 1 failed, {len(names)} left out, 0 not run"
    for name in names:
        kernels = report.steps[name, "eager"].kernels
        assert kernels["split"].total_launches > kernels["plain"].total_launches > 0
        assert re.search(rf"\| {name} \| eager \| [\d x]+ \| [\d.]+ \([\d.]+-[\d.]+\) \|", report.text(0))
        assert report.text(0).count(f"| {name} | aten::") == LISTED_OPS


@pytest.mark.mesh(1)
@pytest.mark.cpu_only
def test_each_step_is_captured_once_and_only_its_replays_are_timed(mesh):
    backward, calls = torch.Tensor.backward, []

    @contextmanager
    def capturing(graph, stream):
        calls.append("(")
        yield
        calls.append(")")

    with (
        patch.multiple(torch.cuda, graph=capturing, current_stream=Mock(), CUDAGraph=Mock()),
        patch.object(torch.Tensor, "backward", lambda loss: (calls.append("step"), backward(loss))),
    ):
        torch.cuda.CUDAGraph().replay = lambda: calls.append("replay")
        steps.measure("step of a UNet, channels-last", steps.GRAPH)
    assert calls == ["step"] * 2 * steps.WARM_UP + ["(", "step", ")"] * 2 + ["replay"] * 6


@pytest.mark.mesh(1)
@pytest.mark.cpu_only
def test_a_timed_rank_receives_no_unwritten_memory(mesh):
    with steps._as_last_of_two() as fake:
        for count in (8, 1 << 20):  # a large piece is sent point to point
            rows = shardwise.shard(torch.full((2, count), 7), 0, fake)
            assert shardwise.redistribute(rows, placements=[Shard(1)]).to_local().eq(7).all()


def test_a_run_that_is_cut_short_fails_and_says_what_has_not_run(tmp_path):
    arguments = ["gpu_check", "DDP", "*Lightning", "*UNet", "--minutes", "0", "--report", str(tmp_path / "report.md")]
    with patch.object(sys, "argv", arguments):
        assert command.main() == 1
    report = (tmp_path / "report.md").read_text()
    assert "0 passed, 0 failed" in report and "| DDP | not run / not run |" in report
    assert "| torchrun, Lightning | not run |" in report and "| timing step of a UNet, eager | not run |" in report


@pytest.mark.cpu_only
@pytest.mark.slow
def test_the_command_writes_one_report_and_says_that_it_had_no_gpu(tmp_path):
    arguments = f"ARGS='batch norm' 'torchrun*' --report {tmp_path / 'report.md'}"
    done = subprocess.run(["make", "gpu-check", f"PYTHON={sys.executable}", arguments], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = (tmp_path / "report.md").read_text()
    assert "NO GPU" in report and f"{6 + len(JOBS)} passed, 0 failed" in report
    assert "| batch norm | bfloat16 |" in report
