"""Ops with windows along split dims: any piece sizes, and only halos travel."""

import random
from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import shardwise
from shardwise import ShardError, ShardTensor
from shardwise.testing._thresholds import thresholds
from tests.compare import check, split
from tests.helpers.saved import saved_bytes
from tests.traffic import on_all_ranks, traffic

MESHES = pytest.mark.mesh(3, (2, 2))


def cut_anywhere(whole, mesh, dims, rng):
    """Random cuts, so thin and empty pieces are common."""
    dims = rng.sample(list(dims), mesh.ndim) if len(dims) >= mesh.ndim else [dims[0], 0]
    sizes = {}
    for axis, dim in enumerate(dims):
        cuts = [0, *sorted(rng.randint(0, whole.shape[dim]) for _ in range(mesh.size(axis) - 1)), whole.shape[dim]]
        sizes[axis] = [b - a for a, b in pairwise(cuts)]
    return shardwise.redistribute(whole.detach(), mesh, [Shard(d) for d in dims], sizes=sizes).requires_grad_()


def trials(mesh, make, count=30, values=torch.randn, rows=24):
    """`make(rng, n)` gives a module or function for `n` spatial dims. Arguments that torch rejects are drawn again."""
    rng, done = random.Random(0), 0
    while done < count:
        n = rng.randint(1, 3)
        shape = (2, 4, *(rng.randint(3, rows // n) for _ in range(n)))
        whole = values(shape, dtype=torch.float64).requires_grad_()
        try:
            op = make(rng, n)
            op = op.double() if isinstance(op, nn.Module) else op
            op(whole)
        except (RuntimeError, ValueError, AssertionError):
            continue
        part, done = cut_anywhere(whole, mesh, range(2, n + 2), rng), done + 1
        with shardwise.no_gather():
            try:
                if isinstance(op, nn.Module):
                    check(lambda op, x: op(x), [whole], [part], op)
                else:
                    check(op, [whole], [part])
            except Exception as error:
                raise AssertionError(f"{op} on {part}") from error


def draw(rng, n, low, high):
    return tuple(rng.randint(low, high) for _ in range(n))


def conv(rng, n):
    geometry = draw(rng, n, 1, 5), draw(rng, n, 1, 3), draw(rng, n, 0, 3), draw(rng, n, 1, 2)
    mode = rng.choice(["zeros", "zeros", "circular", "reflect", "replicate"])
    return getattr(nn, f"Conv{n}d")(4, 8, *geometry, rng.choice([1, 2, 4]), rng.random() < 0.7, mode)


def same_conv(rng, n):
    return getattr(nn, f"Conv{n}d")(4, 4, draw(rng, n, 1, 5), padding="same", dilation=draw(rng, n, 1, 2))


def transposed(rng, n):
    geometry = draw(rng, n, 1, 5), draw(rng, n, 1, 3), draw(rng, n, 0, 2), draw(rng, n, 0, 1)
    return getattr(nn, f"ConvTranspose{n}d")(4, 2, *geometry, rng.choice([1, 2]), dilation=draw(rng, n, 1, 2))


def max_pool(rng, n):
    geometry = draw(rng, n, 2, 4), draw(rng, n, 1, 3), draw(rng, n, 0, 1), draw(rng, n, 1, 2)
    return getattr(nn, f"MaxPool{n}d")(*geometry, rng.random() < 0.5, rng.random() < 0.5)


def avg_pool(rng, n):
    geometry = draw(rng, n, 2, 4), draw(rng, n, 1, 3), draw(rng, n, 0, 1)
    divisor = [rng.choice([None, None, 3])] * (n > 1)
    return getattr(nn, f"AvgPool{n}d")(*geometry, rng.random() < 0.5, rng.random() < 0.5, *divisor)


def adaptive_avg(rng, n):
    return getattr(nn, f"AdaptiveAvgPool{n}d")(draw(rng, n, 1, 6))


def adaptive_max(rng, n):
    return getattr(nn, f"AdaptiveMaxPool{n}d")(draw(rng, n, 1, 5), True)


def interpolate(rng, n):
    mode = rng.choice(
        ["nearest", "nearest-exact", "area", *[["linear"], ["bilinear", "bicubic"], ["trilinear"]][n - 1] * 3]
    )
    options = {"align_corners": rng.random() < 0.4, "antialias": n == 2 and rng.random() < 0.4}
    size = rng.choice([{"size": draw(rng, n, 1, 25)}, {"scale_factor": rng.choice([2, 2, 4, 3, 1, 0.5, 0.3, 1.7])}])
    return partial(F.interpolate, mode=mode, **size, **(options if "linear" in mode or "cubic" in mode else {}))


def pad(rng, n):
    margins, mode = draw(rng, 2 * n, -1, 5), rng.choice(["circular", "reflect", "replicate"])

    def padded(x):
        for size, a, b in zip(x.shape[::-1], margins[::2], margins[1::2]):
            # Torch reads uninitialised memory if it wraps more rows than a crop has left.
            assert mode != "circular" or max(a, b) <= size + min(a, 0) + min(b, 0)
        return F.pad(x, margins, mode)

    return padded


def roll(rng, n):
    return partial(torch.roll, shifts=draw(rng, n + 1, -30, 30), dims=draw(rng, n + 1, 1, n + 1))


def shuffle(rng, n):
    assert n == 2
    return rng.choice([nn.PixelShuffle(2), nn.PixelUnshuffle(2), nn.PixelUnshuffle(3)])


def columns(rng, n):
    assert n == 2
    geometry = draw(rng, 2, 1, 3), draw(rng, 2, 1, 2), draw(rng, 2, 0, 2), draw(rng, 2, 1, 3)
    return lambda x: (y := F.unfold(x, *geometry), F.fold(y.sin(), x.shape[2:], *geometry))


def unfold(rng, n):
    dim, size, step = rng.randint(2, n + 1), rng.randint(1, 4), rng.randint(1, 4)
    return lambda x: x.unfold(dim, size, step).sin()


KINDS = [conv, same_conv, transposed, avg_pool, adaptive_avg, interpolate, pad, roll, shuffle, columns, unfold]


@MESHES
@pytest.mark.parametrize("make", KINDS, ids=lambda make: make.__name__)
def test_any_window_on_any_cuts(mesh, make):
    trials(mesh, make, 50 if make is interpolate else 25)


@MESHES
@pytest.mark.parametrize("make", [max_pool, adaptive_max], ids=lambda make: make.__name__)
def test_maxima_with_ties_and_infinities(mesh, make):
    trials(mesh, make, values=lambda shape, dtype: torch.randint(3, shape).to(dtype).log())


@pytest.mark.mesh(3)
@pytest.mark.parametrize("copy_bytes", [0, 1 << 30])
def test_second_derivatives_of_a_u_net(mesh, copy_bytes):
    net = nn.ModuleList([nn.Conv2d(2, 2, 3, padding=1), nn.ConvTranspose2d(2, 2, 4, 2, 1), nn.Conv2d(4, 1, 3)]).double()

    def penalty(net, x):
        skip = net[0](x).tanh()
        y = net[2](torch.cat([net[1](F.avg_pool2d(skip, 2)).tanh(), skip], 1)).tanh()
        return torch.autograd.grad(F.max_pool2d(y, 3, 2).square().sum(), x, create_graph=True)[0]

    whole = torch.randn(1, 2, 14, 8, dtype=torch.float64, requires_grad=True)
    for kind in ("chunk", "ragged", "empty"):
        with thresholds(COPY_BYTES=copy_bytes, WEIGHT_COPIES=0), shardwise.no_gather():
            check(penalty, [whole], [split(whole, mesh, 2, kind)], net)


@pytest.mark.mesh(2)
def test_split_channels_channels_last_and_autocast(mesh):
    def last(layer, x):
        return layer(x.contiguous(memory_format=torch.channels_last))

    layer, whole = nn.Conv2d(4, 4, 3, padding=1), torch.randn(1, 4, 9, 6, requires_grad=True)
    with shardwise.no_gather():
        y = check(lambda layer, x: layer(x), [whole], [split(whole, mesh, 1)], layer)
        assert y.placements == (Shard(2),)
        assert check(last, [whole], [split(whole, mesh, 2)], layer).stride() == last(layer, whole).stride()
        cast = torch.autocast(mesh.device_type, torch.bfloat16)(lambda layer, x: layer(x))
        assert check(cast, [whole], [split(whole, mesh, 2)], layer, atol=0.1, rtol=0.02).dtype is torch.bfloat16


@pytest.mark.mesh(2)
def test_a_nan_spreads_no_further_than_in_one_process(mesh):
    whole = torch.randn(1, 1, 12, 5)
    whole[0, 0, 4, 2] = torch.nan
    for op in (
        partial(F.interpolate, size=(7, 5), mode="bilinear"),
        partial(F.adaptive_avg_pool2d, output_size=(5, 5)),
    ):
        got, want = op(split(whole, mesh, 2)).full_tensor(), op(whole)
        assert got.isnan().any() and not (got.isnan() & ~want.isnan()).any()


@pytest.mark.mesh(4)
def test_only_halos_travel_and_only_pieces_are_kept(mesh):
    net = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.ReLU(), nn.Conv2d(2, 2, 3, padding=1), nn.ReLU())
    net.extend([nn.MaxPool2d(3, 2, 1), nn.ReLU(), nn.ConvTranspose2d(2, 2, 4, 2, 1)])
    whole = torch.randn(1, 2, 256, 8, requires_grad=True)
    with saved_bytes() as alone:
        kept = net(whole)
    with saved_bytes() as saved, traffic() as seen:
        got = net(split(whole, mesh, 2, "chunk"))
    assert_close(got.full_tensor(), kept)
    assert seen.count == 4
    assert seen.sent <= 8 * whole[:, :, :1].nbytes
    assert sum(on_all_ranks(saved.bytes)) < 1.1 * alone.bytes


@pytest.mark.mesh(2)
def test_windows_alias_their_tensor(mesh):
    whole = torch.arange(12.0)
    x = split(whole, mesh, 0)
    x.unfold(0, 2, 3).zero_()
    whole.unfold(0, 2, 3).zero_()
    overlapping = x.unfold(0, 3, 1)
    x.add_(1)
    with pytest.raises(ShardError, match="Overlapping windows"):
        overlapping[:, 0].zero_()
    assert_close(overlapping.full_tensor(), (whole + 1).unfold(0, 3, 1))


def u_net(net, x):
    skip = F.max_pool2d(net[0](F.pad(x, (1, 1, 1, 1), "circular")).relu(), 3, 1, 1)
    up = F.interpolate(net[1](skip), scale_factor=2, mode="bilinear")
    return net[2](torch.cat([up, skip], 1)).roll(1, 2)


@pytest.mark.mesh(2, timeout=400)
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_serves_many_lengths(mesh, backend):
    net = nn.ModuleList([nn.Conv2d(2, 2, 3), nn.Conv2d(2, 2, 3, 2, 1), nn.ConvTranspose2d(4, 2, 4, 2, 1)])
    run = torch.compile(u_net, backend=backend, fullgraph=True)
    for i, sizes in enumerate([(7, 9), (13, 7), (9, 21)]):
        whole = torch.randn(1, 2, sum(sizes), 6, requires_grad=True)
        part = shardwise.redistribute(whole.detach(), mesh, [Shard(2)], sizes=sizes).requires_grad_()
        # Inductor fixes the sizes in a convolution's backward, for plain tensors too.
        stance = "fail_on_recompile" if i and backend != "inductor" else "default"
        with torch.compiler.set_stance(stance), shardwise.no_gather():
            check(u_net, [whole], [part], net, run, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.mesh(2, timeout=400)
@pytest.mark.parametrize("make", [*KINDS, max_pool, adaptive_max], ids=lambda make: make.__name__)
def test_windows_compile(mesh, make):
    def compiled(rng, n):
        op = make(rng, n)
        op = op.double().requires_grad_(False) if isinstance(op, nn.Module) else op
        torch.compiler.reset()
        run = torch.compile(lambda x: op(x), backend="aot_eager", fullgraph=True)
        return lambda x: run(x) if isinstance(x, ShardTensor) else op(x)

    trials(mesh, compiled, 3)


@pytest.mark.mesh(3)
@pytest.mark.cpu_only
def test_a_halo_keeps_its_dtype_in_a_backward_under_cudas_autocast(mesh):
    """Unlike the CPU's, CUDA's autocast sums in float32. This gives the CPU's that rule."""

    def in_float32(x, *args, **kwargs):
        with torch.autocast("cpu", enabled=False):
            return x.float().sum(*args, **kwargs)

    whole = torch.randint(-3, 4, (1, 2, 5, 4)).bfloat16().requires_grad_()
    with torch.library._scoped_library("aten", "IMPL") as library, torch.autocast("cpu"):
        library.impl("sum.dim_IntList", in_float32, "AutocastCPU")
        for kind in ("empty", lambda total, count: [total, 0, 0], lambda total, count: [1, 0, total - 1]):
            x = split(whole, mesh, 2, kind)
            F.pad(x, (0, 0, 9, 9), mode="replicate").sum().backward()
            assert x.grad.full_tensor()[0, 0, :, 0].tolist() == [10, 1, 1, 1, 10]


@pytest.mark.mesh(2)
def test_second_derivative_of_pooling_with_an_empty_piece(mesh):
    def penalty(x):
        y = F.max_pool3d(x, (3, 2, 3), 2, ceil_mode=True)
        weights = torch.ones(y.shape, dtype=y.dtype, requires_grad=True)
        return torch.autograd.grad(y, x, weights, create_graph=True)

    whole = torch.randn(1, 2, 3, 6, 5, dtype=torch.float64, requires_grad=True)
    check(penalty, [whole], [split(whole, mesh, 2, "empty")])
