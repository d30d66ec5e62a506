"""Convolution, pooling and enlargement of large pieces, which are not copied, and their halos in graphs."""

import gc
import random
import weakref
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import shardwise
from benchmarks.kernels import kernels_of
from shardwise._collectives.halo import Halo, exchange_halo
from shardwise._collectives.margins import Margins
from shardwise._comm.exchange import Exchange
from shardwise._comm.groups import mesh_info_of
from shardwise._comm.transfer import Transfer
from shardwise._layout import Split
from shardwise._layout.halo import sliding, sliding_reach
from shardwise._ops.spatial import stencil_autograd
from shardwise.testing._thresholds import thresholds
from tests.compare import check, split
from tests.helpers.counting import Kernels, among_fake_ranks
from tests.ops.test_windows import avg_pool, conv, draw, same_conv, transposed, trials
from tests.traffic import on_all_ranks, traffic


@contextmanager
def as_large():
    """Every piece with an interior goes without a copy, and some rank must then have overwritten an edge."""
    with (
        thresholds(COPY_BYTES=0, WEIGHT_COPIES=0),
        patch.object(stencil_autograd, "_overwrite", wraps=stencil_autograd._overwrite) as overwrite,
    ):
        yield
    assert any(on_all_ranks(overwrite.called))


def max_pool(rng, n):
    geometry = draw(rng, n, 2, 4), draw(rng, n, 1, 3), draw(rng, n, 0, 1), draw(rng, n, 1, 2)
    return getattr(nn, f"MaxPool{n}d")(*geometry, ceil_mode=rng.random() < 0.5)


def enlarge(rng, n):
    mode = rng.choice([["linear"], ["bilinear", "bicubic"], ["trilinear"]][n - 1])
    return partial(F.interpolate, mode=mode, scale_factor=tuple(rng.choice([1, 2, 2, 4]) for _ in range(n)))


def padded_conv(rng, n):
    """The pad is mostly the one that keeps the size, so that the halo fits into its room."""
    kernel, mode = draw(rng, n, 2, 4), rng.choice(["Zero", "Zero", "Reflection", "Replication", "Circular"])
    sides = [side for k in kernel[::-1] for before in [rng.randrange(k)] for side in (before, k - 1 - before)]
    pad = getattr(nn, f"{mode}Pad{n}d")(sides if rng.random() < 0.8 else draw(rng, 2 * n, 0, 2))
    return nn.Sequential(pad, getattr(nn, f"Conv{n}d")(4, 4, kernel, draw(rng, n, 1, 2)))


def twice(make):
    """The op's own gradient as a result, so that a comparison of gradients takes second derivatives."""

    class WithGradient(nn.Module):
        def __init__(self, op):
            super().__init__()
            self.op = op

        def forward(self, x):
            return torch.autograd.grad(self.op(x).sin().sum(), x, create_graph=True)

    return lambda rng, n: WithGradient(make(rng, n))


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize(
    "make", [conv, same_conv, transposed, padded_conv, max_pool, avg_pool, enlarge], ids=lambda make: make.__name__
)
def test_any_window_on_large_pieces(mesh, make):
    def with_ties(shape, dtype):
        return torch.randint(3, shape).to(dtype).log()

    with as_large():
        trials(mesh, make, 25, with_ties if make is max_pool else torch.randn, rows=42)
        trials(mesh, twice(make), 5, rows=42)


HOT = {
    "3 x 3": (nn.Conv2d(8, 8, 3, padding=1), 2),
    "3 x 3, stride 2": (nn.Conv2d(8, 16, 3, 2, 1), 2),
    "7 x 7, stride 2": (nn.Conv2d(8, 16, 7, 2, 3), 2),
    # With AVX-512, torch's own backward of this layer corrupts the heap for a channels-last input of 8 channels.
    "1 x 1, stride 2": (nn.Conv2d(16, 16, 1, 2), 2),
    "dilated": (nn.Conv2d(8, 8, 3, padding=2, dilation=2), 2),
    "depthwise": (nn.Conv2d(8, 8, 7, padding=3, groups=8), 2),
    "transposed": (nn.ConvTranspose2d(8, 8, 4, 2, 1), 2),
    "1-D": (nn.Conv1d(8, 8, 5, padding=2), 1),
    "3-D": (nn.Conv3d(8, 8, 3, padding=1, groups=2), 3),
    "reflecting": (nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"), 2),
    "after a pad, stride 2": (nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(8, 8, 3, 2)), 2),
    "after a causal pad": (nn.Sequential(nn.ZeroPad3d((1, 1, 1, 1, 2, 0)), nn.Conv3d(8, 8, 3)), 3),
    "max pooling": (nn.MaxPool2d(3, 2, 1), 2),
    "average pooling": (nn.AvgPool2d(3, 1, 1), 2),
    "nearest": (nn.Upsample(scale_factor=2), 2),
    "bilinear": (nn.Upsample(scale_factor=2, mode="bilinear"), 2),
}


