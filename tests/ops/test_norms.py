"""Norms over split dims."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import shardwise
from shardwise._testing.saved import saved_bytes
from tests.compare import KINDS, check, split
from tests.traffic import on_all_ranks, traffic

SHAPE = (3, 6, 7, 5)
NORMS = {
    "batch": lambda: nn.BatchNorm2d(6),
    "batch_cumulative": lambda: nn.BatchNorm2d(6, momentum=None, affine=False),
    "group": lambda: nn.GroupNorm(3, 6),
    "instance": lambda: nn.InstanceNorm2d(6, affine=True, track_running_stats=True),
    "layer": lambda: nn.LayerNorm(SHAPE[2:]),
    "layer_bare": lambda: nn.LayerNorm(SHAPE[1:], elementwise_affine=False),
    "rms": lambda: nn.RMSNorm(SHAPE[1:]),
}


def built(name, dtype=torch.float32):
    norm = NORMS[name]().to(dtype)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    return norm


def with_buffers(norm, x):
    return [norm(x), *(buffer.clone() for buffer in norm.buffers())]


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize("name", NORMS)
def test_values_gradients_and_running_statistics(mesh, name):
    for dtype, tolerance in ((torch.float32, 1e-4), (torch.float64, 1e-10)):
        whole = torch.randn(SHAPE, dtype=dtype, requires_grad=True)
        for dims, kind in zip([(0, 2), (1, 3), (2, 3), (3, 0), (2, 1), (2, 2)], KINDS * 2):
            part = split(whole, mesh, dims[: mesh.ndim], kind)
            with shardwise.no_gather():
                check(with_buffers, [whole], [part], built(name, dtype), atol=tolerance, rtol=tolerance)


@pytest.mark.mesh(3)
@pytest.mark.parametrize("name", ["batch", "batch_cumulative", "group", "instance", "layer_bare", "layer", "rms"])
def test_long_rows(mesh, name):
    """These take kernels that reduce a row in one pass."""
    shape = (*SHAPE[:-1], 40)
    wide = {
        "layer_bare": nn.LayerNorm(shape[1:], elementwise_affine=False),
        "layer": nn.LayerNorm(shape[2:]),
        "rms": nn.RMSNorm(shape[1:], elementwise_affine=False),
    }
    norm = wide.get(name) or built(name)
    for dim, kind in ((2, "ragged"), (2, "empty"), (0, "ragged")):
        whole = torch.randn(shape, dtype=torch.float64, requires_grad=True)
        check(with_buffers, [whole], [split(whole, mesh, dim, kind)], copy.deepcopy(norm).double())

    whole, weights = (torch.randn(shape) + 1e3).requires_grad_(), torch.randn(shape)
    part, want = split(whole, mesh, 2), copy.deepcopy(norm).double()(whole.double())
    got = norm(part).full_tensor()
    assert_close(got.double(), want, atol=1e-3, rtol=1e-3)
    slopes = [torch.autograd.grad((y * weights).sum(), x)[0] for y, x in ((got, part), (want, whole))]
    assert_close(slopes[0].full_tensor(), slopes[1], atol=1e-3, rtol=1e-3)


@pytest.mark.mesh(3)
@pytest.mark.parametrize("name", NORMS)
def test_second_derivatives(mesh, name):
    def slope(norm, x):
        return torch.autograd.grad(norm(x).sin().sum(), x, create_graph=True)[0]

    whole = torch.randn(SHAPE, dtype=torch.float64, requires_grad=True)
    check(slope, [whole], [split(whole, mesh, 2, "empty")], built(name, torch.float64))


@pytest.mark.mesh(2)
@pytest.mark.parametrize("name", ["batch", "group", "instance", "layer"])
def test_a_large_mean_and_half_precision(mesh, name):
    for whole, tolerance in ((torch.randn(SHAPE) + 1e4, 5e-3), ((torch.randn(SHAPE) * 300).half(), 5e-3)):
        norm = built(name, whole.dtype)
        want = copy.deepcopy(norm).double()(whole.double())
        got = norm(split(whole, mesh, 2)).full_tensor()
        assert got.dtype is whole.dtype
        assert_close(got.double(), want, atol=tolerance, rtol=tolerance)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("name", ["batch", "group", "instance", "layer", "rms"])
def test_one_exchange_and_no_extra_copy(mesh, name):
    norm, whole = built(name), torch.randn(SHAPE, requires_grad=True)
    with saved_bytes(norm.parameters()) as saved, traffic() as seen:
        y = norm(split(whole, mesh, 2))
    assert y.requires_grad and seen.count == 1
    assert sum(on_all_ranks(saved.bytes)) < 1.2 * whole.nbytes


@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize("kind", ["ragged", pytest.param("empty", marks=pytest.mark.slow)])
def test_compiled(mesh, kind):
    net = nn.Sequential(*map(built, ["instance", "layer", "group", "batch"]))
    whole = torch.randn(SHAPE, requires_grad=True)
    run = torch.compile(with_buffers, backend="aot_eager", fullgraph=True)
    check(with_buffers, [whole], [split(whole, mesh, 2, kind)], net, run, atol=2e-3, rtol=1e-3)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("batch", [1, 2])
def test_large_pieces_with_an_offset_and_a_constant_channel(mesh, batch):
    whole = torch.randn(batch, 4, 150, 64, dtype=torch.float64) + 50
    whole[:, 0] = 3
    for norm in (nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.LayerNorm([150, 64])):
        whole.requires_grad_()
        check(
            lambda norm, x: norm(x),
            [whole],
            [split(whole, mesh, 2, "chunk")],
            module=norm.double(),
            atol=1e-8,
            rtol=1e-7,
        )


@pytest.mark.mesh(2)
def test_a_weight_that_is_computed_from_the_input_has_a_differentiable_gradient(mesh):
    def gradient(leaf):
        x = leaf * 1
        y = torch.nn.functional.layer_norm(x, (6,), x.tanh().mean(0))
        return torch.autograd.grad(y.sin().sum(), leaf, create_graph=True)

    whole = torch.randn(3, 6, dtype=torch.float64, requires_grad=True)
    check(gradient, [whole], [split(whole, mesh, 1, "ragged")])
