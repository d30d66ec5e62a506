"""A graph is compiled again when a setting that it was traced with changes, and other graphs are not."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import shardwise
from shardwise._runtime.start import as_default
from tests.compare import split
from tests.helpers.traffic import traffic


def compiled(function):
    counter = CompileCounterWithBackend("aot_eager")
    return torch.compile(function, backend=counter, fullgraph=True), counter


@pytest.mark.mesh(2)
@pytest.mark.filterwarnings("ignore::shardwise.GatherWarning")
@pytest.mark.parametrize("in_backward", [False, True])
def test_a_corrected_rule_reaches_a_compiled_graph(mesh, in_backward):
    @torch.library.custom_op(f"shardwise_tests::running_sum_{in_backward}", mutates_args=())
    def running_sum(x: torch.Tensor) -> torch.Tensor:
        return x.cumsum(0)

    @torch.library.custom_op(f"shardwise_tests::summing_backward_{in_backward}", mutates_args=())
    def copy(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    running_sum.register_fake(torch.empty_like)
    copy.register_fake(torch.empty_like)
    copy.register_autograd(lambda ctx, grad: running_sum(grad))
    run, counter = compiled(lambda x: copy(x) if in_backward else running_sum(x))
    plain, plain_counter = compiled(torch.sin)
    whole = torch.arange(8.0)

    def result():
        x = split(whole, mesh, 0).requires_grad_(in_backward)
        plain(whole)
        return shardwise.full(torch.autograd.grad(run(x), x, x.detach())[0] if in_backward else run(x))

    shardwise.rule(running_sum, "rows -> rows")
    assert not torch.equal(result(), whole.cumsum(0))
    for _ in range(2):
        shardwise.rule(running_sum, "rows -> rows", whole="rows")
        assert_close(result(), whole.cumsum(0))
    assert (counter.frame_count, plain_counter.frame_count) == (2, 1)


@pytest.mark.mesh(2)
def test_set_attention_compiles_attention_again_and_nothing_else(mesh):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    whole = torch.randn(1, 2, 12, 4)
    x, sent = split(whole, mesh, 2, "chunk"), []
    (run, counter), (other, other_counter), (plain, plain_counter) = map(compiled, (attend, torch.cos, attend))
    for degree in (1, 2, 1):
        shardwise.set_attention(ulysses_degree=degree)
        other(x), plain(whole)
        with traffic() as seen:
            y = run(x)
        sent.append(seen.count)
        assert_close(y.full_tensor(), attend(whole))
    assert sent[0] == sent[2] != sent[1]
    assert (counter.frame_count, other_counter.frame_count, plain_counter.frame_count) == (2, 1, 1)


@pytest.mark.mesh((2, 2))
@pytest.mark.parametrize("entry", ["split", "shard"])
def test_a_second_init_reaches_a_compiled_graph(mesh, entry):
    def doubled(x):
        return (x if entry == "split" else shardwise.shard(x, 0)) * 2

    whole = torch.arange(8.0)
    with as_default(mesh["x"]):  # which puts back the default that the other tests have
        run, _ = compiled(shardwise.split(doubled, 0) if entry == "split" else doubled)
        for shape, name in (((2, 2), "a"), ((2, 2), "a"), ((2, 2), "b"), ((1, 4), "b")):
            wanted = shardwise.init(shape, ("a", "b"), split=name, device_type=mesh.device_type)[name]
            y = run(whole)
            assert_close(y.to_local(), whole.chunk(wanted.size())[wanted.get_local_rank()] * 2)
            assert y.device_mesh.get_group() is wanted.get_group()
