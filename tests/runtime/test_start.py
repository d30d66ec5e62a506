"""`init`, and `shardwise.testing`."""

import time

import cloudpickle
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import ShardError, ShardTensor
from shardwise.testing import RankError, check, run
from shardwise.testing._checking import _compare


def test_generators_agree_within_a_replica_and_differ_between_them():
    def draws():
        torch.manual_seed(dist.get_rank())
        mesh = shardwise.init((2, -1), ("data", "space"), split="space")
        first, weight = torch.rand(()).item(), shardwise.sync(nn.Linear(1, 1)).weight.item()
        return tuple(mesh.shape), shardwise.zeros(5, dim=0).piece_sizes(), weight, first, torch.rand(()).item()

    a, b, c, d = run(draws, ranks=4)
    assert a == b and c == d
    assert a[:3] == c[:3] == ((2, 2), (3, 2), a[2])
    assert a[3] != c[3] and a[4] != c[4]


def test_a_lone_rank_takes_any_shape():
    assert run(lambda: shardwise.init((2, 4), ("data", "space"), split="space").shape, ranks=1) == [(1, 1)]


def test_arguments_that_do_not_fit():
    def refusals():
        for arguments, message in [
            ({"shape": (3,)}, "cannot lay 2 rank"),
            ({"shape": (-1, -1)}, "may be -1"),
            ({"shape": (1, 2), "names": ["a"]}, "2 different name"),
            ({"names": ["a"], "split": "b"}, "Use those names"),
        ]:
            with pytest.raises(ShardError, match=message):
                shardwise.init(**arguments)
        return True

    assert run(refusals) == [True, True]
    with pytest.raises(ShardError, match="Call shardwise.init"):
        shardwise.zeros(3, dim=0)


def test_the_timeout_covers_each_mesh_dim():
    def late():
        x = shardwise.ones(4, dim=0, device_mesh=shardwise.init((1, 2), ("a", "b"), timeout=1)["b"])
        time.sleep(60 * dist.get_rank())
        x.sum()

    with pytest.raises(RankError, match="has timed out"):
        run(late, timeout=40)


class LocalMean(nn.Module):
    def forward(self, x):
        if not isinstance(x, ShardTensor):
            return x - x.mean()
        local = x.to_local()
        return ShardTensor.from_local(local - local.mean(), x.device_mesh, x.placements)


class LocalScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        if not isinstance(x, ShardTensor):
            return x * self.scale
        return ShardTensor.from_local(x.to_local() * self.scale, x.device_mesh, [Shard(2)])


def network(*middle):
    return nn.Sequential(
        nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Sequential(nn.ReLU(True), *middle), nn.Conv1d(4, 2, 1)
    )


def test_check_passes_a_module_with_dropout_and_a_function_of_a_batch():
    check(network(nn.Dropout()), torch.randn(3, 2, 11), dim=2)
    model = nn.Conv2d(2, 3, 3)
    batch = {"x": torch.randn(2, 2, 7, 6), "labels": torch.tensor([0, 2])}
    check(lambda x, labels: F.cross_entropy(model(x).mean((2, 3)), labels), batch, dim=(2, 3), ranks=(2, 2))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (LocalMean, r"even pieces, module '2.1' \(LocalMean\) is the first to differ from one process: output 0"),
        (LocalScale, r"module '2.1' \(LocalScale\) is the first .* in backward: the gradient of 'scale'"),
    ],
)
def test_check_names_the_first_module_that_differs(wrong, message):
    with pytest.raises(AssertionError, match=message):
        check(network(wrong()), torch.randn(3, 2, 11), dim=2, ranks=2)


class UncalledChild(nn.Module):
    def __init__(self):
        super().__init__()
        self.child = LocalScale()

    def forward(self, x):
        return self.child.forward(x)


def test_check_has_no_false_alarms_or_passes():
    def difference(model, dim=2):
        return _compare(cloudpickle.dumps((model, (torch.randn(3, 2, 11),))), dim, None)

    def on_ranks():
        layer = nn.Conv1d(2, 2, 1)
        assert not difference(shardwise.local_map(nn.Linear(11, 4)), dim=0)
        assert not difference(lambda x: checkpoint(layer, x, use_reentrant=True))
        assert "the gradient of 'child.scale'" in difference(UncalledChild())
        with pytest.raises(ValueError, match="splits none"):
            difference(layer, dim=3)
        with pytest.raises(ValueError, match="no tensor to compare"):
            difference(lambda x: x.sum().item())

    run(on_ranks)
