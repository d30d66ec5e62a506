"""A step of fixed shapes as one CUDA graph. Capturing fails if an op waits for the device or reads from it."""

import copy
import functools
import gc
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.testing import assert_close

import shardwise
from gpu_check.compare import autocast
from shardwise._dispatch.dispatch import intercept_ops
from shardwise.testing._splits import split
from tests.helpers.counting import python_calls

PLANNERS = {
    "plan_route",
    "plan_halo",
    "Split.unflatten",
    "Exchange.__init__",
    "Call.__init__",
    "_Unpickler.persistent_load",
}


class _Model(nn.Module):
    """A halo, a norm's statistics, a resizing, an exchange of heads and a bucket."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(4, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.GELU())

    def forward(self, x: Tensor) -> Tensor:
        heads = (
            nn.functional.interpolate(self.stem(x), 80, mode="linear")
            .mT.unflatten(2, (4, 8))
            .transpose(1, 2)
            .contiguous()
        )
        return nn.functional.scaled_dot_product_attention(heads, heads, heads).float().square().mean()


def evict_everything() -> None:
    """Empties shardwise's bounded caches, as enough new lengths would."""
    for cache in [x for x in gc.get_objects() if type(x) is functools._lru_cache_wrapper]:
        if cache.cache_info().maxsize and str(getattr(cache, "__module__", "")).startswith("shardwise"):
            cache.cache_clear()
    intercept_ops()
    gc.collect()


def captured_step(mesh: DeviceMesh, precision: str, compiled: bool) -> torch.cuda.CUDAGraph | None:
    """Returns the graph. Gloo's waits block the host, so there the step is only called, and must plan nothing."""
    torch.manual_seed(0)
    plain = _Model().to(mesh.device_type)
    model, (first, second) = (
        shardwise.split(copy.deepcopy(plain), 2, mesh),
        torch.randn(2, 2, 4, 64).to(mesh.device_type),
    )
    x = split(first, mesh, 2, "filled") if compiled else first  # the ranks compare samples of a plain input
    if compiled:
        torch.compiler.reset()
        model.compile(fullgraph=True, dynamic=False)

    def step(model: nn.Module = model, x: Tensor = x) -> list[Tensor | None]:
        with autocast(mesh, precision):
            loss = model(x)
        model.zero_grad()
        loss.backward()
        return [shardwise.full(loss.detach()), *(weight.grad for weight in model.parameters())]

    device = torch.get_device_module(mesh.device_type)
    with device.stream(stream := device.Stream()):
        device.synchronize()
        step()
    device.synchronize()
    graph = (
        torch.cuda.CUDAGraph() if mesh.device_type == "cuda" and "nccl" in dist.get_backend(mesh.get_group()) else None
    )
    if graph is None:
        x.copy_(second)
    with torch.cuda.graph(graph, stream=stream) if graph else nullcontext(), python_calls() as calls:
        found = step()
    evict_everything()
    with device.stream(stream):  # these take the place of any table that the warm-up made and that is now freed
        zeros = [torch.zeros(64, device=mesh.device_type) for _ in range(8192)]
    device.synchronize()
    if graph is not None:
        x.copy_(second)
        graph.replay()
    device.synchronize()
    del zeros
    planners = PLANNERS if compiled else PLANNERS - {"Call.__init__"}  # which an eager decomposition makes at each call
    assert calls and not planners & set(calls), f"the second step plans: {planners & set(calls)}"
    tolerance = 1e-3 if precision == "float32" else 5e-2
    assert_close(found, step(plain, second), atol=tolerance, rtol=tolerance)
    return graph
