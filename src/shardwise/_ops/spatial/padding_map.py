"""Finding out what a user's padding function does, by running it once on the ids of its input's elements.

Slices, flips, rotations and joins move those ids as they would move values. A sum or a product with a constant gives
new ids, of which a table keeps the parts. Any other op is refused, so the map that is found is exact. That run has one
row in each dim with a label. A further run for each such dim, without data, checks that its rows are all padded alike.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from shardwise._layout import Shape
from shardwise._torch.dispatcher import TorchDispatchMode, tree_leaves

ID_DTYPE = torch.float64
"""The dtype of the elements' ids. They count from 1, and 0 stands for the value 0."""

_VIEWS = "alias diagonal expand permute select slice split split_with_sizes squeeze t transpose unbind unfold unsqueeze"
_MOVES = frozenset(f"{_VIEWS} view _unsafe_view _reshape_alias cat stack clone copy_ _to_copy flip roll rot90".split())
_LOOKUPS = frozenset(["index", "index_select", "gather", "repeat"])
_ZEROS = frozenset(["zeros", "zeros_like", "new_zeros", "zero_", "empty", "empty_like", "new_empty", "empty_strided"])


class NotAPadding(Exception):
    """Raised if a function is not a fixed linear padding. The message says why, as the end of a sentence."""


class PaddingMap(NamedTuple):
    """What a padding does. Its result is the input with `before` and `after` more rows in each dim, the *border*.

    The border is a sparse product: element `targets[i]` of the result gets `weights[i]` times element `sources[i]` of
    the input. Both count in row-major order from 0. An element that is always zero has the source -1.
    """

    before: Shape
    after: Shape
    targets: Tensor
    sources: Tensor
    weights: Tensor


