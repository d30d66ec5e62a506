"""Transformers' Trainer, with each sequence split over several ranks."""

from functools import partial
from typing import Any

from torch import Tensor
from transformers import Trainer, TrainingArguments

from shardwise._api.dims import Dim
from shardwise._errors import ShardError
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
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        if getattr(self.args, "train_sampling_strategy", None) == "batch_rebalance" or self.args.n_gpu > 1:
            raise ShardError(
                "SplitTrainer needs one process for each GPU, and the same samples on all ranks of a replica. Start it "
                'with torchrun, and use a train_sampling_strategy other than "batch_rebalance".'
            )
        super().create_accelerator_and_postprocess()
        self.accelerator: Any = SplitAccelerator._replacing(self.accelerator, self._split_dim, self._split_ranks)
        self.gather_function = partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )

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
