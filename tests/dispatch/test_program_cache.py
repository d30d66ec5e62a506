"""Cached plans follow torch's settings, and serve several threads."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from shardwise import full
from shardwise._dispatch import dispatch
from tests.compare import split


@contextmanager
def setting(get, put, value):
    before = get()
    put(value)
    try:
        yield
    finally:
        put(before)


CASES = {
    "logsumexp": lambda x, n: n.logsumexp(2),
    "integer to float": lambda x, n: (
        n.sin(),
        n / 2,
        n * 0.5,
        n.clone().sigmoid().cumsum(2),
        torch.where(n > 1, 1.0, 2),
    ),
    "reductions": lambda x, n: (x.sum(2), x.prod(2), x.softmax(2), x.var(2), x.norm(dim=2), x.cumsum(2), x + x),
    "half": lambda x, n: (x.bfloat16().sum(2), x.bfloat16() + x.bfloat16(), x.bfloat16().softmax(3)),
    "products": lambda x, n: (x.mT @ x, x @ x[0, 0, :4].sum(0), F.mse_loss(x, x * 2)),
    "convolution": lambda x, n: F.conv2d(x, x.new_ones(2, 2, 3, 3), padding=1),
    "norms": lambda x, n: (F.group_norm(x, 1), F.layer_norm(x, (5, 4)), F.layer_norm(x.bfloat16(), (4,))),
    "attention": lambda x, n: F.scaled_dot_product_attention(x, x, x),
    "fourier": lambda x, n: torch.fft.fft(n, dim=2),
    "moves": lambda x, n: (x.roll(1, 2), torch.cat([x, n], 2), x.reshape(4, 4, 5) * 1),
}


@pytest.mark.mesh(2)
@pytest.mark.filterwarnings("ignore::shardwise.GatherWarning")
def test_a_plan_made_under_one_setting_is_not_used_under_another(mesh):
    device = mesh.device_type
    settings = {
        "none": nullcontext,
        "float64": partial(setting, torch.get_default_dtype, torch.set_default_dtype, torch.float64),
        "bfloat16 autocast": partial(torch.autocast, device, torch.bfloat16),
        "float16 autocast": partial(torch.autocast, device, torch.float16),
        "inference": torch.inference_mode,
        "no_grad": torch.no_grad,
        "meta by default": partial(torch.device, "meta"),
        "math attention": partial(sdpa_kernel, SDPBackend.MATH),
        "no mkldnn": partial(setting, lambda: torch.backends.mkldnn.enabled, torch._C._set_mkldnn_enabled, False),
    }
    x, n = torch.rand(2, 2, 5, 4, requires_grad=True), torch.randint(4, (2, 2, 5, 4))
    parts = split(x, mesh, 2), split(n, mesh, 2)
    for order in (list(settings), list(reversed(settings)), ["bfloat16 autocast", "none"], ["inference", "none"]):
        dispatch.intercept_ops()
        for which in order:
            for name, case in CASES.items():
                with settings[which]():
                    found, want = case(*parts), case(x, n)
                found, want = ((ts if isinstance(ts, tuple) else (ts,)) for ts in (found, want))
                assert [t.dtype for t in found] == [t.dtype for t in want], (name, which)
                assert [t.requires_grad for t in found] == [t.requires_grad for t in want], (name, which)
                for ours, theirs in zip(found, want, strict=True):
                    tolerance = 0.05 if "autocast" in which or theirs.dtype is torch.bfloat16 else 1e-5
                    assert_close(full(ours), theirs, atol=tolerance, rtol=tolerance, msg=f"{name}, {which}")


@pytest.mark.mesh(2)
def test_a_plan_for_one_device_is_not_used_for_another(mesh):
    """Whether a kernel keeps channels last depends on the device."""
    whole = torch.randn(2, 3, 5, 4, device="cpu").contiguous(memory_format=torch.channels_last)
    x = split(whole, mesh, 0).contiguous(memory_format=torch.channels_last)
    dispatch.intercept_ops()
    x.to("meta").roll(1, 2)
    assert x.roll(1, 2).stride() == whole.roll(1, 2).stride()


@pytest.mark.mesh(2)
def test_threads_share_a_full_cache(mesh):
    whole = torch.arange(400.0).view(4, 100)
    x, rank = split(whole, mesh, 0, "chunk"), mesh.get_local_rank()

    def work(first):
        return [(x[:, first:stop] * 2).to_local() for stop in range(first, 100)]

    with (
        patch.object(dispatch._PROGRAMS, "limit", 8),
        setting(sys.getswitchinterval, sys.setswitchinterval, 1e-6),
        ThreadPoolExecutor(4) as threads,
    ):
        dispatch.intercept_ops()
        found = list(threads.map(work, range(12)))
        assert len(dispatch._PROGRAMS) <= 8
    own = whole.chunk(2)[rank]
    assert_close(found, [[own[:, first:stop] * 2 for stop in range(first, 100)] for first in range(12)])


@pytest.mark.mesh(2)
def test_a_cached_program_keeps_no_operand_alive(mesh):
    layers = [
        *CASES.values(),
        lambda x, n: F.batch_norm(x, *torch.ones(4, 2), training=True),
        lambda x, n: F.max_pool2d(x, 3, 2, 1, return_indices=True),
        lambda x, n: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        lambda x, n: (F.interpolate(x, scale_factor=2.0), F.interpolate(x, (7, 3), mode="bilinear")),
        lambda x, n: F.scaled_dot_product_attention(x, x, x, x[..., :1] > 0),
    ]
    dispatch.intercept_ops()
    x, n = split(torch.rand(2, 2, 5, 4, requires_grad=True), mesh, 2), split(torch.randint(4, (2, 2, 5, 4)), mesh, 2)
    for layer in layers:
        layer(x, n)
    alive = [weakref.ref(t) for t in (x, n, x._local, n._local)]
    del x, n
    gc.collect()
    assert dispatch._PROGRAMS and not any(ref() is not None for ref in alive)
