"""Image classifiers from timm. The images are tall, so that halos are a small part of a piece.

A batch of one leaves the split no batch dim to move to, and a batch of two is folded together with the split dim.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tests.models.case import Case
from tests.models.cases.steps import classify

CLASSES = 10


def _create(name: str, **options: Any) -> nn.Module:
    import timm

    return timm.create_model(name, **options)


def _efficientnet() -> nn.Module:
    from timm.models.efficientnet import EfficientNet, decode_arch_def

    blocks = [["ds_r1_k3_s1_e1_c8_se0.25"], ["ir_r1_k5_s2_e4_c16_se0.25"]]
    return EfficientNet(
        decode_arch_def(blocks), num_classes=CLASSES, num_features=32, stem_size=8, pad_type="same", act_layer=nn.SiLU
    )


def _images(batch: int, height: int, width: int) -> dict[str, Tensor]:
    return {"x": torch.randn(batch, 3, height, width), "labels": torch.randint(CLASSES, (batch,))}


def _case(name: str, about: str, build: Callable[[], nn.Module], height: int, width: int, batch: int = 2) -> Case:
    about = f"timm {about}; {batch} x 3 x {height} x {width}"
    return Case(name, about, build, partial(_images, batch, height, width), {"x": (2, 3)}, classify, needs=("timm",))


_small = partial(_create, num_classes=CLASSES, drop_path_rate=0.0)

CASES = [
    _case(
        "resnet50",
        "`resnet50.a1_in1k`, pretrained, in train mode",
        lambda: _create("resnet50.a1_in1k", pretrained=True),
        height=1024,
        width=64,
        batch=1,
    ),
    _case(
        "convnext",
        "ConvNeXt with one block a stage",
        lambda: _small("convnext_tiny", depths=(1, 1, 1, 1), dims=(8, 16, 24, 32), ls_init_value=0.5),
        height=1024,
        width=64,
        batch=1,
    ),
    _case("efficientnet", 'EfficientNet with "same" padding and squeeze-excite', _efficientnet, height=256, width=32),
    _case(
        "vit",
        "ViT with a class token and patches of 8",
        lambda: _small("vit_tiny_patch16_224", img_size=(256, 32), patch_size=8, embed_dim=32, depth=1, num_heads=4),
        height=256,
        width=32,
    ),
    _case(
        "swin",
        "Swin with shifted windows and patch merging",
        lambda: _small(
            "swin_tiny_patch4_window7_224",
            img_size=(256, 64),
            window_size=4,
            embed_dim=16,
            depths=(2, 1),
            num_heads=(2, 4),
        ),
        height=256,
        width=64,
    ),
]
