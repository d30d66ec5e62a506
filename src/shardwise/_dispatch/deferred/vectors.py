"""Which elementwise ops build a mask from split vectors, such as padding or the documents' ids.

Their result has a row and a column for each token, so a piece of it grows with the square of the tokens. The vectors
are therefore gathered, and the result is deferred. The choice rests on shapes and dtypes, never on whether an operand
is deferred, since that may differ between ranks.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise._layout.guessing import is_large
from shardwise._tensor.core import ShardTensor
from shardwise._torch.dispatcher import OpOverload

_BIASES = {"add", "sub", "where", "masked_fill", "minimum"}
_LOGIC = {f"{kind}_{name}" for kind in ("logical", "bitwise") for name in ("and", "or", "xor")}
_OPS = {*_BIASES, *_LOGIC, "eq", "ne", "lt", "le", "gt", "ge", "mul", "maximum"}


def may_build_mask(op: OpOverload) -> bool:
    return op.namespace == "aten" and _name_of(op) in _OPS


def builds_mask(op: OpOverload, tensors: Sequence[Tensor]) -> bool:
    """Whether a call of an op that `may_build_mask` does. Whether a gradient is needed is for the caller to check."""
    try:
        shape = torch.broadcast_shapes(*(x.shape for x in tensors))
    except RuntimeError:  # the op raises torch's own error
        return False
    split = [x for x in tensors if type(x) is ShardTensor and x._spec.layout.splits]
    if len(shape) < 2 or min(shape[-2:]) < 2 or not split or not is_large(shape, max(x.itemsize for x in tensors)):
        return False
    if not all(map(_is_split_vector, split)):
        return False
    has_matrix = any(x.shape[-2:] == shape[-2:] for x in tensors)
    has_keys, is_square = any(x.shape[-1] > 1 for x in split), shape[-1] == shape[-2]
    if any(x.is_floating_point() or x.is_complex() for x in split):
        # These may be activations, unless they are a bias for each key, shaped as attention takes it.
        is_bias = all(x.ndim == 4 and x.shape[-2] == 1 for x in split) and _name_of(op) in _BIASES
        return is_bias and has_matrix and is_square
    if is_square:
        return has_keys or has_matrix
    return has_keys and has_matrix and all(x.dtype is torch.bool for x in tensors)


def _is_split_vector(x: ShardTensor) -> bool:
    return (x.ndim == 1 or 1 in x.shape[-2:]) and any(split.dim >= x.ndim - 2 for split in x._spec.layout.splits)


def _name_of(op: OpOverload) -> str:
    return op.overloadpacket.__name__.removesuffix("_")
