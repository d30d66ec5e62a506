"""Gradients that come from formulas other than ours, such as a user's Function's, may lie anywhere.

Hooks make those of plain tensors plain, and place those of split leaves.
"""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.utils.hooks import unserializable_hook

from shardwise._comm.submeshes import equivalent_meshes
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import LOCAL_NODES, redistributed, whole
from shardwise._torch.engine import leaf_hooks, reset_leaf_hooks

_JOINED = "_shardwise_joined"
_SEEN, _WALKED = "shardwise: inputs found", "shardwise: leaves found"


def function_inputs() -> list[Any]:
    """Inside a Function's forward, its inputs, and perhaps other tensors, which a hook does not harm.

    Autograd does not tell which Function runs, so they come from the stack.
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
    """Where the gradients of inputs end up whose names `forward` has since given to other tensors."""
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
    """Have the gradient of a leaf lie as the leaf does. Autograd's formulas for views and writes do not see to it."""
    if "_placer" not in vars(x) and not x._spec.traced and x.is_leaf:
        layout = x._spec.layout.reduced

        @unserializable_hook
        def place(grad: Tensor | None) -> Tensor | None:
            found = grad._spec.layout if type(grad) is ShardTensor else None
            if grad is None or (found and equivalent_meshes(found.mesh, layout.mesh) and found.matches(layout)):
                return None
            return redistributed(grad, layout)

        reset_leaf_hooks(x, lambda hook: getattr(hook, "__code__", None) is place.__code__)
        vars(x)["_placer"] = x.register_hook(place)


def keep_gradients_plain(inputs: Iterable[Any]) -> None:
    for x in inputs:
        if isinstance(x, Tensor) and type(x) is not ShardTensor and x.requires_grad:
            _keep_gradient_plain(x)
        elif type(x) is ShardTensor and x.requires_grad:
            keep_gradient_in_place(x)


def _keep_gradient_plain(x: Tensor) -> None:
    """With no weak reference to `x`, which would keep `Module.to` from swapping it."""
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
    if vars(leaf).pop(_JOINED, None):
        reset_leaf_hooks(leaf, lambda hook: hook is _join)


@unserializable_hook
def _join(grad: Tensor) -> Tensor:
    return whole(grad)
