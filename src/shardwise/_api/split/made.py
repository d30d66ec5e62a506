"""Large tensors that a model makes from no split tensor: by a factory, or by an op whose result outgrows its operands.

Eager code and graphs ask the same two questions here, and then call `filled` or `cut`.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise._api.dims import from_piece
from shardwise._api.factories import count_into
from shardwise._comm.observers import doing
from shardwise._sharding import Layout
from shardwise._sharding.arranging import longest
from shardwise._sharding.guessing import dims_like, guessed, is_large
from shardwise._sharding.sizes import guard_or_false, statically_known_true
from shardwise._tensor.local import redistributed

GROWTH = 4
"""An op on plain tensors is split if its result has so many times the elements of each operand. Work on a weight, such
as a cast, has not."""

_FACTORIES = "empty zeros ones full new_empty new_zeros new_ones new_full arange"
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor eq ne lt le gt ge getitem"
_OTHERS = """div true_divide floor_divide remainder and_ or_ logical_and logical_or logical_xor bitwise_and bitwise_or
    maximum minimum atan2 where masked_fill polar outer mm bmm einsum linear cdist embedding index_select repeat tile
    contiguous clone cat stack"""
FACTORIES = frozenset(_FACTORIES.split())
GROWING = frozenset(
    [*_OTHERS.split(), *(form.format(name) for name in _OPERATORS.split() for form in ("{}", "__{}__", "__r{}__"))]
)
"""By the names of torch's functions, of `Tensor`'s methods, and of Python's operators."""
FUNCTIONS: dict[Any, str] = {
    getattr(home, name): name for home in (torch, Tensor, F) for name in FACTORIES | GROWING if hasattr(home, name)
}


def is_worth_making_split(name: str, result: Tensor, args: Sequence[Any], kwargs: dict[str, Any], like: Layout) -> bool:
    """`result` has the shape and dtype that the factory would give."""
    if any(kwargs.get(option) for option in ("requires_grad", "pin_memory", "memory_format")):
        return False
    if result.layout is not torch.strided or not is_large(result.shape, result.itemsize):
        return False
    if name == "arange":
        # The rounding of floats differs between torch's kernels.
        return not result.is_floating_point() and not any(type(n) is float for n in values_of(name, args, kwargs))
    # An empty tensor of another shape is mostly a buffer for a kernel that is not torch's.
    return not name.endswith("empty") or bool(dims_like(result.shape, like))


def filled(
    name: str, args: Sequence[Any], shape: Sequence[int], dtype: torch.dtype, device: torch.device, like: Layout
) -> Tensor:
    """A factory's result. `args` are the value of `full`, or the start and the step of `arange`."""
    layout = guessed(tuple(shape), like)
    local = torch.empty(layout.local_shape(shape), dtype=dtype, device=device)
    if name == "arange":
        count_into(local, layout, lambda index: args[0] + args[1] * index)
    elif not name.endswith("empty"):
        local.fill_(args[0] if name.endswith("full") else int(name.endswith("ones")))
    return from_piece(local, shape, layout)


def values_of(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The `args` of `filled`, from the factory's own arguments."""
    if name == "arange":
        has_start = len(args) > 1 or (len(args) == 1 and "end" in kwargs)
        return [args[0] if has_start else kwargs.get("start", 0), args[2] if len(args) > 2 else kwargs.get("step", 1)]
    return [kwargs.get("fill_value", args[-1] if args else None)] if name.endswith("full") else []


def operand_to_cut(operands: Sequence[Tensor], result: Tensor, like: Layout) -> int | None:
    """Splitting this one splits the result. Rows go before columns, so that a mask lies as the queries do."""
    if not operands or not is_large(result.shape, result.itemsize):
        return None
    if (table := _table_to_cut(operands, result, like)) is not None:
        return table
    for x in operands:
        held = math.prod(n for n, step in zip(x.shape, x.stride(), strict=True) if not statically_known_true(step == 0))
        if not guard_or_false(GROWTH * held <= result.numel()):
            return None
    free = [i for i, x in enumerate(operands) if not isinstance(x, torch.nn.Parameter)]
    alike = [(dim - operands[i].ndim, i) for i in free for dim in dims_like(operands[i].shape, like)]
    if alike and dims_like(result.shape, like):
        return min(alike)[1]
    dim = longest(tuple(result.shape), range(result.ndim))
    if dim is None or any(x.requires_grad for x in operands):  # a weight that is computed, as LoRA's is
        return None
    sources = [
        (d - operands[i].ndim, i) for i in free for d, n in enumerate(operands[i].shape) if _same(n, result, dim)
    ]
    return min(sources)[1] if sources else None


def _table_to_cut(operands: Sequence[Tensor], result: Tensor, like: Layout) -> int | None:
    """A constant that takes a small tensor back to the input's length, as in an inverse Legendre transform."""
    tables = [i for i, x in enumerate(operands) if dims_like(x.shape, like)]
    if len(tables) != 1 or len(operands) != 2 or not dims_like(result.shape, like):
        return None
    table, other = operands[tables[0]], operands[1 - tables[0]]
    is_constant = not table.requires_grad and not isinstance(table, torch.nn.Parameter)
    grows = not isinstance(other, torch.nn.Parameter) and guard_or_false(2 * other.numel() <= result.numel())
    return tables[0] if is_constant and grows and other.ndim > 1 else None


def _same(size: int, result: Tensor, dim: int) -> bool:
    return guard_or_false(size == result.shape[dim])


def cut(x: Tensor, like: Layout) -> Tensor:
    with doing("splitting"):
        return redistributed(x, guessed(tuple(x.shape), like))
