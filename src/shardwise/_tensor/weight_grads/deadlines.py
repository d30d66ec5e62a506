"""Which parameters get their gradients out of buckets, and how long backward may wait before it hands them over.

Backward runs nodes in falling order of their numbers, so a deadline is a node's number. `sync` divides a model into
segments of about one bucket, and a segment's gradients are due once backward has passed the segment before it. So the
traffic overlaps with work, and DDP's can start soon after. FSDP2 reads gradients as soon as backward leaves a module,
so those of its parameters are due there. A module's backward hooks may read them too, so all gradients from behind
such a hook are due before it runs.

A mark is an attribute of the parameter, since `Module.to` cannot swap a tensor that has weak references. A conversion
or a load may leave a model with parameters that lack it, so the models are asked again about each one that is new.
"""

import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from torch import Tensor, nn

from shardwise._tensor.weight_grads import buckets, fsdp
from shardwise._tensor.weight_grads.buckets import leaves_behind
from shardwise._torch.autograd import current_graph_task_id, leaf_of_cast, reserve_sequence_nrs
from shardwise._torch.dynamo import never_compile
from shardwise._torch.fsdp import FSDPWeight, after_fsdp_pre_forward, fsdp_weights
from shardwise._torch.modules import running_module
from shardwise._torch.patches import install, replaces

_MARK = "_shardwise_bucketed"
"""The attribute that marks a parameter: a segment's number, a `_ShardedModule`, or False if it is not synced.

It is None from `sync` until the first use. It is no `TensorState`, so that an ordinary pickled parameter needs no class
of ours.
"""


def _new_deadline() -> int:
    """Reserve a deadline at this point of forward. It is above 0, and no node has its number or the next one."""
    return reserve_sequence_nrs(3) + 1


_new_deadline()  # so that no collective's node has the lowest numbers
END_OF_BACKWARD = 1

_MODULES: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
_SEGMENTS: dict[int, int] = {}
"""The segment of each module in `_MODULES`, by the module's id."""
_any_marked = False


class _ForwardProgress(threading.local):
    """Where forward has got to. Each thread numbers its own nodes."""

    segment = 0
    starts = END_OF_BACKWARD, END_OF_BACKWARD
    """The deadlines at which the previous segment and this one started."""
    last_hook = END_OF_BACKWARD
    """The deadline just after the last node that runs a module's backward hooks."""


class _ShardedModule:
    """The parameters that FSDP2 reduces together."""

    def __init__(self, group: Any) -> None:
        self.start = 0
        """The deadline at which the module's current call started, or 0 until it has used a parameter."""
        after_fsdp_pre_forward(group, lambda: setattr(self, "start", 0))


_PROGRESS = _ForwardProgress()
_SHARDED: WeakKeyDictionary[Any, _ShardedModule] = WeakKeyDictionary()


def mark_synced(model: nn.Module) -> None:
    """Have the gradients of the model's parameters summed in buckets, and divide its modules into segments."""
    global _any_marked
    install("sync")
    _any_marked, segment, filled = True, 1, 0
    for module in model.modules():
        if filled >= buckets.BUCKET_BYTES:
            segment, filled = segment + 1, 0
        _MODULES[id(module)], _SEGMENTS[id(module)] = module, segment
        for parameter in filter(_is_plain_parameter, module.parameters(recurse=False)):
            vars(parameter)[_MARK] = None
            filled += 0 if nn.parameter.is_lazy(parameter) else parameter.numel() * parameter.itemsize


def is_synced(module: nn.Module) -> bool:
    return id(module) in _MODULES


def unmark_synced(model: nn.Module) -> None:
    for module in model.modules():
        _MODULES.pop(id(module), None)
        _SEGMENTS.pop(id(module), None)
    for parameter in model.parameters():
        vars(parameter).pop(_MARK, None)


