"""Gradients at the edges of a graph: deferred in buckets, given by the user, sparse, or batched."""

import copy
import io
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.functional import hessian, jacobian
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import shardwise
from shardwise import ShardTensor, full
from shardwise._tensor.weight_grads import buckets, deadlines
from tests.compare import check, split
from tests.helpers.counting import among_fake_ranks, python_calls
from tests.tensor.test_autograd import Scale
from tests.traffic import traffic

pytestmark = pytest.mark.filterwarnings("ignore::shardwise.GatherWarning")
KINDS = ("ragged", "empty")


def synced(*shape):
    return shardwise.sync(nn.ParameterList([torch.randn(shape, dtype=torch.float64)]))[0]


def twin(w):
    return nn.Parameter(w.detach().clone())


def written_between_uses(x, w):
    h = w.clone()
    a = x + h
    h.neg_()
    (a + 3 * (x + h)).sum().backward()


def base_written_between_uses(x, w):
    h = w.clone()
    view = h[None]
    a = x + view
    h.mul_(5)
    (a.sin() + 3 * (x + view)).sum().backward()


def hooked_between_uses(x, w):
    h = w.clone()
    h.register_hook(torch.square)
    a = x + h
    h.neg_().retain_grad()
    (a.sin() + (x + h).cos() + x * h).sum().backward()
    return h.grad


def detached_between_uses(x, w):
    h = w.clone()
    a = x + h
    h.detach_().requires_grad_()
    (a.sin() + x * h).sum().backward()
    return h.grad


def two_outputs_of_one_node(x, w):
    a, b = w.expand(2, 3).unbind()
    a.register_hook(torch.neg)
    (x * a + (x * b).sin() + x * a).sum().backward()


def data_replaced_between_uses(x, w):
    a = x + w
    w.data = w.data * 2
    (a.sin() + (x + w).cos()).sum().backward()


def frozen_between_uses(x, w):
    a = x * w
    b = x * w.requires_grad_(False)
    (a.sin() + b + (x * w.requires_grad_()).cos()).sum().backward()


def asked_for_each_step(x, w):
    h = w.clone()
    loss = ((x * h).sin() + x * w + (x * h).cos()).sum()
    of_h = torch.autograd.grad(loss, h, retain_graph=True)
    loss.backward(inputs=[w], retain_graph=True)
    return of_h, torch.autograd.grad(loss, [w, h])


def some_uses_in_each_pass(x, w):
    a, b, c = (x * w).sin().sum(), (x * w).cos().sum(), (x * w).exp().sum()
    (a + c).backward(retain_graph=True)
    (b + c).backward()


def a_pass_inside_a_hook(x, w):
    inner, middle = (x * w).cos().sum(), x * w
    found = []
    middle.register_hook(lambda grad: found.extend(torch.autograd.grad(inner, w, retain_graph=True)))
    ((middle * w).sum() + inner).backward()
    return found


def written_between_functions(x, w):
    h = w.expand(5, 3).clone()
    a = Scale.apply(x, h)
    h = h.clone()
    b = Scale.apply(x, h).detach()
    h.neg_().retain_grad()
    (a + b + Scale.apply(x, h).sin()).sum().backward()
    return h.grad


@pytest.mark.mesh(2, 3)
@pytest.mark.parametrize(
    "step",
    [
        written_between_uses,
        base_written_between_uses,
        hooked_between_uses,
        detached_between_uses,
        two_outputs_of_one_node,
        data_replaced_between_uses,
        frozen_between_uses,
        asked_for_each_step,
        some_uses_in_each_pass,
        a_pass_inside_a_hook,
        written_between_functions,
    ],
)
def test_uses_of_a_synced_weight_keep_their_own_history(mesh, step):
    x = torch.randn(5, 3, dtype=torch.float64)
    for size, kind in ((1, "empty"), (1 << 20, "ragged")):
        w = synced(3)
        plain = twin(w)
        with patch.object(buckets, "BUCKET_BYTES", size):
            found = step(split(x, mesh, 0, kind), w)
        assert_close((found, w.grad), (step(x, plain), plain.grad))


