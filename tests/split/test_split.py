"""`shardwise.split`: the values are one process's, and nothing large is whole."""

import copy
import inspect
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import ScalingWarning, ShardError, ShardTensor
from tests.compare import check, split
from tests.large import large_from, warned

LIMIT = 2048


def randn(*shape):
    return torch.randn(
        shape, dtype=torch.float64, generator=torch.Generator("cpu").manual_seed(len(shape)), device="cpu"
    ).to(torch.get_default_device())


def spectrum(x):
    modes = torch.fft.rfft(x, dim=0)
    kept = torch.zeros(modes.shape, dtype=modes.dtype, device=x.device)
    kept[:9, 2:] = modes[:9, 2:] * 2
    return torch.fft.irfft(kept, len(x), dim=0), kept


def wide_margin(x):
    padded = F.pad(x[:3].tanh(), (1, 0, 2, len(x)), value=0.5)
    return padded.sin(), padded


def window_mask(x):
    at = torch.arange(x.shape[0], device=x.device)
    mask = (at[None] <= at[:, None]) & (at[None] > at[:, None] - 9)
    return F.scaled_dot_product_attention(x[None], x[None], x[None], mask), mask


def filled_mask(x):
    mask = torch.full((x.shape[0],) * 2, -torch.inf, dtype=x.dtype, device=x.device).triu(1)
    return F.scaled_dot_product_attention(x[None], x[None], x[None], mask), mask


def position_table(x):
    angles = torch.outer(torch.arange(x.shape[0], dtype=x.dtype, device=x.device), x.new_ones(x.shape[1]).cumsum(0))
    return x * angles.cos(), angles


def transform(x):
    basis = torch.ones(1, dtype=x.dtype, device=x.device).expand(40).cumsum(0)[:, None]
    found = torch.einsum("kc,kl->lc", x, (x[:, :1].detach() * basis.T).cos())
    return found.tanh(), found


def small_spectrum(x):
    modes = torch.stack([(x * n).sin().sum(0) for n in range(4)], 1)  # too small to stay split
    table = torch.arange(4 * x.shape[0], dtype=x.dtype, device=x.device).view(-1, 4).cos()
    found = torch.einsum("cm,km->kc", modes, table)
    return found.tanh(), found + x


def messages(x):
    source = torch.arange(2 * x.shape[0], device=x.device) * 7 % x.shape[0]
    sent = x[source]
    total = sent.new_zeros(x.shape).index_add_(0, source.flip(0), sent)
    return total.tanh(), total


def plain_target(x):
    source = torch.arange(x.shape[0], device=x.device) * 7 % 50
    total = torch.zeros(50, x.shape[1], dtype=x.dtype, device=x.device).index_add(0, source, x)
    return total.tanh(), total


def large_sum(x):
    total = (x[:, :, None, None] * x[:, None, :, None] * x[:, None, None, :3]).sum(0)
    return total.tanh(), total


def classes(x):
    hot = F.one_hot(x.argmax(1), x.shape[1])
    return hot * x, hot


def frame_by_frame(x):
    first = (x[:1, :, None] * x.new_ones(40)).tanh()
    return first.sum(2) + x, first.exp()


MADE = [
    spectrum,
    wide_margin,
    window_mask,
    filled_mask,
    position_table,
    transform,
    small_spectrum,
    messages,
    plain_target,
    large_sum,
    classes,
]


DEFERRED = window_mask, filled_mask, position_table
"""No split value is written into what these make, so it comes back plain."""


def assert_spread(x):
    assert type(x) is ShardTensor
    assert x.to_local().numel() <= 0.7 * x.numel()


@pytest.mark.mesh(2, 3, (2, 2))
@pytest.mark.parametrize("function", MADE)
def test_what_a_model_makes_is_split(mesh, function):
    x = randn(61, 12).requires_grad_()
    with large_from(LIMIT), shardwise.no_gather(strict=True):
        result, made = check(function, [x], [x], run=shardwise.split(function, 0, mesh))
        assert_spread(result if function in DEFERRED else made)
        assert (type(made) is torch.Tensor) == (function in DEFERRED)
        check(function, [x], [split(x, mesh, 0, "empty")], run=shardwise.split(function, 0, mesh))


