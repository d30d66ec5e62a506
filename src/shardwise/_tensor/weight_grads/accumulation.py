"""Gradient accumulation: inside `no_sync`, a rank adds its part of a weight's gradient to `.grad`, and sends nothing.

Autograd adds complete gradients to the same `.grad`, such as that of a weight decay in the loss. So a rank adds its
part times the number of ranks, and the true gradient of such an *unsent* weight is the mean of the ranks' `.grad`.

The next pass that sends the weight's gradient takes the unsent one along. What that pass leaves is sent when it ends,
or as soon as the program reads an unsent `.grad`.

Replicas may use different weights, as with experts. DDP would then mix one replica's unsent gradient into another's
complete one. So beside replicas, what a pass will not take along is sent before DDP gets it.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise._comm.backend import gather_objects
from shardwise._comm.groups import communicator_of, with_keeps_split
from shardwise._comm.reduce import batches_of, start_sums_in_place
from shardwise._layout import Layout, MeshInfo
from shardwise._refusal import refusal
from shardwise._tensor.weight_grads import buckets
from shardwise._tensor.weight_grads.grad_reads import GradWatcher
from shardwise._torch.autograd import current_graph_task_id, has_users_hooks, runs_every_node, stored_grad
from shardwise._torch.dispatcher import DisableAutocast
from shardwise._torch.dynamo import dynamo_frame
from shardwise._torch.fsdp import fsdp_weights
from shardwise._torch.modules import has_backward_hooks


class GradRanks(NamedTuple):
    """The ranks over which a gradient is summed: those along some axes of a mesh."""

    mesh: MeshInfo
    axes: tuple[int, ...]
    size: int


@lru_cache(maxsize=256)
def ranks_of(parts: Layout) -> GradRanks:
    """The ranks that hold the parts of a gradient with this layout."""
    axes = tuple(axis for axis, _ in parts.partials)
    return GradRanks(with_keeps_split(parts.mesh, False), axes, parts.mesh.count(axes))


def union_over_ranks(own: list[int], ranks: GradRanks) -> set[int]:
    """The union of the numbers that the ranks give. This is a collective on the host."""
    comm = communicator_of(ranks.mesh, ranks.axes, torch.device("cpu"))
    return set().union(*gather_objects(own, comm)) if comm.watchdog else set()


class _NoSyncBlock:
    """The state of one `with no_sync(model):` block."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._weights = model, list(model.parameters())
        self.ids = set(map(id, self._weights))
        self.kept: dict[GradRanks, set[int]] = {}
        """The ids of the weights whose gradients may stay on this rank."""
        self._kept_elsewhere: dict[GradRanks, list[Tensor]] = {}
        """The weights that only a hook stops from staying. Another replica may have no such hook."""

    def choose_kept(self, ranks: GradRanks) -> set[int]:
        """Decide which weights may keep their gradients unsent, and return their ids.

        A weight with a hook may not, since the hook must see the whole gradient of each pass. `fsdp.py` sees to FSDP2's
        weights.
        """
        hooked, sharded = self._hooked_anywhere(ranks), fsdp_weights()
        able = {
            i: weight
            for i, weight in enumerate(self._weights)
            if id(weight) not in sharded and weight.grad_dtype is weight.dtype
            if weight.dtype is not torch.float16  # in which a multiple of the gradient may overflow
        }
        if has_backward_hooks(self._model):
            hooked = set(able)
        self.kept[ranks] = {id(weight) for i, weight in able.items() if i not in hooked}
        self._kept_elsewhere[ranks] = [weight for i, weight in able.items() if i in hooked and _has_replicas(ranks)]
        return self.kept[ranks]

    def note_parts_of_other_replicas(self) -> None:
        """Mark as unsent the gradients into which DDP may have mixed another replica's.

        A DDP outside its own `no_sync` may have brought such parts to weights that this replica has not kept. Those of
        hooked weights are summed at once, since a hook may read `.grad` in the next pass.
        """
        for ranks, kept in self.kept.items():
            average_in_place((stored_grad(weight), ranks) for weight in self._kept_elsewhere[ranks])
            for weight in self._weights if _has_replicas(ranks) else ():
                if id(weight) in kept and id(weight) not in UNSENT and stored_grad(weight) is not None:
                    _note_unsent(weight, ranks, is_own=False)

    def _hooked_anywhere(self, ranks: GradRanks) -> set[int]:
        """The positions of the weights that have a hook on any rank.

        The ranks ask each other once for each model, since loggers often put their hooks on one rank only.
        """
        known = _HOOKED.setdefault(self._model, {})
        if ranks not in known:
            sees_all = has_backward_hooks(self._model)
            own = [i for i, weight in enumerate(self._weights) if sees_all or has_users_hooks(weight)]
            known[ranks] = union_over_ranks(own, ranks)
        return known[ranks]


