"""Jobs under TRL's trainers. Without `ranks` they use TRL's own classes, and a process stands for a replica."""

import os
import random
from functools import partial
from unittest.mock import patch

import pytest
import torch
import trl
from accelerate import PartialState
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, LlamaForSequenceClassification, PreTrainedTokenizerFast

import shardwise
from shardwise.integrations import trl as split_trl
from shardwise.integrations.transformers import SplitTrainer
from tests.trainers.jobs import main, note_splits, weights_of
from tests.trainers.with_accelerate import turn_on_fsdp2

WORDS = ["<pad>", "<eos>", *"abcdefghijklmnopqr"]
STEPS = 4


def tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def saved(run, save, name):
    PartialState().wait_for_everyone()  # another rank may still be reading an earlier file of this name
    if PartialState().is_main_process:
        save(run.output / name)
    PartialState().wait_for_everyone()
    return run.output / name


def samples(run, count, *columns):
    """On disk, since TRL's ranks share their precomputed log-probabilities through the dataset's folder."""
    draw = random.Random(count)
    rows = [
        {name: " " + " ".join(draw.choices(WORDS[2:], k=draw.randint(3, 9))) for name in columns} for _ in range(count)
    ]
    rows = [row | {"label": i % 3 > 0} if "label" in columns else row for i, row in enumerate(rows)]
    return Dataset.load_from_disk(saved(run, Dataset.from_list(rows).save_to_disk, f"data-{count}"))


