"""These rules cover torch-harmonics' local layers.

Each rank runs a layer's kernels on a band of latitudes, with a halo.

The layers keep a sparse matrix, psi, whose rows are the latitudes of one grid, and whose columns are the points of the
other. The rows are the result's, except in a transposed convolution and in attention that upsamples.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from shardwise._api.kernels.bands import RowTables, WithAttributes, eager_only, run_on_bands
from shardwise._api.kernels.call import KernelCall
from shardwise._api.kernels.table import register_handler, register_rule
from shardwise._layout.halo import Rows

_CONVOLUTION, _ATTENTION = "torch_harmonics.disco.convolution", "torch_harmonics.attention.attention"
_SPLIT = [f"psi_split_{name}" for name in ("roff_idx", "nnz_off", "ker_idx", "row_idx", "col_idx", "vals")]
_PACKED = [f"psi_kpacked_{name}" for name in ("idx", "vals", "offset")]
_PSI = ["psi_ker_idx", "psi_row_idx", "psi_col_idx", "psi_vals"]
_ARCS = ["psi_seg", "psi_seg_off"]


def _has_known_tables(layer: Any, *required: str) -> bool:
    """Return whether all of the layer's tables are known. Another release may have some that would not be cut."""
    found = {name for name, _ in layer.named_buffers(recurse=False) if name.startswith("psi")}
    return found <= {"psi_roff_idx", *_PSI, *_SPLIT, *_PACKED, *_ARCS} and all(hasattr(layer, n) for n in required)


