"""These rules cover PhysicsNeMo's models on the sphere, and the padding that they take from earth2grid.

The paddings of a cubed sphere and of HEALPix faces each become one exchange of the faces' edges. Which element goes
where is read from the library's own padding in torch's ops, also where a CUDA kernel would do the padding. HealDA's
attention of each pixel to its own observations runs on each rank's range of the pixels.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from shardwise._api.kernels.call import KernelCall, mesh_of, run_on_pieces, tie_to_pieces
from shardwise._api.kernels.paddings import pad_by_exchange
from shardwise._api.kernels.table import register_handler
from shardwise._layout.arranging import also_over, in_ranges
from shardwise._ops.indexing.index_cache import cached_by_values
from shardwise._ops.indexing.segments import segments_of
from shardwise._ops.pieces import own_piece, shared_piece, wrap_eager_result
from shardwise._tensor.local import layout_on

_DLWP = "physicsnemo.models.dlwp.dlwp"

_HEALPIX, _EARTH2GRID = "physicsnemo.nn.module.hpx.padding", "earth2grid.healpix._padding"

_HEALDA = "physicsnemo.experimental.models.healda"


class _ConvLike:
    """This is `function`, with the attributes of a convolution from which the library works out the padding."""

    def __init__(self, function: Callable[[Tensor], Tensor], kernel_size: int = 1, stride: int = 1) -> None:
        self.function, self.kernel_size, self.stride = function, (kernel_size,), (stride,)

    def __call__(self, x: Tensor) -> Tensor:
        return self.function(x)


def _pad_cube(faces: Tensor, kernel_size: int, stride: int) -> Tensor:
    identity = _ConvLike(lambda x: x, kernel_size, stride)
    return torch.stack(import_module(_DLWP)._cubed_conv_wrapper(faces.unbind(), identity, identity))


@register_handler(f"{_DLWP}:_cubed_conv_wrapper", "faces equator_conv polar_conv")
def _convolve_cube(call: KernelCall) -> Any:
    """Pad DLWP's six faces by one exchange, and convolve them.

    The library pads each face and convolves it in one function. That is called twice here: with layers that do nothing,
    to pad, and with layers that ask for no padding, to convolve.
    """
    equator, pole = call["equator_conv"], call["polar_conv"]
    if equator.kernel_size[0] == 1:
        return NotImplemented
    arguments = torch.stack(list(call["faces"])), equator.kernel_size[0], equator.stride[0]
    found = pad_by_exchange(call, "_ batch channels _ _", _pad_cube, arguments, {})
    if not isinstance(found, Tensor):  # there was no plan, so the whole call has run op by op
        return found
    return call.run(faces=found.unbind(), equator_conv=_ConvLike(equator), polar_conv=_ConvLike(pole))


def _physicsnemo_reference(x: Tensor, padding: int, channels_last: bool) -> Any:
    return import_module(_HEALPIX).HEALPixPadding(padding, channels_last)(x)


def _earth2grid_reference(x: Tensor, padding: int) -> Any:
    return import_module(_EARTH2GRID).python_legacy(x, padding)


@register_handler(f"{_HEALPIX}:HEALPixPadding", "self data")
def _pad_healpix(call: KernelCall) -> Any:
    """Pad HEALPix faces that are folded into the batch. A subclass may pad in another way, and so runs op by op."""
    module, x = call["self"], call["data"]
    if type(module).__module__ != _HEALPIX or not x.is_floating_point():
        return NotImplemented
    return pad_by_exchange(call, "_ channels _ _", _physicsnemo_reference, (x, module.p, module.enable_nhwc), {})


@register_handler(f"{_EARTH2GRID}:pad", "x padding")
def _pad_earth2grid(call: KernelCall) -> Any:
    """Pad HEALPix faces for earth2grid, which PhysicsNeMo's `HEALPixPaddingv2` calls too."""
    if not call["x"].is_floating_point():
        return NotImplemented
    return pad_by_exchange(
        call, "batch _ channels _ _ | batch _ _ _", _earth2grid_reference, (call["x"], call["padding"]), {}
    )


@register_handler(
    f"{_HEALDA}.attention_layers:_pixel_attention_reference", "Q tokens W_k W_v cu_seqlens_k n_kv_heads scale B_v"
)
@register_handler(
    f"{_HEALDA}.kernels.pixel_attention:pixel_attention",
    "Q tokens W_k W_v cu_seqlens_k max_seqlen_k n_kv_heads scale B_k B_v force_fp32 group_map",
)
@torch.compiler.disable
def _pixel_attention(call: KernelCall) -> Any:
    """Give each rank a range of the pixels, and move the observations, packed in the pixels' order, to their rank."""
    mesh, queries, tokens, offsets = mesh_of(call), call["Q"], call["tokens"], call["cu_seqlens_k"]
    layout = in_ranges(layout_on(mesh, queries), queries.shape, [0], [1, 2])
    layout = also_over(layout, 0, len(queries), layout_on(mesh, tokens).split_axes)
    pixels = layout.plain_split(0)
    fits = pixels is not None and offsets.shape == (len(queries) + 1,)
    segments = segments_of(mesh, tokens, 0, offsets, like=pixels) if fits else None
    if segments is None:
        return call.run_whole("its pixels are not split, or cu_seqlens_k does not divide the tokens among them")
    pieces = {"Q": own_piece(queries, layout), "tokens": own_piece(tokens, segments.packed)}
    for name in ("W_k", "W_v", "B_v"):
        if call[name] is not None:
            pieces[name] = shared_piece(call[name], mesh.whole, layout)
    if not (len(pieces["Q"]) and len(pieces["tokens"])):  # a pixel without observations gets zeros
        return wrap_eager_result(tie_to_pieces(torch.zeros_like(pieces["Q"]), pieces), layout)
    if call.get("group_map") is not None:  # it pairs small pixels by their numbers, which change
        build = import_module(f"{_HEALDA}.obs_context").build_pixel_group_map
        pieces["group_map"] = cached_by_values([segments.offsets], "pixel groups", partial(build, segments.offsets))
    return wrap_eager_result(run_on_pieces(call, cu_seqlens_k=segments.offsets, **pieces), layout)
