"""Every order of torch.compile, DDP or FSDP2, activation checkpoints and autocast, against one process."""

import copy
from contextlib import nullcontext
from itertools import product

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardwise
from tests.compare import split
from tests.integration.test_data_parallel import train, unsplit, whole


class Block(nn.Module):
    def __init__(self, recomputed, broken):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(3, 3, 3, padding=1, bias=False), nn.GroupNorm(1, 3)
        self.recomputed, self.broken = recomputed, broken

    def layers(self, x):
        x = self.conv(x)
        if self.broken:
            torch._dynamo.graph_break()
        return self.norm(x.float())

    def forward(self, x):
        return (checkpoint(self.layers, x, use_reentrant=False) if self.recomputed else self.layers(x)).tanh()


class Model(nn.Sequential):
    def forward(self, x):
        for block in self:
            x = block(x)
        return x


def wrapped(model, wrapper, mesh):
    if wrapper == "ddp":
        return DistributedDataParallel(model, process_group=mesh.get_group(), bucket_cap_mb=1)
    if wrapper == "fsdp":
        for block in model:
            fully_shard(block, mesh=mesh)
        fully_shard(model, mesh=mesh)
    return model


def arranged(model, order, wrapper, mesh, backend):
    """`order` is what is compiled, and whether that happens before or after the wrapper is put around it."""
    unit, _, when = order.partition("-")
    blocks = list(model)
    if when == "after":
        model = wrapped(model, wrapper, mesh)
    for part in blocks if unit == "blocks" else [model]:
        # The wrappers' own code has graph breaks.
        part.compile(backend=backend, fullgraph=unit != "breaks" and wrapper != "fsdp" and when != "after")
    return model if when == "after" else wrapped(model, wrapper, mesh)


def two_steps(model, place, autocast, backward_context=nullcontext):
    """Each step's loss and gradients. The second has new weights, and the same graphs."""
    optimizer, found = torch.optim.SGD(model.parameters(), lr=0.3), []
    generator = torch.Generator(torch.get_default_device()).manual_seed(1)
    for _ in range(2):
        x = place(torch.randn(4, 3, 12, generator=generator)).requires_grad_()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
            y = model(x)
        with backward_context():
            (y + 0.5).sin().mean().backward()
        found.append({name.removeprefix("module."): whole(p.grad).clone() for name, p in model.named_parameters()})
        optimizer.step()
        optimizer.zero_grad()
    return found


def check_order(mesh, order, wrapper, extras, backend, backward_context=nullcontext):
    replicas, space, autocast = mesh["x"], mesh["y"], "autocast" in extras
    model = Model(*(Block("checkpoint" in extras, order.startswith("breaks")) for _ in range(2)))
    want = two_steps(copy.deepcopy(model), lambda x: x, autocast)
    counter = CompileCounterWithBackend(backend)
    model = arranged(shardwise.sync(model, space), order, wrapper, replicas, counter)

    def place(x):
        if wrapper == "none":
            return split(x, mesh, (0, 2), "chunk")
        # One replica has an empty piece, so that the ranks' graphs differ.
        replica = replicas.get_local_rank()
        return split(x.chunk(2)[replica], space, 2, ("ragged", "empty")[replica])

    with shardwise.no_gather():
        got = two_steps(model, place, autocast, backward_context)
    assert any("tanh" in graph.code for graph in counter.graphs)
    assert_close(got, want, **({"atol": 3e-3, "rtol": 3e-2} if autocast else {"atol": 1e-5, "rtol": 1e-4}))


UNITS = "whole", "blocks", "breaks"
ORDERS = [(unit, "none") for unit in UNITS] + [
    (f"{unit}-{when}", wrapper) for unit, when, wrapper in product(UNITS, ("before", "after"), ("ddp", "fsdp"))
]


@pytest.mark.slow
@pytest.mark.mesh((2, 2), timeout=600)
@pytest.mark.parametrize("extras", ["plain", "checkpoint", "autocast", "checkpoint+autocast"])
@pytest.mark.parametrize(("order", "wrapper"), ORDERS)
def test_every_order(mesh, order, wrapper, extras):
    check_order(mesh, order, wrapper, extras, "aot_eager")


@pytest.mark.slow
@pytest.mark.mesh((2, 2), timeout=900)
@pytest.mark.parametrize(
    ("order", "wrapper", "extras"),
    [
        ("whole-after", "ddp", "plain"),
        ("blocks-before", "ddp", "plain"),
        ("blocks-before", "fsdp", "checkpoint+autocast"),
    ],
)
def test_common_orders_under_inductor(mesh, order, wrapper, extras):
    check_order(mesh, order, wrapper, extras, "inductor")


@pytest.mark.slow
@pytest.mark.mesh((2, 2), timeout=600)
@pytest.mark.parametrize(
    ("order", "wrapper", "extras"),
    [
        ("whole", "none", "plain"),
        ("breaks", "none", "checkpoint+autocast"),
        ("blocks-before", "ddp", "checkpoint"),
        ("blocks-before", "fsdp", "autocast"),
    ],
)
def test_compiled_autograd_gives_way_to_the_usual_backward(mesh, order, wrapper, extras):
    def compiled_backward():
        return torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager"))

    with pytest.warns(UserWarning, match="without compiled autograd"):
        check_order(mesh, order, wrapper, extras, "aot_eager", compiled_backward)


@pytest.mark.slow
@pytest.mark.mesh(2, timeout=300)
def test_compiled_autograd_that_is_turned_on_by_its_flag(mesh):
    model, x = Block(False, False), torch.randn(2, 3, 9)
    want = torch.autograd.grad(model(x).sin().sum(), list(model.parameters()))
    with torch._dynamo.config.patch(compiled_autograd=True), pytest.warns(UserWarning, match="compiled autograd"):
        torch.compile(lambda x: model(x).sin().sum().backward(), backend="aot_eager")(split(x, mesh, 2, "empty"))
    assert_close([p.grad for p in model.parameters()], want)


@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize(("order", "wrapper"), [("whole-after", "ddp"), ("blocks-before", "fsdp")])
def test_data_parallel_and_compile_on_the_same_ranks(mesh, order, wrapper):
    model = Model(nn.Linear(3, 400), nn.Linear(400, 400), nn.Linear(400, 3)).double()  # two of DDP's buckets
    want = train(copy.deepcopy(model), unsplit, (4, 7, 3))
    model = arranged(shardwise.sync(model, mesh), order, wrapper, mesh, "aot_eager")
    assert_close(train(model, lambda x, kind: split(x, mesh, 1, kind), (4, 7, 3)), want)
