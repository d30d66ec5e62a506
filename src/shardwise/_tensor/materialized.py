"""Views that no rank can take of its own piece, such as a reshape across a cut.

Such a view is materialised: it looks at a moved copy of its base. A write to the view is sent back to the base, and
a write to the base reaches the copy at its next use. So it acts as an alias, as in one process.

That holds for writes to ShardTensors, which all ranks make. For writes to their pieces, see `piece_writes.py`.
"""

from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from shardwise._collectives.move import move, send
from shardwise._layout import Layout
from shardwise._refusal import refusal
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.piece_writes import WriteDetector, has_plain_alias, out_of_date, watches_of
from shardwise._tensor.spec import Spec
from shardwise._torch.dispatcher import tracking_versions
from shardwise._torch.state import STATE_KEY, StorageState, storage_state
from shardwise._torch.tensors import version_or_zero

_STALE = -1, 0, 0
"""A stamp that no state of the base matches."""


class MaterializedView:
    """Keeps the moved copy behind a view across cuts in step with the view's base.

    `spec` describes the copy, and `local` is this rank's piece of it. `fetch` makes that piece from the base's where a
    reshard would not, as for overlapping windows. Such a view cannot be written back.
    """

    _stamp: tuple[int, int, int]
    """What `_now` gave when the copy was last up to date."""
    is_unfetched = False
    """Whether this views one element, which has not been sent from its owner to the other ranks yet."""

    def __init__(
        self,
        base: ShardTensor,
        spec: Spec,
        fetch: Callable[[Tensor], Tensor] | None = None,
        local: Tensor | None = None,
    ) -> None:
        self._base, self._spec, self._one_way = base, spec, fetch
        # These are kept apart, because an op such as `t_` makes `base` another view.
        self.base_spec, self.base_local, self._base_materialized = base._spec, piece_to_view(base), base._materialized
        self._state = storage_state(base)
        self.local = spec.conform(self._fetch(self.base_local)) if local is None else local
        self._fetches = 0
        self._shared = watches_of(base)
        self._shared.views.add(self)
        self._mark_current()

    @property
    def chain(self) -> tuple["MaterializedView", ...]:
        """This materialised view, that of its base, and so on."""
        return (self, *(self._base_materialized.chain if self._base_materialized else ()))

    def copied(self, base: ShardTensor, local: Tensor) -> "MaterializedView":
        """The same view of a copy of the base, given an up-to-date copy of its piece. That takes no traffic."""
        view = MaterializedView(base, self._spec, self._one_way, local)
        view.watches["base"] = WriteDetector(
            view.base_local, True
        )  # the copies of aliases each have a version of their own
        return view

    def mark_unfetched(self) -> "MaterializedView":
        """Put off sending the one element of this view from its owner until the view is read."""
        self._stamp, self.is_unfetched = _STALE, True
        return self

    def fetch_on_owner(self) -> None:
        """Update the one element of this view on the rank that owns it, without traffic.

        Until `mark_unfetched` is called, the view passes for up to date, although only that rank has the value.
        """
        if (piece := self.base_piece()).numel():
            _copy(self.local, piece.view(()))
        self._mark_current()

    def refresh(self) -> None:
        """Fetch the copy again if the base has been written as a ShardTensor. This is a collective."""
        if self._is_behind():
            _copy(self.local, self._fetch(self.base_piece()))
            self._fetches, self.is_unfetched = self._fetches + 1, False
            self._mark_current()

    def before_read(self) -> None:
        """Bring the copy up to date, and raise if it has missed a write to a piece of the base."""
        if self._is_behind():
            self.refresh()
        if self._missed_a_write():
            raise out_of_date(
                self._base,
                f"A view across the cuts of {self._base!r} is out of date: that tensor was written through its piece, "
                "as given by to_local() or to from_local(). The view is a copy, and the other ranks cannot know that "
                "it must be fetched again. Take the view after the write, or write to the ShardTensor itself.",
            )

    def write_back(self) -> None:
        """Send the copy, which has just been written, back to the base. This is a collective."""
        if self._one_way:
            self._stamp = _STALE
            raise refusal(
                f"Overlapping windows along a split dim of {self._base!r} cannot be written to, since several ranks "
                "have a copy of some rows. Write to a clone, or to the tensor itself."
            )
        base, spec = self.base_spec, self._spec
        _copy(self.base_piece(), _moved(self.local, spec.shape, spec.layout, base.shape, base.layout))
        if self._base_materialized is not None:
            self._base_materialized.write_back()
        self._mark_current(uncounted=1)  # autograd has yet to count this write

    def base_piece(self) -> Tensor:
        """The piece of the base, brought up to date if the base is such a view too."""
        if isinstance(self._base_materialized, MaterializedView):
            self._base_materialized.refresh()
        return self.base_local

    def _fetch(self, local: Tensor) -> Tensor:
        if self._one_way:
            return self._one_way(local)
        base, spec = self.base_spec, self._spec
        return _moved(local, base.shape, base.layout, spec.shape, spec.layout)

    def _now(self) -> tuple[int, int, int]:
        """The base's count of writes, how often it was fetched itself, and its version.

        The version also counts what a user's autograd Function marks as dirty.
        """
        fetches = self._base_materialized._fetches if isinstance(self._base_materialized, MaterializedView) else 0
        version = version_or_zero(self._base)
        return self._state.writes, fetches, version

    def _is_behind(self) -> bool:
        """Whether the base has changed in a way that all ranks know of."""
        (writes, fetches, version), (seen_writes, seen_fetches, seen_version) = self._now(), self._stamp
        return writes != seen_writes or fetches != seen_fetches or version > seen_version

    def _missed_a_write(self) -> bool:
        """Whether a piece of the base was written as a plain tensor. Only this rank knows."""
        return any(watch.was_written() for watch in self.watches.values()) or (
            type(self._base_materialized) is MaterializedView and self._base_materialized._missed_a_write()
        )

    def _mark_current(self, uncounted: int = 0) -> None:
        """Record that the copy equals the base, and start watching the base's piece afresh."""
        writes, fetches, version = self._now()
        self._stamp = writes, fetches, version + uncounted
        self.watches: dict[object, WriteDetector] = {
            "base": WriteDetector(self.base_local, has_plain_alias(self._base, self.base_local))
        }
        self._shared.renew(self.local)


