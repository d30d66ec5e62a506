"""The models of the whole-model benchmark, unmodified, each at a real size and at a tiny one."""

import functools
import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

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


def matching(names: Iterable[str], wanted: Sequence[str]) -> list[str]:
    """Return the names that contain one of the wanted words, in any case, or all of them if there are no words."""
    return [name for name in names if not wanted or any(word.lower() in name.lower() for word in wanted)]


def chosen(models: Mapping[str, Any], wanted: Sequence[str], extra: str = "bench") -> list[str]:
    """Return the names of the wanted models whose `library` can be imported, and say which libraries cannot."""
    return [name for name in matching(models, wanted) if _imports(models[name].library, extra)]


@functools.cache
def _imports(library: str, extra: str) -> bool:
    try:
        importlib.import_module(library)
    except Exception as error:  # it may be installed, and not work with this torch
        print(f'\nThe models of {library} are left out: {error!r}. To install it: pip install ".[{extra}]"')
        return False
    return True


def timm_model(name: str, **options: object) -> nn.Module:
    import timm

    return timm.create_model(name, num_classes=10, **options)


def _vit(pixels: int) -> nn.Module:
    """At a tiny size the transformers are narrow too, or their weights would hide the host's work."""
    return timm_model(
        "vit_tiny_patch16_224", depth=4, num_heads=4, img_size=pixels, embed_dim=192 if pixels > 32 else 32
    )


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


def image(pixels: int) -> Tensor:
    return torch.randn(1, 3, pixels, pixels)


def _tokens(count: int) -> Tensor:
    return torch.randint(VOCABULARY, (1, count))


def mean_square(model: nn.Module, x: Tensor) -> Tensor:
    return model(x).square().mean()


def _own_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(input_ids=tokens, labels=tokens).loss


def _denoising(model: nn.Module, x: Tensor) -> Tensor:
    return F.mse_loss(model(x, 5).sample, x)


def reconstruction(model: nn.Module, x: Tensor) -> Tensor:
    return F.mse_loss(model(x).sample, x)


MODELS = {
    "ResNet-18": Model("timm", lambda _: timm_model("resnet18"), image, 2, mean_square, 512, 64),
    "ConvNeXt": Model("timm", lambda _: timm_model("convnext_atto"), image, 2, mean_square, 512, 64),
    "ViT, 4 layers": Model("timm", _vit, image, 2, mean_square, 512, 32),
    "Llama, 4 layers": Model("transformers", _llama, _tokens, 1, _own_loss, 2048, 16),
    "diffusers UNet": Model("diffusers", _unet, image, 2, _denoising, 160, 8),
}

HELD_OUT = {
    "EfficientNet-B0": Model("timm", lambda _: timm_model("efficientnet_b0"), image, 2, mean_square, 512, 64),
    "BERT, 4 layers": Model("transformers", _bert, _tokens, 1, _own_loss, 2048, 16),
}
"""Nothing was tuned on these, so they show whether a gain is general."""