class _ElementTracer(TorchDispatchMode):
    """A dispatch mode that lets a function move the elements' ids, and notes how it mixes them."""

    def __init__(self, ids: Tensor) -> None:
        super().__init__()
        self.count = ids.numel()
        self.parts, self.weights = [ids.new_empty(0, 2)], [ids.new_empty(0, 2)]
        """For each new id in turn, the two ids that it is made of, and their factors."""
        self._own = WeakSet([ids.untyped_storage()])

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if name != "lift_fresh" and any(x.untyped_storage() not in self._own for x in tensors):
            raise NotAPadding("reads a tensor that is not its input")
        if not torch.is_grad_enabled():
            raise NotAPadding("turns gradients off, or has a backward of its own")
        result = self._mixed(name.removesuffix("_"), *args, **kwargs)
        if result is None:
            result = op(*args, **kwargs)
            if torch.Tag.nondeterministic_seeded in op.tags or not _only_moves(name, args, tensors, result):
                raise NotAPadding(
                    f"calls {op} in a way that neither moves elements nor adds constant multiples of them"
                )
            if name in _ZEROS:
                result.zero_()
        elif name.endswith("_"):
            result = args[0].copy_(result)
        self._own.update(x.untyped_storage() for x in tree_leaves(result))
        return result

    def _mixed(self, name: str, *args: Any, alpha: float = 1, **others: Any) -> Tensor | None:
        """Return new ids for the result of a sum or a constant multiple, or None for any other op."""
        kinds = [x.dtype if isinstance(x, Tensor) else float if type(x) in (int, float) else None for x in args]
        if name in ("add", "sub") and kinds == [ID_DTYPE, ID_DTYPE]:
            a, b, weights = args[0], args[1], (1, alpha if name == "add" else -alpha)
        elif name in ("mul", "div") and kinds == [ID_DTYPE, float] and args[1] and not others:
            a, b, weights = args[0], args[0].new_zeros(()), (args[1] if name == "mul" else 1 / args[1], 0)
        elif name == "neg" and kinds == [ID_DTYPE]:
            a, b, weights = args[0], args[0].new_zeros(()), (-1, 0)
        else:
            return None
        parts, first = torch.stack(torch.broadcast_tensors(a, b), -1), self.count + sum(map(len, self.parts)) + 1
        self.parts.append(parts.reshape(-1, 2))
        self.weights.append(parts.new_tensor(weights).expand_as(self.parts[-1]))
        return torch.arange(first, first + len(self.parts[-1]), dtype=ID_DTYPE).view(parts.shape[:-1])

    def expanded(self, targets: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the last three fields of `PaddingMap`, for the `targets` that hold these `ids`."""
        parts, factors = torch.cat(self.parts).long(), torch.cat(self.weights)
        ids, weights = ids.long(), torch.ones_like(ids)
        while (is_new := ids > self.count).any():
            rows = ids[is_new] - self.count - 1
            more = targets[is_new, None].expand(-1, 2), parts[rows], weights[is_new, None] * factors[rows]
            targets, ids, weights = (
                torch.cat([old[~is_new], new[factors[rows] != 0]])
                for old, new in zip((targets, ids, weights), more, strict=True)
            )
        return targets, ids - 1, weights


def _only_moves(name: str, args: Any, tensors: list[Tensor], result: Any) -> bool:
    """Return whether each element of an op's `result` is one of its operands', or zero. Any op may compute indices."""
    results = tree_leaves(result)
    if not all(isinstance(x, Tensor) for x in results):
        return False
    if name in _ZEROS or not any(x.is_floating_point() or x.is_complex() for x in (*tensors, *results)):
        return True
    if any(x.dtype is not ID_DTYPE for x in results):
        return False
    if name in ("lift_fresh", "detach"):
        return not result.any()
    if name in ("constant_pad_nd", "index_put_", "fill_"):  # the last argument is a value, or says to add up
        return not any(args[{"fill_": 1, "constant_pad_nd": 2, "index_put_": 3}[name] :])
    return name in _LOOKUPS or (name in _MOVES and all(x.dtype is ID_DTYPE for x in tensors))


def trace_padding(padding: Callable[[Tensor], Any], shape: Shape) -> PaddingMap:
    """Return what `padding` does to an input of `shape`. Gradients must be on, and the default device the CPU."""
    count = math.prod(shape)
    ids = torch.arange(1, count + 1, dtype=ID_DTYPE).view(shape)
    with _ElementTracer(x := ids.clone()) as following:
        result = padding(x)
    if not torch.equal(x, ids):
        raise NotAPadding("writes to its input")
    before = _place_of(ids, result)
    is_border = torch.ones_like(result, dtype=torch.bool)
    is_border[interior(before, shape)] = False
    after = tuple(n - rows - first for n, rows, first in zip(result.shape, shape, before, strict=True))
    return PaddingMap(before, after, *following.expanded(is_border.flatten().nonzero()[:, 0], result[is_border]))


def interior(before: Shape, shape: Shape) -> tuple[slice, ...]:
    """Return the slices at which an input of `shape` lies in the padded result."""
    return tuple(slice(first, first + n) for first, n in zip(before, shape, strict=True))


def _place_of(ids: Tensor, result: Tensor) -> Shape:
    """Return the rows before the input in each dim of the result. Of several copies of it, the middle one counts."""
    middle = (torch.tensor(result.shape) - torch.tensor(ids.shape)) / 2
    places = (result == 1).nonzero()
    for place in places[(places - middle).abs().sum(1).argsort(stable=True)].tolist():
        if torch.equal(result[interior(place, ids.shape)], ids):
            return tuple(place)
    raise NotAPadding("returns a tensor that does not have its input inside it")


_MARKED_ROWS = 1_000_003
"""This size marks a dim. It is prime, so a dim that has all those rows has a multiple of it, also after a reshape."""


class _RowWatcher(TorchDispatchMode):
    """A dispatch mode that refuses the ops which pick or reorder the rows of a dim of `_MARKED_ROWS` rows."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self._dim = dim

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = op.overloadpacket.__name__, op(*args, **(kwargs or {}))
        x = args[0] if args else None
        if name not in _ZEROS and isinstance(x, Tensor) and x.is_floating_point() and (marked := _marked_dims(x)):
            picks = any(y.numel() and not _marked_dims(y) for y in tree_leaves(result))
            if picks or any(dim % x.ndim in marked for dim in _reordered_dims(name, *args)):
                raise NotAPadding(f"calls {op} along dim {self._dim}, which has a label in place of `_`")
        return result


def _marked_dims(x: Tensor) -> list[int]:
    return [dim for dim, size in enumerate(x.shape) if size and size % _MARKED_ROWS == 0]


def _reordered_dims(name: str, x: Tensor, *args: Any) -> Sequence[int]:
    """Return the dims of `x` along which an op may move elements although it keeps their number."""
    match name, args:
        case ("flip", [dims]) | ("roll" | "rot90", [_, dims]):
            return dims
        case "roll", _:
            return range(x.ndim)
        case "rot90", _:
            return 0, 1
        case "index_select" | "gather", [dim, *_]:
            return [dim]
        case "index" | "index_put_", [indices, *_]:
            return [dim for dim, index in enumerate(indices) if index is not None]
    return ()


def require_rows_alike(padding: Callable[[Tensor], Any], shape: Shape, dim: int) -> None:
    """Raise unless `padding` treats all rows along `dim` alike, for an input that otherwise has `shape`."""
    x = torch.empty(*shape[:dim], _MARKED_ROWS, *shape[dim + 1 :], dtype=ID_DTYPE, device="meta")
    with _RowWatcher(dim):
        padding(x)
