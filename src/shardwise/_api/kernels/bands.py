"""This module splits layers that look up in a table which input rows each result row reads, as those on a sphere do.

Unlike a convolution's, such a kernel differs from row to row. So besides a halo, each rank needs its own part of the
tables, with the rows counted from the first that it holds. A library's handler says how to cut them.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise._api.kernels.call import Handler, KernelCall
from shardwise._api.local_map import set_deferral_layout
from shardwise._collectives.halo import Halo, exchange_halo
from shardwise._dispatch.padding import with_extra_row
from shardwise._layout import Layout, MeshInfo, Split
from shardwise._layout.arranging import in_ranges, with_split
from shardwise._layout.halo import HaloSpec, Rows
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import common_mesh, from_local, layout_on, to_local
from shardwise._tensor.spec import dense_spec
from shardwise._torch.device_cache import device_cache
from shardwise._torch.dynamo import dynamo_frame, forbids_graph_breaks
from shardwise._torch.tensors import version_or_zero
from shardwise._torch.transforms import are_functorch_transforms_active


class RowTables(NamedTuple):
    """These two functions say how one class of modules stores which rows are read."""

    pairs: Callable[[Any], tuple[Tensor, Tensor]]
    """This maps a module to two vectors: the result row and the input row of each entry of its tables."""
    cut: Callable[[Any, Rows, Rows], dict[str, Any]]
    """This maps a module, some result rows and the rows that they read to the attributes that compute only them.

    A rank with an empty piece asks for one row whose values are dropped. That row may lie past the end, or read other
    rows than those given, and the tables must still stay within those.
    """


class WithAttributes:
    """This proxy takes a module's place in its `forward`. It has the `changed` attributes, and else the module's."""

    def __init__(self, module: nn.Module, changed: dict[str, Any]) -> None:
        vars(self).update(changed, _module=module)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._module, name)
        return found.__func__.__get__(self) if getattr(found, "__self__", None) is self._module else found


def eager_only(handler: Handler) -> Handler:
    """Make a handler run eagerly, by a graph break, since cutting a module's tables needs their values.

    It takes no call where a graph break is forbidden, inside a `torch.func` transform, or on the meta device.
    """
    eager = torch.compiler.disable(handler)

    def handle(call: KernelCall) -> Any:
        if torch.compiler.is_compiling():
            return NotImplemented if _needs_one_graph() else eager(call)
        is_meta = any(table.is_meta for table in call["self"].buffers())
        return NotImplemented if is_meta or are_functorch_transforms_active() else eager(call)

    return handle


@torch.compiler.assume_constant_result
def _needs_one_graph() -> bool:
    return (frame := dynamo_frame()) is None or forbids_graph_breaks(frame)


def run_on_bands(
    kernel: Callable[..., Tensor],
    module: nn.Module,
    tables: RowTables,
    dim: int,
    total: int,
    *,
    batch_dims: int,
    sources: Sequence[Tensor],
    aligned: Sequence[Tensor] = (),
    weights: Sequence[Tensor | None] = (),
) -> Tensor:
    """Compute a result of `total` rows along `dim`, of which each rank takes one band.

    `kernel` gets the module with this rank's tables, and then this rank's part of the `sources` with their halos, of
    the tensors that are `aligned` with the result, and the `weights`. Only the first `batch_dims` dims may be split
    too, if they leave no rank empty. Any other split moves to `dim`.
    """
    split = [x for x in (*sources, *aligned) if type(x) is ShardTensor]
    mesh = reduce(common_mesh, [x._spec.layout.mesh for x in split])
    layout = layout_on(mesh, split[0])
    with_empty_pieces = {each.dim for each in layout.splits if 0 in tuple(each.sizes)}
    others = sorted({*range(batch_dims, sources[0].ndim), *with_empty_pieces} - {dim})
    read = written = in_ranges(layout, split[0].shape, [dim], others)
    attributes: dict[str, Any] = {}
    halo_spec, like = None, set_deferral_layout(None)  # the kernel needs memory, so nothing that it makes is deferred
    try:
        if (rows := read.plain_split(dim)) is not None:
            source = _split_of(sources[0], rows, mesh)
            result = _split_of(aligned[0], source, mesh) if aligned else _resized(source, total, mesh)
            read, written = with_split(read, source), with_split(read, result)
            halo_spec, attributes = _bands_of(module, tables)(source, result, mesh, sources[0].device)
        is_empty = halo_spec is not None and not halo_spec.result.size(mesh)
        summed = mesh.whole.summed_over(read.split_axes)
        pieces = [_with_halo(x, read, halo_spec) for x in sources]
        pieces += [to_local(x, written, written) for x in aligned]
        if is_empty:  # kernels refuse empty tensors
            pieces[len(sources) :] = [with_extra_row(x, dim, 0) for x in pieces[len(sources) :]]
        local_weights = [None if weight is None else to_local(weight, mesh.whole, summed) for weight in weights]
        local = kernel(WithAttributes(module, attributes), *pieces, *local_weights)
    finally:
        set_deferral_layout(like)
    local = local.narrow(dim, 0, 0) if is_empty else local
    spec = dense_spec(written.whole_shape(local.shape), None, local.dtype, written, False)
    return from_local(local, spec.layout, spec.layout, spec, written.is_whole)


def _split_of(x: Tensor, like: Split, mesh: MeshInfo) -> Split:
    """Return the split of `x` if it is over the same mesh axes as `like`, and otherwise `like` resized for `x`."""
    own = layout_on(mesh, x).plain_split(like.dim)
    return own if own is not None and own.axes == like.axes else _resized(like, x.shape[like.dim], mesh)


@lru_cache(maxsize=256)
def _resized(split: Split, total: int, mesh: MeshInfo) -> Split:
    """Scale a split to `total` rows. Default cuts stay default cuts, so that the branches of a U-Net meet on them."""
    if tuple(split.sizes) == tuple(Split.chunked(split.dim, split.axes, split.total, mesh).sizes):
        return Split.chunked(split.dim, split.axes, total, mesh)
    return split.recut(total, 0, total, split.total)


def _with_halo(x: Tensor, layout: Layout, halo_spec: HaloSpec | None) -> Tensor:
    local = to_local(x, layout, layout)
    if halo_spec is not None:
        local = exchange_halo(local, _halo(layout.mesh, (halo_spec,), local.shape), None)
    return local


_halo = lru_cache(maxsize=256)(Halo)


class _InsideHalo(HaloSpec):
    """This halo is clipped at the ends of the tensor."""

    def first(self, row: int) -> int:
        return min(max(super().first(row), 0), self.source.total - 1)

    def span(self, row: int, count: int) -> int:
        stop = min(((row + count) * self.step + self.after) // self.per, self.source.total)
        return max(stop - self.first(row), 1)


class _CutTables(NamedTuple):
    """A module's cache of `_band`, with the state of the buffers from which those bands were cut."""

    bands: Callable[..., tuple[HaloSpec, dict[str, Any]]]
    buffers: list[Tensor]
    versions: list[int]
    values: list[Tensor] | None
    """Copies of the buffers, once those have been written to. DDP writes the same values again at every step."""


