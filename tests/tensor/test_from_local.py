"""Into and out of a ShardTensor in eager mode, with good and bad input."""

from itertools import accumulate, product

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.testing import assert_close

import shardwise
from shardwise import ShardError, ShardTensor
from tests.compare import KINDS, sizes_for, split
from tests.traffic import on_all_ranks, traffic

from_local = ShardTensor.from_local


@pytest.mark.mesh(2, 3, (2, 2))
def test_every_way_to_give_sizes(mesh):
    rank, placements = dist.get_rank(), [Shard(-1)] * mesh.ndim
    for length, kind in product((8, 1, 0), ("ragged", "empty", "last")):
        whole, sizes = torch.randn(2, length), sizes_for(length, mesh.size(), kind)
        local = whole.split(sizes, 1)[rank]
        for given, shape in product(("infer", sizes, {"x": sizes}, {0: [(2, n) for n in sizes]}), (None, whole.shape)):
            with traffic() as seen:
                x = from_local(local, mesh, placements, given, shape)
                assert f"shape={(2, length)}" in repr(x) and str(tuple(sizes)) in f"{x}"
                assert (x.shape, x.placements, x.device_mesh) == (whole.shape, (Shard(1),) * mesh.ndim, mesh)
                assert {x.piece_sizes(axis) for axis in range(mesh.ndim)} == {tuple(sizes)}
                assert x.piece_offsets("x") == tuple(accumulate(sizes[:-1], initial=0))
                assert torch.equal(x.to_local(), local)
            assert seen.count == (given == "infer")
        assert torch.equal(x.full_tensor(), whole)


@pytest.mark.mesh(3, (2, 2))
def test_chunk_means_torch_chunk_and_does_not_communicate(mesh):
    for length, dims in product(range(7), product((0, 1, None), repeat=mesh.ndim)):
        local = whole = torch.randn(length, 5)
        for axis, (dim, at) in enumerate(zip(dims, mesh.get_coordinate(), strict=True)):
            if dim is not None:
                local = [*local.chunk(mesh.size(axis), dim), *[local.narrow(dim, 0, 0)] * 2][at]
        with traffic() as seen:
            x = from_local(local, mesh, [Replicate() if d is None else Shard(d) for d in dims], "chunk", whole.shape)
        assert seen.count == 0
        assert torch.equal(x.full_tensor(), whole)


@pytest.mark.mesh(2, 3, (2, 2))
def test_first_and_second_derivatives_with_any_strides(mesh):
    views = [lambda t: t, lambda t: t.T.contiguous().T, lambda t: t[:, ::2], lambda t: t[:, :1].expand(-1, 3)]
    for kind, view in product(KINDS, views):
        whole, sizes = torch.randn(7, 4, dtype=torch.float64), sizes_for(7, mesh.size(), kind)
        found = []
        for leaf in (whole, whole.split(sizes)[dist.get_rank()].clone()):
            y = view(leaf.requires_grad_())
            if leaf is not whole:
                x = from_local(y, mesh, [Shard(0)] * mesh.ndim)
                y = from_local(x.to_local().sin(), mesh, x.placements).full_tensor()
            else:
                y = y.sin()
            (first,) = torch.autograd.grad(y.square().sum(0).square().sum(), leaf, create_graph=True)
            found.append((first, *torch.autograd.grad(first.square().sum(), leaf)))
        assert_close(found[1], tuple(g.split(sizes)[dist.get_rank()] for g in found[0]))


@pytest.mark.mesh(3, (2, 2))
def test_partial_values_and_gradients(mesh):
    for op, reduce in {"sum": torch.sum, "avg": torch.mean, "min": torch.amin, "max": torch.amax}.items():
        terms = torch.randint(1, 4, (mesh.size(), 4, 3)).double().requires_grad_()  # with ties
        local = terms[dist.get_rank()].detach().requires_grad_()
        found = []
        x = from_local(local, mesh, [Partial(op)] * mesh.ndim, global_shape=(4, 3))
        for leaf, y in ((terms, reduce(terms, 0)), (local, x.full_tensor())):
            (first,) = torch.autograd.grad(y.pow(3).sum(), leaf, create_graph=True)
            found.append((y, first, *torch.autograd.grad(first.square().sum(), leaf)))
        y, first, second = found[0]
        assert_close(found[1], (y, first[dist.get_rank()], second[dist.get_rank()]))
        if op in ("sum", "avg"):
            assert_close(
                torch.autograd.grad(from_local(local, mesh, x.placements).to_local().sum(), local)[0], local**0
            )


