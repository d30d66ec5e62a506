"""Five published architectures of different kinds, from their own libraries."""

import contextlib
import io
from typing import Any

import torch
from torch import Tensor, nn

from .science import Case

Built = tuple[nn.Module, list[Tensor]]


def transolver(quick: bool) -> Built:
    """Attention between learned slices of a point cloud."""
    from physicsnemo.models.transolver import Transolver

    points = 500 if quick else 20_000
    model = Transolver(functional_dim=2, out_dim=4, embedding_dim=3, n_hidden=128, use_te=False)
    return model, [torch.randn(1, points, 2), torch.rand(1, points, 3)]


def pangu(quick: bool) -> Built:
    """Shifted 3-D windows on 13 pressure levels. As at 721 x 1440, the windows do not divide the latitudes."""
    from physicsnemo.models.pangu import Pangu

    grid = (49, 96) if quick else (181, 360)
    return Pangu(grid, embed_dim=8 if quick else 32, num_heads=(1, 2, 2, 1)), [torch.randn(1, 72, *grid)]


def surface_and_upper_air(model: nn.Module, x: Tensor) -> Tensor:
    return sum(field.square().mean() for field in model(x))


def cubed_sphere(quick: bool) -> Built:
    """A U-Net on six faces, each of which is padded with slices of its rotated neighbours."""
    from physicsnemo.models.dlwp import DLWP

    side = 16 if quick else 128
    return DLWP(18, 14, nr_initial_channels=8 if quick else 48), [torch.randn(1, 18, 6, side, side)]


def uno(quick: bool) -> Built:
    """Fourier layers that halve and double the resolution."""
    from neuralop.models import UNO

    side, scalings = 64 if quick else 384, [[1, 1], [0.5, 0.5], [1, 1], [2, 2], [1, 1]]
    layers = {"uno_out_channels": [32, 64, 64, 64, 32], "uno_n_modes": [[16, 16]] * 5, "uno_scalings": scalings}
    with contextlib.redirect_stdout(io.StringIO()):  # it prints its settings
        model = UNO(3, 1, 32, 64, 64, n_layers=5, channel_mlp_skip="linear", **layers)
    return model, [torch.randn(1, 3, side, side)]


def schnet(quick: bool) -> Built:
    """Continuous filters on a rod of crystal, with a list of neighbours that is made once."""
    from torch_geometric.nn.models import SchNet

    sites = torch.cartesian_prod(torch.arange(6.0 if quick else 48.0), torch.arange(8.0), torch.arange(8.0))
    positions = sites + 0.05 * torch.randn_like(sites)
    pairs = (torch.cdist(positions, positions) < 1.6).fill_diagonal_(False).nonzero().T.contiguous()

    def neighbours(positions: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
        return pairs, (positions[pairs[0]] - positions[pairs[1]]).norm(dim=-1)

    model = SchNet(64, 64, cutoff=1.6, interaction_graph=neighbours)
    return model, [torch.randint(1, 10, (len(sites),)), positions]


def energy_and_forces(model: Any, elements: Tensor, positions: Tensor) -> Tensor:
    positions = positions.detach().requires_grad_()
    energy = model(elements, positions).sum()
    (forces,) = torch.autograd.grad(-energy, positions, create_graph=True)
    return (energy / len(elements)).square() + forces.square().mean()


CASES = [
    Case("Transolver", "physicsnemo", transolver, 1),
    Case("Pangu-Weather", "physicsnemo", pangu, 2, surface_and_upper_air),
    Case("DLWP on a cubed sphere", "physicsnemo", cubed_sphere, 3),
    Case("U-NO", "neuralop", uno, 2),
    Case("SchNet, with forces", "torch_geometric", schnet, 0, energy_and_forces),
]
