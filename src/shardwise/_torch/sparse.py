"""The parts of a sparse matrix, as torch holds them."""

from typing import Any

import torch
from torch import Tensor

_aten = torch.ops.aten
_INDICES = {
    torch.sparse_coo: (_aten._indices.default,),
    torch.sparse_csr: (_aten.crow_indices.default, _aten.col_indices.default),
    torch.sparse_csc: (_aten.ccol_indices.default, _aten.row_indices.default),
}
_BELOW_VIEWS = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.ADInplaceOrView)
_KEEP_ENTRIES = "CoalesceBackward", "TBackward", "TransposeBackward", "ToCopyBackward"
_CONVERSIONS = "ToSparseBackward", "ToSparseCsrBackward", "ToSparseCscBackward"
_CONSTRUCTORS = "SparseCooTensorWithDimsAndTensorsBackward", "SparseCompressedTensorBackward"


def is_sparse_matrix(x: Tensor) -> bool:
    """Whether `x` is a matrix of numbers in COO, CSR or CSC."""
    return x.layout in _INDICES and x.ndim == x.sparse_dim() == 2


def stored_indices(matrix: Tensor) -> list[Tensor]:
    """The index tensors, with the version counters of those that the matrix was made from.

    The public methods give them the matrix's own counter, which does not see a write to the originals.
    """
    keys = torch._C._dispatch_keys(matrix) & _BELOW_VIEWS
    return [op.redispatch(keys, matrix) for op in _INDICES[matrix.layout]]


def stored_values(matrix: Tensor) -> Tensor:
    """Those of a COO matrix that is not coalesced have no gradient."""
    return matrix._values() if matrix.is_sparse and not matrix.is_coalesced() else matrix.values()


def reads_gradient_at_entries(matrix: Tensor) -> bool:
    """Whether the matrix was made from a vector of values, so that backward drops the rest of a dense gradient."""
    node: Any = matrix.grad_fn
    while node is not None and node.name().startswith((*_KEEP_ENTRIES, *_CONVERSIONS)):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith(_CONSTRUCTORS)
