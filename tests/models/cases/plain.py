"""Cases that need only torch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tests.models.case import Case
from tests.models.cases.networks import MessagePassing, PointCloud, SpaceTime, Stencil
from tests.models.cases.steps import classify, regress


def _graph(nodes: int = 512, edges: int = 2048) -> dict[str, Tensor]:
    """Numbered as a partitioned mesh is, so that most edges join near nodes. One in 16 goes anywhere."""
    target = torch.randint(nodes, (edges,)).sort().values
    source = (target + torch.randint(-8, 9, (edges,))) % nodes
    source[::16] = torch.randint(nodes, (edges // 16,))
    return {
        "nodes": torch.randn(nodes, 4),
        "edges": torch.randn(edges, 4),
        "edge_index": torch.stack([source, target]),
        "target": torch.randn(nodes, 4),
    }


def _burgers(model: nn.Module, points: Tensor, boundary: Tensor) -> tuple[Tensor, Tensor]:
    u = model(points)[:, 0]
    (first,) = torch.autograd.grad(u, points, torch.ones_like(u), create_graph=True)
    (second,) = torch.autograd.grad(first[:, 1].sum(), points, create_graph=True)
    residual = first[:, 0] + u * first[:, 1] - 0.1 * second[:, 1]
    return residual, residual.square().mean() + F.mse_loss(model(boundary)[:, 0], -boundary[:, 1].sin())


CASES = [
    Case(
        "space_time",
        "Two `nn.TransformerEncoderLayer`s that fold time, then space, into the batch; 24 steps of 32 points, by time",
        build=lambda: SpaceTime(channels=3, width=32),
        inputs=lambda: {"field": torch.randn(2, 24, 32, 3), "target": torch.randn(2, 24, 32, 3)},
        dims={"field": (1, 2), "target": (1, 2)},
        step=regress,
    ),
    Case(
        "point_cloud",
        "`cdist`, `topk`, neighbour indexing, batch norm and max pooling; 2 clouds of 256 points",
        build=lambda: PointCloud(width=16, neighbours=8, classes=5),
        inputs=lambda: {"x": torch.randn(2, 256, 3), "labels": torch.tensor([1, 4])},
        dims={"x": (1,)},
        step=classify,
    ),
    Case(
        "message_passing",
        "`h[source]` and `index_add_`; 512 nodes and 2,048 edges, both split",
        build=lambda: MessagePassing(channels=4, width=16),
        inputs=_graph,
        dims={"nodes": (0,), "edges": (0,), "edge_index": (1,), "target": (0,)},
        step=regress,
    ),
    Case(
        "stencil",
        "Two periodic time steps with `roll` and a circular convolution; a 128 x 64 grid",
        build=lambda: Stencil(channels=2, width=8, steps=2),
        inputs=lambda: {"u": torch.randn(1, 2, 128, 64), "target": torch.randn(1, 2, 128, 64)},
        dims={"u": (2, 3), "target": (2, 3)},
        step=regress,
    ),
    Case(
        "pinn",
        "The residual of Burgers' equation, with second derivatives by `autograd.grad`; 512 points",
        build=lambda: nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)),
        inputs=lambda: {"points": torch.randn(512, 2), "boundary": torch.randn(64, 2)},
        dims={"points": (0,), "boundary": (0,)},
        step=_burgers,
    ),
]
