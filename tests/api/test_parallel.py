"""The tensor-parallel styles in eager mode, against the same model in one process."""

import copy
import inspect
from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.distributed.tensor.parallel as torch_parallel
from torch import nn
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.testing import assert_close

import shardwise
from shardwise import ShardError, ShardTensor, parallel
from shardwise.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from tests.compare import sizes_for
from tests.traffic import traffic

MLP_PLAN = {"0": ColwiseParallel(), "2": RowwiseParallel()}


def mlp(hidden=5, bias=True):
    return nn.Sequential(nn.Linear(4, hidden, bias), nn.ReLU(inplace=True), nn.Linear(hidden, 3, bias))


def twins(model, mesh, plan):
    return model, parallelize_module(copy.deepcopy(model), mesh, plan)


def piece(x, dim, kind="chunk"):
    return x.split(sizes_for(x.shape[dim], dist.get_world_size(), kind), dim)[dist.get_rank()]


def whole_state(model):
    return {name: shardwise.full(value) for name, value in model.state_dict().items()}


def assert_same_step(plain, split, x):
    found = []
    for model in (plain, split):
        model.zero_grad()
        leaf = x.clone().requires_grad_(x.is_floating_point())
        y = shardwise.full(model(leaf))
        y.sin().sum().backward()
        found.append((y, leaf.grad, {name: shardwise.full(p.grad) for name, p in model.named_parameters()}))
    assert_close(found[1], found[0])


def test_arguments_and_defaults_are_those_of_torch():
    for name in parallel.__all__:
        ours, theirs = (inspect.signature(getattr(m, name)).parameters.values() for m in (parallel, torch_parallel))
        assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs]


@pytest.mark.mesh(2, 3)
def test_colwise_then_rowwise_with_uneven_and_empty_pieces(mesh):
    for hidden, bias, local, shape in product((6, 5, 1), (True, False), (True, False), ((4,), (2, 3, 4))):
        plan = {"0": ColwiseParallel(use_local_output=local), "2": RowwiseParallel(use_local_output=local)}
        plain, split = twins(mlp(hidden, bias), mesh, plan)
        assert (split[0].weight.placements, split[2].weight.placements) == ((Shard(0),), (Shard(1),))
        assert_same_step(plain, split, torch.randn(shape))
        assert type(split(torch.randn(shape))) is (torch.Tensor if local else ShardTensor)


@pytest.mark.mesh(3)
def test_other_input_and_output_layouts(mesh):
    x = torch.randn(2, 5, 4)
    placements = (Replicate(), Shard(1), Shard(-1))
    for style, given, wanted in product((ColwiseParallel, RowwiseParallel), placements, placements):
        plain, split = twins(nn.Linear(4, 5), mesh, style(input_layouts=given, output_layouts=wanted))
        own = piece(x, given.dim, "empty" if given.dim == 1 else "chunk") if given.is_shard() else x
        y, expected = split(own), plain(x)
        y.mul_(2).sum().backward()
        expected.mul_(2).sum().backward()
        assert_close(ShardTensor.from_local(y, mesh, [wanted]).full_tensor(), expected)
        assert_close([shardwise.full(p.grad) for p in split.parameters()], [p.grad for p in plain.parameters()])


@pytest.mark.mesh(2, 3)
def test_rowwise_to_shard_is_one_reduce_scatter(mesh):
    x, indices = torch.randn(2, 5, 7), torch.randint(0, 7, (2, 5))
    for layer, whole, own, given in (
        (nn.Linear(7, 4), x, piece(x, 2), None),
        (nn.Embedding(7, 4), indices, indices, Replicate()),
    ):
        plain, split = twins(layer, mesh, RowwiseParallel(input_layouts=given, output_layouts=Shard(1)))
        with traffic() as seen:
            y = split(own)
        assert_close(y, piece(plain(whole), 1))
        assert (seen.count, seen.sent) == (1, plain(whole).nbytes - y.nbytes)
    _, split = twins(nn.Linear(7, 4), mesh, RowwiseParallel(output_layouts=Partial()))
    with traffic() as seen:
        assert split(piece(x, 2)).shape == (2, 5, 4)
    assert seen.count == 0


@pytest.mark.mesh(2, 3)
def test_embeddings(mesh):
    styles = (ColwiseParallel(output_layouts=Replicate()), RowwiseParallel(input_layouts=Replicate()))
    for style, (rows, padding) in product(styles, ((7, None), (7, 0), (7, -2), (1, None))):
        plain, split = twins(nn.Embedding(rows, 2, padding), mesh, style)
        assert_same_step(plain, split, torch.arange(12).view(3, 4) % rows)
        for index in (rows, -1) if mesh.device_type == "cpu" else ():
            with pytest.raises((IndexError, RuntimeError), match="out of"):
                split(torch.tensor([0, index]))


