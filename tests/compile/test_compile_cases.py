"""Compiled cases that only tracing can get wrong, so they run without Inductor."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._dynamo.exc import BackendCompilerFailed
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import shardwise
from shardwise import ShardTensor
from tests.compare import check, split


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize(
    "op",
    [lambda x: x[:, -1] * 2, lambda x: F.scaled_dot_product_attention(*[x.unsqueeze(1)] * 3)],
    ids=["last_row", "attention"],
)
def test_ops_along_a_length_that_is_inferred_in_the_graph(mesh, op):
    run, rank = compiled(lambda local: op(ShardTensor.from_local(local, mesh, [Shard(1)]))), mesh.get_local_rank()
    for sizes in ([3, 4], [3, 0]):  # rank 0 keeps its graph, and comes to own the last row
        whole = torch.randn(2, sum(sizes), 8, device=mesh.device_type, requires_grad=True)
        local = whole.detach().split(sizes, 1)[rank].clone().requires_grad_()
        got, want = shardwise.full(run(local)), op(whole)
        assert_close(got, want)
        got.square().sum().backward()
        want.square().sum().backward()
        assert_close(local.grad, whole.grad.split(sizes, 1)[rank], atol=1e-4, rtol=1e-4)


@pytest.mark.mesh(2)
def test_a_write_to_an_input_is_not_hidden_from_its_detached_alias(mesh):
    whole = torch.randn(2, 7, device=mesh.device_type)
    x = split(whole, mesh, 1)
    assert_close(compiled(lambda a, b: a + b)(x, x.detach()).full_tensor(), whole * 2)
    with pytest.raises(BackendCompilerFailed, match="shares memory with"):
        compiled(lambda a, b: a.mul_(2) + b)(x, x.detach())


@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize(
    ("function", "arguments"),
    [(lambda x, sizes: x.split(sizes), [(1, 3, 1)]), (lambda x: x.sgn(), [])],
    ids=["in_forward", "in_backward"],
)
def test_an_output_whose_size_tracing_fixes_on_one_rank(mesh, function, arguments):
    whole = torch.randn(5, 5, 5, device=mesh.device_type, requires_grad=True)
    run = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    check(
        lambda x: function(x, *arguments), [whole], [split(whole, mesh, 0, "empty")], run=lambda x: run(x, *arguments)
    )


@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, :-1], lambda x: x[:, 2:].mT, lambda x: compiled(lambda x: (x * 2)[..., 2:])(x)],
    ids=["back", "front", "from_a_graph"],
)
@pytest.mark.slow
@pytest.mark.oldest_torch
def test_a_slice_enters_a_graph(mesh, view):
    def function(y):
        return y.sin().cumsum(1), y[1:, 1:]

    run = compiled(function)
    for sizes in ((5, 6), (9, 4), (1, 7)):
        whole = torch.randn(3, sum(sizes), 4, device=mesh.device_type, requires_grad=True)
        part = shardwise.shard(whole.detach(), 1, mesh, sizes=sizes).requires_grad_()
        check(lambda x: function(view(x)), [whole], [part], run=lambda x: run(view(x)))


@pytest.mark.mesh(2, timeout=300)
@pytest.mark.oldest_torch
def test_a_slice_that_enters_a_graph_stays_an_alias(mesh):
    whole = torch.randn(3, 11, 2, device=mesh.device_type)
    x = split(whole.clone(), mesh, 1)
    compiled(lambda y: y.mul_(2)[1:, 1:])(x[1:, 2:]).add_(1)
    whole[1:, 2:].mul_(2)[1:, 1:].add_(1)
    assert_close(x.full_tensor(), whole)
    with pytest.raises(BackendCompilerFailed, match="shares memory with"):
        compiled(lambda a, b: a.mul_(2).sum() + b.sum())(x[1:, 2:], x)


@pytest.mark.mesh(2)
def test_a_rank_that_refuses_while_tracing_calls_the_backend_without_the_python_dispatcher(mesh):
    """That dispatcher keeps the GIL, which deadlocks with gloo's thread now and then."""
    seen, all_gather_object = [], dist.all_gather_object

    def noting(*args):
        seen.append(torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PythonDispatcher))
        return all_gather_object(*args)

    local = torch.ones([2, 3][: 2 - mesh.get_local_rank()], device=mesh.device_type)
    with patch.object(dist, "all_gather_object", noting), pytest.raises(shardwise.ShardError, match="number of dims"):
        compiled(lambda t: ShardTensor.from_local(t, mesh, [Shard(1)]))(local)
    assert seen == [False]


