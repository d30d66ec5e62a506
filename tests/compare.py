"""Cutting tensors into pieces, and comparing a split run with one process."""

import copy
import math
from itertools import pairwise

import torch
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close

import shardwise
from shardwise import ShardTensor

KINDS = ("chunk", "ragged", "empty")


def sizes_for(total, count, kind):
    """`count` sizes that add up to `total`. "empty" leaves the first rank nothing, and "last" the last."""
    if kind == "chunk":
        step = math.ceil(total / count)
        return [max(0, min(step, total - step * r)) for r in range(count)]
    weights = {
        "ragged": [1 + 2 * (r % 3) for r in range(count)],
        "empty": range(count) if count > 1 else [1],
        "last": range(count - 1, -1, -1) if count > 1 else [1],
    }[kind]
    cuts = [total * sum(weights[:r]) // sum(weights) for r in range(count + 1)]
    return [b - a for a, b in pairwise(cuts)]


def split(whole, mesh, dims, kind="ragged"):
    """A leaf ShardTensor with the values of `whole`. `dims` has a dim or None for each mesh dim.

    One dim stands for all mesh dims. The piece is cut here, with no help from shardwise.
    """
    dims = [dims] * mesh.ndim if isinstance(dims, int) or dims is None else list(dims)
    dims = [None if dim is None else dim % whole.ndim for dim in dims]
    local, named = whole.detach(), {}
    for dim in {dim for dim in dims if dim is not None}:
        axes = [axis for axis, d in enumerate(dims) if d == dim]
        index = 0
        for axis in axes:
            index = index * mesh.size(axis) + mesh.get_coordinate()[axis]
        named[axes[0]] = sizes_for(whole.shape[dim], math.prod(mesh.size(a) for a in axes), kind)
        local = local.split(named[axes[0]], dim)[index]
    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    x = ShardTensor.from_local(local.clone(), mesh, placements, named, whole.shape)
    return x.requires_grad_(whole.requires_grad)


def flat(value):
    return [t for item in value for t in flat(item)] if isinstance(value, list | tuple) else [value]


def check(function, wholes, parts, module=None, run=None, **tolerance):
    """`function(*parts)` gives the values, gradients and mutated inputs of `function(*wholes)`.

    With `module`, it is the first argument, and its gradients are compared too. `run` replaces `function`
    on the split side, say by a compiled version. Returns the split result.
    """
    found = []
    for f, inputs in ((function, wholes), (run or function, parts)):
        leaves = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
        models = [copy.deepcopy(module) if inputs is wholes else module] if module else []
        args = [leaf.clone() for leaf in leaves]
        result = f(*models, *args)
        outputs = [shardwise.full(t) if isinstance(t, torch.Tensor) else t for t in flat(result)]
        generator = torch.Generator().manual_seed(1)
        terms = [
            (t * torch.randn(t.shape, generator=generator, dtype=t.dtype).to(t.device)).real.sum()
            for t in outputs
            if isinstance(t, torch.Tensor) and t.requires_grad
        ]
        sources = [x for x in (*leaves, *(p for m in models for p in m.parameters())) if x.requires_grad]
        grads = torch.autograd.grad(sum(terms), sources, allow_unused=True) if terms else ()
        for source, grad in zip(sources, grads, strict=False):
            assert isinstance(source, ShardTensor) or not isinstance(grad, ShardTensor), "a split gradient"
        grads = [
            torch.zeros(x.shape, dtype=x.dtype, device=x.device) if g is None else g
            for x, g in zip(sources, grads, strict=False)
        ]
        found.append(
            {
                "outputs": outputs,
                "inputs": [shardwise.full(x) for x in args],
                "gradients": [shardwise.full(g) for g in grads],
            }
        )
    assert_close(found[1], found[0], equal_nan=True, **tolerance)
    return result
