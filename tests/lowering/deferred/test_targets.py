"""A large tensor that a split model makes, and then fills with split values."""

import pytest
import torch

import shardwise
from shardwise._testing.thresholds import thresholds


@pytest.mark.mesh(2, 3)
@pytest.mark.parametrize("rows", [40, 3])
def test_a_size_may_be_a_tensor(mesh, rows):
    def doubled(x):
        target = x.new_zeros((torch.div(2 * len(x), 2, rounding_mode="trunc"), 8))
        target[:, :4] = x
        return target

    torch.manual_seed(0)
    x = torch.randn(rows, 4)
    with thresholds(LARGE=256):
        torch.testing.assert_close(shardwise.full(shardwise.split(doubled, 0, mesh)(x)), doubled(x))
