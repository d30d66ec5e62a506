"""Solvers with split right-hand sides, against one process."""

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


@pytest.mark.mesh(3)
@pytest.mark.parametrize("compiled", [False, True])
def test_right_hand_sides_stay_split(mesh, compiled):
    options = {"dtype": torch.float64, "device": mesh.device_type}
    a = (torch.rand(4, 4, **options) + 2 * torch.eye(4, **options)).requires_grad_()
    b = torch.randn(4, 7, **options, requires_grad=True)
    run = torch.compile(solve, fullgraph=True, backend="aot_eager") if compiled else None
    for kind in KINDS:
        with shardwise.no_gather():
            check(solve, [b, a], [split(b, mesh, 1, kind), a], run=run)
