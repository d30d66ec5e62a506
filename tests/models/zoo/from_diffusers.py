"""Architectures from diffusers. Each has its class's default config, made narrow and shallow."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tests.models.zoo.architecture import WIDTH, Architecture, Inputs

CHANNELS, SIDE, TEXT_LENGTH, TEXT_WIDTH = 32, 96, 32, 64
TOKENS = (SIDE // 2) ** 2
IMAGE, VIDEO, SEQUENCE = (1, CHANNELS, SIDE, SIDE), (1, CHANNELS, 4, SIDE // 2, SIDE // 2), (1, TOKENS, WIDTH)

TRANSFORMER = {
    **dict.fromkeys(["in_channels", "out_channels"], CHANNELS),
    **dict.fromkeys(["num_layers", "n_layers", "num_attention_heads", "n_heads", "n_kv_heads", "num_kv_heads"], 2),
    **dict.fromkeys(["num_single_layers", "num_single_dit_layers", "num_mmdit_layers"], 1),
    **dict.fromkeys(["num_refiner_layers", "n_refiner_layers"], 1),
    **dict.fromkeys(["hidden_size", "dim", "caption_projection_dim", "cross_attention_dim"], WIDTH),
    **dict.fromkeys(["joint_attention_dim", "caption_channels", "cap_feat_dim", "pooled_projection_dim"], TEXT_WIDTH),
    **dict.fromkeys(["text_dim", "text_embed_dim", "time_embed_dim"], TEXT_WIDTH),
    **dict.fromkeys(["axes_dims_rope", "axes_dim_rope", "rope_axes_dim", "axes_dims"], (16, 24, 24)),
    "attention_head_dim": WIDTH // 2,
    "ffn_dim": 2 * WIDTH,
    "sample_size": SIDE,
}
CONVOLUTIONAL = {
    "block_out_channels": (CHANNELS, WIDTH),
    "layers_per_block": 1,
    "norm_num_groups": 8,
    "cross_attention_dim": TEXT_WIDTH,
}


def _class(name: str) -> Any:
    import diffusers

    return getattr(diffusers, name)


def _build(name: str, sizes: dict[str, Any], changes: dict[str, Any]) -> nn.Module:
    known = inspect.signature(_class(name).__init__).parameters
    return _class(name)(**{field: size for field, size in sizes.items() if field in known} | changes)


def _text_mask() -> Tensor:
    return (torch.arange(TEXT_LENGTH) < TEXT_LENGTH - 9)[None]


def _inputs(name: str, shape: tuple[int, ...], others: Callable[[], Inputs]) -> Inputs:
    """The sample, those of the usual conditions that the model takes, and `others`."""
    _, first, *known = inspect.signature(_class(name).forward).parameters
    usual = {
        "timestep": torch.tensor([500]),
        "encoder_hidden_states": torch.randn(1, TEXT_LENGTH, TEXT_WIDTH),
        "encoder_attention_mask": _text_mask(),
        "encoder_hidden_states_mask": _text_mask(),
        "pooled_projections": torch.randn(1, TEXT_WIDTH),
    }
    return {first: torch.randn(shape)} | {key: x for key, x in usual.items() if key in known} | others()


def _model(
    kind: str,
    sizes: dict[str, Any],
    name: str,
    shape: tuple[int, ...],
    dim: Any,
    others: Callable[[], Inputs] = dict,
    /,
    **changes: Any,
) -> Architecture:
    build, inputs = partial(_build, name, sizes, changes), partial(_inputs, name, shape, others)
    short = re.sub("(Transformer[123]D)?Model$", "", name)
    return Architecture(short, kind, "diffusers.models.transformers", build, inputs, dim)


def _grid_positions(axes: int) -> Inputs:
    grid = torch.cartesian_prod(*[torch.arange(SIDE // 2.0)] * 2)
    return {"img_ids": nn.functional.pad(grid, (1, axes - 3)), "txt_ids": torch.zeros(TEXT_LENGTH, axes)}


def _sizes_of_image() -> Inputs:
    return {name: torch.full((1, 2), 8.0 * SIDE) for name in ("original_size", "target_size", "crop_coords")}


def _two_texts() -> Inputs:
    masks = {"text_embedding_mask": _text_mask(), "text_embedding_mask_t5": _text_mask()}
    angles = torch.randn(TOKENS, WIDTH // 2)
    second = torch.randn(1, TEXT_LENGTH, TEXT_WIDTH)
    others = {"encoder_hidden_states_t5": second, "timestep": torch.tensor([500.0])}
    return masks | others | {"image_rotary_emb": (angles.cos(), angles.sin())}


def _lists() -> Inputs:
    image, text = torch.randn(CHANNELS, 1, SIDE, SIDE), torch.randn(TEXT_LENGTH, TEXT_WIDTH)
    return {"x": [image], "t": torch.rand(1), "cap_feats": [text]}


def _duration() -> Inputs:
    angles = torch.randn(TOKENS + 1, WIDTH // 4)
    return {"global_hidden_states": torch.randn(1, 1, TEXT_WIDTH), "rotary_embedding": (angles.cos(), angles.sin())}


def _blocks(down: str, up: str) -> dict[str, Any]:
    """Two levels, named by their first blocks, of which the lower has the attention."""
    return {"down_block_types": tuple(down.split()), "up_block_types": tuple(up.split())}


transformer = partial(_model, "Diffusion transformers", TRANSFORMER)
unet = partial(_model, "Diffusion UNets", CONVOLUTIONAL)
autoencoder = partial(_model, "Autoencoders", CONVOLUTIONAL)

PACKED = {"in_channels": WIDTH, "out_channels": WIDTH}
LATENT, PICTURE = (1, 4, SIDE, SIDE), (1, 3, SIDE, SIDE)
VAE = _blocks("DownEncoderBlock2D " * 2, "UpDecoderBlock2D " * 2)

ARCHITECTURES = [
    transformer("DiTTransformer2DModel", IMAGE, 2, lambda: {"class_labels": torch.tensor([3])}, num_embeds_ada_norm=10),
    transformer("PixArtTransformer2DModel", IMAGE, 2),
    transformer("SD3Transformer2DModel", IMAGE, 2),
    transformer("AuraFlowTransformer2DModel", IMAGE, 2, pos_embed_max_size=TOKENS),
    transformer("SanaTransformer2DModel", IMAGE, 2, patch_size=2, num_cross_attention_heads=2,
                cross_attention_head_dim=WIDTH // 2),
    transformer("Lumina2Transformer2DModel", IMAGE, 2),
    transformer("CogView4Transformer2DModel", IMAGE, 2, _sizes_of_image, condition_dim=16, rope_axes_dim=(256, 256)),
    transformer("HunyuanDiT2DModel", IMAGE, 2, _two_texts, patch_size=2, cross_attention_dim=TEXT_WIDTH,
                cross_attention_dim_t5=TEXT_WIDTH, text_len=TEXT_LENGTH, text_len_t5=TEXT_LENGTH,
                use_style_cond_and_image_meta_size=False),
    transformer("ZImageTransformer2DModel", IMAGE, 2, _lists),
    transformer("FluxTransformer2DModel", SEQUENCE, 1, partial(_grid_positions, 3), num_layers=1, **PACKED),
    transformer("Flux2Transformer2DModel", SEQUENCE, 1, partial(_grid_positions, 4), num_layers=1,
                axes_dims_rope=(16,) * 4, guidance_embeds=False, **PACKED),
    transformer("QwenImageTransformer2DModel", SEQUENCE, 1, lambda: {"img_shapes": [[(1, SIDE // 2, SIDE // 2)]]},
                in_channels=WIDTH),
    transformer("LTXVideoTransformer3DModel", SEQUENCE, 1, lambda: {"num_frames": 4, "height": 24, "width": 24},
                **PACKED),
    transformer("CogVideoXTransformer3DModel", (1, 4, CHANNELS, SIDE // 2, SIDE // 2), 1, sample_width=SIDE // 2,
                sample_height=SIDE // 2, sample_frames=13, max_text_seq_length=TEXT_LENGTH),
    transformer("WanTransformer3DModel", VIDEO, 2),
    transformer("HunyuanVideoTransformer3DModel", VIDEO, 2, num_layers=1, guidance_embeds=False),
    transformer("MochiTransformer3DModel", VIDEO, 2),
    transformer("LatteTransformer3DModel", VIDEO, 2, lambda: {"encoder_attention_mask": None}, patch_size=2,
                sample_size=SIDE // 2, video_length=4, norm_type="ada_norm_single", num_layers=1),
    transformer("StableAudioDiTModel", (1, WIDTH, TOKENS), 2, _duration, num_key_value_attention_heads=1,
                cross_attention_dim=TEXT_WIDTH, cross_attention_input_dim=TEXT_WIDTH,
                global_states_input_dim=TEXT_WIDTH, **PACKED),
    unet("UNet2DModel", PICTURE, 2, attention_head_dim=64,
         **_blocks("DownBlock2D AttnDownBlock2D", "AttnUpBlock2D UpBlock2D")),
    unet("UNet2DConditionModel", LATENT, 2, attention_head_dim=2,
         **_blocks("DownBlock2D CrossAttnDownBlock2D", "CrossAttnUpBlock2D UpBlock2D")),
    unet("ControlNetModel", LATENT, 2, lambda: {"controlnet_cond": torch.randn(1, 3, 4 * SIDE, 4 * SIDE)},
         attention_head_dim=2, conditioning_embedding_out_channels=(4, 8, 16),
         down_block_types=("DownBlock2D", "CrossAttnDownBlock2D")),
    unet("UNet3DConditionModel", (1, 4, 8, 32, 32), 2, attention_head_dim=16, block_out_channels=(32, 64),
         **_blocks("DownBlock3D CrossAttnDownBlock3D", "CrossAttnUpBlock3D UpBlock3D")),
    unet("UNetSpatioTemporalConditionModel", (1, 8, 8, 32, 32), 1, lambda: {"added_time_ids": torch.rand(1, 3)},
         num_attention_heads=2, block_out_channels=(32, 64), **_blocks(
             "DownBlockSpatioTemporal CrossAttnDownBlockSpatioTemporal",
             "CrossAttnUpBlockSpatioTemporal UpBlockSpatioTemporal")),
    autoencoder("AutoencoderKL", PICTURE, 2, **VAE),
    autoencoder("VQModel", PICTURE, 2, **VAE),
    autoencoder("AutoencoderTiny", (1, 3, 192, 192), 2, encoder_block_out_channels=(16,) * 3,
                decoder_block_out_channels=(16,) * 3, num_encoder_blocks=(1,) * 3, num_decoder_blocks=(1,) * 3),
    autoencoder("AutoencoderDC", PICTURE, 2, **{
        f"{part}_{field}": value for part in ("encoder", "decoder") for field, value in {
            "block_types": ("ResBlock", "EfficientViTBlock"), "block_out_channels": (CHANNELS, WIDTH),
            "layers_per_block": (1, 1), "qkv_multiscales": ((), (5,))}.items()}),
    autoencoder("AutoencoderKLCogVideoX", (1, 3, 5, 64, 64), 3, block_out_channels=(16, 16), latent_channels=4,
                temporal_compression_ratio=2, **_blocks("CogVideoXDownBlock3D " * 2, "CogVideoXUpBlock3D " * 2)),
    autoencoder("AutoencoderKLWan", (1, 3, 5, 128, 128), 3, base_dim=8, dim_mult=[1, 1, 2, 2], num_res_blocks=1),
    autoencoder("AutoencoderOobleck", (1, 2, 16384), 2, encoder_hidden_size=16, decoder_channels=16,
                decoder_input_channels=8, downsampling_ratios=[2, 4], channel_multiples=[1, 2]),
]  # fmt: skip
