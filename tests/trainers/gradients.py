"""Under torchrun: how many copies of the gradients each trainer holds and sends, and that it trains as one process.

Each argument names a trainer, with options after it, as in `fabric,bf16`. Two ranks split a sample. An epoch has two
steps of 8 micro-batches and a short one of 3. With the option `fsdp`, shardwise must leave all sums to FSDP2.
"""

import copy
import os
import pickle
import sys
import tempfile
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import lightning
import torch
from accelerate import DistributedDataParallelKwargs
from accelerate.state import AcceleratorState, GradientState
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close
from torch.utils.data import DataLoader
from transformers import TrainingArguments

import shardwise
from shardwise.integrations import fabric as for_fabric
from shardwise.integrations import lightning as for_trainer
from shardwise.integrations.accelerate import SplitAccelerator
from shardwise.integrations.transformers import SplitTrainer
from tests.helpers.counting import Kernels
from tests.helpers.traffic import traffic
from tests.trainers.jobs import WORLD, weights_of
from tests.trainers.with_accelerate import turn_on_fsdp2

RANKS, MICRO_BATCHES, LENGTH, WIDTH, RATE = 2, 8, 19, 256, 0.5
REPLICAS, REPLICA = WORLD // RANKS, int(os.environ["RANK"]) // RANKS
SAMPLES = torch.randn(LENGTH * REPLICAS, 3, WIDTH, generator=torch.Generator().manual_seed(0))
MAX_NORM = 0.23 / REPLICAS**0.5
"""Most steps are clipped, but not all, or a wrong factor would not show."""
DDP_OPTIONS = {"find_unused_parameters": REPLICAS > 1, "gradient_as_bucket_view": REPLICAS > 1, "bucket_cap_mb": 1}


class Net(lightning.LightningModule):
    """Its weights are much larger than its activations, and one layer is never used."""

    def __init__(self, seed):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
            self.unused = nn.Linear(2, 2)

    def forward(self, x, return_loss=True):
        return {"loss": (self.layers(x).float() - x).square().mean()}

    def training_step(self, x):
        return self(x)["loss"]

    def dtype_of_layers(self, x):
        return torch.tensor(self.layers(x).dtype is torch.bfloat16)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), RATE)


def in_one_process(bf16, divides_short_step):
    model = Net(0)
    optimizer = model.configure_optimizers()
    for step in SAMPLES.split(MICRO_BATCHES * REPLICAS):
        for x in step.split(1):
            with torch.autocast("cpu", enabled=bf16):
                loss = model(x)["loss"]
            (loss / (len(step) if divides_short_step else MICRO_BATCHES * REPLICAS)).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        assert (norm > MAX_NORM) == (len(step) == MICRO_BATCHES * REPLICAS or divides_short_step), norm
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model)


