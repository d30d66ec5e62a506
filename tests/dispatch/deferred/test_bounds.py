"""Bounds on the blocks of a record hold for its real values, and are tight for the masks that models make."""

import random
from unittest.mock import patch

import numpy as np
import pytest
import torch

import shardwise
from shardwise._dispatch.deferred.aliases import record_of
from shardwise._dispatch.deferred.bounds import bounds_of
from shardwise.testing._thresholds import thresholds
from tests.dispatch.deferred.masks import MASKS, distance, random_mask
from tests.dispatch.deferred.watching import Largest
from tests.large import large_from

SIZE = 48


def inside_model(mesh, function):
    """Gives what `function` returns as it is, where a split model would give it memory."""
    found = []
    shardwise.split(lambda x: found.append(function()), 0, mesh)(torch.zeros(SIZE, device=mesh.device_type))
    return found[0]


def both_bounds(mesh, make, blocks):
    """The bounds of the record that `make` gives, and the real extremes. None if it is not deferred."""
    real, node = make(), record_of(inside_model(mesh, make))
    if node is None:
        return None
    found = bounds_of(node, [*[None] * (real.ndim - 2), *blocks], 8 * SIZE)
    tiles = real[..., torch.tensor(blocks[0])[:, :, None, None], torch.tensor(blocks[1])]
    return found, (tiles.amin((-3, -1)), tiles.amax((-3, -1)))


@pytest.mark.mesh(2)
def test_bounds_hold_for_random_expressions(mesh):
    checked, settled = 0, 0
    with large_from(1024):
        for seed in range(120):
            order = np.arange(SIZE) if seed % 5 else np.random.default_rng(seed).permutation(SIZE)
            blocks = [order.reshape(-1, 4), np.arange(SIZE).reshape(-1, 6)]
            if both := both_bounds(mesh, lambda: random_mask(random.Random(seed), SIZE), blocks):  # noqa: B023
                (low, high), (least, most) = both
                holds = ((low <= least) & (most <= high)) | low.isnan() | high.isnan()
                assert (low.dtype, low.shape) == (least.dtype, least.shape), seed
                assert holds.all(), seed
                checked, settled = checked + 1, settled + (low == high).float().mean()
    assert checked > 100
    assert settled > 0.3 * checked


@pytest.mark.mesh(2)
def test_bounds_hold_when_the_search_is_cut_short(mesh):
    def make():
        return (distance(SIZE).abs() < torch.tensor(5)).masked_fill(distance(SIZE) > 40, torch.tensor(True))

    for visits in range(10):
        with large_from(1024), patch("shardwise._dispatch.deferred.bounds.MOST_VISITS", visits):
            (low, high), (least, most) = both_bounds(mesh, make, [np.arange(SIZE).reshape(-1, 4)] * 2)
        assert ((low <= least) & (most <= high)).all(), visits


@pytest.mark.mesh(2)
def test_bounds_settle_the_blocks_of_usual_masks(mesh):
    blocks = [np.arange(SIZE).reshape(-1, 4)] * 2
    with large_from(1024):
        for name in MASKS.keys() - {"unknown", "scattered", "by rows"}:
            (low, high), (least, most) = both_bounds(mesh, lambda: MASKS[name](SIZE), blocks)  # noqa: B023
            assert ((low <= least) & (most <= high)).all(), name
            assert (low == high).sum() >= 0.9 * (least == most).sum(), name


@pytest.mark.mesh(2)
@pytest.mark.parametrize("name", ["all", "any", "sum", "min", "max"])
def test_a_full_reduction_goes_by_strips(mesh, name):
    for make in (MASKS["window"], lambda n: MASKS["documents"](n).any(-1), lambda n: MASKS["window"](n) * 3 - 1):
        with thresholds(LARGE=1024, CPU_STRIP=256, DEVICE_STRIP=256):
            mask = inside_model(mesh, lambda: make(SIZE))  # noqa: B023
            with Largest() as largest:
                found = getattr(mask, name)()
        torch.testing.assert_close(found, getattr(make(SIZE), name)())
        assert largest.count <= 256
