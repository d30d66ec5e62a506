"""Segment one high-resolution image with a small U-Net. Each rank holds a band of rows."""

import torch
import torch.nn.functional as F
from torch import nn

import shardwise


class UNet(nn.Module):
    def __init__(self, width: int = 8, classes: int = 2) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
        self.below = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(width, width, 3, padding=1), nn.ReLU())
        self.last = nn.Conv2d(2 * width, classes, 3, padding=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skip = self.first(x)
        up = F.interpolate(self.below(skip), scale_factor=2, mode="bilinear")
        return self.last(torch.cat([skip, up], 1))


torch.manual_seed(0)
device = shardwise.init().device_type
model = shardwise.split(UNet().to(device), dim=2)
image = shardwise.randn(1, 3, 512, 256, dim=2)  # or shardwise.load("image.npy", dim=2)
labels = (image.mean(1) > 0).long()

optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for _ in range(5):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(image), labels)
    loss.backward()
    optimizer.step()
print(f"loss {loss:.4f}")
