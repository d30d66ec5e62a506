"""What a split layer costs the device, beside the plain layer on one piece.

One process plays rank 1 of 4 on a fake process group. So it has the GPU to itself, and the figures leave the
collectives out but count all that is done to pack, unpack and merge.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard
from torch.profiler import ProfilerActivity, profile

import shardwise
from gpu_check.compare import Function, autocast
from shardwise._torch.distributed import fake_world
from shardwise.testing._worker import rank_device

RANKS, STEPS = 4, 5


class Layer(NamedTuple):
    build: Callable[[], nn.Module]
    piece: tuple[int, ...]
    """On a GPU. The CPU, whose bfloat16 can be very slow, takes a 128th of the split dim."""
    dim: int
    attends: bool = False
    """The plain layer then gets one piece of queries and all keys, which is the same work."""


_IMAGE, _TOKENS = (2, 128, 256, 256), (2, 8192, 1024)

HOT_LAYERS = {
    "GELU": Layer(nn.GELU, _TOKENS, 1),
    "linear": Layer(lambda: nn.Linear(1024, 1024), _TOKENS, 1),
    "layer norm": Layer(lambda: nn.LayerNorm(1024), _TOKENS, 1),
    "dropout": Layer(lambda: nn.Dropout(0.1), _TOKENS, 1),
    "convolution": Layer(lambda: nn.Conv2d(128, 128, 3, padding=1), _IMAGE, 2),
    "batch norm": Layer(lambda: nn.BatchNorm2d(128), _IMAGE, 2),
    "group norm": Layer(lambda: nn.GroupNorm(32, 128), _IMAGE, 2),
    "max pooling": Layer(lambda: nn.MaxPool2d(3, 2, 1), _IMAGE, 2),
    "bilinear resizing": Layer(lambda: nn.Upsample(scale_factor=2, mode="bilinear"), _IMAGE, 2),
    "attention, heads exchanged": Layer(lambda: Function(F.scaled_dot_product_attention), (1, 16, 4096, 64), 2, True),
    "attention, ring": Layer(lambda: Function(F.scaled_dot_product_attention), (1, 1, 16384, 64), 2, True),
}


class Cost(NamedTuple):
    """Of one forward and backward pass."""

    device_ms: float
    launches: int
    host_ms: float
    """Until the last launch is queued."""


def measure(name: str, precision: str) -> tuple[Cost, Cost]:
    """The split layer's cost, and the plain layer's."""
    layer, device = HOT_LAYERS[name], rank_device()
    shape = [n // 128 if dim == layer.dim and device == "cpu" else n for dim, n in enumerate(layer.piece)]
    whole = [n * RANKS if dim == layer.dim else n for dim, n in enumerate(shape)]
    piece = torch.randn(shape, device=device, dtype=getattr(torch, precision))
    with fake_world(1, RANKS):
        mesh = init_device_mesh(device, (RANKS,))
        x = shardwise.ShardTensor.from_local(piece, mesh, [Shard(layer.dim)], "chunk", whole)
        keys = [torch.randn(whole, device=device, dtype=piece.dtype) for _ in range(2 * layer.attends)]
        split, plain = [x.clone() for _ in range(1 + len(keys))], [piece, *keys]
        return _cost(layer.build().to(device), split, mesh, precision), _cost(
            layer.build().to(device), plain, mesh, precision
        )


def _cost(model: nn.Module, inputs: Sequence[Tensor], mesh: DeviceMesh, precision: str) -> Cost:
    on_gpu, device = mesh.device_type == "cuda", torch.get_device_module(mesh.device_type)
    leaves = [x.detach().requires_grad_() for x in inputs]
    with autocast(mesh, precision):
        gradient = torch.randn_like(model(*leaves).detach())

    def step() -> float:
        began = time.perf_counter()
        with autocast(mesh, precision):
            output = model(*leaves)
        torch.autograd.grad(output, [*leaves, *model.parameters()], gradient)
        seconds = time.perf_counter() - began
        device.synchronize()
        return seconds

    host = statistics.median([step() for _ in range(2 * STEPS)][STEPS // 2 :])
    kernels = kernels_of(step, STEPS)
    return Cost(kernels.total_ms if on_gpu else 1e3 * host, kernels.total_launches, 1e3 * host)


class Kernels(NamedTuple):
    """Those of one call, by the op that launched them. On the CPU, a launch is an aten call that calls no other."""

    ms: dict[str, float]
    launches: dict[str, float]

    @property
    def total_ms(self) -> float:
        return sum(self.ms.values())

    @property
    def total_launches(self) -> int:
        return round(sum(self.launches.values()))


def kernels_of(step: Callable[[], object], calls: int) -> Kernels:
    """Profile so many calls of `step`, and return their mean."""
    on_gpu, found = rank_device() == "cuda", Kernels(defaultdict(float), defaultdict(float))
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu], acc_events=True) as profiler:
        for _ in range(calls):
            step()
        torch.get_device_module(rank_device()).synchronize()
    events: list[Any] = list(profiler.events())
    for event in events:
        if on_gpu:
            microseconds, launches = sum(kernel.duration for kernel in event.kernels), len(event.kernels)
        elif event.name.startswith("aten::"):
            microseconds, launches = event.self_cpu_time_total, not event.cpu_children
        else:
            continue
        found.ms[event.name] += microseconds / calls / 1e3
        found.launches[event.name] += launches / calls
    return found
