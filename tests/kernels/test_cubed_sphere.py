"""PhysicsNeMo's DLWP, whose padding of a cubed sphere has a row in a table."""

from importlib import import_module

import pytest
import torch
from torch import nn

from tests.compare import check, split
from tests.traffic import traffic

pytestmark = [pytest.mark.libraries, pytest.mark.slow]


def library():
    torch.manual_seed(0)
    return import_module("physicsnemo.models.dlwp.dlwp")


@pytest.mark.mesh(3, (2, 2), timeout=300)
def test_dlwp_gives_one_process_values(mesh):
    model = library().DLWP(2, 3, nr_initial_channels=2, depth=1).double().to(mesh.device_type)
    x = torch.randn(2, 2, 6, 8, 8, dtype=torch.float64, requires_grad=True)
    layouts = [(3, "ragged"), (3, "empty"), (4, "chunk"), (0, "chunk"), (2, "chunk")]
    for dims, kind in layouts if mesh.ndim == 1 else [((3, 4), "ragged")]:
        check(lambda model, x: model(x), [x], [split(x, mesh, dims, kind)], module=model)


@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize("kernel_size, stride", [(3, 1), (5, 1), (4, 2), (2, 1)])
def test_the_six_faces_are_padded_by_one_exchange(mesh, kernel_size, stride):
    dlwp = library()
    convolutions = nn.ModuleList(nn.Conv2d(2, 2, kernel_size, stride).double() for _ in range(2)).to(mesh.device_type)

    def layer(convolutions, x):
        return dlwp._cubed_conv_wrapper(x.unbind(2), *convolutions)

    x = torch.randn(1, 2, 6, 32, 32, dtype=torch.float64, requires_grad=True)
    part = split(x, mesh, 3, "chunk")
    check(layer, [x], [part], module=convolutions)
    with traffic() as seen:
        layer(convolutions, part)
    assert seen.count <= 1 + 6 and seen.sent < x.nbytes / 4  # each convolution has its halo too
    if kernel_size == 3:
        check(layer, [x], [part], module=convolutions, run=torch.compile(layer, backend="aot_eager", fullgraph=True))
