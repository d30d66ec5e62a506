"""Three architectures of the sweep, and that the sweep notices each way of missing its target."""

import os
import signal
from dataclasses import replace

import pytest
import torch
from torch import nn

import shardwise
from shardwise import ShardTensor
from tests.models.zoo import report
from tests.models.zoo.architecture import RECURRENT, Architecture
from tests.models.zoo.catalogue import ARCHITECTURES, HELD_OUT
from tests.models.zoo.results import PEAK, Result, meets_target
from tests.models.zoo.runner import Runner


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    with Runner(tmp_path_factory.mktemp("references"), timeout=240) as runner:
        yield runner


@pytest.mark.parametrize("name", ["OPT", "SD3", pytest.param("timm.ResNet", marks=pytest.mark.libraries)])
def test_a_stock_architecture_scales(runner, name):
    result = runner.run(ARCHITECTURES[name])
    assert result.scales, result
    assert result.peak > 0.2 and result.collectives


class Faulty(nn.Module):
    """Two layers, with `fault` between them if their input is split."""

    def __init__(self, fault):
        super().__init__()
        self.first, self.second, self.fault = nn.Linear(8, 128), nn.Linear(128, 8), fault

    def forward(self, x):
        hidden = self.first(x).tanh()
        return self.second(self.fault(hidden) if isinstance(x, ShardTensor) else hidden)


def faulty(fault):
    return Architecture("faulty", "Test", "torch", lambda: Faulty(fault), lambda: {"x": torch.randn(4096, 8)}, dim=0)


def with_a_wrong_gradient(x):
    x.register_hook(lambda gradient: gradient * 1.01)
    return x


@pytest.mark.parametrize(("fault", "wrong"), [(lambda x: x.roll(1, 0), "output"), (with_a_wrong_gradient, "gradient")])
def test_a_wrong_result_fails(runner, fault, wrong):
    result = runner.run(faulty(fault))
    assert result.verdict == "WRONG" and f"first: {wrong}" in result.message


def test_a_whole_activation_fails_by_its_peak(runner):
    result = runner.run(faulty(shardwise.full))
    assert result.verdict == "right" and result.peak > PEAK and not result.scales


def test_each_model_that_gathers_at_a_shared_line_warns(runner):
    for _ in range(2):
        result = runner.run(faulty(lambda x: x + 0 * torch.linalg.svdvals(x.detach())))
        assert result.verdict == "right" and not replace(result, peak=0.5).scales
        assert "tests/models/zoo/test_zoo.py" in result.warnings[0] and "svd" in next(iter(result.gathers))


def test_a_crash_costs_one_model(runner):
    assert runner.run(faulty(lambda x: os.kill(os.getpid(), signal.SIGKILL))).verdict == "crash"
    assert runner.run(faulty(lambda x: x)).scales


def test_the_target_allows_few_misses_and_nothing_wrong():
    parallel = [one for one in ARCHITECTURES.values() if one.kind != RECURRENT]
    results = dict.fromkeys(ARCHITECTURES, Result("right", peak=1.0))
    results |= {one.name: Result("right", peak=0.5) for one in parallel[len(parallel) // 20 :]}
    assert len(parallel) >= 150 and sum(one.name in HELD_OUT for one in parallel) >= len(parallel) // 10
    assert meets_target(ARCHITECTURES.values(), results)
    assert not meets_target(ARCHITECTURES.values(), results | {parallel[-1].name: Result("right", peak=0.63)})
    assert not meets_target(ARCHITECTURES.values(), results | {"Mamba2": Result("WRONG")})
    section = report.section(results)
    assert f"| {parallel[1].name} | 1.00 |" in section and f"| {parallel[-1].name} " not in section
