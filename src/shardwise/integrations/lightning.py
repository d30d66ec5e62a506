"""This module has the strategies for Lightning's Trainer."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch import Callback
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import Tensor

from shardwise._api.split.models import split
from shardwise._errors import ShardError
from shardwise._io.loader.loader import DataLoader
from shardwise._runtime.sync import sync
from shardwise._tensor.conversions import full
from shardwise._tensor.placements import Dim
from shardwise.integrations._replicas import Ranks, accumulating
from shardwise.integrations._strategy import ReplicaStrategy
from shardwise.integrations.torchmetrics import count_once

__all__ = ["SplitModelParallelStrategy", "SplitStrategy"]


class _SplitSteps(ReplicaStrategy):
    """This mixin leaves the LightningModule as it is, and calls each of its steps as a split function."""

    lightning_module: Any
    _resumption: "_ResumeLoaders | None" = None

    def _as_split(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Split a step. A dict or a list of dims describes the batch, which is the step's first argument."""
        return split(step, [self._dim] if isinstance(self._dim, Mapping | list) else self._dim, self._replicas.split)

    def _sync(self) -> None:
        sync(count_once(self.lightning_module))
        self._replicas.sync_generators()

    def process_dataloader(self, dataloader: Any) -> Any:
        trainer = self.lightning_module.trainer
        if trainer.overfit_batches and isinstance(dataloader, DataLoader) and dataloader._shuffle:
            raise ShardError("overfit_batches needs the same samples in each epoch. Give the loader shuffle=False.")
        if trainer._accelerator_connector.use_distributed_sampler:
            self._refuse_unshared_stream(dataloader, "pass use_distributed_sampler=False to the Trainer")
        return super().process_dataloader(dataloader)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        super().load_model_state_dict(checkpoint, *args, **kwargs)
        self._resumption = _ResumeLoaders(checkpoint["loops"]["fit_loop"]) if checkpoint.get("loops") else None

    def on_train_start(self) -> None:
        super().on_train_start()
        trainer = self.lightning_module.trainer
        if trainer.fit_loop.is_resuming and self._resumption is not None:
            self._resumption.start(trainer)

    def batch_to_device(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        """Split the batch first, so that only this rank's piece goes to the device."""
        return super().batch_to_device(self._as_split(_unchanged)(batch), *args, **kwargs)

    def block_backward_sync(self) -> AbstractContextManager[None]:
        return accumulating(self.lightning_module, super().block_backward_sync)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_split(super().training_step)(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_split(super().validation_step)(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_split(super().test_step)(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_split(super().predict_step)(*args, **kwargs)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        tensor = full(tensor) if isinstance(tensor, Tensor) else tensor
        return super().reduce(tensor, self._group_for(group), reduce_op)


class SplitStrategy(_SplitSteps, DDPStrategy):
    """This strategy splits each batch over `ranks` ranks, and uses DDP over the rest.

    A loader's batch size is then for each replica.

    Args:
        dim: The dim of the batch's tensors to split, as for `shardwise.split`. A dict or a list gives each tensor its
            own. Pass None if the batches come from `shardwise.DataLoader`.
        ranks: How many ranks split one batch, by default all.
        **kwargs: The options of Lightning's `DDPStrategy`. With one replica there is no DDP, so DDP's own do nothing.
    """

    def __init__(self, dim: Dim, ranks: Ranks = None, **kwargs: Any) -> None:
        super().__init__(dim=dim, ranks=ranks, **kwargs)

    def model_to_device(self) -> None:
        super().model_to_device()
        self._sync()

    def configure_ddp(self) -> None:
        if self._replicas.count > 1:
            self._ddp_kwargs["process_group"] = self._replicas.group
            super().configure_ddp()


class SplitModelParallelStrategy(_SplitSteps, ModelParallelStrategy):
    """This strategy splits each batch as `SplitStrategy` does, and uses FSDP2 in place of DDP.

    In `configure_model`, call `fully_shard(layer, mesh=self.device_mesh["data_parallel"])`. That mesh dim has all
    ranks, so the weights are sharded over all of them.

    Args:
        dim: The dim to split, as for `SplitStrategy`.
        ranks: How many ranks split one batch, by default all.
        **kwargs: The options of Lightning's `ModelParallelStrategy`.
    """

    def __init__(self, dim: Dim, ranks: Ranks = None, **kwargs: Any) -> None:
        super().__init__(dim=dim, ranks=ranks, tensor_parallel_size=1, **kwargs)

    def setup_environment(self) -> None:
        self.set_world_ranks()
        self._data_parallel_size = self.world_size
        super().setup_environment()

    def model_to_device(self) -> None:
        super().model_to_device()
        self._sync()


def _unchanged(batch: Any) -> Any:
    return batch


class _ResumeLoaders(Callback):
    """This callback makes the training loaders go on where a checkpoint left them.

    Lightning starts to iterate before it tells a sampler the epoch. It loads a loader's state only in the middle of an
    epoch. And that state counts the batches that it had fetched, which for a stream is one more than it had trained on.
    `saved` is the checkpoint's state of the fit loop.
    """

    def __init__(self, saved: Mapping[str, Any]) -> None:
        self._states = saved["state_dict"].get("combined_loader", [])
        self._progress = saved["epoch_loop.batch_progress"]

    def start(self, trainer: Any) -> None:
        loop = trainer.fit_loop
        if loop.restarted_on_epoch_end and self._progress["is_last_batch"]:
            # With max_steps, Lightning would enter the finished epoch again, and give it the next one's first batch.
            loop._restarting = loop.epoch_loop.restarting = False
            loop.reset()
        loop.setup_data()  # the loaders may be due to be made anew
        loaders = loop._combined_loader.flattened
        for loader in loaders:
            _set_sampler_epoch(loader, loop.epoch_progress.current.processed)
        # Another iterable may not be able to give its first batch twice.
        if any(isinstance(loader, DataLoader) or hasattr(loader, "sampler") for loader in loaders):
            self._place(loop)
            iter(loop._data_fetcher)
            trainer.callbacks.append(self)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        """If the resumed epoch had no batch left, Lightning drops the iterator, and with it what it had fetched."""
        loop = trainer.fit_loop
        is_untrained = loop.epoch_loop.batch_progress.total.processed == self._progress["total"]["processed"]
        if is_untrained and not loop.is_resuming:
            self._place(loop)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]

    def _place(self, loop: Any) -> None:
        """Load each loader's state, less the batches that Lightning had fetched and not trained on."""
        counts = self._progress["current"]
        fetched_ahead = counts["ready"] - counts["processed"] + (loop._data_fetcher.length is None)
        stateful = [loader for loader in loop._combined_loader.flattened if isinstance(loader, _Stateful)]
        for loader, state in zip(stateful, self._states) if len(stateful) == len(self._states) else ():
            if isinstance(loader, DataLoader):
                loader.load_state_dict(state)
                if loop.restarting and not self._progress["is_last_batch"]:
                    loader._step_back(fetched_ahead)
                else:
                    loader._end_epoch()
            elif loop.restarting:
                loader.load_state_dict(state)
