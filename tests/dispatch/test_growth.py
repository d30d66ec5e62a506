"""What eager code keeps from one call to the next: a bounded amount, and all that a captured CUDA graph reads."""

import sys
import tracemalloc
import weakref
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpu_check.capture import evict_everything
from shardwise._torch import device_cache
from tests.compare import split
from tests.ops.test_fusing import fused

pytestmark = pytest.mark.cpu_only


def attention_and_autocast(x):
    y = F.scaled_dot_product_attention(*[x[:, :1]] * 3, is_causal=True, dropout_p=0.1)
    with torch.autocast("cpu"):
        return F.group_norm(y @ torch.ones(4, 4), 1)


@pytest.mark.mesh(2)
def test_new_lengths_leave_nothing_behind(mesh):
    def kept_after(lengths):
        for length in lengths:
            attention_and_autocast(split(torch.randn(1, 2, length, 4), mesh, 2).requires_grad_()).sum().backward()
        evict_everything()
        sys._clear_type_cache()
        return tracemalloc.get_traced_memory()[0]

    kept_after([9])
    tracemalloc.start()
    try:
        # The log of collectives grows alike for any lengths, until it is full.
        start, repeated, varied = (kept_after(lengths) for lengths in ([10], [10] * 6, range(11, 17)))
        assert (varied - repeated) - (repeated - start) < 6 * 4096
    finally:
        tracemalloc.stop()


class Capture(TorchDispatchMode):
    """Notes the memory that ops read but that none of them has made, as a CUDA graph would hold its addresses."""

    def __init__(self):
        super().__init__()
        self.made, self.read = weakref.WeakSet(), []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if types and types != (torch.Tensor,):
            return NotImplemented
        given = [x.untyped_storage() for x in tree_leaves((args, kwargs)) if type(x) is torch.Tensor and x.numel()]
        self.read += [weakref.ref(memory) for memory in given if memory not in self.made]
        result = op(*args, **kwargs or {})
        self.made.update(x.untyped_storage() for x in tree_leaves(result) if type(x) is torch.Tensor)
        return result


@contextmanager
def capturing():
    with (
        patch.object(device_cache, "GRAPH_DEVICE", "cpu"),
        patch.multiple(torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True),
    ):
        yield


STEPS = {
    "reshard": lambda x: x.redistribute(placements=[Shard(3)]),
    "nearest": lambda x: F.interpolate(x, (50, 9)),
    "bilinear": lambda x: F.interpolate(x, (50, 9), mode="bilinear"),
    "dropout": F.dropout,
    "others": lambda x: (
        F.adaptive_avg_pool2d(F.avg_pool2d(F.pad(F.group_norm(x, 1), (0, 0, 1, 2), "reflect"), 3, 2, 1, True), 5)
        + F.scaled_dot_product_attention(*[x[:, :1]] * 3, is_causal=True).roll(1, 2).cumsum(2).softmax(2).mean()
    ),
}


@pytest.mark.mesh(2)
def test_what_a_capture_reads_outlives_the_caches(mesh):
    x, captures = split(torch.randn(2, 16, 36, 32), mesh, 2).requires_grad_(), {name: Capture() for name in STEPS}

    def step(name):
        torch.autograd.grad(STEPS[name](x).square().sum(), x)

    with fused(mesh), patch.dict(device_cache._READ_BY_GRAPHS):
        for name, capture in captures.items():
            step(name)
            with capturing(), capture:
                step(name)
        evict_everything()
        freed = [name for name, capture in captures.items() if any(memory() is None for memory in capture.read)]
        constants = [name for name, capture in captures.items() if len({*map(id, capture.read)}) > 1]
    assert not freed and constants == list(STEPS)


def test_what_a_capture_makes_is_not_kept():
    cached, cpu = device_cache.device_cache(2)(lambda n, device: torch.arange(n, device=device)), torch.device("cpu")
    with capturing():
        unfilled = cached(3, cpu)
    assert cached(3, cpu) is not unfilled and cached(3, cpu) is cached(3, cpu)
