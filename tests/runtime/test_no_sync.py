"""Gradient accumulation under `no_sync`, against one process."""

import copy
import itertools
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import ShardError
from shardwise._tensor.weight_grads import buckets
from tests.compare import split
from tests.traffic import on_all_ranks, traffic


class Network(nn.Module):
    """`tied` is used twice, `early` only if asked for, and `scale` only through a function."""

    def __init__(self):
        super().__init__()
        self.tied, self.norm, self.early = nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4)
        self.scale = nn.Parameter(torch.randn(4))

    def forward(self, x, early=False, scaled=False):
        x = self.tied(self.norm(self.tied(x)).tanh())
        x = x * (1 + self.scale) if scaled else x
        return (self.early(x) if early else x).sin().mean()


def gradients(model):
    return [None if weight.grad is None else weight.grad.clone() for weight in model.parameters()]


def accumulate(model, batches, loss=lambda model, x, i: model(x)):
    for i, x in enumerate(batches):
        with shardwise.no_sync(model) if i < len(batches) - 1 else nullcontext():
            loss(model, x, i).backward()


def every_kind_of_use(model, batches):
    def loss(model, x, i):
        return model(x, early=i < 2, scaled=i != 1) + model.tied.weight.square().sum() * i

    for set_to_none in (False, True):
        model.zero_grad(set_to_none)
        accumulate(model, batches, loss)
        accumulate(model, batches[::-1], loss)


def checkpointed(model, batches):
    def loss(model, x, i):
        x = checkpoint(model.tied, model.early(x), use_reentrant=True)
        return checkpoint(model, x, use_reentrant=False)

    accumulate(model, batches, loss)


def forward_outside(model, batches):
    losses = [model(x) for x in batches]
    accumulate(model, batches, lambda model, x, i: losses[i])


def stepped_early(model, batches):
    for options in ({"foreach": True}, {"fused": True}):
        optimizer = torch.optim.SGD(model.parameters(), 0.5, **options)
        with shardwise.no_sync(model):
            model(batches[0]).backward()
            optimizer.step()
            model(batches[1]).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    return norm, list(model.parameters())


def dropped(model, batches):
    for drop in (model.zero_grad, lambda: model.zero_grad(False), lambda: setattr(model.tied.weight, "grad", None)):
        with shardwise.no_sync(model):
            model(batches[0], early=True).backward()
        drop()
        model(batches[1]).backward()


def asked_for(model, batches):
    found = []

    def loss(model, x, i):
        found.append(torch.autograd.grad(model(x), model.tied.weight))
        model(x).backward(inputs=[model.norm.weight])
        (first,) = torch.autograd.grad(model(x), model.tied.weight, create_graph=True)
        return first.square().sum()

    accumulate(model, batches, loss)
    return found


def hooked(model, batches):
    seen = []
    model.tied.weight.register_hook(torch.square)
    model.tied.bias.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))

    def loss(model, x, i):
        if i == 2:
            model.norm.weight.register_hook(torch.square)
        return model(x)

    accumulate(model, batches, loss)
    return seen


def frozen_after_forward(model, batches):
    def loss(model, x, i):
        found = model.requires_grad_()(x)
        model.norm.requires_grad_(i == 0)
        return found

    accumulate(model, batches, loss)


def with_a_module_hook(model, batches):
    seen = []
    model.norm.register_full_backward_hook(lambda *_: seen.append(gradients(model.norm)))
    accumulate(model, batches)
    return seen


def with_a_scaler(model, batches):
    scaler, optimizer = torch.amp.GradScaler(batches[0].device.type), torch.optim.SGD(model.parameters(), 0.5)
    for factor in (torch.inf, 1):
        model.zero_grad()
        accumulate(model, batches, lambda model, x, i, factor=factor: scaler.scale(model(x) * (1 if i else factor)))
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale(), list(model.parameters())


STEPS = [every_kind_of_use, checkpointed, forward_outside, stepped_early, dropped, asked_for, hooked]


def micro_batches(mesh, dtype=torch.float64, kinds=("ragged", "empty", "last")):
    wholes = [torch.randn(7, 4, dtype=dtype) for _ in kinds]
    return wholes, [split(x, mesh, 0, kind) for x, kind in zip(wholes, kinds)]


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize("step", [*STEPS, frozen_after_forward, with_a_module_hook, with_a_scaler])
def test_accumulated_gradients_equal_one_process(mesh, step):
    wholes, parts = micro_batches(mesh)
    for size in (1, 1 << 20):
        model = shardwise.sync(Network().double())
        plain = copy.deepcopy(model)
        want = step(plain, wholes), gradients(plain)
        with patch.object(buckets, "BUCKET_BYTES", size):
            assert_close((step(model, parts), gradients(model)), want)
        assert_close(*on_all_ranks(gradients(model))[:2], atol=0, rtol=0)
        assert "grad" not in vars(nn.Parameter)


TOLERANCE = {torch.float32: {}, torch.bfloat16: {"atol": 0.01, "rtol": 0.02}}


