"""Denoisers from diffusers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tests.models.case import Case


def _unet() -> nn.Module:
    from diffusers import UNet2DModel

    return UNet2DModel(
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        mid_block_type=None,
        up_block_types=("UpBlock2D", "UpBlock2D"),
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=4,
    )


def _dit() -> nn.Module:
    from diffusers import DiTTransformer2DModel

    return DiTTransformer2DModel(
        num_attention_heads=4, attention_head_dim=8, in_channels=3, num_layers=1, sample_size=32, num_embeds_ada_norm=10
    )


def _noisy(batch: int, height: int, width: int) -> dict[str, Tensor]:
    # Early steps, since the float32 error of their embedding grows with the step.
    return {
        "sample": torch.randn(batch, 3, height, width),
        "noise": torch.randn(batch, 3, height, width),
        "timestep": torch.tensor([2, 5][:batch]),
    }


def _denoise(model: nn.Module, sample: Tensor, noise: Tensor, **conditions: Tensor) -> tuple[Tensor, Tensor]:
    output = model(sample, **conditions).sample
    return output, F.mse_loss(output, noise)


CASES = [
    Case(
        "unet2d",
        "diffusers `UNet2DModel` with two levels and attention; one image of 128 x 16",
        build=_unet,
        inputs=lambda: _noisy(1, 128, 16),
        dims={"sample": (2, 3), "noise": (2, 3)},
        step=_denoise,
        needs=("diffusers.models.unets.unet_2d",),
        float32_inside="The time step's embedding",
    ),
    Case(
        "dit",
        "diffusers `DiTTransformer2DModel`, in eval mode to turn off its label dropout; 2 images of 32 x 32",
        build=_dit,
        inputs=lambda: _noisy(2, 32, 32) | {"class_labels": torch.tensor([3, 7])},
        dims={"sample": (2, 3), "noise": (2, 3)},
        step=_denoise,
        needs=("diffusers.models.transformers.dit_transformer_2d",),
        training=False,
        float32_inside="The time step's embedding",
    ),
]
