"""A deferred table that is read by a split index, as the features of a mesh's nodes are read by its edges."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._layout import Layout
from shardwise._layout.guessing import guess_layout, is_large
from shardwise._layout.sizes import guard_or_false
from shardwise._tensor.core import ShardTensor
from shardwise._torch.dispatcher import OpOverload

aten = torch.ops.aten


def layout_for_table(op: OpOverload, args: Sequence[Any]) -> Layout | None:
    """The layout in which the ranks should share out the rows of `args[0]`, and then fetch those that they need.

    None unless `op` is a look-up in a large table. A table with more rows than are looked up, such as a vocabulary, is
    not worth the collectives.
    """
    table = args[0]
    found = _dim_and_index(op, args)
    if found is None or not table.ndim or not is_large(table.shape, table.itemsize):
        return None
    dim, index = found[0] % table.ndim, found[1]
    if type(index) is not ShardTensor or index.dtype not in (torch.int32, torch.int64):
        return None
    if not guard_or_false(table.shape[dim] <= index.numel()):
        return None
    rows = guess_layout((table.shape[dim],), index._spec.layout.reduced)
    return rows.with_splits(split.at(dim) for split in rows.splits) if rows.splits else None


def _dim_and_index(op: OpOverload, args: Sequence[Any]) -> tuple[int, Tensor] | None:
    if op is aten.index_select.default:
        return args[1], args[2]
    if op is aten.embedding.default and not any(args[3:]):  # without scale_grad_by_freq and sparse
        return 0, args[1]
    if op is aten.index.Tensor:
        given = [(dim, index) for dim, index in enumerate(args[1]) if index is not None]
        return given[0] if len(given) == 1 else None
    return None
