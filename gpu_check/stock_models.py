"""Unmodified models with random weights. One whose library is not installed is reported as left out."""

import torch
from torch import nn

from gpu_check.compare import Function, Step


def _timm(name: str, rows: int, columns: int, **options: object) -> Step:
    def build() -> nn.Module:
        import timm

        return timm.create_model(name, num_classes=10, **options)

    return Step(build, lambda: [torch.randn(2, 3, rows, columns)], [2])


def _language_model(kind: str, **options: object) -> Step:
    def build() -> nn.Module:
        from transformers import AutoConfig, AutoModelForCausalLM

        sizes = {"vocab_size": 96, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
        config = AutoConfig.for_model(kind, **sizes, **options, use_cache=False, bos_token_id=0, eos_token_id=1)
        return Function(lambda model, ids: model(ids).logits, AutoModelForCausalLM.from_config(config))

    return Step(build, lambda: [torch.randint(96, (2, 150))], [1])


def _transformer() -> nn.Module:
    return nn.Transformer(64, 4, 1, 1, 128, dropout=0.0, activation="gelu", batch_first=True)


# A smooth activation, since a ReLU that rounding switches changes a gradient by far more than rounding does.
MODELS = {
    "torch nn.Transformer": Step(_transformer, lambda: [torch.randn(2, 70, 64), torch.randn(2, 50, 64)], [1, 1]),
    "timm ResNet-18": _timm("resnet18", 256, 64, act_layer="silu", zero_init_last=False, channels=(16, 16, 32, 32)),
    "timm ConvNeXt": _timm("convnext_atto", 256, 64, depths=(1, 1, 1, 1), ls_init_value=0.5),
    "timm ViT": _timm("vit_tiny_patch16_224", 256, 64, img_size=(256, 64), depth=2),
    "transformers Llama": _language_model("llama", intermediate_size=256, num_key_value_heads=2),
    "transformers GPT-2": _language_model("gpt2", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0),
}


def library_of(name: str) -> str:
    return name.split()[0] if name in MODELS else "torch"
