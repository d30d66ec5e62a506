"""Buckets of weight gradients in a compiled graph, filled while autograd traces its backward.

A use of a weight passes the two nodes of `buckets.py`. A graph hands all its gradients over when it ends, so that is
the one deadline, and any plain input will do, synced or not.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from shardwise._comm.bucket_op import summed_together
from shardwise._compat.nodes import renumber
from shardwise._compat.tracing import is_tracing_whole_graph
from shardwise._sharding import Layout
from shardwise._sharding.sizes import dense_strides, guard_or_false
from shardwise._tensor import buckets

_ALIGNMENT = 16
"""Fused optimizers and Inductor's kernels are slower on tensors that start elsewhere than at a multiple of this."""


def goes_into_bucket(x: Tensor) -> bool:
    """Whether `x` is an input of the graph, or made from one by torch's own ops, so that its gradient can wait.

    All ranks must answer alike. Without `fullgraph=True`, a graph break on one would end its buckets sooner.
    """
    if not is_tracing_whole_graph():
        return False
    node: Any = x.grad_fn
    while node is not None and not isinstance(node, FunctionCtx):  # such a node may communicate
        earlier = {source for source, _ in node.next_functions if source is not None}
        if len(earlier) > 1:
            return False
        node = earlier.pop() if earlier else None
    return node is None


class _Sum:
    def __init__(self, term: Tensor) -> None:
        self.term = self.total = term


class GraphPass(buckets.Pass):
    def __init__(self) -> None:
        super().__init__()
        self._filling: dict[tuple[Layout, torch.dtype, torch.device], tuple[list[_Sum], int]] = {}

    def add(self, term: Tensor, layout: Layout, deadline: int, outer_node: Any) -> Tensor:
        kind, one = (layout, term.dtype, term.device), _Sum(term)
        sums, size = self._filling.get(kind, ([], 0))
        self._filling[kind] = _, size = [*sums, one], size + term.numel() * term.itemsize
        if guard_or_false(size >= buckets.BUCKET_BYTES):
            self._send(kind)
        renumber(outer_node, deadline)
        outer_node.register_prehook(partial(self._hand_over, one))
        return term  # the hook swaps it for the sum

    def land(self, deadline: int = 0) -> None:
        for kind in list(self._filling):
            self._send(kind)

    def _hand_over(self, one: _Sum, grads: Any) -> tuple[Tensor]:
        self.land()
        return (one.total,)

    def _send(self, kind: tuple[Layout, torch.dtype, torch.device]) -> None:
        sums, layout, start = self._filling.pop(kind)[0], kind[0], 0
        sums.sort(key=lambda one: not guard_or_false(one.term.numel() * one.term.itemsize % _ALIGNMENT == 0))
        flat = summed_together([one.term for one in sums], layout.mesh, tuple(axis for axis, _ in layout.partials))
        for one in sums:
            one.total = flat.as_strided(one.term.shape, dense_strides(one.term.shape), start)
            start += one.term.numel()
