"""Under autocast, a synced weight with several uses is cast once, and its gradient is sent once."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import shardwise
from tests.compare import split


class Cell(nn.GRUCell):
    def forward(self, x):
        return super().forward(x, x.cos())


LAYERS = {
    "linear": (lambda: nn.Linear(5, 5), (2, 7, 5), 1),
    "convolution": (lambda: nn.Conv2d(5, 5, 3, padding=1), (2, 5, 7, 4), 2),
    "convolution of a split batch": (lambda: nn.Conv2d(5, 5, 3, padding=1), (3, 5, 7, 4), 0),
    "recurrent cell": (lambda: Cell(5, 5), (7, 5), 0),
}


class Casts(TorchDispatchMode):
    """Counts the casts of tensors that have the shape of a model's weights."""

    def __init__(self, model):
        super().__init__()
        self.shapes, self.count = {p.shape for p in model.parameters()}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op is torch.ops.aten._to_copy.default and args[0].shape in self.shapes
        return op(*args, **kwargs or {})


def rollout(layer, x, steps=4, call=lambda layer, x: layer(x), **options):
    with torch.autocast(x.device.type, torch.bfloat16, **options):
        for _ in range(steps):
            x = call(layer, x).tanh()
    return x.float().sin().sum()


def pair(mesh, name="linear", kind="ragged"):
    make, shape, dim = LAYERS[name]
    layer, x = shardwise.sync(make()), torch.randn(shape)
    return layer, split(x, mesh, dim, kind).requires_grad_(), copy.deepcopy(layer), x.clone().requires_grad_()


def assert_near(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert ours.dtype is torch.float32 and (ours - theirs).norm() <= 0.03 * theirs.norm()


def sent(traced):
    return sum(record.bytes for record in traced.records if record.kind == "bucket")


def gradients(layer):
    return [p.grad for p in layer.parameters()]


@pytest.mark.mesh(2)
@pytest.mark.parametrize("kind", ["ragged", "empty"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_weight_with_several_uses_is_cast_and_sent_once(mesh, name, kind):
    layer, piece, plain, x = pair(mesh, name, kind)
    with shardwise.trace() as traced, Casts(layer) as ours:
        rollout(layer, piece).backward()
    with Casts(plain) as theirs:
        rollout(plain, x).backward()
    assert_near(gradients(layer), gradients(plain))
    assert ours.count == theirs.count == 2 * len(gradients(plain))
    assert sent(traced) == sum(p.numel() for p in plain.parameters()) * (2 if "convolution" in name else 4)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("how", ["eager", "compiled", "ddp", "fsdp"])
def test_under_autocast_a_convolutions_gradients_are_sent_once_in_a_step(mesh, how):
    layer, piece, plain, x = pair(mesh, "convolution")
    model = DistributedDataParallel(layer) if how == "ddp" else layer
    if how == "fsdp":
        fully_shard(layer, mesh=mesh)
    if how == "compiled":
        layer.compile(backend="aot_eager", fullgraph=True)
    with shardwise.trace() as traced:
        for i in range(3):
            with shardwise.no_sync(model) if i < 2 else nullcontext():
                rollout(model, piece.detach(), 1).backward()
            rollout(plain, x, 1).backward()
    assert sent(traced) == (0 if how == "fsdp" else sum(p.nbytes for p in plain.parameters()))
    assert_near([grad.full_tensor() if how == "fsdp" else grad for grad in gradients(layer)], gradients(plain))


@pytest.mark.mesh(2)
@pytest.mark.parametrize("watch", [None, "hook", "retain_grad"])
def test_the_part_of_a_cast_neither_overflows_nor_is_seen_while_gradients_accumulate(mesh, watch):
    model, seen = shardwise.sync(nn.ParameterList([torch.ones(1)])), []
    x = shardwise.shard(torch.tensor([40000.0, 32.0]).half(), 0, mesh)
    with shardwise.no_sync(model):
        cast = model[0].half()
        loss = (x * cast).sum()
        if watch == "hook":
            cast.register_hook(seen.append)
        if watch == "retain_grad":
            cast.retain_grad()
        else:
            del cast
        loss.backward()
    seen += [cast.grad] if watch == "retain_grad" else []
    assert [grad.item() for grad in (*seen, model[0].grad)] == [40032] * (2 if watch else 1)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("name", ["convolution", "convolution of a split batch"])
def test_a_weight_is_not_cast_for_an_op_that_autocast_leaves_alone(mesh, name):
    def call(layer, x):  # which stays in float32 on the CPU
        return torch.convolution(x, layer.weight, layer.bias, [1, 1], [1, 1], [1, 1], False, [0, 0], 1)

    layer, piece, plain, x = pair(mesh, name)
    rollout(layer, piece, 2, call).backward()
    rollout(plain, x, 2, call).backward()
    assert_near(gradients(layer), gradients(plain))


@pytest.mark.mesh(2)
def test_no_cast_outlives_its_autocast_or_a_write_to_its_weight(mesh):
    def losses(layer, x):
        found = [rollout(layer, x)]  # their graphs keep the casts alive
        layer.weight.data.neg_()
        found.append(rollout(layer, x))
        with torch.autocast(x.device.type, torch.bfloat16):
            found.append(rollout(layer, x))
            layer.weight.data.mul_(2)
            found.append(rollout(layer, x, cache_enabled=False))
        return found

    layer, piece, plain, x = pair(mesh)
    assert_close(losses(layer, piece), losses(plain, x), atol=1e-3, rtol=1e-3)
    with torch.autocast(x.device.type, torch.bfloat16):
        before = layer(piece)
        with torch.no_grad():
            layer.weight.zero_()
        assert_close(layer(piece).full_tensor(), layer.bias.bfloat16().expand(before.shape))


@pytest.mark.mesh(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_shared_casts_under_checkpoints(mesh, reentrant):
    def call(layer, x):
        return checkpoint(lambda x: layer(layer(x)), layer(x), use_reentrant=reentrant)

    layer, piece, plain, x = pair(mesh)
    rollout(layer, piece, 2, call).backward()
    rollout(plain, x, 2, lambda layer, x: layer(layer(layer(x)))).backward()
    assert_near(gradients(layer), gradients(plain))


@pytest.mark.mesh(2)
def test_shared_casts_beside_a_use_in_float32_and_in_second_derivatives(mesh):
    def run(layer, x):
        loss = rollout(layer, x, 2, lambda layer, x: layer(x) * layer.bias)
        first = torch.autograd.grad(loss, list(layer.parameters()), create_graph=True)
        (loss + sum(grad.square().sum() for grad in first)).backward()
        return *first, *gradients(layer)

    layer, piece, plain, x = pair(mesh)
    assert_near(run(layer, piece), run(plain, x))
