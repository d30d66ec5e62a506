"""This module has the strategies for Lightning Fabric."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lightning.fabric.strategies import DDPStrategy, ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardwise._api.split.models import is_split, split
from shardwise._io.loader.loader import DataLoader
from shardwise._tensor.conversions import full
from shardwise._tensor.placements import Dim
from shardwise.integrations._replicas import Ranks, accumulating
from shardwise.integrations._strategy import ReplicaStrategy
from shardwise.integrations.torchmetrics import count_once

__all__ = ["SplitModelParallelStrategy", "SplitStrategy"]


class _SplitModules(ReplicaStrategy):
    """This mixin passes each module that Fabric sets up through `shardwise.split`."""

    def _split(self, module: nn.Module) -> nn.Module:
        if not is_split(module):
            split(module, self._dim)
        self._replicas.sync_generators()
        return count_once(module)

    def process_dataloader(self, dataloader: Any) -> Any:
        self._refuse_unshared_stream(dataloader, "leave this loader out of setup_dataloaders")
        return super().process_dataloader(dataloader)

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        tensor = full(tensor) if isinstance(tensor, Tensor) else tensor
        return super().all_reduce(tensor, self._group_for(group), reduce_op)


class SplitStrategy(_SplitModules, DDPStrategy):
    """This strategy splits each batch over `ranks` ranks, and uses DDP over the rest.

    A loader's batch size is then for each replica.

    Args:
        dim: The dim of the model's inputs to split, as for `shardwise.split`. Pass None if they are ShardTensors.
        ranks: How many ranks split one batch, by default all.
        **kwargs: The options of Fabric's `DDPStrategy`. With one replica there is no DDP, so DDP's own do nothing.
    """

    def __init__(self, dim: Dim, ranks: Ranks = None, **kwargs: Any) -> None:
        super().__init__(dim=dim, ranks=ranks, **kwargs)
        self._backward_sync_control = _BackwardSyncControl()

    def setup_module(self, module: nn.Module) -> Any:
        if self._replicas.count == 1:
            return _OnlyReplica(self._split(module))
        self._ddp_kwargs["process_group"] = self._replicas.group
        return super().setup_module(self._split(module))

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return super().get_module_state_dict(_unwrapped(module))

    def load_module_state_dict(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        super().load_module_state_dict(_unwrapped(module), *args, **kwargs)


class _BackwardSyncControl:
    """This carries out `fabric.no_backward_sync`, both within a replica and between replicas."""

    def no_backward_sync(self, module: Any, enabled: bool) -> AbstractContextManager[object]:
        return accumulating(module, module.no_sync) if enabled else nullcontext()


class _OnlyReplica(nn.Module):
    """This wrapper takes DDP's place if there is one replica.

    Fabric applies its precision to methods other than `forward` only through a wrapper.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def no_sync(self) -> AbstractContextManager[None]:
        return nullcontext()


def _unwrapped(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, _OnlyReplica) else module


class SplitModelParallelStrategy(_SplitModules, ModelParallelStrategy):
    """This strategy splits each batch as `SplitStrategy` does, and uses FSDP2 in place of DDP.

    Args:
        parallelize_fn: A function that takes the model and a mesh, applies `fully_shard`, and returns the model. The
            mesh's dim "data_parallel" has all ranks.
        dim: The dim to split, as for `SplitStrategy`.
        ranks: How many ranks split one batch, by default all.
        **kwargs: The options of Fabric's `ModelParallelStrategy`.
    """

    def __init__(
        self, parallelize_fn: Callable[[Any, DeviceMesh], Any], dim: Dim, ranks: Ranks = None, **kwargs: Any
    ) -> None:
        super().__init__(parallelize_fn, dim=dim, ranks=ranks, tensor_parallel_size=1, **kwargs)

    def setup_environment(self) -> None:
        self._set_world_ranks()
        self._data_parallel_size = self.world_size
        super().setup_environment()

    def setup_module(self, module: nn.Module) -> nn.Module:
        return self._split(super().setup_module(module))

    def load_checkpoint(self, path: Any, state: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Load a checkpoint, and resume any `shardwise.DataLoader` in `state`.

        Fabric's own method would put a loader's stored state in the loader's place, and leave the loader at its start.
        """
        given = state if isinstance(state, dict) else {}
        loaders = {key: one for key, one in given.items() if isinstance(one, DataLoader)}
        remainder = super().load_checkpoint(path, state, *args, **kwargs)
        for key, loader in loaders.items():
            if state[key] is not loader:
                loader.load_state_dict(state[key])
                state[key] = loader
        return remainder
