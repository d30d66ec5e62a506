"""Keeping each gradient in the form of its tensor: plain for a plain tensor, and laid out like a split leaf.

Shardwise's own ops see to that inside a graph. Two other sources of gradients need help:

- The user may hand `backward()` a split gradient for a plain output, and no op of ours need run before it reaches a
  leaf. So each backward pass is wrapped, and its two ends are converted. That wrapper also ends gradient accumulation.
- Other formulas, such as that of a user's autograd Function, may return a gradient in any layout. Hooks on their inputs
  convert those.
"""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import unserializable_hook

from shardwise._comm.groups import DEVICE_TYPES
from shardwise._comm.submeshes import equivalent_meshes
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.deferred import Deferred
from shardwise._tensor.local import LOCAL_NODES, redistributed, whole
from shardwise._tensor.weight_grads.accumulation import NO_SYNC_BLOCKS, UNSENT, sending_the_rest
from shardwise._torch.autograd import (
    current_graph_task_id,
    defining_module,
    disable_compiled_autograd,
    is_compiled_autograd_enabled,
    leaf_hooks,
    reset_leaf_hooks,
    wrap_backward_passes,
)
from shardwise._torch.dynamo import never_compile
from shardwise._torch.transforms import batch_gradients, is_batched_gradient, unbatch_gradient


