"""How arguments enter a split model, and how its changes to them reach the caller."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import shardwise
from shardwise import ShardError, ShardTensor
from tests.compare import check, split
from tests.large import large_from

LIMIT = 2048
DIMS = 0, {"scale": 0, "edges": 0}, [1, None, 0]


def randn(*shape):
    values = torch.randn(shape, dtype=torch.float64, generator=torch.Generator("cpu").manual_seed(0), device="cpu")
    return values.to(torch.get_default_device())


@pytest.mark.mesh(2)
def test_arguments_follow_the_first(mesh):
    def types(x, scale, label, edges):
        return [getattr(t, "placements", [None])[0] for t in (x, scale, label, edges)]

    inputs = randn(61, 2), randn(61, 1), randn(3), randn(2, 400)
    with large_from(LIMIT):
        found = [shardwise.split(types, dim, mesh)(*inputs[:2], edges=inputs[3], label=inputs[2]) for dim in DIMS]
    assert [[p and p.dim for p in row] for row in found] == [[0, 0, None, 1], [None, 0, None, 0], [1, None, 0, None]]


@pytest.mark.mesh(2)
def test_bad_arguments(mesh):
    for arguments, options, message in [
        ((randn(3), 0), {}, "a module or a function"),
        ((nn.Linear(2, 2), (0, 1)), {}, "does not say how to split"),
        ((nn.Linear(2, 2), {"y": 0}), {}, r"dims for \['y'\]"),
        ((nn.Linear(2, 2), 0), {"methods": ["sample"]}, "no such method"),
    ]:
        with pytest.raises(ShardError, match=message):
            shardwise.split(*arguments, mesh, **options)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("compiled", [False, True])
def test_changes_to_arguments_reach_the_caller(mesh, compiled):
    def step(x, total, state, log):
        total += x
        state["hidden"], state["steps"] = state["hidden"] + x, state["steps"] + 1
        state["cache"], state["seen"] = (*state["cache"], x), [*state["seen"], {"x": x}]
        state.pop("first", None)
        log.append(x.sum())

    x, run = randn(7, 3), shardwise.split(step, 0, mesh)
    run = torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run
    total, log, kept = torch.zeros_like(x), [x], [x]
    state = {"hidden": x, "kept": kept, "first": x, "steps": x.new_zeros(()), "cache": (), "seen": []}
    for _ in range(2):
        run(x, total, state, log)
    assert (
        list(state) == ["hidden", "kept", "steps", "cache", "seen"] and len(state["cache"]) == len(state["seen"]) == 2
    )
    assert state["kept"] is kept and kept[0] is log[0] is x
    assert_close([shardwise.full(state["hidden"]), state["steps"].item(), log[1:]], [3 * x, 2.0, [x.sum()] * 2])
    assert torch.equal(total, 2 * x)


def split_and_run(function, dim, mesh, how):
    torch.compiler.reset()
    options = {"backend": "aot_eager", "fullgraph": True}
    if how == "compiled inside":
        return shardwise.split(torch.compile(function, **options), dim, mesh)
    run = shardwise.split(function, dim, mesh)
    return torch.compile(run, **options) if how == "compiled" else run


def scaled(h):
    return h.mul_(3).sum()


def through_a_view(h):
    h[2:5, 1:] *= h[:3, :1].exp()
    return h.square()


def through_data(h):
    h.data.mul_(3)
    return h + 1


def without_a_gradient(h):
    with torch.no_grad():
        h.clamp_(min=0)
    return h * 2


def around_a_break(h):
    h.mul_(3)
    torch._dynamo.graph_break()
    return h.add_(1).sin()


@pytest.mark.mesh(3)
@pytest.mark.parametrize("how", ["eager", "compiled", pytest.param("compiled inside", marks=pytest.mark.slow)])
@pytest.mark.parametrize("function", [scaled, through_a_view, through_data, without_a_gradient])
def test_a_write_reaches_the_caller_and_the_gradient(mesh, function, how):
    x, run = randn(7, 3).requires_grad_(), split_and_run(function, 0, mesh, how)
    for given in (x, split(x, mesh, 0, "empty")):
        check(function, [x], [given], run=run)


@pytest.mark.slow
@pytest.mark.mesh(2)
def test_a_write_under_inductor_at_several_lengths(mesh):
    run = torch.compile(shardwise.split(scaled, 0, mesh), fullgraph=True)
    for x in (randn(7, 3).requires_grad_(), randn(10, 3).requires_grad_()):
        for given in (x, split(x, mesh, 0)):
            check(scaled, [x], [given], run=run)


@pytest.mark.mesh(2, (2, 2))
def test_a_write_to_an_argument_that_is_a_view(mesh):
    x, run = randn(8, 3).requires_grad_(), shardwise.split(scaled, 0, mesh)
    for view in (lambda x: x.T, lambda x: x[1:6], lambda x: x.view(3, 8)):  # the last is across the cuts
        for given in (x, split(x, mesh, 0, "ragged")):
            check(lambda x: scaled(view(x)), [x], [given], run=lambda x: run(view(x)))  # noqa: B023


@pytest.mark.mesh(2)
def test_writes_on_both_sides_of_a_graph_break(mesh):
    x, backend = randn(7, 3).requires_grad_(), CompileCounterWithBackend("aot_eager")
    run = torch.compile(shardwise.split(around_a_break, 0, mesh), backend=backend)
    for given in (x, split(x, mesh, 0)):
        assert check(around_a_break, [x], [given], run=run)._spec.layout.mesh.keeps_split
    assert {"mul_", "add_", "sin"} <= {node.target for graph in backend.graphs for node in graph.graph.nodes}


@pytest.mark.mesh(2)
@pytest.mark.parametrize("how", ["eager", "compiled"])
def test_a_write_under_inference_mode(mesh, how):
    run, normal = split_and_run(scaled, 0, mesh, how), [randn(7, 3), split(randn(7, 3), mesh, 0)]
    with torch.inference_mode():
        for x in (*normal, randn(7, 3), split(randn(7, 3), mesh, 0)):
            assert_close([run(x), shardwise.full(x)], [3 * randn(7, 3).sum(), 3 * randn(7, 3)])


@pytest.mark.mesh(2)
@pytest.mark.parametrize("how", ["eager", "compiled"])
def test_a_leaf_is_updated_and_its_gradient_lies_as_it_does(mesh, how):
    run = split_and_run(without_a_gradient, 0, mesh, how)
    for x in (randn(7, 3), split(randn(7, 3), mesh, 0)):
        run(x.requires_grad_()).sum().backward()
        assert_close([shardwise.full(x), shardwise.full(x.grad)], [randn(7, 3).relu(), 2 + 0 * randn(7, 3)])
    assert x.grad.piece_sizes() == x.piece_sizes()
    x.grad = None
    split_and_run(lambda h: h.sin(), 0, mesh, how)(x).sum().backward()
    assert x.grad._spec is x._spec  # so that ops on it give the types that they give on `x`


@pytest.mark.mesh(2)
def test_new_data_and_a_gradient_asked_for_inside(mesh):
    def replace(x):
        x.data = x.data * 2

    def energy(x):
        return x.requires_grad_().square().sum()

    for x in (randn(7, 3), split(randn(7, 3), mesh, 0)):
        shardwise.split(replace, 0, mesh)(x)
        assert_close(shardwise.full(x), 2 * randn(7, 3))
    for _ in range(2):
        shardwise.split(energy, 0, mesh)(x).backward()
    assert_close(x.grad.full_tensor(), 8 * randn(7, 3))
    assert not x._spec.layout.mesh.keeps_split and x.grad._spec is x._spec


def write_and_read(a, b):
    a.mul_(3)
    return b + 1


def read_what_is_written(a, b):
    b.mul_(3)
    return a + 1


@pytest.mark.mesh(2)
@pytest.mark.parametrize("how", ["eager", "compiled"])
def test_an_argument_that_is_passed_twice(mesh, how):
    x, run = randn(7, 3).requires_grad_(), split_and_run(write_and_read, 0, mesh, how)
    for given in (x, split(x, mesh, 0)):
        check(lambda x: write_and_read(x, x), [x], [given], run=lambda x: run(x, b=x))


@pytest.mark.mesh(2)
def test_views_of_one_tensor(mesh):
    x, run = randn(8, 3).requires_grad_(), shardwise.split(write_and_read, 0, mesh)
    check(lambda x: write_and_read(x[:6], x[2:]), [x], [split(x, mesh, 0)], run=lambda x: run(x[:6], x[2:]))
    for function in (write_and_read, read_what_is_written):
        run = shardwise.split(function, 0, mesh)
        for views in (lambda x: (x[::2], x[1::2]), lambda x: (x[:6], x[6:])):  # these do not overlap
            check(lambda x: function(*views(x)), [x], [x], run=lambda x: run(*views(x)))  # noqa: B023


@pytest.mark.mesh(2)
@pytest.mark.parametrize("how", ["eager", "inference", "compiled"])
@pytest.mark.parametrize("function", [write_and_read, read_what_is_written])
def test_a_write_to_overlapping_plain_arguments_is_refused(mesh, function, how):
    with torch.inference_mode() if how == "inference" else nullcontext():
        for dim, views in (
            (0, lambda x: (x[:6], x[2:])),
            (0, lambda x: (x, x.T[:1])),
            ([0, 1], lambda x: (x, x)),
            ([0, None], lambda x: (x, x)),
        ):
            with pytest.raises(ShardError, match="shares memory"):
                split_and_run(function, dim, mesh, how)(*views(randn(8, 3)))


@pytest.mark.mesh(2)
def test_arguments_that_come_to_overlap_after_compiling_are_refused(mesh):
    run, x = split_and_run(write_and_read, 0, mesh, "compiled"), randn(8, 3)
    run(randn(6, 3), randn(6, 3))
    with pytest.raises(ShardError, match="shares memory"):
        run(x[:6], x[2:])


@pytest.mark.mesh(2)
def test_other_changes_that_cannot_reach_the_caller_are_refused(mesh):
    x, state = randn(8, 3), {"x": randn(8, 3)}
    for function, arguments, message in (
        (lambda h: h.unsqueeze_(0), [x], "shape of an argument in place"),
        (lambda h: h.t_(), [split(randn(4, 4), mesh, 0)], "shape of an argument in place"),
        (lambda h: h.to_local().mul_(2), [x], "piece of an argument"),
        (torch.inference_mode()(lambda h: h.to_local().mul_(2)), [x], "piece of an argument"),
        (lambda h: x.add_(1) + h, [x], "shares memory"),
        (lambda a, b: a.pop("x") + b["x"], [state, state], "passed twice"),
    ):
        with pytest.raises(ShardError, match=message):
            shardwise.split(function, 0, mesh)(*arguments)
    with torch.inference_mode(), pytest.raises(ShardError, match="piece of an argument"):
        shardwise.split(lambda h: h.to_local().mul_(2), 0, mesh)(randn(8, 3))


@pytest.mark.mesh(2)
def test_a_constant_enters_inside_a_transform(mesh):
    def loss(weight, x):
        return (x * weight).sin().sum()

    weight, x = randn(3), randn(7, 3)
    for given in (x, split(x, mesh, 0)):
        found = torch.func.grad(lambda w: shardwise.split(lambda h: loss(w, h), 0, mesh)(given))(weight)  # noqa: B023
        assert_close(found, torch.func.grad(loss)(weight, x))


@pytest.mark.mesh(2)
def test_a_write_beside_an_argument_is_no_write_to_it(mesh):
    states = randn(3, 8, 2)

    def advance(h):
        states[1] = shardwise.full(h * 2)

    shardwise.split(advance, 0, mesh)(states[0])
    assert_close(states[1], 2 * randn(3, 8, 2)[0])


def by_index(x):
    x.numpy()[2:5] = 1


def by_torch(x):
    torch.from_numpy(np.asarray(x[1:])[1:]).zero_()


def to_a_temporary(x):
    y = x * 2
    array = y.numpy()
    array += 1
    return y.sum()


@pytest.mark.mesh(2)
@pytest.mark.parametrize("function", [by_index, by_torch, to_a_temporary])
def test_a_write_to_a_gathered_array_is_refused(mesh, function):
    if mesh.device_type != "cpu":
        pytest.skip("Only a tensor on the CPU shares memory with its array.")
    with pytest.raises(ShardError, match="array is a copy"):
        shardwise.split(function, 0, mesh)(randn(7, 3))


@pytest.mark.mesh(2)
def test_a_gathered_array_can_be_written_once_its_tensor_is_gone(mesh):
    def image(x):
        array = (x * 2).cpu().numpy()
        array += 1
        kept = x.cpu() * 3
        return array, kept.numpy(), kept

    array, alias, kept = shardwise.split(image, 0, mesh)(randn(7, 3))
    array += 1
    assert_close(torch.from_numpy(array), 2 * randn(7, 3).cpu() + 2)
    assert type(kept) is ShardTensor
    with pytest.raises(ValueError, match="read-only"):
        alias[0] = 0
