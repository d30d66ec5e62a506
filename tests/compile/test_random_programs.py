"""Random programs, each compiled once and called with changing sizes and cuts. A failure prints the program."""

import random
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Shard

import shardwise
from tests.compare import check, split

pytestmark = pytest.mark.filterwarnings("ignore::shardwise.GatherWarning")

# X has the shape (2, 4, height, width), and so has each result, with other lengths. D is a dim of space.
LINES = {
    "windows": [
        "F.conv2d(X, kernel, shift, padding=1)",
        "F.conv2d(X, kernel, stride=2, padding=2)",
        "F.conv2d(X, kernel[:, :, :2, :1], dilation=2)",
        "F.conv2d(X, kernel[:, :, :1, :1], stride=(2, 1))",
        "F.conv_transpose2d(X, kernel, stride=2, padding=1)",
        "F.max_pool2d(X, 3, 2, 1, ceil_mode=True)",
        "F.avg_pool2d(X, 3, 1, 1, count_include_pad=False)",
        "F.interpolate(X, scale_factor=2.0)",
    ],
    "norms": [
        "F.group_norm(X, 2, scale, shift)",
        "F.batch_norm(X, None, None, scale.exp(), None, True)",
        "F.instance_norm(X, bias=shift)",
        "F.layer_norm(X, X.shape[2:])",
        "X.softmax(D)",
    ],
    "views": [
        "X.transpose(2, 3)",
        "X[:, :, 1:]",
        "X[..., :-1]",
        "X.flatten(2).sin().view(X.shape)",
        "X.movedim(1, 3).contiguous().movedim(3, 1)",
        "X.flip(D)",
        "X.roll(2, D)",
    ],
    "joins": ["torch.cat([X, X.cos()], D)", "F.pad(X, (1, 2, 2, 0))", "F.pad(X, (1, 1, 1, 1), mode='replicate')"],
    "math": [
        "X - X.mean(D, True)",
        "X * X.amax((2, 3), True)",
        "X.cumsum(D)",
        "X * scale.view(4, 1, 1) + shift[:, None, None]",
        "F.linear(X.movedim(1, 3), kernel[:, :, 0, 0], shift).movedim(3, 1)",
        "F.scaled_dot_product_attention(X, X.sin(), X)",
    ],
    "writes": ["X.clone().mul_(scale.view(4, 1, 1)).relu_()", "(X * 2).add_(X.sum(D, True))", "zero_first_row(X)"],
    "moves": ["moved(X, 1)", "moved(X, D)"],
}


def zero_first_row(x):
    x = x.clone()
    x[:, :, 0] = 0
    return x


def moved(x, dim):
    return x.redistribute(placements=[Shard(dim)] * x.device_mesh.ndim) if isinstance(x, shardwise.ShardTensor) else x


def program(rng, length):
    lines = [rng.choice(LINES[family]) for family in rng.sample(list(LINES), length)]
    lines = [f"x = {line.replace('X', 'x').replace('D', str(rng.choice([2, 3])))}" for line in lines]
    source = "\n    ".join(["def function(x, kernel, scale, shift):", *lines, "return x"])
    names = {"torch": torch, "F": F, "zero_first_row": zero_first_row, "moved": moved}
    exec(source, names)
    return source, names["function"]


def compare(mesh, seed, length, backend):
    rng = random.Random(seed)
    source, function = program(rng, length)
    dims, run = [rng.choice([2, 3]) for _ in range(mesh.ndim)], torch.compile(function, backend=backend, fullgraph=True)

    def anywhere(total, pieces):
        return [b - a for a, b in pairwise([0, *sorted(rng.randint(0, total) for _ in range(pieces - 1)), total])]

    torch.compiler.reset()
    for kind in ("chunk", "ragged", anywhere, "empty"):
        shapes = (2, 4, rng.randint(12, 24), rng.randint(12, 24)), (4, 4, 3, 3), (4,), (4,)
        x, *weights = (torch.randn(s, dtype=torch.float64, device=mesh.device_type).requires_grad_() for s in shapes)
        try:
            check(function, [x, *weights], [split(x, mesh, dims, kind), *weights], run=run)
        except Exception as error:
            raise AssertionError(f"seed {seed}, shape {shapes[0]}, dims {dims}, {kind}:\n{source}") from error


@pytest.mark.mesh(2, timeout=300)
def test_a_short_program(mesh):
    compare(mesh, 0, 3, "aot_eager")


@pytest.mark.slow
@pytest.mark.mesh(2, 3, timeout=600)
@pytest.mark.parametrize("seed", range(1, 13))
def test_programs(mesh, seed):
    compare(mesh, 100 * mesh.size() + seed, 4, "aot_eager")


@pytest.mark.slow
@pytest.mark.mesh((2, 2), timeout=600)
@pytest.mark.parametrize("seed", range(400, 404))
def test_programs_on_two_axes(mesh, seed):
    compare(mesh, seed, 3, "aot_eager")


@pytest.mark.slow
@pytest.mark.mesh(2, timeout=900)
@pytest.mark.parametrize("seed", range(500, 503))
def test_programs_under_inductor(mesh, seed):
    compare(mesh, seed, 3, "inductor")
