"""Adding a decoding step's plain keys or values to a split KV cache, which takes no communication.

Each rank has one range of the tokens, so a cache that grows does so on the last rank. When that rank has too many, the
cache is cut evenly again. No rank then receives more rows than were appended since the last time. Such a cache has a
new length at each token, and a program would be used only once, so none is built.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from shardwise._dispatch.call import Call
from shardwise._dispatch.registry import decomposition
from shardwise._layout import Layout, Split
from shardwise._layout.cuts import even
from shardwise._layout.sizes import equal, guard_or_false
from shardwise._layout.strides import looks_channels_last
from shardwise._tensor.core import ShardTensor, wrap
from shardwise._tensor.local import piece
from shardwise._tensor.materialized import note_write
from shardwise._tensor.spec import Spec, dense_spec
from shardwise._torch.dispatcher import is_skipping_interception, tracking_versions
from shardwise._torch.tracing import TRACED_TYPES

aten = torch.ops.aten

SPARE_ROWS, SPARE_SHARE = 64, 8
"""The last rank may exceed the mean by `SPARE_ROWS`, or by the mean over `SPARE_SHARE` if that is more."""


def _is_plain(x: Tensor) -> bool:
    return type(x) is Tensor or type(x) in TRACED_TYPES


def _is_plain_update(cache: Tensor, new: Tensor) -> bool:
    """Return whether `cache` is split and `new` is plain, with one dtype and device and no gradients."""
    if type(cache) is not ShardTensor or not _is_plain(new):
        return False
    return new.dtype is cache.dtype and new.device == cache.device and not (cache.requires_grad or new.requires_grad)


def _split_that_gets(cache: Spec, new: torch.Size, dim: int) -> Split | None:
    """Return the cache's split, if it is the only one, cuts `dim` into ranges, and rows of the shape `new` fit."""
    shape, (_, splits, partials) = cache.shape, cache.layout
    if partials or len(splits) != 1 or len(new) != len(shape):
        return None
    split, at = splits[0], dim + len(shape) if dim < 0 else dim
    fits = split.dim == at and equal((*new[:at], *new[at + 1 :]), (*shape[:at], *shape[at + 1 :]))
    return split if fits and not split.strided else None


def appended(cache: Any, new: Tensor, dim: int) -> Tensor | None:
    """Return `torch.cat([cache, new], dim)`, or None unless `cache` is split along `dim` alone and `new` is plain."""
    specs = (
        _specs_after(cache._spec, new.shape, dim) if _is_plain_update(cache, new) and not cache._spec.traced else None
    )
    if specs is None:
        return None
    grown, balanced, is_last = specs
    result = wrap(torch.cat([cache._local, new if is_last else new.narrow(dim, 0, 0)], dim).contiguous(), grown)
    return result if balanced is grown else wrap(piece(result, balanced.layout).contiguous(), balanced)


@lru_cache(maxsize=16)
def _specs_after(cache: Spec, new: torch.Size, dim: int) -> tuple[Spec, Spec, bool] | None:
    """Return the result's spec before and after any rebalancing, and whether this rank gets the new rows."""
    shape, mesh, split = cache.shape, cache.layout.mesh, _split_that_gets(cache, new, dim)
    if split is None or looks_channels_last(shape, cache.stride):
        return None
    at = split.dim
    total, ranks = shape[at] + new[at], len(split.sizes)

    def spec_for(sizes: tuple[int, ...]) -> Spec:
        layout = Layout(mesh, (split._replace(sizes=sizes),))
        return dense_spec((*shape[:at], total, *shape[at + 1 :]), None, cache.dtype, layout, False)

    sizes, mean = (*split.sizes[:-1], split.sizes[-1] + new[at]), total // ranks
    grown = spec_for(sizes)
    is_lopsided = sizes[-1] > mean + max(SPARE_ROWS, mean // SPARE_SHARE)
    return grown, spec_for(tuple(even(total, ranks))) if is_lopsided else grown, mesh.index(split.axes) == ranks - 1


def _writes_one_row(cache: Tensor, dim: int, index: Tensor, new: Tensor) -> bool:
    is_one = _is_plain(index) and equal(index.shape, [1]) and index.dtype is torch.int64 and index.device == new.device
    return is_one and _is_plain_update(cache, new) and is_skipping_interception()  # once autograd has seen the write


@decomposition("index_copy_.default", "first", when=_writes_one_row)
def write_row(call: Call) -> Any:
    """Write one row of a static cache in place.

    The host does not know which rank has that row, so the other ranks write one of their own rows back unchanged.
    """
    cache, dim, index, new = call.args
    split = _split_that_gets(cache._spec, new.shape, dim)
    if split is None or not guard_or_false(new.shape[dim] == 1):
        return NotImplemented
    local, rows = cache._local, cache._local.shape[dim]
    # An index that is out of range must raise on every rank. A graph would drop the look-up as unused.
    if call.traced:
        aten._assert_async.msg((index >= 0) & (index < split.total), "index_copy_(): index out of range")
    else:
        index.expand(split.total).index_select(0, index)
    if not guard_or_false(rows == 0):
        wanted = index - split.start(call.mesh)
        own = wanted.clamp(0, rows - 1)
        with tracking_versions():
            local.index_copy_(dim, own, new.where(own == wanted, local.index_select(dim, own)))
    note_write(cache)
    return cache
