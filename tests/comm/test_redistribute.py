"""`redistribute` in eager mode, against one process."""

import math
import os
import random
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.testing import assert_close

import shardwise
from shardwise import ShardError, ShardTensor
from shardwise.testing._pool import RankError, RankPool
from tests.compare import KINDS, sizes_for, split
from tests.helpers.ranks import rank_mesh
from tests.traffic import TRANSPORTS, in_turn, leaked, traffic, transport

PLACEMENTS = [Replicate(), Shard(0), Shard(1), Partial(), Partial("avg"), Partial("max")]


def layouts(mesh, options=PLACEMENTS):
    def kinds(placements):
        return {p.reduce_op.replace("avg", "sum") for p in placements if p.is_partial()}

    return [placements for placements in product(options, repeat=mesh.ndim) if len(kinds(placements)) < 2]


def placed(whole, mesh, placements, kind):
    """A ShardTensor with the value `whole`, whose terms differ between ranks."""
    pieces = split(whole.detach(), mesh, [p.dim if p.is_shard() else None for p in placements], kind)
    local = pieces.to_local()
    for axis, (p, at) in enumerate(zip(placements, mesh.get_coordinate(), strict=True)):
        if p.is_partial():
            spread = 2 * at - (mesh.size(axis) - 1)
            local = {"sum": local * (at == 0) + spread, "avg": local + spread, "max": local - at}[p.reduce_op]
    return ShardTensor.from_local(local, mesh, placements)


def own_piece(whole, x):
    mesh = x.device_mesh
    for dim in {p.dim for p in x.placements if p.is_shard()}:
        axes = [axis for axis, p in enumerate(x.placements) if p.is_shard(dim)]
        index = 0
        for axis in axes:
            index = index * mesh.size(axis) + mesh.get_coordinate()[axis]
        whole = whole.split(x.piece_sizes(axes[0]), dim)[index]
    return whole


def check_pairs(mesh, limit=None):
    rng = random.Random(0)
    pairs = list(product(layouts(mesh), repeat=2))
    for source, target in rng.sample(pairs, min(limit or len(pairs), len(pairs))):
        shape = rng.choice([(5, 7), (7, 4, 2), (1, 3), (6, 2, 1), (0, 3)])
        kind, way, async_op = rng.choice([*KINDS, "last"]), rng.choice(TRANSPORTS), rng.random() < 0.5
        case = f"{source} to {target}, {shape}, {kind}, {way}, {async_op}"
        whole, weight = torch.randn(2, *shape, dtype=torch.float64)
        with transport(way):
            x = placed(whole, mesh, source, kind).requires_grad_()
            y = x.redistribute(placements=target, async_op=async_op)
            assert (y.placements, y.shape) == (target, shape), case
            if not any(p.is_partial() for p in target):
                assert torch.allclose(y.to_local(), own_piece(whole, y)), case
            full = y.full_tensor()
            assert torch.allclose(full, whole), case
            full.backward(weight)
            assert torch.allclose(x.grad.full_tensor(), weight), case


@pytest.mark.mesh(2, 3, (2, 2))
def test_every_pair_of_layouts(mesh):
    check_pairs(mesh, 120)


@pytest.mark.slow
@pytest.mark.mesh((2, 2), timeout=600)
def test_every_pair_of_layouts_exhaustively(mesh):
    check_pairs(mesh)


@pytest.mark.mesh((2, 2))
def test_sub_meshes_permuted_ranks_and_mesh_dims_of_one(mesh):
    others = [DeviceMesh(mesh.device_type, ranks) for ranks in ([2, 0, 3, 1], [[3, 1], [0, 2]], [[0, 1, 2, 3]])]
    for other in (mesh["x"], mesh["y"], *others, rank_mesh((4, 1))["y"]):
        check_pairs(other, 20)


@pytest.mark.slow
@pytest.mark.mesh((2, 2, 2), timeout=600)
def test_three_axes_and_two_of_them(mesh):
    for other in (mesh, mesh["x", "z"], mesh["y", "z"]):
        check_pairs(other, 60)


