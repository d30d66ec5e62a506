"""What finite-difference solvers do, such as writes to one element, against one process."""

import pytest
import torch
import torch.distributed as dist

import shardwise
from tests.compare import check, split
from tests.traffic import traffic


def sources(u, strength):
    u[1, 2] += 1
    u[-1, 0] *= strength
    u[4][3] = 2
    u[0, 0] = u[5, 4]
    u[2, 2] -= u[2, 3].clone() * strength
    u[3, 1] += u[3, 1]
    u.t()[1, 5] /= 3
    u.view(10, 3)[4, 1] += strength  # of a view across cuts
    return u * u[1, 2]


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize("kind", ["ragged", "empty"])
def test_point_writes_match_one_process(mesh, kind):
    u, strength = (torch.randn(shape, device=mesh.device_type, requires_grad=True) for shape in ((6, 5), ()))
    part = split(u, mesh, 0 if mesh.ndim == 1 else (0, 1), kind)
    check(sources, [u, strength], [part, strength])
    with torch.inference_mode():
        check(sources, [u.detach(), strength.detach()], [part.detach(), strength.detach()])


@pytest.mark.mesh(2)
def test_a_point_write_sends_nothing(mesh):
    u = split(torch.randn(6, 5, device=mesh.device_type), mesh, 0, "chunk").requires_grad_().clone()
    with traffic() as seen:
        u[1, 2] += 1
        u[5, 0] = 3
        u[0], u[:, -1] = 0, 0
        u.backward(torch.ones_like(u))
    assert seen.count == 0


@pytest.mark.mesh(2)
def test_one_rank_can_read_an_element_that_all_have_taken(mesh):
    u = split(torch.arange(6.0, device=mesh.device_type), mesh, 0, "chunk")
    u[5] += 1
    cell = u[5]
    cell += 1
    if dist.get_rank() == 0:
        assert cell.item() == 7


def diffused(u):
    new = u.clone()
    laplacian = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
    new[1:-1, 1:-1] = u[1:-1, 1:-1] + 0.1 * laplacian
    return new


@pytest.mark.mesh(2, 3)
@pytest.mark.parametrize("rows", [60, 63])
def test_a_stencil_of_slices_makes_two_exchanges(mesh, rows):
    u, step = torch.randn(rows, 5, device=mesh.device_type, requires_grad=True), shardwise.split(diffused, 0, mesh)
    part = split(u, mesh, 0, "chunk")
    check(diffused, [u], [part], run=step)
    with traffic() as seen:
        step(part)
    assert seen.count == 2


@pytest.mark.mesh(2)
def test_an_element_can_be_assigned_its_own_conjugate(mesh):
    def conjugates(z):
        z[4] = z.conj()[4:5]
        z.imag[1] = z.conj().imag[1:2]
        return z

    z = torch.randn(6, dtype=torch.complex64, device=mesh.device_type)
    check(conjugates, [z], [split(z, mesh, 0, "chunk")])