@pytest.mark.mesh(3, (2, 2))
def test_grad_placements(mesh):
    whole, scale, count = torch.randn(5, 2, requires_grad=True), dist.get_rank() + 1, mesh.size()
    total = count * (count + 1) / 2
    for dim, method in ((0, "full_tensor"), (None, "full_tensor"), (None, "to_local")):
        for placement, factor, expected in (
            (Replicate(), 2, 2),
            (Partial(), scale, total),
            (Partial("avg"), scale, total / count),
        ):
            x = split(whole, mesh, dim)
            (getattr(x, method)(grad_placements=[placement] * mesh.ndim) * factor).sum().backward()
            assert_close(x.grad.full_tensor(), torch.full_like(whole, expected))
    x = split(whole, mesh, [0] + [None] * (mesh.ndim - 1))
    x.to_local(grad_placements=[Shard(0)] + [Partial()] * (mesh.ndim - 1)).sum().backward()
    assert_close(x.grad.full_tensor(), torch.full_like(whole, count / mesh.size(0)))


@pytest.mark.mesh(2, (2, 2))
def test_full_and_redistribute_take_plain_and_split_tensors(mesh):
    whole, placements = torch.randn(5, 3, requires_grad=True), [Shard(1)] * mesh.ndim
    assert shardwise.full(whole) is whole
    assert shardwise.redistribute(whole, placements=placements) is whole
    with traffic() as seen:
        x = shardwise.redistribute(whole, mesh, placements)
    assert (type(x), seen.count) == (ShardTensor, 0)
    y = shardwise.full(shardwise.redistribute(x, placements=[Shard(0)] * mesh.ndim))
    assert type(y) is torch.Tensor and torch.equal(y, whole)
    y.square().sum().backward()
    assert type(whole.grad) is torch.Tensor
    assert_close(whole.grad, 2 * whole)
    x.detach().zero_()
    assert whole.all()


def shared_refusal(call):
    with pytest.raises(ShardError) as caught:
        call()
    assert len(set(on_all_ranks(str(caught.value)))) == 1
    return str(caught.value)


@pytest.mark.mesh(2, 3, (2, 2))
def test_one_bad_piece_is_the_same_error_on_every_rank(mesh):
    good = {"local": torch.ones(2, 3), "placements": [Shard(0)] * mesh.ndim}
    cases = [
        ({"local": torch.ones(2, 3, dtype=torch.float64)}, "rank 1: (2, 3) torch.float64", "one dtype"),
        ({"local": torch.ones(2, 3, requires_grad=True)}, "rank 1: (2, 3) requires_grad=True", "alike"),
        ({"local": torch.ones(0)}, "rank 1: (0,)", "same number of dims"),
        ({"local": torch.ones(())}, "rank 1: ()", "same number of dims"),
        ({"local": torch.ones(2, 4)}, "rank 1: (2, 4)", "Only dim 0"),
        ({"placements": [Shard(1)] * mesh.ndim}, "Shard(dim=1)", "same arguments"),
        ({"placements": [Shard(2)] * mesh.ndim}, "On rank 1", "from -2 to 1"),
        ({"placements": []}, "On rank 1", "one per mesh dim"),
        ({"global_shape": (2 * mesh.size(), 3)}, "global_shape", "same arguments"),
        ({"global_shape": (-1, 3)}, "On rank 1", "negative"),
    ]
    for change, *phrases in cases:
        arguments = good | change if dist.get_rank() == 1 else good
        message = shared_refusal(lambda arguments=arguments: from_local(device_mesh=mesh, **arguments))
        assert all(phrase in message for phrase in ("rank 0: (2, 3)", *phrases)), message
    assert from_local(device_mesh=mesh, **good).full_tensor().shape == (2 * mesh.size(), 3)


