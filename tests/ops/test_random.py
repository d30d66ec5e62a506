"""Random ops: one tensor for every split, sound numbers, and torch's own numbers on request."""

import math
import re
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import GatherWarning, ShardError, exact_random, full, no_gather
from shardwise._layout import Layout, MeshInfo, Split
from shardwise._ops.random import bits
from tests.compare import flat, split

aten = torch.ops.aten
SHAPE = (5, 6, 4, 3)

NOISE_ONLY = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "dropout_": lambda x: F.dropout(x, 0.3, inplace=True),
    "native_dropout": lambda x: torch.native_dropout(x, 0.3, True),
    "dropout2d": lambda x: F.dropout2d(x, 0.4),
    "dropout3d_": lambda x: F.dropout3d(x, 0.4, inplace=True),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, True),
    "feature_alpha_dropout": lambda x: F.feature_alpha_dropout(x, 0.3, True),
    "feature_alpha_dropout_": lambda x: F.feature_alpha_dropout(x, 0.3, True, True),
    "bernoulli_": lambda x: x.bernoulli_(0.2),
    "bernoulli_ with plain p": lambda x: x.bernoulli_(torch.linspace(0, 1, x.shape[-1])),
    "bernoulli.p": lambda x: torch.bernoulli(x.detach(), 0.7),
    "uniform_": lambda x: x.uniform_(-2, 3),
    "normal_": lambda x: x.normal_(1, 2),
    "random_": lambda x: (x.clone().random_(), x.clone().random_(7), x.random_(-3, 9)),
    "exponential_": lambda x: x.exponential_(2),
    "cauchy_": lambda x: x.cauchy_(),
    "log_normal_": lambda x: x.log_normal_(),
    "geometric_": lambda x: x.geometric_(0.2),
    "twins": lambda x: [f(x.detach()) for f in (aten.uniform, aten.normal_functional, aten.random, aten.cauchy)],
    "normal": lambda x: (torch.normal(x, 2.0), torch.normal(1.0, x), torch.normal(torch.ones(x.shape[-1]), x)),
    "likes": lambda x: (torch.rand_like(x), torch.randn_like(x, dtype=torch.cfloat), torch.randint_like(x, 2, 9)),
    "randint_like": lambda x: (torch.randint_like(x, 9, dtype=torch.int8), torch.randint_like(x, torch.tensor(9))),
    "generator": lambda x: torch.randn_like(x, generator=torch.Generator(x.device).manual_seed(3)),
    "views": lambda x: (x[:, 1::2].normal_(), x.transpose(0, 2)[1:3].uniform_(), x)[-1],
    "flattened": lambda x: torch.randn_like(x.flatten(0, 2)),
    "init": lambda x: (nn.init.kaiming_uniform_(x.detach().clone()), nn.init.xavier_normal_(x.detach().clone())),
    "rrelu in eval": lambda x: F.rrelu(x - 0.5),
}
READ_VALUES = {
    "bernoulli": lambda x: torch.bernoulli(x),
    "rrelu": lambda x: F.rrelu(x - 0.5, training=True),
    "rrelu_": lambda x: F.rrelu(x.sub_(0.5), training=True, inplace=True),
}


def generator_state(mesh):
    return torch.get_rng_state() if mesh.device_type == "cpu" else torch.cuda.get_rng_state()


def outcome(mesh, function, leaf, seed=5):
    """The whole results, the gradient, and the generator's state afterwards."""
    torch.manual_seed(seed)
    results = [full(t) for t in flat(function(leaf.clone()))]
    terms = [t.square().sum() for t in results if t.requires_grad]
    grads = [full(g) for g in torch.autograd.grad(sum(terms), leaf)] if terms else []
    return results, grads, generator_state(mesh)


def same(got, expected, name=""):
    assert_close(got, expected, rtol=0, atol=0, msg=lambda text: f"{name}: {text}")


@pytest.mark.mesh(2, (2, 2))
def test_every_split_gives_the_same_tensor(mesh):
    whole = torch.rand(SHAPE, requires_grad=True)
    ways = [(0, "last"), (3, "empty")] if mesh.ndim == 1 else [((2, 1), "ragged"), (1, "empty")]
    for name, function in (NOISE_ONLY | READ_VALUES).items():
        expected = outcome(mesh, function, split(whole, mesh, None))
        for dims, kind in ways:
            with no_gather():
                same(outcome(mesh, function, split(whole, mesh, dims, kind)), expected, f"{name} {dims}")


@pytest.mark.mesh(2)
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
def test_exact_random_gives_torchs_numbers(mesh, order):
    whole = torch.rand(SHAPE, requires_grad=True)
    for name, function in (NOISE_ONLY | READ_VALUES).items():
        if name == "flattened" and order is torch.channels_last:
            continue

        def run(x, function=function):
            return function(x.contiguous(memory_format=order))

        expected = outcome(mesh, run, whole)
        with exact_random(), no_gather() if name in NOISE_ONLY else pytest.warns(GatherWarning):
            shardwise._dispatch.gather.WARNED.clear()
            got = outcome(mesh, run, split(whole, mesh, 1))
        same(got[::2], expected[::2], name)
        assert_close(got[1], expected[1])