@pytest.mark.mesh(3)
def test_sequence_parallel_and_prepared_inputs_and_outputs(mesh):
    model = nn.Sequential(nn.Identity(), nn.LayerNorm(4), mlp(), nn.RMSNorm(3), nn.Identity())
    for local in (True, False):
        plan = {
            "0": PrepareModuleOutput(
                output_layouts=Replicate(), desired_output_layouts=Shard(1), use_local_output=local
            ),
            "[13]": SequenceParallel(use_local_output=local),
            "2": PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate(), use_local_output=local),
            "2.0": ColwiseParallel(),
            "2.2": RowwiseParallel(output_layouts=Shard(1), use_local_output=local),
            "4": PrepareModuleInput(input_layouts=(Shard(1),), desired_input_layouts=(Replicate(),)),
        }
        plain, split = twins(model, mesh, plan)
        for length in (7, 2):
            assert_same_step(plain, split, torch.randn(2, length, 4))
        assert type(split[1].weight.grad) is torch.Tensor


class Echo(nn.Module):
    def forward(self, x, other, *, mask):
        return x, other, mask


@pytest.mark.mesh(2)
def test_several_inputs_keywords_and_outputs(mesh):
    x, echo = torch.randn(5, 3), Echo()
    before = PrepareModuleInput(
        input_layouts=(Shard(0), None),
        desired_input_layouts=(Replicate(), None),
        input_kwarg_layouts={"mask": Replicate()},
        desired_input_kwarg_layouts={"mask": Shard(1)},
        use_local_output=True,
    )
    after = PrepareModuleOutput(output_layouts=(Replicate(), None, None), desired_output_layouts=(Shard(1), None, None))
    with mesh:
        parallelize_module(parallelize_module(echo, parallelize_plan=before), parallelize_plan=after)
    assert_close(echo(piece(x, 0, "ragged"), 7, mask=x), (piece(x, 1), 7, piece(x, 1)))


@pytest.mark.mesh(2)
def test_tied_weights_stay_tied(mesh):
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7, bias=False))
    model[1].weight = model[0].weight
    rows, head = RowwiseParallel(input_layouts=Replicate()), ColwiseParallel(output_layouts=Replicate())
    for plan in ({"0": rows, "1": head}, {"*": head}, {"0": rows}):
        plain, split = twins(model, mesh, plan)
        assert split[1].weight is split[0].weight
        assert_same_step(plain, split, torch.randint(0, 7, (2, 5)))


@pytest.mark.mesh(2)
def test_src_data_rank(mesh):
    def seeded(seed):
        torch.manual_seed(seed)
        return mlp()

    for source in (0, 1):
        split = parallelize_module(seeded(dist.get_rank()), mesh, MLP_PLAN, src_data_rank=source)
        assert_close(whole_state(split), whole_state(seeded(source)))
    with traffic() as seen:
        split = parallelize_module(seeded(dist.get_rank()), mesh, MLP_PLAN, src_data_rank=None)
    assert seen.count == 0
    assert_close(split[0].weight.to_local(), piece(seeded(dist.get_rank())[0].weight, 0))


@pytest.mark.mesh(3)
def test_copying_loading_casting_and_training(mesh):
    plain, first = twins(mlp(4), mesh, MLP_PLAN)
    split = copy.deepcopy(first)
    for source in (mlp(4), first):
        split.load_state_dict(source.state_dict())
        assert_close(whole_state(split), whole_state(source))
    before = copy.deepcopy(whole_state(first))
    plain, split = plain.to(torch.float64), split.to(torch.float64)
    for options in ({"foreach": False}, {"foreach": True}):
        optimizers = [torch.optim.AdamW(model.parameters(), 0.05, **options) for model in (plain, split)]
        for _ in range(3):
            assert_same_step(plain, split, torch.randn(6, 4, dtype=torch.float64))
            for optimizer in optimizers:
                optimizer.step()
    assert_close(whole_state(split), whole_state(plain))
    assert_close(whole_state(first), before)


@pytest.mark.mesh((2, 2))
def test_a_sub_mesh_and_bad_plans(mesh):
    line = mesh["y"]
    assert_same_step(*twins(mlp(), line, MLP_PLAN), torch.randn(2, 4) + mesh.get_coordinate()[0])
    two = PrepareModuleInput(input_layouts=(Shard(0), None), desired_input_layouts=(Replicate(), None))
    for call, phrase in (
        (lambda: parallelize_module(mlp(), mesh, MLP_PLAN), "one dim"),
        (lambda: parallelize_module(mlp(), line, {"1": ColwiseParallel()}), "not a ReLU"),
        (lambda: parallelize_module(mlp(), line, {"0": torch_parallel.ColwiseParallel()}), "shardwise.parallel"),
        (lambda: parallelize_module(mlp(), line, MLP_PLAN, src_data_rank=2), "src_data_rank"),
        (lambda: PrepareModuleInput(input_layouts=Shard(0)), "as many"),
        (lambda: parallelize_module(mlp(), line, two)(torch.ones(4)), "1 inputs"),
    ):
        with pytest.raises(ShardError, match=phrase):
            call()
    with pytest.warns(UserWarning, match="matches no submodule"):
        parallelize_module(mlp(), line, {"missing": ColwiseParallel()})