def _pairs(layer: Any, transposed: bool) -> tuple[Tensor, Tensor]:
    """Return for each entry of psi the latitude that it writes, and the one that it reads."""
    rows, columns = layer.psi_row_idx.cpu(), layer.psi_col_idx.cpu()
    return (columns // layer.nlon_out, rows) if transposed else (rows, columns // layer.nlon_in)


def _entries(layer: Any, transposed: bool, results: Rows, sources: Rows) -> tuple[Tensor, Tensor, Tensor]:
    """Return a mask of the entries of psi that give these results, and their rows and columns in the band."""
    written, read = _pairs(layer, transposed)
    kept = (written >= results.start) & (written < results.stop) & (read >= sources.start) & (read < sources.stop)
    first_row, first_column = (
        (sources.start, results.start * layer.nlon_out)
        if transposed
        else (results.start, sources.start * layer.nlon_in)
    )
    return kept, layer.psi_row_idx.cpu()[kept] - first_row, layer.psi_col_idx.cpu()[kept] - first_column


def _at_least_one(*entries: Tensor) -> list[Tensor]:
    """Replace each empty table with one zero, since the kernels read the first entry without asking."""
    return [x if len(x) else x.new_zeros(1) for x in entries]


def _cut_convolution(layer: Any, results: Rows, sources: Rows, transposed: bool) -> dict[str, Any]:
    """Return the attributes with which the layer computes the latitudes `results` from `sources`."""
    library, size = import_module(_CONVOLUTION), layer.kernel_size
    kept, rows, columns = _entries(layer, transposed, results, sources)
    psi = _at_least_one(layer.psi_ker_idx.cpu()[kept], rows, columns, layer.psi_vals.cpu()[kept])
    found = {"nlat_in": sources.length, "nlat_out": results.length, **dict(zip(_PSI, psi, strict=True))}
    if not layer.optimized_kernel:
        name, grids = "psi_st" if transposed else "psi", (sources.length, layer.nlon_in, results.length, layer.nlon_out)
        return found | {name: library._get_psi(size, torch.stack(psi[:3]), psi[3], *grids, semi_transposed=transposed)}
    # The entries are sorted already, so a row of the compressed matrix is a run of one basis function and latitude.
    offsets = _offsets(torch.stack(psi[:2]).unique_consecutive(return_counts=True, dim=1)[1])
    found["psi_roff_idx"] = offsets
    if hasattr(layer, _SPLIT[0]):
        found |= zip(_SPLIT, library._build_kernel_split_csr(offsets, *psi, size, results.length), strict=True)
        found["psi_split_row_offsets"], found["psi_split_nnz_offsets"] = library._split_csr_python_offsets(
            found["psi_split_nnz_off"]
        )
    if hasattr(layer, _PACKED[0]):  # the tables of the kernels for tensor cores
        dense = library.pack_psi_dense(size, results.length, layer.nlon_in, 0, *psi[:3], psi[3].double(), offsets)
        *packed, found["psi_kpacked_K_pad"] = library._maybe_kpack_psi(*dense) or [None]
        found |= {name: x.to(getattr(layer, name).dtype) for name, x in zip(_PACKED, packed)}
    return found


def _offsets(counts: Tensor) -> Tensor:
    return torch.cat([counts.new_zeros(1), counts.cumsum(0)])


def _convolve(call: KernelCall, tables: RowTables) -> Any:
    layer, x = call["self"], call["x"]
    if x.shape[2:] != (layer.nlat_in, layer.nlon_in) or not _has_known_tables(layer, "optimized_kernel", *_PSI):
        return NotImplemented

    def kernel(band: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        band.weight, band.bias = weight, bias
        return call.kernel.original(band, x)

    weights = layer.weight, layer.bias
    return run_on_bands(kernel, layer, tables, 2, layer.nlat_out, batch_dims=1, sources=[x], weights=weights)


for _name, _transposed in (("DiscreteContinuousConvS2", False), ("DiscreteContinuousConvTransposeS2", True)):
    _tables = RowTables(partial(_pairs, transposed=_transposed), partial(_cut_convolution, transposed=_transposed))
    register_handler(f"{_CONVOLUTION}:{_name}", "self x")(eager_only(partial(_convolve, tables=_tables)))


def _cut_attention(layer: Any, results: Rows, sources: Rows) -> dict[str, Any]:
    rows, columns = _at_least_one(*_entries(layer, layer.upsample, results, sources)[1:])
    count, nlon = (sources.length, layer.nlon_out) if layer.upsample else (results.length, layer.nlon_in)
    offsets = _offsets(rows.bincount(minlength=count))
    arcs = import_module(_ATTENTION)._build_psi_segments(columns, offsets, nlon)
    return {
        "nlat_out": results.length,
        "quad_weights": layer.quad_weights[sources.start : sources.stop],
        "psi_col_idx": columns,
        "psi_roff_idx": offsets,
        **dict(zip(_ARCS, arcs, strict=True)),
    }


_NEIGHBOURHOODS = RowTables(lambda layer: _pairs(layer, layer.upsample), _cut_attention)


def _attend_in_band(band: Any, key: Tensor, value: Tensor, query: Tensor) -> Any:
    tables = band.quad_weights, band.psi_col_idx, band.psi_roff_idx, band.psi_seg, band.psi_seg_off
    attend: Callable[..., Tensor] = band.attention_handle
    return attend(key, value, query, *tables, band.num_heads, band.nlon_in, band.nlat_out, band.nlon_out)


@register_handler(f"{_ATTENTION}:NeighborhoodAttentionS2", "self query key value")
@eager_only
def _attend(call: KernelCall) -> Any:
    """Run the layer with its attention on bands.

    The projections are ordinary ops, so only keys and values get a halo.
    """
    layer = call["self"]
    if not _has_known_tables(layer, "upsample", "attention_handle", *_ARCS):
        return NotImplemented

    def attend(key: Tensor, value: Tensor, query: Tensor, *_: Any) -> Tensor:
        operands = {"sources": [key, value], "aligned": [query]}
        return run_on_bands(_attend_in_band, layer, _NEIGHBOURHOODS, 1, layer.nlat_out, batch_dims=1, **operands)

    on_split_tensors = WithAttributes(layer, {"attention_handle": attend})
    return call.kernel.original(on_split_tensors, call["query"], call["key"], call["value"])


register_rule("torch_harmonics.attention._layout:to_nhwc", "x", "b c h w -> b h w c")
register_rule("torch_harmonics.attention._layout:to_nchw", "x", "b h w c -> b c h w")


def _resampled_pairs(layer: Any) -> tuple[Tensor, Tensor]:
    """Pair each latitude of the result with the two that it lies between. An added pole reads the nearest one."""
    north = layer.lat_idx.cpu() - int(layer.expand_poles)
    return torch.arange(layer.nlat_out, device="cpu").repeat(2), torch.cat([north, north + 1]).clamp(
        0, layer.nlat_in - 1
    )


def _cut_resampling(layer: Any, results: Rows, sources: Rows) -> dict[str, Any]:
    rows = torch.arange(results.start, results.stop, device="cpu").clamp(max=layer.nlat_out - 1)
    north = layer.lat_idx.cpu()[rows] - int(layer.expand_poles) - sources.start
    has_pole = bool(north.min() < 0 or north.max() + 1 >= sources.length)
    north = north.clamp(-1, sources.length - 1) + has_pole  # only the row of an empty piece can lie further out
    return {"expand_poles": has_pole, "lat_idx": north, "lat_weights": layer.lat_weights.cpu()[rows]}


_NEAREST_LATITUDES = RowTables(_resampled_pairs, _cut_resampling)


@register_handler("torch_harmonics.resample:ResampleS2", "self x")
@eager_only
def _resample(call: KernelCall) -> Any:
    layer, x = call["self"], call["x"]
    if layer.skip_resampling or x.shape[-2:] != (layer.nlat_in, layer.nlon_in):
        return NotImplemented
    dim = x.ndim - 2
    return run_on_bands(
        call.kernel.original, layer, _NEAREST_LATITUDES, dim, layer.nlat_out, batch_dims=dim, sources=[x]
    )
