"""What one rank's share of a model's step costs after `split`, beside the plain model on that share.

This is the headline benchmark in bfloat16, for one GPU: a process plays the last of 2 ranks on a fake process group.
A step is forward and backward, run eagerly or replayed as one CUDA graph.
"""

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import shardwise
from benchmarks.harness import Timings, interleave
from benchmarks.steps import PRECISIONS, Job, baseline
from gpu_check.large_models import LARGE_MODELS
from gpu_check.timing import Kernels, kernels_of
from shardwise._torch.distributed import fake_world
from shardwise.testing._worker import rank_device

EAGER, GRAPH = MODES = ("eager", "CUDA graph")
WARM_UP = 2
"""Steps that plan, compile fused kernels and fill the allocator's pool."""

Steps = Mapping[str, Callable[[], object]]
"""The variants "split" and "plain"."""


class StepCost(NamedTuple):
    shape: tuple[int, ...]
    """That of the whole input."""
    timings: Timings
    host_ms: dict[str, float]
    """Until the last launch is queued."""
    kernels: dict[str, Kernels]
    """This is empty for a CUDA graph, which has the kernels of the eager step."""


def measure(name: str, mode: str) -> StepCost:
    gc.collect()  # a split model is in a cycle, and the last one may hold most of the device's memory
    torch.cuda.empty_cache()
    (kind, channels_last), on_gpu = LARGE_MODELS[name], rank_device() == "cuda"
    size, device = kind.size if on_gpu else kind.tiny_size, torch.get_device_module(rank_device())
    (precision,) = [one for one in PRECISIONS if one.autocast and one.channels_last == channels_last]
    # A capture needs a stream other than the default one, and its warm-up belongs on the same.
    with _as_last_of_two() as mesh, device.stream(device.Stream()):
        # A ViT is built for the size of its input.
        plain = Job.of(kind._replace(build=lambda size: kind.build(size // 2)), size, precision, half=True)
        split = Job.of(kind, size, precision)
        shardwise.split(split.model, kind.dim, mesh)
        steps: Steps = {"plain": baseline(plain), "split": split.step}
        for step in [*steps.values()] * WARM_UP:
            step()
        if mode == GRAPH:
            steps = {variant: _captured(step) for variant, step in steps.items()}
        timings, host_ms = _timed(steps, rounds=11 if on_gpu else 2)
        kernels = {variant: kernels_of(step, 2) for variant, step in steps.items() if mode == EAGER}
        return StepCost(tuple(split.x.shape), timings, host_ms, kernels)


def _captured(step: Callable[[], object]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        step()
    return graph.replay


def _timed(steps: Steps, rounds: int) -> tuple[Timings, dict[str, float]]:
    host: dict[str, list[float]] = {variant: [] for variant in steps}

    def noting_host(variant: str) -> Callable[[], None]:
        def run() -> None:
            began = time.perf_counter()
            steps[variant]()
            host[variant].append(time.perf_counter() - began)

        return run

    timings = interleave({variant: noting_host(variant) for variant in steps}, rounds)
    return timings, {variant: 1e3 * statistics.median(seconds) for variant, seconds in host.items()}


@contextmanager
def _as_last_of_two() -> Iterator[DeviceMesh]:
    """A rank gets back what it sends. Torch 2.11 leaves the buffers unwritten, so a label could be any number."""

    def all_to_all(group: Any, got: Tensor, sent: Tensor, *counts: Any) -> Any:
        _deliver(got, sent)
        return SimpleNamespace(wait=lambda: True)

    def sends_and_receives(batch: list[dist.P2POp]) -> list[Any]:
        sent = (call.tensor for call in batch if call.op is dist.isend)
        for got in (call.tensor for call in batch if call.op is dist.irecv):
            _deliver(got, next(sent, got[:0]))
        return []

    with (
        fake_world(1, 2),
        patch.object(dist.ProcessGroup, "alltoall_base", all_to_all),
        patch.object(dist, "batch_isend_irecv", sends_and_receives),
    ):
        yield init_device_mesh(rank_device(), (2,))


def _deliver(got: Tensor, sent: Tensor) -> None:
    got, sent = got.view(-1), sent.view(-1)[: got.numel()]
    got[: len(sent)].copy_(sent)
    if len(sent) < len(got):
        got[len(sent) :].zero_()