def bytes_of_a_step(layer, x, context):
    x = x.detach().requires_grad_()
    with context():
        gradient, results = layer(x).detach(), []
    with context():
        forward = kernels_of(lambda: results.append(layer(x)))
    backward = kernels_of(lambda: torch.autograd.grad(results[0], [x, *layer.parameters()], gradient))
    return sum(kernel.bytes for kernel in forward + backward)


@pytest.mark.parametrize("name", HOT)
def test_a_large_piece_moves_few_more_bytes_than_the_plain_layer(name):
    layer, n = HOT[name]
    whole = torch.randn(1, getattr(layer, "in_channels", 8), *[[1 << 15], [2048, 64], [1024, 4, 4]][n - 1])
    last = whole.movedim(1, -1).contiguous().movedim(-1, 1) if n > 1 else whole
    cases = [(whole, nullcontext), (last, partial(torch.autocast, "cpu", torch.bfloat16))]
    for rank, (values, context) in enumerate(cases):
        with among_fake_ranks(rank, 4) as mesh, thresholds(COPY_BYTES=0):
            x = shardwise.shard(values, 2, mesh).clone()
            ours, plain = (bytes_of_a_step(layer, piece, context) for piece in (x, x.to_local()))
            assert ours <= 1.15 * plain


@pytest.mark.mesh(3)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_rounds_the_edges_once(mesh, dtype):
    """Sums of these integers are exact in float32 and too long for `dtype`, so a second rounding would show."""
    whole, weight = (torch.randint(-40, 40, shape).to(dtype) for shape in ((1, 8, 24, 9), (8, 8, 3, 3)))
    with as_large():
        for op in (partial(F.conv2d, padding=1), partial(F.conv2d, stride=2, padding=1)):
            assert torch.equal(op(split(whole, mesh, 2, "chunk"), weight).full_tensor(), op(whole, weight))


@pytest.mark.mesh(3)
def test_gradients_in_bfloat16_are_nearly_as_exact_as_in_one_process(mesh):
    def gradients(x, weight):
        x, weight = x.requires_grad_(), weight.requires_grad_()
        y = shardwise.full(F.conv2d(x, weight, padding=1))
        return [shardwise.full(g).double() for g in torch.autograd.grad(y, (x, weight), seed.to(y.dtype))]

    whole, seed, weight = (torch.randn(shape).bfloat16() for shape in [(2, 16, 24, 16)] * 2 + [(16, 16, 3, 3)])
    with as_large():
        ours = gradients(split(whole, mesh, 2, "chunk"), weight)
    exact, plain = gradients(whole.double(), weight.double()), gradients(whole, weight)
    for i, rows in ((0, [7, 8, 15, 16]), (1, [0, 1, 2])):
        errors = [(found[i] - exact[i])[:, :, rows].norm() for found in (ours, plain)]
        assert errors[0] <= 2.2 * errors[1]


@pytest.mark.parametrize("name", ["3 x 3", "transposed", "reflecting", "max pooling", "bilinear"])
def test_a_pass_over_the_piece_lies_between_the_start_and_the_wait(name):
    def noting(owner, method):
        def noted(*args):
            done.append(kernels.bytes)
            return original(*args)

        original = getattr(owner, method)
        return patch.object(owner, method, noted)

    (layer, _), done = HOT[name], []
    with among_fake_ranks(1, 4) as mesh, thresholds(COPY_BYTES=0):
        x = shardwise.shard(torch.randn(1, 8, 1024, 8), 2, mesh).clone().requires_grad_()
        with noting(Exchange, "start"), noting(Transfer, "wait"), Kernels() as kernels:
            y = layer(x)
            torch.autograd.grad(y, x, y.detach())
        starts, waits = done[::2], done[1::2]
        assert len(done) == 4 and all(b - a > x.to_local().nbytes for a, b in zip(starts, waits))


