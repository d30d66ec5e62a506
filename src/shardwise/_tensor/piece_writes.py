"""Noticing writes that reach a piece through a plain alias, such as the result of `to_local()`.

They matter only beside a view across cuts, which works on a copy (`materialized.py`). Such a write may happen on some
ranks only, so noticing it must never start a collective, which the other ranks would not join. It raises instead.

There are two directions. A materialised view watches the piece of its base, and checks at each of its own uses. If the
view's piece is handed out, it is the base and its other aliases that must check. They have no hook, since reading a
piece has to cost nothing, so one is put on the class for as long as such a piece is out.
"""

from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from shardwise._comm.refusal import refusal
from shardwise._compat.aliasing import has_aliases
from shardwise._compat.dispatcher import is_traced, never_compile, version_of, without_modes
from shardwise._compat.tracing import dynamo_frame
from shardwise._compat.worlds import world_store
from shardwise._sharding.sizes import guard_or_false
from shardwise._tensor.core import ShardTensor


class Watch:
    """Tells whether a plain tensor has been written to on this rank.

    Its version tells most cheaply. Only the values tell of writes to an inference tensor, or through `.data`,
    a DTensor, a fused optimizer, a collective or numpy, and that a write went to other elements of the storage.
    """

    def __init__(self, local: Tensor) -> None:
        self.local = local
        self._values: Tensor | None = None
        self.reset()

    def reset(self) -> None:
        self._version, self._written = self._current_version(), False
        if self._values is not None:
            self._values = _bytes_of(self.local)

    def compare_values(self) -> None:
        """From now on."""
        if self._values is None and not is_traced(self.local) and not self.local.is_meta and world_store():
            self.was_written()
            self._values = _bytes_of(self.local)

    def was_written(self) -> bool:
        if self._values is None:
            self._written = self._written or self._version != self._current_version()
        else:
            self._written = self._written or self.differs_from(self.local)
        return self._written

    def differs_from(self, local: Tensor) -> bool:
        """Whether `local` is known to differ from what the tensor was."""
        with without_modes():
            return self._values is not None and not torch.equal(self._values, _bytes_of(local))

    def _current_version(self) -> int:
        return 0 if self.local.is_inference() else version_of(self.local)


def _bytes_of(x: Tensor) -> Tensor:
    """A copy in which NaN equals NaN."""
    with without_modes():
        return x.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


class Watches:
    """Those of one ShardTensor and all its aliases."""

    def __init__(self) -> None:
        self.of_bases: WeakSet[Watch] = WeakSet()
        """Each belongs to a materialised view."""
        self.of_views: list[Watch] = []
        """Each is on a view whose piece was handed out. It outlives the view if that piece does, or was written."""

    def forget_returned(self) -> None:
        def is_over(watch: Watch) -> bool:
            if is_traced(watch.local):
                return dynamo_frame() is None
            return not has_aliases(watch.local) and not watch.was_written()

        self.of_views = [watch for watch in self.of_views if not is_over(watch)]
        if not self.of_views:
            _WITH_VIEWS_OUT.discard(self)


_WITH_VIEWS_OUT: WeakSet[Watches] = WeakSet()


def watch_base(x: ShardTensor, local: Tensor) -> Watch:
    """For a materialised view of `x`, a watch on a piece that it is a copy of."""
    watch, shared = Watch(local), vars(x.untyped_storage())
    if "watches" not in shared:
        shared["watches"] = Watches()
    shared["watches"].of_bases.add(watch)
    if "aliased" in shared and has_aliases(local):
        watch.compare_values()
    return watch


def note_plain_alias(x: ShardTensor) -> None:
    """Call if the piece of a new tensor is memory that other code may still hold."""
    vars(x.untyped_storage())["aliased"] = True


def hand_out(x: ShardTensor) -> None:
    """Call before the piece of `x` goes to code that may write to it."""
    shared = vars(x.untyped_storage())
    shared["handed_out"] = shared["aliased"] = True
    if "watches" not in shared:
        return
    watches: Watches = shared["watches"]
    for watch in watches.of_bases:
        watch.compare_values()
    for materialized in x._materialized.chain[:1] if x._materialized else ():
        if materialized.handed_out is None:
            materialized.handed_out = Watch(materialized.local.detach())
            materialized.handed_out.compare_values()
            watches.of_views.append(materialized.handed_out)
        _WITH_VIEWS_OUT.add(watches)
        ShardTensor._local = _CHECKED  # type: ignore[assignment]


def is_handed_out(x: ShardTensor) -> bool:
    return "handed_out" in vars(x.untyped_storage())


def before_replacing(x: ShardTensor) -> None:
    """Call before a write that does not read `x`. If that covers the storage, earlier writes no longer matter."""
    storage = x.untyped_storage()
    watches: Watches | None = vars(storage).get("watches")
    if (
        watches
        and x._materialized is None
        and 0 not in x.stride()
        and guard_or_false(x.numel() * x.element_size() == storage.nbytes())
    ):
        for watch in watches.of_views:
            watch.reset()


def refuse_if_out_of_date(x: ShardTensor) -> None:
    """Raise if a view across the cuts of `x` was written through its piece."""
    watches: Watches | None = vars(x.untyped_storage()).get("watches")
    seen = [materialized.handed_out for materialized in x._materialized.chain] if x._materialized else []
    if watches and any(watch not in seen and watch.was_written() for watch in watches.of_views):
        raise refusal(
            f"{x!r} is out of date: a view across its cuts was written through that view's to_local(). Such a piece is "
            "a copy of rows that other ranks hold. Write to the view itself, as in view.copy_(new), or write to the "
            "piece of view.clone()."
        )


class _CheckedPiece:
    """Takes the place of `ShardTensor._local`. With `__set__`, it comes before an instance's own attribute."""

    @never_compile
    def __get__(self, x: ShardTensor | None, owner: type) -> Any:
        if x is None:
            return self
        for watches in list(_WITH_VIEWS_OUT):
            watches.forget_returned()
        if _WITH_VIEWS_OUT:
            refuse_if_out_of_date(x)
        else:
            ShardTensor._local = _UNCHECKED
        return vars(x)["_local"] if "_local" in vars(x) else x._source.piece(x)

    @never_compile
    def __set__(self, x: ShardTensor, local: Tensor) -> None:
        vars(x)["_local"] = local


_CHECKED, _UNCHECKED = _CheckedPiece(), ShardTensor._local
