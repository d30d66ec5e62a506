"""Transformers' Trainer, with each sequence split over several ranks."""

from typing import Any

import torch
from torch import Tensor
from transformers import Trainer, TrainingArguments

from shardwise._api.dims import Dim
from shardwise._errors import ShardError
from shardwise.integrations._prepared import short_step_of
from shardwise.integrations._replicas import Ranks
from shardwise.integrations.accelerate import SplitAccelerator

__all__ = ["SplitTrainer"]


class SplitTrainer(Trainer):
    """A `Trainer` that splits each batch over `ranks` ranks, and is data-parallel over the rest.

    `per_device_train_batch_size` and `per_device_eval_batch_size` are then for each replica. To split with a
    subclass of `Trainer`, inherit from both: `class Split(SplitTrainer, Seq2SeqTrainer)`.

    Args:
        *args: For `Trainer`.
        dim: The dim of the model's inputs to split, as for `shardwise.split`. By default that of the tokens.
        ranks: How many ranks split one batch, by default all.
        **kwargs: For `Trainer`.
    """

    def __init__(self, *args: Any, dim: Dim = 1, ranks: Ranks = None, **kwargs: Any) -> None:
        self._split_dim, self._split_ranks, self._is_in_step = dim, ranks, False
        self._has_only_a_repeat = False
        """Whether evaluation has run out of samples for this replica, which repeats one to stay in step."""
        self._pools_tokens = False
        """Whether the latest loss was divided by the tokens of all replicas."""
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        if getattr(self.args, "train_sampling_strategy", None) == "batch_rebalance" or self.args.n_gpu > 1:
            raise ShardError(
                "SplitTrainer needs one process for each GPU, and the same samples on all ranks of a replica. Start it "
                'with torchrun, and use a train_sampling_strategy other than "batch_rebalance".'
            )
        super().create_accelerator_and_postprocess()
        self.accelerator: Any = SplitAccelerator._replacing(self.accelerator, self._split_dim, self._split_ranks)
        # DDP's buckets would be a second copy of the gradients, and TrainingArguments has no option for this.
        self.accelerator.ddp_handler.gradient_as_bucket_view = True
        self.gather_function = (
            self._gather_objects if self.args.eval_use_gather_object else self.accelerator.gather_for_metrics
        )

    def _gather_objects(self, data: Any) -> Any:
        """A tensor comes back as a list of its rows, which Trainer would not join to those of the next step."""
        found = self.accelerator.gather_for_metrics(data, use_gather_object=True)
        is_regular = isinstance(data, Tensor) and isinstance(found, list) and len({row.shape for row in found}) == 1
        return torch.stack([row.to(data.device) for row in found]) if is_regular else found

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self.accelerator._preparing_evaluation():
            return super().get_eval_dataloader(*args, **kwargs)

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self.accelerator._preparing_evaluation():
            return super().get_test_dataloader(*args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        """In a short last step, the loss is that of the samples that are there, as in one process."""
        replicas, samples = self.accelerator._replicas, short_step_of(self.accelerator.gradient_state.active_dataloader)
        batch_size = self.args.eval_batch_size // (replicas.count if self.accelerator.split_batches else 1)
        self._has_only_a_repeat, self._pools_tokens = 0 < samples <= replicas.number * batch_size, False
        try:
            loss, *others = super().prediction_step(*args, **kwargs)
            if samples and loss is not None and self._pools_tokens:
                # Each replica's loss is then its part of the step's, times the number of replicas.
                loss = self.accelerator.gather(torch.zeros_like(loss) if self._has_only_a_repeat else loss).mean()
        finally:
            self._has_only_a_repeat = False
        return loss, *others

    def _get_num_items_in_batch(self, batch_samples: list[Any], *args: Any, **kwargs: Any) -> Any:
        if self._has_only_a_repeat:
            (batch,) = batch_samples
            labels = [name for name in ("labels", "shift_labels") if isinstance(batch.get(name), Tensor)]
            batch_samples = [{**batch, **{name: torch.full_like(batch[name], -100) for name in labels}}]
        found = super()._get_num_items_in_batch(batch_samples, *args, **kwargs)
        self._pools_tokens = found is not None and self.args.average_tokens_across_devices
        return found

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return super().get_total_train_batch_size(args) // self.accelerator._replicas.ranks

    def floating_point_ops(self, inputs: Any) -> int:
        """Trainer adds up those of all ranks."""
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
