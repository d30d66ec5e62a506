"""`generate` and diffusers' pipelines after one line, with their default types of result."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import shardwise
from shardwise import ShardError, ShardTensor
from shardwise.testing._thresholds import thresholds
from tests.compare import split
from tests.helpers.traffic import traffic
from tests.large import large_from, warned
from tests.trainers.jobs import note_splits

pytestmark = pytest.mark.cpu_only

LAYERS, NEW = 2, 7


def language_model(kind="Llama", **options):
    import transformers

    common = {"vocab_size": 20, "eos_token_id": None, "bos_token_id": None, "pad_token_id": 0, **options}
    if kind == "T5":
        sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": LAYERS, "num_heads": 4}
        config = transformers.T5Config(decoder_start_token_id=0, **sizes, **common)
        return transformers.T5ForConditionalGeneration(config).eval()
    sizes = {"hidden_size": 16, "num_hidden_layers": LAYERS, "num_attention_heads": 4, "initializer_range": 0.5}
    if kind != "GPT2":
        sizes |= {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 4}
    return transformers.AutoModelForCausalLM.from_config(
        getattr(transformers, f"{kind}Config")(**sizes, **common)
    ).eval()


def padded_prompt(length=13):
    """The first sample's padding is all that some ranks have of it."""
    ids = torch.randint(1, 20, (2, length))
    ids[0, : 2 * length // 3] = 0
    return ids


def generated(model, ids, new=NEW, **options):
    """The result, and the collectives that each token but the first took."""
    counts = []

    def note(tokens, scores):
        counts.append(seen.count)
        return scores

    torch.manual_seed(1)
    options |= {"max_new_tokens": new, "return_dict_in_generate": True, "output_logits": True}
    with traffic() as seen:
        result = model.generate(input_ids=ids, attention_mask=(ids > 0).long(), logits_processor=[note], **options)
    return result, np.diff(counts).tolist()


def assert_same_text(found, want):
    assert type(found.sequences) is torch.Tensor and torch.equal(found.sequences, want.sequences)
    assert_close(found.logits, want.logits, atol=2e-4, rtol=2e-4)


WAYS = {
    "greedy": ("Llama", {}, {}),
    "sampling": ("Llama", {}, {"do_sample": True, "repetition_penalty": 1.2}),
    "beams": ("Llama", {}, {"num_beams": 2}),
    "static cache": ("Llama", {}, {"cache_implementation": "static"}),
    "Qwen3": ("Qwen3", {}, {}),
    "window": ("Mistral", {"sliding_window": 6}, {}),
    "Gemma3": ("Gemma3Text", {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}, {}),
    "GPT2": ("GPT2", {}, {}),
    "T5": ("T5", {}, {}),
}


@pytest.mark.mesh(3, timeout=300)
@pytest.mark.parametrize("way", WAYS)
def test_a_token_takes_one_collective_a_layer(mesh, way):
    kind, config, options = WAYS[way]
    model, ids = language_model(kind, **config), padded_prompt()
    want, _ = generated(model, ids, **options)
    shardwise.split(model, 1, mesh)
    with large_from(1024 if way == "static cache" else 1 << 20):
        for prompt in (ids, split(ids, mesh, 1, "empty"), split(ids, mesh, 1, "last")):
            found, collectives = generated(model, prompt, **options)
            assert_same_text(found, want)
            assert collectives == [LAYERS] * (NEW - 1)


@pytest.mark.slow
@pytest.mark.mesh(2, timeout=400)
def test_the_steps_that_generate_compiles_take_one_collective_a_layer(mesh):
    """Transformers compiles them by itself for a static cache on a GPU."""
    from transformers import CompileConfig

    model, ids, config = language_model(), padded_prompt(), CompileConfig(backend="aot_eager", mode=None)
    config._compile_all_devices = True
    want, _ = generated(model, ids, cache_implementation="static")
    with large_from(1024):
        shardwise.split(model, 1, mesh)
        found, collectives = generated(model, ids, cache_implementation="static", compile_config=config)
    assert_same_text(found, want)
    assert collectives == [LAYERS] * (NEW - 1) and hasattr(model, "_compiled_call")


OTHER_WAYS = {
    "attention written out": ("Llama", {"attn_implementation": "eager"}, {}),
    "static window": ("Mistral", {"sliding_window": 16}, {"cache_implementation": "static"}),
    "no cache": ("Llama", {}, {"use_cache": False}),
    "chunks": ("Llama", {}, {"prefill_chunk_size": 5}),
    "several tokens a step": ("Llama", {}, {"prompt_lookup_num_tokens": 3}),
}


@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize("way", OTHER_WAYS)
def test_generate_gives_one_processs_text(mesh, way):
    kind, config, options = OTHER_WAYS[way]
    model, ids = language_model(kind, **config), torch.randint(1, 4, (1, 13))
    want, _ = generated(model, ids, **options)
    seen = note_splits(shardwise.split(model, 1, mesh).model.norm)
    with large_from(400), thresholds(STEP_TOKENS=4):
        assert_same_text(generated(model, ids, **options)[0], want)
    assert seen[0] and all(seen) == (way == "no cache")


@pytest.mark.mesh(3, timeout=300)
@pytest.mark.parametrize("length", [1, 13])
def test_the_cache_stays_even_and_is_an_ordinary_shard_tensor(mesh, length):
    model, ids = language_model(), padded_prompt(length)
    want, _ = generated(model, ids, 40)
    with thresholds(SPARE_ROWS=4):
        found, collectives = generated(shardwise.split(model, 1, mesh), ids, 40)
    assert_same_text(found, want)
    assert 0 < sum(count > LAYERS for count in collectives) <= 40 // 6 and max(collectives) == 3 * LAYERS
    for cache in (caches := [found.cache, want.cache]):
        cache.crop(-2)
        cache.reorder_cache(torch.tensor([1, 0]))
    for ours, theirs in zip(*(cache.layers for cache in caches), strict=True):
        assert max(ours.keys.piece_sizes()) <= (length + 39) // 3 + 4
        assert_close(
            [shardwise.full(x) for x in (ours.keys, ours.values)], [theirs.keys, theirs.values], atol=1e-4, rtol=1e-4
        )


@pytest.mark.mesh(2, timeout=300)
def test_ranks_with_different_seeds_sample_the_first_ranks_tokens(mesh):
    model, ids, rank = language_model(), padded_prompt(), mesh.get_local_rank()

    def sampled(seed):
        torch.manual_seed(seed)
        tokens = model.generate(input_ids=ids, attention_mask=(ids > 0).long(), max_new_tokens=NEW, do_sample=True)
        return tokens, torch.rand(2)

    want, next_draw = sampled(1)
    shardwise.split(model, 1, mesh)
    found, draw = sampled(1 + rank)
    assert torch.equal(found, want) and torch.equal(draw, next_draw) == (rank == 0)


def decoded_by_hand(model, ids, run=None):
    """The logits of a loop that calls the model on one token at a time, and the collectives of its last step."""
    result, logits = model(ids), []
    for token in (None, 3, 5):
        token = result.logits[:, -1:].argmax(-1) if token is None else torch.full((len(ids), 1), token)
        with traffic() as seen:
            result = (run or model)(token, cache=result.cache)
        logits.append(result.logits)
    return logits, seen.count


@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize(
    "precision", ["float32", "bfloat16", "autocast", pytest.param("compiled", marks=pytest.mark.slow)]
)
def test_a_loop_of_ones_own_decodes_as_generate_does(mesh, precision):
    model, ids = language_model(), torch.randint(1, 20, (2, 13))
    model = model.bfloat16() if precision == "bfloat16" else model
    is_half = precision in ("bfloat16", "autocast")
    without_gradients = torch.no_grad() if precision == "compiled" else torch.inference_mode()
    with without_gradients, torch.autocast("cpu", enabled=precision == "autocast"):
        want, _ = decoded_by_hand(model, ids)
        shardwise.split(model, 1, mesh)
        run = torch.compile(model, backend="aot_eager") if precision == "compiled" else None
        found, collectives = decoded_by_hand(model, ids, run)
    assert ShardTensor not in map(type, found) and (collectives == LAYERS or precision == "compiled")
    assert_close(found, want, atol=0.25 if is_half else 2e-4, rtol=0)


@pytest.mark.diverges
@pytest.mark.mesh(2, timeout=300)
def test_ranks_that_decode_different_tokens_raise(mesh):
    model = shardwise.split(language_model(), 1, mesh)
    with torch.no_grad():
        cache = model(torch.randint(1, 20, (1, 13))).cache
        with pytest.raises(ShardError, match="different data"):
            model(torch.full((1, 1), mesh.get_local_rank()), cache=cache)
    shardwise.init()


@pytest.mark.mesh(2)
def test_only_a_call_on_one_token_without_gradients_stays_plain(mesh):
    model, token = shardwise.split(lambda *inputs: inputs[0] + 1, 1, mesh), torch.ones(2, 1, dtype=torch.int64)
    assert type(model(token)) is ShardTensor
    with torch.no_grad():
        assert type(model(token)) is type(model(split(token, mesh, 1), torch.ones(2, 1, 1, 9))) is torch.Tensor
        text = torch.ones(2, 1 << 16, dtype=torch.int64)
        others = torch.ones(2, 1 << 17), torch.ones(2, 1 << 19, dtype=torch.uint8), text, split(text, mesh, 1)
        for inputs in ([token.float()], [token.repeat(1, 2)], *([token, other] for other in others)):
            assert type(model(*inputs)) is ShardTensor
        masked = shardwise.split(lambda ids, attention_mask: ids + attention_mask[:, -1:], 1, mesh)
        assert type(masked(token, text)) is type(masked(token, attention_mask=split(text, mesh, 1))) is torch.Tensor


@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize("way", ["no_grad", "inference_mode", "compiled"])
def test_a_decoding_steps_write_reaches_the_callers_split_tokens(mesh, way):
    def step(token, history):
        history[:, 3:4] = token
        return token + history.sum()

    model, token, want = shardwise.split(step, 1, mesh), torch.full((2, 1), 7), torch.arange(12).view(2, 6)
    model = torch.compile(model, backend="aot_eager", fullgraph=True) if way == "compiled" else model
    with torch.inference_mode() if way == "inference_mode" else torch.no_grad():
        history = split(want.clone(), mesh, 1, "ragged")
        assert_close((model(token, history), history.full_tensor()), (step(token, want), want))


@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize("dim", [1, None])
def test_a_later_turn_is_split_as_the_prompt_is(mesh, dim):
    def two_turns(enter):
        options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
        first = model.generate(enter(ids[:, :3]), **options)
        return model.generate(enter(torch.cat([first.sequences, ids], 1)), cache=first.cache, **options)

    model, ids = language_model(), torch.randint(1, 20, (1, 13))
    want = two_turns(torch.clone)
    seen = note_splits(shardwise.split(model, dim, mesh).model.norm)
    assert_same_text(two_turns(lambda x: split(x, mesh, 1, "ragged")), want)
    assert seen == [True, False] * 2


@pytest.mark.slow
@pytest.mark.mesh(2, timeout=400)
@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_model_without_a_dim_keeps_the_callers_prompt_split(mesh, in_place):
    model, ids = language_model(), torch.randint(1, 20, (1, 13))
    options = {"max_new_tokens": 2, "return_dict_in_generate": True}
    want = model.generate(ids, **options)
    shardwise.split(model, None, mesh)
    if in_place:
        model.compile(backend="aot_eager")
    else:
        model.forward = torch.compile(model.forward, backend="aot_eager")
    found = model.generate(split(ids, mesh, 1, "ragged"), **options)
    assert torch.equal(found.sequences, want.sequences) and type(found.cache.layers[0].keys) is ShardTensor


@pytest.mark.slow
@pytest.mark.mesh((2, 2), timeout=300)
@pytest.mark.parametrize("dim", [(0, 1), (None, 1), {"input_ids": (1, 1)}], ids=str)
def test_generate_on_two_mesh_dims(mesh, dim):
    model, ids = language_model(), padded_prompt()
    want, _ = generated(model, ids, do_sample=True)
    found, _ = generated(shardwise.split(model, dim, mesh), ids, do_sample=True)
    assert_same_text(found, want)
    assert type(found.cache.layers[0].keys) is ShardTensor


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
