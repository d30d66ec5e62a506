"""This module makes whole copies of split tensors for code that needs their memory, and carries its writes back.

A write through a raw pointer changes no version. So a copy is compared with the values that it was made from, unless
torch can tell that nobody has taken its address.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._dispatch.deferred.evaluation import with_history
from shardwise._dispatch.gather import split_like
from shardwise._graph.library import graph_call
from shardwise._layout.sizes import equal
from shardwise._plan_seam import in_plan_returns
from shardwise._refusal import refusal
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.deferred import Deferred, as_ordinary
from shardwise._tensor.local import piece, traced, whole
from shardwise._tensor.materialized import overwrite
from shardwise._tensor.nests import Container, containers_in, leaves_of, map_leaves, write_back_containers
from shardwise._torch.dispatcher import disable_current_modes
from shardwise._torch.dynamo import never_compile
from shardwise._torch.tensors import is_cow_tensor, lazy_clone, preserve_version_counters, storage_id, version_or_zero
from shardwise._torch.tracing import mutation_count

WRAPPERS = ShardTensor, Deferred
"""These tensor classes have no memory of their own."""
_MAY_HOLD_ONE = frozenset([*WRAPPERS, tuple, list, dict])
_SCALARS = frozenset([bool, int, float, str, type(None), torch.dtype, torch.Size])
_AT_START = "_shardwise_at_start"
"""A copy keeps its `_Start` in this attribute, since a graph can pass on nothing but tensors."""


class _Start(NamedTuple):
    """This is the state of a copy before the kernel ran."""

    values: Tensor
    version: int
    mutations: int
    """In a graph, this counts a Triton kernel's writes too."""


@never_compile
def has_wrapper(values: Sequence[Any]) -> bool:
    """Tell whether an argument is or holds one of `WRAPPERS`. Every call of a kernel pays for the first test."""
    return not _MAY_HOLD_ONE.isdisjoint(map(type, values)) and any(
        type(x) in WRAPPERS or (type(x) in _MAY_HOLD_ONE and has_wrapper([*x.values()] if type(x) is dict else x))
        for x in values
    )


def tensors_in(values: Sequence[Any]) -> list[Tensor]:
    """Return `leaves_of(values)`, skipping scalars, for which that function is slow."""
    return [x for value in values if type(value) not in _SCALARS for x in leaves_of(value)]


@graph_call
def whole_copies(tensors: list[Tensor], same_strides: bool = False) -> list[Tensor]:
    """Return each tensor as a plain one, with its history. The copies of ShardTensors alias each other as those do.

    No tensor may be listed twice. Call `write_back` when the kernel has run.
    """
    storages = [storage_id(x) if type(x) is ShardTensor else None for x in tensors]
    buffers: dict[int, Tensor] = {}
    copies, gathered = [], [whole(x) for x in tensors]
    for x, values, storage in zip(tensors, gathered, storages, strict=True):
        if storage is None:
            copies.append(as_ordinary(x))
        elif storages.count(storage) > 1 and not traced(x):
            if storage not in buffers:
                size = max(_end_in_bytes(alias) for alias, s in zip(tensors, storages, strict=True) if s == storage)
                buffers[storage] = torch.empty(size, dtype=torch.uint8, device=x.device)
            memory = buffers[storage][: _end_in_bytes(x)].view(x.dtype)
            copy = _filled(memory.as_strided(x.shape, x.stride(), x.storage_offset()).data, values.detach())
            copies.append(with_history(copy, values) if values.requires_grad else copy)
        elif same_strides and not equal(values.stride(), x.stride()):
            copies.append(_filled(values.new_empty_strided(x.shape, x.stride()), values))
        else:
            clone = None if traced(x) else lazy_clone(values)
            copies.append(values.clone() if clone is None else clone)
    for copy, values, storage in zip(copies, gathered, storages, strict=True):
        if storage is not None:
            vars(copy)[_AT_START] = _Start(values.detach(), version_or_zero(copy), mutation_count(copy))
    return copies


