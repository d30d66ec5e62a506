"""The paddings of HEALPix faces in PhysicsNeMo and earth2grid. Each becomes one exchange of the faces' rims.

What a CUDA kernel pads with is read from the same library's version in torch's ops.
"""

from importlib import import_module
from typing import Any

from torch import Tensor

from shardwise._api.kernels.call import KernelCall
from shardwise._api.kernels.paddings import pad_by_exchange
from shardwise._api.kernels.table import register_handler

_PHYSICSNEMO, _EARTH2GRID = "physicsnemo.nn.module.hpx.padding", "earth2grid.healpix._padding"


def _by_physicsnemo(x: Tensor, padding: int, channels_last: bool) -> Any:
    return import_module(_PHYSICSNEMO).HEALPixPadding(padding, channels_last)(x)


def _by_earth2grid(x: Tensor, padding: int) -> Any:
    return import_module(_EARTH2GRID).python_legacy(x, padding)


@register_handler(f"{_PHYSICSNEMO}:HEALPixPadding", "self data")
def _physicsnemo(call: KernelCall) -> Any:
    """The faces are folded into the batch. A subclass may pad in another way, and so runs op by op."""
    module, x = call["self"], call["data"]
    if type(module).__module__ != _PHYSICSNEMO or not x.is_floating_point():
        return NotImplemented
    return pad_by_exchange(call, "_ channels _ _", _by_physicsnemo, (x, module.p, module.enable_nhwc), {})


@register_handler(f"{_EARTH2GRID}:pad", "x padding")
def _earth2grid(call: KernelCall) -> Any:
    """PhysicsNeMo's `HEALPixPaddingv2` calls this."""
    if not call["x"].is_floating_point():
        return NotImplemented
    return pad_by_exchange(call, "batch _ channels _ _ | batch _ _ _", _by_earth2grid, (call["x"], call["padding"]), {})
