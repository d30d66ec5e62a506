"""Architectures from timm. Each is its family's smallest member, made shallower where the family allows it."""

from functools import partial
from typing import Any

import torch
from torch import nn

from tests.models.zoo.architecture import PATCH, SAFE_BATCH, SIDE, WIDTH, Architecture


def _build(variant: str, changes: dict[str, Any]) -> nn.Module:
    """`variant` names a class where a family's variants let nobody change their depths."""
    import timm

    create = partial(timm.create_model, variant) if timm.is_model(variant) else getattr(timm.models, variant)
    return create(num_classes=16, **changes)


def _model(name: str, variant: str, side: int = 512, batch: int = 1, **changes: Any) -> Architecture:
    build = partial(_build, variant, changes)
    return Architecture(f"timm.{name}", "timm", "timm", build, lambda: {"x": torch.randn(batch, 3, side, side)}, 2)


isotropic = partial(_model, side=SIDE, img_size=SIDE, patch_size=PATCH, embed_dim=WIDTH, depth=2, num_heads=2)
ONE_EACH, WIDTHS = (1, 1, 1, 1), (32, 64, 96, 128)

ARCHITECTURES = [
    _model("ResNet", "resnet50", layers=ONE_EACH, channels=(8, 16, 32, 64)),
    _model("BiT", "ResNetV2", layers=ONE_EACH, channels=(128, 128, 256, 256), stem_type="fixed"),
    _model("DenseNet", "densenet121", block_config=(2, 2, 2, 2), growth_rate=16),
    _model("RegNet", "regnety_002"),
    _model("NFNet", "test_nfnet"),
    _model("EfficientNet", "tf_efficientnet_b0", side=384),
    _model("MobileNetV3", "mobilenetv3_small_100"),
    _model("GhostNet", "ghostnet_050"),
    _model("ConvNeXt", "convnext_atto", depths=ONE_EACH, dims=WIDTHS),
    _model("InceptionNeXt", "inception_next_atto", depths=ONE_EACH, dims=WIDTHS),
    _model("PoolFormer", "MetaFormer", depths=ONE_EACH, dims=WIDTHS),
    _model("FocalNet", "FocalNet", depths=ONE_EACH, embed_dim=32),
    _model("FastViT", "fastvit_sa12", layers=ONE_EACH, embed_dims=(32, 64, 128, 256)),
    _model("EfficientViT", "efficientvit_b0"),
    _model("Swin", "swin_tiny_patch4_window7_224", 448, img_size=448, embed_dim=32, depths=(2, 2), num_heads=(2, 4)),
    _model("MaxViT", "maxvit_pico_rw_256", 384, img_size=384, depths=ONE_EACH),
    _model("PVTv2", "pvt_v2_b0", depths=ONE_EACH),
    _model("DaViT", "davit_tiny", 448, depths=ONE_EACH, embed_dims=WIDTHS, num_heads=(1, 2, 3, 4)),
    _model("Hiera", "hiera_tiny_224", img_size=(512, 512), embed_dim=32, stages=ONE_EACH),
    _model("Mixer", "MlpMixer", SIDE, img_size=SIDE, patch_size=PATCH, embed_dim=WIDTH, num_blocks=2),
    isotropic("DeiT", "deit_tiny_distilled_patch16_224"),
    isotropic("EVA02", "eva02_tiny_patch14_224"),
    isotropic("CaiT", "cait_xxs24_224"),
    isotropic("XCiT", "xcit_nano_12_p8_224", batch=SAFE_BATCH),
]