@pytest.mark.mesh(2, timeout=300)
def test_a_frame_that_holds_a_split_tensor_and_captures_no_op(mesh):
    def centred(x):
        y = x
        torch._dynamo.graph_break()
        return y - y.mean()

    whole = torch.randn(7, 3)
    found = torch.compile(centred, backend="aot_eager")(split(whole, mesh, 0, "ragged"))
    assert_close(found.full_tensor(), centred(whole))


@pytest.mark.mesh(2, 3, timeout=300)
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("view", [lambda x: x.mT, lambda x: x[:, 1]], ids=["transpose", "column"])
@pytest.mark.slow
def test_an_input_and_then_a_view_of_it(mesh, view, dynamic):
    def function(x, y):
        return view(x).sin() * y, y[1:]

    run = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for rows in (13, 17):
        whole = torch.randn(rows, 4, device=mesh.device_type, requires_grad=True)
        check(lambda x: function(x, view(x)), [whole], [split(whole, mesh, 0)], run=lambda x: run(x, view(x)))


@pytest.mark.mesh(2)
def test_a_write_to_what_backward_needs_is_refused(mesh):
    x = split(torch.randn(7, 3, device=mesh.device_type, requires_grad=True), mesh, 0)
    with pytest.raises(Exception, match="modified by an inplace operation"):
        compiled(lambda x: x.exp().add_(1))(x).sum().backward()


@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize(
    ("view", "dim"),
    [(lambda x, n: x[:, n:], 0), (lambda x, n: x[:, n:], 1), (lambda x, n: x[:, n], 0)],
    ids=["slice", "slice_across", "select"],
)
@pytest.mark.slow
def test_a_bound_that_depends_on_data_needs_its_range(mesh, view, dim):
    def function(x, count, checked=True):
        n = count.item()
        if checked:
            torch._check(n >= 0)
            torch._check(n < x.shape[1])
        return view(x, n).square().sum()

    whole, run = torch.randn(9, 6, device=mesh.device_type, requires_grad=True), compiled(function)
    for count in map(torch.tensor, (1, 5)):
        check(function, [whole, count], [split(whole, mesh, dim), count], run=run)
    with pytest.raises((shardwise.ShardError, BackendCompilerFailed), match="depends on data"):
        run(split(whole, mesh, dim), count, False)


@pytest.mark.mesh(2, timeout=300)
@pytest.mark.filterwarnings("ignore::shardwise.GatherWarning")
@pytest.mark.parametrize(
    "write",
    [
        lambda x, w: x.mul_(w.sum()),
        lambda x, w: x.masked_scatter_(w > 0, w),
        lambda x, w: x.cumsum_(1),
        lambda x, w: x.view(-1)[3:9].copy_(w[0]),
        lambda x, w: x[:, 0].mul_(w[:, 0]),
    ],
    ids=["local", "gathered", "scan", "across_cuts", "one_rank"],
)
def test_a_written_input_has_the_gradient_of_its_new_value(mesh, write):
    def function(x, w):
        write(x, w)

    def then_read(run):
        return lambda x, w: (run(x, w), x * 3)[1]

    whole, weight = (torch.randn(4, 6, device=mesh.device_type, requires_grad=True) for _ in range(2))
    for kind in ("ragged", "last"):
        parts = [split(whole, mesh, 1, kind), weight]
        check(then_read(function), [whole, weight], parts, run=then_read(compiled(function)))
