"""Carries a split model's changes to its arguments back to the caller's tensors.

The model gets copies of plain tensors, and aliases of ShardTensors. Its changes to those must reach the caller's own,
as they would without the split. Those that cannot are refused.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from shardwise._collectives.agreement import share_error
from shardwise._comm.groups import MESHES
from shardwise._compile.call_checks import overlapping
from shardwise._graph.library import graph_call
from shardwise._layout.sizes import equal
from shardwise._refusal import refusal
from shardwise._split.entering import without_keeps_split
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import LOCAL_NODES, piece, traced, whole
from shardwise._torch.state import storage_state
from shardwise._torch.tensors import storage_id, version_or_zero
from shardwise._torch.transforms import are_functorch_transforms_active

_AT_ENTRY = "_shardwise_at_entry"
"""The attribute that holds a tensor's `_TensorState` during the call, since a graph can pass on nothing but tensors."""
_ADVICE = "Pass a ShardTensor, from shardwise.shard, or a clone."


class _TensorState(NamedTuple):
    """A snapshot of all that shows whether a tensor has changed, without a look at its values."""

    storage: torch.UntypedStorage
    geometry: tuple[int, ...]
    version: int
    writes: int
    """The number of writes, which unlike the version counts those through `.data` too."""
    piece_version: int
    original_version: int


def _state_of(entered: Tensor, original: Tensor) -> _TensorState:
    local = entered._local if type(entered) is ShardTensor and type(original) is not ShardTensor else entered
    version, *others = map(version_or_zero, (entered, local, original))
    geometry = *entered.shape, *entered.stride()
    return _TensorState(entered.untyped_storage(), geometry, version, storage_state(entered).writes, *others)


def _has_memory(x: Tensor) -> bool:
    return (
        x.layout is torch.strided
        and not x.is_nested
        and not (are_functorch_transforms_active() and torch.func.debug_unwrap(x) is not x)
    )


@graph_call
def snapshot_arguments(originals: list[Tensor], entered: list[Tensor]) -> None:
    """Note the state of the arguments before the model runs. `entered` is what each of `originals` has become."""
    for original, x in zip(originals, entered, strict=True):
        # A subclass's `to` may give an alias, which needs no care.
        if x is not original and _has_memory(x) and (type(x) is ShardTensor or storage_id(x) != storage_id(original)):
            vars(x)[_AT_ENTRY] = _state_of(x, original)


@graph_call
def write_back_arguments(key: str, originals: list[Tensor], entered: list[Tensor]) -> None:
    """Apply the model's changes to `originals` after it has run. This communicates only if it has written to one."""
    written = []
    for original, x in zip(originals, entered, strict=True):
        if (old := vars(x).pop(_AT_ENTRY, None)) is None:
            continue
        new = _state_of(x, original)
        if new.storage is not old.storage:  # `x.data = ...`
            original.data = _for_caller(x.detach(), original)
        elif not equal(new.geometry, old.geometry):
            _refuse(
                key,
                f"changed the shape of an argument in place, from {tuple(original.shape)} to {tuple(x.shape)}, and the "
                "caller's tensor cannot follow. Write x = x.unsqueeze(0) in place of x.unsqueeze_(0), and so on.",
            )
        elif type(original) is ShardTensor and type(x) is ShardTensor:  # a decoding step gets whole copies of tokens
            if x.requires_grad and not original.requires_grad and not traced(x):
                _hand_on_gradient(original, x)
                x.register_post_accumulate_grad_hook(partial(_hand_on_gradient, original))
        elif _was_written(key, original, x, old, new, partial(_aliased_arguments, original, x, originals, entered)):
            written.append((original, x, new.version != old.version))
    for original, x, is_counted in written:
        _write_back(original, x, is_counted)


def _aliased_arguments(
    original: Tensor, x: Tensor, originals: list[Tensor], entered: list[Tensor]
) -> list[tuple[Tensor, bool]]:
    """Return the other plain arguments that share a storage with `original`, and whether each is passed uncopied."""
    others = [(a, a is b) for a, b in zip(originals, entered, strict=True) if b is not x and type(a) is not ShardTensor]
    return [(a, is_same) for a, is_same in others if _has_memory(a) and storage_id(a) == storage_id(original)]


def _was_written(
    key: str,
    original: Tensor,
    x: Tensor,
    old: _TensorState,
    new: _TensorState,
    sharing: Callable[[], list[tuple[Tensor, bool]]],
) -> bool:
    """Return whether the model has written to the copy `x`. Raise if it can have read an outdated value."""
    written = (new.version, new.writes) != (old.version, old.writes)
    if not written and new.piece_version != old.piece_version:
        _refuse(key, f"wrote to its piece of an argument of shape {tuple(x.shape)}, which is a copy. {_ADVICE}")
    touched = new.original_version != old.original_version
    if written or touched:
        # A graph knows no offsets, so there any two views of one tensor count as overlapping.
        shared = any(traced(x) or overlapping([original, other], [0, 1], {0}) for other, _ in sharing())
        is_outdated = shared or (touched and (written or traced(x) or _differs(original, x)))
    else:  # an inference tensor has no version
        is_exposed = original.is_inference() and not traced(x) and any(is_same for _, is_same in sharing())
        is_outdated = is_exposed and _differs(original, x)
    if is_outdated:
        _refuse(
            key,
            f"got a copy of a plain argument of shape {tuple(x.shape)}, which shares memory with another tensor that "
            f"it uses. It wrote to one of the two, and would not see that through the other. {_ADVICE}",
        )
    return written


def _differs(original: Tensor, x: Tensor) -> bool:
    """Return whether the two differ in this rank's rows.

    This does not communicate, since one rank alone may have written to `original`.
    """
    with torch.no_grad():
        own, local = (piece(original, x._spec.layout), x._local) if type(x) is ShardTensor else (original, x)
        return not own.is_meta and not torch.allclose(own.to(local.device), local, 0, 0, equal_nan=True)


def _refuse(key: str, problem: str) -> NoReturn:
    error = refusal(f"A split model {problem}")
    if not torch.compiler.is_compiling():
        share_error(MESHES[key], error)
    raise error


def _write_back(original: Tensor, x: Tensor, is_counted: bool) -> None:
    """Copy `x` into `original`. Autograd sees this write if, and only if, it has seen the model's."""
    is_recorded = x.grad_fn is not None and not isinstance(x.grad_fn, LOCAL_NODES)
    with torch.set_grad_enabled(is_recorded):
        (original if is_counted or traced(x) else original.data).copy_(whole(x))
    if traced(x):
        storage_state(original).writes += 1  # so that each call of the graph looks for aliases among its inputs


def _for_caller(x: Tensor, original: Tensor) -> Tensor:
    return without_keeps_split(x) if type(original) is ShardTensor else whole(x).to(original.device)


def _hand_on_gradient(original: Tensor, x: Tensor) -> None:
    """Move the gradient of the alias `x` to `original`.

    The model has called `requires_grad_()` on `x`, which so is the leaf that gets the gradient.
    """
    if x.is_leaf and x.grad is not None:
        grad, x.grad = without_keeps_split(x.grad), None
        original.grad = grad if original.grad is None else original.grad + grad
