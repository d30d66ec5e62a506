"""Branches, loops and regions on ShardTensors against one process, and the higher-order ops that are refused."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._higher_order_ops.while_loop import while_loop
from torch.distributed.tensor import Shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import ShardError, ShardTensor, collectives
from shardwise.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from tests.compare import check, split

slow = pytest.mark.slow
BACKENDS = [None, "aot_eager", pytest.param("inductor", marks=slow)]


def compiled(function, backend):
    return torch.compile(function, backend=backend, fullgraph=True) if backend else function


def inputs(rows=9):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3, rows), (3, 3, 3), (3, 1))]


def compare(function, reference, mesh, backend, *settings, kinds=("ragged", "empty")):
    """`function(x, kernel, scale, setting)` on a split `x` gives what `reference` does on the whole."""
    run, results = compiled(function, backend), []
    for kind in kinds:
        for setting in settings:
            x, *rest = *inputs(), torch.tensor(setting)
            results.append(check(reference, [x, *rest], [split(x, mesh, 2, kind), *rest], run=run))
    return results


def python_cond(predicate, if_true, if_false, operands):
    return (if_true if predicate else if_false)(*operands)


def python_loop(condition, step, carried):
    while condition(*carried):
        carried = step(*carried)
    return carried


def branches(cond):
    def function(x, kernel, scale, sign):
        def smooth(x):
            return F.conv1d(x, kernel, padding=1).tanh(), x.mean()

        def centre(x):
            # Not a number, and neither is its gradient, unless this branch is the one to take.
            return (x - x.mean(2, keepdim=True)) * (-sign * scale.exp()).sqrt(), scale.sum()

        y, total = cond(x.square().mean() * sign > 0, smooth, centre, (x.softmax(2),))
        return y - y.amax(2, keepdim=True), total + kernel.sum() + scale.sum()

    return function


@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize("backend", BACKENDS)
def test_cond_with_collectives_and_captured_weights(mesh, backend):
    with shardwise.no_gather():
        compare(branches(torch.cond), branches(python_cond), mesh, backend, 1.0, -1.0)


def loops(loop):
    def function(x, kernel, scale, limit):
        def step(count, y, total):
            y = F.conv1d(y, kernel, padding=1).tanh() * scale
            return count + 1, y - y.mean(2, keepdim=True), total + y

        start = torch.tensor(0), x.softmax(2), torch.zeros(x.shape, dtype=x.dtype)
        count, y, total = loop(lambda count, y, total: (count < limit) & (y.sum() < 1e9), step, start)
        return count, y.cumsum(2) + kernel.sum() + scale, total * 2 + x

    return function


@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.slow
def test_while_loop_with_collectives_and_a_plain_carry_that_becomes_split(mesh, backend):
    with shardwise.no_gather():
        compare(loops(while_loop), loops(python_loop), mesh, backend, 3, 0)


@slow
@pytest.mark.mesh(3, (2, 2), timeout=600)
@pytest.mark.parametrize("backend", [None, "inductor"])
def test_cond_and_while_loop_on_more_ranks(mesh, backend):
    compare(branches(torch.cond), branches(python_cond), mesh, backend, 1.0, -1.0, kinds=["empty"])
    compare(loops(while_loop), loops(python_loop), mesh, backend, 2, kinds=["empty"])


@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize("backend", [None, pytest.param("eager", marks=slow), *BACKENDS[1:]])
def test_results_in_different_layouts_are_brought_to_one(mesh, backend):
    def make(cond, loop, moved):
        def function(x, kernel, scale, flag):
            a, b, c = cond(
                flag,
                lambda x: (moved(x.sin()), x * scale, x[..., 2:] * kernel.sum()),
                lambda x: (x.cos() * kernel.sum(), scale.expand(x.shape).clone(), moved(x[..., :-2] * scale)),
                (x,),
            )
            _, d = loop(lambda i, y: i < 2, lambda i, y: (i + 1, moved(y.sin())), (flag.long(), x))
            return a, b, c, d

        return function

    function = make(torch.cond, while_loop, lambda x: shardwise.redistribute(x, placements=[Shard(1)]))
    found = compare(function, make(python_cond, python_loop, lambda x: x), mesh, backend, True, False, kinds=["ragged"])
    first, second = ([(x.placements, x.piece_sizes()) for x in results] for results in found)
    assert first == second
    assert first[0] == first[1] == first[3] == ((Shard(2),), (2, 7))


@pytest.mark.mesh(2)
@pytest.mark.parametrize("backend", BACKENDS[:2])
def test_an_untaken_branch_sends_nothing_and_its_weights_get_zeros(mesh, backend):
    def function(x, kernel, flag):
        return torch.cond(flag, lambda: F.conv1d(x, kernel, padding=1), lambda: x.sin())

    (x, kernel, _), run = inputs(), compiled(function, backend)
    x = split(x, mesh, 2)
    for flag in (True, False):
        with shardwise.trace() as traced:
            y = run(x, kernel, torch.tensor(flag))
            grad, _ = torch.autograd.grad(y, (kernel, x), torch.ones_like(y))
        assert bool(traced.records) == bool(grad.any()) == flag


@slow
@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize("backend", BACKENDS)
def test_nested_bodies_integers_and_a_predicate_on_sizes(mesh, backend):
    def make(cond, loop):
        def function(x, kernel, scale, limit):
            def step(i, y):
                y = cond(y.mean() > 0, lambda y: y - 1, lambda y: F.conv1d(y, kernel, padding=1).abs(), (y,))
                return i - 1, y * scale.abs() + i

            i, y = loop(lambda i, y: limit < i, step, (0, x))
            return cond(x.shape[2] > 5, lambda y: y.softmax(2), lambda y: y * 2, (y,)) * i + kernel.sum()

        return function

    compare(make(torch.cond, while_loop), make(python_cond, python_loop), mesh, backend, -3)


@slow
@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize("backend", BACKENDS)
def test_backward_repeats_the_draws_and_the_autocast_of_a_body(mesh, backend):
    def function(x, weight, flag):
        return torch.cond(flag, lambda: F.dropout(x @ weight), lambda: x @ weight)

    x = split(torch.ones(40, 4, requires_grad=True), mesh, 0)
    with torch.autocast(x.device.type, torch.bfloat16):
        y = compiled(function, backend)(x, torch.eye(4), torch.tensor(True))
    state = torch.get_rng_state()
    y.sum().backward()
    assert y.dtype == torch.bfloat16
    assert y.full_tensor().unique().tolist() == [0, 2]
    assert_close(x.grad.full_tensor(), y.full_tensor().float())
    assert torch.equal(state, torch.get_rng_state())


@slow
@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize("backend", BACKENDS)
def test_cond_inside_a_checkpoint_and_without_gradients(mesh, backend):
    def function(*args):
        return checkpoint(branches(torch.cond), *args, use_reentrant=False)

    compare(function, branches(python_cond), mesh, backend, 1.0, kinds=["empty"])
    with torch.inference_mode():
        x, *rest = *(x.detach() for x in inputs()), torch.tensor(-1.0)
        found = compiled(branches(torch.cond), backend)(split(x, mesh, 2), *rest)
        assert_close([shardwise.full(y) for y in found], branches(python_cond)(x, *rest))


@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize("backend", [pytest.param(None, marks=slow), *BACKENDS[1:]])
def test_a_body_that_splits_a_plain_operand_itself(mesh, backend):
    def make(cond, cut):
        def function(x, flag):
            return cond(flag, lambda x: cut(x).sin().sum(2), lambda x: x.sum(2), (x,))

        return function

    function = make(torch.cond, lambda x: shardwise.redistribute(x, mesh, [Shard(2)]))
    args = [inputs()[0], torch.tensor(True)]
    check(make(python_cond, lambda x: x), args, args, run=compiled(function, backend))


@slow
@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize("backend", BACKENDS)
def test_collectives_on_plain_tensors_in_a_body_and_before_it(mesh, backend):
    def make(cond):
        def function(x, flag):
            total = collectives.all_reduce(x, "sum", mesh)
            return cond(flag, lambda y: collectives.all_reduce(y * x, "sum", mesh), lambda y: y * x, (total,))

        return function

    args = [inputs()[0] + mesh.get_local_rank(), torch.tensor(True)]
    check(make(python_cond), args, args, run=compiled(make(torch.cond), backend))


@slow
@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_a_region_with_a_checkpoint_and_a_branch_inside(mesh, backend):
    def make(mark, cond):
        @mark
        def layer(x, kernel, scale, flag):
            y = checkpoint(block, x, kernel, scale, use_reentrant=False)
            return cond(flag, lambda y: y - y.mean(), lambda y: y.sin(), (y,))

        return lambda x, *rest: layer(layer(x.sin(), *rest), *rest)

    function = make(torch.compiler.nested_compile_region, torch.cond)
    compare(function, make(lambda layer: layer, python_cond), mesh, backend, True, kinds=["empty"])


@pytest.mark.mesh(2, timeout=300)
@pytest.mark.oldest_torch
def test_one_graph_serves_both_branches_and_many_lengths(mesh):
    def make(cond):
        # As in an `if`, any number but zero is true.
        return lambda x, number: cond(number, lambda x: x[..., 1:] - x.mean(), lambda x: x[..., 1:].sin(), (x,))

    counter = CompileCounterWithBackend("aot_eager")
    run = compiled(make(torch.cond), counter)
    for rows, number in ((17, -0.5), (22, 0.0), (31, 2.0)):
        x, number = inputs(rows)[0], torch.tensor(number)
        check(make(python_cond), [x, number], [split(x, mesh, 2), number], run=run)
    assert counter.frame_count == 1


@slow
@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_synced_model_with_split_weights_attention_and_channels_last(mesh, backend):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.up, self.down = nn.Conv2d(2, 2, 3, padding=1), nn.Linear(4, 5), nn.Linear(5, 4)

        def attend(self, x):
            x = self.conv(x).contiguous()
            return F.scaled_dot_product_attention(x, x, x).clone(memory_format=torch.channels_last)

        def forward(self, x, plain, flag, cond):
            y = cond(flag, self.attend, lambda x: x.sin(), (x,)).permute(0, 2, 3, 1).view(2, -1)
            z = cond(flag, lambda x: self.down(self.up(x).tanh()), lambda x: x.sin(), (plain,))
            return y, z, self.conv(x)

    model, flag = Model().double(), torch.tensor(True)
    x = torch.randn(2, 2, 7, 4).double().contiguous(memory_format=torch.channels_last).requires_grad_()
    plain, reference = torch.randn(3, 4).double(), copy.deepcopy(model)
    parallelize_module(shardwise.sync(model, mesh), mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    part = split(x, mesh, 2, "empty").contiguous(memory_format=torch.channels_last)
    found = compiled(model, backend)(part, plain, flag, torch.cond), reference(x, plain, flag, python_cond)
    for results in found:
        sum(y.sin().sum() for y in results).backward()
    assert_close([shardwise.full(y) for y in found[0]], found[1])
    assert_close([shardwise.full(p.grad) for p in model.parameters()], [p.grad for p in reference.parameters()])


@slow
@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize("backend", BACKENDS)
def test_sizes_that_are_inferred_in_the_graph(mesh, backend):
    def make(cond, joined):
        return lambda x, flag: cond(flag, lambda x: x - x.mean(0), lambda x: x.sin(), (joined(x),))

    x, flag = torch.randn(7, 3, dtype=torch.float64), torch.tensor(True)
    run = compiled(make(torch.cond, lambda local: ShardTensor.from_local(local, mesh, [Shard(0)], "infer")), backend)
    for kind in ("ragged", "empty"):
        assert_close(run(split(x, mesh, 0, kind).to_local().clone(), flag).full_tensor(), x - x.mean(0))


@slow
@pytest.mark.mesh(9, timeout=600)
def test_cond_on_a_split_that_is_a_formula(mesh):
    def make(cond):
        return lambda x, flag: cond(flag, lambda x: x[..., 1:] - x.mean(), lambda x: x[..., :-1].sin(), (x,))

    run = compiled(make(torch.cond), "aot_eager")
    for flag in map(torch.tensor, (True, False)):
        x = inputs(40)[0]
        check(make(python_cond), [x, flag], [split(x, mesh, 2, "empty"), flag], run=run)


@slow
@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize("backend", BACKENDS)
def test_switch(mesh, backend):
    switch = pytest.importorskip("torch._higher_order_ops.switch").switch  # noqa: TID251 (older torch has no such op)

    def make(switch):
        return lambda x, kernel, scale, index: switch(
            index, [lambda x: x.sin() * scale, lambda x: x.softmax(2) * scale, lambda x: x * scale.exp()], (x,)
        ) * kernel.sum()  # fmt: skip

    compare(make(switch), make(lambda i, bodies, operands: bodies[min(i, 2)](*operands)), mesh, backend, 0, 1, 5)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("backend", BACKENDS[:2])
def test_bodies_that_cannot_be_supported_are_refused(mesh, backend):
    x, flag = split(torch.randn(2, 3, 9), mesh, 2, "empty"), torch.tensor(True)

    def refusal_of(branch):
        with pytest.raises(ShardError) as caught:
            compiled(lambda: torch.cond(flag, branch, lambda: x * 2), backend)()
        return str(caught.value)

    assert "(1, 3, 9) of torch.float32 as one result" in refusal_of(lambda: x[:1] * 2)
    with shardwise.no_gather():
        assert "Inside no_gather()" in refusal_of(lambda: x * x[0, 0].cummax(0).values)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("backend", BACKENDS[:2])
@pytest.mark.parametrize("target", ["split", "plain"])
def test_a_body_that_writes_to_an_operand_is_refused(mesh, backend, target):
    x, flag = split(torch.ones(2, 9), mesh, 1, "empty"), torch.tensor(True)
    written = x.clone() if target == "split" else torch.ones(2, 1)

    def function():
        return torch.cond(flag, lambda: x * written.add_(1), lambda: x * 2)

    # Torch itself refuses this if gradients are on, and its older versions always do.
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"writes to a \w+ \(2, |input mutation"):
        compiled(function, backend)()
    assert shardwise.full(written).eq(1).all()


def block(x, kernel, scale):
    return F.group_norm(F.conv1d(x, kernel, padding=1), 1).tanh() * scale


region = torch.compiler.nested_compile_region(block)


@pytest.mark.mesh(2, timeout=600)
@pytest.mark.parametrize("backend", [None, pytest.param("aot_eager", marks=slow), BACKENDS[2]])
def test_repeated_regions(mesh, backend):
    def make(block):
        return lambda x, kernel, scale, factor: block(block(x * factor, kernel, scale), kernel.flip(0), scale)

    compare(make(region), make(block), mesh, backend, 2.0)


@pytest.mark.mesh(2, timeout=300)
def test_dynamo_keeps_one_graph_for_repeated_regions(mesh):
    def count(graph, example_inputs):
        calls = graph.graph.find_nodes(op="call_function", target=torch.ops.higher_order.invoke_subgraph)
        counts.append((len(calls), len({call.args[0].target for call in calls})))
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    def make(block):
        def function(x, scale):
            for _ in range(4):
                x = block(x, scale)
            return x

        return function

    def centred(x, scale):
        return (x - x.mean(2, keepdim=True)).sin() * scale

    counts, (x, _, scale) = [], inputs()
    run = compiled(make(torch.compiler.nested_compile_region(centred)), count)
    check(make(centred), [x, scale], [split(x, mesh, 2), scale], run=run)
    assert counts == [(4, 1)]


@pytest.mark.mesh(2, timeout=300)
def test_a_region_is_not_reused_for_another_layout(mesh):
    @torch.compiler.nested_compile_region
    def doubled(x):
        return x * 2, x.to_local().sum() * 0 + x.to_local().shape[0] + x.placements[0].dim

    def function(*tensors):
        return [(y.to_local().shape, y.placements, y + 1, n) for y, n in map(doubled, tensors)]

    x = torch.randn(9, 9)
    parts = split(x, mesh, 0), split(x, mesh, 1), split(x, mesh, 0, "chunk")
    for got, want in zip(compiled(function, "aot_eager")(*parts), function(*parts), strict=True):
        assert got[:2] == want[:2]
        assert isinstance(got[2], ShardTensor)
        assert_close((got[2].full_tensor(), got[3]), (x * 2 + 1, want[3]))


def scanned(x):
    from torch._higher_order_ops.scan import scan

    return scan(lambda total, row: (total + row, total * row), torch.zeros_like(x[0]), x)


def mapped(x):
    from torch._higher_order_ops.map import map as map_rows

    return map_rows(lambda row: row.sin(), x)


def widened(x):
    return torch.ops.higher_order.out_dtype(torch.ops.aten.mm.default, torch.int32, x.char(), x.char().T)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("backend", BACKENDS[:2])
@pytest.mark.parametrize("function", [scanned, mapped, widened])
def test_other_higher_order_ops_are_refused(mesh, function, backend):
    with pytest.raises(ShardError, match=r"higher-order op \w+ got a ShardTensor \(.*full_tensor"):
        compiled(function, backend)(split(torch.randn(16, 8), mesh, 1, "empty"))


@pytest.mark.mesh(2)
def test_a_higher_order_op_that_is_defined_later_is_refused(mesh):
    class Twice(torch._ops.HigherOrderOperator):
        def __call__(self, function, x):
            return super().__call__(function, x)

    twice, x = Twice("twice"), torch.randn(5)
    for key in (torch._C.DispatchKey.CompositeExplicitAutograd, torch._C.DispatchKey.Autograd):
        twice.py_impl(key)(lambda function, x: function(function(x)))
    assert_close(twice(torch.sin, x), x.sin().sin())
    with pytest.raises(ShardError, match=r"twice got a ShardTensor \(5,\)"):
        twice(torch.sin, split(x, mesh, 0))


@pytest.mark.mesh(2)
def test_the_generic_associative_scan_is_made_of_plain_ops(mesh):
    from torch._higher_order_ops.associative_scan import associative_scan

    x = torch.randn(6, 5)
    found = associative_scan(torch.add, split(x, mesh, 1), 0, combine_mode="generic")
    assert_close(found.full_tensor(), x.cumsum(0))
