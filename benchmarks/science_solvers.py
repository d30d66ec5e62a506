"""Solvers and post-processing: point sources, adjoint ODEs, quantiles, long FFTs and sliding windows."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fft, nn

from .science import Case


def wave(speed: Tensor) -> Tensor:
    """20 steps with a point source and fixed walls. The result is what a row of receivers records."""
    stencil = torch.tensor([[0.0, 1, 0], [1, -4, 1], [0, 1, 0]])[None, None]
    before, u, courant = torch.zeros_like(speed), torch.zeros_like(speed), speed.square()
    middle, records = len(speed) // 2, []
    for step in range(20):
        before, u = u, 2 * u - before + courant * F.conv2d(u[None, None], stencil, padding=1)[0, 0]
        u[middle - 2, middle] += 1 / (1 + step)
        u[0], u[-1] = 0, 0
        records.append(u[middle + 1].clone())
    return torch.stack(records)


def build_wave(quick: bool) -> tuple[Any, list[Tensor]]:
    side = 32 if quick else 1024
    return wave, [(0.3 + 0.2 * torch.rand(side, side)).requires_grad_()]


class NeuralOde(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.flow = Flow()

    def forward(self, y: Tensor) -> Tensor:
        from torchdiffeq import odeint_adjoint

        return odeint_adjoint(self.flow, y, torch.tensor([0.0, 1.0]), rtol=1e-3, atol=1e-3)[-1]


class Flow(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Conv2d(8, 16, 3, padding=1), nn.Tanh(), nn.Conv2d(16, 8, 3, padding=1))

    def forward(self, t: Tensor, y: Tensor) -> Tensor:
        return super().forward(y)


def build_ode(quick: bool) -> tuple[Any, list[Tensor]]:
    side = 16 if quick else 384
    return NeuralOde(), [torch.randn(1, 8, side, side)]


def robust_scale(x: Tensor) -> Tensor:
    low, high = x.quantile(torch.tensor([0.25, 0.75]))
    return (x - x.median()) / (high - low)


def build_quantiles(quick: bool) -> tuple[Any, list[Tensor]]:
    side = 32 if quick else 4096
    return robust_scale, [torch.randn(side, side)]


def fft_convolution(signal: Tensor, response: Tensor) -> Tensor:
    n = len(signal)
    return fft.irfft(fft.rfft(signal, 2 * n) * fft.rfft(response, 2 * n))[:n]


def build_convolution(quick: bool) -> tuple[Any, list[Tensor]]:
    length = 1024 if quick else 1 << 22
    return fft_convolution, [torch.randn(length, requires_grad=True), torch.randn(length) / length**0.5]


def build_windows(quick: bool) -> tuple[Any, list[Tensor]]:
    from monai.inferers import sliding_window_inference
    from monai.networks.nets import UNet

    net, window = UNet(3, 1, 14, (16, 32, 64), (2, 2), num_res_units=2).eval(), 8 if quick else 32
    volume = torch.randn(1, 1, 4 * window, 4 * window, 4 * window)
    return lambda x: sliding_window_inference(x, window, 1, net, mode="gaussian"), [volume]


CASES = [
    Case("Wave equation with a point source", "torch", build_wave, dim=0),
    Case("Neural ODE by the adjoint method", "torchdiffeq", build_ode, dim=2),
    Case("Quantiles and median of a field", "torch", build_quantiles, 0, lambda f, x: f(x), trains=False),
    Case("FFT convolution of one signal", "torch", build_convolution, dim=0),
    Case("MONAI sliding windows", "monai", build_windows, 2, lambda f, x: f(x), trains=False),
]
