"""`testing.check` takes the path of real sizes, and reports what each module costs."""

from unittest.mock import patch

import cloudpickle
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise._comm import reduce, reshard
from shardwise._ops.attention import balance
from shardwise._ops.spatial import stencil, stencil_autograd
from shardwise.testing import check
from shardwise.testing._checking import _compare, _on_rank
from shardwise.testing._costs import Cost, Measured, Report
from shardwise.testing._thresholds import thresholds
from tests.large import warned


class Window(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Linear(1, 8)

    def forward(self, x):
        i = torch.arange(x.shape[1])
        distance = i[:, None] - i
        heads = (x + self.bias(i[:, None] / 100)).unflatten(2, (1, 8)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, (distance >= 0) & (distance < 9))[:, 0]


class Sorted(nn.Module):
    def forward(self, x):
        return x - x.mode(1, keepdim=True).values


def test_the_report_has_each_module_beside_one_process():
    model = nn.Sequential(nn.Linear(8, 16, bias=False), nn.Tanh(), Sorted())
    report = check(model, torch.randn(1, 600, 8), dim=1, ranks=2)
    linear, tanh, mode = (report.modules[f"Sequential.{i}"] for i in range(3))
    assert tanh.whole[:3] == (2 * 600 * 16 * 4, 2 * 600 * 16, 0) and tanh.split[:3] == (600 * 16 * 4, 600 * 16, 0)
    assert linear.whole.work == pytest.approx(3 * 2 * 600 * 8 * 16, rel=0.02)
    assert linear.split.work == pytest.approx(linear.whole.work / 2, rel=0.02)
    assert linear.split.sent == 8 * 16 * 4 and mode.split.sent >= 300 * 16 * 4
    assert report.total.split.sent == sum(cost.split.sent for cost in report.modules.values())
    assert report.total.whole.collectives == 0 and report.total.split.memory < report.total.whole.memory
    assert [cost.split.gathers for cost in (linear, tanh, mode)] == [0, 0, 1]
    assert "Sequential.1" in str(report) and "0.50" in str(report)


@pytest.mark.mesh(2)
def test_a_tiny_model_takes_the_methods_of_both_sizes(mesh):
    def calls(owner, name):
        return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))

    shardwise.init()
    torch.manual_seed(0)
    layers = nn.Conv1d(48, 48, 3, padding=1), nn.Linear(8, 8)
    model = shardwise.split(nn.Sequential(Window(), nn.Linear(8, 8), Window()), 1)
    with calls(balance, "_balanced") as balanced, calls(reduce, "start_all_reduce") as summed, warned() as seen:
        assert not _compare(cloudpickle.dumps((model, torch.randn(1, 48, 8))), 1, None)
    assert balanced.called and summed.called and not seen
    with calls(stencil_autograd, "_overwrite") as without_copy, calls(reshard, "packing_for") as packed:
        assert not _compare(cloudpickle.dumps((nn.Sequential(*layers), torch.randn(1, 48, 8))), 2, None)
    assert without_copy.called and packed.called


@pytest.mark.mesh(3)
def test_a_fault_that_only_large_tensors_meet_is_found(mesh):
    shardwise.init()
    torch.manual_seed(0)
    job = cloudpickle.dumps((nn.Conv1d(2, 2, 3, padding=1), torch.randn(1, 2, 24)))
    edges = stencil._edges

    def misplaced(*args):
        """Only the path without a copy reads these."""
        return (found := edges(*args)) and found._replace(strips=found.strips[1:])

    with thresholds(), patch.object(stencil, "_edges", misplaced):
        assert "even pieces and the methods for real sizes, the model (Conv1d)" in _compare(job, 2, None)


@pytest.mark.mesh(2)
@pytest.mark.slow
@pytest.mark.parametrize("name", ["cond", "flex", "compiled", "local_map", "checkpoint"])
def test_whatever_can_be_compared_can_be_measured(mesh, name):
    layer = nn.Linear(16, 16)
    model = {
        "cond": lambda x: torch.cond(x.sum() > 0, lambda x: (x.sin(),), lambda x: (x.cos(),), (x,))[0],
        "flex": lambda x: flex_attention(*[x.detach()[None]] * 3),
        "compiled": lambda x: torch.compile(layer, backend="aot_eager", fullgraph=True)(x),
        "local_map": shardwise.local_map(layer),
        "checkpoint": lambda x: checkpoint(layer, x, use_reentrant=True),
    }[name]
    shardwise.init()
    torch.manual_seed(0)
    difference, whole, split = _on_rank(cloudpickle.dumps((model, torch.randn(2, 24, 16))), 1, None)
    assert not difference and whole[0].memory > 0 and split[0].memory > 0


@pytest.mark.parametrize(("memory", "is_explained"), [(32, False), (4096, True)])
def test_report_explains_a_share_above_one(memory, is_explained):
    whole, split = (Measured(cost, {"norm": cost}) for cost in (Cost(memory=64), Cost(memory=memory)))
    assert ("A share above 1" in repr(Report.of(whole, [split, split]))) == is_explained


@pytest.mark.mesh(2)
def test_no_program_outlives_the_thresholds_that_it_was_made_for(mesh):
    def warns():
        with warned() as seen:
            x.T @ x
        return bool(seen)

    x = shardwise.ones(40, 40, dim=0, device_mesh=mesh)
    assert not warns()
    with thresholds(LARGE=2048):
        assert warns()
    assert not warns()
