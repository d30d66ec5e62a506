"""Convolution, pooling, resampling and Fourier transforms, along dims that they treat independently."""

from collections.abc import Hashable
from typing import Any

from shardwise._layout.sizes import holds
from shardwise._ops.forms import along, independent_except, rule
from shardwise._tensor.call import Call
from shardwise._tensor.rules import Dims

_POOLS = (
    "avg_pool{}d max_pool{}d max_pool{}d_with_indices adaptive_avg_pool{}d _adaptive_avg_pool{}d adaptive_max_pool{}d"
)
_RESAMPLERS = """upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa"""

for _n in (1, 2, 3):
    _window = " _" * _n
    rule(_POOLS.replace("{}", str(_n)), f"...{_window}")
    rule(f"max_unpool{_n}d", f"...{_window}, ...{_window}")
    rule(f"fractional_max_pool{_n}d", f"...{_window}, ... _")
rule(_RESAMPLERS, lambda call: independent_except(call, range(2, call.x.ndim)))
rule("pixel_shuffle pixel_unshuffle im2col", "... _ _ _")
rule("col2im", "... _ _")
rule("channel_shuffle native_channel_shuffle", "batch _ ... -> batch _ ...")
rule(
    "grid_sampler grid_sampler_2d grid_sampler_3d",
    "batch channel _ _, batch h w _ -> batch channel h w | batch channel _ _ _, batch d h w _ -> batch channel d h w",
)
rule("_fft_c2c _fft_c2r _fft_r2c glu", along("dim"))


def convolution(call: Call) -> Dims:
    x, weight, transposed = call.x, call["weight"], call["transposed"]

    def pointwise(dim: int) -> bool:
        stride, padding = (values[dim % len(values)] for values in (call["stride"], call["padding"]))
        return holds(weight.shape[2 + dim] == 1) and holds(stride == 1) and holds(padding == 0)

    space: list[Hashable | None] = [dim if pointwise(dim) else None for dim in range(x.ndim - 2)]
    made = "out" if holds(call["groups"] == 1) else None
    kernel = [None, made] if transposed else [made, None]
    inputs: list[Any] = [["batch", None, *space], kernel + [None] * len(space), [made]]
    return Dims(inputs[: len(call.operands)], [["batch", made, *space]], broadcasts=False)


rule("convolution", convolution)
