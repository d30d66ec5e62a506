"""Patterns of scientific models, which must give one process's values without needless traffic or work."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import fft, nn

import shardwise
from shardwise._dispatch import scaling
from tests.compare import KINDS, check, split
from tests.large import large_from, warned
from tests.traffic import traffic


@pytest.mark.mesh(2)
@pytest.mark.parametrize("cut, windows", [(0, 0), (2, 0), (23, 4), (25, 4), (26, 4), (27, 5), (47, 8), (48, 8)])
def test_a_cut_moves_to_the_closest_edge_of_a_window(mesh, cut, windows):
    x = torch.randn(2, 48, 3, requires_grad=True)
    part = shardwise.shard(x.detach(), 1, mesh, sizes=(cut, 48 - cut)).requires_grad_()
    found = check(lambda x: x.view(2, 8, 6, 3).softmax(2), [x], [part])
    assert found.to_local().shape[1] == (windows, 8 - windows)[mesh.get_local_rank()]


def low_modes(x):
    """A Fourier layer that writes the modes which it keeps into zeros."""
    spectrum = fft.fftshift(fft.rfft2(x), -2)
    kept = torch.zeros(spectrum.shape, dtype=spectrum.dtype, device=x.device)
    kept[:, 12:20, :5] = spectrum[:, 12:20, :5] * 2
    return fft.irfft2(fft.fftshift(kept, -2), x.shape[-2:])


@pytest.mark.mesh(2, 3)
def test_a_spectrum_that_is_written_into_zeros_moves_once_each_way(mesh):
    x, run = torch.randn(2, 32, 32, dtype=torch.float64, requires_grad=True), shardwise.split(low_modes, 1, mesh)
    with large_from(4096):
        for kind in KINDS:
            check(low_modes, [x], [split(x, mesh, 1, kind)], run=run)
        with traffic() as seen:
            found = run(x.detach())
    assert seen.count == 2 and found.placements[0].dim == 1


@pytest.mark.mesh(2, 3)
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_resizing_with_aligned_corners_sends_nothing_if_the_split_dim_keeps_its_size(mesh, mode):
    def resized(x):
        return F.interpolate(x, (11, 7), mode=mode, align_corners=True)

    x = torch.randn(1, 2, 11, 5, dtype=torch.float64, requires_grad=True)
    for kind in KINDS:
        check(resized, [x], [split(x, mesh, 2, kind)])
    part = split(x, mesh, 2, "chunk")
    with traffic() as seen:
        resized(part)
    assert seen.count == 0


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.randn(40, 40))

    def forward(self, x):
        return x + self.mask.unsqueeze(0)


@pytest.mark.mesh(2)
def test_a_model_is_searched_for_its_buffer_once(mesh):
    model, x = shardwise.split(Masked(), 1, mesh), torch.randn(2, 40, 40)
    with large_from(2048), warned() as heard, patch.object(scaling, "origins_of", wraps=scaling.origins_of) as search:
        for _ in range(3):
            model(x)
    assert search.call_count == 1 and not heard
