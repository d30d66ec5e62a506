"""What one compilation remembers of its shape-only runs."""

from collections.abc import Hashable
from typing import Any

import sympy
import torch
from torch import Tensor

_MEMO = "_shardwise_memo"


def memo_of(fake_mode: Any) -> dict[Hashable, Any]:
    """A table that lasts for one compilation: Dynamo's run of the ops, and AOTAutograd's three."""
    if fake_mode.shape_env is None:
        return {}
    return vars(fake_mode.shape_env).setdefault(_MEMO, {})


def has_memo(shape_env: Any) -> bool:
    """Whether an op of this compilation has met a ShardTensor."""
    return hasattr(shape_env, _MEMO)


def symbolic_key(value: Any) -> Any:
    """Equal for arguments with equal expressions for their sizes. Unlike `==` on those, it adds no guard."""
    if isinstance(value, Tensor):
        return symbolic_key(value.shape), symbolic_key(value.stride()), value.dtype, value.device
    if isinstance(value, list | tuple):
        return tuple(map(symbolic_key, value))
    return type(value), value.node.expr if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else value


def expression_of(size: int) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
