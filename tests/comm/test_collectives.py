"""`shardwise.collectives`, against a model that holds every rank's tensor in one process."""

import copy
import io
import math
import pickle
from itertools import product

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close

from shardwise import ShardError, ShardTensor
from shardwise import collectives as C
from tests.compare import sizes_for
from tests.traffic import TRANSPORTS, in_turn, leaked, on_all_ranks, transport

REDUCE = {"sum": torch.sum, "avg": torch.mean, "min": torch.amin, "max": torch.amax}


def cases(n, me):
    """Each rank's input shape, the call, and the model: a function from all inputs to all results."""
    same, rows = [(2 * n, 3)] * n, sizes_for(5, n, "empty")
    ragged, ring = [(k, 3) for k in rows], [(i + 1) % n for i in range(n)]
    table = [[(2 * i + j) % 3 for j in range(n)] for i in range(n)]
    column, sending = [row[me] for row in table], [(sum(row), 2) for row in table]

    def swap(xs, table):
        return [torch.cat([x.split(row)[j] for x, row in zip(xs, table)]) for j in range(n)]

    def reduced(xs, op):
        return REDUCE[op](torch.stack(xs), 0)

    def rotated(xs):
        return xs[-1:] + xs[:-1]

    def scattered(xs, op, kind):
        return reduced(xs, op).split(sizes_for(3, n, kind), 1)

    known = [
        *((same, lambda x, g, op=op: C.all_reduce(x, op, g), lambda xs, op=op: [reduced(xs, op)] * n) for op in REDUCE),
        ([()] * n, lambda x, g: C.all_reduce(x, "sum", g), lambda xs: [sum(xs)] * n),
        (same, lambda x, g: C.all_gather(x, -1, g, sizes="equal"), lambda xs: [torch.cat(xs, 1)] * n),
        (ragged, lambda x, g: C.all_gather(x, 0, g, sizes=rows), lambda xs: [torch.cat(xs)] * n),
        (same, lambda x, g: C.reduce_scatter(x, "avg", 1, g), lambda xs: scattered(xs, "avg", "chunk")),
        (
            same,
            lambda x, g: C.reduce_scatter(x, "max", -1, g, sizes=sizes_for(3, n, "empty")),
            lambda xs: scattered(xs, "max", "empty"),
        ),
        (same, C.all_to_all, lambda xs: swap(xs, [[2] * n] * n)),
        (sending, lambda x, g: C.all_to_all(x, g, send_sizes=table[me], recv_sizes=column), lambda xs: swap(xs, table)),
        (same, lambda x, g: C.broadcast(x, n - 1, g), lambda xs: [xs[-1]] * n),
        ([()] * n, lambda x, g: C.broadcast(x, 0, g), lambda xs: [xs[0]] * n),
        (ragged, lambda x, g: C.permute(x, ring, g, sizes=rows), rotated),
        ([()] * n, lambda x, g: C.permute(x, ring, g, sizes="equal"), rotated),
    ]
    inferred = [
        (ragged, lambda x, g: C.all_gather(x, 0, g), lambda xs: [torch.cat(xs)] * n),
        (sending, lambda x, g: C.all_to_all(x, g, send_sizes=table[me]), lambda xs: swap(xs, table)),
        (ragged, lambda x, g: C.permute(x, ring, g), rotated),
        ([()] * n, lambda x, g: C.permute(x, ring, g), rotated),
    ]
    return known, inferred


def derivatives(results, leaves, ranks):
    loss = sum((i + 1) * y.pow(3).sum() for i, y in zip(ranks, results, strict=True))
    first = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
    second = torch.autograd.grad(sum(g.square().sum() for g in first), leaves, materialize_grads=True)
    return list(zip(results, first, second, strict=True))


def check_all(group, ranks):
    n, me = len(ranks), ranks.index(dist.get_rank())
    known, inferred = cases(n, me)
    for i, (shapes, call, model) in enumerate(known + inferred):
        xs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
        expected = derivatives(model(xs), xs, range(n))[me]
        assert_close(derivatives([call(xs[me], group)], [xs[me]], [me])[0], expected, msg=lambda m, i=i: f"{i}: {m}")


