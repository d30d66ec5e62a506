"""Architectures from Hugging Face Transformers. Each is its library's default config, made narrow and shallow."""

import dataclasses
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import hybrid_models
from tests.models.zoo.architecture import (
    CTC_TOLERANCE,
    LENGTH,
    PATCH,
    RECURRENT,
    SAFE_BATCH,
    SIDE,
    TOLERANCE,
    WIDTH,
    Architecture,
    Inputs,
)

LIBRARY = "transformers.models.llama.modeling_llama"
VOCABULARY, WINDOW, PADDING, IGNORED = 256, 256, 200, -100
PAD, END, IMAGE, VIDEO, IMAGE_START, IMAGE_END, FIRST_WORD = range(1, 8)
PATCHES = (SIDE // PATCH) ** 2

SIZES = {
    "hidden_size|n_embd|d_model|dim|embed_dim|embedding_size|(decoder|out|encoder)_hidden_size|projection_dim": WIDTH,
    r"\w*intermediate_size\w*|\w*ffn_dim|d_ff|d_inner|hidden_dim|mlp_dim": 2 * WIDTH,
    r"num_(hidden_)?layers|n_layers?|depth|encoder_(num_hidden_)?layers": 2,
    r"\w*decoder_\w*layers|pred_num_hidden_layers": 1,
    r"\w*attention_heads|\w*key_value_heads|n_heads?|num_heads": 2,
    "head_dim|d_kv|d_head": WIDTH // 2,
    "num_(local_)?experts|n_routed_experts": 4,
    r"max_\w*position_embeddings|n_positions|n_ctx|max_seq_len|context_length": LENGTH + 2,
    "max_source_positions": LENGTH,
    "sliding_window|attention_chunk_size|attention_window_size": WINDOW,
    "(decoder_)?vocab_size": VOCABULARY,
    "image_size|crop_size": SIDE,
    "patch_size": PATCH,
    "(image|audio)_token_(id|index)": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id|boi_token_index": IMAGE_START,
    "vision_end_token_id|eoi_token_index": IMAGE_END,
    "pad_token_id": PAD,
    r"\w+_token_id": END,
}
"""The value for each positive integer field of a config, by the first pattern that matches its name."""
RANDOM = r"\w*(dropout|pdrop|layerdrop|drop_path|jitter)\w*"


def small_config(default: Any, changes: dict[str, Any]) -> Any:
    """A small config of the class of `default`. A dict among `changes` holds the changes to that sub-config."""
    from transformers import AutoConfig

    if "model_type" in changes:
        default = AutoConfig.for_model(changes["model_type"])
    known = {field.name: getattr(default, field.name, None) for field in dataclasses.fields(default)}
    values: dict[str, Any] = {"use_cache": False} if "use_cache" in known else {}
    for name, value in known.items():
        if type(value) is float and re.fullmatch(RANDOM, name):
            values[name] = 0.0
        elif type(value) is int and value > 0:
            values[name] = next((size for names, size in SIZES.items() if re.fullmatch(names, name)), None)
    if known.get("num_key_value_heads", 0) and "num_attention_heads" in known:
        values |= {"num_attention_heads": 4} | ({"head_dim": WIDTH // 4} if "head_dim" in known else {})
        values["num_key_value_heads"] = 2 if default.num_key_value_heads < default.num_attention_heads else 4
    if "num_experts_per_tok" in known:
        values["num_experts_per_tok"] = min(2, default.num_experts_per_tok or 2)
    values = {name: value for name, value in values.items() if value is not None} | changes
    for name in default.sub_configs:
        if getattr(default, name, None) is not None:
            values[name] = small_config(getattr(default, name), changes.get(name, {}))
    values.pop("model_type", None)
    return type(default)(**values)


def _build(name: str, changes: dict[str, Any]) -> nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    model = getattr(transformers, name)
    return model(small_config(model.config_class(), changes))


def _models(kind: str, inputs: Callable[[], Inputs], dim: Any, head: str = "") -> Callable[..., Architecture]:
    """A function that describes one model with these inputs, given its class's name and changes to its config."""

    def describe(name: str, training: bool = True, **changes: Any) -> Architecture:
        build = partial(_build, name + head, changes)
        short = re.sub("(For[A-Z].*|LMHeadModel|Model)$", "", name)
        tolerance = CTC_TOLERANCE if (name + head).endswith("ForCTC") else TOLERANCE
        return Architecture(short, kind, LIBRARY, build, inputs, dim, training, tolerance)

    return describe


def _words(*shape: int) -> Tensor:
    return torch.randint(FIRST_WORD, VOCABULARY, shape)


def _mask(length: int, padding: int = PADDING) -> Tensor:
    return (torch.arange(length) < length - padding).long()[None]


def _text(length: int = LENGTH, batch: int = 2) -> Inputs:
    """The first text of the batch is padded."""
    mask, words = torch.cat([_mask(length), _mask(length, 0)])[:batch], _words(batch, length)
    labels = words.where(mask == 1, IGNORED)
    return {"input_ids": words.where(mask == 1, PAD), "attention_mask": mask, "labels": labels}


def _masked_text() -> Inputs:
    text = _text()
    return text | {"labels": _words(2, LENGTH).where((torch.rand(2, LENGTH) < 0.15) & (text["labels"] > 0), IGNORED)}


def _text_without_mask() -> Inputs:
    return {name: x for name, x in _masked_text().items() if name != "attention_mask"}


def _image(side: int = SIDE, batch: int = 1) -> Inputs:
    return {"pixel_values": torch.randn(batch, 3, side, side)}


def _labelled_image(side: int = SIDE, batch: int = 1) -> Inputs:
    return _image(side, batch) | {"labels": torch.ones(batch, dtype=torch.int64)}


def _segmented_image(batch: int = 1) -> Inputs:
    return _image(512, batch) | {"labels": torch.randint(2, (batch, 512, 512))}


def _video() -> Inputs:
    return {"pixel_values": torch.randn(1, 8, 3, SIDE // 2, SIDE // 2), "labels": torch.ones(1, dtype=torch.int64)}


def _transcribed(name: str, *shape: int, time: int = 1) -> Inputs:
    return {name: torch.randn(1, *shape), "attention_mask": _mask(shape[time - 1]), "labels": _words(1, 128)}


def _captioned_image() -> Inputs:
    return _image() | {"input_ids": _words(2, 16), "attention_mask": torch.cat([_mask(16, 0), _mask(16, 5)])}


def _prompt(places: int, types: str = "", /, **media: Any) -> Inputs:
    """A text with so many places for an image or a sound. `types` names the argument that marks those places."""
    text = _text(max(LENGTH, places + 2 * PADDING), batch=1)
    text["input_ids"][0, 8 : 10 + places] = torch.tensor([IMAGE_START, *[IMAGE] * places, IMAGE_END])
    text["labels"][0, : 10 + places] = IGNORED
    return text | media | ({types: (text["input_ids"] == IMAGE).long()} if types else {})


def _prompt_with_patches() -> Inputs:
    patches, grid = torch.randn(PATCHES, 3 * 2 * PATCH**2), torch.tensor([[1, SIDE // PATCH, SIDE // PATCH]])
    return _prompt(PATCHES // 4, "mm_token_type_ids", pixel_values=patches, image_grid_thw=grid)


def _prompt_with_sound() -> Inputs:
    sound = {"input_features": torch.randn(1, 128, 2 * LENGTH), "feature_attention_mask": _mask(2 * LENGTH)}
    return _prompt((2 * LENGTH - PADDING) // 4, **sound)


def _multimodal(name: str, inputs: Callable[[], Inputs], dims: dict[str, int], **changes: Any) -> Architecture:
    text = dict.fromkeys(("input_ids", "attention_mask", "labels"), 1)
    return _models("Multimodal", inputs, text | dims, "ForConditionalGeneration")(name, **changes)


causal = _models("Causal language", _text, 1, "ForCausalLM")
experts = _models("Mixtures of experts", _text, 1, "ForCausalLM")
masked = _models("Masked language", _masked_text, 1, "ForMaskedLM")
seq2seq = _models("Encoder-decoder", partial(_text, batch=1), 1, "ForConditionalGeneration")
recurrent = _models(RECURRENT, _text, 1, "ForCausalLM")
classifier = _models("Vision", _labelled_image, 2, "ForImageClassification")
pyramid = _models("Vision", partial(_labelled_image, 512), 2, "ForImageClassification")
vision = _models("Vision", _image, 2)
segmenter = _models("Vision", _segmented_image, {"pixel_values": 2, "labels": 1}, "ForSemanticSegmentation")
video = _models("Video", _video, 1, "ForVideoClassification")
ctc = _models("Audio", partial(_transcribed, "input_values", 20 * LENGTH + 40), 1, "ForCTC")
codec = _models("Audio", lambda: {"input_values": torch.randn(1, 1, 16 * LENGTH)}, 2)
contrastive = _models("Multimodal", _captioned_image, {"pixel_values": 2})


def _speech(name: str, *shape: int, time: int = 1, argument: str = "input_features", **changes: Any) -> Architecture:
    inputs = partial(_transcribed, argument, *shape, time=time)
    return _models("Audio", inputs, {argument: time, "attention_mask": 1})(name, **changes)


SLIDING_THEN_FULL = {"layer_types": ["sliding_attention", "full_attention"]}
T5 = {"decoder_start_token_id": 0}
LATENT = {"kv_lora_rank": 64, "q_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}
WAVEFORM = {"conv_dim": [64] * 3, "conv_stride": [5, 2, 2], "conv_kernel": [10, 3, 3], "vocab_size": VOCABULARY}
STAGES = {"depths": [1] * 4, "hidden_sizes": [32, 64, 96, 128]}
RESNET = STAGES | {"model_type": "resnet", "embedding_size": 16, "out_indices": [1, 2, 3, 4]}
NECK = {"neck_hidden_sizes": [16, 32], "reassemble_factors": [2, 1], "fusion_hidden_size": 16}
SWIN = {"patch_size": 4, "embed_dim": 32, "depths": [2, 2], "num_heads": [2, 4], "window_size": 8}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}
QWEN_DIMS = {"pixel_values": 0, "mm_token_type_ids": 1}
TYPED_DIMS = {"pixel_values": 2, "token_type_ids": 1}

ARCHITECTURES = [
    *map(causal, ["Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Phi", "Phi3", "GPTNeoX", "GPTBigCode"]),
    *map(causal, ["Bloom", "Mpt", "Starcoder2", "StableLm", "Olmo2", "Granite", "Glm4", "XGLM", "BioGpt"]),
    causal("OPT", word_embed_proj_dim=WIDTH),
    causal("Falcon", alibi=True, multi_query=False, parallel_attn=False),
    causal("GPTJ", rotary_dim=16),
    causal("CodeGen", rotary_dim=16, n_head=4),
    causal("GPTNeo", attention_types=[[["global", "local"], 1]]),
    causal("Cohere2", **SLIDING_THEN_FULL),
    causal("SmolLM3", no_rope_layer_interval=2),
    _models("Causal language", _text, 1)("GPT2LMHeadModel"),
    _models("Causal language", _text, 1)("XLNetLMHeadModel", mem_len=None),
    *map(experts, ["Mixtral", "Qwen2Moe", "Qwen3Moe", "Olmoe", "GraniteMoe", "Glm4Moe", "GptOss"]),
    experts("DeepseekV3", n_group=2, topk_group=1, first_k_dense_replace=1, **LATENT),
    experts("Llama4", no_rope_layer_interval=2),
    experts("Phimoe", training=False),
    _models("Mixtures of experts", partial(_text, batch=1), 1)(
        "SwitchTransformersForConditionalGeneration", num_sparse_encoder_layers=1, expert_capacity=LENGTH // 3, **T5
    ),
    *map(masked, ["Bert", "Roberta", "DistilBert", "Albert", "Electra", "ModernBert", "MPNet", "RoFormer"]),
    *map(masked, ["BigBird", "LayoutLM"]),
    masked("ConvBert", num_attention_heads=4),
    masked("DebertaV2", relative_attention=True, position_buckets=256, pos_att_type=["p2c", "c2p"]),
    masked("Esm", vocab_size=VOCABULARY, pad_token_id=PAD, position_embedding_type="rotary"),
    masked("Longformer", attention_window=WINDOW),
    _models("Masked language", _text_without_mask, 1)("FNetForMaskedLM"),
    *map(seq2seq, ["Bart", "MBart", "Pegasus", "PegasusX", "M2M100"]),
    seq2seq("T5", **T5),
    seq2seq("UMT5", **T5),
    seq2seq("LongT5", encoder_attention_type="transient-global", **T5),
    seq2seq("LED", attention_window=WINDOW),
    seq2seq("T5Gemma", decoder={"num_hidden_layers": 1}),
    *map(classifier, ["ViT", "Dinov2"]),
    classifier("Beit", use_relative_position_bias=True),
    pyramid("Swinv2", image_size=512, **SWIN),
    pyramid("ConvNextV2", patch_size=4, **STAGES),
    _models("Vision", partial(_labelled_image, 256, SAFE_BATCH), 2)(
        "CvtForImageClassification", depth=[1, 2, 3], embed_dim=[64] * 3, num_heads=[1] * 3, drop_path_rate=[0.0] * 3
    ),
    pyramid("MobileViT", patch_size=2, hidden_sizes=[32, 48, 64], neck_hidden_sizes=[8, 8, 16, 24, 32, 48, 64]),
    vision("DINOv3ViTModel", training=False, num_register_tokens=4),
    _models("Vision", partial(_image, batch=4), 2)("ViTMAEForPreTraining"),  # its encoder sees a quarter of the patches
    vision("SamVisionModel", global_attn_indexes=[1], output_channels=32),
    vision("YolosForObjectDetection", image_size=[SIDE, SIDE]),
    vision("DetrForObjectDetection", backbone_config=RESNET | {"out_indices": [2]}),
    vision("DPTForSemanticSegmentation", use_auxiliary_head=False, backbone_out_indices=[0, 1], **NECK),
    vision("DepthAnythingForDepthEstimation", backbone_config={"out_indices": [1, 2], "reshape_hidden_states": False},
           reassemble_hidden_size=WIDTH, head_hidden_size=8, **NECK),
    _models("Vision", partial(_image, 96), 2)(
        "Swin2SRForImageSuperResolution", image_size=96, patch_size=1, embed_dim=32, depths=[2], num_heads=[2]
    ),
    segmenter("Segformer", num_attention_heads=[1, 2, 2, 2], decoder_hidden_size=32, **STAGES),
    _models("Vision", partial(_segmented_image, 2), {"pixel_values": 2, "labels": 1})(
        "UperNetForSemanticSegmentation", backbone_config=RESNET, hidden_size=16, use_auxiliary_head=False
    ),
    video("VideoMAE", image_size=SIDE // 2, num_frames=8),
    video("Timesformer", image_size=SIDE // 2),
    video("Vivit", image_size=SIDE // 2, num_frames=8, tubelet_size=[2, PATCH, PATCH]),
    _models("Video", lambda: {"pixel_values_videos": _video()["pixel_values"]}, 1)(
        "VJEPA2ForVideoClassification", crop_size=SIDE // 2, frames_per_clip=8, num_pooler_layers=1
    ),
    *(ctc(name, **WAVEFORM) for name in ["Wav2Vec2", "Hubert", "WavLM", "Wav2Vec2Conformer"]),
    _speech("Wav2Vec2BertForCTC", LENGTH // 2, 160, vocab_size=VOCABULARY, hidden_size=2 * WIDTH,
            num_attention_heads=8, num_hidden_layers=1),
    _speech("ParakeetForCTC", 8 * LENGTH, 80, encoder_config={"subsampling_conv_channels": 8}, pad_token_id=PAD),
    _speech("WhisperForConditionalGeneration", 80, 2 * LENGTH, time=2),
    _speech("Speech2TextForConditionalGeneration", 4 * LENGTH, 80, conv_channels=WIDTH),
    _speech("MoonshineForConditionalGeneration", 386 * LENGTH, argument="input_values", pad_token_id=PAD),
    _models("Audio", lambda: {"input_values": torch.randn(1, 1024, 128)}, 1)(
        "ASTForAudioClassification", time_stride=6, frequency_stride=6
    ),
    codec("DacModel", encoder_hidden_size=16, decoder_hidden_size=64, downsampling_ratios=[2, 4], n_codebooks=2,
          codebook_size=VOCABULARY),
    codec("MimiModel", num_filters=16, upsampling_ratios=[4, 4], upsample_groups=WIDTH, codebook_size=VOCABULARY,
          codebook_dim=32, vector_quantization_hidden_dimension=32, num_quantizers=2),
    contrastive("CLIPModel"),
    contrastive("SiglipModel"),
    _models("Multimodal", lambda: _image() | _text(PADDING + 32, batch=1), {"pixel_values": 2})(
        "BlipForConditionalGeneration"
    ),
    _multimodal("Llava", lambda: _prompt(PATCHES, **_image()), {"pixel_values": 2}),
    _multimodal("PaliGemma", lambda: _prompt(PATCHES, "token_type_ids", **_image()), TYPED_DIMS),
    _multimodal("Gemma3", lambda: _prompt(256, "token_type_ids", **_image()), TYPED_DIMS,
                text_config=SLIDING_THEN_FULL),
    _multimodal("Idefics3", lambda: _prompt(PATCHES // 4, pixel_values=torch.randn(1, 1, 3, SIDE, SIDE)),
                {"pixel_values": 3}),
    _multimodal("Qwen2VL", _prompt_with_patches, QWEN_DIMS, text_config=MROPE),
    _multimodal("Qwen2_5_VL", _prompt_with_patches, QWEN_DIMS, text_config=MROPE,
                vision_config={"fullatt_block_indexes": [1], "window_size": 8 * PATCH}),
    _multimodal("Qwen3VL", _prompt_with_patches, QWEN_DIMS, text_config=MROPE,
                vision_config={"deepstack_visual_indexes": [0]}),
    _multimodal("Qwen2Audio", _prompt_with_sound, {"input_features": 2, "feature_attention_mask": 1}),
    recurrent("Mamba2", num_heads=4, n_groups=1, state_size=16, chunk_size=64),
    recurrent("RecurrentGemma", block_types=["recurrent", "attention"]),
    recurrent("Qwen3Next", layer_types=["linear_attention", "full_attention"], linear_key_head_dim=32,
              linear_value_head_dim=32, linear_num_key_heads=2, linear_num_value_heads=4),
    _models(RECURRENT, lambda: {"input_values": torch.randn(1, 1, 16 * LENGTH)}, 2)(
        "EncodecModel", num_filters=8, upsampling_ratios=[8, 8], codebook_size=VOCABULARY, target_bandwidths=[6.0]
    ),
]  # fmt: skip

HYBRIDS = [
    Architecture(
        name,
        RECURRENT,
        LIBRARY,
        partial(hybrid_models.build, name),
        partial(_text, hybrid_models.length_for(name, LENGTH)),
        1,
    )
    for name in hybrid_models.HYBRIDS
    if name not in {one.name for one in ARCHITECTURES}
]
"""All were looked at, so none of them is held out."""
