"""Gradient accumulation: inside `no_sync`, a rank adds its part of a weight's gradient to `.grad`, and sends nothing.

Autograd adds complete gradients to the same `.grad`, such as that of a weight decay in the loss. So a rank adds its
part times the number of ranks, and the true gradient of such an *unsent* weight is the mean of the ranks' `.grad`.
That also stays true if DDP averages it over replicas in the meantime.

The next pass that sends the weight's gradient takes the unsent one along. What that pass leaves is sent when it ends,
or as soon as the program reads an unsent `.grad`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from shardwise._comm.backend import gather_objects
from shardwise._comm.groups import communicator_of, with_keeps_split
from shardwise._comm.reduce import batches_of, start_sums_in_place
from shardwise._comm.refusal import refusal
from shardwise._compat.dispatcher import without_autocast
from shardwise._compat.distributed import fsdp_stand_ins
from shardwise._compat.engine import has_backward_hooks, has_users_hooks, runs_every_node
from shardwise._compat.nodes import running_task, stored_grad
from shardwise._compat.tracing import dynamo_frame
from shardwise._sharding import MeshInfo
from shardwise._tensor import buckets
from shardwise._tensor.grad_reads import GradWatcher


class Ranks(NamedTuple):
    """The ranks over which a gradient is summed: those along some axes of a mesh."""

    mesh: MeshInfo
    axes: tuple[int, ...]

    @staticmethod
    def along(mesh: MeshInfo, axes: tuple[int, ...]) -> "Ranks":
        return Ranks(with_keeps_split(mesh, False), axes)

    @property
    def size(self) -> int:
        return self.mesh.count(self.axes)


class _Block:
    """One `with no_sync(model):`."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._weights = model, list(model.parameters())
        sharded = fsdp_stand_ins()
        self.positions = {
            id(weight): i
            for i, weight in enumerate(self._weights)
            # FSDP2 takes its gradients away during backward, and a multiple of a float16 one may overflow.
            if id(weight) not in sharded and weight.dtype is not torch.float16 and weight.grad_dtype is weight.dtype
        }
        self._has_module_hooks = has_backward_hooks(model)

    def keeps(self, weight: Tensor, ranks: Ranks) -> bool:
        position = self.positions.get(id(weight))
        return position is not None and position not in self._hooked_anywhere(ranks) and not self._is_hooked(weight)

    def _is_hooked(self, weight: Tensor) -> bool:
        """A hook must see the whole gradient of each pass."""
        return self._has_module_hooks or has_users_hooks(weight)

    def _hooked_anywhere(self, ranks: Ranks) -> set[int]:
        """The ranks ask each other once for each model, since loggers often put their hooks on one rank only."""
        known = _HOOKED.setdefault(self._model, {})
        if ranks not in known:
            comm = communicator_of(*ranks, torch.device("cpu"))
            own = [i for i, weight in enumerate(self._weights) if self._is_hooked(weight)]
            known[ranks] = set().union(*gather_objects(own, comm)) if comm.watchdog else set()
        return known[ranks]


class _Reads(GradWatcher):
    """Sees to it that the program finds no unsent gradient in a `.grad`."""

    def before_use(self, weight: Tensor, replaces: bool) -> None:
        # Dynamo looks at the `.grad` of each input, and one rank may be compiling alone.
        if id(weight) not in UNSENT or dynamo_frame():
            return
        if running_task() >= 0:
            raise refusal(
                f"The .grad of a parameter of shape {tuple(weight.shape)} was used during backward, while it held "
                "only this rank's part of the passes inside shardwise.no_sync. Use it in the parameter's own "
                "register_post_accumulate_grad_hook or after backward(), or leave no_sync out."
            )
        if replaces:
            del UNSENT[id(weight)]
        else:
            _send(list(UNSENT))


class _Unsent(NamedTuple):
    weight: Tensor
    ranks: Ranks
    reads: _Reads
    """It is shared by all, so it ends with the last of them."""


BLOCKS: list[_Block] = []
UNSENT: dict[int, _Unsent] = {}
"""By the weight's id, in the order of backward, which is the same on all ranks."""
_HOOKED: WeakKeyDictionary[nn.Module, dict[Ranks, set[int]]] = WeakKeyDictionary()


@contextmanager
def keeping_gradients(model: nn.Module) -> Iterator[None]:
    BLOCKS.append(block := _Block(model))
    try:
        yield
    finally:
        BLOCKS.remove(block)


def keeps(weight: Any, ranks: Ranks) -> bool:
    """Whether the running pass keeps its part of this gradient. The caller then hands on `ranks.size` times that."""
    if not (runs_every_node() and any(block.keeps(weight, ranks) for block in BLOCKS)):
        return False
    if id(weight) not in UNSENT:
        reads = next(iter(UNSENT.values())).reads if UNSENT else _Reads()
        UNSENT[id(weight)] = _Unsent(weight, ranks, reads)
    return UNSENT[id(weight)].ranks == ranks


def with_unsent(weight: Any, part: Tensor, ranks: Ranks) -> Tensor:
    """This rank's `part` of a gradient that is about to be summed, plus what earlier passes have left unsent."""
    unsent = UNSENT.get(id(weight))
    if unsent is None or unsent.ranks != ranks or not runs_every_node():
        return part
    if has_users_hooks(weight):  # which must see the gradient of this pass alone
        _send([id(weight)])
        return part
    del UNSENT[id(weight)]
    grad = stored_grad(weight)
    if grad is not None:
        part = part.add(grad, alpha=1 / ranks.size)
        grad.zero_()  # it may be a view of a buffer of DDP's or of the optimizer's
    return part


def send_the_rest() -> None:
    """After a backward pass, send the gradients that it has left unsent although no `no_sync` covers them."""
    _send([key for key in UNSENT if not any(key in block.positions for block in BLOCKS)])


def _send(keys: Sequence[int]) -> None:
    grads: dict[tuple[Ranks, torch.device], list[Tensor]] = {}
    for weight, ranks, _ in map(UNSENT.pop, keys):
        if (grad := stored_grad(weight)) is not None:
            grads.setdefault((ranks, grad.device), []).append(grad)
    with torch.no_grad(), without_autocast():
        for (ranks, _), alike in grads.items():
            for batch in batches_of(alike, buckets.BUCKET_BYTES):
                start_sums_in_place(batch, *ranks, divisor=ranks.size).wait()
