"""The metrics of torchmetrics and MONAI count each sample once, with no call of shardwise's."""

import subprocess
import sys
from functools import lru_cache
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import shardwise

pytestmark = pytest.mark.cpu_only


def cases():
    """Three predictions with their labels."""
    return (torch.rand(3, 2, 1, 2, 9, 4, generator=torch.Generator().manual_seed(0)) > 0.5).float()


def own_cases(replicas):
    mesh = shardwise.init((replicas, -1), ("data", "space"), split="space")
    return [shardwise.shard(list(case), 2) for case in cases().tensor_split(replicas)[mesh.get_local_rank("data")]]


@pytest.mark.mesh(4)
@pytest.mark.parametrize("replicas", [1, 2])
def test_torchmetrics_counts_each_replica_once(mesh, replicas):
    from torchmetrics import CatMetric, SumMetric

    total, each, by_rank = SumMetric(), CatMetric(), SumMetric()
    everywhere = SumMetric(process_group=dist.group.WORLD)
    for prediction, _ in own_cases(replicas):
        total.update(prediction.sum())
        each.update(prediction.sum())
    assert total.compute() == cases()[:, 0].sum()
    assert_close(each.compute(), cases()[:, 0].flatten(1).sum(1))
    # States that differ within a replica, here only within the last, are no copies.
    by_rank.update(1 + (dist.get_rank() == 3))
    everywhere.update(1)
    assert (by_rank.compute(), everywhere.compute()) == (5, 4)


@pytest.mark.mesh(2)
def test_states_that_are_no_copies_are_joined_by_the_library(mesh):
    from torchmetrics import SumMetric

    from shardwise.integrations.torchmetrics import count_once

    def total(metric, value):
        metric.update(value)
        return metric.compute().item()

    class OfMasks(SumMetric):
        iou_type = ("bbox", "segm")

    own_cases(1)
    assert total(SumMetric(), 1) == 1
    assert total(SumMetric(), 1e-9 * (1 + dist.get_rank())) == pytest.approx(3e-9, abs=0, rel=1e-6)
    assert total(OfMasks(), 1) == total(count_once(OfMasks()), 1) == 2
    with patch("shardwise._tensor.spec._interned", lru_cache(lambda layout: layout)):  # as before the first split
        assert total(SumMetric(), 1) == 2


@pytest.mark.libraries
@pytest.mark.mesh(4)
@pytest.mark.parametrize("replicas", [1, 2])
def test_monai_counts_each_case_once(mesh, replicas):
    from monai.metrics import Cumulative, DiceMetric

    dice, by_rank = DiceMetric(reduction="sum"), Cumulative()
    want = DiceMetric()(cases()[:, 0, 0], cases()[:, 1, 0])
    for prediction, label in own_cases(replicas):
        dice(prediction, label)
    assert len(dice) == 3
    assert_close(dice.get_buffer(), want)
    assert_close(dice.aggregate().sum(), want.sum())
    by_rank.append(dist.get_rank())
    assert by_rank.get_buffer().flatten().tolist() == [0, 1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("order", ["import torchmetrics; shardwise.init()", "shardwise.init(); import torchmetrics"])
def test_a_library_is_wrapped_once_whenever_it_is_imported(order):
    found = "torchmetrics.Metric._sync_dist.__wrapped__"
    code = f"import shardwise; {order}; shardwise.init(); assert not hasattr({found}, '__wrapped__')"
    subprocess.run([sys.executable, "-c", code], check=True)
