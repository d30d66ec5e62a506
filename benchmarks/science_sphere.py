"""torch-harmonics' layers, beside its own distributed ones. Its distributed attention has kernels only for CUDA."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .science import Case, mean_square

LAYERS, CHANNELS = 3, 32


def grid_for(quick: bool, latitudes: int = 360) -> tuple[int, int]:
    return (24, 48) if quick else (latitudes, 2 * latitudes)


def stack_of(make: Callable[[], nn.Module]) -> nn.Module:
    return nn.Sequential(*(part for _ in range(LAYERS) for part in (make(), nn.GELU())))


def convolutions(kind: Any, grid: tuple[int, int]) -> nn.Module:
    return stack_of(lambda: kind(CHANNELS, CHANNELS, grid, grid, (3, 3), theta_cutoff=2 * torch.pi / grid[0]))


def disco(quick: bool) -> tuple[nn.Module, list[Tensor]]:
    from torch_harmonics import DiscreteContinuousConvS2

    return convolutions(DiscreteContinuousConvS2, grid_for(quick)), [torch.randn(1, CHANNELS, *grid_for(quick))]


def attention(quick: bool) -> tuple[nn.Module, list[Tensor]]:
    from torch_harmonics import NeighborhoodAttentionS2

    grid = grid_for(quick, 160)
    model = stack_of(lambda: NeighborhoodAttentionS2(CHANNELS, grid, grid, num_heads=2))
    return model, [torch.randn(1, CHANNELS, *grid)]


class Spectral(nn.Module):
    """A transform, a mixing of the channels, and the way back."""

    def __init__(self, forward: Any, inverse: Any, grid: tuple[int, int]) -> None:
        super().__init__()
        self.transform, self.inverse = (kind(*grid, grid="legendre-gauss").float() for kind in (forward, inverse))
        self.weight = nn.Parameter(torch.randn(2 * CHANNELS, 2 * CHANNELS, dtype=torch.complex64) / CHANNELS**0.5)

    def forward(self, x: Tensor) -> Tensor:
        return self.inverse(torch.einsum("bilm,oi->bolm", self.transform(x), self.weight))


def transforms(quick: bool) -> tuple[nn.Module, list[Tensor]]:
    from torch_harmonics import InverseRealSHT, RealSHT

    grid = grid_for(quick, 224)
    return stack_of(partial(Spectral, RealSHT, InverseRealSHT, grid)), [torch.randn(1, 2 * CHANNELS, *grid)]


def lsno(quick: bool) -> tuple[nn.Module, list[Tensor]]:
    from torch_harmonics.examples.models import LocalSphericalNeuralOperator

    grid = grid_for(quick)
    model = LocalSphericalNeuralOperator(grid, scale_factor=2, in_chans=8, out_chans=8, embed_dim=16, num_layers=2)
    return model, [torch.randn(1, 8, *grid)]


def ported(make: Callable[[Any, tuple[int, int]], nn.Module], model: nn.Module, x: Tensor) -> Callable[[], Tensor]:
    """The same step as ours: it cuts the whole input, takes the same loss, and sums that and the weights' gradients."""
    from torch_harmonics import distributed

    distributed.init(dist.group.WORLD, None)
    port, ranks = make(distributed, (x.shape[2], x.shape[3])), dist.get_world_size()
    port.load_state_dict(model.state_dict())
    sizes = distributed.compute_split_shapes(x.shape[2], ranks)

    def step() -> Tensor:
        port.zero_grad()
        piece = x.split(sizes, 2)[dist.get_rank()].contiguous()
        loss = mean_square(port, piece) * (piece.numel() / x.numel())
        loss.backward()
        for total in (loss.detach(), *(weight.grad for weight in port.parameters())):
            dist.all_reduce(total)
        return loss.detach()

    return step


def disco_port(library: Any, grid: tuple[int, int]) -> nn.Module:
    return convolutions(library.DistributedDiscreteContinuousConvS2, grid)


def transforms_port(library: Any, grid: tuple[int, int]) -> nn.Module:
    return stack_of(partial(Spectral, library.DistributedRealSHT, library.DistributedInverseRealSHT, grid))


CASES = [
    Case("DISCO convolutions", "torch_harmonics", disco, 2, port=partial(ported, disco_port)),
    Case("Neighbourhood attention", "torch_harmonics", attention, 2),
    Case("Spherical harmonic transforms", "torch_harmonics", transforms, 2, port=partial(ported, transforms_port)),
    Case("LSNO", "torch_harmonics", lsno, 2),
]
