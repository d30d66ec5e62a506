"""Fine-tune a pretrained language model on a long text with TRL, with each sequence split over the ranks.

    pip install "shardwise[trl]"
    torchrun --standalone --nproc-per-node 2 finetune.py [MODEL] [--text FILE] [--tokens N] [--ranks N] [--fsdp]

The default text is the language reference that comes with Python. With --ranks, that many ranks share a sequence, and
the job is data-parallel over the rest. Each layer is checkpointed and its input offloaded to the host, MLPs and norms
run in tiles, and TRL computes the loss in chunks, so that the logits never exist at once.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig

import shardwise
from shardwise.integrations.trl import SplitSFTTrainer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
parser.add_argument("--text", type=Path)
parser.add_argument("--tokens", type=int, default=2048, help="of one sequence")
parser.add_argument("--tile", type=int, default=16384, help="the most tokens that an MLP or a norm takes at a time")
parser.add_argument("--steps", type=int, default=5)
parser.add_argument("--ranks", type=int, help="that share a sequence; by default all")
parser.add_argument("--fsdp", action="store_true", help="on GPUs, shard the weights and the optimizer, on the host")
parser.add_argument("--output", default="finetuned")
args = parser.parse_args()

on_gpu = torch.cuda.is_available()
settings = SFTConfig(
    args.output,
    max_steps=args.steps,
    max_length=None,
    per_device_train_batch_size=1,
    learning_rate=2e-5,
    activation_checkpointing=True,
    # A CPU-only build of torch cannot offload, since Transformers asks it for pinned memory.
    activation_checkpointing_kwargs={"use_reentrant": False, "offload": torch.backends.cuda.is_built()},
    fsdp=args.fsdp,
    fsdp_config={"cpu_offload": True} if args.fsdp else None,
    bf16=on_gpu,
    use_cpu=not on_gpu,
    logging_steps=1,
    save_strategy="no",
)
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
for name, module in model.named_modules():
    if name.endswith(("mlp", "layernorm", ".norm")):  # each of these treats every token alone
        shardwise.tile(module, dim=1, size=args.tile)

text = args.text.read_text(encoding="utf-8-sig") if args.text else "\n".join(topics.values())
ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
sequences = Dataset.from_dict({"input_ids": [part.tolist() for part in ids.split(args.tokens) if len(part) > 1]})

trainer = SplitSFTTrainer(model, settings, train_dataset=sequences, processing_class=tokenizer, ranks=args.ranks)
loss = trainer.train().training_loss
trainer.save_model()  # an ordinary folder for from_pretrained

prompt = ids[None, : args.tokens].to(settings.device)
tokens = model.eval().generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=12, do_sample=False)
if trainer.is_world_process_zero():
    print(f"loss {loss:.4f}")
    print(f"The text goes on: {tokenizer.decode(tokens[0, prompt.shape[1] :])!r}")
