"""Halos that a model builds from slices and `cat` send their rims and no more, without a rule."""

import pytest
import torch

from tests.compare import check, split
from tests.traffic import on_all_ranks, traffic

SIDE = 36


def periodic(x):
    return torch.cat([x[..., -2:], x, x[..., :2]], -1)


def across_the_poles(x):
    top, bottom = (rim.flip(-2).roll(x.shape[-1] // 2, -1) for rim in (x[..., :2, :], x[..., -2:, :]))
    return torch.cat([top, x, bottom], -2)


def turned(x):
    return torch.cat([x[..., :1].rot90(1, (-2, -1)), x, x[..., -1:].transpose(-2, -1)], -2)


def with_zeros(x):
    zeros = torch.zeros(2, 1, SIDE)
    return torch.cat([zeros, x, zeros], -2)


def selected(x):
    return torch.cat([x[..., -1].unsqueeze(-1), x, x[..., 0].unsqueeze(-1)], -1)


HALOS = {periodic: (0, 4), across_the_poles: (0, 4), turned: (2, 2), with_zeros: (0, 0), selected: (0, 2)}
"""The most rows that all ranks together send in one pass, if split by rows and if split by columns."""


@pytest.mark.mesh(3, (2, 2))
def test_halos_match_one_process(mesh):
    x = torch.randn(2, SIDE, SIDE, requires_grad=True)
    for halo in HALOS:
        for kind in ("ragged", "empty"):
            for dims in (1, 2) if mesh.ndim == 1 else (1, (1, 2), (0, 2)):
                check(halo, [x], [split(x, mesh, dims, kind)])


@pytest.mark.mesh(2, 3)
@pytest.mark.parametrize("dim", [1, 2])
def test_only_the_rims_travel(mesh, dim):
    x = torch.ones(2, SIDE, SIDE, requires_grad=True)
    for halo, rows in HALOS.items():
        part = split(x, mesh, dim, "chunk")
        with traffic() as seen:
            y = halo(part)
            y.backward(torch.ones_like(y))
        assert seen.count <= (4 if rows[dim - 1] else 0), halo
        assert sum(on_all_ranks(seen.sent)) <= 2 * rows[dim - 1] * x[:, 0].nbytes, halo


@pytest.mark.mesh(2)
def test_compiled_halos(mesh):
    def both(x):
        return periodic(across_the_poles(x))

    compiled = torch.compile(both, backend="aot_eager", fullgraph=True)
    for side, dim in ((SIDE, 1), (8, 1), (SIDE, 2)):
        torch.manual_seed(0)
        x = torch.randn(2, side, side, requires_grad=True)
        check(both, [x], [split(x, mesh, dim)], run=compiled)


@pytest.mark.mesh(2, 3)
def test_a_sliding_cache_stays_split(mesh):
    def slid(cache):
        for step in range(40):
            cache = torch.cat([cache[:2], cache[3:], torch.full((1,), float(step))])
        return cache

    x = torch.arange(60.0)
    assert max(check(slid, [x], [split(x, mesh, 0, "chunk")]).piece_sizes()) < 1.4 * len(x) / mesh.size()
