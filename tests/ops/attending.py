"""What the tests of attention share."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import shardwise
from shardwise._ops.attention import tiles
from shardwise.testing._thresholds import LONG_SEQUENCES, thresholds
from tests.compare import check, split

sdpa = F.scaled_dot_product_attention
CLOSE = {"atol": 2e-5, "rtol": 2e-5}


def randn(mesh, *shape, **options):
    return torch.randn(shape, device=mesh.device_type, requires_grad=True, **options)


def qkv(mesh, batch, queries=7, keys=7, key_batch=None, width=4, **options):
    key_batch = batch if key_batch is None else key_batch
    shapes = (*batch, queries, 4), (*key_batch, keys, 4), (*key_batch, keys, width)
    return [randn(mesh, *shape, **options) for shape in shapes]


def compare(mesh, function, wholes, dims, kinds=("ragged", "empty"), **options):
    """`dims` has an entry for each input: what `split` takes, or None to leave it plain."""
    for kind in kinds:
        parts = [x if dim is None else split(x, mesh, dim, kind) for x, dim in zip(wholes, dims, strict=True)]
        with shardwise.no_gather():
            result = check(function, wholes, parts, **{**CLOSE, **options})
    return result, parts


def seeded(function):
    def run(*args):
        torch.manual_seed(3)
        return function(*args), torch.rand(2)

    return run


def compiled(function, backend="aot_eager", **options):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True, **options), counter


def as_if_long():
    return thresholds(**LONG_SEQUENCES)


@contextmanager
def settings(**values):
    shardwise.set_attention(**values)
    try:
        yield
    finally:
        shardwise.set_attention(ulysses_degree="auto", fused_dropout="auto")


@contextmanager
def counted_scores():
    """A list that gets the number of scores in each tile that this rank computes in forward, for one head."""
    counts, attend = [], tiles.Scores.attend

    def counting(self, state, tile, *args):
        height, width = (part.stop - part.start for part in (tile.rows, tile.keys))
        samples = len(self.q[tile.samples]) if self.q.ndim > 3 else 1
        counts.append(samples * (height * (height + 1) // 2 if tile.triangle else height * width))
        return attend(self, state, tile, *args)

    with patch.object(tiles.Scores, "attend", counting):
        yield counts


def window(length, size, device):
    distance = torch.arange(length, device=device)[:, None] - torch.arange(length, device=device)
    return (distance >= 0) & (distance < size)


def documents(lengths, device):
    """The causal mask of packed documents."""
    number = torch.arange(len(lengths), device=device).repeat_interleave(torch.tensor(lengths, device=device))
    return (number[:, None] == number).tril()