class ReadOnly:
    """Marks a graph's input as a view across cuts. The graph does not have the base, so it cannot write back."""

    chain: tuple[MaterializedView, ...] = ()

    def write_back(self) -> NoReturn:
        raise refusal(
            "A compiled function cannot write to this input, which is a view across the cuts of a split tensor. "
            "Take the view inside the function, or pass a clone."
        )


class MaterializedSource:
    """The source of the piece of a view across cuts. It brings the copy up to date at each read."""

    def __init__(self, materialized: MaterializedView, local: Tensor) -> None:
        self._materialized, self.local = materialized, local

    def piece(self, x: ShardTensor) -> Tensor:
        self._materialized.before_read()
        return self.local


def piece_to_view(x: ShardTensor) -> Tensor:
    """The piece of `x` to take a view of, even if it is out of date on this rank. That view then raises if read."""
    if type(x._materialized) is not MaterializedView:
        return x._local
    x._materialized.refresh()
    assert type(x._source) is MaterializedSource
    return x._source.local


def note_write(x: ShardTensor) -> None:
    """Count a write to the piece of `x`, and send it on to the base if `x` is a view across cuts."""
    state: StorageState = vars(x.untyped_storage()).setdefault(STATE_KEY, StorageState())  # `storage_state`, inlined
    state.writes += 1
    if x._materialized is not None:
        x._materialized.write_back()


def overwrite(x: ShardTensor, local: Tensor, counted: bool = True) -> None:
    """Copy `local` into the piece of `x`, outside autograd. Unless `counted`, the piece keeps its version."""
    _copy(x._local if counted else x._local.data, local)
    note_write(x)


def _moved(x: Tensor, shape: Sequence[int], source: Layout, new_shape: Sequence[int], target: Layout) -> Tensor:
    """Reshard into a new tensor. Writing back may have to make partial values again, which `send` cannot."""
    if set(target.partials) <= set(source.partials):
        return send(x, shape, source, new_shape, target)
    return move(x, shape, source, target)


def _copy(target: Tensor, value: Tensor) -> None:
    with torch.inference_mode(target.is_inference()), torch.no_grad(), tracking_versions():
        target.copy_(value)
