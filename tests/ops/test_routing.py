"""Ops whose traffic follows their values: sampling by a grid, sorting, experts, and filling by a mask."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import shardwise
from shardwise._torch.versions import before
from tests.compare import KINDS, check, split
from tests.large import large_from


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def near_identity(*shape, spread=0.1):
    theta = torch.eye(len(shape), len(shape) + 1, dtype=torch.float64)[None].expand(2, -1, -1)
    grid = F.affine_grid(theta, [2, 1, *shape], align_corners=True)
    return (grid + spread * torch.randn_like(grid)).requires_grad_()


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.slow
def test_grid_sample(mesh, mode, padding):
    x, dims = randn(2, 3, 33, 17), (2, 3)[: mesh.ndim]
    for corners, (spread, shift), kind in zip(
        (False, True) * 3, [(0.05, 0)] * 2 + [(0.05, 1.3), (0, -4), (2, 0)], KINDS * 2
    ):
        grid = (near_identity(20, 9, spread=spread).detach() + shift).requires_grad_()
        parts = [split(x, mesh, dims, kind), split(grid, mesh, [dim - 1 for dim in dims], kind)]
        with shardwise.no_gather():
            check(lambda x, grid, corners=corners: F.grid_sample(x, grid, mode, padding, corners), [x, grid], parts)


@pytest.mark.mesh(3)
@pytest.mark.parametrize("padding", ["zeros", "border"])
def test_grid_sample_on_the_pixels_themselves(mesh, padding):
    """The slope changes at each pixel, and at the border."""
    x = randn(2, 1, 33, 9)
    rows, columns = torch.meshgrid(*(torch.linspace(-1, 1, n, dtype=torch.float64) for n in (33, 9)), indexing="ij")
    grid = torch.stack([columns, rows], -1).repeat(2, 1, 1, 1).requires_grad_()
    parts = [split(x, mesh, 2), split(grid, mesh, 1)]
    check(lambda x, grid: F.grid_sample(x, grid, padding_mode=padding, align_corners=True), [x, grid], parts)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("how", ["eager", "compiled", "plain grid"])
def test_a_warp_sends_the_rows_that_it_reads(mesh, how):
    def warp(x, grid):
        return F.grid_sample(x, grid, align_corners=True)

    x, grid = randn(2, 1, 200, 6, 5), near_identity(200, 6, 5, spread=0.002)
    parts = [split(x, mesh, 2, "chunk"), grid if how == "plain grid" else split(grid, mesh, 1, "chunk")]
    run = {"eager": warp, "compiled": compiled(warp), "plain grid": shardwise.split(warp, {"x": 2}, mesh)}[how]
    with shardwise.no_gather():
        check(warp, [x, grid], parts, run=run)
        with shardwise.trace() as t:
            run(*parts)
    assert 0 < t.bytes < x.nbytes / 20


@pytest.mark.mesh(2, 3, (2, 2))
@pytest.mark.parametrize("descending", [False, True])
def test_sort_is_stable(mesh, descending):
    odd = torch.tensor([0.0, -0.0, torch.nan, torch.inf, -torch.inf, -torch.nan, 1e-40, -1.0], dtype=torch.float64)
    rows = [randn(500), odd.repeat(5), odd.half(), torch.randint(3, (1, 400)), torch.rand(9) > 0.5, torch.arange(2)]
    for x, kind in itertools.product([*rows, torch.tensor([2**63 - 1, -(2**63), 0])], KINDS):
        with shardwise.no_gather():
            check(lambda x: x.sort(stable=True, descending=descending), [x], [split(x, mesh, -1, kind)])


@pytest.mark.mesh(3)
@pytest.mark.parametrize("values", [1, 8, 10**6])
def test_a_sort_sends_in_proportion_to_the_piece(mesh, values):
    x = split(torch.randint(values, (30000,)), mesh, 0, "chunk")
    with shardwise.trace() as t:
        x.sort()
    assert max(record.bytes for record in t.records) <= 16 * 10000


def experts(x, weight, scores):
    """As Transformers routes them."""
    chosen, order = scores.topk(2).indices.reshape(-1).sort(stable=True)
    ends = torch.histc(chosen.float(), 4, 0, 3).cumsum(0, dtype=torch.int32)
    found = F.grouped_mm(x[order // 2], weight, offs=ends)
    return torch.empty_like(found).index_copy_(0, order, found).view(len(x), 2, -1).sum(1)


@pytest.mark.mesh(3)
@pytest.mark.cpu_only
@pytest.mark.parametrize("how", ["eager", "compiled"])
def test_experts(mesh, how):
    dtype, tolerance = (torch.float32, {}) if how == "eager" else (torch.bfloat16, {"atol": 0.3, "rtol": 0.05})
    x, weight = (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((24, 16), (4, 16, 8)))
    scores = torch.rand(24, 4) * torch.tensor([1, 0, 1, 1])
    for kind in KINDS if how == "eager" else ["ragged"]:
        parts = [split(x, mesh, 0, kind), weight, split(scores, mesh, 0, kind)]
        with shardwise.no_gather():
            check(
                experts, [x, weight, scores], parts, run=compiled(experts) if how == "compiled" else None, **tolerance
            )


def scaled(x, weight, by_row):
    scales = (x.float().abs().amax(1, True), torch.ones(1, 16)) if by_row else (torch.tensor(2.0), torch.tensor(0.5))
    left, right = (t.to(torch.float8_e4m3fn) for t in (x, weight))
    return torch._scaled_mm(left, right.T, *scales, out_dtype=torch.bfloat16)


COUNTS = {
    "histc": lambda x, weight: x.float().histc(5),
    "histc in a range": lambda x, weight: x.float().histc(3, 1, 4),
    "histc of one value": lambda x, weight: (x * 0.0).histc(4),
    "bincount": lambda x, weight: x[:, 0].bincount(minlength=3),
    "bincount with weights": lambda x, weight: x[:, 0].bincount(x[:, 1].float(), 12),
    "_int_mm": lambda x, weight: torch._int_mm(x.char(), weight.char().T),
    "_scaled_mm": lambda x, weight: scaled(x, weight, False),
    "_scaled_mm by row": lambda x, weight: scaled(x, weight, True),
}


@pytest.mark.mesh(3)
@pytest.mark.cpu_only
@pytest.mark.parametrize("name", COUNTS)
def test_counts_and_products_in_8_bits(mesh, name):
    if name == "_scaled_mm by row" and before("2.14"):
        pytest.skip("older torch has no such kernel for the CPU")
    x, weight = torch.randint(7, (20, 16)), torch.randint(4, (16, 16))
    for kind in KINDS:
        with shardwise.no_gather():
            check(COUNTS[name], [x, weight], [split(x, mesh, 0, kind), weight])


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize("mask_shape", [(2, 9, 1), (2, 9, 4), (9, 1)])
@pytest.mark.parametrize("how", ["eager", "in place", "compiled"])
@pytest.mark.slow
def test_masked_scatter(mesh, mask_shape, how):
    def fill(x, mask, source):
        return x.masked_scatter_(mask, source) if how == "in place" else x.masked_scatter(mask, source)

    wholes = x, mask, source = randn(2, 9, 4), torch.rand(mask_shape) > 0.6, randn(17, 4)
    for kind, dims in zip(KINDS, [(-2, -2, 0), (-2, None, None), (-1, -2, 1)]):
        parts = [t if dim is None else split(t, mesh, dim, kind) for t, dim in zip(wholes, dims)]
        check(fill, wholes, parts, run=compiled(fill) if how == "compiled" else None)
    with shardwise.no_gather(), torch.no_grad():
        fill(split(x, mesh, 1), split(mask, mesh, -2), split(source, mesh, 0))
        with pytest.raises(RuntimeError, match="out of bounds"):
            fill(split(x, mesh, 1), split(mask, mesh, -2), split(source[:1], mesh, 0))


@pytest.mark.mesh(3)
def test_unpooling_one_channel(mesh):
    def round_trip(x):
        return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape[2:])

    x = randn(1, 1, 23, 8)
    for kind in KINDS:
        with large_from(64), shardwise.no_gather():
            check(round_trip, [x], [split(x, mesh, 2, kind)], run=shardwise.split(round_trip, 2, mesh))