@pytest.mark.mesh(2, 3)
def test_values_and_two_derivatives(mesh):
    for way in TRANSPORTS:
        with transport(way):
            check_all(mesh, list(range(mesh.size())))


@pytest.mark.mesh((2, 2))
def test_every_form_of_group(mesh):
    column, row = (dist.get_process_group_ranks(mesh.get_group(axis)) for axis in range(2))
    order = [2, 0, 3, 1]
    for group, ranks in (
        (mesh, [0, 1, 2, 3]),
        ((mesh, 0), column),
        ((mesh, "y"), row),
        (mesh["y"], row),
        (mesh.get_group(0), column),
        (row[::-1], row[::-1]),
        (DeviceMesh(mesh.device_type, order), order),
    ):
        check_all(group, ranks)


@pytest.mark.mesh(2)
def test_calls_return_before_the_peer_comes_and_ignore_later_writes(mesh, tmp_path):
    me = dist.get_rank()
    for i, (way, (shapes, call, model)) in enumerate(product(TRANSPORTS, cases(2, me)[0])):
        xs = [torch.randn(shape) for shape in shapes]

        def start(x=xs[me], call=call):
            x = x.clone().requires_grad_()
            y = call(x, mesh)
            assert y.requires_grad
            x.detach().fill_(math.nan)
            return y

        with transport(way):
            start().tolist()  # a group's first pairwise call connects it
            assert_close(in_turn(tmp_path / str(i), start), model(xs)[me])


def saved(y):
    buffer = io.BytesIO()
    torch.save(y, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()))


def reduced_by_torch(y):
    dist.all_reduce(y)
    return y


def gathered_by_torch(y):
    parts = [torch.empty(2, 3) for _ in range(2)]
    dist.all_gather(parts, y)
    return parts


def swapped_by_torch(y):
    got = torch.empty(2, 3)
    for work in dist.batch_isend_irecv(
        [dist.P2POp(f, t, 1 - dist.get_rank()) for f, t in ((dist.isend, y), (dist.irecv, got))]
    ):
        work.wait()
    return got


def as_gradient(y):
    leaf = torch.ones(2, 3, requires_grad=True)
    leaf.backward(y)
    return leaf.grad


def as_parameter(y):
    weight = torch.nn.Parameter(y)
    weight.square().sum().backward()
    torch.optim.SGD([weight], 0.1).step()
    return weight.detach()


def as_grad(y):
    weight = torch.nn.Parameter(torch.ones(2, 3))
    weight.grad = y
    weight.sum().backward()
    torch.nn.utils.clip_grad_norm_([weight], 1.0, foreach=True)
    torch.optim.Adam([weight], fused=True).step()
    return weight, weight.grad


def meets_a_split(mesh):
    def use(y):
        x = ShardTensor.from_local(torch.ones(1, 3), mesh, [Shard(0)])
        return x.add_(y).full_tensor(), torch.nn.functional.linear(x, y).full_tensor()

    return use


def as_data(y):
    weight = torch.nn.Parameter(torch.zeros(2, 3))
    weight.data = y
    return weight + 1


