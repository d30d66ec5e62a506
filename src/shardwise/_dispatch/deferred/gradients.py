"""The autograd nodes of deferred tensors.

A split op sends its gradient through the rows that were computed for it, and bypasses these nodes. They serve every
other use, such as a sum or a user's own Function. Each computes its operands whole again, and asks autograd for the
derivative of its one op.
"""

import copy
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from shardwise._dispatch.deferred.evaluation import edge_to, evaluate, with_history
from shardwise._dispatch.deferred.nodes import RecordNode
from shardwise._tensor.local import whole
from shardwise._torch.autograd import get_current_graph_task_keep_graph
from shardwise._torch.checkpoints import outside_checkpoints
from shardwise._torch.dispatcher import skipping_interception
from shardwise._torch.functions import make_apply


class _DeferredOp(torch.autograd.Function):
    """The autograd node of one recorded call."""

    @staticmethod
    def forward(
        ctx: Any, result: list[Tensor], node: RecordNode, edges: dict[int, Tensor], *operands: Tensor
    ) -> Tensor:
        # A copy, since `node` may come to have an edge to this very `ctx`.
        ctx.node, ctx.original, ctx.edges, ctx.count = copy.copy(node), weakref.ref(node), edges, len(operands)
        ctx.node.kept, ctx.node.summed = {}, {}
        ctx.set_materialize_grads(False)
        if any(x is result[0] for x in operands):
            ctx.mark_dirty(result[0])
        return result[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        node, original = ctx.node or ctx.original(), ctx.original()
        if node is None:
            raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True.")
        found = {} if grad is None else _gradients(node, ctx.edges, whole(grad))
        if original is not None:
            original.kept.pop(None, None)
        if not get_current_graph_task_keep_graph():
            ctx.node = None
        return None, None, None, *map(found.get, range(ctx.count))


def _gradients(node: RecordNode, edges: dict[int, Tensor], grad: Tensor) -> dict[int, Tensor | None]:
    """Run the node's op again on whole operands, and return the gradients of those in `edges`, by position."""
    values, again = [evaluate(x, (None,) * len(x.shape)) for x in node.operands], torch.is_grad_enabled()
    with ExitStack() as stack:
        for context in (skipping_interception(), torch.enable_grad(), outside_checkpoints()):
            stack.enter_context(context)
        node.modes.enter(stack, node.device)
        for i, edge in edges.items():
            values[i] = with_history(values[i], edge) if again else values[i].detach().requires_grad_()
        result = node.plan((None,) * len(node.shape)).run(*values)
    if not result.requires_grad:
        return {}
    found = torch.autograd.grad(result, [values[i] for i in edges], grad, create_graph=again, allow_unused=True)
    return dict(zip(edges, found, strict=True))


_deferred_op = make_apply(_DeferredOp, direct=True)


def give_history(result: Tensor, node: RecordNode, operands: Sequence[Tensor]) -> Tensor:
    """Have autograd take `result` for the outcome of `node`'s op on `operands`. It is new, or the first operand."""
    edges = {i: edge_to(x) for i, x in enumerate(operands) if x.requires_grad}
    return _deferred_op([result], node, edges, *operands)


class _ReplaceHistory(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, value: Tensor) -> Tensor:
        ctx.mark_dirty(x)
        ctx.set_materialize_grads(False)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        return None, grad


replace_history = make_apply(_ReplaceHistory, direct=True)
"""`replace_history(x, value)` sends the gradient of `x` and of its views to `value` from now on."""
