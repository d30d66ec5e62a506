"""Views that no rank can take of its own piece, such as a reshape across a cut.

Such a view looks at a moved copy of its base, the mirror. A write to the view is sent back to the base, and
a write to the base reaches the mirror at its next use. So it acts as an alias, as in one process.
"""

from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from shardwise._comm.move import move, send
from shardwise._comm.refusal import refusal
from shardwise._layout import Layout
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.spec import Spec
from shardwise._torch.dispatcher import tracking_versions, version_of


class Mirror:
    def __init__(self, base: ShardTensor, spec: Spec, fetch: Callable[[Tensor], Tensor] | None = None) -> None:
        self._base, self._spec, self._one_way = base, spec, fetch
        # These are kept apart, because an op such as `t_` makes `base` another view.
        self._base_spec, self._base_local, self._base_mirror = base._spec, base._local, base._mirror
        self._storage = base.untyped_storage()
        self.local = spec.conform(self._fetch())
        self._stamp = self._now()

    def refresh(self) -> None:
        writes, version = self._now()
        if writes != self._stamp[0] or version > self._stamp[1]:
            _copy(self.local, self._fetch())
            self._stamp = writes, version

    def write_back(self) -> None:
        if self._one_way:
            self._stamp = -1, 0
            raise refusal(
                f"Overlapping windows along a split dim of {self._base!r} cannot be written to, since several ranks "
                "have a copy of some rows. Write to a clone, or to the tensor itself."
            )
        base, spec = self._base_spec, self._spec
        _copy(self._base_piece(), _moved(self.local, spec.shape, spec.layout, base.shape, base.layout))
        if self._base_mirror is not None:
            self._base_mirror.write_back()
        writes, version = self._now()
        self._stamp = writes, version + 1  # autograd has yet to count this write

    def _base_piece(self) -> Tensor:
        if isinstance(self._base_mirror, Mirror):
            self._base_mirror.refresh()
        return self._base_local

    def _fetch(self) -> Tensor:
        if self._one_way:
            return self._one_way(self._base_piece())
        base, spec = self._base_spec, self._spec
        return _moved(self._base_piece(), base.shape, base.layout, spec.shape, spec.layout)

    def _now(self) -> tuple[int, int]:
        """The version also counts the writes of compiled code."""
        return vars(self._storage).get("writes", 0), 0 if self._base.is_inference() else version_of(self._base)


class ReadOnly:
    """The mirror of a graph's input. The graph does not have the base."""

    def write_back(self) -> NoReturn:
        raise refusal(
            "A compiled function cannot write to this input, which is a view across the cuts of a split tensor. "
            "Take the view inside the function, or pass a clone."
        )


class MirrorView:
    """The source of a view's piece."""

    def __init__(self, mirror: Mirror, local: Tensor) -> None:
        self._mirror, self._local = mirror, local

    def piece(self, x: ShardTensor) -> Tensor:
        self._mirror.refresh()
        return self._local


def note_write(x: ShardTensor) -> None:
    """Call after each write to the piece of `x`."""
    # Aliases share the wrapper's storage. Inference tensors and `.data` have no version in common.
    state = vars(x.untyped_storage())
    state["writes"] = state.get("writes", 0) + 1
    if x._mirror is not None:
        x._mirror.write_back()


def overwrite(x: ShardTensor, local: Tensor, counted: bool = True) -> None:
    _copy(x._local if counted else x._local.data, local)
    note_write(x)


def _moved(x: Tensor, shape: Sequence[int], source: Layout, new_shape: Sequence[int], target: Layout) -> Tensor:
    """A new tensor. A write back may have to make a reduction pending again, which `send` cannot."""
    if set(target.pending) <= set(source.pending):
        return send(x, shape, source, new_shape, target)
    return move(x, shape, source, target)


def _copy(target: Tensor, value: Tensor) -> None:
    with torch.inference_mode(target.is_inference()), torch.no_grad(), tracking_versions():
        target.copy_(value)
