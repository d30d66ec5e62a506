"""The models that need only torch, a few others, and that the harness notices each kind of fault."""

import os
import signal
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import shardwise
from shardwise import ShardTensor
from tests.compare import split
from tests.helpers.saved import saved_bytes
from tests.models import results, table
from tests.models.case import Case
from tests.models.cases import CASES, plain
from tests.models.cases.steps import regress
from tests.models.plan import runs_of
from tests.models.results import Gather, Result
from tests.models.runner import run_case


def run(case, mode="eager", splits=("uneven",)):
    return [result for _, _, result in run_case(case, runs_of(case, [mode], splits), timeout=240)]


@pytest.mark.parametrize("case", plain.CASES, ids=lambda case: case.name)
def test_eager(case):
    for result in run(case, splits=["uneven", "awkward", "2x2"]):
        assert result.verdict == "right", result.details
        assert result.passes(case), result.gathers


@pytest.mark.libraries
@pytest.mark.parametrize("name", ["convnext", "unet3d", "fno"])
def test_a_model_each_of_timm_monai_and_neuraloperator(name):
    (result,) = run(CASES[name])
    assert result.verdict == "right", result.details
    assert result.passes(CASES[name]), result.gathers


def test_compiled():
    (result,) = run(SMALL, "aot_eager")
    assert result.verdict == "right", result.details
    assert all(result.sent_forward) and all(result.sent_backward)


SMALL = Case(
    "small",
    "A convolution and a norm",
    build=lambda: nn.Sequential(nn.Conv1d(2, 2, 3, padding=1), nn.BatchNorm1d(2)),
    inputs=lambda: {"x": torch.randn(1, 2, 16), "target": torch.randn(1, 2, 16)},
    dims={"x": (2,), "target": (2,)},
    step=regress,
)


def with_fault(fault, **changes):
    """SMALL, where `fault(model, x)` stands in for the model on split inputs."""

    def step(model, x, target):
        output = fault(model, x) if isinstance(x, ShardTensor) else model(x)
        return output, F.mse_loss(output, target)

    return replace(SMALL, step=step, **changes)


def no_halo(model, x):
    return model[1](ShardTensor.from_local(model[0](x.to_local()), x.device_mesh, x.placements))


def stale_buffer_on_one_rank(model, x):
    model[1].running_mean += 1e-9 * dist.get_rank()
    return model(x)


def weight_gradient_off(model, x):
    model[0].weight.register_hook(lambda gradient: gradient * (1 + 1e-9))
    return model(x)


@pytest.mark.parametrize(
    ("case", "wrong"),
    [
        (with_fault(no_halo, float32_inside="The looser bound"), "output"),
        (with_fault(lambda model, x: model(x) * torch.nan), "output"),
        (with_fault(lambda model, x: model(x.detach())), "gradient of input x"),
        (with_fault(weight_gradient_off), "gradient of 0.weight"),
        (with_fault(stale_buffer_on_one_rank), "buffer 1.running_mean"),
    ],
    ids=["halo", "nan", "input", "weight", "buffer"],
)
def test_a_wrong_result_fails(case, wrong):
    (result,) = run(case)
    assert result.verdict == "WRONG" and not result.passes(case), result.details
    assert f"first: {wrong} is off" in result.message


def test_a_crash_fails_one_run():
    def dies_if_even(model, x):
        if x.piece_sizes() == (8, 8):
            os.kill(os.getpid(), signal.SIGKILL)
        return model(x)

    found = run(with_fault(dies_if_even), splits=["even", "uneven"])
    assert [result.verdict for result in found] == ["crash", "right"]


def writes_to_a_plain_tensor(model, x, target):
    return regress(model, target, x=x + torch.zeros(x.shape, dtype=x.dtype).copy_(x.detach()))


def test_a_gather_passes_only_if_declared():
    case = replace(SMALL, step=writes_to_a_plain_tensor)
    (result,) = run(case)
    (gather,) = (gather for gather in result.gathers if "copy_" in gather.op)
    assert gather.bytes == 2 * 16 * 8 and gather.site.startswith("tests/models/test_models.py:")
    assert result.verdict == "right" and not result.passes(case)
    assert result.passes(replace(case, gathers={gather.op: "A reason." for gather in result.gathers}))


@pytest.mark.parametrize(("always", "verdict"), [(True, "no compile"), (False, "error")])
def test_a_graph_break_is_excused_only_if_the_plain_model_has_it(always, verdict):
    def step(model, x, target):
        if always or isinstance(x, ShardTensor):
            torch._dynamo.graph_break()
        return x, (x * target).sum()

    (result,) = run(replace(SMALL, step=step), "aot_eager")
    assert result.verdict == verdict, result.details


def test_stored_results_add_up_to_the_table(tmp_path):
    path = tmp_path / "results.json"
    gathers = Result("right", gathers=[Gather("aten.sort.default", "net.py:3", 1024)])
    results.merge(path, {("pinn", "eager", "even"): Result("hang"), ("pinn", "eager", "uneven"): gathers})
    results.merge(path, {("pinn", "eager", "even"): Result("right")})
    page = table.page([CASES["pinn"]], results.load(path))
    assert "| `pinn` | right | gathers | not run | not run | - | not run |" in page
    assert "`aten.sort.default` gathers up to 1,024 bytes" in page


@pytest.mark.mesh(2)
def test_saved_bytes_counts_each_live_piece_once(mesh):
    x, weight = split(torch.randn(8, 4, requires_grad=True), mesh, 0), nn.Parameter(torch.randn(4))
    with saved_bytes([weight]) as saved:
        x.exp()
        y = x * weight + x.sin()
    assert saved.bytes == x.to_local().nbytes
    assert shardwise.full(y).requires_grad
