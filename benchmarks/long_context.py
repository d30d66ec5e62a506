"""The longest sequence on which Llama-3.1-8B trains, by `shardwise.plan`. Nothing is computed or downloaded.

    python -m benchmarks.long_context [--ranks 8 32] [--setups tiled] [--memory 80e9] [--tokens N] [--all-layers]

The step is that of examples/recipes/finetune.py: TRL's chunked head, a checkpoint for each layer, and AdamW, here in
bfloat16 under FSDP2. Each setup adds one thing to the one before. All but the last have one document in a sequence.
"""

import argparse
from contextlib import nullcontext
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, LlamaConfig
from trl.trainer.utils import add_fused_lm_head

import shardwise

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
LAYERS = 32
SETUPS = {"checkpointed": 50_000, "offloaded": 250_000, "tiled": 550_000, "packed": 250_000}
"""With the tokens on each rank at which the search starts."""
STATE_BYTES = 6e9
"""About the peak without tokens, for the search's first step."""
HEAD_TOKENS = 16384
"""The tokens in one chunk of TRL's loss. Its own 4,096 take less memory, but much longer to plan."""
TILE = 16384
ROUNDED_TO = 100_000


def planned(setup, tokens, ranks, layers):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            LlamaConfig(num_hidden_layers=layers, **LLAMA_8B), dtype=torch.bfloat16
        ).train()
    offloads = setup != "checkpointed"
    model.activation_checkpointing_enable(offload=offloads)
    add_fused_lm_head(model, outputs=("log_probs", "entropy", "is_top1"))
    for name, module in model.named_modules():
        if setup in ("tiled", "packed") and name.endswith(("mlp", "norm")):
            shardwise.tile(module, 1, TILE)
    optimizer = torch.optim.AdamW(shardwise.split(model, 1).parameters())

    def step(ids):
        model(input_ids=ids, labels=ids, fused_lm_head=True).loss.backward()
        optimizer.step()

    ids = torch.empty(1, tokens, dtype=torch.int64, device="meta")
    # Transformers reads the positions to tell whether documents are packed. A plan has no values, so it is told.
    one_document = patch("transformers.masking_utils.find_packed_sequence_indices", return_value=None)
    chunks = patch("trl.kernels.chunked_logprob.TOKEN_CHUNK_SIZE", HEAD_TOKENS)
    with chunks, nullcontext() if setup == "packed" else one_document:
        return shardwise.plan(step, ids, dim=1, ranks=ranks, fsdp=ranks, fsdp_offload=offloads)


def measured(setup, tokens, ranks, all_layers):
    """A rank's bytes on the device and on the host, and a plan.

    All layers are alike, so by default plans of 2 and of 3 layers say what each further one adds.
    """
    if all_layers:
        found = planned(setup, tokens, ranks, LAYERS)
        return found.peak, found.host, found
    two, three = (planned(setup, tokens, ranks, layers) for layers in (2, 3))
    more = LAYERS - 2
    return two.peak + more * max(three.peak - two.peak, 0), two.host + more * (three.host - two.host), three


def longest(setup, ranks, memory, all_layers):
    """The peak grows almost along a straight line, so the secant method finds where it meets `memory`."""
    tokens, before, found = ranks * SETUPS[setup], (0, STATE_BYTES), {}
    while tokens not in found:
        found[tokens] = peak, *_ = measured(setup, tokens, ranks, all_layers)
        slope, before = (peak - before[1]) / (tokens - before[0]), (tokens, peak)
        tokens = int(tokens + (memory - peak) / slope) // ROUNDED_TO * ROUNDED_TO
    tokens = max(length for length, (peak, *_) in found.items() if peak <= memory)
    return tokens, *found[tokens]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--memory", type=float, default=80e9, help="of one device, in bytes")
    parser.add_argument("--tokens", type=int, help="plan this length, and do not search")
    parser.add_argument("--all-layers", action="store_true", help="plan each of the 32 layers, which takes minutes")
    args = parser.parse_args()
    for setup in args.setups:
        for ranks in args.ranks:
            if tokens := args.tokens:
                peak, host, found = measured(setup, tokens, ranks, args.all_layers)
            else:
                tokens, peak, host, found = longest(setup, ranks, args.memory, args.all_layers)
            sizes = f"{peak / 1e9:.1f} GB on the device and {host / 1e9:.1f} GB on the host"
            print(f"{setup}, {ranks} ranks: {tokens:,} tokens. A rank has {sizes}.\n\n{found}\n", flush=True)


if __name__ == "__main__":
    main()
