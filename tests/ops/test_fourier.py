"""Fourier transforms along split dims, against one process."""

import pytest
import torch
from torch import fft
from torch.distributed.tensor import Shard

import shardwise
from shardwise import GatherWarning
from tests.compare import check, split
from tests.traffic import traffic


def complex_(x):
    return torch.complex(x, x.cos())


TRANSFORMS = {
    "1-D": lambda x: (fft.fft(x), fft.ifft(complex_(x), dim=-2, norm="ortho"), fft.rfft(x), fft.ihfft(x, dim=-2)),
    "to real": lambda x: (
        fft.irfft(complex_(x)),
        fft.hfft(complex_(x), 7, -2),
        fft.irfft2(complex_(x), norm="forward"),
    ),
    "2-D": lambda x: (fft.fft2(x), fft.ifft2(complex_(x)), fft.rfft2(x, norm="ortho"), fft.rfft2(x, dim=(-1, -2))),
    "all dims": lambda x: (
        fft.fftn(complex_(x)),
        fft.rfftn(x),
        fft.irfftn(complex_(x), (5, 6), (-2, -1)),
        fft.ifftn(x),
    ),
    "hermitian": lambda x: (fft.hfft2(complex_(x)), fft.ihfftn(x, norm="ortho")),
    "resized": lambda x: (fft.fft(x, 9), fft.rfft(x, 3, -2), fft.rfft2(x, (7, 4)), fft.irfft2(complex_(x), (3, 13))),
    "shifts": lambda x: (fft.fftshift(fft.fft2(x)), fft.ifftshift(x, -1)),
}


def field(mesh, *shape):
    return torch.randn(shape, dtype=torch.float64, device=mesh.device_type, requires_grad=True)


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform_matches_one_process_without_gathering(mesh, name):
    one = [((5, 6), -2, "ragged"), ((1, 1, 5, 6), -1, "empty"), ((3, 5, 6), -1, "last")]
    two = [((1, 5, 6), (-2, -1), "ragged"), ((2, 5, 6), (-1, 0), "empty"), ((2, 2, 5, 6), (-1, -2), "last")]
    for shape, dims, kind in one if mesh.ndim == 1 else two:
        x = field(mesh, *shape)
        with shardwise.no_gather():
            check(TRANSFORMS[name], [x], [split(x, mesh, dims, kind)])


def spectral_layer(x, weight):
    spectrum = fft.fftshift(fft.rfft2(x), -2)
    return fft.irfft2(fft.ifftshift(torch.einsum("bixy,ioxy->boxy", spectrum, weight), -2), x.shape[-2:])


def spectral_inputs(mesh, height, kind):
    x, weight = field(mesh, 2, 8, height, 6), complex_(field(mesh, 8, 8, 1, 4)).detach().requires_grad_()
    return (x, weight), (split(x, mesh, 2, kind), weight)


@pytest.mark.mesh(2)
def test_a_round_trip_takes_two_exchanges_and_ends_on_the_dim_that_it_left(mesh):
    x = split(field(mesh, 8, 8, 6, 6), mesh, 2, "chunk")
    with traffic() as seen:
        spectrum = fft.rfft2(x)
        back = fft.irfft2(spectrum)
    assert seen.count == 2 and seen.sent == spectrum.to_local().nbytes
    assert spectrum.placements == (Shard(3),)
    assert back.placements == x.placements and back.piece_sizes() == x.piece_sizes()
    assert spectrum.stride() == fft.rfft2(x.full_tensor().to("meta")).stride()
    with shardwise.no_gather():
        check(spectral_layer, *spectral_inputs(mesh, 5, "ragged"))


@pytest.mark.mesh(2)
def test_padding_does_not_travel(mesh):
    x = split(field(mesh, 4, 6), mesh, 1, "chunk")
    with traffic() as seen:
        fft.rfft(x, 60)
    assert seen.sent == x.to_local().nbytes // 2


@pytest.mark.mesh(2)
def test_second_derivatives(mesh):
    def function(x):
        return torch.autograd.grad(fft.irfft2(fft.rfft2(x).square()).sin().sum(), x, create_graph=True)

    x = field(mesh, 5, 4)
    with shardwise.no_gather():
        check(function, [x], [split(x, mesh, 0, "empty")])


@pytest.mark.mesh(2)
def test_a_single_signal_of_prime_length_is_gathered_with_a_warning(mesh):
    x = field(mesh, 1, 1, 7)
    with pytest.warns(GatherWarning, match="fft"):
        check(fft.rfft, [x], [split(x, mesh, 2)])


@pytest.mark.slow
@pytest.mark.mesh(2, (2, 2), timeout=400)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled(mesh, backend):
    def function(x):
        return fft.irfft2(fft.rfft2(x) * fft.rfft2(x.cos()), x.shape[-2:])

    run = torch.compile(function, backend=backend, fullgraph=True)
    for height, kind in ((8, "ragged"), (9, "empty"))[: 2 // mesh.ndim]:
        x = field(mesh, 1, 1, height, 10)
        with shardwise.no_gather():
            check(function, [x], [split(x, mesh, (2, 3)[: mesh.ndim], kind)], run=run)


@pytest.mark.slow
@pytest.mark.mesh(2, timeout=400)
def test_compiled_spectral_layer(mesh):
    run = torch.compile(spectral_layer, backend="aot_eager", fullgraph=True)
    with shardwise.no_gather():
        check(spectral_layer, *spectral_inputs(mesh, 9, "ragged"), run=run)
