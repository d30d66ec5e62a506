"""Models after `shardwise.split`, whose large plain tensors are deferred."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpu_check.compare import Function, Step
from shardwise.testing._thresholds import as_at_real_sizes, thresholds

ROWS, WIDTH = 192, 32


class _StaticFeatures(nn.Module):
    """It writes to a buffer between a deferred op and its use, so the device's allocator must copy a lazy clone."""

    features: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(4, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))
        self.register_buffer("features", torch.randn(ROWS, 4))

    def forward(self, x: Tensor) -> Tensor:
        edges = self.mlp(self.features * 2)
        self.features.neg_()
        messages, receivers = (x * edges).tanh(), torch.arange(ROWS, device=x.device) * 7 % ROWS
        return torch.zeros(ROWS, WIDTH, dtype=messages.dtype, device=x.device).index_add_(0, receivers, messages)


def _windowed(projection: nn.Module, x: Tensor) -> Tensor:
    at, q = torch.arange(ROWS, device=x.device), projection(x)
    return F.scaled_dot_product_attention(q, q, q, (at <= at[:, None]) & (at > at[:, None] - 20))


def _step(build: Callable[[], nn.Module], shape: tuple[int, ...], reaches: str) -> Step:
    return Step(
        build,
        lambda: [torch.randn(shape)],
        [len(shape) - 2],
        setting=lambda mesh: thresholds(**as_at_real_sizes(ROWS)),
        reaches=reaches,
        uses_split=True,
    )


SPLIT_MODELS = {
    "split, layers on static features": _step(_StaticFeatures, (ROWS, WIDTH), "lazy_clone"),
    "split, a window's mask": _step(
        lambda: Function(_windowed, nn.Linear(WIDTH, WIDTH)), (1, 2, ROWS, WIDTH), "evaluate_in_strips"
    ),
}