class _UnsentReads(GradWatcher):
    """Sends all unsent gradients before the program reads one, so that it never finds a part in a `.grad`."""

    def before_use(self, weight: Tensor, replaces: bool) -> None:
        # Dynamo looks at the `.grad` of each input, and one rank may be compiling alone.
        if id(weight) not in UNSENT or dynamo_frame():
            return
        if current_graph_task_id() >= 0:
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
    """A weight whose `.grad` holds this rank's part, times the number of ranks."""

    weight: Tensor
    ranks: GradRanks
    reads: _UnsentReads
    """The watcher of `.grad`. All entries share it, so it ends with the last of them."""
    is_own: bool
    """Whether this replica has left the gradient unsent. Otherwise only another one may have."""


NO_SYNC_BLOCKS: list[_NoSyncBlock] = []
UNSENT: dict[int, _Unsent] = {}
"""The unsent weights by their ids, in the order of backward, which is the same on all ranks."""
_HOOKED: WeakKeyDictionary[nn.Module, dict[GradRanks, set[int]]] = WeakKeyDictionary()


@contextmanager
def keeping_gradients(model: nn.Module) -> Iterator[None]:
    """Leave the gradients of the weights of `model` unsent in the backward passes inside this block."""
    NO_SYNC_BLOCKS.append(block := _NoSyncBlock(model))
    try:
        yield
    finally:
        NO_SYNC_BLOCKS.remove(block)


def keeps_unsent(weight: Any, ranks: GradRanks) -> bool:
    """Whether the running pass keeps its part of this gradient. The caller then hands on `ranks.size` times that."""
    key = id(weight)
    for block in NO_SYNC_BLOCKS if runs_every_node() else ():
        if key in block.ids and key in (block.kept[ranks] if ranks in block.kept else block.choose_kept(ranks)):
            break
    else:
        return False
    if has_users_hooks(weight) or not weight.requires_grad:  # autograd skips one that was frozen after forward
        return False
    if key not in UNSENT or not UNSENT[key].is_own:
        _note_unsent(weight, ranks, is_own=True)
    return UNSENT[key].ranks == ranks


def _note_unsent(weight: Tensor, ranks: GradRanks, is_own: bool) -> None:
    UNSENT[id(weight)] = _Unsent(weight, ranks, next(iter(UNSENT.values())).reads if UNSENT else _UnsentReads(), is_own)


def with_unsent(weight: Any, part: Tensor, ranks: GradRanks) -> Tensor:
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


def joins_unsent(weight: Any, ranks: GradRanks) -> bool:
    """Whether a part that cannot take the unsent gradient along may be added to it, for the pass to send both later."""
    unsent = UNSENT.get(id(weight))
    if unsent is None or unsent.ranks != ranks or has_users_hooks(weight):
        return False
    if joins := weight.requires_grad and runs_every_node():
        _note_unsent(weight, ranks, is_own=True)
    return bool(joins)


@contextmanager
def sending_the_rest(nodes: Iterable[Any]) -> Iterator[None]:
    """The context of a `backward()` through `nodes`. After it, only gradients that a `no_sync` covers are unsent."""
    covered = set[int]().union(*(block.ids for block in NO_SYNC_BLOCKS))
    at_risk = [key for key, unsent in UNSENT.items() if key not in covered and _has_replicas(unsent.ranks)]
    reached = {id(node.variable): node for node in nodes if hasattr(node, "variable")} if at_risk else {}
    _send([key for key in at_risk if key not in reached])
    with ExitStack() as hooks:
        for key in reached.keys() & at_risk:
            hooks.enter_context(reached[key].register_prehook(partial(_send_before_ddp, key)))
        yield
    # Not in a callback of the pass, since DDP's own may come later, and would overwrite the sums.
    _send([key for key in UNSENT if key not in covered])
    for block in NO_SYNC_BLOCKS:
        block.note_parts_of_other_replicas()


def _has_replicas(ranks: GradRanks) -> bool:
    """Whether the job has ranks beyond these, which may train other replicas of the model."""
    return ranks.size < dist.get_world_size()


def _send_before_ddp(key: int, grads: Any) -> None:
    """Send an unsent gradient that the pass has reached without taking it along.

    That happens when the weight meets only plain tensors.
    """
    if key in UNSENT and UNSENT[key].is_own:
        _send([key])
    UNSENT.pop(key, None)


def _send(keys: Sequence[int], purpose: str = "") -> None:
    average_in_place([(stored_grad(weight), ranks) for weight, ranks, *_ in map(UNSENT.pop, keys)], purpose)


def average_in_place(gradients: Iterable[tuple[Tensor | None, GradRanks]], purpose: str = "") -> None:
    """Replace each gradient by its mean over its ranks."""
    grads: dict[tuple[GradRanks, torch.device], list[Tensor]] = {}
    for grad, ranks in gradients:
        if grad is not None:
            grads.setdefault((ranks, grad.device), []).append(grad)
    with torch.no_grad(), DisableAutocast():
        for (ranks, _), alike in grads.items():
            for batch in batches_of(alike, buckets.BUCKET_BYTES):
                start_sums_in_place(batch, ranks.mesh, ranks.axes, ranks.size, purpose).wait()
