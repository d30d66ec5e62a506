"""`torch.export` refuses programs with shardwise in them, and takes the same model without."""

from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import shardwise
from shardwise import ShardError, collectives
from shardwise._compile import dynamic_dims
from tests.compare import split


class Model(nn.Module):
    def __init__(self, weight, first=lambda x: x):
        super().__init__()
        self.weight, self.first = nn.Parameter(weight), first

    def forward(self, x):
        return (self.first(x) * self.weight).mean(0)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("use", ["input", "parameter", "redistribute", "collective"])
def test_export_is_refused(mesh, use, strict):
    x, weight = torch.randn(5, 3), torch.randn(5, 3)
    model, example = {
        "input": (Model(weight), split(x, mesh, 0, "empty")),
        "parameter": (Model(split(weight, mesh, 0, "empty")), x),
        "redistribute": (Model(weight, lambda x: shardwise.redistribute(x, mesh, [Shard(0)])), x),
        "collective": (Model(weight, lambda x: collectives.all_reduce(x, "avg", mesh)), x),
    }[use]
    as_by_default = patch.object(dynamic_dims, "STATIC_FIRST", True)
    with as_by_default, pytest.raises(ShardError, match=r"torch\.export cannot take.*torch\.compile"):
        torch.export.export(model, (example,), strict=strict)
    assert_close(model(example), torch.export.export(Model(weight), (x,), strict=strict).module()(x))