@pytest.mark.mesh(3, (2, 2))
def test_layouts_made_by_flatten(mesh):
    whole, weight = torch.randn(3, 5, 4, requires_grad=True), torch.randn(15, 4)
    sources = [[1]] if mesh.ndim == 1 else [[1, 1], [0, 1], [1, 2]]
    targets = layouts(mesh, [Replicate(), Shard(0), Shard(1)])
    for i, (dims, target) in enumerate(product(sources, targets)):
        with transport(TRANSPORTS[i % 3]):
            x = split(whole, mesh, dims, KINDS[i // 3 % 3])
            y = x.flatten(0, 1).redistribute(placements=target)
            assert y.placements == target
            assert_close(y.to_local(), own_piece(whole.flatten(0, 1), y))
            y.full_tensor().backward(weight)
            assert_close(x.grad.full_tensor(), weight.view(3, 5, 4))


@pytest.mark.mesh(3)
def test_any_dtype_and_strides_move_exactly(mesh):
    dtypes = [torch.bfloat16, torch.float16, torch.bool, torch.int16, torch.uint16, torch.complex64]
    views = [
        lambda t: t,
        lambda t: t.transpose(0, 2).contiguous().transpose(0, 2),
        lambda t: t[:, :, ::2],
        lambda t: t[:, :1].expand(-1, 4, -1),
        lambda t: t.conj(),
        lambda t: t.conj().imag if t.is_complex() else t[:, 1:],
    ]
    for way, dtype, view in product(TRANSPORTS, [*dtypes, torch.float8_e4m3fn], views):
        whole = view(random_of(dtype))
        with transport(way):
            x = ShardTensor.from_local(whole.split([0, 1, 4])[dist.get_rank()], mesh, [Shard(0)], [0, 1, 4])
            y = x.redistribute(placements=[Shard(1)])
            assert y.dtype == whole.dtype
            assert y.to_local().tolist() == own_piece(whole, y).tolist(), (way, dtype)
            assert y.full_tensor().tolist() == whole.tolist(), (way, dtype)


def random_of(dtype):
    return torch.randn(5, 4, 3, dtype=dtype) if dtype.is_complex else torch.randint(0, 5, (5, 4, 3)).to(dtype)


@pytest.mark.mesh(2, 3)
def test_reductions_in_any_dtype(mesh):
    dtypes = [torch.bfloat16, torch.float16, torch.float64, torch.bool, torch.int16, torch.int8, torch.complex64]
    ops = {"sum": torch.sum, "avg": torch.mean, "min": torch.amin, "max": torch.amax}
    for way, dtype, op in product(TRANSPORTS[:2], [*dtypes, torch.uint16, torch.float8_e4m3fn], ops):
        exact = not (dtype.is_floating_point or dtype.is_complex)
        if (op == "avg" and exact) or (op in ("min", "max") and dtype.is_complex):
            continue
        terms = torch.stack([random_of(dtype) for _ in range(mesh.size())])
        if dtype.is_floating_point:
            terms = terms.double() - 2
            terms[0, 0, 0, 0], terms[1, 1, 0, 0], terms[1, 2, 0, 0] = math.nan, -math.nan, -0.0
            terms = terms.to(dtype)
        wide = torch.complex128 if dtype.is_complex else torch.float64
        expected = ops[op](terms.to(wide), 0).to(dtype).to(wide)
        with transport(way):
            x = ShardTensor.from_local(terms[dist.get_rank()], mesh, [Partial(op)], "chunk")
            for result in (x.full_tensor(), x.redistribute(placements=[Shard(1)]).full_tensor()):
                assert result.dtype == dtype
                assert_close(result.to(wide), expected, equal_nan=True, atol=1e-5, rtol=0, msg=f"{way} {dtype} {op}")


@pytest.mark.mesh(2)
def test_large_pieces(mesh):
    whole = torch.randn(3, 1001, 700)
    x = split(whole, mesh, 1)
    for dim in (0, 2):
        with traffic() as seen:
            y = x.redistribute(placements=[Shard(dim)])
        assert seen.calls[-1] == "pairwise"
        assert torch.equal(y.to_local(), own_piece(whole, y))
        assert torch.equal(y.full_tensor(), whole)
    terms = ShardTensor.from_local(whole, mesh, [Partial()])
    assert torch.equal(terms.full_tensor(), 2 * whole)
    assert torch.equal(terms.redistribute(placements=[Shard(1)]).full_tensor(), 2 * whole)


@pytest.mark.mesh(2, 3, (2, 2))
def test_shard_to_shard_is_one_exchange_of_what_changes_hands(mesh):
    whole = torch.arange(7 * 9.0).view(7, 9)
    options = layouts(mesh, [Shard(0), Shard(1)])
    for way, source, target in product(TRANSPORTS, options, options):
        x = split(whole, mesh, [p.dim for p in source])
        with transport(way):
            x.redistribute(placements=target, sizes="chunk")  # a group's first pairwise call connects it
            with traffic() as seen:
                y = x.redistribute(placements=target, sizes="chunk")
        assert seen.count <= 1
        assert seen.sent == 4 * int((~torch.isin(x.to_local(), y.to_local())).sum())


@pytest.mark.mesh(3, (2, 2))
def test_sizes_restore_an_uneven_split_and_both_derivatives_follow(mesh):
    whole = torch.randn(7, 5, dtype=torch.float64, requires_grad=True)
    for kind in KINDS:
        x = split(whole, mesh, 0, kind)
        there = x.redistribute(placements=[Shard(1)] * mesh.ndim, sizes=sizes_for(5, mesh.size(), "last"))
        assert list(there.piece_sizes(0)) == sizes_for(5, mesh.size(), "last")
        back = there.redistribute(placements=x.placements, sizes=x.piece_sizes())
        assert torch.equal(back.to_local(), x.to_local())
        (first,) = torch.autograd.grad(back.full_tensor().pow(3).sum(), x, create_graph=True)
        (second,) = torch.autograd.grad(first.full_tensor().square().sum(), x)
        assert_close((first.full_tensor(), second.full_tensor()), (3 * whole**2, 36 * whole**3))


@pytest.mark.oldest_torch
@pytest.mark.mesh(2, (2, 2))
def test_async_returns_before_the_peers_come_and_ignores_later_writes(mesh, tmp_path):
    whole, weight = torch.randn(2, 5, 6)
    rest = mesh.ndim - 1
    pairs = [
        ([Shard(0)] * mesh.ndim, [Shard(1)] * mesh.ndim),
        ([Shard(0)] * mesh.ndim, [Replicate()] * mesh.ndim),
        ([Partial()] * mesh.ndim, [Shard(1)] * mesh.ndim),
        ([Partial()] + [Shard(0)] * rest, [Replicate()] + [Shard(1)] * rest),
        ([Shard(0)] * mesh.ndim, [Partial("avg")] * mesh.ndim),
    ]
    for i, (way, (source, target)) in enumerate(product(TRANSPORTS, pairs)):
        leaf = placed(whole, mesh, source, "ragged").requires_grad_()

        def start(leaf=leaf, target=target):
            y = leaf.redistribute(placements=target, async_op=True)
            local = y.to_local()
            assert local.requires_grad and y.shape == whole.shape and repr(y)
            return y, local

        def start_and_overwrite(leaf=leaf, start=start):
            results = start()
            leaf.detach().to_local().fill_(math.nan)
            return results

        with transport(way):
            start()[1].tolist()  # a group's first pairwise call connects it
            y, local = in_turn(tmp_path / str(i), start_and_overwrite)
            assert_close(local, own_piece(whole, y))
            y.full_tensor().backward(weight)
            assert_close(leaf.grad.full_tensor(), weight)


@pytest.mark.mesh(2)
def test_the_piece_of_a_pending_result_has_its_gradient_and_shares_its_memory(mesh):
    whole = torch.randn(5, 6, requires_grad=True)
    x = split(whole, mesh, 0)
    x.redistribute(placements=[Shard(1)], async_op=True).to_local().square().sum().backward()
    assert_close(x.grad.full_tensor(), 2 * whole)
    y = x.detach().redistribute(placements=[Shard(1)], async_op=True)
    y.to_local().add_(1)
    assert_close(y.full_tensor(), whole + 1)


@pytest.mark.mesh(2)
def test_dropped_results_leak_nothing(mesh):
    x = split(torch.randn(5, 6, requires_grad=True), mesh, 0)

    def drop():
        for way, async_op, target in product(TRANSPORTS, (False, True), (Shard(1), Replicate())):
            with transport(way):
                x.redistribute(placements=[target], async_op=async_op).to_local()

    assert leaked(drop) == 0


def outlive_a_peer(way, async_op):
    mesh = rank_mesh(2)
    x, terms = split(torch.randn(4, 4), mesh, 0), ShardTensor.from_local(torch.ones(4), mesh, [Partial()])
    calls = [
        lambda: x.redistribute(placements=[Shard(1)], async_op=async_op).to_local().tolist(),
        terms.full_tensor,
        lambda: ShardTensor.from_local(torch.ones(2), mesh, [Shard(0)]),
        lambda: shardwise.collectives.all_to_all(torch.ones(2), mesh).tolist(),
    ]
    with transport(way):
        calls[0]()
        dist.barrier()
        if dist.get_rank() == 1:
            os._exit(1)
        for call in calls:
            with pytest.raises(ShardError, match="a peer has exited"):
                call()


@pytest.mark.parametrize(("way", "async_op"), [("packed", True), ("runs", False)])
def test_a_lost_rank_is_an_error_on_the_others(way, async_op):
    with RankPool(2, device_type="cpu", grace=30) as pool, pytest.raises(RankError) as caught:
        pool.run(outlive_a_peer, way, async_op)
    assert [report.outcome for report in caught.value.reports] == ["returned", "crashed"], str(caught.value)
