"""This module has subclasses of TRL's trainers that split each sequence over several ranks."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

import accelerate.utils
from torch import Tensor
from trl import DPOTrainer, GRPOConfig, GRPOTrainer, KTOTrainer, RewardTrainer, RLOOConfig, RLOOTrainer, SFTTrainer

from shardwise._errors import ShardError
from shardwise._tensor.conversions import full
from shardwise._tensor.offloading import offload_pieces
from shardwise.integrations.accelerate import SplitAccelerator
from shardwise.integrations.transformers import SplitTrainer

__all__ = [
    "SplitDPOTrainer",
    "SplitGRPOTrainer",
    "SplitKTOTrainer",
    "SplitRLOOTrainer",
    "SplitRewardTrainer",
    "SplitSFTTrainer",
]


class _Accelerator(SplitAccelerator):
    """TRL slices the gathered rewards, and seeds its sampling, by `process_index`. Here that is the replica's."""

    @property
    def process_index(self) -> int:
        return self._replicas.number


class _SplitTrlTrainer(SplitTrainer):
    """This base class has what all of TRL's trainers need beyond `SplitTrainer`."""

    _accelerator_class = _Accelerator

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if getattr(self, "ref_model", None) is not None:  # under FSDP2, TRL prepares it without the accelerator
            self.accelerator._split(self.ref_model)
        if getattr(self.args, "activation_offloading", False):
            offload_pieces(self.maybe_activation_offload_context)

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        """Split the model first, since DPO and KTO call this before it has been prepared."""
        self.accelerator._split(self.ref_model or self.model)
        return super()._precompute_ref_logps(*args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._gathering_from_replicas():
            return super().train(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._gathering_from_replicas():
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._gathering_from_replicas():
            return super().predict(*args, **kwargs)

    @contextmanager
    def _gathering_from_replicas(self) -> Iterator[None]:
        """Replace the functions of accelerate that gather from all ranks, in the modules of this trainer's classes.

        Each replica's first rank speaks for it. So its ranks train on the same rewards, even from a judge that
        answers each of them differently.
        """
        replicas = self.accelerator._replicas

        def gather(x: Tensor) -> Tensor:
            by_rank = accelerate.utils.gather(full(x)[None].contiguous())
            return by_rank[:: replicas.ranks].flatten(0, min(x.ndim, 1))

        def gather_object(items: list[Any]) -> Any:
            return accelerate.utils.gather_object(items if replicas.is_first_rank else [])

        names = {kind.__module__ for kind in type(self).__mro__ if issubclass(kind, _SUPPORTED)}
        with ExitStack() as stack:
            for module in map(sys.modules.get, {*names, "trl.trainer.callbacks"}):
                for name, function in {"gather": gather, "gather_object": gather_object}.items():
                    if getattr(module, name, None) is getattr(accelerate.utils, name):
                        stack.enter_context(patch.object(module, name, function))
            yield


class _SplitOnlineTrainer(_SplitTrlTrainer):
    """This is the base class of the trainers that generate their own samples, in groups that may span replicas."""

    _trims_evaluation = False
    """A replica finds its rewards among those of all by its number, so all need equally many samples."""

    def create_accelerator_and_postprocess(self) -> None:
        if self.args.use_vllm or self.args.use_transformers_continuous_batching:
            raise ShardError(
                f"{type(self).__name__} generates with the split model's own generate(). vLLM and continuous batching "
                "cannot split a prompt, and may give the ranks of a replica different completions. Leave use_vllm and "
                "use_transformers_continuous_batching off."
            )
        super().create_accelerator_and_postprocess()
        _count_replicas(self.args, self.accelerator.num_processes)


def _count_replicas(args: Any, replicas: int) -> None:
    """Derive `generation_batch_size` or `steps_per_generation` from the replicas. The config has counted ranks."""
    if not hasattr(args, _HAS_OWN_BATCH):
        raise ShardError(
            f"This {type(args).__name__} has counted ranks where it must count replicas. Import "
            "shardwise.integrations.trl before you make it."
        )
    step = args.per_device_train_batch_size * replicas
    total = args.generation_batch_size if getattr(args, _HAS_OWN_BATCH) else step * args.steps_per_generation
    if total % step or total % args.num_generations:
        raise ShardError(
            f"The {replicas} replica(s) would generate {total} completions at a time, which must be a multiple of "
            f"num_generations={args.num_generations} and of the {step} in a step. The ranks of a replica share one "
            "batch, so raise per_device_train_batch_size or gradient_accumulation_steps."
        )
    args.generation_batch_size, args.steps_per_generation = total, total // step
    group = getattr(args, "num_generations_eval", None) or args.num_generations
    if args.eval_strategy != "no" and args.per_device_eval_batch_size * replicas % group:
        raise ShardError(
            f"The {replicas} replica(s) would evaluate {args.per_device_eval_batch_size * replicas} completions at a "
            f"time, which must be a multiple of the {group} for each prompt. The ranks of a replica share one batch, "
            "so raise per_device_eval_batch_size."
        )


_HAS_OWN_BATCH = "_shardwise_has_own_generation_batch"


def _note_what_is_given(config: Any) -> None:
    """Have a config class record whether the user gave `generation_batch_size`, which nothing tells later."""
    derive = config.__post_init__

    @wraps(derive)
    def note_and_derive(args: Any) -> None:
        setattr(args, _HAS_OWN_BATCH, args.generation_batch_size is not None)
        derive(args)

    config.__post_init__ = note_and_derive


_note_what_is_given(GRPOConfig)
_note_what_is_given(RLOOConfig)


class SplitSFTTrainer(_SplitTrlTrainer, SFTTrainer):
    """This is TRL's `SFTTrainer`, with each sequence split. It also takes `SplitTrainer`'s `dim` and `ranks`."""

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Return the mean loss over the whole step's tokens, as one process does. TRL's is over this replica's."""
        loss, *others = super().prediction_step(model, inputs, *args, **kwargs)
        if self.accelerator.num_processes > 1:
            labels = inputs["shift_labels"] if "shift_labels" in inputs else inputs["labels"][..., 1:]
            tokens = labels.ne(-100).sum().to(loss.device)
            with self._leaving_out_repeats():
                losses, counts = self.accelerator.gather((loss * tokens, tokens))
            loss = losses.sum() / counts.sum().clamp(min=1)
        return loss, *others


class SplitDPOTrainer(_SplitTrlTrainer, DPOTrainer):
    """This is TRL's `DPOTrainer`, with each sequence split. It also takes `SplitTrainer`'s `dim` and `ranks`."""


class SplitKTOTrainer(_SplitTrlTrainer, KTOTrainer):
    """This is TRL's `KTOTrainer`, with each sequence split. It also takes `SplitTrainer`'s `dim` and `ranks`."""


class SplitRewardTrainer(_SplitTrlTrainer, RewardTrainer):
    """This is TRL's `RewardTrainer`, with each sequence split. It also takes `SplitTrainer`'s `dim` and `ranks`."""


class SplitGRPOTrainer(_SplitOnlineTrainer, GRPOTrainer):
    """This is TRL's `GRPOTrainer`, with each sequence split. It also takes `SplitTrainer`'s `dim` and `ranks`."""


class SplitRLOOTrainer(_SplitOnlineTrainer, RLOOTrainer):
    """This is TRL's `RLOOTrainer`, with each sequence split. It also takes `SplitTrainer`'s `dim` and `ranks`."""


_SPLIT = {
    SFTTrainer: SplitSFTTrainer,
    DPOTrainer: SplitDPOTrainer,
    KTOTrainer: SplitKTOTrainer,
    RewardTrainer: SplitRewardTrainer,
    GRPOTrainer: SplitGRPOTrainer,
    RLOOTrainer: SplitRLOOTrainer,
}
_SUPPORTED = tuple(_SPLIT)


def _insert_split_base(cls: type) -> None:
    """Give a user's subclass of `SplitTrainer` and of a TRL trainer that trainer's split class as a base, or refuse."""
    nearest = next(kind for kind in cls.__mro__ if kind.__module__.startswith("trl."))
    if nearest not in _SPLIT:
        names = ", ".join(kind.__name__ for kind in _SPLIT)
        raise ShardError(
            f"{cls.__name__} cannot split TRL's {nearest.__name__}, which would count ranks where it must count "
            f"replicas. Use one of {names}, whose split classes are in shardwise.integrations.trl."
        )
    if not issubclass(cls, _SplitTrlTrainer):
        bases = [base for base in cls.__bases__ if base is not SplitTrainer]
        bases.insert(next(i for i, base in enumerate(bases) if issubclass(base, nearest)), _SPLIT[nearest])
        cls.__bases__ = tuple(bases)
