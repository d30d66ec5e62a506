"""A large tensor that `vmap` makes inside a split model is deferred like any other."""

import pytest
import torch
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.testing import assert_close

import shardwise
from tests.dispatch.deferred.test_rows import ROWS, WIDTH, assert_computes_its_rows
from tests.dispatch.deferred.watching import LIMIT, randn
from tests.large import large_from


def for_all_pairs(function, rows, columns):
    return torch.vmap(torch.vmap(function, (None, 0)), (0, None))(rows, columns)


def mask_function(m):
    """Transformers makes a mask from a user's function in this way."""
    groups = m.at // 5
    with TransformGetItemToIndex():
        return for_all_pairs(lambda q, k: (k <= q) | (groups[q] == groups[k]), m.at, m.at[:WIDTH])


MADE = {
    "mask": mask_function,
    "weights": lambda m: for_all_pairs(lambda a, b: (a * b).sin().add_(b), m.column[:, 0], m.table[0]),
    "deferred argument": lambda m: torch.vmap(lambda row: row.softmax(0) * m.table[1])(m.grid()),
}


@pytest.mark.mesh(2, 3)
@pytest.mark.parametrize("name", MADE)
def test_each_rank_computes_its_rows(mesh, name):
    assert_computes_its_rows(mesh, MADE[name], [(0, "empty")])


@pytest.mark.mesh(2)
def test_other_uses_are_as_in_one_process(mesh):
    def function(x, weight):
        at = torch.arange(ROWS, dtype=torch.float64)
        grid = for_all_pairs(lambda a, b: a * b + weight, at, at)
        written = torch.zeros(ROWS, ROWS, dtype=torch.float64)
        torch.vmap(lambda row, value: row[3:].add_(value))(written, at)
        torch.manual_seed(0)
        drawn = torch.vmap(lambda a: torch.randn(ROWS) * a, randomness="different")(at)
        slopes = torch.vmap(torch.func.grad(lambda row: row.square().sum()))(grid.detach())
        unbatched = torch.vmap(lambda a: torch.ones(ROWS, ROWS))(at[:2])
        ranked = torch.vmap(lambda row: row.flip(0).sort().values)(grid)
        (gradient,) = torch.autograd.grad(ranked.square().sum(), weight)
        return grid.tolist(), written, drawn, slopes, unbatched, gradient, x.sum()

    x, weight = randn(4), torch.nn.Parameter(randn())
    with large_from(LIMIT):
        assert_close(shardwise.split(function, 0, mesh)(x, weight), function(x, weight))