def accumulated(w, y, given):
    for _ in range(2):
        y.backward(given, retain_graph=True)
    return w.grad


def by_function(w, y, given):
    torch.autograd.backward([y, y.sum()], [given, None])
    return w.grad


def asked(w, y, given):
    return torch.autograd.grad(y, w, given)[0]


def differentiated(w, y, given):
    (first,) = torch.autograd.grad(y, w, given, create_graph=True)
    (first * w).sum().backward()
    return w.grad


def hook_on_the_leaf(w, y, given):
    w.register_hook(lambda grad: grad * given)
    return accumulated(w, y, torch.ones_like(y))


def hook_that_keeps_its_result(w, y, given):
    y.register_hook(lambda grad: given)
    return accumulated(w, y, torch.ones_like(y))


def hook_and_asked(w, y, given):
    y.register_hook(lambda grad: grad * given)
    return asked(w, y, torch.ones_like(y))


@pytest.mark.mesh(2, (2, 2))
@pytest.mark.parametrize(
    "use",
    [accumulated, by_function, asked, differentiated, hook_on_the_leaf, hook_that_keeps_its_result, hook_and_asked],
)
def test_a_plain_tensor_gets_a_plain_gradient_from_a_split_one(mesh, use):
    start, given = torch.randn(4, 4), torch.randn(4, 4)
    for function in (lambda w: w, lambda w: w + 1, lambda w: w * 2, lambda w: w.t().sin()):
        for kind in KINDS:
            w, plain = twin(start), twin(start)
            found = use(w, function(w), split(given, mesh, 0, kind))
            assert type(found) is torch.Tensor
            assert_close(found, use(plain, function(plain), given))


SPARSE = {
    "embedding": lambda table, index: F.embedding(index, table, padding_idx=2, sparse=True),
    "bag": lambda table, index: F.embedding_bag(index, table, sparse=True),
    "gather": lambda table, index: table.gather(0, index, sparse_grad=True),
}


@pytest.mark.mesh(2, 3)
@pytest.mark.parametrize("name", SPARSE)
def test_sparse_gradients_are_dense_if_split(mesh, name):
    table, index = torch.randn(7, 4, requires_grad=True), torch.randint(7, (5, 4))
    SPARSE[name](table, index).sin().sum().backward()
    for table_dim, index_dim in [(0, None), (1, None), (0, 0), (1, 0), (None, 0), (None, 1)]:
        for kind in KINDS:
            plain = shardwise.sync(nn.ParameterList([twin(table)]))[0]
            ours = plain if table_dim is None else split(table, mesh, table_dim, kind)
            picks = index if index_dim is None else split(index, mesh, index_dim, kind)
            SPARSE[name](ours, picks).sin().sum().backward()
            assert ours.grad.is_sparse == (table_dim is None) != isinstance(ours.grad, ShardTensor)
            assert_close(full(ours.grad).to_dense(), table.grad.to_dense())


@pytest.mark.mesh(2)
def test_sparse_gradients_of_local_work_are_summed(mesh):
    index = torch.randint(7, (5,))
    for prepare in (shardwise.sync, lambda model: model):
        layer = prepare(nn.Embedding(7, 3, sparse=True))
        plain = copy.deepcopy(layer)
        shardwise.local_map(lambda index, layer: layer(index))(split(index, mesh, 0), layer).sin().sum().backward()
        plain(index).sin().sum().backward()
        assert_close(layer.weight.grad, plain.weight.grad.to_dense())


@pytest.mark.mesh(2, (2, 2))
def test_batched_gradients(mesh):
    def function(x, w):
        return (x * w).softmax(0)[1:], (x @ w).sin().sum(0)

    def run(x, w, given):
        y = (x * w).sin()
        batched = torch.autograd.grad(y, (x, w, unused), given, is_grads_batched=True, allow_unused=True)
        assert batched[2] is None
        first = jacobian(function, (x, w), vectorize=True)
        second = hessian(lambda w: function(x.detach(), w)[1], w, vectorize=True)
        return [full(t) for t in (*batched[:2], *first[0], *first[1], second)]

    x, w, unused = (torch.randn(shape, requires_grad=True) for shape in [(3, 2), 2, 1])
    given = torch.randn(4, 3, 2)
    want = run(x, w, given)
    for kind, dim in (("ragged", None), ("empty", 1), ("ragged", 0)):
        assert_close(run(split(x, mesh, 0, kind), w, given if dim is None else split(given, mesh, dim, kind)), want)


