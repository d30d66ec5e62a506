"""Jobs under Transformers' Trainer, and in a loop with an Accelerator."""

from functools import partial

import torch
import torch.nn.functional as F
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, GradientState, PartialState
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import SumMetric
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from shardwise.integrations.accelerate import SplitAccelerator
from shardwise.integrations.torchmetrics import count_once
from shardwise.integrations.transformers import SplitTrainer
from tests.trainers.jobs import STEPS, WORLD, images, main, note_splits, segmenter, weights_of


def texts(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return [{"input_ids": torch.randint(1, 20, (9 + 4 * (i % 2),), generator=generator)} for i in range(count)]


def padded(samples):
    ids = torch.nn.utils.rnn.pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def metrics(found):
    real = found.label_ids != -100
    return {"samples": len(real), "tokens": real.sum(), "above": (found.predictions > found.label_ids)[real].sum()}


def turn_on_fsdp2(accelerator, **options):
    """Accelerate does this itself on GPUs, but ignores the plugin on the CPU."""
    state = accelerator.state
    state.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=2, **options)
    state.distributed_type = PartialState().distributed_type = DistributedType.FSDP


def fine_tune(run, lora=False, fsdp=False, resume=None, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=20, use_cache=False, **sizes))
    seen = note_splits(model.model.norm)
    if lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
    args = TrainingArguments(
        run.output,
        use_cpu=True,
        max_steps=STEPS,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=4 // run.replicas,
        per_device_eval_batch_size=2 // run.replicas,
        learning_rate=3e-3,
        max_grad_norm=0.3,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=STEPS,
        save_steps=STEPS // 2,
        include_num_input_tokens_seen="non_padding",
        disable_tqdm=True,
        log_level="error",
        **options,
    )
    trainer = (partial(SplitTrainer, ranks=run.ranks) if run.ranks else Trainer)(
        model,
        args,
        data_collator=padded,
        train_dataset=texts(56, 1),
        eval_dataset=texts(6, 2),
        compute_metrics=metrics,
        preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
    )
    if fsdp and run.ranks:
        turn_on_fsdp2(trainer.accelerator, auto_wrap_policy="transformer_based_wrap")
        trainer.is_fsdp_enabled = True
    trainer.train(resume_from_checkpoint=resume and str(run.folder / resume))
    logs = trainer.state.log_history
    (evaluated,) = [log for log in logs if "eval_loss" in log]
    assert not (fsdp and run.ranks) or all(hasattr(x, "placements") for x in model.parameters())
    return {
        "curves": [[float(log[name]) for log in logs if "loss" in log] for name in ("loss", "grad_norm")],
        "weights": weights_of(model),
        "metrics": [evaluated["eval_loss"]] + [evaluated["eval_above"]] * (not options.get("bf16")),
        "counts": [
            *(evaluated[name] for name in ("eval_samples", "eval_tokens")),
            len(trainer.predict(texts(5, 3)).predictions),  # the last step repeats one
            trainer.state.num_input_tokens_seen,
            trainer.get_total_train_batch_size(args),
        ],
        "split": all(seen),
    }


def loop(run, fsdp=False, resume=None, **options):
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    kind = partial(SplitAccelerator, dim=2, ranks=run.ranks) if run.ranks else Accelerator
    accelerator = kind(cpu=True, gradient_accumulation_steps=2, **options)
    if fsdp and run.ranks:
        turn_on_fsdp2(accelerator)
    model = segmenter()
    seen = note_splits(model[1])
    train = DataLoader(images(8 * STEPS, 1), batch_size=4 // run.replicas)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    # As accelerate's own examples do, since a prepared scheduler steps once for each process.
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, STEPS * accelerator.num_processes)
    model, optimizer, train, test, scheduler = accelerator.prepare(
        model, optimizer, train, DataLoader(images(5, 2)), scheduler
    )
    if resume:
        accelerator.load_state(str(run.folder / resume))
        train = accelerator.skip_first_batches(train, STEPS)
    losses, norms = [], []
    for step, batch in enumerate(train, STEPS * bool(resume)):
        with accelerator.accumulate(model):
            loss = F.cross_entropy(model(batch["image"]), batch["label"])
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                norm = accelerator.clip_grad_norm_(model.parameters(), 0.3)
                norms.append(float(norm.full_tensor() if hasattr(norm, "placements") else norm))
                losses.append(float(accelerator.reduce(loss.detach(), "mean")))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if step + 1 == STEPS:
            accelerator.save_state(str(run.output / "half"))

    shuffled = accelerator.prepare(DataLoader(images(6, 3), shuffle=True))
    torch.rand(accelerator.process_index)  # which must not part the ranks' orders
    for batch in shuffled:
        with torch.no_grad():
            model(batch["image"])

    pixels, outputs, names = count_once(SumMetric()) if run.ranks else SumMetric(), [], []
    for batch in test:
        with torch.no_grad():
            outputs.append(accelerator.gather_for_metrics(model(batch["image"])))
        names += accelerator.gather_for_metrics([str(batch["image"].sum())])
    with accelerator.split_between_processes(list(range(6))) as share:
        pixels.update(torch.tensor(share))
        total = accelerator.reduce(torch.tensor(share).sum())
    return {
        "curves": [losses, norms],
        "weights": weights_of(model),
        "metrics": torch.cat(outputs).mean((1, 2, 3)).tolist(),
        "counts": [names, int(total), int(pixels.compute())],
        "split": all(seen),
    }


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