def test_blocks_and_strided_splits_cut_one_sequence(monkeypatch):
    key, shape = bits.new_key(torch.device("cpu")), (3, 2 * 5 * 7, 11)
    grid = MeshInfo("test", (2, 2), (0, 1, 2, 3), (1, 0), ("", ""))
    layout = Layout(grid, (Split(1, (0,), (2, 3), 2), Split(1, (1,), (4, 3))))
    expected = bits.sample(key, shape, grid.whole, bits.complete, False).view(3, 2, 5, 7, 11)[:, :, 2:, :4]
    for block in (4, 30, 100, 300, 10_000):
        monkeypatch.setattr(bits, "CPU_BLOCK", block)
        same(bits.sample(key, shape, layout, bits.complete, False), expected.flatten(1, 3))


def test_the_hash_is_splitmix64():
    key = bits.new_key(torch.device("cpu"))
    key[:2] = torch.tensor([1, 0])
    words = bits.sample(key, (2,), MeshInfo("test", (1,), (0,), (0,), ("",)).whole, bits.complete, False)
    assert words.tolist() == [bits.signed(0xE220A8397B1DCDAF), 0x6E789E6AA1B965F4]


@pytest.mark.mesh(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_distributions_and_independence(mesh, dtype):
    x = split(torch.empty(400, 500, dtype=dtype), mesh, 1, "chunk")
    count = x.numel()
    for name, numbers, law in [
        ("uniform_", (-1.0, 3.0), distributions.Uniform),
        ("normal_", (1.0, 2.0), distributions.Normal),
        ("exponential_", (3.0,), distributions.Exponential),
        ("cauchy_", (1.0, 2.0), distributions.Cauchy),
        ("log_normal_", (0.5, 0.7), distributions.LogNormal),
    ]:
        u, v = (law(*numbers).cdf(full(getattr(x, name)(*numbers)).double()) for _ in range(2))
        distance = (u.flatten().sort().values - torch.linspace(0, 1, count)).abs().max()
        assert distance < 2.2 / math.sqrt(count), name
        for a, b in [(u, v), (u[1:], u[:-1]), (u[:, 1:], u[:, :-1]), u.chunk(2, 1)]:
            assert torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1].abs() < 4.5 / math.sqrt(a.numel())
    for draw, mean, variance in [
        (lambda: x.bernoulli_(0.3), 0.3, 0.21),
        (lambda: torch.bernoulli(torch.full_like(x, 0.3)), 0.3, 0.21),
        (lambda: x.geometric_(0.25), 4, 12),
        (lambda: x.random_(-2, 8), 2.5, 8.25),
        (lambda: torch.normal(torch.ones_like(x), torch.full_like(x, 3)), 1, 9),
        (lambda: torch.randn_like(x, dtype=dtype.to_complex()), 0, 1),
        (lambda: F.dropout(torch.ones_like(x), 0.2), 1, 0.25),
    ]:
        values = full(draw())
        assert (values.mean() - mean).abs() < 4.5 * math.sqrt(variance / count)
        assert values.var().item() == pytest.approx(variance, rel=0.03)
    last_bit = full(x.uniform_()).mul(2 ** bits.digits(dtype)).remainder(2)
    assert last_bit.mean().item() == pytest.approx(0.5, abs=0.01)


def test_extreme_words_stay_inside_the_open_interval():
    for dtype in (torch.float32, torch.float64):
        words = torch.tensor([0, 1, -1, 2**63 - 1, -(2**63), -(2**33), 2**63 - 2**32])
        u = bits.open_unit(words.clone(), dtype)
        assert u.min() > 0 and u.max() < 1
        assert bits.centred(words.clone(), dtype).abs().max() < 1


@pytest.mark.mesh(2)
def test_bounds(mesh):
    for dtype in (torch.float16, torch.bfloat16):
        x = split(torch.empty(50_000, dtype=dtype), mesh, 0)
        assert 0.99 < full(x.uniform_()).max() < 1
        assert full(x.exponential_()).min() > 0
        assert full(x.random_(0, 256)).max() == 255
    x = split(torch.empty(5000, dtype=torch.int64), mesh, 0)
    for low, high in [(0, None), (-(2**63), None), (-(2**62), 2**63 - 1), (5, 2**40)]:
        values, top = full(x.random_(low, high)), high or 2**63
        margin = (top - low) // 100
        assert low <= values.min().item() < low + margin and top - margin < values.max().item() < top
    assert full(x.bool().random_()).unique().tolist() == [False, True]
    assert full(x.bernoulli_(1.0)).all() and not full(x.bernoulli_(0.0)).any()