def _backward_pass(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run one pass of autograd's engine. `run` is torch's own function, and the rest are its arguments."""
    if len(args) < 5:  # not a call of torch's own
        return run(*args, **kwargs)
    if is_compiled_autograd_enabled() and _involves_shardwise(*args[:2]):
        # It would trace our nodes, and the entry of a gradient into a graph, but both need real tensors.
        warnings.warn("With shardwise, backward runs without compiled autograd. Turn that off.", stacklevel=1)
        with disable_compiled_autograd():
            return _backward_pass(run, *args, **kwargs)
    if DEVICE_TYPES - {"cpu"} and torch.autograd.is_multithreading_enabled():
        # Backward runs nodes in order of their numbers, and each thread numbers its own. Were a second derivative's
        # nodes made on autograd's device thread, ranks that make fewer would run the collectives in another order.
        with torch.autograd.set_multithreading_enabled(False):
            return _backward_pass(run, *args, **kwargs)
    outputs, grads, retain_graph, create_graph, inputs, *rest = args
    for x in inputs or ():
        if type(x) is Deferred:
            x._record.watch_gradient(x, "autograd.grad() or backward(inputs=...)")
    if any(map(is_batched_gradient, grads)) and _involves_shardwise(outputs, grads):
        return _row_by_row(run, args, kwargs)
    accumulates = (NO_SYNC_BLOCKS or UNSENT) and kwargs.get("accumulate_grad") and current_graph_task_id() < 0
    # A pass on plain tensors sends nothing, since one rank may be running it alone.
    may_send = accumulates and _involves_shardwise(outputs, grads)
    with sending_the_rest(_nodes_behind(outputs)) if may_send else nullcontext():
        found = run(outputs, _plain_for_plain(outputs, grads), retain_graph, create_graph, inputs, *rest, **kwargs)
    return found and _plain_for_plain(inputs, found)


def _plain_for_plain(tensors: Sequence[Any], grads: Sequence[Any]) -> Sequence[Any]:
    """`grads`, with those gathered that belong to plain `tensors`."""
    if ShardTensor not in map(type, grads):
        return grads
    return tuple(whole(grad) if _is_plain(x) else grad for x, grad in zip(tensors, grads, strict=True))


def _is_plain(x: Any) -> bool:
    return isinstance(x, Tensor) and type(torch.func.debug_unwrap(x)) is not ShardTensor


@never_compile
def _involves_shardwise(outputs: Sequence[Any], grads: Sequence[Any]) -> bool:
    """Whether a backward pass from `outputs` meets a ShardTensor or a node of ours."""
    given = [row for grad in grads if is_batched_gradient(grad) for row in unbatch_gradient(grad)[:1]]
    if ShardTensor in map(type, (*outputs, *given)):
        return True
    return any(
        defining_module(node).startswith("shardwise.") or type(getattr(node, "variable", None)) is ShardTensor
        for node in _nodes_behind(outputs)
    )


def _nodes_behind(outputs: Sequence[Any]) -> Iterator[Any]:
    """Each autograd node that a pass from `outputs` can reach."""
    edges = [get_gradient_edge(y) if isinstance(y, Tensor) else y for y in outputs if getattr(y, "requires_grad", True)]
    nodes: list[Any] = [edge.node for edge in edges]
    seen: set[Any] = {None}
    while nodes:
        if (node := nodes.pop()) not in seen:
            yield node
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]


def _row_by_row(run: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run `is_grads_batched=True` as one pass for each row, since a collective cannot send a batched gradient."""
    outputs, grads, retain_graph, *rest = args
    rows = list(zip(*map(unbatch_gradient, grads), strict=True))
    found = [
        _backward_pass(run, outputs, row, retain_graph or i < len(rows) - 1, *rest, **kwargs)
        for i, row in enumerate(rows)
    ]
    return tuple(None if of_input[0] is None else batch_gradients(of_input) for of_input in zip(*found, strict=True))


wrap_backward_passes(_backward_pass)


_JOINED = "_shardwise_joined"
"""The attribute that marks a hooked leaf. It is a plain bool, so that the leaf can be pickled as before."""
_SEEN, _WALKED = "shardwise: inputs found", "shardwise: leaves found"


def function_inputs() -> list[Any]:
    """The inputs of the autograd Function whose forward is running, and perhaps other tensors.

    Autograd does not tell which Function runs, so they come from the stack. A hook does no harm to the other tensors.
    """
    frame = inspect.currentframe()
    inputs: list[Any] = []
    while frame is not None:
        if frame.f_code.co_name == "forward":
            found = inspect.getargvalues(frame)
            values = [*(found.locals.get(name) for name in found.args), *found.locals.get(found.varargs or "", ())]
            if values and isinstance(values[0], FunctionCtx):
                return [*inputs, *values, *_leaves_behind(values[0], values)]
            if values and not isinstance(values[0], nn.Module):
                inputs += values
        frame = frame.f_back
    return inputs


def _leaves_behind(ctx: Any, known: list[Any]) -> Iterator[Tensor]:
    """The leaves that get the gradients of those inputs whose names `forward` has since given to other tensors."""
    if ctx.metadata.setdefault(_SEEN, False):
        return
    ctx.metadata[_SEEN] = True
    covered = [x.grad_fn for x in known if isinstance(x, Tensor)]
    nodes = [node for node, _ in ctx.next_functions if node not in covered]
    while nodes:
        node = nodes.pop()
        if hasattr(node, "variable"):
            yield node.variable
        elif node is not None and not isinstance(node, LOCAL_NODES) and _WALKED not in node.metadata:
            node.metadata[_WALKED] = True
            nodes += [earlier for earlier, _ in node.next_functions]


def keep_gradient_in_place(x: ShardTensor) -> None:
    """Hook a split leaf, so that its gradient gets its layout.

    Autograd's formulas for views and writes do not see to that.
    """
    if x._layout_hook is None and not x._spec.traced and x.is_leaf:
        layout = x._spec.layout.reduced

        @unserializable_hook
        def place(grad: Tensor | None) -> Tensor | None:
            found = grad._spec.layout if type(grad) is ShardTensor else None
            if grad is None or (found and equivalent_meshes(found.mesh, layout.mesh) and found.matches(layout)):
                return None
            return redistributed(grad, layout)

        reset_leaf_hooks(x, lambda hook: getattr(hook, "__code__", None) is place.__code__)
        x._layout_hook = x.register_hook(place)


def keep_gradients_plain(inputs: Iterable[Any]) -> None:
    """Hook each of `inputs` that needs a gradient, so that it gets one in its own form."""
    for x in inputs:
        if isinstance(x, Tensor) and type(x) is not ShardTensor and x.requires_grad:
            _keep_gradient_plain(x)
        elif type(x) is ShardTensor and x.requires_grad:
            keep_gradient_in_place(x)


def _keep_gradient_plain(x: Tensor) -> None:
    """Hook a plain tensor once, so that a split gradient is gathered.

    This keeps no weak reference to `x`, which would stop `Module.to` from swapping it.
    """
    node: Any = x.grad_fn
    if node is not None:
        key = _JOINED, x.output_nr  # by edge, since a write gives the tensor another
        if key not in node.metadata:
            node.metadata[key] = True
            x.register_hook(_join)
    elif not (vars(x).get(_JOINED) and _join in leaf_hooks(x)):  # a swap drops the first, and pickling the second
        reset_leaf_hooks(x, lambda hook: hook is _join)
        x.register_hook(_join)
        vars(x)[_JOINED] = True


def stop_keeping_gradient_plain(leaf: Tensor) -> None:
    """Remove the hook that `keep_gradients_plain` has put on a plain leaf."""
    if vars(leaf).pop(_JOINED, None):
        reset_leaf_hooks(leaf, lambda hook: hook is _join)


@unserializable_hook
def _join(grad: Tensor) -> Tensor:
    return whole(grad)
