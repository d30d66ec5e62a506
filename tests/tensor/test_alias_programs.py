"""Random programs of views, in-place view ops, writes and copies, against one process. A failure prints the program."""

import copy
import math
import random

import pytest
import torch
from torch.testing import assert_close

import shardwise
from tests.tensor.test_programs import World, view_of, write_to

pytestmark = pytest.mark.filterwarnings("ignore::shardwise.GatherWarning")


def in_place_view(rng, x):
    d, e = rng.randrange(x.ndim), rng.randrange(x.ndim)
    return rng.choice(
        [
            "X.t_()",
            f"X.transpose_({d}, {e})",
            f"X.swapaxes_({d}, {e})",
            f"X.unsqueeze_({d})",
            f"X.squeeze_({d})",
            "X.squeeze_()",
            "X.as_strided_(X.shape[::-1], X.stride()[::-1])",
        ]
    )


def copy_of(rng, x):
    return rng.choice(["NEW = X.detach()", "NEW = X.data", "NEW = copy.copy(X)", "NEW, NEW_ = copy.deepcopy([X, Y])"])


def piece_write(rng, x):
    """All ranks scale their pieces of the first tensor. A write to all of it then brings its views up to date."""
    return rng.choice(["piece(t0).mul_(3); t0.mul_(0.5)", "piece(t0).data.neg_(); t0.add_(1)"])


def new_view(rng, x):
    return "NEW = " + view_of(rng, x)


def replay(lines, tracked, *where):
    world = World(*where)
    world.names.update(copy=copy, piece=lambda x: x.to_local() if isinstance(x, shardwise.ShardTensor) else x)
    with torch.set_grad_enabled(tracked):
        for line in lines:
            world.run(line)
    return world


def program(seed, length, tracked, device):
    """Lines that one process accepts."""
    rng = random.Random(seed)
    lines = [f"t0 = fresh{tuple(rng.choice([1, 2, 3, 4, 6]) for _ in range(rng.randint(2, 3)))}"]
    kinds = [new_view, new_view, in_place_view, write_to, *([in_place_view] if tracked else [copy_of, piece_write])]
    world = replay(lines, tracked, seed, device)
    for step in range(1, length + 1):
        live = {name: x for name, x in world.tensors().items() if x.ndim and math.prod(x.shape)}
        if not live:
            break
        name = rng.choice([*live, list(live)[-1]])
        x, kind = live[name], rng.choice(kinds)
        if kind is in_place_view and x._base is None and any(y._base is x for y in world.tensors().values()):
            continue  # which is refused
        line = kind(rng, x).replace("X", name).replace("Y", rng.choice(list(live)))
        line = line.replace("NEW", f"t{step}")
        try:
            with torch.set_grad_enabled(tracked):
                world.run(line)
            lines.append(line)
        except (RuntimeError, IndexError):
            world = replay(lines, tracked, seed, device)
    return lines


def compare(mesh, seeds, length):
    differentiated = 0
    for seed in seeds:
        tracked = seed % 2 == 0
        lines = program(seed, length, tracked, mesh.device_type)
        plain = replay(lines, tracked, seed, mesh.device_type)
        try:
            expected = plain.gradients() if tracked else None
        except RuntimeError:  # a write hit what backward needs, or the base of one of several views
            expected = None
        try:
            world = replay(lines, tracked, seed, mesh.device_type, mesh)
            assert_close(world.contents(), plain.contents(), equal_nan=True)
            if expected is not None:
                differentiated += 1
                assert_close([shardwise.full(grad) for grad in world.gradients()], list(expected), equal_nan=True)
        except Exception as error:
            raise AssertionError(f"seed {seed}:\n" + "\n".join(lines)) from error
    assert differentiated > len(seeds) // 4


@pytest.mark.mesh(3, (2, 2))
def test_random_aliases_match_one_process(mesh):
    compare(mesh, range(100 * mesh.size(), 100 * mesh.size() + 30), 10)


@pytest.mark.slow
@pytest.mark.mesh(2, 3, (2, 2), timeout=900)
def test_many_random_aliases_match_one_process(mesh):
    compare(mesh, range(1000 * mesh.size(), 1000 * mesh.size() + 300), 14)