@pytest.mark.mesh(2)
def test_bad_arguments_raise_torchs_error_on_every_rank(mesh):
    whole = torch.rand(4, 6)
    whole[-1, -1] = -1
    for function in [
        lambda x: x.uniform_(2, 1),
        lambda x: x.expand(2, 4, 6).normal_(),
        lambda x: x.normal_(0, -1),
        lambda x: x.bernoulli_(1.5),
        lambda x: x.random_(3, 3),
        lambda x: x.exponential_(0),
        lambda x: x.geometric_(0),
        lambda x: x.char().random_(0, 300),
        lambda x: torch.rand_like(x.long()),
        lambda x: torch.dropout(x, 2, True),
        lambda x: torch.feature_dropout(x, -1, True),
        lambda x: torch.normal(0.0, x),
        lambda x: F.rrelu(x, 0.5, 0.1, True),
        lambda x: x.clone().requires_grad_().normal_(),
        *([torch.bernoulli, lambda x: x.multinomial(1), lambda x: x.multinomial(7)] if whole.is_cpu else []),
    ]:
        with pytest.raises(RuntimeError) as expected:
            function(whole)
        with pytest.raises(expected.type, match=re.escape(str(expected.value))):
            function(split(whole, mesh, 0, "empty"))


@pytest.mark.mesh(2)
@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial(mesh, replacement):
    weights = torch.tensor([1.0, 0, 3, 4]).repeat(20_000, 1)
    with no_gather():
        expected = outcome(mesh, lambda x: x.multinomial(2, replacement), split(weights, mesh, 0, "empty"))
    picks = expected[0][0]
    assert_close(picks[:, 0].bincount() / len(picks), weights[0] / 8, atol=0.015, rtol=0)
    assert (picks != 1).all() and bool((picks[:, 0] == picks[:, 1]).any()) == replacement
    with pytest.warns(GatherWarning):
        shardwise._dispatch.gather.WARNED.clear()
        same(outcome(mesh, lambda x: x.multinomial(2, replacement), split(weights, mesh, 1)), expected)


@pytest.mark.mesh(2)
def test_gumbel_softmax_parameters_and_inference_mode(mesh):
    def draws(dim):
        torch.manual_seed(1)
        x = split(torch.zeros(SHAPE), mesh, dim)
        weight = nn.init.trunc_normal_(nn.Parameter(x.clone()))
        with torch.inference_mode():
            results = [F.gumbel_softmax(x), F.dropout(x + 1), F.dropout2d(x + 1), x.clone()[1:].normal_(), weight]
        assert all(t.placements == x.placements for t in results)
        return [full(t) for t in results]

    assert_close(draws(1), draws(None))


def noisy(x):
    return F.dropout(x.sin(), 0.4).square() * torch.rand_like(x) + F.dropout2d(x)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("mode", [nullcontext, exact_random])
def test_checkpointing_repeats_the_draw(mesh, reentrant, mode):
    whole, found = torch.rand(SHAPE, requires_grad=True), []
    for function in (noisy, lambda x: checkpoint(noisy, x, use_reentrant=reentrant)):
        x = split(whole, mesh, 2)
        torch.manual_seed(2)
        with mode():
            y = full(function(x))
        y.sum().backward()
        found.append((y, full(x.grad), generator_state(mesh)))
    same(*found)


@pytest.mark.mesh(2, timeout=300)
@pytest.mark.slow
def test_compiled_draws_equal_eager_ones(mesh):
    def function(x):
        y = checkpoint(noisy, x, use_reentrant=False)
        return y, torch.randn_like(x), torch.randint_like(x, 1000, dtype=torch.int64)

    run, whole = torch.compile(function, fullgraph=True), torch.rand(SHAPE, requires_grad=True)
    x = split(whole, mesh, 2, "empty")
    for seed in (1, 2):
        assert_close(outcome(mesh, run, x, seed), outcome(mesh, function, x, seed))
    with exact_random(), pytest.raises(ShardError, match="eager code only"):
        run(x.clone())


@pytest.mark.mesh(2, timeout=300)
@pytest.mark.slow
def test_ops_trace_with_dynamic_sizes(mesh):
    names = ["alpha_dropout", "rrelu", "uniform_"]
    functions = [(NOISE_ONLY | READ_VALUES)[name] for name in names]

    def function(x):
        y = checkpoint(F.dropout, x, use_reentrant=True)
        return [f(x.clone()) for f in functions], y

    run = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for length in (9, 14):
        x = split(torch.rand(3, length, 5, requires_grad=True), mesh, 1)
        got = outcome(mesh, run, x)
        torch.manual_seed(5)
        expected = [full(t) for t in flat(function(x.clone()))]
        sum(t.square().sum() for t in expected).backward()
        assert_close(got, (expected, [full(x.grad)], generator_state(mesh)))


@pytest.mark.mesh(2, (2, 2))
def test_native_dropout_draws_the_mask_of_bernoulli(mesh):
    whole = torch.randn(5, 7, 3).requires_grad_()
    x = split(whole, mesh, (1, 0)[: mesh.ndim], "empty")
    torch.manual_seed(1)
    y, mask = torch.native_dropout(x.mT, 0.25, True)
    torch.manual_seed(1)
    want = torch.empty_like(x.mT, dtype=torch.bool).bernoulli_(0.75).full_tensor()
    y.sum().backward()
    assert torch.equal(mask.full_tensor(), want) and y.stride() == mask.stride() == whole.mT.stride()
    assert_close([y.full_tensor(), x.grad.full_tensor().mT], [whole.mT * want / 0.75, want / 0.75])