@pytest.mark.mesh(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_are_sent_once_and_accumulate_in_place(mesh, dtype):
    wholes, parts = micro_batches(mesh, dtype)
    model = Network().to(dtype)  # which `no_sync` need not find synced
    plain = copy.deepcopy(model)
    accumulate(model, parts)
    stored, losses = model.tied.weight.grad, [model(x, early=i == 0) for i, x in enumerate(parts)]
    model.zero_grad(set_to_none=False)
    with traffic() as inside, shardwise.no_sync(model):
        losses[0].backward()
        losses[1].backward()
    with traffic() as outside:
        losses[2].backward()
    assert (inside.count, outside.sent) == (0, sum(w.nbytes for w in model.parameters()) - model.scale.nbytes)
    accumulate(plain, wholes, lambda model, x, i: model(x, early=i == 0))
    with traffic() as later:
        assert_close(gradients(model), gradients(plain), **TOLERANCE[dtype])
    assert later.count == 0 and model.tied.weight.grad is stored


@pytest.mark.mesh(2)
def test_a_hook_on_one_rank_sees_whole_gradients(mesh):
    wholes, parts = micro_batches(mesh)
    model = shardwise.sync(Network().double())
    plain, seen, want = copy.deepcopy(model), [], []
    if mesh.get_local_rank() == 0:
        model.tied.weight.register_hook(lambda grad: seen.append(grad.clone()))
        plain.tied.weight.register_hook(lambda grad: want.append(grad.clone()))
    accumulate(model, parts)
    accumulate(plain, wholes)
    assert_close((seen, gradients(model)), (want, gradients(plain)))


@pytest.mark.mesh(2)
def test_one_rank_may_train_a_plain_model_between_micro_batches(mesh):
    wholes, parts = micro_batches(mesh)
    model = shardwise.sync(Network().double())
    plain, probe = copy.deepcopy(model), copy.deepcopy(model)
    with shardwise.no_sync(model):
        model(parts[0]).backward()
    torch.autograd.grad(model(parts[1]), model.tied.weight)
    if mesh.get_local_rank() == 0:
        probe(wholes[0]).backward()
    model(parts[1]).backward()
    accumulate(plain, wholes[:2])
    assert_close(gradients(model), gradients(plain))


@pytest.mark.diverges
@pytest.mark.mesh(2)
def test_an_early_read_on_one_rank_is_named_and_not_taken_for_a_bucket_as_large(mesh):
    model, parts = shardwise.sync(Network().double()), micro_batches(mesh)[1]
    first, last = model(parts[0]), model(parts[1])
    with shardwise.no_sync(model):
        first.backward()
    with pytest.raises(ShardError, match=r"read of \.grad while gradients accumulate"):
        gradients(model) if mesh.get_local_rank() == 0 else last.backward()
    model.zero_grad()


@pytest.mark.mesh(2)
def test_an_unsent_gradient_cannot_be_read_during_backward(mesh):
    model, (x, *_) = shardwise.sync(Network().double()), micro_batches(mesh)[1]
    with shardwise.no_sync(model):
        model(x).backward()
    loss = model(x)
    loss.register_hook(lambda grad: model.norm.weight.grad)
    with pytest.raises(ShardError, match="only this rank's part"):
        loss.backward()
    model.zero_grad()
    with pytest.raises(ShardError, match=r"takes the nn\.Module"):
        shardwise.no_sync(model.parameters())


@pytest.mark.mesh(2)
def test_a_float16_gradient_does_not_overflow(mesh):
    model = shardwise.sync(nn.ParameterList([torch.ones(1, dtype=torch.float16)]))
    x = split(torch.tensor([40000.0, 0], dtype=torch.float16), mesh, 0, "chunk")
    with shardwise.no_sync(model):
        (x * model[0]).sum().backward()
    assert model[0].grad.item() == 40000


@pytest.mark.mesh((2, 2))
@pytest.mark.parametrize("wrapper", ["ddp", "ddp with views", "ddp that sends every pass", "fsdp"])
def test_accumulation_beside_replicas(mesh, wrapper):
    def loss(model, x, i):
        return model(x, early=i == 0, scaled=True)

    wholes = [torch.randn(2, 7, 4, dtype=torch.float64) for _ in range(3)]
    parts = [split(x[mesh.get_local_rank("x")], mesh["y"], 0, "empty") for x in wholes]
    model = shardwise.sync(Network().double())
    plain = copy.deepcopy(model)
    if wrapper == "fsdp":
        wrapped = fully_shard(model, mesh=mesh["x"])
    else:
        options = {"find_unused_parameters": True, "gradient_as_bucket_view": "views" in wrapper}
        wrapped = DistributedDataParallel(model, process_group=mesh.get_group("x"), **options)
    for _ in range(2):
        for i, x in enumerate(parts):
            keeps = i < 2
            with (
                wrapped.no_sync() if keeps and wrapper in ("ddp", "ddp with views") else nullcontext(),
                shardwise.no_sync(wrapped) if keeps else nullcontext(),
            ):
                loss(wrapped, x, i).backward()
        accumulate(plain, wholes, loss)
        assert_close([x.full_tensor() if wrapper == "fsdp" else x for x in gradients(model)], gradients(plain))


class Experts(nn.Module):
    """Each sample chooses its experts, and whether they get the split input or its plain mean."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleDict({name: nn.Linear(4, 4) for name in "abc"})

    def forward(self, x, route):
        return sum(self.experts[name.lower()](x.mean(0) if name.isupper() else x).sin().mean() for name in route)


ROUTES = {
    "early in one replica": (["ab", "a", "a"], ["a", "a", "a"]),
    "early in one, last in the other": (["ab", "a", "a"], ["a", "a", "ab"]),
    "nothing in common": (["a", "a", "b"], ["c", "c", "a"]),
    "plain in the last pass": (["ab", "a", "aB"], ["a", "a", "ab"]),
}


@pytest.mark.mesh((2, 2))
@pytest.mark.parametrize("ddp_waits", [True, False])
def test_replicas_may_use_different_weights(mesh, ddp_waits):
    wholes, replica = torch.randn(2, 7, 4, dtype=torch.float64), mesh.get_local_rank("x")
    x = split(wholes[replica], mesh["y"], 0, "ragged")
    for (name, routes), views in itertools.product(ROUTES.items(), (False, True)):
        model = shardwise.sync(Experts().double())
        plain, options = copy.deepcopy(model), {"find_unused_parameters": True, "gradient_as_bucket_view": views}
        wrapped = DistributedDataParallel(model, process_group=mesh.get_group("x"), **options)
        for route in routes[replica][:-1]:
            with wrapped.no_sync() if ddp_waits else nullcontext(), shardwise.no_sync(model):
                wrapped(x, route).backward()
        wrapped(x, routes[replica][-1]).backward()
        (sum(plain(whole, route) for whole, own in zip(wholes, routes) for route in own) / 2).backward()
        for found in on_all_ranks(gradients(model)):
            assert_close(found, gradients(plain), msg=name)


@pytest.mark.mesh((2, 2))
@pytest.mark.parametrize("hooked", ["weight", "module"])
def test_a_hook_in_one_replica_only_beside_a_ddp_that_sends_every_pass(mesh, hooked):
    wholes = [torch.randn(2, 7, 4, dtype=torch.float64) for _ in range(3)]
    parts = [split(x[mesh.get_local_rank("x")], mesh["y"], 0, "ragged") for x in wholes]
    model = shardwise.sync(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).double())
    plain = copy.deepcopy(model)
    if hooked == "weight" and not any(mesh.get_coordinate()):
        model[2].weight.register_hook(lambda grad: None)
    if hooked == "module" and not mesh.get_local_rank("x"):
        model[2].register_full_backward_hook(lambda *args: None)
    wrapped = DistributedDataParallel(model, process_group=mesh.get_group("x"))
    for one, batches in ((wrapped, parts), (plain, wholes)):
        accumulate(one, batches, lambda model, x, i: model(x).sin().mean())
    assert_close(gradients(model), gradients(plain))


@pytest.mark.mesh(2, timeout=600)
@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_model_sends_its_gradients_once_with_the_same_graph(mesh, backend, fullgraph):
    wholes, parts = micro_batches(mesh, kinds=["ragged"] * 3)
    model, counter = shardwise.sync(Network().double()), CompileCounterWithBackend(backend)
    plain, compiled = copy.deepcopy(model), torch.compile(model, backend=counter, fullgraph=fullgraph)

    def loss(model, x, i):
        return model(x, scaled=True) + model.norm.weight.square().sum()

    for _ in range(2):
        losses = [loss(compiled, x, 0) for x in parts]
        with shardwise.no_sync(compiled):
            losses[0].backward()
            with traffic() as seen:
                losses[1].backward()
            asked = torch.autograd.grad(compiled(parts[0], scaled=True), model.tied.weight)
        losses[2].backward()
        accumulate(plain, wholes, loss)
        with traffic() as later:
            assert_close(gradients(model), gradients(plain))
        assert_close(asked, torch.autograd.grad(plain(wholes[0], scaled=True), plain.tied.weight))
        assert (seen.sent, later.count) == (model.scale.nbytes, 0)
    assert counter.frame_count == 1


@pytest.mark.mesh(2, timeout=600)
def test_one_rank_may_compile_and_the_optimizer_be_compiled_while_gradients_are_unsent(mesh):
    wholes, parts = micro_batches(mesh)
    model = shardwise.sync(nn.Linear(4, 2).double())
    plain = copy.deepcopy(model)
    step = torch.compile(torch.optim.SGD(model.parameters(), 0.5).step, backend="aot_eager")
    for i in range(2):
        with shardwise.no_sync(model):
            model(parts[i]).sin().sum().backward()
            if mesh.get_local_rank():
                torch.compile(model, backend="aot_eager")(wholes[2])
        step()
        plain(wholes[i]).sin().sum().backward()
        torch.optim.SGD(plain.parameters(), 0.5).step()
        assert_close(model.state_dict(), plain.state_dict())
