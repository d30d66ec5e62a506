"""The models of the headline benchmark, unmodified, each with an input that is worth splitting."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .stock_models import MODELS, Model, image, mean_square, reconstruction, timm_model


def _resnet(pixels: int) -> nn.Module:
    """By default each block starts out as the identity, and the check would not see its convolutions."""
    return timm_model("resnet18", zero_init_last=False)


def _unet(pixels: int) -> nn.Module:
    """With one level fewer, attention would be most of the step at this size, and hide what the other layers cost."""
    from diffusers import UNet2DModel

    return UNet2DModel(
        down_block_types=("DownBlock2D",) * 3 + ("AttnDownBlock2D",),
        up_block_types=("AttnUpBlock2D",) + ("UpBlock2D",) * 3,
        block_out_channels=(32, 32, 64, 64),
        layers_per_block=1,
        norm_num_groups=8,
        attention_head_dim=16,
    )


def _autoencoder(pixels: int, width: int = 16) -> nn.Module:
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 3, "up_block_types": ("UpDecoderBlock2D",) * 3}
    channels = width, 2 * width, 2 * width
    return AutoencoderKL(block_out_channels=channels, norm_num_groups=8, mid_block_add_attention=False, **blocks)


def _segresnet(depth: int) -> nn.Module:
    from monai.networks.nets import SegResNet

    return SegResNet(init_filters=16)


def _wan(pixels: int) -> nn.Module:
    from diffusers import AutoencoderKLWan

    return AutoencoderKLWan(base_dim=16, num_res_blocks=1)


def _segformer(pixels: int) -> nn.Module:
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    config = SegformerConfig(num_labels=10, decoder_hidden_size=64, drop_path_rate=0.0, classifier_dropout_prob=0.0)
    return SegformerForSemanticSegmentation(config)


def _wav2vec(samples: int) -> nn.Module:
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4, "conv_dim": (128,) * 7}
    return Wav2Vec2Model(Wav2Vec2Config(num_hidden_layers=4, **sizes)).eval()  # so that it drops and masks nothing


def _volume(depth: int) -> Tensor:
    return torch.randn(1, 1, depth, 2 * depth // 3, 2 * depth // 3)


def _video(pixels: int) -> Tensor:
    return torch.randn(1, 3, 9, pixels, pixels)


def _sound(samples: int) -> Tensor:
    return torch.randn(1, samples)


def _first_output(model: nn.Module, x: Tensor) -> Tensor:
    """The mean square would not do: after a layer norm it hardly depends on the input."""
    return F.softplus(model(x)[0]).mean()


TUNED = {
    "ResNet-18": MODELS["ResNet-18"]._replace(build=_resnet, size=1536, tiny_size=384),
    "diffusers UNet": MODELS["diffusers UNet"]._replace(build=_unet, size=384, tiny_size=32),
    "diffusers autoencoder": Model("diffusers", _autoencoder, image, 2, reconstruction, 384, 32),
    "MONAI SegResNet": Model("monai", _segresnet, _volume, 2, mean_square, 96, 48),
    "Llama, 4 layers": MODELS["Llama, 4 layers"]._replace(size=6144, tiny_size=64),
    "Wan video autoencoder": Model("diffusers", _wan, _video, 3, reconstruction, 160, 32),
}

HELD_OUT = {
    "MobileNetV3": Model("timm", lambda _: timm_model("mobilenetv3_large_100"), image, 2, mean_square, 1536, 384),
    "SegFormer-B0": Model("transformers", _segformer, image, 2, _first_output, 1024, 128),
    "Wav2Vec2, 4 layers": Model("transformers", _wav2vec, _sound, 1, _first_output, 960_000, 16_000),
}
"""Nothing was tuned on these, so they show whether a gain is general."""

WIDER = {
    "The autoencoder, 4 times as wide": TUNED["diffusers autoencoder"]._replace(build=partial(_autoencoder, width=64))
}
"""It makes the same calls and collectives for more work, which shows what part of a ratio is a fixed cost."""
