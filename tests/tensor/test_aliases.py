"""Aliases against one process: in-place view ops, writes through pieces, copies, and the inputs of compiled graphs."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch.distributed.tensor import DTensor, Shard
from torch.testing import assert_close

import shardwise
from shardwise import ShardError, ShardTensor, full
from tests.compare import check, split

pytestmark = pytest.mark.filterwarnings("ignore::shardwise.GatherWarning")


def numbers(mesh, *shape):
    return torch.arange(float(torch.Size(shape).numel()), device=mesh.device_type).view(shape).clone()


def compiled(function, backend="aot_eager"):
    return torch.compile(function, backend=backend, fullgraph=True)


def program(line):
    """A function of `y` that runs the line, and returns the tensors that it has named."""

    def function(y):
        def like(t):
            return torch.arange(1.0, t.numel() + 1, device=t.device).view(t.shape)

        names = {"y": y}
        exec(line, {"torch": torch, "like": like}, names)
        return list(names.values())

    return function


IN_PLACE_VIEWS = [
    "v = y[:]; v.t_(); v.mul_(like(v))",
    "v = y[1:]; v.transpose_(dim0=0, dim1=1); u = v[1:]; u.mul_(like(u))",
    "v = y[:, 1:]; v.swapaxes_(0, 1).unsqueeze_(1).swapdims_(0, 2).squeeze_(); v.mul_(like(v))",
    "v = y[:]; v.as_strided_((2, 3), (1, 4), 1); v.mul_(like(v))",
    "v = y.view(2, 8); v.t_(); v.mul_(like(v)); y[0] *= 2",
    "v = y[1:]; v.t_()",
    "d = y.detach(); y[0].sum(); y.t_(); y.unsqueeze_(0); del d",
    "y[1].sum(); y.t_(); v = y[1]; v.mul_(like(v))",
    "v = y[:]\nwith torch.no_grad(): v.t_()\nv.mul_(like(v))",
    "z = y.detach().clone(); v = z[1:]; v.t_(); v.mul_(y[:, 1:]); z.add_(y[2])",
    "z = y.detach().clone(); z.resize_as_(y[1:]); z.resize_(2, 3); z.mul_(y[:2, 1:])",
    "v = y[:]; torch.ops.aten.t_(v).mul_(like(v)); v[0] *= 2",
    "v = y[:]; torch.Tensor.t_(v); v.mul_(like(v))",
    "v = y.view(2, 8); v.register_hook(lambda g: g * 5); v.unsqueeze_(0)",
    "v = y[:, :1]; v.squeeze_(1); v.register_hook(lambda g: g * 5)",
]


@pytest.mark.mesh(2, 3, (2, 2))
def test_in_place_view_ops_keep_values_and_gradients(mesh):
    whole = numbers(mesh, 4, 4).requires_grad_()
    for line in IN_PLACE_VIEWS:
        for dim, kind in ((0, "ragged"), (1, "empty")):
            try:
                check(program(line), [whole], [split(whole, mesh, dim, kind)])
            except Exception as error:
                raise AssertionError(line) from error


@pytest.mark.mesh(2)
def test_in_place_view_ops_inside_a_graph(mesh):
    def function(x):
        y = x * 1
        y.t_()
        row, v = y[:, 1], y[:]
        v.t_()
        v.mul_(torch.arange(16.0, device=x.device).view(4, 4))
        return y * 1, row * 1

    whole = numbers(mesh, 4, 4).requires_grad_()
    check(function, [whole], [split(whole, mesh, 0)], run=compiled(function))


@pytest.mark.mesh(2)
def test_in_place_view_ops_keep_the_object_and_refuse_what_autograd_cannot_follow(mesh):
    x = split(numbers(mesh, 4, 4), mesh, 0).requires_grad_()
    y = x * 1
    for z in (y, x.clone()[:]):
        z.note = "mine"
        assert z.t_() is z and z.note == "mine"
    assert y.placements == (Shard(1),)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        x.t_()
    with pytest.raises(RuntimeError, match="view of a leaf Variable"):
        (x * 1).detach().requires_grad_()[:].t_()
    with torch.no_grad():
        assert x.t_().is_leaf
    x.grad = y.detach()[:]
    x.grad.t_()
    assert_close(full(x.grad), numbers(mesh, 4, 4))
    view = y[:]
    view.retain_grad()
    with pytest.raises(ShardError, match="retains its gradient"):
        view.t_()
    with pytest.raises(ShardError, match="which is a view"):
        y.detach()[:].resize_(2, 3)


@pytest.mark.mesh(2)
def test_a_tensor_that_has_views_cannot_change_shape_in_place(mesh):
    whole = numbers(mesh, 4, 4)
    changes = [ShardTensor.t_, torch.ops.aten.t_, lambda y: y.unsqueeze_(0), lambda y: y.resize_as_(whole[0])]
    for change in changes:
        for needs_grad in (False, True):
            for view in (lambda y: y[0], lambda y: y.view(2, 8)[1:]):
                y = split(whole, mesh, 0, "empty").requires_grad_(needs_grad) * 1
                v = view(y)
                with pytest.raises(ShardError, match="while it has views"):
                    change(y)
                assert_close([full(y), full(v)], [whole, view(whole)])
    with torch.inference_mode():
        y = split(whole, mesh, 0)
        v = y[0]
        y.t_()[:, 0] = 1
        assert full(v).tolist() == [1] * 4


@pytest.mark.mesh(2)
def test_a_gradient_and_a_leaf_change_shape_in_place(mesh):
    x = split(numbers(mesh, 4, 2), mesh, 0).requires_grad_()
    x[1:].sum().backward()
    x.grad.t_()
    assert full(x.grad).tolist() == [[0, 1, 1, 1]] * 2
    loss = x.square().sum()
    with torch.no_grad():
        x.unsqueeze_(0)
    assert x.shape == (1, 4, 2) and loss == 140


def sgd_step(local, **kind):
    weight = nn.Parameter(local)
    weight.grad = local.clone()
    torch.optim.SGD([weight], lr=1, **kind).step()


def zero_in_local_map(x):
    return lambda: shardwise.local_map(lambda piece: piece.zero_())(x)


# Each takes a ShardTensor and the piece that it was made from, and gives a function that zeroes the piece.
PIECE_WRITES = {
    "to_local": lambda x, local: lambda: x.to_local().zero_(),
    "earlier_to_local": lambda x, local: x.to_local().zero_,
    "from_local": lambda x, local: local.zero_,
    "data": lambda x, local: lambda: x.data.to_local().data.zero_(),
    "detach": lambda x, local: x.detach()[:].to_local().detach().zero_,
    "other_from_local": lambda x, local: ShardTensor.from_local(local, x.device_mesh, [Shard(0)]).zero_,
    "optimizer": lambda x, local: lambda: sgd_step(x.to_local(), foreach=True),
    "fused_optimizer": lambda x, local: lambda: sgd_step(local, fused=True),
    "data_of_from_local": lambda x, local: lambda: local.data.zero_(),
    "foreach": lambda x, local: lambda: torch._foreach_zero_([x.to_local()]),
    "dtensor": lambda x, local: x.to_dtensor().zero_,
    "graph_of_piece": lambda x, local: lambda: compiled(lambda t: t.zero_())(x.to_local()),
    "graph_takes_piece": lambda x, local: lambda: compiled(lambda t: t.to_local().zero_().sum())(x),
}


def joined(mesh, sizes=(3, 3)):
    whole = numbers(mesh, sum(sizes)) + 1
    local = whole.split(sizes)[mesh.get_local_rank()].clone()
    return whole, ShardTensor.from_local(local, mesh, [Shard(0)], sizes), local


@pytest.mark.mesh(2)
@pytest.mark.parametrize("inference", [False, True], ids=["normal", "inference"])
def test_a_view_across_cuts_does_not_miss_a_write_to_the_piece(mesh, inference):
    writes = {**PIECE_WRITES, "local_map": lambda x, local: zero_in_local_map(x)}
    for name, make in writes.items():
        with torch.inference_mode(inference):
            _, x, local = joined(mesh)
            write, v = make(x, local), x.view(3, 2)
            write()
            for use in (lambda v: v * 2, full, lambda v: v.add_(1), lambda v: v.view(2, 3) * 2):
                with pytest.raises(ShardError, match="out of date"):
                    use(v)
            assert not full(x.view(3, 2)).any(), name
            x.add_(1)
            assert full(x).tolist() == [1] * 6 == full(v * 1).view(-1).tolist(), name


@pytest.mark.mesh(2)
@pytest.mark.parametrize("inference", [False, True], ids=["normal", "inference"])
def test_an_element_is_out_of_date_also_on_the_rank_that_does_not_own_it(mesh, inference):
    for name in ("to_local", "data", "foreach", "optimizer"):
        with torch.inference_mode(inference):
            _, x, local = joined(mesh)
            item = x[3]
            PIECE_WRITES[name](x, local)()
            with pytest.raises(ShardError, match="out of date"):
                item.item()
            assert x[3].item() == 0


@pytest.mark.mesh(2)
@pytest.mark.cpu_only
def test_a_view_across_cuts_does_not_miss_a_write_to_the_array_of_a_piece(mesh):
    array = np.ones(3)
    given = ShardTensor.from_local(torch.from_numpy(array), mesh, [Shard(0)])
    returned = shardwise.local_map(lambda piece: torch.from_numpy(array))(given.clone())
    views = given.view(3, 2), returned.view(3, 2)
    array[:] = 0
    for v in views:
        with pytest.raises(ShardError, match="out of date"):
            v * 2


@pytest.mark.mesh(2)
def test_an_activation_shares_no_memory_behind_autograds_back(mesh):
    """A write on either side would give the other new values, and leave it its old history."""
    leaf = torch.ones(3, requires_grad=True)

    def join(local):
        return ShardTensor.from_local(local, mesh, [Shard(0)])

    def own(x):
        return x.to_local() if hasattr(x, "placements") else x

    for source, convert in [
        (lambda: leaf * 2, join),
        (lambda: DTensor.from_local(leaf, mesh, [Shard(0)]) * 2, ShardTensor.from_dtensor),
        (lambda: join(leaf) * 2, ShardTensor.to_dtensor),
        (lambda: join(leaf) * 2, shardwise.local_map(lambda piece: piece[:])),
    ]:
        for written in range(2):
            pair = [source()]
            pair.append(convert(pair[0]))
            pair[written].mul_(5)
            total = own(pair[0]).sum() + own(pair[1]).sum()
            assert total == 36 and torch.autograd.grad(total, leaf)[0].tolist() == [12] * 3

    for x in (join(leaf), join(leaf[:]), ShardTensor.from_dtensor(join(leaf.detach()).to_dtensor().requires_grad_())):
        with pytest.raises(ShardError, match="memory of a leaf"):
            x.mul_(2)
        with torch.no_grad():
            x.mul_(2)
    assert leaf.tolist() == [8] * 3


@pytest.mark.mesh(2)
def test_local_map_refuses_a_write_that_would_not_reach_its_argument(mesh):
    whole = numbers(mesh, 6)
    x, other = split(whole, mesh, 0, "chunk"), split(whole, mesh, 0, "empty")
    tracked = x.clone().requires_grad_() * 1
    for run in (lambda f: f, compiled):
        for options, args in [({"halo": 1}, [x]), ({}, [x, other]), ({}, [tracked])]:
            torch._dynamo.reset()
            function = shardwise.local_map(lambda *pieces: pieces[-1].mul_(2), **options)
            with pytest.raises(ShardError, match="wrote to an input"):
                run(function)(*args)


@pytest.mark.mesh(2)
def test_local_map_refuses_such_a_write_in_inference_mode(mesh):
    for run in (lambda f: f, compiled):
        with torch.inference_mode():
            whole = numbers(mesh, 6)
            x, other = split(whole, mesh, 0, "chunk"), split(whole, mesh, 0, "empty")
            for options, args in [({"halo": 1}, [x]), ({}, [x, other])]:
                torch._dynamo.reset()
                assert_close(full(run(shardwise.local_map(lambda *pieces: pieces[-1], **options))(*args)), whole)
                with pytest.raises(ShardError, match="wrote to an input"):
                    run(shardwise.local_map(lambda *pieces: pieces[-1][:].mul_(2), **options))(*args)
            want = whole * 2
            run(shardwise.local_map(lambda piece: piece.mul_(2)))(x)
            assert_close(full(x), want)


@pytest.mark.mesh(2)
def test_local_map_refuses_a_write_to_the_memory_of_a_resharded_input(mesh):
    x, other = (split(numbers(mesh, 6), mesh, 0, kind) for kind in ("chunk", "empty"))
    with pytest.raises(ShardError, match="wrote to an input"):
        shardwise.local_map(lambda a, b: b.data.add_(a))(x, other)


@pytest.mark.mesh(2)
def test_a_write_to_one_ranks_piece_raises_on_all(mesh):
    for use in (full, lambda v: v.add_(1), lambda v: v.sum()):
        for through_view in (False, True):
            _, x, local = joined(mesh)
            v = x.view(3, 2)
            if mesh.get_local_rank() == 1:
                (v.to_local() if through_view else local).data.zero_()
            with pytest.raises(ShardError, match="out of date"):
                use(v)
            torch.distributed.barrier()
            shardwise.init()


@pytest.mark.mesh(2)
def test_reading_pieces_beside_a_view_across_cuts_neither_raises_nor_communicates(mesh):
    for inference in (False, True):
        with torch.inference_mode(inference):
            whole, x, _ = joined(mesh, (5, 1))
            x[0] = whole[0] = float("nan")
            v, item = x.view(3, 2), x[3]
            if mesh.get_local_rank() == 0:
                assert_close(x.to_local(), whole[:5], equal_nan=True)
                assert v.to_local().shape[1] == 2 and item.item() == item.full_tensor() == 4
            item.full_tensor().zero_()
            assert_close(full(v + x.view(3, 2)), whole.view(3, 2) * 2, equal_nan=True)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("inference", [False, True], ids=["normal", "inference"])
def test_a_write_to_the_piece_of_a_view_across_cuts_is_not_lost(mesh, inference):
    with torch.inference_mode(inference):
        _, x, _ = joined(mesh)
        earlier, v = x.detach(), x.view(3, 2)
        piece = v.to_local()
        v.add_(1), x.mul_(2)
        assert full(v).view(-1).tolist() == [4, 6, 8, 10, 12, 14] == full(x).tolist()
        piece.zero_()
        for alias in (x, earlier, v):
            with pytest.raises(ShardError, match="out of date"):
                alias * 2

        x = joined(mesh)[1]
        x.view(3, 2).to_local().data.zero_()  # nothing is left of that view
        with pytest.raises(ShardError, match="out of date"):
            compiled(lambda t: t * 2)(x)
    del x, earlier, v, alias, piece
    torch._dynamo.reset()
    gc.collect()
    assert full(joined(mesh)[1]).all()
    assert not hasattr(vars(ShardTensor)["_local"], "__set__"), "ops still pay for the check"


@pytest.mark.mesh(2)
def test_pieces_and_views_across_cuts_inside_a_graph(mesh):
    def through_base(x):
        v = x.view(3, 2)
        x.to_local().zero_()
        return v * 2

    def through_view(x):
        return x.view(3, 2).to_local().zero_().sum()

    for function in (through_base, through_view):
        with pytest.raises(ShardError, match="out of date"):
            compiled(function)(joined(mesh)[1])
    with pytest.raises(BackendCompilerFailed, match="cannot write to this input"):
        compiled(lambda t: t.to_local().zero_().sum())(joined(mesh)[1].view(3, 2))


@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_writes_reach_a_view_across_cuts(mesh, backend):
    double, clear = compiled(lambda t: t.mul_(2).sum(), backend), compiled(lambda t: t[:1].zero_(), backend)
    for inference in (False, True):
        for sizes in ((3, 3), (6, 0)):
            with torch.inference_mode(inference):
                whole, x, _ = joined(mesh, sizes)
                v, item = x.view(3, 2), x[3]
                for target in (x, x.data, x):
                    v.data.mul_(1)
                    double(target), whole.mul_(2)
                    assert_close([full(v * 1).view(-1), full(item * 1)], [whole, whole[3]])
                clear(x)
                assert full(v * 1)[0, 0] == 0

    whole, x, _ = joined(mesh)
    v = x.view(3, 2)
    compiled(lambda t: t.to_local()[:], backend)(x).data.zero_()
    with pytest.raises(ShardError, match="out of date"):
        full(v)

    weight = torch.ones((), device=mesh.device_type, requires_grad=True)
    loss = (x * weight).sum()
    double(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


ALIASES = ["x", "x[1:]", "x.t()", "x.detach()", "x.data", "x.view(4, 6)", "x.view(4, 6)[1:].view(2, 9)", "x[3, 1]"]


@pytest.mark.mesh(2, 3, (2, 2))
def test_deep_copies_of_aliases_are_aliases(mesh):
    whole = numbers(mesh, 6, 4)
    for turn, first in enumerate(ALIASES):
        for second in ALIASES[turn % 2 :: 2]:
            found = []
            for x in (split(whole.clone(), mesh, 0, "empty" if turn % 3 == 0 else "ragged"), whole.clone()):
                a, b = copy.deepcopy([eval(first), eval(second)])
                a.add_(100), b.mul_(2)
                found.append([full(a), full(b), full(x), a.stride(), b.storage_offset()])
            assert_close(*found, msg=f"{first}, {second}")


@pytest.mark.mesh(2)
def test_deep_copies_of_pieces_gradients_and_modules(mesh):
    whole, x, _ = joined(mesh)
    v, a, piece = copy.deepcopy([x.view(3, 2), x, x.to_local()])
    piece.zero_()
    assert not full(a).any()
    with pytest.raises(ShardError, match="out of date"):
        full(v)
    alone = copy.deepcopy(x.view(3, 2))
    compiled(lambda t: t.zero_())(alone)  # a view across cuts would refuse
    assert_close(full(x), whole)

    found = []
    for x in (joined(mesh)[1], whole.clone()):
        x.requires_grad_().grad = x.detach() * 2
        x.note = [x.grad]
        a, tail = copy.deepcopy([x, x.grad[1:]])
        tail.zero_()
        module = nn.Module()
        module.first = module.second = nn.Parameter(x.detach().clone())
        module.register_buffer("state", x.detach().clone())
        module.register_buffer("tail", module.state[2:])
        module.first.sum().backward()
        twin, state = copy.deepcopy([module, module.state_dict()])
        state["first"].add_(1), state["tail"].zero_()
        assert a.note[0] is not x.grad and a.requires_grad
        assert twin.first is twin.second and isinstance(twin.first, nn.Parameter) and twin.first.grad is None
        found.append([full(t) for t in (a.grad, x.grad, twin.first, twin.state, state["second"], module.state)])
    assert_close(*found)


@pytest.mark.mesh(2)
def test_a_shallow_copy_shares_memory(mesh):
    whole, x, _ = joined(mesh, (5, 1))
    x.note = []
    twin, view = copy.copy(x), copy.copy(x.view(3, 2))
    twin.add_(1), view.mul_(2), twin.unsqueeze_(0)
    assert twin.note is x.note
    assert_close(full(x), (whole + 1) * 2)
    weight = copy.copy(nn.Parameter(x))
    assert isinstance(weight, nn.Parameter) and weight.requires_grad and copy.copy(weight * 2).is_leaf


def write_then_read(a, b):
    a.mul_(2)
    return b * 1


@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize("kind", ["ragged", "empty"])
def test_a_graph_that_writes_refuses_aliased_inputs_on_every_rank(mesh, kind):
    whole = numbers(mesh, 4, 6)
    for pair in [
        "x, x.to_local()",
        "x.to_local(), x",
        "x, x.detach()",
        "x[1:, 2:], x",
        "x, x.view(6, 4)",
        "x, ShardTensor.from_local(x.to_local(), mesh, [Shard(1)])",
    ]:
        torch._dynamo.reset()
        run = compiled(write_then_read)
        x, other = (split(whole.clone(), mesh, 1, kind) for _ in range(2))
        a, b = eval(pair)
        apart = eval(pair, {**globals(), "x": other, "mesh": mesh})[1]
        assert_close(full(run(a, apart)), full(apart))
        before = full(x).clone()
        with pytest.raises(ShardError, match="shares memory"):
            run(a, b)
        assert_close(full(x), before)


@pytest.mark.mesh(2, timeout=300)
def test_a_graph_that_writes_refuses_aliased_captures_and_parameters(mesh):
    _, x, local = joined(mesh)
    module = nn.Module()
    module.weight = nn.Parameter(x, requires_grad=False)
    for function in (lambda t: write_then_read(t, x), lambda t: write_then_read(module.weight, t)):
        with pytest.raises(ShardError, match="shares memory"):
            compiled(function)(local)
    with pytest.raises(ShardError, match="shares memory"):
        compiled(write_then_read)(x, x.to_dtensor())


@pytest.mark.mesh(2, timeout=300)
def test_a_graph_takes_aliases_that_cannot_go_wrong(mesh):
    whole = numbers(mesh, 4, 6)
    x, other = split(whole.clone(), mesh, 0), split(whole.clone(), mesh, 0)
    run = compiled(write_then_read)
    run(x[:, ::2], other[:, 1::2])
    assert_close(full(run(x[:, ::2], x[:, 1::2])), whole[:, 1::2])
    got = compiled(lambda a, b, c: a.zero_().sum() + b.sum() + c.sum() * 0)(x, other, other.to_local())
    assert_close(got, whole.sum())
    flat = numbers(mesh, 4 * mesh.get_local_rank())  # two pieces of one buffer, both empty on rank 0
    a, b = (ShardTensor.from_local(half, mesh, [Shard(0)]) for half in flat.tensor_split(2))
    assert full(compiled(write_then_read)(a, b)).tolist() == [2, 3]
    piece = other.to_local()
    assert_close(compiled(write_then_read, "eager")(other, piece), piece)


@pytest.mark.mesh(2)
def test_detaching_in_place_frees_the_graph(mesh):
    factor = torch.ones(2, device=mesh.device_type)
    x = split(numbers(mesh, 4, 2), mesh, 0).requires_grad_() * factor
    x.sin()
    saved = weakref.ref(factor)
    del factor
    x.detach_()
    assert saved() is None
