"""`tile`."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import shardwise
from shardwise import ShardError
from tests.compare import KINDS, check, split
from tests.helpers.saved import saved_bytes


def mlp(*more):
    torch.manual_seed(0)
    return nn.Sequential(nn.RMSNorm(4), nn.Linear(4, 32), nn.SiLU(), *more, nn.Linear(32, 3)).double()


def tokens():
    return torch.randn(2, 13, 4, dtype=torch.float64, requires_grad=True)


@pytest.mark.mesh(3, (2, 2))
def test_values_and_gradients(mesh):
    whole, layers = tokens(), shardwise.sync(mlp())
    for size in (1, 3, 13):
        shardwise.tile(layers, -2, size)
        for kind in KINDS:
            for dims in ((1, 0), (0, None), (2, 1), (1, 1)):
                parts = [split(whole, mesh, dims[: mesh.ndim], kind)]
                check(nn.Sequential.forward, [whole], parts, layers, lambda f, x: f(x))
        check(nn.Sequential.forward, [whole], parts, layers, lambda f, x: checkpoint(f, x, use_reentrant=False))
        check(nn.Sequential.forward, [whole], [whole], layers, lambda f, x: f(x))


@pytest.mark.mesh(2)
def test_it_saves_only_its_input_and_sends_no_more(mesh):
    x, costs = split(tokens()[:1].detach().requires_grad_(), mesh, (1,), "ragged"), []
    for layers in (mlp(), shardwise.tile(mlp(), 1, 2)):
        shardwise.split(layers, 1)
        with shardwise.trace() as trace:
            with saved_bytes([*layers.parameters(), x]) as saved:
                loss = layers(x).sum()
            loss.backward()
        costs.append((saved.bytes, sum(record.bytes for record in trace.records if record.backward)))
    assert costs[0][0] > costs[1][0] == 0 and costs[0][1] == costs[1][1] > 0


@pytest.mark.mesh(3)
def test_dropout_is_repeated_in_backward_and_keeps_the_generators_in_step(mesh):
    x = split(tokens(), mesh, (1,), "empty")
    y = shardwise.tile(nn.Dropout(), 1, 2)(x)
    (grad,) = torch.autograd.grad(y.sum(), x)
    assert_close((grad * x).full_tensor(), y.full_tensor())
    assert 0 < (y == 0).sum() < y.numel()
    assert len(shardwise.collectives.all_gather(torch.rand(1), 0, mesh).unique()) == 1


@pytest.mark.mesh(2)
def test_under_fsdp2(mesh):
    whole, want, layers = tokens(), mlp(), shardwise.tile(mlp(), 1, 2)
    fully_shard(layers[1], mesh=mesh)
    shardwise.split(fully_shard(layers, mesh=mesh), 1)
    for model in (want, layers):
        model(whole).square().sum().backward()
    assert_close([w.grad.full_tensor() for w in layers.parameters()], [w.grad for w in want.parameters()])


def test_copies_run_their_own_weights_and_compile():
    x, layers = tokens(), shardwise.tile(mlp(), 1, 5)
    for other in (copy.deepcopy(layers), pickle.loads(pickle.dumps(layers))):
        nn.init.zeros_(other[-1].weight)
        assert_close(other(x), other[-1].bias.expand(2, 13, 3))
    assert_close(torch.compile(lambda x: layers(x) + 1, backend="aot_eager")(x), mlp()(x) + 1)


def test_refusals():
    with pytest.raises(ShardError, match="rows from 1 up"):
        shardwise.tile(mlp(), 1, 0)
    with pytest.raises(ShardError, match="takes one tensor that has dim 3"):
        shardwise.tile(mlp(), 3)(tokens())
    with pytest.raises(ShardError, match="takes one tensor"):
        shardwise.tile(nn.Bilinear(4, 4, 4), 1)(tokens(), tokens())
    with pytest.raises(ShardError, match="but gave a tuple"):
        shardwise.tile(nn.GRU(4, 4).double(), 1, 5)(tokens())


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


MIXING = {
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
    "causal sum": lambda: Applying(lambda x: x.cumsum(1)),
    "reversed sum": lambda: Applying(lambda x: x.flip(1).cumsum(1).flip(1)),
    "centring": lambda: Applying(lambda x: x - x.mean(1, keepdim=True)),
    "positions": lambda: Applying(lambda x: x + torch.arange(x.shape[1])[:, None]),
}


@pytest.mark.mesh(3, (2, 2))
def test_a_module_that_mixes_rows_is_refused(mesh):
    whole = tokens()
    for x in whole, *(split(whole, mesh, (1, 0)[: mesh.ndim], kind) for kind in KINDS):
        for make in MIXING.values():
            layers = shardwise.tile(make().double(), 1, 2)
            for _ in range(2):
                with pytest.raises(ShardError, match="depends on the other rows or on its position"):
                    layers(x)


@pytest.mark.mesh(2)
def test_trying_the_rows_leaves_no_trace(mesh):
    """The first call gives what a later one does, also where a selective checkpoint replays its products."""
    x, layers, found = split(tokens(), mesh, (1,), "ragged"), shardwise.tile(mlp(nn.Dropout()), 1, 2), []
    selective = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default, torch.ops.aten.mm.default])
    for _ in range(2):
        torch.manual_seed(1)
        with shardwise.no_gather():
            y = checkpoint(layers, x, use_reentrant=False, context_fn=selective)
            (grad,) = torch.autograd.grad(y.square().sum(), x)
        found.append([y.full_tensor(), grad.full_tensor(), torch.rand(1)])
    assert_close(*found)


@pytest.mark.oldest_torch
@pytest.mark.mesh(2)
def test_the_first_call_under_autocast_has_all_gradients(mesh):
    whole, found = tokens().detach().float(), []
    for x, size in (whole, 13), (whole, 2), (split(whole, mesh, (1,), "ragged"), 2):
        layers = shardwise.tile(mlp().float(), 1, size)
        with torch.autocast(whole.device.type, torch.bfloat16):
            loss = layers(x).float().square().mean()
        found.append(torch.autograd.grad(loss, list(layers.parameters())))
        assert_close(found[-1], found[0], rtol=0.05, atol=0.01)
