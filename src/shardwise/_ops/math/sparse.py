"""Products of a plain sparse matrix and a split dense operand.

Each rank takes the block of the matrix that gives its rows of the result. It looks up the dense rows that the block
reads, as a graph's edges look up their nodes, and runs torch's own kernel. A block is cut once for each pattern of
entries. The values are read in every call, so they may change and have a gradient.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._dispatch.call import Call
from shardwise._dispatch.registry import decomposition
from shardwise._layout import Layout
from shardwise._layout.arranging import one_range_each, with_split
from shardwise._ops.indexing.index_cache import cached_by_values, with_cached_routing
from shardwise._ops.indexing.remote_rows import distributed_gather
from shardwise._ops.indexing.routing import SplitTable
from shardwise._ops.pieces import own_piece, shared_piece, wrap_result
from shardwise._plan_seam import in_plan_returns
from shardwise._torch.tensors import is_sparse_matrix, reads_gradient_at_entries, stored_indices, stored_values


class _Block(NamedTuple):
    """The entries of a matrix in a range of its rows or columns, numbered from 0."""

    entries: Tensor | slice
    """Where the block's values are among those of the matrix."""
    indices: list[Tensor]
    shape: list[int]
    reads: Tensor | None
    """If the other dim has been narrowed to the places that have entries, their numbers in the matrix."""

    def of(self, matrix: Tensor, values: Tensor) -> Tensor:
        """Return the block as a sparse tensor, given the stored `values` of `matrix`."""
        values = values[self.entries] if isinstance(self.entries, slice) else values.index_select(0, self.entries)
        if matrix.is_sparse:
            return torch.sparse_coo_tensor(
                self.indices[0], values, self.shape, is_coalesced=matrix.is_coalesced(), check_invariants=False
            )
        compressed, plain = self.indices
        return torch.sparse_compressed_tensor(
            compressed, plain, values, self.shape, layout=matrix.layout, check_invariants=False
        )


def _cut(matrix: Tensor, dim: int, start: int, count: int, narrows: bool) -> _Block:
    """Cut out the block of `count` rows from `start` on along `dim`. With `narrows`, drop the other dim's empty places.

    The entries keep their order, so the kernel adds them up as it does in one process.
    """
    stored, major = stored_indices(matrix), int(matrix.layout is torch.sparse_csc)
    entries: Tensor | slice
    if matrix.is_sparse or dim != major:
        along = stored[0][dim] if matrix.is_sparse else stored[1]
        entries = ((along >= start) & (along < start + count)).nonzero().squeeze(1)
        own = along[entries] - start
        other = stored[0][1 - dim][entries] if matrix.is_sparse else torch.bucketize(entries, stored[0], right=True) - 1
    else:
        bounds = stored[0][start : start + count + 1]
        entries = slice(int(bounds[0]), int(bounds[-1]))
        own, other = torch.repeat_interleave(bounds.diff()), stored[1][entries].clone()
    reads, other = other.unique(return_inverse=True) if narrows else (None, other)
    width = matrix.shape[1 - dim] if reads is None else len(reads)
    places, shape = ([other, own], [width, count]) if dim else ([own, other], [count, width])
    if matrix.is_sparse:
        return _Block(entries, [torch.stack(places)], shape, reads)
    bounds = torch.searchsorted(places[major], torch.arange(shape[major] + 1, device=own.device))
    return _Block(entries, [index.to(stored[0].dtype) for index in (bounds, places[1 - major])], shape, reads)


def _own_block(matrix: Tensor, work: Layout, dim: int, start: int, count: int, narrows: bool) -> tuple[Tensor, Any]:
    """Return this rank's block of `matrix` as a sparse tensor, and the block's `reads`."""
    tracked = matrix.requires_grad and torch.is_grad_enabled()
    source = matrix.coalesce() if tracked and matrix.is_sparse else matrix
    key = "sparse block", matrix.layout, matrix.shape, source is matrix, dim, start, count, narrows
    block = cached_by_values(stored_indices(matrix), key, partial(_cut, source, dim, start, count, narrows), [matrix])
    return block.of(source, shared_piece(stored_values(source), work.mesh.whole, work)), block.reads


@in_plan_returns(False)
def _fits(call: Call, matrix: Tensor, x: Tensor, inner: int) -> bool:
    """Return whether the product can run by blocks. `inner` is the dim of the matrix that is summed over.

    Other calls gather, and so get torch's own errors.
    """
    if call.traced or not is_sparse_matrix(matrix):
        return False
    if any(o.tensor.layout is not torch.strided for o in call.operands if o.tensor is not matrix):
        return False
    if x.ndim != (1 if call.name.endswith("mv") else 2) or x.shape[1 - inner] != matrix.shape[inner]:
        return False
    # Outside `torch.sparse`, the gradient of the matrix is dense.
    is_masked = call.name.startswith("_sparse") or reads_gradient_at_entries(matrix)
    return is_masked or not (matrix.requires_grad and torch.is_grad_enabled())


@decomposition("mm addmm mv addmv _sparse_mm _sparse_addmm", "sparse")
def product(call: Call) -> Any:
    *added, left, right = call.operands
    inner = int(left.tensor.layout is not torch.strided)
    sparse, dense = (left, right) if inner else (right, left)
    matrix, x, dim, mesh = sparse.tensor, dense.tensor, 1 - inner, call.mesh
    if not dense.layout.splits or not _fits(call, matrix, x, inner):
        return NotImplemented
    source = result = dense.layout.reduced
    rows, total = matrix.shape[dim], matrix.shape[inner]
    if not source.on(dim):
        block, local = _own_block(matrix, source, dim, 0, rows, False)[0], own_piece(x, source)
    else:
        source, split = one_range_each(source, dim, total)
        local = own_piece(x, source)
        if rows * rows < total and not added and call.get("reduce", "sum") == "sum" and x.itemsize >= 4:
            # A few rows that each read many, as in pooling: their sums travel, and no ghost rows.
            block, _ = _own_block(matrix, source, inner, split.start(mesh), split.size(mesh), False)
            result = source.without(dim).summed_over(split.axes)
        else:
            own = split if rows == total else split.recut(rows, 0, rows, max(total, 1))
            block, reads = _own_block(matrix, source, dim, own.start(mesh), own.size(mesh), True)
            table = with_cached_routing(SplitTable.of(x.shape, source, [dim]), reads, mesh.whole, reads)
            local = distributed_gather(local.movedim(dim, 0), table, tuple(reads.shape), reads).movedim(0, dim)
            result = with_split(source, own)
    shape = [rows if d == dim else n for d, n in enumerate(x.shape)]
    pieces = {sparse.name: block, dense.name: local}
    pieces |= {o.name: own_piece(o.tensor.expand(shape), result) for o in added}
    args, kwargs = call.map_operands(lambda operand: pieces[operand.name])
    return wrap_result(call, call.op(*args, **kwargs), result)
