"""The Fourier transform of one long signal, against one process."""

import pytest
from torch import fft
from torch.distributed.tensor import Shard

import shardwise
from tests.compare import check, split
from tests.ops.test_fourier import complex_, field


def of_one_signal(x):
    n = x.shape[-1]
    convolved = fft.irfft(fft.rfft(x, 2 * n) * fft.rfft(x.sin(), 2 * n))[..., :n]
    others = fft.fft(x), fft.ifft(complex_(x), norm="ortho"), fft.rfft(x, norm="forward"), fft.ihfft(x)
    return convolved, others, fft.irfft(complex_(x), n), fft.hfft(complex_(x), 4 * n)


@pytest.mark.mesh(2, 3)
@pytest.mark.parametrize(("shape", "kind"), [((64,), "chunk"), ((1, 1, 60), "empty"), ((1, 45), "ragged")])
def test_one_long_signal_stays_split(mesh, shape, kind):
    x = field(mesh, *shape)
    with shardwise.no_gather():
        check(of_one_signal, [x], [split(x, mesh, -1, kind)])
    spectrum = fft.rfft(split(x, mesh, -1, "chunk"), 4096)
    assert max(spectrum.piece_sizes()) <= 1.1 * 2049 / mesh.size()


@pytest.mark.mesh((2, 2))
def test_a_rank_may_have_none_of_the_signals(mesh):
    x = field(mesh, 1, 64)
    check(of_one_signal, [x], [shardwise.redistribute(x.detach(), mesh, [Shard(0), Shard(1)]).requires_grad_()])


@pytest.mark.mesh(2)
@pytest.mark.parametrize("length", [64, 6 * 101, 101 * 103])
def test_the_ends_of_a_real_signals_spectrum_have_the_angles_of_one_process(mesh, length):
    def angles(x):
        return [f(sign * x)[:: length // 2].angle() for f in (fft.rfft, fft.fft, fft.ihfft) for sign in (1, -1)]

    x = field(mesh, length).detach()
    check(angles, [x], [split(x, mesh, 0, "ragged")])