@pytest.mark.mesh(2)
@pytest.mark.parametrize("keeps_convolutions", [True, False])
def test_a_selective_checkpoint_keeps_the_edges_right(mesh, keeps_convolutions):
    def policy(context, op, *args, **kwargs):
        keeps = (op is torch.ops.aten.convolution.default) == keeps_convolutions
        keeps = keeps and op in (torch.ops.aten.convolution.default, torch.ops.aten.copy_.default)
        return CheckpointPolicy.MUST_SAVE if keeps else CheckpointPolicy.PREFER_RECOMPUTE

    def region(layer, x):
        return layer(x).sin()

    contexts = partial(create_selective_checkpoint_contexts, policy)
    layer, whole = nn.Conv2d(2, 2, 3, padding=1).double(), torch.randn(1, 2, 12, 5).double().requires_grad_()
    with as_large():
        run = partial(checkpoint, region, use_reentrant=False, context_fn=contexts)
        check(region, [whole], [split(whole, mesh, 2, "chunk")], layer, run)


@pytest.mark.mesh(3)
@pytest.mark.parametrize("name", HOT)
def test_all_ranks_start_and_end_a_checkpoints_second_run_at_the_same_op(mesh, name):
    """They do if the layer saves tensors on all of them or on none. If not, only some would roll again."""

    def region(layer, x):
        return layer(x.sin().roll(1, 2))

    layer, n = HOT[name]
    whole = torch.randn(1, getattr(layer, "in_channels", 8), 24, *[6] * (n - 1), requires_grad=True)
    run = partial(checkpoint, region, use_reentrant=False)
    for sizes in ((0, 13, 11), (1, 0, 23), (0, 24, 0)):
        check(region, [whole], [shardwise.shard(whole, 2, mesh, sizes=sizes)], layer, run, atol=1e-4, rtol=1e-4)


def observed(layer, x):
    padded = F.pad(x, (1, 1, 1, 1), "reflect")
    y = layer(padded)
    return y, *torch.autograd.grad(y.sum(), padded, retain_graph=True)


def hooked(layer, x):
    padded = F.pad(x, (1, 1, 1, 1), value=2)
    padded.register_hook(lambda grad: grad * 3)
    return layer(padded)


def shared(layer, x):
    padded = F.pad(x, (1, 1, 1, 1), "replicate")
    return layer(padded), F.conv2d(padded, layer.weight[:, :, :2]), layer(padded), padded.sin()


def written(layer, x):
    return layer(F.pad(x, (1, 1, 1, 1)).mul_(2))


def read_on_one_rank(layer, x):
    padded = F.pad(x, (1, 1, 1, 1))
    if isinstance(padded, shardwise.ShardTensor) and torch.distributed.get_rank() == 1:
        padded.to_local()
    return layer(padded)


def checkpointed(layer, x):
    inside = checkpoint(lambda x: layer(F.pad(x, (1, 1, 1, 1))).sin(), x, use_reentrant=False)
    padded = F.pad(inside, (1, 1, 1, 1))
    return checkpoint(lambda: layer(padded).sin(), use_reentrant=False)


def read_in_one_run_of_a_checkpoint(layer, x):
    def region(runs, x):
        padded = F.pad(x, (1, 1, 1, 1), "reflect")
        if next(runs):
            padded.detach()
        return layer(padded).sin(), layer(padded.to(x.dtype, copy=True)).sin()

    return [checkpoint(region, iter(runs), x, use_reentrant=False) for runs in ([True, False], [False, True])]


def aliased(layer, x):
    padded, alias = F.pad(x.detach(), (1, 1, 1, 1)), F.pad(x.detach(), (1, 1, 1, 1))
    alias.data = padded
    padded.mul_(2)
    return layer(alias), alias


def differentiated(layer, x):
    return torch.autograd.grad(layer(F.pad(x, (1, 1, 0, 2), "reflect")).sin().sum(), x, create_graph=True)


def cast(layer, x):
    padded = F.pad(x.float(), (1, 1, 1, 1), "reflect")
    return layer(padded.double()), padded.double().sin(), padded.to(torch.float64, memory_format=torch.channels_last)


