"""Solvers with split right-hand sides, and searches in a split sequence, against one process."""

import pytest
import torch

import shardwise
from tests.compare import KINDS, check, split


def solve(b, a):
    factors = torch.linalg.lu_factor(a)
    return (
        torch.linalg.solve_triangular(a.triu(), b, upper=True),
        torch.linalg.solve_triangular(a.tril(), b.mT, upper=False, left=False),
        torch.linalg.lu_solve(*factors, b),
        torch.linalg.lu_solve(*factors, b.mT, left=False, adjoint=True),
    )


def search(sequence, values):
    return (
        torch.searchsorted(sequence, values),
        torch.searchsorted(sequence, values, side="right", out_int32=True),
    )


def compare(function, mesh, dim, x, other, compiled):
    run = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else None
    for kind in KINDS:
        with shardwise.no_gather():
            check(function, [x, other], [split(x, mesh, dim, kind), other], run=run)


@pytest.mark.mesh(3)
@pytest.mark.parametrize("compiled", [False, True])
def test_right_hand_sides_stay_split(mesh, compiled):
    options = {"dtype": torch.float64, "device": mesh.device_type}
    a = (torch.rand(4, 4, **options) + 2 * torch.eye(4, **options)).requires_grad_()
    compare(solve, mesh, 1, torch.randn(4, 7, **options, requires_grad=True), a, compiled)


@pytest.mark.mesh(3)
@pytest.mark.parametrize("compiled", [False, True])
def test_search_in_a_split_sequence(mesh, compiled):
    sequence = torch.tensor([0.0, 1, 1, 1, 1, 4, 7], device=mesh.device_type)  # ties lie across the cuts
    values = sequence.new_tensor([[-1, 0, 1, 2], [7, 8, torch.inf, torch.nan]])
    compare(search, mesh, 0, sequence, values, compiled)


@pytest.mark.mesh(3)
def test_search_does_not_count_the_nans_that_end_a_sequence(mesh):
    sequence = torch.tensor([0.0, 1, 2, 3, 4, 5, torch.nan], device=mesh.device_type)
    compare(search, mesh, 0, sequence, sequence.new_tensor([-1, 1, 2.5]), False)
