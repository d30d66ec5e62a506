"""Cutting tensors into pieces, and comparing a split run with one process."""

import copy

import torch
from torch.testing import assert_close

import shardwise
from shardwise import ShardTensor
from shardwise.testing._splits import sizes_for as sizes_for
from shardwise.testing._splits import split as split

KINDS = ("chunk", "ragged", "empty")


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
            (t * torch.randn(t.shape, generator=generator, dtype=t.dtype, device="cpu").to(t.device)).real.sum()
            for t in outputs
            if isinstance(t, torch.Tensor) and t.requires_grad
        ]
        sources = [x for x in (*leaves, *(p for m in models for p in m.parameters())) if x.requires_grad]
        grads = torch.autograd.grad(sum(terms), sources, allow_unused=True) if terms else ()
        for source, grad in zip(sources, grads, strict=False):
            assert isinstance(source, ShardTensor) or not isinstance(grad, ShardTensor), "a split gradient"
        found.append(
            {
                "outputs": outputs,
                "inputs": [shardwise.full(x) for x in args],
                "gradients": [g if g is None else shardwise.full(g) for g in grads],
            }
        )
    assert_close(found[1], found[0], equal_nan=True, **tolerance)
    return result
