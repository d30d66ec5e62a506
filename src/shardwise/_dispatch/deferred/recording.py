"""The entry points of ops on deferred tensors, which decide whether a call is recorded or run.

Calls are recorded above autograd. Views, and the calls that are not recorded, arrive again below it.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._dispatch.call import Geometry, TensorArgument, parameters_of, tensor_arguments
from shardwise._dispatch.deferred.aliases import (
    aliases_of,
    deferring,
    is_heavy_on_all_ranks,
    new_deferred,
    nodes_of,
    record_of,
    without_recording,
)
from shardwise._dispatch.deferred.evaluation import evaluate_whole
from shardwise._dispatch.deferred.gradients import give_history
from shardwise._dispatch.deferred.inference import CallInfo, infer_call
from shardwise._dispatch.deferred.nodes import CallModes, FillNode, OpNode, RecordedCall, RecordNode, SourceNode
from shardwise._dispatch.deferred.split_operands import beside_split_operands
from shardwise._dispatch.deferred.strips import REDUCTIONS, reduce_in_strips
from shardwise._dispatch.deferred.views import RECORDED
from shardwise._dispatch.distributed import is_distributed
from shardwise._dispatch.registry import RULES
from shardwise._dispatch.writes import out_names
from shardwise._layout.guessing import is_large
from shardwise._layout.sizes import guard_or_false
from shardwise._tensor.core import IMPL, ShardTensor
from shardwise._tensor.deferred import Deferred
from shardwise._tensor.scope import SCOPE
from shardwise._torch.autograd import current_autograd_node
from shardwise._torch.dispatcher import (
    DisableTorchFunction,
    OpOverload,
    is_composite,
    redispatch,
    skipping_interception,
    tracking_versions,
    tree_leaves,
    tree_map_only,
)
from shardwise._torch.functions import in_function_forward
from shardwise._torch.tracing import TRACED_TYPES, active_fake_mode
from shardwise._torch.transforms import in_forward_ad

MAX_DEPTH = 96
"""A chain of more calls than this is computed, since a loop could otherwise record without end."""
MAX_SOURCE_RATIO = 4
"""A record is also computed if its sources take more than so many times the memory of its largest value."""

_RECORDABLE = Tensor, nn.Parameter, Deferred, *TRACED_TYPES
_FILLS = {"empty": None, "zeros": 0, "ones": 1, "full": None}


def involves_deferred(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Return whether a call has a deferred operand, or is made where its result may be deferred."""
    for x in (*args, *kwargs.values()) if kwargs else args:
        if type(x) is Deferred or (type(x) is list and Deferred in map(type, x)):
            return True
    return SCOPE.deferring is not None