@pytest.mark.oldest_torch
@pytest.mark.mesh(2)
def test_any_first_use_waits(mesh):
    uses = {
        "tolist": lambda y: y.tolist(),
        "numpy": lambda y: y.cpu().numpy().tolist(),
        "array": lambda y: np.asarray(y.cpu()).tolist(),
        "casts": lambda y: (y.double(), y.to(torch.int32), y.type(torch.float16)),
        "scalars": lambda y: (float(y[1, 1]), y.sum().item(), bool(y.any())),
        "print": lambda y: (str(y), f"{y}"),
        "iterate": list,
        "write": lambda y: (y.add_(1), y),
        "set": lambda y: (y.__setitem__(0, 5), y)[1],
        "write a view": lambda y: (y.view(-1)[2:].zero_(), y.T, y),
        "write detached": lambda y: (y.detach().mul_(2), y.data.add_(1), y)[2],
        "reshape in place": lambda y: (y.unsqueeze_(0).shape, y.transpose_(1, 2).stride(), y.tolist(), y + 1),
        "out": lambda y: (torch.add(torch.ones(2, 3), 1, out=y), y),
        "foreach": lambda y: (torch._foreach_mul_([y], 2), y)[1],
        "cat": lambda y: torch.cat([y, y]),
        "index": lambda y: torch.arange(20)[y.long()],
        "construct": lambda y: (torch.as_tensor(y), torch.asarray(y, copy=True), y.new_tensor([1.0])),
        "dlpack": torch.from_dlpack,
        "pickle": lambda y: pickle.loads(pickle.dumps(y)),
        "save": saved,
        "copy": lambda y: (copy.copy(y), copy.deepcopy(y)),
        "torch all_reduce": reduced_by_torch,
        "torch all_gather": gathered_by_torch,
        "torch send": swapped_by_torch,
        "collective": lambda y: C.all_gather(C.broadcast(C.all_to_all(y, mesh), 0, mesh), 0, mesh),
        "from_local": lambda y: (ShardTensor.from_local(y, mesh, [Shard(0)]) + 1).full_tensor(),
        "operand": lambda y: (ShardTensor.from_local(torch.ones(2, 3), mesh, [Replicate()]) * y).full_tensor(),
        "first operand": lambda y: (y * ShardTensor.from_local(torch.ones(1, 3), mesh, [Shard(0)])).full_tensor(),
        "gradient": as_gradient,
        "parameter": as_parameter,
        "data": as_data,
        "grad": as_grad,
        "copy from": lambda y: (torch.zeros(2, 3).copy_(y), torch.zeros(0).set_(y)),
        "inference": lambda y: torch.inference_mode()(lambda: (y + 1, y.view(-1), y.detach()))(),
        "resize": lambda y: (y.resize_(4).tolist(), y.shape),
        "resizing out": lambda y: (torch.ones(4, out=y.resize_(0)).shape, y.shape, y + 1),
        "metadata": lambda y: (y.nbytes, y.is_contiguous(), y.untyped_storage().nbytes(), torch.equal(y, y)),
        "meets a split": meets_a_split(mesh),
        "new data": lambda y: (setattr(y, "data", torch.ones(4).double()), y + 1, y.tolist()),
    }
    x, failures = torch.arange(6.0).view(2, 3), {}
    for name, use in uses.items():
        try:
            found, expected = use(C.all_reduce(x, "sum", mesh)), use(2 * x)
            assert repr(found) == repr(expected)
        except Exception as error:
            failures[name] = repr(error)
    assert not failures, "\n".join(map(str, failures.items()))


@pytest.mark.mesh(2)
def test_writes_to_a_result_are_differentiated_and_checked(mesh):
    x = torch.ones(2, 3, requires_grad=True)
    y = C.all_reduce(x, "sum", mesh)
    y.mul_(2)
    y[0].mul_(3)
    y.sum().backward()
    assert x.grad.tolist() == [[12] * 3, [4] * 3]
    x.grad, y = None, C.all_reduce(x, "sum", mesh)
    torch.zeros(2, 3).data = y
    y.t_().sum().backward()
    assert x.grad.tolist() == [[2] * 3] * 2
    with torch.inference_mode():
        y = C.all_reduce(x, "sum", mesh)
        y[0].add_(1)
    assert y.tolist() == [[3] * 3, [2] * 3]
    for write in (lambda y: y.add_(1), lambda y: y[0].add_(1), lambda y: y.detach().add_(1)):
        y = C.all_reduce(x, "sum", mesh)
        loss = y.square().sum()
        write(y)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.mesh(2)
def test_dropped_results_leak_nothing(mesh):
    def drop():
        for way, (shapes, call, _) in product(TRANSPORTS[:2], cases(2, dist.get_rank())[0]):
            with transport(way):
                call(torch.ones(shapes[dist.get_rank()], requires_grad=True), mesh)

    assert leaked(drop, 3) == 0


