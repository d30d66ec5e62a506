"""The experts of Transformers' mixtures. Each rank routes its own tokens, so none are sorted across ranks or sent."""

from typing import Any

from torch.nn.utils.parametrize import is_parametrized

from shardwise._api.kernels.call import KernelCall
from shardwise._api.kernels.rules import KernelRule
from shardwise._api.kernels.table import register_handler

_KINDS = "auto", "batched_mm", "grouped_mm", "deepgemm_bf16", "sonicmoe"
_BY_TOKEN = KernelRule("hidden_states: n _, top_k_index: n _, top_k_weights: n _ -> n _")


@register_handler(
    " ".join(f"transformers.integrations.moe:{kind}_experts_forward" for kind in _KINDS),
    "self hidden_states top_k_index top_k_weights",
)
def _experts(call: KernelCall) -> Any:
    """Experts that are split themselves run op by op. So do those with PEFT's LoRA, which is no weight of theirs."""
    experts = call["self"]
    if is_parametrized(experts) or any(hasattr(weight, "placements") for weight in experts.parameters()):
        return NotImplemented
    return call.run_with_rule(_BY_TOKEN)
