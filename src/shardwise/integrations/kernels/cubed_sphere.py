"""The padding of a cubed sphere in PhysicsNeMo's DLWP, which becomes one exchange of the six faces' rims.

The library pads each face and convolves it in one function. That is called twice here: with layers that do nothing, to
pad, and with layers that ask for no padding, to convolve.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from shardwise._api.kernels.call import KernelCall
from shardwise._api.kernels.paddings import pad_by_exchange
from shardwise._api.kernels.table import register_handler

_PHYSICSNEMO = "physicsnemo.models.dlwp.dlwp"


class _Layer:
    """`function`, with the attributes of a convolution from which the library works out the padding."""

    def __init__(self, function: Callable[[Tensor], Tensor], kernel_size: int = 1, stride: int = 1) -> None:
        self.function, self.kernel_size, self.stride = function, (kernel_size,), (stride,)

    def __call__(self, x: Tensor) -> Tensor:
        return self.function(x)


def _padded(faces: Tensor, kernel_size: int, stride: int) -> Tensor:
    identity = _Layer(lambda x: x, kernel_size, stride)
    return torch.stack(import_module(_PHYSICSNEMO)._cubed_conv_wrapper(faces.unbind(), identity, identity))


@register_handler(f"{_PHYSICSNEMO}:_cubed_conv_wrapper", "faces equator_conv polar_conv")
def _physicsnemo(call: KernelCall) -> Any:
    equator, pole = call["equator_conv"], call["polar_conv"]
    if equator.kernel_size[0] == 1:
        return NotImplemented
    arguments = torch.stack(list(call["faces"])), equator.kernel_size[0], equator.stride[0]
    found = pad_by_exchange(call, "_ batch channels _ _", _padded, arguments, {})
    if not isinstance(found, Tensor):  # there was no plan, so the whole call has run op by op
        return found
    return call.run(faces=found.unbind(), equator_conv=_Layer(equator), polar_conv=_Layer(pole))