class Manual(Net):
    def __init__(self, seed):
        super().__init__(seed)
        self.automatic_optimization = False

    def training_step(self, x, batch_idx):
        optimizer, is_last = self.optimizers(), ends_step(batch_idx)
        with optimizer.toggle_model(sync_grad=is_last):
            self.manual_backward(self(x)["loss"] / MICRO_BATCHES)
        if is_last:
            self.clip_gradients(optimizer, MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()


def ends_step(index):
    return (index + 1) % MICRO_BATCHES == 0 or index + 1 == LENGTH


class Sharded(Net):
    """The trainers put this model under FSDP2."""

    def configure_model(self):
        if not hasattr(self.layers, "unshard"):
            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def configure_gradient_clipping(self, *args, **kwargs):
        nn.utils.clip_grad_norm_(self.parameters(), MAX_NORM)


def with_lightning(model, bf16):
    kind, options = for_trainer.SplitStrategy, DDP_OPTIONS
    if isinstance(model, Sharded):
        kind, options = for_trainer.SplitModelParallelStrategy, {}
    steps = {"accumulate_grad_batches": MICRO_BATCHES, "gradient_clip_val": MAX_NORM}
    trainer = lightning.Trainer(
        strategy=kind(dim=1, ranks=RANKS, **options),
        accelerator="cpu",
        devices=WORLD,
        precision="bf16-mixed" if bf16 else 32,
        max_epochs=1,
        use_distributed_sampler=False,
        barebones=True,
        **(steps if model.automatic_optimization else {}),
    )
    trainer.fit(model, DataLoader(SAMPLES[REPLICA::REPLICAS]))


def with_fabric(model, bf16):
    strategy = for_fabric.SplitStrategy(dim=1, ranks=RANKS, **DDP_OPTIONS)
    if is_sharded := isinstance(model, Sharded):
        strategy = for_fabric.SplitModelParallelStrategy(
            lambda model, mesh: fully_shard(model, mesh=mesh["data_parallel"]), dim=1, ranks=RANKS
        )
    fabric = lightning.Fabric(
        strategy=strategy, accelerator="cpu", devices=WORLD, precision="bf16-mixed" if bf16 else 32
    )
    fabric.launch()
    keys = list(model.state_dict())
    if is_sharded:  # FSDP2 replaces the parameters
        model = fabric.setup_module(model)
        optimizer = fabric.setup_optimizers(model.configure_optimizers())
    else:
        model, optimizer = fabric.setup(model, model.configure_optimizers())
    for index, x in enumerate(fabric.setup_dataloaders(DataLoader(SAMPLES))):
        with fabric.no_backward_sync(model, enabled=not ends_step(index)):
            fabric.backward(model(x)["loss"] / MICRO_BATCHES)
        if ends_step(index):
            fabric.clip_gradients(model, optimizer, max_norm=MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
    if is_sharded:
        return
    model.mark_forward_method("dtype_of_layers")
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        assert model.dtype_of_layers(x) == bf16
        path = fabric.broadcast(f"{folder}/state")
        fabric.save(path, {"model": model})
        assert list(torch.load(path)["model"]) == keys
        model.layers[0].weight.zero_()
        fabric.load(path, {"model": model})


def accelerated(model, bf16):
    accelerator = SplitAccelerator(
        dim=1,
        ranks=RANKS,
        cpu=True,
        gradient_accumulation_steps=MICRO_BATCHES,
        mixed_precision="bf16" if bf16 else "no",
        kwargs_handlers=[DistributedDataParallelKwargs(**DDP_OPTIONS)],
    )
    if isinstance(model, Sharded):
        turn_on_fsdp2(accelerator)
        return accelerator, *accelerator.prepare(model, model.configure_optimizers(), DataLoader(SAMPLES))
    prepared, optimizer, loader = accelerator.prepare(model, model.configure_optimizers(), DataLoader(SAMPLES))
    assert accelerator.unwrap_model(prepared) is model
    assert list(accelerator.get_state_dict(prepared)) == list(model.state_dict())
    if not bf16:  # under which accelerate leaves a `forward` that cannot be pickled
        assert b"shardwise" not in pickle.dumps(shardwise.unsplit(copy.deepcopy(model)))
    return accelerator, prepared, optimizer, loader


def with_no_sync(model, bf16):
    """The two ways to accumulate by hand under accelerate, for a model that a job of one replica has had before."""
    SplitAccelerator(dim=1, ranks=WORLD, cpu=True).prepare(model)
    accelerator, prepared, optimizer, loader = accelerated(model, bf16)
    with accelerator.join_uneven_inputs([prepared]) if REPLICAS == 1 else nullcontext():
        for index, x in enumerate(loader):
            held_back = accelerator.no_sync(prepared) if index % 2 else prepared.no_sync()
            with nullcontext() if ends_step(index) else held_back:
                accelerator.backward(prepared(x)["loss"])
            if ends_step(index):
                accelerator.clip_grad_norm_(prepared.parameters(), MAX_NORM)
                optimizer.step()
                optimizer.zero_grad()


def with_accelerate(model, bf16):
    accelerator, prepared, optimizer, loader = accelerated(model, bf16)
    for x in loader:
        with accelerator.accumulate(prepared):
            accelerator.backward(prepared(x)["loss"])
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(prepared.parameters(), MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()


def with_transformers(model, bf16):
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            use_cpu=True,
            bf16=bf16,
            num_train_epochs=1,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=MICRO_BATCHES,
            train_sampling_strategy="sequential",
            optim="sgd",
            learning_rate=RATE,
            lr_scheduler_type="constant",
            max_grad_norm=MAX_NORM,
            ddp_find_unused_parameters=REPLICAS > 1,
            save_strategy="no",
            disable_tqdm=True,
        )
        samples = [{"x": x} for x in SAMPLES]
        trainer = SplitTrainer(model, args, train_dataset=samples, ranks=RANKS)
        if isinstance(model, Sharded):
            turn_on_fsdp2(trainer.accelerator)
            trainer.is_fsdp_enabled = True
        else:
            trainer.evaluate(samples[:REPLICAS])  # which prepares the model, but not for training
        trainer.train()


class Watcher(Kernels):
    """Follows the memory that ops return, and counts all-reduces. It sees the ops of DDP's C++ code too."""

    def __init__(self):
        super().__init__()
        self.sizes, self.reduced = {}, 0

    def held_beside(self, *tensors):
        known = {StorageWeakRef(x.untyped_storage()) for x in tensors}
        return sum(size for storage, size in self.sizes.items() if not (storage.expired() or storage in known))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if op is torch.ops.c10d.allreduce_.default:
            self.reduced += sum(x.nbytes for x in args[0])
        if type(result) is torch.Tensor:
            self.sizes.setdefault(StorageWeakRef(result.untyped_storage()), result.untyped_storage().nbytes())
        return result


@contextmanager
def bytes_by_step(model):
    """For each optimizer step, the bytes sent within the replica and by DDP, and those held beside the weights."""
    sent, held = [], []

    def note(optimizer, *_):
        if type(optimizer) is torch.optim.SGD:  # and not a trainer's wrapper
            sent.append((seen.sent, watcher.reduced))
            seen.sent = watcher.reduced = 0
            held.append(watcher.held_beside(SAMPLES, *model.parameters()))

    with traffic() as seen, Watcher() as watcher, register_optimizer_step_post_hook(note):
        yield sent, held


def check_fsdp(trainer):
    model, start = Sharded(0), weights_of(Net(0))
    wanted = in_one_process(False, divides_short_step=trainer == "transformers")
    reduction = patch.object(_fsdp_param_group, "foreach_reduce", wraps=_fsdp_param_group.foreach_reduce)
    with shardwise.trace() as traced, reduction as reduced:
        globals()[f"with_{trainer}"](model, False)
    error = (weights_of(model) - wanted).norm() / (wanted - start).norm()
    sent = sum(record.bytes for record in traced.records if record.kind == "bucket")
    print(f"{trainer} with FSDP2: error {error:.1e}, {sent} bytes sent, {reduced.call_count} reductions", flush=True)
    assert error < 1e-4 and sent == 0
    assert reduced.call_count == (LENGTH if trainer == "lightning" else 3)


def check(trainer, *options):
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    if "fsdp" in options:
        return check_fsdp(trainer)
    bf16, model = "bf16" in options, (Manual if "manual" in options else Net)(seed=int(os.environ["RANK"]))
    start, wanted = weights_of(Net(0)), in_one_process(bf16, divides_short_step=trainer == "transformers")
    with bytes_by_step(model) as (sent, held):
        globals()[f"with_{trainer}"](model, bf16)
    error = (weights_of(model) - wanted).norm() / (wanted - start).norm()
    copies, sends = max(held) / start.nbytes, torch.tensor(sent[1:]) / start.nbytes  # the first step has `sync`'s
    print(f"{trainer} {options}: error {error:.1e}, {copies:.2f} copies, sent {sends.tolist()} times", flush=True)
    assert error < (2e-2 if bf16 else 1e-4)
    assert 0.9 < copies < 1.2
    assert_close(sends, torch.tensor([[1.0, REPLICAS > 1]] * 2), atol=0.01, rtol=0)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        check(*argument.split(","))
