"""A transformer that predicts a field's next time step. The same code runs whole and split."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import Shard

import shardwise

TIME, SPACE = 1, 2


@dataclass(frozen=True)
class Splits:
    """Each rank's share of the time steps, and of the points in space."""

    time: tuple[int, ...]
    space: tuple[int, ...]


class AxialBlock(nn.Module):
    """Attention along one dim of (batch, time, space, width), then an MLP. That dim must be whole."""

    def __init__(self, along: int, width: int, heads: int) -> None:
        super().__init__()
        self.along, self.heads = along, heads
        self.attention_norm = nn.LayerNorm(width)
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attend(self.attention_norm(x))
        return x + self.mlp(x)

    def attend(self, x: Tensor) -> Tensor:
        batch, time, space, width = x.shape
        across = SPACE if self.along == TIME else TIME
        order = (across, 0, 3, self.along, 4)

        # The fused attention kernels take four dims, so batch and heads share one.
        query, key, value = (
            layer(x).view(batch, time, space, self.heads, width // self.heads).permute(order).flatten(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=self.along == TIME)
        mixed = mixed.unflatten(1, (batch, self.heads)).permute([order.index(dim) for dim in range(5)])
        return self.output(mixed.flatten(3))


class SpaceTimeTransformer(nn.Module):
    """Takes and returns (batch, time, space, channel), either plain or split over time."""

    def __init__(self, channels: int, splits: Splits, width: int = 32, heads: int = 4, depth: int = 2) -> None:
        super().__init__()
        self.splits = splits
        self.embed = nn.Linear(channels, width)
        self.position = nn.Parameter(0.1 * torch.randn(sum(splits.space), width))
        self.over_space = nn.ModuleList(AxialBlock(SPACE, width, heads) for _ in range(depth))
        self.over_time = nn.ModuleList(AxialBlock(TIME, width, heads) for _ in range(depth))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, channels))

    def forward(self, field: Tensor) -> Tensor:
        x = self.embed(field) + self.position
        for over_space, over_time in zip(self.over_space, self.over_time):
            # A plain tensor passes through redistribute unchanged.
            x = shardwise.redistribute(over_space(x), placements=[Shard(SPACE)], sizes=self.splits.space)
            x = shardwise.redistribute(over_time(x), placements=[Shard(TIME)], sizes=self.splits.time)
        return self.head(x)
