"""Random programs of views, writes and ops, against one process. A failure prints the program."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.testing import assert_close

import shardwise
from tests.compare import KINDS, split

pytestmark = pytest.mark.filterwarnings("ignore::shardwise.GatherWarning")


def view_of(rng, x):
    d, e = rng.randrange(x.ndim), rng.randrange(x.ndim)
    n, rest = x.shape[d], ":, " * d
    a = rng.randrange(n + 1)
    shape = [1] * rng.randint(1, 3)
    count = x.numel()
    for prime in (2, 3, 5, 7):
        while count and count % prime == 0:
            count //= prime
            shape[rng.randrange(len(shape))] *= prime
    shape[-1] *= count
    return rng.choice(
        [
            f"X[{rest}{a}:]",
            f"X[{rest}:{a}]",
            f"X[{rest}{a // 2}::2]",
            f"X[{rest}{a - 1}]",
            f"X.transpose({d}, {e})",
            f"X.movedim({d}, {e})",
            f"X.unsqueeze({d})",
            "X.squeeze()",
            f"X.view({shape})",
            f"X.reshape({shape})",
            f"X.reshape({shape})",
            f"X.flatten({min(d, e)}, {max(d, e)})",
            f"X.chunk(2, {d})[-1]",
            f"X.unbind({d})[{a // 2}]",
            f"X.diagonal(0, {d}, {e})",
            f"X.unfold({d}, 2, 2)",
            f"torch.einsum(X, {list(range(x.ndim))}, {list(range(x.ndim))[::-1]})",
            "X.contiguous()",
        ]
    )


def write_to(rng, x):
    d = rng.randrange(x.ndim)
    n, rest = x.shape[d], ":, " * d
    a = rng.randrange(n + 1)
    return rng.choice(
        [
            "X.mul_(1.5)",
            "X.add_(like(X))",
            "X.sub_(Y.clone())",
            "X.mul_(like(X))",
            "X.copy_(like(X))",
            "X.clamp_(min=-0.3)",
            "X.masked_fill_(like(X) > 0, 2.0)",
            f"X[{rest}{a - 1}] = 3.0",
            f"X[{rest}{a - 1}] = like(X[{rest}0])",
            f"X[{rest}{a}:] = X[{rest}:{n - a}] * 2",
            f"X[{rest}{a}:] += 1",
            f"X[{rest}[{a - 1}]] = like(X[{rest}:1])",
            "X[like(X) > 0] = -1.0",
            "X[like(X) > 0] *= 2",
            f"X.cumsum_({d})",
        ]
    )


def op_on(rng, x):
    d, keep = rng.randrange(x.ndim), rng.random() < 0.5
    return rng.choice(
        [
            "X + like(X)",
            "X.clone() * Y.clone()",
            f"X - like(X.narrow({d}, 0, 1))",
            "X.clone().sin()",
            f"X.unsqueeze({d}).expand({[*x.shape[:d], 2, *x.shape[d:]]}).clone()",
            f"torch.cat([X, like(X), X], {d})",
            f"torch.stack([X, like(X)], {d})",
            f"X.roll({rng.randint(-3, 3)}, {d})",
            f"X.flip({d})",
            f"F.pad(X, {[0, 0] * d + [rng.randint(-1, 2), rng.randint(0, 2)]}, value=0.5)",
            f"X.sum({d}, {keep})",
            f"X.mean({d}, {keep})",
            f"X.clone().amax({d}, {keep}).clone()",
            f"X.cumsum({d})",
            f"X.softmax({d}).clone()",
            "X.clone() @ fresh(X.shape[-1], 3)",
            "X[like(X) > 0]",
            "moved(X)",
            "moved(X)",
            "-X + X.clone()",
        ]
    )


class World:
    """The tensors of one run. With no mesh, all are plain."""

    def __init__(self, seed, device, mesh=None):
        self.seed, self.device, self.mesh, self.leaves = seed, device, mesh, []
        self.names = {"torch": torch, "F": F, "fresh": self.fresh, "moved": self.moved}
        self.names["like"] = lambda x: self.fresh(*x.shape)

    def run(self, line):
        self.rng = random.Random(f"{self.seed} {line}")
        self.values = torch.Generator().manual_seed(self.rng.getrandbits(32))
        exec(line, self.names)

    def fresh(self, *shape):
        x = torch.randn(shape, dtype=torch.float64, generator=self.values, device="cpu").to(self.device)
        if self.mesh and shape and (not self.leaves or self.rng.random() < 0.7):
            dims = [self.rng.choice([*range(len(shape))] * 3 + [None]) for _ in range(self.mesh.ndim)]
            x = split(x, self.mesh, dims, self.rng.choice([*KINDS, "last"]))
        self.leaves.append(x.requires_grad_())
        return x.clone()

    def moved(self, x):
        if self.mesh:
            options = [*map(Shard, range(x.ndim)), Replicate(), Partial()]
            x = shardwise.redistribute(x, self.mesh, [self.rng.choice(options) for _ in range(self.mesh.ndim)])
        return x.clone(memory_format=torch.contiguous_format)

    def tensors(self):
        return {name: x for name, x in self.names.items() if isinstance(x, torch.Tensor)}

    def contents(self):
        with torch.no_grad():
            return {name: shardwise.full(x.detach()) for name, x in self.tensors().items()}

    def gradients(self):
        values = torch.Generator().manual_seed(0)
        weights = (torch.randn(x.shape, generator=values, device="cpu") for x in self.tensors().values())
        loss = sum((x * w.to(x.device)).sum() for x, w in zip(self.tensors().values(), weights))
        return torch.autograd.grad(loss, self.leaves, allow_unused=True, materialize_grads=True)


def replay(lines, *where):
    world = World(*where)
    for line in lines:
        world.run(line)
    return world


def program(seed, length, device):
    """Lines that one process accepts."""
    rng = random.Random(seed)
    lines = [f"t0 = fresh{tuple(rng.choice([1, 2, 3, 4, 5, 6]) for _ in range(rng.randint(2, 3)))}"]
    world = replay(lines, seed, device)
    for step in range(1, length + 1):
        live = {name: x for name, x in world.tensors().items() if x.ndim and math.prod(x.shape) < 400}
        name, make = rng.choice([*live, list(live)[-1]]), rng.choice([view_of, view_of, write_to, op_on])
        line = make(rng, live[name]).replace("X", name).replace("Y", rng.choice(list(live)))
        line = line if make is write_to else f"t{step} = {line}"
        try:
            world.run(line)
            lines.append(line)
        except (RuntimeError, IndexError):
            world = replay(lines, seed, device)
    return lines


def compare(mesh, seeds, length):
    differentiated = 0
    for seed in seeds:
        lines = program(seed, length, mesh.device_type)
        plain = replay(lines, seed, mesh.device_type)
        try:
            expected = plain.gradients()
        except RuntimeError:  # a write hit what backward needs, or the base of one of several views
            expected = None
        try:
            world = replay(lines, seed, mesh.device_type, mesh)
            assert_close(world.contents(), plain.contents(), equal_nan=True)
            if expected is not None:
                differentiated += 1
                for leaf, grad, wanted in zip(world.leaves, world.gradients(), expected):
                    assert isinstance(leaf, shardwise.ShardTensor) or type(grad) is torch.Tensor
                    assert_close(shardwise.full(grad), wanted, equal_nan=True)
        except Exception as error:
            raise AssertionError(f"seed {seed}:\n" + "\n".join(lines)) from error
    assert differentiated > len(seeds) // 2


@pytest.mark.mesh(2, 3, (2, 2))
@pytest.mark.parametrize(
    "line",
    [
        "v.t_(); x[0] = 1; v[1] += 2",
        "x.data = x * 2; x[0] = 1; v[1] += 2",
        "v.data.add_(1); x.data.mul_(2)",
        "torch._foreach_add_([v, x, x.view(8, 3)], 1)",
        "torch._foreach_mul_([x[:3], v[3]], 2)",
        "torch.add(v, 1, out=v); torch.mul(x[0], 2, out=x[5])",
        "torch.einsum('ii->i', x[:4]).zero_()",
    ],
)
def test_view_across_the_cuts_stays_an_alias(mesh, line):
    whole = torch.randn(6, 4, device=mesh.device_type)
    for dim, kind in ((0, "ragged"), (1, "empty")):
        found = []
        for x in (split(whole, mesh, dim, kind), whole.clone()):
            v = x.view(4, 6)
            exec(line, {"torch": torch, "x": x, "v": v})
            found.append((shardwise.full(x), shardwise.full(v)))
        assert_close(*found)


@pytest.mark.mesh(3, (2, 2))
def test_random_programs_match_one_process(mesh):
    compare(mesh, range(100 * mesh.size(), 100 * mesh.size() + 30), 10)


@pytest.mark.slow
@pytest.mark.mesh(2, 3, (2, 2), timeout=900)
def test_long_random_programs_match_one_process(mesh):
    compare(mesh, range(1000 * mesh.size(), 1000 * mesh.size() + 300), 16)
