"""Optimizers, clipping, loss scaling and activation checkpointing, with plain and split parameters in one model."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import full
from tests.compare import check, split
from tests.traffic import traffic


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.position, self.gain = nn.Parameter(torch.randn(3, 7)), nn.Parameter(torch.randn(3, 1))
        self.body = nn.Sequential(nn.Conv1d(3, 3, 3, padding=1), nn.GroupNorm(1, 3), nn.Dropout(0.0), nn.Tanh())

    def block(self, x):
        return self.body(x + self.position)

    def forward(self, x, run=lambda block, x: block(x)):
        return (run(self.block, run(self.block, x * self.gain))).sin().mean()


def pair(mesh, dtype=torch.float64):
    """One process's model and the split one, each with the function that places its input."""
    plain = Network().to(dtype)
    model = copy.deepcopy(plain)
    space = mesh if mesh.ndim == 1 else mesh["x"]
    model.position = nn.Parameter(split(plain.position.detach(), space, 1, "empty"))
    if mesh.ndim == 2:
        model.gain = nn.Parameter(split(plain.gain.detach(), mesh["y"], 0))
    return (plain, lambda x: x), (shardwise.sync(model), lambda x: split(x, space, 2, "empty"))


def batches(count, dtype=torch.float64):
    return torch.randn(
        count, 2, 3, 7, dtype=dtype, generator=torch.Generator(torch.get_default_device()).manual_seed(1)
    )


def values(model):
    return [full(p.detach()) for p in model.parameters()]


FUSABLE = [partial(optim.SGD, momentum=0.9), partial(optim.Adam, amsgrad=True), optim.AdamW, optim.Adagrad]
OTHERS = [optim.RMSprop, optim.Adamax, optim.NAdam, optim.RAdam, optim.Adadelta, optim.Rprop, optim.ASGD]


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize("way", ["loop", "foreach", "fused"])
def test_optimizers(mesh, way):
    options = {"foreach": False} if way == "loop" else {way: True}
    for make in FUSABLE if way == "fused" else [*FUSABLE, *OTHERS, optim.Adafactor]:
        found = []
        for model, _ in pair(mesh):
            optimizer, generator = (
                make(model.parameters(), lr=0.1, **options),
                torch.Generator(torch.get_default_device()).manual_seed(1),
            )
            for _ in range(3):
                for p in model.parameters():
                    p.grad = torch.empty_like(p).copy_(torch.randn(p.shape, dtype=p.dtype, generator=generator))
                with shardwise.no_gather():
                    optimizer.step()
            found.append(values(model))
        assert_close(*found, msg=lambda text, make=make: f"{make}: {text}")


@pytest.mark.mesh((2, 2))
def test_foreach_ops_on_lists_that_span_meshes(mesh):
    def run(xs, ys):
        weights = torch.tensor([1.0, 2.0, 3.0], device="cpu")
        return torch._foreach_addcmul(xs, xs, ys, weights), torch._foreach_pow(2.0, xs)

    wholes = list(torch.randn(3, 5, 2, dtype=torch.float64))
    parts = [split(wholes[0], mesh["x"], 0), wholes[1], split(wholes[2], mesh["y"], 1, "empty")]
    check(lambda *xs: run(xs, xs[::-1]), wholes, parts)


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize(("norm", "foreach"), [(2, None), (2, False), (1, True), (torch.inf, None)])
def test_accumulated_and_clipped_gradients(mesh, norm, foreach):
    found = []
    for model, place in pair(mesh):
        optimizer, norms = optim.SGD(model.parameters(), 1.0), []
        for step in batches(4).chunk(2):
            for x in step:
                model(place(x)).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.05, norm, True, foreach))
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        assert type(norms[0]) is torch.Tensor and min(norms) > 0.05
        found.append((norms, values(model)))
    assert_close(*found)


@pytest.mark.mesh(3)
def test_clipping_takes_one_collective_and_all_ranks_see_a_nan(mesh):
    parameters = [nn.Parameter(split(torch.ones(4, 2), mesh, dim, "empty")) for dim in (0, 1)]
    for p in parameters:
        p.grad = torch.ones_like(p)
    with traffic() as seen:
        assert nn.utils.clip_grad_norm_(parameters, 1.0).item() == pytest.approx(4)
    assert seen.count == 1
    parameters[0].grad[-1] = torch.nan
    for norm in (2, torch.inf):
        with pytest.raises(RuntimeError, match="non-finite"):
            nn.utils.clip_grad_norm_(parameters, 1.0, norm, error_if_nonfinite=True)


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_in_one_piece_skips_the_step_on_all_ranks(mesh, fused):
    found = []
    for model, place in pair(mesh, torch.float32):
        optimizer = optim.SGD(model.parameters(), 0.1, fused=fused)
        scaler, history = torch.amp.GradScaler(mesh.device_type, 64.0, growth_interval=2), []
        for step, x in enumerate(batches(4, torch.float32)):
            scaler.scale(model(place(x))).backward()
            if step == 1:
                model.position.grad[:, -1] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            history.append([value.clone() for value in values(model)])
            assert scaler.get_scale() == [64, 32, 32, 64][step]
        assert_close(history[1], history[0], atol=0, rtol=0)
        found.append(history)
    assert_close(*found)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("overflowing", [0, 1])
def test_loss_scaling_over_dtensors_and_split_parameters(mesh, overflowing):
    ones = torch.ones(4)
    parameters = [nn.Parameter(split(ones, mesh, 0)), nn.Parameter(distribute_tensor(ones, mesh, [Shard(0)]))]
    optimizer, scaler = optim.SGD(parameters, 1.0), torch.amp.GradScaler(mesh.device_type, 4.0)
    for overflows in (False, True):
        scaler.scale(torch.ones(()))
        for p in parameters:
            p.grad = torch.ones_like(p)
        if overflows and dist.get_rank() == 1:
            parameters[overflowing].grad.to_local().fill_(torch.inf)
        scaler.step(optimizer)
        scaler.update()
        assert_close([p.full_tensor() for p in parameters], [ones * 0.75] * 2)
    assert scaler.get_scale() == 2


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_with_dropout(mesh, reentrant):
    found = []
    for (model, place), run in zip(
        pair(mesh), (lambda f, x: f(x), partial(checkpoint, use_reentrant=reentrant)), strict=True
    ):
        model.body[2].p, optimizer = 0.3, optim.SGD(model.parameters(), 0.5)
        torch.manual_seed(2)
        with shardwise.exact_random():
            for x in batches(3):
                model(place(x), run).backward()
                optimizer.step()
                optimizer.zero_grad()
        found.append(values(model))
    assert_close(*found)
