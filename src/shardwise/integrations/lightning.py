"""Strategies for Lightning's Trainer."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import Tensor

from shardwise._api.split.models import split
from shardwise._errors import ShardError
from shardwise._io.loader.loader import DataLoader
from shardwise._runtime.sync import sync
from shardwise._tensor.conversions import full
from shardwise._tensor.placements import Dim
from shardwise.integrations._replicas import Ranks, accumulating
from shardwise.integrations._resuming import ResumeLoaders
from shardwise.integrations._strategy import AmongReplicas
from shardwise.integrations.torchmetrics import count_once

__all__ = ["SplitModelParallelStrategy", "SplitStrategy"]


class _SplitSteps(AmongReplicas):
    """The module stays as it is: its steps are called as split functions."""

    lightning_module: Any
    _resumption: ResumeLoaders | None = None

    def _as_split(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """A dict or a list of dims describes the batch, which is a step's first argument."""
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
        super().load_model_state_dict(checkpoint, *args, **kwargs)  # type: ignore[misc]
        self._resumption = ResumeLoaders(checkpoint["loops"]["fit_loop"]) if checkpoint.get("loops") else None

    def on_train_start(self) -> None:
        super().on_train_start()  # type: ignore[misc]
        trainer = self.lightning_module.trainer
        if trainer.fit_loop.is_resuming and self._resumption is not None:
            self._resumption.start(trainer)

    def batch_to_device(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        """Only this rank's piece goes to the device."""
        return super().batch_to_device(self._as_split(_unchanged)(batch), *args, **kwargs)  # type: ignore[misc]

    def block_backward_sync(self) -> AbstractContextManager[None]:
        return accumulating(self.lightning_module, super().block_backward_sync)  # type: ignore[misc]

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_split(super().training_step)(*args, **kwargs)  # type: ignore[misc]

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_split(super().validation_step)(*args, **kwargs)  # type: ignore[misc]

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_split(super().test_step)(*args, **kwargs)  # type: ignore[misc]

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._as_split(super().predict_step)(*args, **kwargs)  # type: ignore[misc]

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        tensor = full(tensor) if isinstance(tensor, Tensor) else tensor
        return super().reduce(tensor, self._group_for(group), reduce_op)  # type: ignore[misc]


class SplitStrategy(_SplitSteps, DDPStrategy):
    """Splits each batch over `ranks` ranks, with DDP over the rest. A loader's batch size is then for each replica.

    Args:
        dim: The dim of the batch's tensors to split, as for `shardwise.split`. A dict or a list gives each tensor's
            own. None if they come from `shardwise.DataLoader`.
        ranks: How many ranks split one batch, by default all.
        **kwargs: For Lightning's `DDPStrategy`. With one replica there is no DDP, and its own options do nothing.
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
    """As `SplitStrategy`, for a module that applies FSDP2 in `configure_model`.

    The dim "data_parallel" of the module's `device_mesh` has all ranks, so the weights are shared out among all.

    Args:
        dim: As for `SplitStrategy`.
        ranks: How many ranks split one batch, by default all.
        **kwargs: For Lightning's `ModelParallelStrategy`.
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
