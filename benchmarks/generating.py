"""What a token of `generate` costs: collectives, the host's time to one process's, and how even the KV cache stays.

One process is the last of several ranks on torch's fake process group, so no time is spent waiting for a peer. The
model is tiny, so that nearly all of its time is the host's.
"""

import time
from typing import Any, NamedTuple

import torch

import shardwise
from tests.helpers.counting import among_fake_ranks
from tests.helpers.traffic import traffic

from .harness import Ratio, print_table, timing_pool, verdict

LAYERS, RANKS, PROMPT = 4, 4, 512
MOST_COLLECTIVES, MOST_TIME = 6, 3


class Case(NamedTuple):
    family: str
    config: dict[str, Any]
    options: dict[str, Any]
    """Those of `generate`."""
    padded: bool = False


CASES = {
    "Llama": Case("Llama", {}, {}),
    "Llama, sampling a padded batch": Case("Llama", {}, {"do_sample": True}, padded=True),
    "Llama, 2 beams": Case("Llama", {}, {"num_beams": 2}),
    "Llama, static cache": Case("Llama", {}, {"cache_implementation": "static", "max_cache_len": 8192}),
    "Mistral, window of 256": Case("Mistral", {"sliding_window": 256}, {}),
}


def build(case: Case) -> Any:
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": LAYERS}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 8192}
    config = getattr(transformers, f"{case.family}Config")(eos_token_id=None, pad_token_id=0, **sizes, **case.config)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def generate(model: Any, case: Case, prompt: int, tokens: int, clock: Any) -> tuple[float, Any]:
    """Return how far `clock` goes for each token after the first, and the cache."""
    ids, readings = torch.randint(1, 256, (1 + case.padded, prompt)), []
    ids[0, : 7 * case.padded] = 0

    def read_clock(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        readings.append(clock())
        return scores

    options = {"max_new_tokens": tokens, "logits_processor": [read_clock], "return_dict_in_generate": True}
    result = model.generate(ids, attention_mask=(ids > 0).long(), **options, **case.options)
    return (readings[-1] - readings[0]) / (tokens - 1), result.cache


def measure(name: str, rounds: int, tokens: int) -> tuple[float, list[float], float]:
    """Return the collectives a token, each round's ratio of times, and the largest piece of the cache to the mean."""
    case, ratios = CASES[name], []
    with among_fake_ranks(RANKS - 1, RANKS) as mesh:
        models = build(case), shardwise.split(build(case), 1, mesh)
        with traffic() as seen:
            collectives, cache = generate(models[1], case, PROMPT, tokens, lambda: seen.count)
        for number in range(1 + rounds):  # each has lengths that no earlier one had, as a real generation does
            plain, split = (
                generate(model, case, PROMPT - 20 * (number + 1), 17, time.thread_time)[0] for model in models
            )
            ratios.append(split / plain)
        sizes = cache.layers[0].keys.piece_sizes()
    return collectives, ratios[1:], max(sizes) * RANKS / sum(sizes)


def main(quick: bool = False) -> None:
    rounds, tokens = (1, 8) if quick else (7, 512)
    rows = []
    with timing_pool(1, "cpu") as alone:
        for name in list(CASES)[: 1 if quick else None]:
            ((collectives, ratios, balance),) = alone.run(measure, name, rounds, tokens)
            ratio = Ratio.of(ratios)
            targets = verdict(collectives, MOST_COLLECTIVES), verdict(ratio, MOST_TIME)
            rows.append([name, f"{collectives:.2f}", targets[0], ratio, targets[1], f"{balance:.2f}"])
    print_table(
        f"A token of generate: {LAYERS} layers, {RANKS} fake ranks, {tokens} tokens after a prompt of {PROMPT}",
        ["Model", "Collectives", "Target", "Host time to one process's", "Target", "Largest cache to the mean"],
        rows,
    )
