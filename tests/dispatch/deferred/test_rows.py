"""A deferred tensor that meets a split one is computed for this rank's rows alone, with one process's gradients."""

import copy
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import shardwise
from shardwise import ShardTensor
from tests.compare import check, split
from tests.dispatch.deferred.watching import LIMIT, Largest, randn
from tests.large import large_from

ROWS, WIDTH = 48, 40


class Maker(nn.Module):
    """Adds to its input what `make` gives, which is computed from weights and buffers alone."""

    def __init__(self, make):
        super().__init__()
        torch.manual_seed(0)
        self.make = make
        self.mlp = nn.Sequential(nn.Linear(3, WIDTH), nn.ReLU(True), nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))
        self.mlp[2] = nn.Sequential(nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH))
        self.table, self.column = nn.Parameter(randn(7, WIDTH)), nn.Parameter(randn(ROWS, 1))
        self.register_buffer("features", randn(ROWS, 3))
        self.register_buffer("at", torch.arange(ROWS))
        self.double()

    def grid(self):
        return self.column * self.table[0]

    def forward(self, x):
        return (x + self.make(self)).sin()


def written(m):
    x = m.table.new_zeros(ROWS, WIDTH)
    x[:, 0::2] = m.grid()[:, :20].sin()
    x[5:40:3] += m.table[1]
    x.t()[7].mul_(m.column[:, 0])
    x.view(ROWS, 4, 10)[-2, 1:] = 3
    return x.masked_fill_(m.at[:, None] == m.at[:WIDTH], -1).triu_(-9)


def shared(m):
    x = m.grid()
    return x[1:].diff(dim=0, prepend=x[:1], append=x[:1]).narrow(0, 0, ROWS) * x + x.detach()


def gradient_off(m):
    with torch.no_grad():
        x = m.grid()
    return x * m.column


MADE = {
    "mlp": lambda m: m.mlp(m.features),
    "look-up": lambda m: F.embedding(m.at % 7, m.table),
    "relative": lambda m: m.table[0][(m.at[:, None] - m.at[:WIDTH]).abs().clamp(max=9).view(-1)].view(ROWS, WIDTH),
    "window": lambda m: torch.where((m.at[:, None] - m.at[:WIDTH]).abs() < 5, 0.0, -3.0),
    "triangle": lambda m: torch.ones(ROWS, WIDTH, dtype=torch.float64).tril(2) * m.column,
    "joined": lambda m: torch.cat([m.table[:1], m.grid()[:20], m.grid().cos()[21:]]),
    "padded": lambda m: F.pad(m.grid(), (1, -1, 5, -5), value=2.0),
    "flipped": lambda m: m.grid().flip(0, 1),
    "repeated": lambda m: m.table[2].repeat(ROWS, 1),
    "windows": lambda m: F.pad(m.grid()[:, :20], (0, 0, 0, 1)).unfold(0, 2, 1).flatten(1),
    "image": lambda m: (m.table[0, :, None, None] * m.column.view(6, 8)).flatten(1).transpose(0, 1),
    "stacked": lambda m: torch.stack(m.grid().chunk(2, 1), -1).flatten(1),
    "small from large": lambda m: m.grid().amax(1, keepdim=True) + m.grid().max(1).values[:, None],
    "written": written,
    "shared": shared,
    "gradient off": gradient_off,
}


def assert_alike(mesh, make, x):
    model, whole = shardwise.split(Maker(make), 0, mesh), shardwise.full(x).detach().requires_grad_()
    check(lambda copy, x: shardwise.unsplit(copy)(x), [whole], [x.requires_grad_()], model, run=lambda m, x: m(x))
    return model


def assert_computes_its_rows(mesh, make, cuts):
    """On even pieces, and then on each of `cuts`, which are a dim and a kind of pieces."""
    x = randn(ROWS, WIDTH)
    with large_from(LIMIT), shardwise.no_gather(strict=True):
        model = assert_alike(mesh, make, x)
        with Largest() as largest:
            model(x)
        assert largest.count <= 0.65 * x.numel()
        for dim, kind in cuts:
            assert_alike(mesh, make, split(x, mesh, dim, kind))
    assert_alike(mesh, make, x)


@pytest.mark.mesh(2, 3, (2, 2))
@pytest.mark.parametrize("name", MADE)
def test_each_rank_computes_its_rows(mesh, name):
    assert_computes_its_rows(mesh, MADE[name], [(0, "ragged"), (0, "empty"), (1, "empty")])


