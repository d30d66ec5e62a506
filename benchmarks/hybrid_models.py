"""Transformers' language models with recurrent layers, unmodified, but narrow and with about one layer of each kind."""

import re
from typing import Any

import torch

VOCABULARY, WIDTH = 256, 128

_COMMON = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "num_hidden_layers": 2, "use_cache": False}
_COMMON |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 2 * WIDTH}
_LAYERS = {"layer_types": ["linear_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": WIDTH}
_DELTA = _ATTENTION | _LAYERS | {"head_dim": 32, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA_EXPERTS = _DELTA | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": WIDTH}
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
_KIMI = {"v_head_dim": 32, "linear_head_dim": 16, "linear_num_heads": 4, "mlp_layer_types": ["dense", "sparse"]}
_MAMBA2 = _ATTENTION | {"mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 64}
_NEMOTRON = {"layers_block_type": ["linear_attention", "full_attention", "moe"], "num_hidden_layers": 3, "head_dim": 32}
_NEMOTRON |= {"mamba_num_heads": 4, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 64, "n_routed_experts": 4}
_ZAMBA = {"layers_block_type": ["linear_attention", "hybrid", "hybrid"], "num_hidden_layers": 3, "mamba_d_state": 8}

HYBRIDS: dict[str, dict[str, Any]] = {
    "Qwen3_5": _DELTA,
    "Qwen3Next": _DELTA_EXPERTS,
    "KimiLinear": _ATTENTION | _LAYERS | _EXPERTS | _LATENT | _KIMI | {"num_local_experts": 4},
    "NemotronH": _ATTENTION | _EXPERTS | _NEMOTRON | {"moe_shared_expert_intermediate_size": WIDTH},
    "FalconH1": _MAMBA2 | {"mamba_d_ssm": 2 * WIDTH},
    "Mamba2": {"num_heads": 4, "n_groups": 1, "state_size": 16, "chunk_size": 64},
    "Jamba": _ATTENTION | {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 8},
    "Qwen3_5Moe": _DELTA_EXPERTS,
    "OlmoHybrid": _DELTA,
    "Bamba": _MAMBA2 | {"attn_layer_indices": [1]},
    "GraniteMoeHybrid": _MAMBA2 | _LAYERS | {"num_local_experts": 4, "shared_intermediate_size": WIDTH},
    "Zamba2": _ZAMBA | {"num_attention_heads": 4, "n_mamba_heads": 4, "chunk_size": 64, "adapter_rank": 8},
    "Zamba": _ATTENTION | _ZAMBA | {"num_key_value_heads": 4},
    "Mamba": {"state_size": 8},
    "FalconMamba": {"state_size": 8},
    "Lfm2": _ATTENTION | {"layer_types": ["conv", "full_attention"]},
    "MiniMax": _ATTENTION | _LAYERS | {"num_local_experts": 4, "block_size": 64},
    "RecurrentGemma": _ATTENTION | {"block_types": ["recurrent", "attention"], "attention_window_size": 256},
    "Rwkv": {},
    "xLSTM": {"num_heads": 4, "mode": "train", "autocast_kernel_dtype": "float32"},
}
"""The changes to each model's default config, by the name of its class without `ForCausalLM`."""
TOKEN_BY_TOKEN = ("Jamba", "Zamba", "Mamba", "FalconMamba", "RecurrentGemma", "Rwkv")
"""Their scan in torch is a loop over the tokens, whose backward takes time with the square of the length."""


def build(name: str, width: int = WIDTH, **changes: Any) -> Any:
    """A wider model has more heads of the same size."""
    import transformers

    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    model = getattr(transformers, f"{name}ForCausalLM")
    config = _COMMON | HYBRIDS[name]
    wider = {key: n * width // WIDTH for key, n in config.items() if re.search("(hidden|ate)_size$|heads$|d_ssm", key)}
    return model(model.config_class(**config | wider | changes))


def length_for(name: str, length: int) -> int:
    return length // 4 if name in TOKEN_BY_TOKEN else length
