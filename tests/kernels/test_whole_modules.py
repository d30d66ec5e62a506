"""A submodule, class or function that the user has named runs on whole tensors, without a warning."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils import dlpack
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import ShardError, ShardTensor, full
from tests.compare import check, split
from tests.large import large_from

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("error::shardwise.GatherWarning")]


@torch.compiler.disable
def doubled_in_cpp(x):
    torch.from_dlpack(dlpack.to_dlpack(x)).mul_(2)


class Head(nn.Module):
    """It gathers with a warning unless it runs whole, and writes to two arguments."""

    def __init__(self, takes_memory):
        super().__init__()
        self.linear, self.takes_memory = nn.Linear(4, 4), takes_memory

    def forward(self, x, *, state):
        x.mul_(3)
        if self.takes_memory:
            doubled_in_cpp(state["rows"])
        state["middle"] = x.flatten().mode().values
        return self.linear(x) * state["rows"], x.square().sum(1)


class Model(nn.Module):
    def __init__(self, takes_memory=False):
        super().__init__()
        self.stem, self.layers = nn.Linear(4, 4), nn.ModuleList(Head(takes_memory) for _ in range(2))

    def forward(self, x):
        h, state = self.stem(x), {"rows": torch.ones(7, 4) if self.layers[0].takes_memory else x.detach().cos()}
        first, sums = self.layers[0](h, state=state)
        state["rows"] = x.detach() + state["rows"]
        second, _ = self.layers[1](first, state=state)
        return second + h + state["rows"] * state["middle"], sums


def call(model, x):
    return model(x)


def compare(model, reference, x):
    found = []
    for module in (reference, model):
        leaf = x.clone().requires_grad_()
        y, sums = module(leaf)
        found.append((full(y), full(sums), torch.autograd.grad(y.mean() + sums.mean(), [leaf, *module.parameters()])))
    assert_close(found[1], found[0])
    return y, sums


@pytest.mark.mesh(2, 3)
@pytest.mark.parametrize("takes_memory", [False, True])
def test_a_named_submodule_runs_whole(mesh, takes_memory):
    reference, x = Model(takes_memory).double(), torch.randn(7, 4).double()
    model = shardwise.split(copy.deepcopy(reference), 0, mesh, whole=["layers.*"])
    compiled = torch.compile(model, backend="aot_eager", fullgraph=not takes_memory)
    with large_from(64):
        for module in (model, copy.deepcopy(model), *[compiled] * (mesh.size() == 2)):
            y, sums = compare(module, reference, x)
            assert y.piece_sizes() == sums.piece_sizes() == shardwise.shard(x, 0, mesh).piece_sizes()


@pytest.mark.mesh(2)
def test_copies_and_unsplit(mesh):
    shardwise.init()
    torch.manual_seed(0)
    reference, x = Model(True), torch.randn(7, 4)
    model = copy.deepcopy(reference)
    for _ in range(2):
        shardwise.split(model, 0, whole=["layers.0", "layers.1"])
    for other in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        compare(other, reference, x)
        shardwise.unsplit(other)
        assert [vars(module).keys() for module in other.modules()] == [vars(m).keys() for m in reference.modules()]
    shallow = copy.copy(model.layers[0])
    shallow.takes_memory, state = False, {"rows": split(torch.ones(7, 4), mesh, 0)}
    shallow(split(x, mesh, 0), state=state)
    assert_close(full(state["rows"]), torch.ones(7, 4))


@pytest.mark.mesh(2, (2, 2))
def test_rule_without_dims_names_a_module_a_class_or_a_function(mesh):
    class Median(nn.Linear):
        def forward(self, x):
            return super().forward(x) * x.flatten().mode().values

    def halves(x, first, second):
        first.add_(1)
        return second * x.flatten().mode().values

    x, model = torch.randn(7, 4, requires_grad=True), shardwise.sync(Model(True), mesh)
    for kernel in (*model.layers, Median, halves):
        shardwise.rule(kernel)
    for kind in ("ragged", "empty"):
        parts = [split(x, mesh, 0, kind)]
        check(call, [x], parts, model, rtol=1e-4, atol=1e-4)
        y = check(lambda m, x: checkpoint(m, x, use_reentrant=False), [x], parts, shardwise.sync(Median(4, 3), mesh))
        assert type(y) is ShardTensor and y.piece_sizes() == parts[0].piece_sizes()
        check(lambda x: halves(x, x[:5], x[2:]), [x.detach()], [parts[0].detach()])


@pytest.mark.mesh(2)
def test_errors_name_the_module(mesh):
    for whole, message in (("head", "whole='head', but Model has no such submodule"), ("layers", "has no forward")):
        with pytest.raises(ShardError, match=message):
            shardwise.split(Model(), 0, mesh, whole=[whole])
    model = shardwise.split(Model(True), 0, mesh, whole=["layers.0"])
    with pytest.raises(ShardError, match=r'asked for the memory .* Pass whole=\["layers.1"\] to shardwise.split'):
        model(torch.randn(7, 4))


@pytest.mark.mesh(2)
def test_a_named_class_or_function_compiles(mesh):
    class Middle(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + x.flatten().mode().values

        @staticmethod
        def backward(ctx, grad):
            return grad * grad.flatten().mode().values

    def scaled(x, w):
        return x.mul_(w.detach()) * x.flatten().mode().values * w

    def function(x, w):
        return scaled(Middle.apply(x).sin(), w)

    shardwise.rule(Middle), shardwise.rule(scaled)
    torch.manual_seed(0)
    x, w = torch.randn(7, 5, requires_grad=True), torch.randn(5, requires_grad=True)
    run = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert type(check(function, [x, w], [split(x, mesh, 0), w], run=run)) is ShardTensor


@pytest.mark.plans
def test_plan_counts_the_gather():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Tanh()), torch.ones(4096, 64)

    def peak():
        return shardwise.plan(lambda x: model(x).sum().backward(), x, dim=0, ranks=8).peak

    before = peak()
    shardwise.rule(model[1])
    assert before < x.nbytes < 2 * x.nbytes < peak()