class Mixed(nn.Module):
    """One split parameter and three plain ones, which pass through each kind of hook of ours."""

    def __init__(self, mesh=None):
        super().__init__()
        torch.manual_seed(1)
        table = torch.randn(4, 6)
        self.table = nn.Parameter(table if mesh is None else split(table, mesh, 0))
        self.scale, self.shift, self.gate = (nn.Parameter(torch.randn(shape)) for shape in (6, 6, (4, 6)))

    def forward(self):
        return Scale.apply(self.table * self.scale + self.shift, self.gate).sin().sum() + self.table.view(3, 8)[1].sum()


def reloaded(model, **options):
    model.load_state_dict({name: x * 2 for name, x in model.state_dict().items()}, **options)


def emptied(model):
    state = {name: x.clone() for name, x in model.state_dict().items()}
    model.to_empty(device=model.scale.device).load_state_dict(state)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("flag", [None, "swap", "overwrite"])
def test_a_synced_model_can_be_converted_and_keeps_its_buckets(mesh, flag):
    def step(model):
        model.zero_grad()
        loss = model()
        with traffic() as seen:
            loss.backward()
        assert all((type(p.grad) is ShardTensor) == (type(p) is ShardTensor) for p in model.parameters())
        return [full(p.grad) for p in model.parameters()], seen.count

    changes = [nn.Module.double, lambda m: m.to(torch.float32), reloaded, lambda m: reloaded(m, assign=True), emptied]
    set_flag = getattr(torch.__future__, f"set_{flag}_module_params_on_conversion") if flag else bool
    model, plain = shardwise.sync(Mixed(mesh)), Mixed()
    count = step(model)[1]
    assert count < step(Mixed(mesh))[1]
    for change in changes:
        change(plain)
        set_flag(True)
        try:
            change(model)
        finally:
            set_flag(False)
        assert_close(step(model), (step(plain)[0], count))
        assert model.table.grad.piece_sizes() == model.table.piece_sizes()


@pytest.mark.mesh(2)
def test_a_marked_parameter_can_be_stored(mesh):
    w, file = synced(3), io.BytesIO()
    Scale.apply(split(torch.ones(4, 3), mesh, 0) * w, w).sum().backward()
    torch.save(w, file)
    assert_close(torch.load(io.BytesIO(file.getvalue()), weights_only=True), w)


class Largest(TorchDispatchMode):
    """Notes the most bytes that any op has allocated for a plain result."""

    bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if shardwise.ShardTensor in types:
            return NotImplemented
        result = op(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and not result.is_meta:
            self.bytes = max(self.bytes, result.untyped_storage().nbytes())
        return result


@pytest.mark.mesh(3)
@pytest.mark.parametrize(
    "line", ["y[:] = w", "y[2:] = w", "y[:, 1:] = w[1:]", "y[...] = w[0]", "y.mul_(w.expand_as(y))", "y += w"]
)
def test_writing_a_broadcast_weight_allocates_only_pieces(mesh, line):
    def function(x, w):
        names = {"y": x * 2, "w": w}
        exec(line, names)
        return names["y"]

    x, w = torch.randn(90, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    check(function, [x, w], [split(x, mesh, 0, "empty"), w])
    part = split(x, mesh, 0, "chunk")
    with Largest() as largest:
        function(part, w).square().sum().backward()
    assert 0 < largest.bytes < x.nbytes / 2


def test_a_deep_copys_first_step_is_linear_in_its_layers():
    def calls(layers):
        model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers)))
        deadlines.mark_synced(model)
        duplicate = copy.deepcopy(model)
        with python_calls() as counted:
            duplicate(x)
        return counted.total()

    with among_fake_ranks(0, 2) as mesh:
        x = shardwise.shard(torch.ones(4, 2), 0, mesh)
        calls(2)
        assert calls(40) <= 4.1 * calls(10)