@pytest.mark.mesh(2)
def test_bad_arguments_name_the_fix(mesh):
    x, me = torch.ones(3, 2), dist.get_rank()
    for call, phrase in (
        (lambda: C.all_reduce(x, "mean", mesh), "sum, avg, min, max"),
        (lambda: C.all_reduce(x.long(), "avg", mesh), "floating"),
        (lambda: C.all_reduce(x, "sum", None), "A group is"),
        (lambda: C.all_reduce(x, "sum", [0, 5]), "new_group"),
        (lambda: C.all_reduce(x, "sum", (mesh, "z")), "no dim 'z'"),
        (lambda: C.all_reduce(ShardTensor.from_local(x, mesh, [Shard(0)]), "sum", mesh), "to_local"),
        (lambda: C.all_gather([1.0], 0, mesh), "plain tensor"),
        (lambda: C.permute(1.0, [1, 0], mesh), "plain tensor"),
        (lambda: C.all_gather(x, 2, mesh), "from -2 to 1"),
        (lambda: C.all_gather(x, 0, mesh, sizes=[1, 1]), "infer"),
        (lambda: C.all_gather(x, 0, mesh, sizes="chunk"), '"equal"'),
        (lambda: C.reduce_scatter(x, "sum", 0, mesh, sizes=[1, 1]), "add up"),
        (lambda: C.all_to_all(x, mesh), "Pass send_sizes"),
        (lambda: C.broadcast(x, 2, mesh), "from 0 to 1"),
        (lambda: C.permute(x, [0, 0], mesh), "once"),
        (lambda: C.permute(x, 1, mesh), "destinations"),
    ):
        with pytest.raises(ShardError, match=phrase):
            call()
    for call, phrase in (
        (lambda: C.all_gather(torch.ones(3, 2 + me), 0, mesh), "Only dim 0"),
        (lambda: C.all_gather(x, me, mesh), "same arguments"),
        (lambda: C.all_to_all(torch.ones(3, 2 + me), mesh, send_sizes=[1, 2 + me]), "On rank 1"),
        (lambda: C.all_to_all(x, mesh, send_sizes=[1, 2] + [0] * me), "On rank 1"),
    ):
        with pytest.raises(ShardError, match=phrase) as caught:
            call()
        assert len(set(on_all_ranks(str(caught.value)))) == 1
    assert C.all_reduce(x, "sum", mesh).tolist() == (2 * x).tolist()


@pytest.mark.mesh((2, 2), timeout=300)
@pytest.mark.slow
def test_compiled_with_every_form_of_group(mesh):
    def all_six(x, ranks, group):
        y = C.all_reduce(x, "sum", mesh).sin()
        y = C.all_gather(y * x, 0, (mesh, "y"))
        y = C.reduce_scatter(y, "avg", 0, group)
        y = C.all_to_all(y, ranks)
        return C.permute(y, [1, 0], mesh["x"]) + C.broadcast(x, 1, (mesh, 0))

    x = (torch.randn(4, 3) + dist.get_rank()).requires_grad_()
    ranks, compiled = dist.get_process_group_ranks(mesh.get_group(1)), torch.compile(all_six, fullgraph=True)
    found = [(y, *torch.autograd.grad(y, x, x)) for y in (f(x, ranks, mesh.get_group(0)) for f in (compiled, all_six))]
    assert_close(*found)

    total = torch.compile(lambda x, group: C.all_reduce(x, "sum", group), fullgraph=True)
    axes = [mesh.get_group(0), mesh.get_group(1)]
    for groups in (
        [mesh["x"], mesh["y"]],
        [(mesh, 0), (mesh, 1), (mesh, "x"), (mesh, "y")],
        axes,
        [dist.get_process_group_ranks(group) for group in axes],
    ):
        torch.compiler.reset()
        for group in groups * 2:
            assert_close(total(x.detach(), group), C.all_reduce(x.detach(), "sum", group))
