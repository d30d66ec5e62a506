"""Solvers fill a scratch tensor stage by stage, and tell autograd of that themselves."""

import pytest
import torch
from torch import nn
from torchdiffeq import odeint

import shardwise
from shardwise import ShardTensor
from tests.compare import KINDS, check, split
from tests.dispatch.deferred.watching import LIMIT, randn
from tests.large import large_from


def solve(model, x):
    times = torch.tensor([0.0, 0.3], dtype=x.dtype)
    return odeint(lambda t, y: model(y).tanh(), x, times, rtol=1e-4, atol=1e-5)[-1]


@pytest.mark.mesh(3)
@pytest.mark.parametrize("kind", KINDS)
def test_torchdiffeq(mesh, kind):
    model, x = shardwise.sync(nn.Conv2d(2, 2, 3, padding=1).double(), mesh), randn(1, 2, 13, 9).requires_grad_()
    with large_from(LIMIT), shardwise.no_gather():
        y = check(solve, [x], [split(x, mesh, 2, kind)], model, run=shardwise.split(solve, [None, 2], mesh))
    assert type(y) is ShardTensor