def random_step(rng, m, values):
    x, y = rng.choice(values), rng.choice(values)
    a, b, dim = rng.randrange(-9, 9), rng.randrange(1, 4), rng.randrange(2)
    n = x.shape[dim]

    def write(view):
        base = x.clone()
        values.append(base[:])  # it sees the write
        view(base).add_(view(y), alpha=a) if b > 1 else view(base).copy_(view(y))
        return base

    steps = [
        lambda: x * y.cos(),
        lambda: x.detach() + y,
        lambda: x.softmax(dim),
        lambda: x.cumsum(dim) / n,
        lambda: x.roll(a, dim),
        lambda: x.flip(dim),
        lambda: x.triu(a),
        lambda: torch.cat([y.narrow(dim, n - b, b), x.narrow(dim, 0, n - b)], dim),
        lambda: torch.cat([x[b::2], y[: ROWS - len(x[b::2])]]),
        lambda: F.pad(x, (a, -a, -b, b)),
        lambda: x.reshape(WIDTH, ROWS).t(),
        lambda: x.reshape(2 * b, -1, WIDTH).transpose(0, 1).reshape(ROWS, WIDTH),
        lambda: x.select(dim, a).unsqueeze(dim).expand_as(x),
        lambda: x - x.mean(dim, keepdim=True),
        lambda: x[m.at * 7 % ROWS],
        lambda: x @ m.table.t() @ m.table / 40,
        lambda: x * y.sum().tanh(),
        lambda: write(lambda t: t[a::b]),
        lambda: write(lambda t: t.t()[a, b:]),
        lambda: write(lambda t: t.diagonal(a)),
        lambda: write(lambda t: t.unflatten(0, (4, -1))[b, :, :a]),
    ]
    return rng.choice(steps)()


def random_program(seed, m):
    rng, values = random.Random(seed), [m.grid(), m.mlp(m.features), torch.full((ROWS, WIDTH), 0.5).double()]
    for _ in range(6):
        values.append(random_step(rng, m, values))
    return values[-1] + values[-2] * rng.choice(values)


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 300), marks=pytest.mark.slow)], ids=str)
def test_random_programs(mesh, seeds):
    with large_from(LIMIT):
        for seed in seeds:
            dims = (seed % 2, 1 - seed % 2) if mesh.ndim > 1 else seed % 2
            x = split(randn(ROWS, WIDTH), mesh, dims, ("chunk", "ragged", "empty")[seed % 3])
            assert_alike(mesh, partial(random_program, seed), x)


class Layers(Maker):
    """One deferred tensor is made outside the layers and used in each, and another is made inside each."""

    def layer(self, x, edges):
        return (x * edges + self.mlp(self.features * 2)).tanh()

    def forward(self, x):
        edges = self.make(lambda: self.mlp(self.features))
        for _ in range(2):
            x = self.make(self.layer, x, edges)
        return x


def saving_products(function, *args):
    def policy(ctx, op, *_, **__):
        return CheckpointPolicy.MUST_SAVE if "mm" in op.name() else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy)
    return checkpoint(function, *args, use_reentrant=False, context_fn=contexts)


CALLS = {
    "plain": lambda function, *args: function(*args),
    "checkpoint": partial(checkpoint, use_reentrant=False),
    "reentrant": lambda function, *args: checkpoint(function, *args, use_reentrant=True) if args else function(),
    "selective": saving_products,
}


def assert_same_gradients(model, plain):
    for (name, ours), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
        found = ours.grad.full_tensor() if hasattr(ours.grad, "placements") else ours.grad
        assert_close(found, theirs.grad, msg=lambda text: f"{name}: {text}")  # noqa: B023


