"""`generate` and diffusers' pipelines after one line, with their default types of result."""

import numpy as np
import pytest
import torch

import shardwise
from tests.large import large_from, warned
from tests.trainers.jobs import note_splits

pytestmark = pytest.mark.cpu_only


@pytest.mark.mesh(2)
@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"num_beams": 2}], ids=str)
def test_generate_gives_plain_tokens(mesh, options):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=20, initializer_range=0.5, eos_token_id=None, **sizes)).eval()
    ids = torch.randint(1, 20, (2, 13))
    ids[0, :4] = 0

    def generated():
        torch.manual_seed(1)
        return model.generate(
            input_ids=ids, attention_mask=(ids > 0).long(), max_new_tokens=5, pad_token_id=0, **options
        )

    want = generated()
    seen = note_splits(shardwise.split(model, 1, mesh).model.norm)
    found = generated()
    assert type(found) is torch.Tensor and torch.equal(found, want) and seen[0]


def image_pipeline():
    from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel

    small = {"block_out_channels": (8, 8), "norm_num_groups": 2, "layers_per_block": 1}
    unet = UNet2DConditionModel(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
        **small,
    )
    vae = AutoencoderKL(down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **small)
    scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
    pipeline = StableDiffusionPipeline(vae, None, None, unet, scheduler, None, None, requires_safety_checker=False)
    return pipeline, (unet.conv_out, vae.decoder.conv_out), {"height": 24, "width": 16}


def video_pipeline():
    from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel

    vae = AutoencoderKLWan(base_dim=3, z_dim=16, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16}
    transformer = WanTransformer3DModel(num_layers=1, rope_max_seq_len=32, **sizes)
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    pipeline = WanPipeline(tokenizer=None, text_encoder=None, transformer=transformer, vae=vae, scheduler=scheduler)
    return pipeline, (transformer.proj_out, vae.decoder.conv_out), {"height": 48, "width": 16, "num_frames": 5}


@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize("build", [image_pipeline, pytest.param(video_pipeline, marks=pytest.mark.slow)])
def test_a_pipeline_gives_one_processs_pictures(mesh, build):
    pipeline, layers, options = build()
    pipeline.set_progress_bar_config(disable=True)
    options |= {"prompt_embeds": torch.randn(1, 5, 8), "negative_prompt_embeds": torch.randn(1, 5, 8)}

    def pictures():
        return pipeline(num_inference_steps=3, generator=torch.Generator().manual_seed(1), **options)[0][0]

    want = pictures()
    assert shardwise.split(pipeline, -2, mesh) is pipeline
    seen = list(map(note_splits, layers))
    with large_from(1024), warned() as warnings:
        found = pictures()
    assert not [warning.message for warning in warnings]
    assert type(found) is type(want) and all(map(all, seen))
    np.testing.assert_allclose(np.array(found, float), np.array(want, float), atol=1e-4 if np.max(want) <= 1 else 1)
