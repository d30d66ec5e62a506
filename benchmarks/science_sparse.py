"""Models that are built on sparse products and on reductions over segments."""

import torch
from torch import Tensor, nn

from .science import Case


class GraphConvolutions(nn.Module):
    def __init__(self, adjacency: Tensor, width: int) -> None:
        super().__init__()
        self.register_buffer("adjacency", adjacency)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(6))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = x + torch.sparse.mm(self.adjacency, layer(x)).tanh()
        return x


def graph_convolutions(quick: bool):
    """Each node of a square grid averages itself and its four neighbours."""
    side, width = (16, 8) if quick else (200, 128)
    nodes = torch.arange(side * side)
    columns = (nodes[:, None] + torch.tensor([-side, -1, 0, 1, side])).flatten() % len(nodes)
    places = torch.stack([nodes.repeat_interleave(5), columns])
    adjacency = torch.sparse_coo_tensor(places, torch.full((len(columns),), 0.2), check_invariants=True)
    return GraphConvolutions(adjacency.coalesce().to_sparse_csr(), width), [torch.randn(len(nodes), width)]


def gino(quick: bool):
    from neuralop.models import GINO

    side, count = (6, 100) if quick else (16, 4000)
    radii = {"in_gno_radius": 1.3 / side, "out_gno_radius": 1.3 / side}
    model = GINO(3, 1, **radii, fno_n_modes=(4, 4, 4), fno_hidden_channels=32, gno_use_open3d=False)
    grid = torch.stack(torch.meshgrid(*[torch.linspace(0, 1, side)] * 3, indexing="ij"), -1)
    points = torch.rand(1, count, 3)
    return model, [points, grid[None], points.clone(), torch.randn(1, count, 3)]


CASES = [
    Case("Graph convolutions by torch.sparse.mm", "torch", graph_convolutions, dim=0),
    Case("GINO", "neuralop", gino, dim=1),
]