def above_autograd(op: OpOverload, keys: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Record or run a call.

    Return NotImplemented if it is for the usual dispatch of split tensors to handle, which treats a deferred operand as
    a plain one.
    """
    operands = tensor_arguments(op, args, kwargs)
    if any(type(x) is ShardTensor for _, _, x in operands):
        if SCOPE.deferring is not None:
            with deferring(None):
                return op(*args, **kwargs)
        return beside_split_operands(op, args, kwargs, operands)
    with without_recording():
        result = _try_record(op, args, kwargs, operands)
    if result is not NotImplemented:
        return result
    with skipping_interception(), DisableTorchFunction():
        has_deferred = any(type(x) is Deferred for _, _, x in operands)
        if not (has_deferred and is_composite(op)):
            _give_memory_to_targets(op, operands)
            return op(*args, **kwargs)
    return redispatch(op, keys, args, kwargs)


def _give_memory_to_targets(op: OpOverload, operands: list[TensorArgument]) -> None:
    for parameter, _, x in operands:
        if type(x) is Deferred and parameter.written:
            if torch.Tag.inplace_view in op.tags:
                aliases_of(x).require_no_tracked_views(x, op)
            aliases_of(x).drop_record(x)


@cache
def _can_record(op: OpOverload) -> bool:
    """Return whether the op depends on nothing but its arguments, and writes to none but the first."""
    written = [p.position for p in parameters_of(op).values() if p.written and op._schema.is_mutable]
    is_special = {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view} & set(op.tags) or out_names(op)
    results = [str(result.type) for result in op._schema.returns]
    return (
        op.namespace == "aten"
        and not (is_special or "pin_memory" in op.name() or op.name().startswith("aten::_foreach"))
        and written in ([], [0])
        and set(results) == {"Tensor"}
        and (not is_composite(op) or RULES.find(op) is not None)
    )


def _try_record(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], operands: list[TensorArgument]) -> Any:
    """Record the call and return its results, or return NotImplemented if it should run now."""
    tensors = [x for _, _, x in operands]
    if op is torch.ops.aten._unsafe_view.default and type(args[0]) is Deferred:
        return torch.ops.aten.view.default(*args)
    if not (_can_record(op) and _are_recordable(operands)) or kwargs.get("pin_memory") or in_forward_ad():
        return NotImplemented
    writes, device = op._schema.is_mutable, _device_of(args, kwargs, op, tensors)
    if device is None or (writes and not _can_write(tensors)):
        return NotImplemented
    found = infer_call(op, args, kwargs, CallModes.now(device).autocast)
    if found is None or (found.shares_memory and not writes):
        return NotImplemented
    name = op.overloadpacket.__name__.removeprefix("new_").removesuffix("_like").removesuffix("_strided")
    if name in _FILLS:
        return _record_fill(name, args[-1] if name == "full" else _FILLS[name], found.results[0], device, tensors)
    if not _may_defer(tensors):
        return NotImplemented
    tracks = torch.is_grad_enabled()
    if not (writes or _is_worth_deferring(found, tensors)):
        return NotImplemented
    nodes = nodes_of(tensors, tracks)
    steps = [RecordedCall.of(op, args, kwargs, found, i) for i in range(len(found.results))]
    made = [OpNode(step, device, nodes, tracks) for step in steps]
    if _is_too_costly(made[0]):
        return NotImplemented
    if writes:
        return _record_write(tensors, made[0])
    results = [
        give_history(new_deferred(node), node, tensors) if node.needs_grad else new_deferred(node) for node in made
    ]
    return found.container(results) if found.container else results[0]


def _are_recordable(operands: list[TensorArgument]) -> bool:
    for i, (parameter, _, x) in enumerate(operands):
        if type(x) not in _RECORDABLE or x.layout is not torch.strided or x.is_nested or x.is_quantized:
            return False
        if x.is_conj() or x.is_neg() or (parameter.written and (i or type(x) is not Deferred)):
            return False
    return True


def _may_defer(tensors: list[Tensor]) -> bool:
    """Return whether a call on these tensors may be deferred here.

    A real tensor enters a record only by the model's own call, since elsewhere it may be a piece, or a gradient.
    """
    if SCOPE.deferring is not None:
        return True
    is_closed = all(type(x) is Deferred or not (x.ndim or x.requires_grad) for x in tensors)
    return is_closed and SCOPE.in_model and current_autograd_node() is None and not in_function_forward()


def _device_of(
    args: Sequence[Any], kwargs: dict[str, Any], op: OpOverload, tensors: list[Tensor]
) -> torch.device | None:
    """Return the result's device, or None if the call must run now.

    So must a copy to the host, which is made to free memory now, or to be waited for later.
    """
    given = next((x.device for x in tensors if x.ndim or not x.is_cpu), torch.device("cpu"))
    device = kwargs.get("device") or given
    if op is torch.ops.aten.copy_.default and args[1].device != device:
        return None
    if device.type == "meta" or (device.type == "cpu" and given.type != "cpu"):
        return None
    return device if device.type == "cpu" or device.index is not None else torch.empty(0, device=device).device


def _record_fill(name: str, value: Any, result: Geometry, device: torch.device, tensors: list[Tensor]) -> Any:
    """Handle an op such as `zeros_like`, which reads no operand's values.

    An empty tensor is deferred only if the model has asked for it, since C++ makes one in order to write to its
    address.
    """
    is_asked_for = SCOPE.deferring is not None and (name != "empty" or "empty" in SCOPE.deferring)
    if is_asked_for and is_large(result.shape, result.dtype.itemsize):
        return new_deferred(FillNode(result, device, value))
    return evaluate_whole(FillNode(result, device, value)) if Deferred in map(type, tensors) else NotImplemented


def _is_worth_deferring(found: CallInfo, tensors: list[Tensor]) -> bool:
    """Return whether a result is large, or whether rows of it need only rows of a large tensor that is deferred."""
    if any(is_large(out.shape, out.dtype.itemsize) for out in found.results):
        return True
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors) and not active_fake_mode():
        heavy = [is_heavy_on_all_ranks(x) for x in tensors]
    else:
        heavy = [type(x) is Deferred and aliases_of(x).is_heavy(x) for x in tensors]
    return any(
        heavy[operand] and guard_or_false(size > 1)
        for size, places in zip(found.results[0].shape, found.dim_sources[0], strict=True)
        for operand, _ in places or ()
    )


def _is_too_costly(node: RecordNode) -> bool:
    """Return whether the record has grown too deep, or keeps too much memory alive."""
    if active_fake_mode():  # a graph holds no source for a record's sake
        return node.depth > MAX_DEPTH
    record = node.record()
    largest = max(x.nbytes for x in record if x.is_heavy or not isinstance(x, SourceNode))
    return (
        node.depth > MAX_DEPTH
        or sum(x.extra_bytes for x in record if isinstance(x, SourceNode)) > MAX_SOURCE_RATIO * largest
    )


def _can_write(tensors: list[Tensor]) -> bool:
    """Return whether a write can be recorded. If it changes a gradient, it must be one that autograd follows."""
    target: Any = tensors[0]
    aliases, view = aliases_of(target), target._view
    if aliases.node is None or (aliases.stored is not None and aliases.is_traced) or not view.is_writable:
        return False
    if aliases.is_inference != torch.is_inference_mode_enabled() or target.requires_grad > aliases.node.needs_grad:
        return False
    is_tracked = aliases.node.needs_grad or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))
    return not is_tracked or (torch.is_grad_enabled() and view.tracks)


def _record_write(tensors: list[Tensor], value: RecordNode) -> Tensor:
    target: Any = tensors[0]
    if value.needs_grad:
        give_history(target, value, tensors)
    else:
        torch.autograd.graph.increment_version(target)
    aliases_of(target).write(target, value)
    return target


def _below_autograd(op: OpOverload, types: Sequence[type], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The body of `Deferred.__torch_dispatch__`."""
    if any(kind not in _RECORDABLE for kind in types):
        return NotImplemented
    with DisableTorchFunction():
        if op in RECORDED and (views := _record_views(op, args, kwargs)) is not None:
            return views
        if (
            op in REDUCTIONS
            and (node := record_of(args[0]))
            and (found := reduce_in_strips(op, node, kwargs)) is not None
        ):
            return found
        return _on_whole_tensors(op, args, kwargs)


IMPL.dispatch_deferred = _below_autograd


def _record_views(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return the results of a view op as deferred aliases of its operand, or None if they cannot be recorded."""
    x, aliases = args[0], aliases_of(args[0])
    found = infer_call(op, args, kwargs, None) if aliases.node is not None and x._view.depth < MAX_DEPTH else None
    if found is None or len(found.results) > MAX_DEPTH:
        return None
    results = [
        aliases.new_tensor(view, out._replace(offset=x.storage_offset() + out.offset), x)
        for view, out in zip(x._view.views(op, args, kwargs, found), found.results, strict=True)
    ]
    return results if found.container else results[0]


def _on_whole_tensors(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Compute the deferred operands, and run the op on them.

    An operand that is written or viewed gets memory for good. That includes the operands of collectives and of the
    unsafe views, whose schemas do not say so.
    """
    reshapes = torch.Tag.inplace_view in op.tags
    is_view = op.is_view or reshapes or "unsafe_" in op.name()
    needs_memory = is_view or is_distributed(op)
    written = {id(x) for parameter, _, x in tensor_arguments(op, args, kwargs) if parameter.written}
    tensors = {id(x): x for x in tree_leaves((args, kwargs)) if type(x) is Deferred}
    take: Callable[[int, Any], Tensor] = lambda key, x: (  # noqa: E731
        aliases_of(x).drop_record(x) if needs_memory or key in written else aliases_of(x).values_of(x)
    )
    wholes = {key: take(key, x) for key, x in sorted(tensors.items(), key=lambda item: item[0] not in written)}
    args, kwargs = tree_map_only(Deferred, lambda x: wholes[id(x)], (args, kwargs))
    with nullcontext() if is_view else tracking_versions():
        result = op(*args, **kwargs)
    for key in written & tensors.keys():
        aliases_of(tensors[key]).update_geometry(tensors[key], wholes[key])
    originals = {id(wholes[key]): tensors[key] for key in written & tensors.keys()}
    return tree_map_only(Tensor, lambda x: originals.get(id(x), x), result) if originals else result
