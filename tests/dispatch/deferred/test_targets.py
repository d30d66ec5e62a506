"""A large tensor that a split model makes, and then fills with split values."""

import pytest
import torch

import shardwise
from shardwise.testing._thresholds import thresholds
from tests.compare import KINDS, check, split
from tests.helpers.saved import allocator_peak


@pytest.mark.mesh(2, 3)
@pytest.mark.parametrize("rows", [40, 3])
def test_a_size_may_be_a_tensor(mesh, rows):
    def doubled(x):
        target = x.new_zeros((torch.div(2 * len(x), 2, rounding_mode="trunc"), 8))
        target[:, :4] = x
        return target

    x = torch.randn(rows, 4)
    with thresholds(LARGE=256):
        torch.testing.assert_close(shardwise.full(shardwise.split(doubled, 0, mesh)(x)), doubled(x))


def shifted_chunks(x):
    """As in Longformer, the target has one chunk more than `x`, and its longest dim is another."""
    target = x.new_full((len(x) + 1, 4, 21), 0.5).transpose(1, 2)
    target[:-1, :9] = x
    target[1:, 12:] = x.sin()
    return target


@pytest.mark.mesh(2, 3, (2, 2))
def test_a_target_is_split_along_the_dims_that_get_split_values(mesh):
    x = torch.randn(7, 9, 4, dtype=torch.float64, requires_grad=True)
    with thresholds(LARGE=256):
        for kind in KINDS:
            part = split(x, mesh, (0, 2)[: mesh.ndim], kind)
            found = check(shifted_chunks, [x], [part], run=shardwise.split(shifted_chunks, 0, mesh))
            assert kind != "chunk" or found.placements == part.placements


@pytest.mark.mesh(2)
@pytest.mark.cpu_only
def test_the_piece_of_a_target_is_allocated_once(mesh):
    def filled(x):
        target = torch.zeros(len(x), 1024)
        target[:, :1] = x
        return target

    model, x = shardwise.split(filled, 0, mesh), torch.randn(1024, 1)
    assert allocator_peak(lambda: model(x)) <= 0.55 * filled(x).nbytes