@pytest.mark.mesh((2, 2))
def test_pieces_must_form_a_grid(mesh):
    local = torch.ones(2 + (dist.get_rank() == 3), 3)
    for placements, fix in (
        ([Shard(0), Shard(1)], "grid"),
        ([Shard(0), Replicate()], "grid"),
        ([Partial()] * 2, "same"),
    ):
        message = shared_refusal(lambda placements=placements: from_local(local, mesh, placements))
        assert "rank 3: (3, 3)" in message and fix in message


@pytest.mark.mesh(2)
def test_bad_arguments_name_the_fix(mesh):
    local = torch.ones(2, 3)
    x = from_local(local, mesh, [Shard(0)])
    cases = [
        (lambda: from_local(local, mesh, [Shard(0)] * 2), "1 placement"),
        (lambda: from_local(local, mesh, Shard(0), "chunk", (4, 3)), "1 placement"),
        (lambda: from_local(local, mesh, [Shard(-3)]), "from -2 to 1"),
        (lambda: from_local(local, mesh, [0]), "Use Shard(dim)"),
        (lambda: from_local(local, mesh, [Partial("product")]), "sum, avg, min, max"),
        (lambda: from_local(local.long(), mesh, [Partial("avg")]), "floating"),
        (lambda: from_local(local, mesh, [Shard(0)], "chunk"), "Pass global_shape"),
        (lambda: from_local(local, mesh, [Shard(0)], "even"), '"infer"'),
        (lambda: from_local(local, mesh, [Shard(0)], None), '"infer"'),
        (lambda: from_local(local, mesh, [Shard(0)], [2]), "each of the 2 ranks"),
        (lambda: from_local(local, mesh, [Shard(0)], [2, 2], (5, 3)), "add up to 4"),
        (lambda: from_local(local, mesh, [Shard(0)], {"z": [2, 2]}), "no dim 'z'"),
        (lambda: from_local(local, mesh, [Shard(0)], global_shape=(5, 3)), "add up to (4, 3)"),
        (lambda: from_local(local, mesh, [Shard(0)], global_shape=()), "as many dims"),
        (lambda: from_local(local, None, [Shard(0)]), "init_device_mesh"),
        (lambda: from_local(x, mesh, [Shard(0)]), "plain"),
        (lambda: from_local([1.0], mesh, [Shard(0)]), "plain"),
        (lambda: from_local(local.to_sparse(), mesh, [Shard(0)]), "dense"),
        (lambda: x.redistribute(placements=[Shard(2)]), "from -2 to 1"),
        (lambda: x.redistribute(placements=[]), "1 placement"),
        (lambda: x.redistribute([Shard(1)]), "DeviceMesh"),
        (lambda: x.redistribute(sizes=[1, 1]), "add up to 2"),
        (lambda: x.redistribute(sizes=[5, -1]), "negative"),
        (lambda: x.to_local(grad_placements=[Partial()]), "grad_placements"),
        (lambda: x.piece_sizes(1), "no dim 1"),
    ]
    for call, phrase in cases:
        assert phrase in shared_refusal(call)
    assert x.full_tensor().shape == (4, 3)


@pytest.mark.mesh(2)
@pytest.mark.diverges
def test_a_piece_that_contradicts_its_chunk_raises_on_its_own_rank(mesh):
    with traffic() as seen:
        if dist.get_rank() == 1:
            with pytest.raises(ShardError, match=r"rank 1 .* \(3, 2\).* \(5, 2\).* \(2, 2\).*infer"):
                from_local(torch.ones(3, 2), mesh, [Shard(0)], "chunk", (5, 2))
        else:
            assert from_local(torch.ones(3, 2), mesh, [Shard(0)], "chunk", (5, 2)).shape == (5, 2)
    assert seen.count == 0
