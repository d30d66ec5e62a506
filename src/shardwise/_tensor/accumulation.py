"""Gradient accumulation: inside `no_sync`, a rank adds its part of a weight's gradient to `.grad`, and sends nothing.

Autograd adds complete gradients to the same `.grad`, such as that of a weight decay in the loss. So a rank adds its
part times the number of ranks, and the true gradient of such an *unsent* weight is the mean of the ranks' `.grad`.
That also stays true if DDP averages it over replicas in the meantime.

The next pass that sends the weight's gradient takes the unsent one along. What that pass leaves is sent when it ends,
or as soon as the program reads an unsent `.grad`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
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
from shardwise._sharding import Layout, MeshInfo
from shardwise._tensor import buckets
from shardwise._tensor.grad_reads import GradWatcher


class Ranks(NamedTuple):
    """The ranks over which a gradient is summed: those along some axes of a mesh."""

    mesh: MeshInfo
    axes: tuple[int, ...]
    size: int


@lru_cache(maxsize=256)
def ranks_of(parts: Layout) -> Ranks:
    """The ranks that hold the parts of a gradient with this layout."""
    axes = tuple(axis for axis, _ in parts.partials)
    return Ranks(with_keeps_split(parts.mesh, False), axes, parts.mesh.count(axes))


class _Block:
    """One `with no_sync(model):`."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._weights = model, list(model.parameters())
        self.ids = set(map(id, self._weights))
        self.kept: dict[Ranks, set[int]] = {}
        """The ids of the weights whose gradients may stay on this rank."""

    def choose_kept(self, ranks: Ranks) -> set[int]:
        """A hook must see the whole gradient of each pass, and FSDP2 takes its gradients away during backward."""
        hooked, sharded = self._hooked_anywhere(ranks), fsdp_stand_ins()
        self.kept[ranks] = {
            id(weight)
            for i, weight in enumerate(() if has_backward_hooks(self._model) else self._weights)
            if i not in hooked and id(weight) not in sharded and weight.grad_dtype is weight.dtype
            if weight.dtype is not torch.float16  # in which a multiple of the gradient may overflow
        }
        return self.kept[ranks]

    def _hooked_anywhere(self, ranks: Ranks) -> set[int]:
        """The ranks ask each other once for each model, since loggers often put their hooks on one rank only."""
        known = _HOOKED.setdefault(self._model, {})
        if ranks not in known:
            comm, sees_all = (
                communicator_of(ranks.mesh, ranks.axes, torch.device("cpu")),
                has_backward_hooks(self._model),
            )
            own = [i for i, weight in enumerate(self._weights) if sees_all or has_users_hooks(weight)]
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
            _send(list(UNSENT), " (for a read of .grad while gradients accumulate)")


class _Unsent(NamedTuple):
    weight: Tensor
    ranks: Ranks
    reads: _Reads
    """It is shared by all, so it ends with the last of them."""


BLOCKS: list[_Block] = []
UNSENT: dict[int, _Unsent] = {}
"""By the weight's id, in the order of backward, which is the same on all ranks."""
_REACHED: set[MeshInfo] = set()
"""The meshes on which the running pass has had a weight's gradient, so that all their ranks are running it too."""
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
    key = id(weight)
    _REACHED.add(ranks.mesh)
    for block in BLOCKS if runs_every_node() else ():
        if key in block.ids and key in (block.kept[ranks] if ranks in block.kept else block.choose_kept(ranks)):
            break
    else:
        return False
    if has_users_hooks(weight) or not weight.requires_grad:  # autograd skips one that was frozen after forward
        return False
    if key not in UNSENT:
        UNSENT[key] = _Unsent(weight, ranks, next(iter(UNSENT.values())).reads if UNSENT else _Reads())
    return UNSENT[key].ranks == ranks


def with_unsent(weight: Any, part: Tensor, ranks: Ranks) -> Tensor:
    """This rank's `part` of a gradient that is about to be summed, plus what earlier passes have left unsent."""
    unsent = UNSENT.get(id(weight))
    if unsent is None or unsent.ranks != ranks or not (weight.requires_grad and runs_every_node()):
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


def end_pass(has_accumulated: bool) -> None:
    """After a `backward()`, send the gradients that it has left unsent although no `no_sync` covers them.

    A pass on plain tensors sends nothing, since one rank may be running it alone.
    """
    covered, reached = set[int]().union(*(block.ids for block in BLOCKS)), _REACHED.copy()
    _REACHED.clear()
    if has_accumulated:
        _send([key for key, unsent in UNSENT.items() if key not in covered and unsent.ranks.mesh in reached])


def _send(keys: Sequence[int], purpose: str = "") -> None:
    grads: dict[tuple[Ranks, torch.device], list[Tensor]] = {}
    for weight, ranks, _ in map(UNSENT.pop, keys):
        if (grad := stored_grad(weight)) is not None:
            grads.setdefault((ranks, grad.device), []).append(grad)
    with torch.no_grad(), without_autocast():
        for (ranks, _), alike in grads.items():
            for batch in batches_of(alike, buckets.BUCKET_BYTES):
                start_sums_in_place(batch, ranks.mesh, ranks.axes, ranks.size, purpose).wait()
