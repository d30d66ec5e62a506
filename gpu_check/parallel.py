"""Training beside data parallelism, on the replicas of a 2-D mesh, against one process on all samples."""

import copy
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import shardwise
from gpu_check.compare import Function, as_2d, autocast
from shardwise.testing._splits import split

LEARNING_RATE = 0.1


def convolutions() -> nn.Module:
    """The same small model at each call. It has two halos and a norm."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(4, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 4, 3, padding=1))


def _with_batch_norms() -> nn.Module:
    """The second norm follows global pooling, so its input is plain."""
    torch.manual_seed(0)
    first = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4))
    pooled = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.BatchNorm2d(4))
    return Function(lambda first, pooled, x: (first(x) + pooled(x)).tanh(), first, pooled)


def images(*batch: int) -> Tensor:
    """The same on every rank. Each channel of each image has a mean of its own."""
    randn = partial(torch.randn, generator=torch.Generator().manual_seed(1))
    return randn(*batch, 4, 21, 12) + randn(*batch, 4, 1, 1)


def loss_of(model: nn.Module, x: Tensor) -> Tensor:
    return nn.functional.mse_loss(model(x).float(), x.sin())


def train(model: nn.Module, batches: Iterable[Any], loss: Callable[[nn.Module, Any], Tensor] = loss_of) -> None:
    """Plain SGD, which unlike Adam notices a gradient that is off by a factor."""
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for batch in batches:
        loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()


def state_of(model: nn.Module) -> dict[str, Tensor]:
    """Copies of the weights and buffers, whole and on the CPU."""
    state: dict[str, Any] = model.state_dict()
    whole = {name: x.full_tensor() if hasattr(x, "placements") else x for name, x in state.items()}
    return {name: x.to("cpu", torch.float64, copy=True) for name, x in whole.items()}


def compare_updates(
    start: Mapping[str, Tensor], got: Mapping[str, Tensor], want: Mapping[str, Tensor], precision: str = "float32"
) -> float:
    """Raises AssertionError unless training has moved each tensor alike. Returns the largest share of a bound."""
    shares = []
    for name, old in start.items():
        bound = float((want[name] - old).norm()) * (1e-3 if precision == "float32" else 5e-2)
        error = float((got[name] - want[name]).norm())
        assert bound > 0, f"{name} has not changed in one process"
        assert error <= bound, f"the update of {name} is off by {error:.1e}, where {bound:.1e} is allowed"
        shares.append(error / bound)
    return max(shares)


def sync_batch_norm_on_the_cpu() -> AbstractContextManager[Any]:
    """Torch's layer refuses the CPU, but takes a custom backend. This tells that layer alone that the CPU is one."""
    name = torch._C._get_privateuse1_backend_name()

    @torch.compiler.disable
    def backend_name() -> str:
        caller = sys._getframe(2).f_code.co_filename  # the first is the wrapper of `disable`
        return "cpu" if caller == nn.modules.batchnorm.__file__ else name

    return patch.object(torch._C, "_get_privateuse1_backend_name", backend_name)


def _ddp(model: nn.Module, replicas: DeviceMesh) -> nn.Module:
    return DistributedDataParallel(model, process_group=replicas.get_group())


def _fsdp(model: nn.Module, replicas: DeviceMesh) -> nn.Module:
    for module in (next(model.children()), model):
        fully_shard(module, mesh=replicas)
    return model


def _data_parallel(
    build: Callable[[], nn.Module], wrap: Callable[[nn.Module, DeviceMesh], nn.Module], mesh: DeviceMesh, precision: str
) -> float:
    """Four ranks are two replicas with samples of their own. Fewer are one replica, wrapped over its own ranks."""
    apart = mesh.size() == 4
    replicas, space = (as_2d(mesh)["x"], as_2d(mesh)["y"]) if apart else (mesh, mesh)
    plain, batches = build().to(mesh.device_type), images(3, 4).to(mesh.device_type)
    start, model = state_of(plain), copy.deepcopy(plain)
    wrapped = wrap(model, replicas)
    nn.SyncBatchNorm.convert_sync_batchnorm(model)  # only now, since DDP refuses it on the CPU
    shardwise.sync(model, space)

    def loss(model: nn.Module, x: Tensor) -> Tensor:
        with autocast(mesh, precision):
            return loss_of(model, x)

    train(plain, batches, loss)
    own = batches.chunk(2, 1)[replicas.get_local_rank()] if apart else batches
    parts = [split(x, space, 2, kind) for x, kind in zip(own, ("filled", "empty", "last"), strict=True)]
    with sync_batch_norm_on_the_cpu() if mesh.device_type == "cpu" else nullcontext(), shardwise.no_gather():
        train(wrapped, parts, loss)
    return compare_updates(start, state_of(model), state_of(plain), precision)


PARALLEL: dict[str, Callable[[DeviceMesh, str], float]] = {
    "DDP": partial(_data_parallel, convolutions, _ddp),
    "FSDP2": partial(_data_parallel, convolutions, _fsdp),
    "SyncBatchNorm": partial(_data_parallel, _with_batch_norms, _ddp),
}
