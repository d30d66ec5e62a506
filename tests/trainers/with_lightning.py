"""Jobs under Lightning's Trainer and Fabric."""

from functools import partial

import lightning
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.utils.data import ChainDataset, DataLoader
from torchmetrics import SumMetric
from torchmetrics.classification import MulticlassAccuracy

import shardwise
from shardwise._runtime.start import default_mesh
from shardwise.integrations import fabric as for_fabric
from shardwise.integrations import lightning as for_trainer
from tests.trainers.jobs import STEPS, WORLD, images, main, note_splits, segmenter, weights_of

DIMS = {"image": 2, "label": 1}


class Segmentation(lightning.LightningModule):
    def __init__(self, fsdp):
        super().__init__()
        self.net, self.fsdp, self.losses = segmenter(), fsdp, []
        self.accuracy, self.pixels = MulticlassAccuracy(3, average="micro"), SumMetric()

    def configure_model(self):
        if self.fsdp and not isinstance(self.net, FSDPModule):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        loss = F.cross_entropy(self.net(batch["image"]), batch["label"])
        self.losses.append(float(self.all_gather(loss.detach()).mean()))
        return loss

    def validation_step(self, batch):
        logits = self.net(batch["image"])
        self.accuracy(logits, batch["label"])
        self.pixels(batch["label"].ge(0).sum())
        self.log_dict({"accuracy": self.accuracy, "pixels": self.pixels})
        self.log("loss", F.cross_entropy(logits, batch["label"]), sync_dist=True)
        self.log("samples", float(len(logits)), sync_dist=True, reduce_fx="sum")

    def predict_step(self, batch):
        return self.net(batch["image"])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2)


def fit(run, fsdp=False, resume=None, own_loader=False, **options):
    model, size = Segmentation(fsdp and run.ranks), 4 // run.replicas
    seen = note_splits(model.net[1])
    train, test = DataLoader(images(40, 1), batch_size=size), DataLoader(images(6, 2))
    if run.ranks:
        kind = for_trainer.SplitModelParallelStrategy if fsdp else for_trainer.SplitStrategy
        options["strategy"] = kind(None if own_loader else DIMS, ranks=run.ranks)
    # Lightning shuffles whenever it adds a sampler for training, so one process gets that order too.
    if run.ranks and own_loader:
        train = shardwise.DataLoader(train.dataset, DIMS, batch_size=size, shuffle=True)
        test = shardwise.DataLoader(test.dataset, DIMS)
    elif not run.ranks:
        train = DataLoader(train.dataset, size, sampler=torch.utils.data.DistributedSampler(train.dataset, 1, 0))
    # Only the loader of shardwise resumes within an epoch, which has 5 steps.
    every = 12 if own_loader else 10
    saving = ModelCheckpoint(run.output, "{step}", every_n_train_steps=12) if own_loader else None
    saving = saving or ModelCheckpoint(run.output, "{step}", every_n_epochs=2, save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=WORLD,
        max_steps=STEPS,
        accumulate_grad_batches=2,
        gradient_clip_val=0.3,
        callbacks=[saving, EarlyStopping("loss", patience=STEPS, strict=False)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(model, train, test, ckpt_path=resume and run.folder / resume / f"step={every}.ckpt")
    (found,) = trainer.validate(model, test, verbose=False)
    loader = partial(shardwise.DataLoader, dim=DIMS) if run.ranks and own_loader else DataLoader
    predicted = shardwise.full(trainer.predict(model, loader(images(1, 3) * run.replicas))[0]).float().numpy()
    if run.ranks and run.replicas > 1:
        with pytest.raises(shardwise.ShardError, match="whole of this IterableDataset.*use_distributed_sampler"):
            trainer.validate(model, DataLoader(ChainDataset([])))
    return {
        "curves": [model.losses],
        "weights": weights_of(model),
        "metrics": [found["loss"], found["accuracy"], float(predicted.mean())],
        "counts": [found["pixels"], found["samples"]],
        "split": all(seen),
    }


def loop(run, fsdp=False, resume=None, **options):
    def with_fsdp(model, mesh):
        return fully_shard(model, mesh=mesh["data_parallel"])

    if run.ranks:
        kind = partial(for_fabric.SplitModelParallelStrategy, with_fsdp) if fsdp else for_fabric.SplitStrategy
        options["strategy"] = kind(dim=2, ranks=run.ranks)
    fabric = lightning.Fabric(accelerator="cpu", devices=WORLD, **options)
    fabric.launch()
    model = segmenter()
    seen = note_splits(model[1])
    model = fabric.setup_module(model)
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), 1e-2))
    train, test = fabric.setup_dataloaders(
        DataLoader(images(8 * STEPS, 1), 4 // run.replicas), DataLoader(images(6, 2))
    )
    if run.ranks and run.replicas > 1:
        with pytest.raises(shardwise.ShardError, match="whole of this IterableDataset.*setup_dataloaders"):
            fabric.setup_dataloaders(DataLoader(ChainDataset([])))
    state, losses = {"model": model, "optimizer": optimizer}, []
    if run.ranks:
        state["loader"] = shardwise.DataLoader(range(4), None)
        state["loader"].set_epoch(0 if resume else 3)
    if resume:
        fabric.load(run.folder / resume, state)
        assert state["loader"].state_dict()["epoch"] == 3
    for step, batch in enumerate(train):
        if resume and step < STEPS:
            continue
        with fabric.no_backward_sync(model, enabled=step % 2 == 0):
            loss = F.cross_entropy(model(batch["image"]), batch["label"])
            fabric.backward(loss / 2)
        losses.append(float(fabric.all_reduce(loss.detach())))
        if step % 2:
            fabric.clip_gradients(model, optimizer, max_norm=0.3)
            optimizer.step()
            optimizer.zero_grad()
        if step + 1 == STEPS:
            fabric.save(run.output / "half", state)
    with torch.no_grad():
        outputs = torch.cat([fabric.all_gather(model(batch["image"])).reshape(-1, 3, 11, 6) for batch in test])
    return {
        "curves": [losses],
        "weights": weights_of(model),
        "metrics": outputs.mean((1, 2, 3)).tolist(),
        "counts": [int(fabric.all_reduce(torch.tensor(len(test)), reduce_op="sum"))],
        "split": all(seen),
    }


def unaided(run):
    """The default strategy gives each rank other samples."""

    class Mistaken(Segmentation):
        def training_step(self, batch):
            return super().training_step(shardwise.shard(batch, DIMS, default_mesh() or shardwise.init()))

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=WORLD, strategy="ddp", max_steps=3, **quiet)
    with pytest.raises(shardwise.ShardError) as caught:
        trainer.fit(Mistaken(False), DataLoader(images(16, 1)))
    return {"error": str(caught.value)}


JOBS = {
    "lightning": fit,
    "lightning_resumed": partial(fit, resume="world-4"),
    "lightning_loader": partial(fit, own_loader=True),
    "lightning_loader_resumed": partial(fit, own_loader=True, resume="world-4"),
    "lightning_bf16": partial(fit, precision="bf16-mixed"),
    "lightning_fsdp": partial(fit, fsdp=True),
    "lightning_fsdp_resumed": partial(fit, fsdp=True, resume="world-4"),
    "fabric": loop,
    "fabric_resumed": partial(loop, resume="world-4/half"),
    "fabric_bf16": partial(loop, precision="bf16-mixed"),
    "fabric_fsdp": partial(loop, fsdp=True),
    "fabric_fsdp_resumed": partial(loop, fsdp=True, resume="world-4/half"),
    "unaided": unaided,
}

if __name__ == "__main__":
    main(JOBS)
