"""What keeps memory or time from falling with the ranks warns once, and broadcasts are not among those things."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import shardwise
from shardwise import ScalingWarning, ShardError
from tests.compare import KINDS, check, split
from tests.helpers.saved import allocator_peak
from tests.large import large_from, warned

CAUSES = {
    "whole on every rank. Wrap": lambda x, weight: x.T @ x,
    "gives a result": lambda x, weight: x.new_zeros(60, 50),
    "uses only a piece": lambda x, weight: x * torch.ones(x.shape),
    "backward will gather": lambda x, weight: x + weight.exp(),
    "one rank alone": lambda x, weight: F.linear(x[:5], weight.repeat(4, 1)),
}


@pytest.mark.mesh(2)
@pytest.mark.parametrize("message", CAUSES)
@pytest.mark.parametrize("compiled", [False, True])
def test_one_warning_with_the_line_and_the_bytes(mesh, message, compiled):
    x, weight = split(torch.randn(40, 40, requires_grad=True), mesh, 0, "chunk"), nn.Parameter(torch.randn(40, 40))
    function = CAUSES[message]
    run = torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function
    with large_from(2048):
        with warned() as seen, shardwise.no_gather():
            for _ in range(2):
                (run(x, weight).sum() + x.sum()).backward()
        assert [(w.category, w.filename, w.lineno) for w in seen] == [
            (ScalingWarning, __file__, function.__code__.co_firstlineno)
        ]
        assert message in str(seen[0].message) and re.search(r"\d,\d00 bytes", str(seen[0].message))
        with shardwise.no_gather(strict=True), pytest.raises(ShardError, match=message):
            function(x, weight)
    with warned() as seen:
        function(x, weight)
    assert not seen


@pytest.mark.mesh(2)
def test_trace_tells_a_gather_in_backward_from_one_that_was_asked_for(mesh):
    x, weight = split(torch.randn(8, 4), mesh, 0), torch.randn(8, 4, requires_grad=True)
    for cut, cause in ((weight, "the gradient of a plain operand"), (shardwise.shard(weight, 0, mesh), "")):
        with shardwise.trace() as t:
            (x * cut).sum().backward()
        assert [r.gathered_for for r in t.records if r.kind == "all-gather"] == [cause]


BROADCASTS = {
    "normalize": lambda x: F.normalize(x, dim=0),
    "expanded mean": lambda x: x - x.mean(0, True).expand_as(x),
    "expanded row": lambda x: x * x[:1].expand_as(x),
    "broadcast_tensors": lambda x: torch.mul(*torch.broadcast_tensors(x, x.amax(0))),
    "broadcast_to": lambda x: torch.where(x > 0, x, x.sum(0).broadcast_to(x.shape)),
    "cosine_similarity": lambda x: F.cosine_similarity(x, x.mean(0, True)),
    "cat": lambda x: torch.cat([x, x.mean(0, True).expand(len(x), -1)], 1),
    "repeat": lambda x: x.repeat(2, 1),
    "tile": lambda x: x.tile(2, 3, 2),
    "repeat_interleave": lambda x: x.repeat_interleave(2, 0),
}


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize("name", BROADCASTS)
def test_broadcasts_give_one_process_values(mesh, name):
    x = torch.randn(7, 5, dtype=torch.float64, requires_grad=True)
    for kind in KINDS:
        for dims in (0, (0, 1))[: mesh.ndim]:
            check(BROADCASTS[name], [x], [split(x, mesh, dims, kind)])


@pytest.mark.mesh(2)
@pytest.mark.cpu_only
@pytest.mark.parametrize("name", BROADCASTS)
def test_a_rank_with_a_few_rows_allocates_no_whole_tensor(mesh, name):
    x = split(torch.randn(20000, 8, requires_grad=True), mesh, 0, lambda total, _: [total - 10, 10])
    with shardwise.no_gather(strict=True):
        peak = allocator_peak(lambda: BROADCASTS[name](x).square().sum().backward())
    assert mesh.get_rank() == 0 or peak < x.nbytes / 20


@pytest.mark.mesh(2)
def test_the_gradient_of_an_expanded_tensor_is_plain_to_whoever_asks(mesh):
    whole, row = torch.randn(6, 3), torch.randn(1, 3, requires_grad=True)
    x, kept, hooked, asked, seen = split(whole, mesh, 0), *(row.expand(6, 3) for _ in range(3)), []
    kept.retain_grad()
    hooked.register_hook(seen.append)
    (found,) = torch.autograd.grad((x * asked).sum(), asked)
    (x * kept + x * hooked).sum().backward()
    assert {type(grad) for grad in (found, kept.grad, *seen, row.grad)} == {torch.Tensor}
    assert_close([found, kept.grad, *seen, row.grad], [whole, whole, whole, 2 * whole.sum(0, True)])