def deadline_of(x: Tensor) -> int:
    """The deadline for a use of `x`, if that is a marked parameter or a function of such parameters, or else 0."""
    if not _any_marked:
        return 0
    found = getattr(x, _MARK, None) if x.is_leaf else False
    if found is None:
        found = _look_up(x)
    if not found:
        return 0 if x.is_leaf else _deadline_of_function(x)
    if type(found) is _ShardedModule:
        found.start = found.start or _new_deadline()
        return max(found.start, _PROGRESS.last_hook)
    # A checkpoint may stop its second run at another point on each rank.
    if found != _PROGRESS.segment and current_graph_task_id() < 0:
        _PROGRESS.segment, _PROGRESS.starts = found, (_PROGRESS.starts[1], _new_deadline())
    return max(_PROGRESS.starts[0], _PROGRESS.last_hook)


def _deadline_of_function(x: Tensor) -> int:
    """The earliest deadline among the weights that `x` is computed from.

    Of their segments, only the last says where forward has got to.
    """
    if (weight := leaf_of_cast(x)) is not None:
        return deadline_of(weight)
    leaves: dict[Any, Any] = {}
    for leaf in leaves_behind(x.grad_fn):
        found = getattr(leaf, _MARK, None)
        if not (found := _look_up(leaf) if found is None and leaf is not None else found):
            return 0
        leaves[found] = leaf
    last = max((found for found in leaves if type(found) is int), default=0)
    return max((deadline_of(leaves[found]) for found in leaves if type(found) is not int or found == last), default=0)


@replaces("backward hooks")
def _deliver_before_hook(add_node: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = add_node(*args, **kwargs)
    _note_hook()
    return result


@never_compile
def _note_hook() -> None:
    _PROGRESS.last_hook = _new_deadline()


def find_fsdp_weights(weights: list[Tensor]) -> None:
    """Find out which of a compiled graph's weights are FSDP2's, as a first use in eager code does."""
    for weight in weights if _any_marked else ():
        if getattr(weight, _MARK, None) is None:
            _look_up(weight)


def _look_up(leaf: Tensor) -> Any:
    """Work out the mark of a leaf that has none yet, and at the same time those of all other synced parameters."""
    if not _is_plain_parameter(leaf):
        return False
    if _MARK not in vars(leaf) and _mark_unsynced(leaf):
        return False
    sharded = fsdp_weights()
    modules = [module for ref in _MODULES.valuerefs() if (module := ref()) is not None]
    synced: list[tuple[Tensor, int]] = [
        (p, _SEGMENTS[id(module)]) for module in modules for p in module.parameters(recurse=False)
    ]
    if _MARK in vars(leaf):  # it may have outlived its module
        synced.append((leaf, 1))
    for parameter, segment in synced:
        if _is_plain_parameter(parameter) and vars(parameter).get(_MARK) is None:
            group, param = sharded.get(id(parameter), (None, None))
            if group is not None:
                fsdp.register(id(parameter), FSDPWeight(group, param))
                if group not in _SHARDED:
                    _SHARDED[group] = _ShardedModule(group)
            vars(parameter)[_MARK] = segment if group is None else _SHARDED[group]
    return vars(leaf).setdefault(_MARK, False)


def _mark_unsynced(leaf: Tensor) -> bool:
    """Whether `leaf` belongs to a running module that was never synced, such as a deep copy.

    That spares a search of all synced models for each of its parameters.
    """
    running = running_module()
    for module in running.modules() if running is not None and id(running) not in _MODULES else ():
        if id(module) not in _MODULES:
            for parameter in filter(_is_plain_parameter, module.parameters(recurse=False)):
                vars(parameter).setdefault(_MARK, False)
    return _MARK in vars(leaf)


def _is_plain_parameter(x: Tensor) -> bool:
    """Whether `x` is of the class `nn.Parameter`. `isinstance` would also accept a ShardTensor or DTensor."""
    return issubclass(type(x), nn.Parameter)
