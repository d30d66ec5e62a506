"""Torch's operator database on deferred tensors: whole and box by box, each op gives what it gives on ordinary ones."""

import random
import warnings

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from shardwise._comm.groups import mesh_info_of
from shardwise._dispatch.deferred.aliases import aliases_of
from shardwise._dispatch.deferred.evaluation import evaluate
from shardwise._split import eager
from shardwise._tensor.deferred import Deferred, as_ordinary
from tests.large import large_from
from tests.opinfo.quirks import specified
from tests.opinfo.samples import choose_samples, is_dense, name_of, seed_torch

PARTS = 8
UNSPECIFIED = ("empty", "new_empty")
"""Their values are whatever the memory held."""


def outcome(op, function, sample, copied):
    """The results and the written operands, and the leaves of those. `copied` says which operands are made by an op."""
    seed_torch(0)
    leaves = [x.detach().clone().requires_grad_(x.requires_grad) for x in sample.tensors]
    tensors = [x.clone() if i in copied else x for i, x in enumerate(leaves)]
    args, kwargs = sample.holding(tensors)
    results = [x for x in tree_leaves(function(*args, **kwargs)) if is_dense(x)]
    return specified(name_of(op), results, args, kwargs) + [tensors[i] for i in copied], leaves


def gradients(results, leaves):
    losses = [x.abs().nan_to_num().sum() for x in results if x.requires_grad]
    wanted = [x for x in leaves if x.requires_grad]
    found = torch.autograd.grad(losses, wanted, allow_unused=True) if losses and wanted else [None] * len(wanted)
    return [torch.zeros_like(x) if grad is None else grad.to_dense() for x, grad in zip(wanted, found, strict=True)]


def compare(op, function, sample, copied, like, rng):
    try:
        expected, leaves = outcome(op, function, sample, copied)
        expected += gradients(expected, leaves)
    except Exception:
        return 0  # torch does not take this call
    with eager.model_scope(like):
        found, leaves = outcome(op, function, sample, copied)
    narrowest = min((x.itemsize for x in expected if x.is_floating_point()), default=8)
    tolerance = {"equal_nan": True} | ({"atol": 1e-3, "rtol": 1e-3} if narrowest in (2, 4) else {})
    for x, whole in zip(found, expected, strict=False):
        for _ in range(3 if type(x) is Deferred else 0):
            box = tuple(rng.choice([None, tuple(sorted(rng.choices(range(n + 1), k=2)))]) for n in x.shape)
            part = whole[tuple(slice(*bounds or [None]) for bounds in box)]
            assert_close(evaluate(aliases_of(x).node_of(x), box), part, **tolerance)
    assert_close([as_ordinary(x) for x in found + gradients(found, leaves)], expected, **tolerance)
    return any(type(x) is Deferred for x in found)


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.mesh(1, timeout=900)
@pytest.mark.parametrize("part", range(PARTS))
def test_every_operator(mesh, part):
    from torch.testing._internal.common_methods_invocations import op_db

    failures, deferred, rng = {}, 0, random.Random(part)
    with large_from(1), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for op in [op for op in op_db if not op.name.startswith(UNSPECIFIED)][part::PARTS]:
            for sample in choose_samples(op, 4, 0, "cpu")[0]:
                every = list(range(len(sample.tensors)))
                for function, copied in ((op.op, every), (op.op, []), (op.inplace_variant, every)):
                    try:
                        deferred += compare(op, function, sample, copied, mesh_info_of(mesh).whole, rng)
                    except Exception as error:
                        failures.setdefault(name_of(op), f"{function.__name__}({sample}) {copied}: {error!r:.160}")
    assert not failures, "\n".join(f"{name}: {failure}" for name, failure in failures.items())
    assert deferred > 100
