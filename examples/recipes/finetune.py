"""Fine-tune a pretrained language model on a long text, with each sequence split over the ranks.

    pip install "shardwise[transformers]"
    torchrun --standalone --nproc-per-node 2 finetune.py [MODEL] [--text FILE] [--tokens N] [--ranks N]

The default text is the language reference that comes with Python. With --ranks, that many ranks share a sequence, and
the job is data-parallel over the rest.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from shardwise.integrations.transformers import SplitTrainer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
parser.add_argument("--text", type=Path)
parser.add_argument("--tokens", type=int, default=2048, help="of one sequence")
parser.add_argument("--steps", type=int, default=5)
parser.add_argument("--ranks", type=int, help="that share a sequence; by default all")
parser.add_argument("--output", default="finetuned")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
text = args.text.read_text() if args.text else "\n".join(topics.values())
ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
sequences = [{"input_ids": part, "labels": part} for part in ids.split(args.tokens) if len(part) > 1]

on_gpu = torch.cuda.is_available()
settings = TrainingArguments(
    args.output,
    max_steps=args.steps,
    per_device_train_batch_size=1,
    learning_rate=2e-5,
    gradient_checkpointing=True,
    bf16=on_gpu,
    use_cpu=not on_gpu,
    logging_steps=1,
    save_strategy="no",
)
trainer = SplitTrainer(model, settings, train_dataset=sequences, processing_class=tokenizer, ranks=args.ranks)
loss = trainer.train().training_loss
trainer.save_model()  # an ordinary folder for from_pretrained

prompt = ids[None, : args.tokens].to(model.device)
tokens = model.eval().generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=12, do_sample=False)
if trainer.is_world_process_zero():
    print(f"loss {loss:.4f}")
    print(f"The text goes on: {tokenizer.decode(tokens[0, prompt.shape[1] :])!r}")
