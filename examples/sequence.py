"""Predict the next token of one long sequence. Each rank holds a stretch of it."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import shardwise


class Decoder(nn.Module):
    def __init__(self, words: int = 16, width: int = 32, heads: int = 4) -> None:
        super().__init__()
        self.heads, self.embed = heads, nn.Embedding(words, width)
        self.qkv, self.head = nn.Linear(width, 3 * width), nn.Linear(width, words)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens)
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.head(x + mixed.transpose(1, 2).flatten(2))


torch.manual_seed(0)
device = shardwise.init().device_type
model = shardwise.split(Decoder().to(device), dim=1)

optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for length in (2000, 1531, 2047):  # any length will do
    loaded = {"tokens": torch.arange(length)[None] % 16} if dist.get_rank() == 0 else None
    tokens = shardwise.scatter(loaded, dim=1)["tokens"]
    optimizer.zero_grad()
    loss = F.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
    loss.backward()
    optimizer.step()
print(f"loss {loss:.4f}")
