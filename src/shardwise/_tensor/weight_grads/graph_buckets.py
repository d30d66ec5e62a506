"""Buckets of weight gradients in a compiled graph, filled while autograd traces its backward.

A use of a weight passes the two nodes of `uses.py`. A graph hands all its gradients over when it ends, so that is the
one deadline, and any plain input will do, synced or not. A bucket's call is given the weights too, so that it can tell
at run time which gradients `no_sync` keeps or FSDP2 sums, and one graph serves every micro-batch.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.reduce import start_bucket, start_sums_in_place
from shardwise._comm.transfer import Transfer, finished
from shardwise._graph.bucket_op import record_bucket
from shardwise._layout import Layout, MeshInfo
from shardwise._layout.sizes import dense_strides, guard_or_false
from shardwise._tensor.weight_grads import buckets, fsdp
from shardwise._tensor.weight_grads.accumulation import NO_SYNC_BLOCKS, UNSENT, GradRanks, ranks_of, with_unsent
from shardwise._tensor.weight_grads.buckets import terminal_nodes
from shardwise._tensor.weight_grads.deadlines import find_fsdp_weights
from shardwise._tensor.weight_grads.uses import accumulates_cast_gradient, keeps_local
from shardwise._torch.autograd import set_sequence_nr
from shardwise._torch.dispatcher import DisableAutocast
from shardwise._torch.dynamo import is_tracing_whole_graph
from shardwise._torch.fsdp import uses_fsdp
from shardwise._torch.tensors import unflatten_dense_tensors
from shardwise._torch.tracing import is_traced_parameter


def traced_buckets_for(x: Tensor) -> type[buckets.PassBuckets] | None:
    """The kind of buckets that sum the gradient of the traced `x`, or None. All ranks must answer alike."""
    if not is_tracing_whole_graph():
        return _SeparateUses if is_traced_parameter(x) else None
    # An input of the graph will do, and so will what torch's own ops make from inputs.
    return _SharedBuckets if x.grad_fn is None or terminal_nodes(x.grad_fn) else None


@dataclass
class _Gradient:
    """One gradient in a traced bucket."""

    value: Tensor
    """This rank's part, and once its bucket has been sent, the sum."""
    weight: Tensor | None
    """The graph's input that was used, as it is or cast to another dtype. None for any other function of inputs."""


class _SharedBuckets(buckets.PassBuckets):
    """The buckets of a graph that is compiled with `fullgraph=True`."""

    def __init__(self) -> None:
        super().__init__()
        self._filling: dict[tuple[Layout, torch.dtype, torch.device], tuple[list[_Gradient], int]] = {}

    def add(self, part: Tensor, layout: Layout, deadline: int, outer_node: Any, weight: Tensor | None) -> Tensor:
        kind, one = (layout, part.dtype, part.device), _Gradient(part, weight)
        gradients, size = self._filling.get(kind, ([], 0))
        self._filling[kind] = _, size = [*gradients, one], size + part.numel() * part.itemsize
        if guard_or_false(size >= buckets.BUCKET_BYTES):
            _send(self._filling.pop(kind)[0], layout)
        set_sequence_nr(outer_node, deadline)
        outer_node.register_prehook(partial(self._hand_over, one))
        return part  # the hook swaps it for the sum

    def wait(self, deadline: int = 0) -> None:
        for kind in list(self._filling):
            _send(self._filling.pop(kind)[0], kind[0])

    def _hand_over(self, one: _Gradient, grads: Any) -> tuple[Tensor]:
        self.wait()
        return (one.value,)


class _SeparateUses(buckets.PassBuckets):
    """Sends each use alone. Without `fullgraph=True`, a graph break on one rank would end its bucket sooner."""

    def merged(self, uses: set[Any], part: Tensor) -> Tensor:
        return part

    def add(self, part: Tensor, layout: Layout, deadline: int, outer_node: Any, weight: Tensor | None) -> Tensor:
        one = _Gradient(part, weight)
        _send([one], layout)
        return one.value


def _send(gradients: list[_Gradient], layout: Layout) -> None:
    """Record the sum of one bucket in the graph, and make each gradient's value a view of the result."""
    gradients.sort(key=lambda one: not guard_or_false(one.value.numel() * one.value.itemsize % buckets.ALIGNMENT == 0))
    parts = [one.value for one in gradients]
    # Backward must not keep an input that is no parameter.
    weights: list[Any] = [one.weight if is_traced_parameter(one.weight) else one.value for one in gradients]
    flat, start = record_bucket(_start, parts, weights, layout.mesh, tuple(axis for axis, _ in layout.partials)), 0
    for one in gradients:
        one.value = flat.as_strided(one.value.shape, dense_strides(one.value.shape), start)
        start += one.value.numel()


def _start(parts: list[Tensor], weights: list[Tensor], mesh: MeshInfo, axes: tuple[int, ...]) -> Transfer:
    """Fill a bucket and start its sum. The compiled graph calls this when it runs."""
    flat = parts[0].new_empty(sum(map(Tensor.numel, parts)))
    places, kept = unflatten_dense_tensors(flat, parts), []
    if uses_fsdp():
        find_fsdp_weights(weights)
    if NO_SYNC_BLOCKS or UNSENT or fsdp.FSDP_WEIGHTS:
        ranks = ranks_of(mesh.whole.summed_over(axes))
        routed = [_route(weight, part, ranks) for weight, part in zip(weights, parts)]
        kept, parts = [is_kept for is_kept, _ in routed], [part for _, part in routed]
    torch._foreach_copy_(places, parts)
    if not any(kept):
        return start_bucket(flat, mesh, axes)
    if all(kept):
        return finished(flat.mul_(ranks.size))
    torch._foreach_mul_([x for x, is_kept in zip(places, kept) if is_kept], ranks.size)
    with DisableAutocast():
        sent = [x for x, is_kept in zip(places, kept) if not is_kept]
        return start_sums_in_place(sent, mesh, axes).then(lambda _: flat)


def _route(weight: Tensor, part: Tensor, ranks: GradRanks) -> tuple[bool, Tensor]:
    """Whether this rank's part of a gradient stays here, and what goes into the bucket for it."""
    if weight.dtype is not part.dtype:
        return (True, torch.zeros_like(part)) if accumulates_cast_gradient(weight, part, ranks) else (False, part)
    if keeps_local(weight, ranks):
        return True, part
    if fsdp.joins_held(weight, part, ranks):
        return True, torch.zeros_like(part)
    return False, with_unsent(weight, part, ranks)