class SizedStream(Stream):
    def __len__(self):
        return len(self.samples)


def give_each_worker_a_part(worker):
    dataset = torch.utils.data.get_worker_info().dataset
    dataset.samples = dataset.samples[worker::2]


def uneven_ends(run):
    """Evaluation whose last step is short, and resuming after an epoch, with two replicas and with one."""
    losses, counts, seen = [], [], []
    for ranks in (run.ranks, run.ranks and WORLD):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=20, use_cache=False, initializer_range=1.0, **sizes))
        seen.append(note_splits(model.model.norm))
        size = 6 * (ranks or WORLD) // WORLD
        args = TrainingArguments(
            run.output, use_cpu=True, per_device_eval_batch_size=size, eval_use_gather_object=True, disable_tqdm=True
        )
        trainer = (partial(SplitTrainer, ranks=ranks) if ranks else Trainer)(model, args, data_collator=padded)
        for kind, count in [(list, 7), (list, 10), (Stream, 1), (Stream, 6), (Stream, 7), (SizedStream, 10)]:
            found = trainer.predict(kind(texts(count, 2)))
            losses.append(found.metrics["test_loss"])
            counts.append([row[row != -100].tolist() for row in found.label_ids])
        losses.append(trainer.evaluate(Stream(texts(11, 2)))["eval_loss"])
        # A model that takes no count of tokens gives the mean of its own batch. These samples are equally long.
        trainer.model_accepts_loss_kwargs = False
        losses += [
            trainer.evaluate(kind(texts(20, 2)[::2][:count]))["eval_loss"] for kind, count in [(list, 10), (Stream, 7)]
        ]

        def started(ranks=ranks):
            torch.manual_seed(0)
            accelerator = SplitAccelerator(dim=0, ranks=ranks, cpu=True) if ranks else Accelerator(cpu=True)
            return accelerator, accelerator.prepare(DataLoader(torch.arange(11), 2, shuffle=True))

        def gathered(accelerator, loader, convert=lambda x: x):
            return [int(x) for batch in loader for x in accelerator.gather_for_metrics(convert(batch))]

        accelerator, shuffled = started()
        first = gathered(accelerator, shuffled)
        accelerator.save_state(str(run.output / "epoch"))
        accelerator.wait_for_everyone()
        second = gathered(accelerator, shuffled)
        accelerator, shuffled = started()
        accelerator.load_state(str(run.output / "epoch"))
        assert first != second == gathered(accelerator, shuffled) and sorted(second) == list(range(11))

        in_workers = {"num_workers": 2, "worker_init_fn": give_each_worker_a_part}
        for options, convert in [({}, torch.clone), (in_workers, torch.clone), (in_workers, torch.Tensor.tolist)]:
            loader = accelerator.prepare(DataLoader(Stream(torch.arange(11)), 2, **options))
            assert sorted(gathered(accelerator, loader, convert)) == list(range(11))
        whole = accelerator.prepare(DataLoader(Stream(torch.arange(8)), 2))
        rest = gathered(accelerator, accelerator.skip_first_batches(whole, 2 // accelerator.num_processes))
        assert rest == [4, 5, 6, 7]
    split = all(map(all, seen))
    return {"curves": [losses], "weights": weights_of(model), "metrics": [], "counts": counts, "split": split}


JOBS = {
    "uneven_ends": uneven_ends,
    "trainer": fine_tune,
    "trainer_resumed": partial(fine_tune, resume="world-4/checkpoint-10"),
    "trainer_lora_bf16": partial(fine_tune, lora=True, bf16=True, gradient_checkpointing=True),
    "trainer_fsdp": partial(fine_tune, fsdp=True),
    "trainer_fsdp_resumed": partial(fine_tune, fsdp=True, resume="world-4/checkpoint-10"),
    "accelerate": loop,
    "accelerate_resumed": partial(loop, resume="world-4/half"),
    "accelerate_bf16": partial(loop, mixed_precision="bf16"),
    "accelerate_fsdp": partial(loop, fsdp=True),
    "accelerate_fsdp_resumed": partial(loop, fsdp=True, resume="world-4/half"),
}

if __name__ == "__main__":
    main(JOBS)
