"""This module has an `Accelerator` that treats a replica of several ranks as accelerate treats a process."""

import dataclasses
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any, cast

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, PartialState
from accelerate.scheduler import AcceleratedScheduler
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedDataParallelKwargs, recursively_apply
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shardwise._api.split.models import is_split, split
from shardwise._errors import ShardError
from shardwise._runtime.sync import no_sync
from shardwise._tensor.conversions import full
from shardwise._tensor.nests import map_leaves
from shardwise._tensor.placements import Dim
from shardwise._torch.modules import uncompiled
from shardwise.integrations._prepared import prepared_loader, samples_in_short_step
from shardwise.integrations._replicas import Ranks, Replicas, accumulating

__all__ = ["SplitAccelerator"]

_UNSUPPORTED = DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM, DistributedType.XLA


class SplitAccelerator(Accelerator):
    """This `Accelerator` splits each batch over `ranks` ranks, and is data-parallel over the rest.

    `prepare` passes models through `shardwise.split`, and gives all ranks of a replica the same batches.
    `num_processes`, `gather`, `reduce` and schedulers count replicas, so that nothing is counted once for each rank.

    Args:
        *args: The arguments of `Accelerator`.
        dim: The dim of the model's inputs to split, as for `shardwise.split`. Pass None if they are ShardTensors.
        ranks: How many ranks split one batch, by default all.
        **kwargs: The keyword arguments of `Accelerator`.
    """

    dataloader_config: Any
    ddp_handler: Any
    rng_types: list[Any]
    _prepares_evaluation = False
    _has_only_a_repeat: bool | None = None
    """In a short step of Trainer's evaluation, this says whether this replica only repeats a sample to keep up."""

    def __init__(self, *args: Any, dim: Dim, ranks: Ranks = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._start(dim, ranks)

    @classmethod
    def _replacing(cls, accelerator: Accelerator, dim: Dim, ranks: Ranks) -> "SplitAccelerator":
        """Return a `SplitAccelerator` with the state of the plain one that a trainer has made."""
        found = cls.__new__(cls)
        found.__dict__.update(vars(accelerator))
        found._start(dim, ranks)
        return found

    def _start(self, dim: Dim, ranks: Ranks) -> None:
        is_fsdp1 = self.distributed_type == DistributedType.FSDP and not self.is_fsdp2
        if self.distributed_type in _UNSUPPORTED or is_fsdp1 or self.parallelism_config:
            raise ShardError(
                "shardwise works beside accelerate's DDP and FSDP2, but not with FSDP1, DeepSpeed, Megatron-LM or a "
                "parallelism_config. Leave those out, and give the ranks that split a sample as ranks=."
            )
        if self.dispatch_batches:
            raise ShardError("dispatch_batches=True gives each rank other samples, which cannot be split. Turn it off.")
        self._dim, self._replicas = dim, Replicas(ranks, self.device.type)
        if dist.get_world_size() != self.state.num_processes:
            raise ShardError(
                f"The job has {dist.get_world_size()} ranks, but accelerate sees {self.state.num_processes}. Start it "
                "with torchrun. Without GPUs, also pass cpu=True, or use_cpu=True to TrainingArguments."
            )
        self.dataloader_config = dataclasses.replace(self.dataloader_config, dispatch_batches=False)
        if self._replicas.count == 1:  # accelerate then leaves the sampler on the global generator
            self.rng_types = [*self.rng_types, "torch"]
        self.ddp_handler = _ReplicaDdpKwargs(**vars(self.ddp_handler or DistributedDataParallelKwargs()))
        self.ddp_handler.group = self._replicas.group

    @property
    def num_processes(self) -> int:
        """This is the number of replicas, which is how many batches a step takes."""
        return self._replicas.count if "_replicas" in vars(self) else self.state.num_processes

    @property
    def is_last_process(self) -> bool:
        """This is true on the job's last rank. Accelerate would compare the rank with the number of replicas."""
        return self.state.is_last_process

    def _split(self, model: nn.Module) -> None:
        model = self.unwrap_model(model, keep_torch_compile=False)
        if not is_split(model):
            split(model, self._dim)
        if "torchmetrics" in sys.modules:
            import_module("shardwise.integrations.torchmetrics").count_once(model)
        self._replicas.sync_generators()

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        prepared = super().prepare(*args, device_placement=device_placement)
        # FSDP2 does not go through `prepare_model`, and may be the first to give some ranks their weights.
        for found in (prepared if len(args) > 1 else [prepared]) if self.is_fsdp2 else ():
            if isinstance(found, nn.Module):
                self._split(found)
        return prepared

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        self._split(model)
        if self.is_fsdp2:
            return super().prepare_model(model, device_placement, evaluation_mode)
        # All that `evaluation_mode` does is to leave DDP out, which one replica does not need.
        needs_ddp = not evaluation_mode and self._replicas.count > 1
        if not isinstance(uncompiled(model), DistributedDataParallel) and (needs_ddp or model not in self._models):
            # Accelerate would skip a model that was prepared for evaluation, or by another accelerator.
            cast(Any, model)._is_accelerate_prepared = False
        prepared = super().prepare_model(model, device_placement, not needs_ddp)
        # `accumulate`, `no_sync` and Transformers' Trainer all call this method of the model.
        inner: Any = uncompiled(prepared)
        has_ddp = isinstance(inner, DistributedDataParallel)
        inner.no_sync = partial(accumulating, inner, inner.no_sync) if has_ddp else partial(no_sync, inner)
        return prepared

    def join_uneven_inputs(self, *args: Any, **kwargs: Any) -> Any:
        """The ranks of a replica get equally many batches, so only replicas have to wait for each other."""
        return super().join_uneven_inputs(*args, **kwargs) if self._replicas.count > 1 else nullcontext()

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        def prepare(loader: Any) -> Any:
            with _as_processes(self._replicas):
                return super(SplitAccelerator, self).prepare_data_loader(loader, *args, **kwargs)

        if getattr(data_loader, "_is_accelerate_prepared", False):
            return prepare(data_loader)
        self._replicas.seed_workers(data_loader)
        found = prepared_loader(data_loader, prepare, self._replicas, self.split_batches, self._prepares_evaluation)
        self._dataloaders[-1] = found
        return found

    @contextmanager
    def _preparing_evaluation(self, trims: bool) -> Iterator[None]:
        self._prepares_evaluation = trims
        try:
            yield
        finally:
            self._prepares_evaluation = False

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        prepared.__class__, prepared.replicas = _Scheduler, self._replicas
        return prepared

    @contextmanager
    def split_between_processes(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with _as_processes(self._replicas), super().split_between_processes(*args, **kwargs) as found:
            share = found
        yield share

    def gather(self, tensor: Any) -> Any:
        """Gather whole tensors, one from each replica. They may differ in length."""

        def from_replicas(x: Tensor) -> Tensor:
            rows, is_repeat = torch.atleast_1d(full(x.detach())), self._has_only_a_repeat
            return self._replicas.concatenate(rows[:0] if is_repeat else rows, x.ndim > 0 or is_repeat is not None)

        return recursively_apply(from_replicas, tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        try:
            recursively_apply(lambda x: x, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        if use_gather_object:  # accelerate joins the lists of all ranks
            input_data = _whole(input_data)
            input_data = input_data if self._replicas.is_first_rank and not self._has_only_a_repeat else []
        found = super().gather_for_metrics(input_data, use_gather_object)
        if samples := samples_in_short_step(self.gradient_state.active_dataloader):
            return found[:samples] if use_gather_object else recursively_apply(lambda x: x[:samples], found)
        return found

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        is_copy = reduction == "sum" and not self._replicas.is_first_rank
        return super().reduce(
            map_leaves(lambda x, _: torch.zeros_like(x) if is_copy else x, _whole(tensor)), reduction, scale
        )

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        super().load_state(*args, **kwargs)
        self._replicas.sync_generators()  # the checkpoint may be of other ranks
        for loader in self._dataloaders:
            loader.is_resumed = True


def _whole(batch: Any) -> Any:
    return map_leaves(lambda x, _: full(x), batch)


@contextmanager
def _as_processes(replicas: Replicas) -> Iterator[None]:
    """Make accelerate's global states count replicas for a while, since its loaders and schedulers read them."""
    states = PartialState(), AcceleratorState()
    before = [(state.num_processes, state.process_index) for state in states]
    for state in states:
        state.num_processes, state.process_index = replicas.count, replicas.number
    try:
        yield
    finally:
        for state, numbers in zip(states, before, strict=True):
            state.num_processes, state.process_index = numbers


class _Scheduler(AcceleratedScheduler):
    """This scheduler takes one step for each replica, where accelerate's takes one for each process."""

    replicas: Replicas

    def step(self, *args: Any, **kwargs: Any) -> None:
        with _as_processes(self.replicas):
            super().step(*args, **kwargs)


class _ReplicaDdpKwargs(DistributedDataParallelKwargs):
    """These options have DDP reduce only between replicas, since gradients are equal within one already."""

    def to_kwargs(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return DistributedDataParallelKwargs(**fields).to_kwargs(*args, **kwargs) | {"process_group": self.group}
