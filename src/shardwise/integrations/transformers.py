"""This module has a subclass of Transformers' `Trainer` that splits each sequence over several ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer, TrainingArguments

from shardwise._api.split.models import is_split
from shardwise._errors import ShardError
from shardwise._tensor.placements import Dim
from shardwise.integrations._prepared import samples_in_short_step
from shardwise.integrations._replicas import Ranks
from shardwise.integrations.accelerate import SplitAccelerator

__all__ = ["SplitTrainer"]

_TRL = "shardwise.integrations.trl"


class SplitTrainer(Trainer):
    """This `Trainer` splits each batch over `ranks` ranks, and is data-parallel over the rest.

    `per_device_train_batch_size` and `per_device_eval_batch_size` are then for each replica. To split with a subclass
    of `Trainer`, inherit from both: `class Split(SplitTrainer, Seq2SeqTrainer)`.

    Args:
        *args: The arguments of `Trainer`.
        dim: The dim of the model's inputs to split, as for `shardwise.split`. The default is that of the tokens.
        ranks: How many ranks split one batch, by default all.
        **kwargs: The keyword arguments of `Trainer`.
    """

    _accelerator_class = SplitAccelerator
    _trims_evaluation = True
    """If this is true, a short last step of evaluation stays short. Otherwise accelerate fills it with repeats."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__ != _TRL and any(kind.__module__.startswith("trl.") for kind in cls.__mro__):
            import_module(_TRL)._insert_split_base(cls)

    def __init__(self, *args: Any, dim: Dim = 1, ranks: Ranks = None, **kwargs: Any) -> None:
        self._split_dim, self._split_ranks, self._is_in_step = dim, ranks, False
        self._pools_tokens = False
        """This is true if the latest loss was divided by the tokens of all replicas."""
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        if getattr(self.args, "train_sampling_strategy", None) == "batch_rebalance" or self.args.n_gpu > 1:
            raise ShardError(
                "SplitTrainer needs one process for each GPU, and the same samples on all ranks of a replica. Start it "
                'with torchrun, and use a train_sampling_strategy other than "batch_rebalance".'
            )
        super().create_accelerator_and_postprocess()
        self.accelerator: Any = self._accelerator_class._replacing(self.accelerator, self._split_dim, self._split_ranks)
        # DDP's buckets would be a second copy of the gradients, and TrainingArguments has no option for this.
        self.accelerator.ddp_handler.gradient_as_bucket_view = True
        self.gather_function = (
            self._gather_objects if self.args.eval_use_gather_object else self.accelerator.gather_for_metrics
        )

    def _gather_objects(self, data: Any) -> Any:
        """Gather as objects, but stack a tensor's rows again, or Trainer would not join them to the next step's."""
        found = self.accelerator.gather_for_metrics(data, use_gather_object=True)
        is_regular = isinstance(data, Tensor) and isinstance(found, list) and len({row.shape for row in found}) == 1
        return torch.stack([row.to(data.device) for row in found]) if is_regular else found

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self.accelerator._preparing_evaluation(self._trims_evaluation):
            return super().get_eval_dataloader(*args, **kwargs)

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self.accelerator._preparing_evaluation(self._trims_evaluation):
            return super().get_test_dataloader(*args, **kwargs)

    def prediction_step(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """In a short last step, the loss is that of the samples that are there, as in one process."""
        if not is_split(self.model):  # Trainer prepares it for evaluation only if no other model has been
            self.accelerator._split(self.model)
        self._pools_tokens = False
        with self._leaving_out_repeats() as is_short:
            loss, *others = super().prediction_step(model, *args, **kwargs)
            if is_short and loss is not None and self._pools_tokens:
                # Each replica's loss is then its part of the step's, times the number of replicas.
                loss = self.accelerator.gather(loss).sum() / self.accelerator.num_processes
        return loss, *others

    @contextmanager
    def _leaving_out_repeats(self) -> Iterator[bool]:
        """Have gathers skip a replica that has only a repeat, and yield whether this step of evaluation is short."""
        replicas, samples = (
            self.accelerator._replicas,
            samples_in_short_step(self.accelerator.gradient_state.active_dataloader),
        )
        batch_size = self.args.eval_batch_size // (replicas.count if self.accelerator.split_batches else 1)
        is_short = samples > 0 and self._trims_evaluation
        self.accelerator._has_only_a_repeat = samples <= replicas.number * batch_size if is_short else None
        try:
            yield is_short
        finally:
            self.accelerator._has_only_a_repeat = None

    def _get_num_items_in_batch(self, *args: Any, **kwargs: Any) -> Any:
        found = super()._get_num_items_in_batch(*args, **kwargs)
        self._pools_tokens = found is not None and self.args.average_tokens_across_devices
        return found

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return super().get_total_train_batch_size(args) // self.accelerator._replicas.ranks

    def floating_point_ops(self, inputs: Any) -> int:
        """Return this rank's share of the FLOPs, since Trainer adds up those of all ranks."""
        return super().floating_point_ops(inputs) // self.accelerator._replicas.ranks

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._is_in_step = False
        return super().train(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        # By now Trainer has loaded each rank's generators, if the checkpoint is of as many ranks.
        if not self._is_in_step:
            self.accelerator._replicas.sync_generators()
            self._is_in_step = True
        return super().training_step(*args, **kwargs)
