"""To and from DTensor, evening a split out, and operands on different sub-meshes."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

from shardwise import ShardError, ShardTensor, full
from tests.compare import check, split
from tests.traffic import traffic


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize("kind", ["ragged", "empty"])
def test_to_dtensor_cuts_into_chunks_and_back(mesh, kind):
    whole = randn(2, 5, 3)
    for dims in ((1, 1), (0, 1), (2, None)):
        x = split(whole, mesh, dims[: mesh.ndim], kind)
        d = x.to_dtensor()
        assert_close(d.to_local(), distribute_tensor(whole.detach(), mesh, x.placements).to_local())
        for view in (lambda x: x.transpose(0, 2), lambda x: x.flatten(0, 1)):

            def through(x, view=view):
                return ShardTensor.from_dtensor(view(x).to_dtensor().sin())

            check(lambda x, view=view: view(x).sin(), [whole], [x], run=through)


@pytest.mark.mesh(3)
def test_from_dtensor_shares_the_piece_and_hands_the_gradient_back(mesh):
    whole = torch.randn(2, 4)
    d = distribute_tensor(whole, mesh, [Shard(0)]).requires_grad_()
    with traffic() as seen:
        x = ShardTensor.from_dtensor(d)
    assert (x.piece_sizes(), seen.count) == ((1, 1, 0), 0)
    assert x.detach().to_local().data_ptr() == d.detach().to_local().data_ptr()
    x.square().sum().backward()
    assert d.grad.placements == d.placements
    assert_close(d.grad.full_tensor(), 2 * whole)
    moved = d.detach().redistribute(placements=[Replicate()], async_op=True)
    assert_close(ShardTensor.from_dtensor(moved).to_local().tolist(), whole.tolist())
    assert_close(ShardTensor.from_dtensor(torch.linalg.vector_norm(d)).full_tensor(), whole.norm())


@pytest.mark.mesh(3)
@pytest.mark.parametrize("op", ["sum", "avg"])
def test_pending_reductions_cross_both_ways(mesh, op):
    terms, rank = randn(3, 4), dist.get_rank()
    want = terms.sum(0) if op == "sum" else terms.mean(0)
    (gradient,) = torch.autograd.grad(want.square().sum(), terms)
    for convert in (ShardTensor.to_dtensor, lambda x: ShardTensor.from_dtensor(x.to_dtensor())):
        own = terms[rank].detach().requires_grad_()
        y = convert(ShardTensor.from_local(own, mesh, [Partial(op)]))
        assert y.placements == (Partial(op),)
        assert_close(y.full_tensor(), want)
        y.full_tensor().square().sum().backward()
        assert_close(own.grad, gradient[rank])


@pytest.mark.mesh(2)
def test_a_dtensor_operand_is_told_how_to_convert(mesh):
    whole = torch.randn(4, 4)
    x, d = split(whole, mesh, 0), distribute_tensor(whole, mesh, [Shard(0)])
    uses = [torch.add, torch.matmul, F.linear, F.mse_loss, torch.Tensor.mul_, torch.Tensor.copy_, torch.Tensor.__eq__]
    uses += [lambda a, b: torch.cat([a, b]), lambda a, b: a.__setitem__(slice(None), b)]
    uses += [lambda a, b: torch.add(a, a, out=b), lambda a, b: torch._foreach_add_([a], [b])]
    for use in uses:
        for operands in ((x, d), (d, x)):
            with pytest.raises(ShardError, match=r"from_dtensor\(d\) or x.to_dtensor\(\)"):
                use(*operands)
    with pytest.raises(ShardError, match="from_dtensor"):
        ShardTensor.from_local(d, mesh, [Shard(0)])
    with pytest.raises(ShardError, match="takes a DTensor"):
        ShardTensor.from_dtensor(whole)


@pytest.mark.mesh(3, (2, 2))
def test_rebalance_evens_every_split_out(mesh):
    whole = randn(2, 7, 5)
    cases = {(1,): [(3, 2, 2)], (0,): [(1, 1, 0)], (1, 1): [(2, 2, 2, 1)] * 2, (1, 2): [(4, 3), (3, 2)]}
    for dims, sizes in cases.items():
        if len(dims) == mesh.ndim:
            x = split(whole, mesh, dims, "empty")
            y = check(torch.clone, [whole], [x], run=ShardTensor.rebalance)
            assert [y.piece_sizes(axis) for axis in range(mesh.ndim)] == sizes
            assert y.rebalance() is y
    x = split(whole, mesh, 1, "empty")
    y = check(torch.flatten, [whole], [x], run=lambda x: x.flatten().rebalance())
    assert y.to_local().numel() < x.flatten().to_local().numel() or dist.get_rank() < mesh.size() - 1


@pytest.mark.mesh(2)
def test_rebalance_compiles_for_any_length(mesh):
    run = torch.compile(lambda x: x.rebalance().sin(), backend="aot_eager", fullgraph=True)
    for length, kind in ((9, "ragged"), (12, "ragged"), (6, "chunk"), (5, "empty")):
        whole = randn(length, 2)
        y = check(torch.sin, [whole], [split(whole, mesh, 0, kind)], run=run)
        assert y.piece_sizes() == ((length + 1) // 2, length // 2)


@pytest.mark.slow
@pytest.mark.mesh(2)
def test_conversions_compile(mesh):
    run = torch.compile(lambda x: ShardTensor.from_dtensor(x.to_dtensor().sin()) * 2, backend="aot_eager")
    whole = randn(9, 2)
    check(lambda x: x.sin() * 2, [whole], [split(whole, mesh, 0)], run=run)


def added_in_place(a, b):
    a *= b.sum(0, keepdim=True).expand_as(a)
    return a


def written_to_a_slice(a, b):
    a[1:3] = b[2:4]
    return a


ACROSS = {
    "elementwise": lambda a, b: a * b,
    "product": lambda a, b: a @ b.T,
    "contraction": lambda a, b: a.T @ b,
    "joined": lambda a, b: torch.cat([a, b]),
    "transposed": lambda a, b: a.T + b.T,
    "convolution": lambda a, b: F.conv1d(a.T[None], b[:, :, None].expand(5, 4, 3), padding=1),
    "attention": lambda a, b: F.scaled_dot_product_attention(a[None, None], b[None, None], b[None, None]),
    "distances": torch.cdist,
    "lookup": lambda a, b: b[(a[:, 0] > 0).long()],
    "norm": lambda a, b: F.layer_norm(a, (4,), b[0], b[1]),
    "loss": lambda a, b: F.cross_entropy(a, b.softmax(1)),
    "in place": added_in_place,
    "slice": written_to_a_slice,
}


@pytest.mark.mesh((2, 2))
@pytest.mark.filterwarnings("ignore::shardwise.GatherWarning")
@pytest.mark.parametrize("name", ACROSS)
def test_operands_on_different_submeshes(mesh, name):
    a, b = randn(5, 4), randn(5, 4)
    for first, second in (("x", "y"), ("y", "x")):
        for dim, kind in ((0, "ragged"), (1, "empty")):
            check(ACROSS[name], [a, b], [split(a, mesh[first], 0, kind), split(b, mesh[second], dim)])
    check(ACROSS[name], [a, b], [split(a, mesh["y"], 0), split(b, mesh, (0, 1), "empty")])
    check(ACROSS[name], [a, b], [split(a, mesh, (1, 0)), split(b, mesh["y"], 0, "empty")])


@pytest.mark.mesh((2, 2), (2, 1, 2))
def test_results_span_both_submeshes_and_gradients_stay_on_their_own(mesh):
    rows, columns = mesh["x"], mesh[mesh.mesh_dim_names[-1]]
    x, w = split(randn(5, 3), rows, 0), split(randn(4, 3), columns, 0, "empty")
    with traffic() as seen:
        y = F.linear(x, w)
    assert (y.placements, y.device_mesh.shape, seen.count) == ((Shard(0), Shard(1)), (2, 2), 0)
    y.sum().backward()
    assert (x.grad.device_mesh, w.grad.device_mesh) == (rows, columns)
    assert (x.grad.piece_sizes(), w.grad.piece_sizes()) == (x.piece_sizes(), w.piece_sizes())
    back = y.redistribute(placements=[Shard(0), Replicate()]).redistribute(rows)
    assert_close((back.placements == (Shard(0),), full(back)), (True, full(y)))
    with pytest.raises(ShardError, match="Replicate"):
        y.redistribute(rows)
    with pytest.raises(ShardError, match="sub-meshes"):
        x + split(randn(5, 3), DeviceMesh(mesh.device_type, [0, 1, 2, 3]), 0)
    assert isinstance(back.to_dtensor(), DTensor)
