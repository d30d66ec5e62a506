"""The local layers of torch-harmonics on their real kernels, wherever it is installed."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest import SkipTest

from torch.distributed.device_mesh import DeviceMesh

from gpu_check.recurrent_libraries import against_one_process

CHANNELS, FINE, COARSE = 16, (33, 64), (17, 32)


def _check(kind: str, grid: tuple[int, int], *args: Any, **options: Any) -> Any:
    def check(mesh: DeviceMesh, precision: str) -> float:
        if not find_spec("torch_harmonics"):
            raise SkipTest("it needs torch-harmonics")
        build = partial(getattr(import_module("torch_harmonics"), kind), *args, **options)
        return against_one_process(build, (2, CHANNELS, *grid), 2, mesh, precision)

    return check


_CONVOLUTION = partial(_check, "DiscreteContinuousConvS2", FINE, CHANNELS)

SPHERE = {
    # The functions of the harmonic basis share their support, which the kernels for tensor cores need.
    "DISCO convolution": _CONVOLUTION(CHANNELS, FINE, COARSE, (2, 2), basis_type="harmonic"),
    "DISCO convolution, fused": _CONVOLUTION(CHANNELS // 2, FINE, FINE, (3, 3), fused=True),
    "DISCO convolution, transposed": _check("DiscreteContinuousConvTransposeS2", COARSE, CHANNELS, 8, COARSE, FINE, 3),
    # The gradient of the keys' bias would be rounding noise, since softmax cancels that bias.
    "attention on a sphere": _check("NeighborhoodAttentionS2", FINE, CHANNELS, FINE, FINE, num_heads=2, bias=False),
    "resampling on a sphere": _check("ResampleS2", COARSE, *COARSE, *FINE, grid_in="legendre-gauss"),
}