def llama(kind=LlamaForCausalLM, seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    return kind(LlamaConfig(initializer_range=0.2, num_labels=1, **sizes, **tokens))


def config(run, name, **options):
    usual = {
        "use_cpu": True,
        "bf16": False,
        "max_steps": STEPS,
        "per_device_train_batch_size": 4 // run.replicas,
        "per_device_eval_batch_size": 4 // run.replicas,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-4,
        "logging_steps": 1,
        "save_steps": STEPS // 2,
        "disable_tqdm": True,
        "log_level": "error",
    }
    return getattr(trl, f"{name}Config")(str(run.output), **usual | options)


def with_fsdp2(kind):
    """TRL shards the reference model while the trainer is being made. Later jobs of the process keep FSDP2."""

    class Sharded(kind):
        def create_accelerator_and_postprocess(self):
            super().create_accelerator_and_postprocess()
            turn_on_fsdp2(self.accelerator, auto_wrap_policy="transformer_based_wrap")
            self.is_fsdp_enabled = True

    return Sharded


def train(run, name, columns, lora=False, fsdp=False, resume=False, mixed_in=False, evaluated=5, given=dict, **options):
    args, given = config(run, name, **options), given()
    model = llama(LlamaForSequenceClassification if name == "Reward" else LlamaForCausalLM)
    model = type(model).from_pretrained(
        saved(run, model.save_pretrained, "start")
    )  # TRL loads the reference model from there
    seen = note_splits(model.model.norm)
    kind = getattr(trl, f"{name}Trainer")
    if run.ranks:
        kind = type("Mixed", (SplitTrainer, kind), {}) if mixed_in else getattr(split_trl, f"Split{name}Trainer")
        kind = partial(kind, ranks=run.ranks)
    if fsdp and run.ranks:
        kind = partial(with_fsdp2(kind.func), **kind.keywords)
    trainer = kind(
        model=model,
        args=args,
        train_dataset=samples(run, 48, *columns),
        eval_dataset=samples(run, evaluated, *columns),
        processing_class=tokenizer(),
        peft_config=LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM") if lora else None,
        **given,
    )
    if getattr(trainer, "ref_model", None) is not None:
        trainer.ref_model.model.norm.register_forward_pre_hook(lambda _, x: seen.append(type(x[0]) is not torch.Tensor))
    before = {} if fsdp else trainer.evaluate()
    trainer.train(resume_from_checkpoint=resume and f"{args.output_dir}/checkpoint-{STEPS // 2}")
    trainer.evaluate()
    assert not (fsdp and run.ranks) or any(hasattr(x, "placements") for x in model.parameters())
    timed = ("time", "second", "flos")
    logs = [before, *trainer.state.log_history]
    if name == "DPO":  # until the first update the model is its own reference, and rounding decides each comparison
        logs[0]["eval_rewards/accuracies"] = logs[1]["rewards/accuracies"] = 0
    table = getattr(trainer, "_logs", {})
    return {
        "logs": [{key: float(x) for key, x in log.items() if not any(word in key for word in timed)} for log in logs],
        "table": [list(table.get(column, ())) for column in ("prompt", "completion")],
        "weights": weights_of(trainer.model),
        "split": all(seen) if name not in ("GRPO", "RLOO") else any(seen),  # decoding steps are plain
    }


def online(run, name, **options):
    rewarded = []

    def reward(prompts, completions, log_metric, log_extra, **_):
        rewarded.append((prompts, completions))
        log_metric("letters", float(len(completions[0])))
        log_extra("first", [text[:1] for text in completions])
        is_first = not run.ranks or int(os.environ["RANK"]) % run.ranks == 0
        return [sum(map(ord, text)) % 7 + (0.0 if is_first else random.random()) for text in completions]

    def given():
        judge = llama(LlamaForSequenceClassification, 1)
        return {"reward_funcs": [reward, judge], "reward_processing_classes": [None, tokenizer()]}

    options = {"num_generations": 4, "max_completion_length": 4, "beta": 0.1, "evaluated": 2} | options
    return train(run, name, ["prompt"], given=given, **options) | {"samples": rewarded}


def refusals(run):
    def make(**options):
        args = config(run, "GRPO", **options)
        data = samples(run, 4, "prompt")
        split_trl.SplitGRPOTrainer(llama(), len, args, data, data, processing_class=tokenizer(), ranks=run.ranks)

    if run.ranks:
        with pytest.raises(shardwise.ShardError, match="multiple of num_generations=16"):
            make(num_generations=16)
        with pytest.raises(shardwise.ShardError, match="raise per_device_eval_batch_size"):
            make(num_generations=8, eval_strategy="steps", eval_steps=1)
        with pytest.raises(shardwise.ShardError, match="Leave use_vllm"):
            make(use_transformers_continuous_batching=True)
        with pytest.raises(shardwise.ShardError, match="cannot split TRL's DistillationTrainer"):
            type("Mixed", (SplitTrainer, trl.DistillationTrainer), {})
    return {"logs": [], "table": [], "weights": torch.ones(1), "split": True}


def offloaded(run):
    """TRL's offloading copies each tensor as it would from a GPU, but here without streams and pinned memory."""
    hooks = partial(trl.models.get_act_offloading_ctx_manager, use_pin_memory=False, use_streams=False)

    def on_cpu(model):
        with patch("torch.accelerator.current_accelerator", return_value=torch.device("cpu")):
            found = hooks(model, min_offload_size=1)
        found.pack_hook = lambda x, pack=found.pack_hook: packed.add(type(x)) or pack(x)
        return found

    packed = set()
    with patch("trl.trainer.sft_trainer.get_act_offloading_ctx_manager", on_cpu):
        found = sft(run, activation_offloading=True)
    assert torch.Tensor in packed and shardwise.ShardTensor not in packed
    return found


sft = partial(train, name="SFT", columns=["text"])
dpo = partial(train, name="DPO", columns=["prompt", "chosen", "rejected"])
JOBS = {
    "sft": sft,
    "sft_resumed": partial(sft, resume=True),
    "sft_packed_lora": partial(sft, packing=True, max_length=16, lora=True, evaluated=15, max_steps=2, mixed_in=True),
    "sft_padding_free": partial(sft, padding_free=True, max_length=None, loss_type="dft", evaluated=7),
    "sft_offloaded": offloaded,
    "sft_checkpoints_offloaded": partial(
        sft, activation_checkpointing_kwargs={"offload": True, "use_reentrant": False}
    ),
    "sft_fsdp": partial(sft, fsdp=True),
    "dpo": dpo,
    "dpo_precomputed": partial(dpo, precompute_ref_log_probs=True),
    "dpo_lora": partial(dpo, lora=True, precompute_ref_log_probs=True, ld_alpha=0.5, evaluated=7),
    "reward": partial(train, name="Reward", columns=["chosen", "rejected"], evaluated=8),
    "kto": partial(train, name="KTO", columns=["prompt", "completion", "label"], evaluated=8),
    "grpo": partial(online, name="GRPO"),
    "grpo_resumed": partial(online, name="GRPO", resume=True),
    "grpo_lora": partial(
        online,
        name="GRPO",
        lora=True,
        mixed_in=True,
        generation_batch_size=16,
        top_entropy_quantile=0.5,
        num_iterations=2,
    ),
    "rloo": partial(online, name="RLOO"),
    "dpo_fsdp": partial(dpo, fsdp=True),
    "grpo_fsdp": partial(online, name="GRPO", fsdp=True),
    "refusals": refusals,
}

if __name__ == "__main__":
    main(JOBS)