@graph_call
def write_back(tensors: list[Tensor], copies: list[Tensor]) -> None:
    """Carry the writes to `whole_copies(tensors)` to the pieces. Autograd sees those, and only those, that it saw."""
    pairs = [(x, copy) for x, copy in zip(tensors, copies) if type(x) is ShardTensor]
    split = [(x, copy, vars(copy).pop(_AT_START)) for x, copy in pairs if _AT_START in vars(copy)]
    for x, copy, start in split:
        is_counted = version_or_zero(copy) != start.version
        if not (is_counted or _has_changed(copy, start)):
            continue
        if not equal(copy.shape, x.shape):
            raise refusal(f"Code that runs on whole tensors changed the shape of {x!r} in place. Make a view instead.")
        if traced(x) and sum(storage_id(other) == storage_id(x) for other, _, _ in split) > 1:
            raise refusal(
                f"Compiled code that runs on whole tensors wrote to {x!r}, which shares memory with another of its "
                "arguments. Pass a clone of one of the two."
            )
        if is_counted:
            with torch.set_grad_enabled(torch.is_grad_enabled() and (x.grad_fn is not None or not x.requires_grad)):
                x.copy_(copy)
        else:
            _overwrite_unseen(x, piece(copy.detach(), x._spec.layout))


class WholeArguments:
    """This holds the arguments of one call, by name or position, with whole copies in place of ShardTensors.

    Deferred tensors get their memory. Dynamo can trace this class.
    """

    @never_compile
    def __init__(self, given: Mapping[Any, Any]) -> None:
        self.tensors = list(dict.fromkeys(leaves_of(given, WRAPPERS)))
        self.copies = whole_copies(self.tensors)
        self.original_of = dict(zip(self.copies, self.tensors, strict=True))
        copy_of = dict(zip(self.tensors, self.copies, strict=True))
        self.values = dict(given)
        self._containers: list[Container] = []
        for key, value in given.items():
            if len(leaves_of(value, WRAPPERS)) > 0:
                self.values[key] = map_leaves(lambda x, _: copy_of[x], value, None, WRAPPERS)
                self._containers += containers_in(value, self.values[key])

    @never_compile
    def carry_changes(self) -> None:
        """Carry the kernel's changes of tensors and containers back to the arguments, after it has run."""
        write_back(self.tensors, self.copies)
        write_back_containers(self._containers, "Code that runs on whole tensors")

    @never_compile
    def as_split(self, result: Any) -> Any:
        """Split the kernel's result like the arguments. A copy that it has returned becomes its argument again."""
        seen = dict(self.original_of)
        for y in leaves_of(result):
            if y not in seen:
                seen[y] = split_again(y, self.tensors)
        return map_leaves(lambda y, _: seen[y], result)


def root_of(x: ShardTensor) -> ShardTensor:
    """Return the base of `x` if `view_like` can take the same view again, and otherwise `x` itself."""
    base = x._base
    if type(base) is not ShardTensor or base.dtype is not x.dtype or storage_id(base) != storage_id(x):
        return x
    return base


def view_like(x: Tensor, root: Tensor, copy: Tensor) -> Tensor:
    """Return the view of `copy` that `x` is of `root`. `copy` and `root` have the same strides."""
    offset = copy.storage_offset() + x.storage_offset() - root.storage_offset()
    return copy if x is root else copy.as_strided(x.shape, x.stride(), offset)


@graph_call
def split_again(result: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """Split a whole result like the first input whose split dims it has. That takes no communication."""
    operands = [(x.shape, x._spec.layout) for x in inputs if type(x) is ShardTensor and x.device == result.device]
    return result if type(result) is ShardTensor else split_like(result, operands, any_ndim=True)


@in_plan_returns(True)
def same_bits(a: Tensor, b: Tensor) -> bool:
    """Tell whether two plain tensors are equal, with NaN equal to NaN. On a GPU this waits for the device."""
    with disable_current_modes():
        bits = (x.detach().resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8) for x in (a, b))
        return a.is_meta or torch.equal(*bits)


def _has_changed(copy: Tensor, start: _Start) -> bool:
    if traced(copy):
        return mutation_count(copy) != start.mutations
    return not (is_cow_tensor(copy) or same_bits(copy, start.values))


def _overwrite_unseen(x: ShardTensor, local: Tensor) -> None:
    """Write `local` into the piece of `x` without changing its version, as a write through a pointer would."""
    if x._spec.traced:  # a graph loses a write through `.data`
        with preserve_version_counters([] if x._local.is_inference() else [x._local]):
            overwrite(x, local)
    else:
        overwrite(x, local, counted=False)


def _end_in_bytes(x: Tensor) -> int:
    last = x.storage_offset() + sum(max(n - 1, 0) * step for n, step in zip(x.shape, x.stride(), strict=True))
    return (int(last) + 1) * x.itemsize


def _filled(target: Tensor, values: Tensor) -> Tensor:
    """Copy `values` into `target`, which may be expanded, and return `target`."""
    once = tuple(slice(None) if step else slice(1) for step in target.stride())
    target[once].copy_(values[once])
    return target
