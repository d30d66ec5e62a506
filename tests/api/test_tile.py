"""`tile`."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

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
