"""The chunked forms of `F.linear_cross_entropy` run on each rank's rows."""

import pytest
import torch
import torch.nn.functional as F

import shardwise
from shardwise.testing._costs import measure
from shardwise.testing._thresholds import thresholds
from tests.compare import check, split

pytestmark = pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this torch has no such loss")


def loss_of(reduction="mean", chunk=4, ignore_index=None):
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=chunk, allow_retain_graph=True)
    rest = {"reduction": reduction, "ignore_index": ignore_index, "options": options}
    return lambda x, head, target, weight=None: F.linear_cross_entropy(x, head, target, weight=weight, **rest)


def operands(rows=13, classes=7):
    torch.manual_seed(0)
    x, head = (torch.randn(n, 5, dtype=torch.float64, requires_grad=True) for n in (rows, classes))
    return x, head, torch.randint(classes, (rows,))


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_any_targets_and_any_split_of_the_input(mesh, reduction):
    x, head, target = operands()
    weight, probabilities = torch.rand(7).double().index_fill(0, target[-1], 0), torch.rand(13, 7).double()
    prompt = target.masked_fill(torch.arange(13) < 9, 0)
    for y, ignored in ((prompt, 0), (probabilities, None), (torch.full_like(target, -100), None)):
        for x_dim, y_dim, kind in ((0, 0, "empty"), (0, None, "ragged"), (None, 0, "chunk"), (1, 0, "chunk")):
            parts = [t if dim is None else split(t, mesh, dim, kind) for t, dim in ((x, x_dim), (y, y_dim))]
            with shardwise.no_gather(), thresholds(SMALLEST_CHUNK=1 if kind == "chunk" else 128):
                check(loss_of(reduction, 4, ignored), [x, head, y, weight], [parts[0], head, parts[1], weight])


@pytest.mark.mesh(2)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compiled(mesh, reduction):
    x, head, target = operands()
    target[:6] = -100
    compiled = torch.compile(loss_of(reduction), backend="aot_eager")
    for kind in ("ragged", "empty"):
        parts = [split(x, mesh, 0, kind), head, split(target, mesh, 0, kind)]
        with shardwise.no_gather():
            check(loss_of(reduction), [x, head, target], parts, run=compiled)


@pytest.mark.mesh(2)
def test_only_the_gradient_of_the_head_and_two_numbers_are_sent(mesh):
    x, head, target = operands(64, 100)
    parts = [split(x, mesh, 0, "chunk"), head, split(target, mesh, 0, "chunk")]
    cost = measure(loss_of(), parts, {})[0]
    assert cost.collectives == 2 and cost.sent <= head.nbytes + 16