_CUT_TABLES: weakref.WeakKeyDictionary[nn.Module, _CutTables] = weakref.WeakKeyDictionary()


def _bands_of(module: nn.Module, tables: RowTables) -> Callable[..., tuple[HaloSpec, dict[str, Any]]]:
    """Return the module's cache of bands, which starts empty again if a buffer has been replaced or has changed."""
    buffers, known = list(module.buffers(recurse=False)), _CUT_TABLES.get(module)
    versions = [version_or_zero(buffer) for buffer in buffers]
    values = None
    if known is not None and list(map(id, known.buffers)) == list(map(id, buffers)):
        if known.versions == versions or (known.values is not None and all(map(torch.equal, known.values, buffers))):
            known.versions[:] = versions
            return known.bands
        values = [buffer.clone() for buffer in buffers]
    bands = device_cache(maxsize=8)(partial(_band, weakref.proxy(module), tables))
    _CUT_TABLES[module] = _CutTables(bands, buffers, versions, values)
    return bands


def _band(
    module: Any, tables: RowTables, source: Split, result: Split, mesh: MeshInfo, device: torch.device
) -> tuple[HaloSpec, dict[str, Any]]:
    """Return the narrowest halo that serves every rank, and the module's attributes for this rank's rows."""
    results, sources = tables.pairs(module)
    step, per, before, after = source.total, result.total, [], []
    for rows in map(result.rows, range(len(result.sizes))):
        if len(read := sources[(results >= rows.start) & (results < rows.stop)]):
            before.append(int(read.min()) * per - rows.start * step)
            after.append((int(read.max()) + 1) * per - rows.stop * step)
    halo_spec = _InsideHalo(source, result, min(before, default=0), max(after, default=0), step, per, edge="none")
    own = Rows(result.dim, result.start(mesh), max(result.size(mesh), 1))
    found = tables.cut(module, own, halo_spec.read_by(own))
    return halo_spec, {name: value.to(device) if isinstance(value, Tensor) else value for name, value in found.items()}