def without_gradients(layer, x):
    with torch.inference_mode():
        padded, y = F.pad(x, (1, 1, 1, 1)), layer(F.pad(x, (1, 1, 1, 1)))
    with torch.no_grad():
        return layer(padded), y.clone()


@pytest.mark.mesh(3)
@pytest.mark.parametrize("copy_bytes", [0, 1 << 30])
def test_the_room_that_a_pad_leaves_shows_nowhere(mesh, copy_bytes):
    layer, whole = nn.Conv2d(2, 2, 3).double(), torch.randn(2, 2, 19, 5).double().requires_grad_()
    uses = observed, hooked, shared, written, read_on_one_rank, checkpointed, differentiated, cast, without_gradients
    uses += read_in_one_run_of_a_checkpoint, aliased
    with thresholds(COPY_BYTES=copy_bytes, WEIGHT_COPIES=0):
        for use in uses:
            for values in (whole, whole.contiguous(memory_format=torch.channels_last)):
                check(
                    use,
                    [values],
                    [split(values, mesh, 2, "chunk")],
                    layer,
                    **({"atol": 1e-5, "rtol": 1e-5} if use is cast else {}),
                )


@pytest.mark.mesh(3, (2, 2))
def test_margins_give_the_rows_and_the_gradients_of_the_whole_exchange(mesh):
    info, rng = mesh_info_of(mesh), random.Random(0)
    for _ in range(150):
        edge, overshoots, specs = rng.choice(["constant", "replicate"]), rng.random() < 0.5, []
        for axis in info.axes:
            kernel, dilation, stride = rng.randint(1, 5), rng.randint(1, 2), rng.randint(1, 4)
            span, padding = (kernel - 1) * dilation + 1, rng.randint(0, 4 if edge == "constant" else kernel // 2)
            sizes = [rng.choice([0, 1, 2, 3, 7]) for _ in range(info.shape[axis])]
            sizes[rng.randrange(len(sizes))] += max(span - sum(sizes), 0)
            count = (sum(sizes) + 2 * padding - span + (stride - 1) * overshoots) // stride + 1
            spec = sliding(Split(1 + axis, (axis,), tuple(sizes)), count, span, stride, padding)
            specs.append(spec._replace(edge=edge, period=dilation))
        x = torch.randn(2, *(spec.source.size(info) for spec in specs), dtype=torch.float64).to(mesh.device_type)
        x, found = (x + mesh.get_rank()).requires_grad_(), []
        halo = Halo(info, specs, x.shape, 0.5)
        is_read = all(spec.result.size(info) for spec in specs)
        grad = torch.randn(halo.extended, dtype=x.dtype).to(x.device) * is_read
        ways = [halo]
        for are_constants in (True, False):
            with patch("shardwise._collectives.margins.is_concrete_int", return_value=are_constants):
                ways.append(Margins.of(halo, [sliding_reach(spec, overshoots) for spec in specs]) or halo)
        for way in ways:
            rows = exchange_halo(x, way, None)
            found.append((rows * is_read, torch.autograd.grad(rows, x, grad)))
        assert_close(found[1:], found[:1] * 2, msg=lambda text, specs=specs: f"{specs}: {text}")


@pytest.mark.mesh((2, 2), timeout=400)
def test_a_graph_makes_the_one_exchange_of_eager_code_on_a_2d_split(mesh):
    def function(layer, x):
        return F.interpolate(F.max_pool2d(layer(x), 3, 2, 1), scale_factor=2, mode="bilinear")

    layer, whole = nn.Conv2d(2, 2, 3, padding=1).requires_grad_(False), torch.randn(1, 2, 13, 12, requires_grad=True)
    x, found = split(whole, mesh, (2, 3), "chunk"), []
    for run in (function, torch.compile(function, backend="aot_eager", fullgraph=True)):
        check(function, [whole], [x], layer, run)
        with traffic() as seen:
            run(layer, x.clone()).to_local().sum().backward()
        found.append((seen.count, seen.sent))
    assert found[0] == found[1] and found[0][0] == 6


@pytest.mark.parametrize("name", ["3 x 3", "max pooling", "bilinear"])
def test_a_cached_program_keeps_no_tensor(name):
    with among_fake_ranks(1, 4) as mesh, thresholds():
        x = shardwise.shard(torch.randn(1, 8, 64, 8), 2, mesh).clone()
        HOT[name][0](x)
        left = weakref.ref(x)
        del x
        gc.collect()
        assert left() is None
