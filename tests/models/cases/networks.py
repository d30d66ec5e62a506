"""Networks in plain `torch.nn`, written for one process."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, outputs))


class SpaceTime(nn.Module):
    """Attention over space with time folded into the batch, and then the other way round."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(channels, width), nn.Linear(width, channels)
        self.over_space, self.over_time = (
            nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(2)
        )

    def forward(self, field: Tensor) -> Tensor:
        x = self.embed(field)
        batch, time, space, width = x.shape
        x = self.over_space(x.reshape(batch * time, space, width)).reshape(batch, time, space, width)
        x = self.over_time(x.transpose(1, 2).reshape(batch * space, time, width))
        return self.head(x.reshape(batch, space, time, width).transpose(1, 2))


class PointCloud(nn.Module):
    """An edge convolution over each point's nearest neighbours, and a maximum over all points."""

    def __init__(self, width: int, neighbours: int, classes: int) -> None:
        super().__init__()
        self.neighbours = neighbours
        self.embed, self.edge, self.head = nn.Linear(3, width), mlp(2 * width, width, width), mlp(width, width, classes)
        self.norm = nn.BatchNorm1d(width)

    def forward(self, points: Tensor) -> Tensor:
        nearest = torch.cdist(points, points).topk(self.neighbours, largest=False).indices
        h = self.embed(points)
        around = h[torch.arange(len(h), device=h.device)[:, None, None], nearest]
        centre = h[:, :, None].expand_as(around)
        h = self.edge(torch.cat([centre, around - centre], -1)).max(2).values
        return self.head(self.norm(h.transpose(1, 2)).max(2).values)


class MessagePassing(nn.Module):
    """Each node takes the mean of the messages on its incoming edges."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.embed, self.norm = nn.Linear(channels, width), nn.LayerNorm(width)
        self.message, self.update = mlp(2 * width + channels, width, width), mlp(2 * width, width, channels)

    def forward(self, nodes: Tensor, edges: Tensor, edge_index: Tensor) -> Tensor:
        source, target = edge_index
        h = self.embed(nodes)
        messages = self.message(torch.cat([h[source], h[target], edges], -1))
        total = torch.zeros_like(h).index_add_(0, target, messages)
        degree = torch.zeros_like(h[:, 0]).index_add_(0, target, torch.ones_like(messages[:, 0]))
        return self.update(torch.cat([h, self.norm(total / degree.clamp(min=1)[:, None])], -1))


class Stencil(nn.Module):
    """Explicit steps of periodic advection and diffusion, with a learned correction."""

    def __init__(self, channels: int, width: int, steps: int) -> None:
        super().__init__()
        self.steps = steps
        self.viscosity = nn.Parameter(torch.zeros(channels, 1, 1))
        self.correction = nn.Sequential(
            nn.Conv2d(channels, width, 5, padding=2, padding_mode="circular"), nn.Tanh(), nn.Conv2d(width, channels, 1)
        )

    def forward(self, u: Tensor) -> Tensor:
        for _ in range(self.steps):
            above, below = u.roll(1, 2), u.roll(-1, 2)
            laplacian = above + below + u.roll(1, 3) + u.roll(-1, 3) - 4 * u
            u = u + 0.1 * (F.softplus(self.viscosity) * laplacian - u * (below - above) / 2 + self.correction(u))
        return u
