"""HealDA's attention of each pixel to its own observations, which are packed in the order of the pixels."""

from functools import partial
from importlib import import_module
from typing import Any

import torch

from shardwise._api.kernels.call import KernelCall, mesh_of, run_on_pieces, tie_to_pieces
from shardwise._api.kernels.table import register_handler
from shardwise._layout.arranging import also_over, in_ranges
from shardwise._ops.indexing.index_cache import cached_by_values
from shardwise._ops.indexing.segments import segments_of
from shardwise._ops.pieces import own_piece, shared_piece, wrap_eager_result
from shardwise._tensor.local import layout_on

_HEALDA = "physicsnemo.experimental.models.healda"


@register_handler(
    f"{_HEALDA}.attention_layers:_pixel_attention_reference", "Q tokens W_k W_v cu_seqlens_k n_kv_heads scale B_v"
)
@register_handler(
    f"{_HEALDA}.kernels.pixel_attention:pixel_attention",
    "Q tokens W_k W_v cu_seqlens_k max_seqlen_k n_kv_heads scale B_k B_v force_fp32 group_map",
)
@torch.compiler.disable
def _pixel_attention(call: KernelCall) -> Any:
    """Each rank takes a range of the pixels, and the observations move to the rank that has their pixel."""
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
