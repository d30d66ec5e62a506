"""Refusing a view across cuts, or its base, once a piece has been written through a plain alias such as `to_local()`.

The view works on a copy (`materialized.py`). Such a write may happen on some ranks only, so noticing it must never
start a collective, which the other ranks would not join.

There are two directions. A materialised view watches the piece of its base, and checks at each of its own uses. If the
view's piece is exposed, the base and all its aliases must check. They have no hook, since reading a piece has to
cost nothing, so `check_piece_reads` installs one for as long as such a piece is exposed.
"""

from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from shardwise._collectives.agreement import share_error
from shardwise._errors import ShardError
from shardwise._refusal import refusal
from shardwise._tensor.core import ShardTensor, check_piece_reads
from shardwise._torch.dispatcher import disable_current_modes
from shardwise._torch.distributed import world_store
from shardwise._torch.dynamo import dynamo_frame
from shardwise._torch.state import STATE_KEY, StorageState, storage_state
from shardwise._torch.tensors import has_aliases, storage_id, version_or_zero
from shardwise._torch.tracing import is_traced


class WriteDetector:
    """Tells whether a plain tensor has been written to on this rank since the detector was made.

    Its version misses writes to an inference tensor, and those through `.data`, a DTensor, a fused optimizer, a
    collective or numpy. So where the user can reach the memory, `by_value` keeps a copy to compare with.
    """

    def __init__(self, local: Tensor, by_value: bool) -> None:
        self.local, self._version = local, version_or_zero(local)
        has_values = by_value and not is_traced(local) and not local.is_meta and world_store()
        self._values = _bytes_of(local) if has_values else None

    def was_written(self) -> bool:
        if self._version != version_or_zero(self.local):
            return True
        if self._values is None:
            return False
        with disable_current_modes():
            return not torch.equal(self._values, _bytes_of(self.local))


def _bytes_of(x: Tensor) -> Tensor:
    """A copy of `x` as bytes, so that NaN compares equal to NaN."""
    with disable_current_modes():
        return x.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


class ViewWatches:
    """The views across the cuts of one ShardTensor and its aliases, and the detectors on their exposed pieces."""

    def __init__(self) -> None:
        self.views: WeakSet[Any] = WeakSet()
        """The materialised views, each with its own `watches` on the pieces of the base."""
        self.exposed: dict[int, WriteDetector] = {}
        """The detectors on the exposed pieces of views, by storage.

        Each outlives its view if the user's alias does, or if that was written.
        """

    def forget_released(self) -> None:
        """Stop watching the pieces that the user has let go of without writing to them."""

        def is_over(watch: WriteDetector) -> bool:
            if is_traced(watch.local):
                return dynamo_frame() is None
            return not has_aliases(watch.local) and not watch.was_written()

        self.exposed = {key: watch for key, watch in self.exposed.items() if not is_over(watch)}
        if not self.exposed:
            _WITH_EXPOSED_VIEWS.discard(self)

    def renew(self, local: Tensor) -> None:
        """Start watching the piece of a view afresh, after shardwise itself has written to it."""
        if self.exposed and storage_id(local) in self.exposed:
            self.exposed[storage_id(local)] = WriteDetector(local.detach(), True)


_WITH_EXPOSED_VIEWS: WeakSet[ViewWatches] = WeakSet()
"""The tensors for which the piece of a view is exposed. While there are any, each read of a piece checks."""


def watches_of(x: ShardTensor) -> ViewWatches:
    """The watches that `x` shares with its aliases. They are made at the first call."""
    state = storage_state(x)
    state.view_watches = state.view_watches or ViewWatches()
    return state.view_watches


def has_plain_alias(x: ShardTensor, local: Tensor) -> bool:
    """Whether the user may hold the memory of `local`, a piece of `x`. What numpy has, or owns, is not resizable."""
    if not storage_state(x).has_plain_alias:
        return False
    return has_aliases(local) or not local.untyped_storage().resizable()


def expose_piece(x: ShardTensor) -> None:
    """Record that the piece of `x` goes to code that may write to it, and start the detectors that this needs."""
    state: StorageState = vars(x.untyped_storage()).setdefault(STATE_KEY, StorageState())  # `storage_state`, inlined
    state.is_piece_exposed = state.has_plain_alias = True
    watches = state.view_watches
    if watches is None:
        return
    if x._materialized is None:
        # All of this piece counts, so that a rank also raises if the view has none of its rows.
        place = None if x._spec.traced else x._spec
        if unwatched := [view for view in watches.views if place not in view.watches]:
            watch = WriteDetector(x._local, True)
            for view in unwatched:
                view.watches[place] = watch
        return
    for view in x._materialized.chain[:1]:
        if storage_id(view.local) not in watches.exposed:
            watches.exposed[storage_id(view.local)] = WriteDetector(view.local.detach(), True)
        _WITH_EXPOSED_VIEWS.add(watches)
        check_piece_reads(_check_read)


def out_of_date(x: ShardTensor, message: str) -> ShardError:
    """Make the error for a missed write. Only the ranks that wrote know of it, so the others are told."""
    error = refusal(message)
    if not x._spec.traced:
        share_error(x._spec.layout.mesh, error)
    return error


def refuse_if_out_of_date(x: ShardTensor) -> None:
    """Raise if a view across the cuts of `x`, or of an alias, was written through its piece."""
    watches = storage_state(x).view_watches
    if watches and any(watch.was_written() for watch in watches.exposed.values()):
        raise out_of_date(
            x,
            f"{x!r} is out of date: the to_local() of a view across cuts was written to. Such a piece is a copy of "
            "rows that other ranks hold. Write to the view itself, as in view.copy_(new), or write to the piece of "
            "view.clone().",
        )


def _check_read(x: ShardTensor) -> None:
    """Runs before each read of a piece, and removes itself once no view's piece is exposed any more."""
    for watches in list(_WITH_EXPOSED_VIEWS):
        watches.forget_released()
    if _WITH_EXPOSED_VIEWS:
        refuse_if_out_of_date(x)
    else:
        check_piece_reads(None)
