"""The models of the whole-model benchmark, unmodified, each at a real size and at a tiny one."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCABULARY = 512


class Model(NamedTuple):
    library: str
    build: Callable[[int], nn.Module]
    """For an input of this size."""
    input: Callable[[int], Tensor]
    dim: int
    """The input's split dim."""
    loss: Callable[[nn.Module, Tensor], Tensor]
    size: int
    tiny_size: int


def _timm(name: str, **options: object) -> nn.Module:
    import timm

    return timm.create_model(name, num_classes=10, **options)


def _vit(pixels: int) -> nn.Module:
    """At a tiny size the transformers are narrow too, or their weights would hide the host's work."""
    return _timm("vit_tiny_patch16_224", depth=4, num_heads=4, img_size=pixels, embed_dim=192 if pixels > 32 else 32)


def _llama(tokens: int) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    width = 128 if tokens > 16 else 32
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=4, use_cache=False, **sizes))


def _bert(tokens: int) -> nn.Module:
    from transformers import BertConfig, BertForMaskedLM

    width = 128 if tokens > 16 else 32
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "max_position_embeddings": tokens}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return BertForMaskedLM(
        BertConfig(vocab_size=VOCABULARY, num_hidden_layers=4, num_attention_heads=4, **sizes, **no_dropout)
    )


def _unet(pixels: int) -> nn.Module:
    from diffusers import UNet2DModel

    return UNet2DModel(
        down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
        block_out_channels=(32, 32, 64),
        layers_per_block=1,
        norm_num_groups=8,
        attention_head_dim=16,
    )


def _autoencoder(pixels: int) -> nn.Module:
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 3, "up_block_types": ("UpDecoderBlock2D",) * 3}
    return AutoencoderKL(block_out_channels=(16, 32, 32), norm_num_groups=8, mid_block_add_attention=False, **blocks)


def _image(pixels: int) -> Tensor:
    return torch.randn(1, 3, pixels, pixels)


def _tokens(count: int) -> Tensor:
    return torch.randint(VOCABULARY, (1, count))


def _logits(model: nn.Module, image: Tensor) -> Tensor:
    return model(image).square().mean()


def _own_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(input_ids=tokens, labels=tokens).loss


def _denoising(model: nn.Module, image: Tensor) -> Tensor:
    return F.mse_loss(model(image, 5).sample, image)


def _reconstruction(model: nn.Module, image: Tensor) -> Tensor:
    return F.mse_loss(model(image).sample, image)


MODELS = {
    "ResNet-18": Model("timm", lambda _: _timm("resnet18"), _image, 2, _logits, 512, 64),
    "ConvNeXt": Model("timm", lambda _: _timm("convnext_atto"), _image, 2, _logits, 512, 64),
    "ViT, 4 layers": Model("timm", _vit, _image, 2, _logits, 512, 32),
    "Llama, 4 layers": Model("transformers", _llama, _tokens, 1, _own_loss, 2048, 16),
    "diffusers UNet": Model("diffusers", _unet, _image, 2, _denoising, 160, 8),
}

HELD_OUT = {
    "EfficientNet-B0": Model("timm", lambda _: _timm("efficientnet_b0"), _image, 2, _logits, 512, 64),
    "BERT, 4 layers": Model("transformers", _bert, _tokens, 1, _own_loss, 2048, 16),
    "diffusers autoencoder": Model("diffusers", _autoencoder, _image, 2, _reconstruction, 256, 16),
}
"""Nothing was tuned on these, so they show whether a gain is general."""
