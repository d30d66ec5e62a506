"""Resumes Lightning from every kind of checkpoint, and checks that it trains on the samples of an unbroken run.

It is a job of one rank, since which sample comes next does not depend on the ranks.
"""

import logging
import sys
import warnings
from pathlib import Path

import lightning
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import shardwise
from shardwise.integrations.lightning import SplitStrategy


class Noisy:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index + torch.rand(3)


class Stream(IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in range(4))


LOADERS = {
    "shuffled": lambda: shardwise.DataLoader(Noisy(), 1, shuffle=True),
    "stream": lambda: shardwise.DataLoader(Stream(), 1),
    "two": lambda: [shardwise.DataLoader(Stream(), 1), shardwise.DataLoader(Noisy(), 1, shuffle=True)],
    "cycled": lambda: [shardwise.DataLoader(Noisy(), 1), shardwise.DataLoader(Noisy(), 1, sampler=[3, 1, 0])],
    "torch": lambda: DataLoader(torch.arange(12.0).view(4, 3), shuffle=True),
    "workers": lambda: DataLoader(torch.arange(12.0).view(4, 3), shuffle=True, num_workers=1),
}
SETTINGS = [
    {"max_epochs": 3},
    {"max_steps": 12},
    {"max_steps": 12, "validates": True},
    {"max_epochs": 3, "validates": True, "val_check_interval": 2},
    {"max_epochs": 3, "limit_train_batches": 3},
    {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1},
    {"max_epochs": 3, "counts_steps": True},
]


class Recorder(lightning.LightningModule):
    def __init__(self, kind, counts_steps, fails_at):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []
        self.kind, self.counts_steps, self.fails_at = kind, counts_steps, fails_at

    def train_dataloader(self):
        return LOADERS[self.kind]()

    def training_step(self, batch):
        if len(self.seen) == self.fails_at:
            raise ArithmeticError
        mean = (sum(batch) if isinstance(batch, list) else batch).mean()
        self.seen.append(float(mean))
        return mean * self.weight

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        # This starts the loader before Lightning has restored the epoch.
        assert not self.counts_steps or self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1)


class SaveEverywhere(lightning.Callback):
    """Saves at each place where a ModelCheckpoint can, in the second epoch."""

    def __init__(self, folder):
        self.folder, self.saved = folder, []

    def save(self, trainer, module, *_):
        if 4 < len(module.seen) <= 8:
            self.saved.append((len(module.seen), self.folder / f"{len(self.saved)}.ckpt"))
            trainer.save_checkpoint(self.saved[-1][1])

    on_train_batch_end = on_validation_end = on_train_epoch_end = on_exception = save


def fit(kind, callback=None, path=None, validates=False, counts_steps=False, fails_at=None, **options):
    model, quiet = Recorder(kind, counts_steps, fails_at), {"logger": False, "enable_progress_bar": False}
    quiet |= {"enable_checkpointing": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        strategy=SplitStrategy(1), accelerator="cpu", devices=1, callbacks=callback, **quiet, **options
    )
    trainer.fit(model, val_dataloaders=[torch.ones(1, 3)] if validates else None, ckpt_path=path)
    return model.seen


def as_released(path):
    """Shardwise 0.1.0 stored a stream's position as one number."""
    checkpoint = torch.load(path)
    (state,) = checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    state["position"] = state["position"][0]
    torch.save(checkpoint, path)
    return path


def main(folder, kinds):
    for kind in kinds:
        for options in SETTINGS:
            if kind in ("two", "cycled") and "reload_dataloaders_every_n_epochs" in options:
                continue  # Lightning makes more passes than epochs, which a checkpoint counts and a new loader does not
            saving = SaveEverywhere(folder)
            want = fit(kind, saving, **options)
            length = options.get("limit_train_batches", 4)
            assert want[:length] != want[length : 2 * length], (kind, options)
            # Torch's loader has no state, so it resumes only at the end of an epoch.
            saved = [one for one in saving.saved if kind not in ("torch", "workers") or one[0] % length == 0]
            assert saved
            for done, path in saved:
                assert fit(kind, path=path, **options) == want[done:], (kind, options, done, path)

    for kind in ("shuffled", "stream"):
        saving, want = SaveEverywhere(folder), fit(kind, max_epochs=3)
        with pytest.raises(ArithmeticError):
            fit(kind, saving, max_epochs=3, fails_at=5)
        assert fit(kind, path=saving.saved[-1][1], max_epochs=3) == want[5:], kind
    assert fit("stream", path=as_released(saving.saved[0][1]), max_epochs=3) == want[5:]
    with pytest.raises(shardwise.ShardError, match="overfit_batches"):
        fit("shuffled", overfit_batches=1, max_epochs=1)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    main(Path(sys.argv[1]), sys.argv[2:])
