"""Predict a value for each point of one cloud from its nearest neighbours. Each rank holds some of the points."""

import torch
import torch.nn.functional as F
from torch import nn

import shardwise


class EdgeConv(nn.Module):
    def __init__(self, width: int = 16, neighbours: int = 8) -> None:
        super().__init__()
        self.neighbours = neighbours
        self.edge, self.head = nn.Sequential(nn.Linear(6, width), nn.ReLU()), nn.Linear(width, 1)

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        around = points[torch.cdist(points, points).topk(self.neighbours, largest=False).indices]
        centre = points[:, None].expand_as(around)
        return self.head(self.edge(torch.cat([centre, around - centre], -1)).amax(1))


torch.manual_seed(0)
device = shardwise.init().device_type
model = shardwise.split(EdgeConv().to(device), dim=0)
points = shardwise.randn(3000, 3, dim=0)
points = points[points.norm(dim=1) < 2].rebalance()  # a mask leaves uneven pieces

optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for _ in range(5):
    optimizer.zero_grad()
    loss = F.mse_loss(model(points), points.norm(dim=1, keepdim=True))
    loss.backward()
    optimizer.step()
print(f"loss {loss:.4f}")
