"""The models whose whole steps are timed, at widths and sizes that keep a GPU of 80 GB busy."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.large_models import TUNED
from benchmarks.stock_models import Model, image, mean_square, timm_model


class _Block(nn.Module):
    """The residual block of a diffusion model."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.skip = nn.Identity() if before == after else nn.Conv2d(before, after, 1)
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(8, width), nn.SiLU(), nn.Conv2d(width, after, 3, padding=1))
            for width in (before, after)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.skip(x) + self.second(self.first(x))


class _Level(nn.Module):
    """One resolution of a UNet, with the `depth` coarser ones inside it."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.before, self.down = _Block(width, width), nn.Conv2d(width, 2 * width, 3, 2, 1)
        self.inner = _Level(2 * width, depth - 1) if depth > 1 else _Block(2 * width, 2 * width)
        self.up, self.after = nn.Conv2d(2 * width, width, 3, padding=1), _Block(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.before(x)
        coarse = F.interpolate(self.inner(self.down(x)), scale_factor=2)
        return self.after(torch.cat([x, self.up(coarse)], 1))


def _unet(pixels: int) -> nn.Module:
    width = 128 if pixels > 64 else 8
    return nn.Sequential(nn.Conv2d(3, width, 3, padding=1), _Level(width, 2), nn.Conv2d(width, 3, 3, padding=1))


def _columns(rows: int) -> int:
    return 2048 if rows > 64 else 32


def _vit(rows: int) -> nn.Module:
    sizes = {} if rows > 64 else {"embed_dim": 32, "num_heads": 4, "depth": 1}
    return timm_model("vit_base_patch16_224", img_size=(rows, _columns(rows)), **sizes)


def _llama(tokens: int) -> nn.Module:
    """It keeps its cache. Without one, Transformers gives attention a mask during a capture, and only then."""
    from transformers import LlamaConfig, LlamaForCausalLM

    width, layers, words = (2048, 4, 32_000) if tokens > 64 else (64, 1, 512)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 16, "num_key_value_heads": 8}
    return LlamaForCausalLM(LlamaConfig(vocab_size=words, num_hidden_layers=layers, **sizes))


class Case(NamedTuple):
    model: Model
    """Its `size` is for a GPU, and its `tiny_size` for the CPU."""
    channels_last: bool = False


_RESNET = TUNED["ResNet-18"]._replace(size=6144, tiny_size=128)
_UNET = Model("torch", _unet, image, 2, mean_square, 1024, 16)

LARGE_MODELS = {
    "step of ResNet-18": Case(_RESNET),
    "step of ResNet-18, channels-last": Case(_RESNET, True),
    "step of a UNet": Case(_UNET),
    "step of a UNet, channels-last": Case(_UNET, True),
    "step of ViT-B": Case(Model("timm", _vit, lambda n: torch.randn(1, 3, n, _columns(n)), 2, mean_square, 2048, 64)),
    "step of Llama": Case(TUNED["Llama, 4 layers"]._replace(build=_llama, size=32_768, tiny_size=64)),
    "step of diffusers' autoencoder": Case(TUNED["diffusers autoencoder"]._replace(size=3072, tiny_size=32)),
    "step of Wan's video autoencoder": Case(TUNED["Wan video autoencoder"]._replace(size=1024, tiny_size=32)),
}