@pytest.mark.mesh(2)
@pytest.mark.parametrize("function", MADE)
@pytest.mark.parametrize("outside", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_compiled(mesh, function, outside):
    options = {"backend": "aot_eager", "fullgraph": True}
    if outside:
        run = torch.compile(shardwise.split(function, 0, mesh), **options)
    else:
        run = shardwise.split(torch.compile(function, **options), 0, mesh)
    with large_from(LIMIT), shardwise.no_gather(strict=True):
        for rows in (61, 70) if function is window_mask or not outside else (61,):
            x = randn(rows, 12).requires_grad_()
            result, made = check(function, [x], [x], run=run)
            assert_spread(result if function in DEFERRED else made)
            assert (type(made) is torch.Tensor) == (function in DEFERRED)


@pytest.mark.mesh(2, 3)
def test_work_on_one_row_is_shared_out(mesh):
    x = randn(61, 12).requires_grad_()
    with large_from(LIMIT):
        assert_spread(check(frame_by_frame, [x], [x], run=shardwise.split(frame_by_frame, 0, mesh))[1])


class Model(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.first, self.second, self.checkpointed = nn.Linear(12, 12), nn.Linear(12, 12), checkpointed

    def block(self, x):
        return spectrum(window_mask(self.first(x))[0][0])[0]

    def forward(self, x, scale=None, *, offset=None):
        x = checkpoint(self.block, x, use_reentrant=False) if self.checkpointed else self.block(x)
        return self.second(x) * (1 if scale is None else scale) + (0 if offset is None else offset.T)

    def decode(self, z):
        return self(z).argmax(1).tolist(), self(z).detach().cpu().numpy()

    def own(self, z):
        return z + 1


def model_for(mesh, **options):
    torch.manual_seed(0)
    return Model(**options).double().to(mesh.device_type)


def assert_trains_alike(model, plain, x):
    for each in (model, plain):
        each(x).square().mean().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(ours.grad.full_tensor() if hasattr(ours.grad, "placements") else ours.grad, theirs.grad)


@pytest.mark.mesh(3)
@pytest.mark.parametrize("how", ["eager", "checkpointed", "copied", "compiled", "compiled inside", "ddp", "fsdp"])
def test_a_module(mesh, how):
    plain, model = (model_for(mesh, checkpointed=how in ("checkpointed", "compiled")) for _ in range(2))
    if how == "fsdp":
        for part in (model.first, model):
            fully_shard(part, mesh=mesh)
    assert shardwise.split(model, 0, mesh) is model
    if how == "copied":
        model = copy.deepcopy(model)
    elif how == "compiled":
        model.compile(backend="aot_eager", fullgraph=True)
    elif how == "compiled inside":
        model.second.compile(backend="aot_eager", fullgraph=True)
    elif how == "ddp":
        model = DistributedDataParallel(model)
    with large_from(512), shardwise.no_gather(strict=True):
        assert_trains_alike(model, plain, randn(61, 12))


@pytest.mark.mesh(2)
def test_other_methods_and_reading_values(mesh):
    plain, model, x = model_for(mesh), shardwise.split(model_for(mesh), 0, mesh), randn(61, 12)
    with large_from(4096), warned() as seen:
        assert_close(model.decode(x), plain.decode(x))
    assert ["Conversion to numpy" in str(w.message) and w.filename == __file__ for w in seen] == [True]
    with large_from(LIMIT), pytest.raises(ShardError, match="needs the whole tensor"):
        model(x).tolist()
    assert type(model.own(x)) is torch.Tensor
    assert type(shardwise.split(model, 0, mesh, methods=["own"]).own(x)) is ShardTensor
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    assert model.state_dict().keys() == plain.state_dict().keys()


def on_pieces(x):
    local = x.to_local()
    gram = local[:, None] * local[None] + torch.zeros(len(local), len(local), 12, device=x.device)
    return ShardTensor.from_local(gram.sum(1) / len(local), x.device_mesh, x.placements)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("compiled", [False, True])
def test_work_on_pieces_stays_plain(mesh, compiled):
    def by_local_map(x):
        return shardwise.local_map(lambda piece: (piece[:, None] * piece[None]).mean(1))(x)

    x = split(randn(61, 12), mesh, 0)
    for function in (on_pieces, by_local_map):
        run = shardwise.split(function, 0, mesh)
        with large_from(LIMIT):
            found = (torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run)(x)
        assert_close(found.to_local(), x.to_local() * x.to_local().mean(0))


@pytest.mark.mesh(2)
def test_other_code_keeps_its_types(mesh):
    def fail(x):
        raise KeyError

    x = randn(61, 12)
    with large_from(LIMIT), warned() as seen:
        with pytest.raises(KeyError):
            shardwise.split(fail, 0, mesh)(x)
        assert type(torch.zeros(61, 61)) is torch.Tensor
        assert type(plain_target(split(x, mesh, 0))[1]) is torch.Tensor
    assert {w.category for w in seen} == {ScalingWarning}


@pytest.mark.mesh(2)
def test_a_range_by_fractions_stays_torchs(mesh):
    def counted(x):
        return torch.arange(0.0, 4e3, 1.5, dtype=torch.int64, device=x.device)

    with large_from(LIMIT):
        assert torch.equal(shardwise.split(counted, 0, mesh)(randn(7, 3)), counted(randn(7, 3)))


@pytest.mark.slow
def test_under_plain_python():
    code = """
import pickle, torch, shardwise
plain = torch.nn.Conv1d(2, 2, 3)
model = pickle.loads(pickle.dumps(shardwise.split(pickle.loads(pickle.dumps(plain)), dim=2)))
x = torch.randn(1, 2, 9)
assert type(model(x)) is shardwise.ShardTensor
torch.testing.assert_close(model(x).full_tensor().cpu(), plain(x))
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=200)