@pytest.mark.mesh(3)
@pytest.mark.parametrize("how", [*CALLS, "fsdp", "fsdp by layer", "hooks", "autocast", "twice"])
def test_training(mesh, how):
    plain, model = (Layers(CALLS.get(how, CALLS["plain"])) for _ in range(2))
    x, tolerance = randn(ROWS, WIDTH), {}
    if how == "autocast":
        plain, model, x, tolerance = plain.float(), model.float(), x.float(), {"atol": 0.3, "rtol": 0.05}
    for part in {"fsdp": [model], "fsdp by layer": [model.mlp[0], model.mlp, model]}.get(how, []):
        fully_shard(part, mesh=mesh)
    for each in (model, plain):
        each.mlp[1].inplace = how != "selective"
        if how == "hooks":
            each.mlp[3].register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 2,))
    shardwise.split(model, 0, mesh)
    optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in (model, plain)]
    with large_from(LIMIT):
        for _ in range(1 if tolerance else 2):
            losses = []
            for each, optimizer in zip((model, plain), optimizers, strict=True):
                optimizer.zero_grad()
                with torch.autocast(mesh.device_type, torch.bfloat16, how == "autocast"):
                    losses.append(each(x.clone().requires_grad_()).square().sum())
                if how == "twice":
                    first = torch.autograd.grad(losses[-1], each.mlp[0].weight, create_graph=True)[0]
                    losses[-1] = first.square().sum()
                losses[-1].backward()
                optimizer.step()
            assert_close(*losses, **tolerance)
            if tolerance:
                assert_close(
                    [p.grad for p in model.mlp.parameters()], [p.grad for p in plain.mlp.parameters()], **tolerance
                )
            else:
                assert_same_gradients(model, plain)


@pytest.mark.mesh(2)
def test_a_value_keeps_the_modes_of_its_call(mesh):
    def model(x, a, b):
        with torch.autocast(x.device.type, torch.bfloat16):
            rounded = a @ b
        exact = a @ b
        with torch.autocast(x.device.type, torch.bfloat16):
            return x + rounded, x + exact

    inputs = [randn(ROWS, WIDTH).float(), randn(ROWS, 2).float(), randn(2, WIDTH).float()]
    with large_from(LIMIT):
        check(model, inputs, inputs, run=shardwise.split(model, [0], mesh))


LOGS = {
    "sum": lambda x: x.sum().item(),
    "twice": lambda x: (x.mean().item(), x.std().item(), str(x)),
    "numpy": lambda x: x.detach().cpu().numpy(),
    "row": lambda x: x[3].tolist(),
    "copy": lambda x: copy.deepcopy(x.detach()),
    "inference": lambda x: torch.inference_mode()(lambda: x[1:].abs().max())(),
}


@pytest.mark.mesh(2)
@pytest.mark.parametrize("log", LOGS)
def test_one_rank_may_look_at_the_whole(mesh, log):
    def make(m):
        hidden = m.mlp(m.features)
        if mesh.get_rank() == 0:
            LOGS[log](hidden)
        return hidden * hidden.sin()

    with large_from(LIMIT), shardwise.no_gather(strict=True):
        assert_alike(mesh, make, randn(ROWS, WIDTH))


@pytest.mark.mesh(2, 3)
@pytest.mark.parametrize("needs_grad", [False, True])
def test_split_values_make_it_split(mesh, needs_grad):
    def model(x, weight):
        total = weight[:, None] * weight[:WIDTH]
        before, top, other = total * 2, total[:9], total.detach().t()
        top += x[:9]
        total[20:, 3] = x[20:, 0]
        x = x * 1
        x += weight[:, None] * weight[:WIDTH]
        return total, top, other, x * before

    inputs = [randn(ROWS, WIDTH).requires_grad_(), randn(ROWS).requires_grad_(needs_grad)]
    with large_from(LIMIT), shardwise.no_gather(strict=True):
        results = check(model, inputs, inputs, run=shardwise.split(model, [0], mesh))
    assert {type(x) for x in results} == {ShardTensor}


@pytest.mark.mesh(2)
def test_the_gradient_of_a_deferred_tensor(mesh):
    def model(x, weight, early):
        hidden = weight[:, None] * weight[:WIDTH]
        later = hidden.sin()
        if early:
            hidden.register_hook(lambda grad: grad * 2)
            hidden.retain_grad()
        return (x * later + hidden).sum(), hidden

    found = []
    with large_from(LIMIT):
        for run in (model, shardwise.split(model, [0], mesh)):
            weight = randn(ROWS).requires_grad_()
            loss, hidden = run(randn(ROWS, WIDTH), weight, True)
            loss.backward()
            found.append((weight.grad, hidden.grad))
        assert_close(*found)
        loss, hidden = run(randn(ROWS, WIDTH), weight, False)
        for ask in (hidden.retain_grad, lambda: torch.autograd.grad(loss, hidden, allow_unused=True)):
            with pytest.raises(shardwise.ShardError, match="as soon as it is made"):
                ask()
