"""No rank falls back to eager code alone, since the collectives of eager code differ from those of a graph."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import shardwise
from shardwise import ShardError
from tests.comm.test_divergence import fails_everywhere
from tests.compare import check


def forward(model, x):
    return model(x)


@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_rank_at_the_recompile_limit_goes_on_with_the_same_collectives(mesh, fullgraph):
    """Only rank 1 compiles again, for its piece of one row."""
    model = shardwise.sync(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)).to(mesh.device_type), mesh)
    counter = CompileCounterWithBackend("aot_eager")
    run = torch.compile(forward, backend=counter, fullgraph=fullgraph)
    with torch._dynamo.config.patch(recompile_limit=1), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for sizes in ((5, 6), (9, 1), (7, 8)):
            whole = torch.randn(sum(sizes), 4, requires_grad=True)
            check(forward, [whole], [shardwise.shard(whole, 0, mesh, sizes=sizes)], model, run)
    rank = mesh.get_local_rank()
    assert counter.frame_count == 1 + rank
    assert sum("recompile_limit (1)" in str(warning.message) for warning in caught) == rank


@pytest.mark.mesh(2)
def test_the_accumulated_limit_is_an_error_and_other_functions_keep_their_limit(mesh):
    def ours(x, name):
        return x * len(name)

    def plain(x, name):
        return x + len(name)

    x, counter = shardwise.shard(torch.ones(4), 0, mesh), CompileCounterWithBackend("eager")
    with torch._dynamo.config.patch(recompile_limit=1, accumulated_recompile_limit=2):
        with pytest.warns(UserWarning, match="compiled again"):
            for name in "ab":
                torch.compile(ours, backend="eager")(x, name)
        with pytest.raises(ShardError, match=r"accumulated_recompile_limit \(2\) in .*ours.*raise that limit"):
            torch.compile(ours, backend="eager")(x, "c")
        torch.compiler.reset()  # `plain` gets the number that `ours` had
        for name in "abc":
            torch.compile(plain, backend=counter)(torch.ones(4), name)
    assert counter.frame_count == 1


@pytest.mark.mesh(2)
@pytest.mark.parametrize("way", ["stance", "break in a loop"])
def test_a_rank_that_runs_eagerly_for_another_reason_fails_on_all(mesh, way):
    def function(model, x):
        for _ in range(1):
            if is_odd and way != "stance":
                torch._dynamo.graph_break()
        return F.linear(F.linear(x, model[0].weight).tanh(), model[1].weight).sum()

    def step():
        with torch.compiler.set_stance("force_eager" if is_odd and way == "stance" else "default"):
            torch.compile(function, backend="aot_eager")(model, x).backward()
        x.sum()

    is_odd = mesh.get_local_rank() == 1
    model = shardwise.sync(nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 2)).to(mesh.device_type), mesh)
    x = shardwise.shard(torch.randn(7, 4), 0, mesh)
    fails_everywhere(step, "diverged")


@pytest.mark.mesh(2)
def test_gradient_is_taken_inside_a_compiled_function_after_a_graph_break(mesh):
    def slope(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return torch.autograd.grad(y, x, torch.ones_like(y))[0]

    whole = torch.randn(5, 3)
    found = torch.compile(slope, backend="aot_eager")(shardwise.shard(whole, 0, mesh).requires_grad_())
    torch.testing.assert_close(shardwise.full(found), whole.cos())
