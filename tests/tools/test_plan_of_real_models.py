"""`shardwise.plan` on what real models do: they check values, route tokens to experts, and cache tensors."""

import math
from dataclasses import dataclass
from functools import cache, lru_cache
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import shardwise
from shardwise import ShardError
from shardwise._dispatch.deferred.aliases import aliases_of
from tests.helpers.saved import allocator_peak
from tests.large import large_from

pytestmark = pytest.mark.plans


def require(condition, message="refused"):
    if not condition:
        raise ValueError(message)


def asserts(x):
    assert x.isfinite().all()
    assert (x > 0).all() and not (x > 1).any(), f"{x.min()} in {x}"
    if torch.isnan(x).any() or not (x.sum(1) > 0).all():
        raise ValueError(f"{int(torch.isnan(x).sum())} are NaN")


def helpers(x):
    torch._assert(x.min() >= 0, "negative")
    torch._assert_async(x.max() <= 1)
    require(torch.allclose(x, x.abs()))
    require(not torch.equal(x, -x))


def numbers(x):
    require(0 < x.mean().item() < 1)
    require((x > 0).sum().item() > 0)
    math.log(x.sum().item())


def libraries(x):
    assert_close(x.sum(0), x.abs().sum(0))
    torch.distributions.Normal(x.sum(0), x.sum(0))


@pytest.mark.parametrize("checks", [asserts, helpers, numbers, libraries])
def test_checks_of_values_pass(checks):
    def step(x):
        checks(x)
        x.repeat(1, 100)

    checks(torch.rand(8, 4) / 2 + 0.1)
    found = shardwise.plan(step, torch.empty(1000, 4, device="meta"), dim=0, ranks=2)
    assert found.peak == pytest.approx(500 * 4 * 4 * 101, abs=200)
    assert any("is taken as True" in note or "is taken as 1.0" in note for note in found.notes)


def test_a_step_is_not_skipped_for_a_loss_that_is_not_finite():
    def step(x):
        loss = x.sum()
        if torch.isfinite(loss) and not loss.isnan():
            x.repeat(100)

    assert shardwise.plan(step, torch.empty(1000, device="meta"), dim=0, ranks=2).peak > 500 * 4 * 100


def test_an_error_that_no_value_avoids_is_raised():
    def step(x):
        assert x.isfinite().all()
        if x.sum() > 0:
            x = x + 1
        require(x.ndim == 2, "not a matrix")

    with pytest.raises(ValueError, match="not a matrix"):
        shardwise.plan(step, torch.empty(1000, device="meta"), dim=0, ranks=2)
    with pytest.raises(ShardError, match="needs a tensor's values"):
        shardwise.plan(lambda x: torch.ones((x > 0).sum().item()), torch.empty(1000, device="meta"), dim=0, ranks=2)


def test_no_guess_skips_what_cannot_be_planned():
    def step(x):
        for row in x:
            if row.sum() > 0:
                continue
            row.unique()

    with pytest.raises(ShardError, match="needs a tensor's values"):
        shardwise.plan(step, torch.empty(2, 1000, device="meta"), dim=1, ranks=1)


@pytest.mark.parametrize(("dim", "ranks"), [(None, 1), (0, 2)])
def test_one_hot_passes_its_check_of_the_classes(dim, ranks):
    labels = torch.empty(1000, dtype=torch.int64, device="meta")
    assert shardwise.plan(lambda x: F.one_hot(x, 50), labels, dim=dim, ranks=ranks).peak >= 1000 * 50 * 8 / ranks
    with pytest.raises(ShardError, match="needs a tensor's values"):
        shardwise.plan(lambda x: F.one_hot(x), labels, dim=dim, ranks=ranks)


def test_experts_in_float32():
    def step(x):
        ends = (x[:, :4] > 0).sum(0).cumsum(0, dtype=torch.int32)
        torch._grouped_mm(x, weight, ends).square().sum().backward()

    weight = nn.Parameter(torch.empty(4, 12, 20, device="meta"))
    x = torch.empty(4096, 12, device="meta", requires_grad=True)
    one, two = (shardwise.plan(step, x, dim=0, ranks=ranks).peak for ranks in (1, 2))
    assert one > 2 * 4096 * 20 * 4 and two < 0.55 * one


def test_a_models_own_indices_are_known_at_any_size():
    def step(x):
        both = torch.cat([edges, edges + 1], 1)
        degrees = torch.zeros(101, dtype=torch.int64).scatter_add_(0, both[1], torch.ones_like(both[1]))
        found.add((degrees[:50].sum().item(), len(both[0].unique())))

    found, edges = set(), torch.arange(400_000).view(2, -1) % 100
    shardwise.plan(step, torch.ones(4), dim=0, ranks=2)
    assert found == {(2000 * 99, 101)}


def table(n):
    return (torch.arange(n)[:, None] >= torch.arange(n)) * torch.linspace(0, 1, n)


TABLE, LENGTH, TABLES = None, 0, {}


def in_global(n):
    global TABLE, LENGTH
    if n != LENGTH:
        LENGTH, TABLE = n, table(n)
    return TABLE


def in_global_dict(n):
    if n not in TABLES:
        TABLES[n] = (table(n), n)
    return TABLES[n][0]


def in_default(n, tables=[]):  # noqa: B006
    if not tables:
        tables.append(table(n))
    return tables[0]


def in_closure():
    kept, length = None, 0

    def get(n):
        nonlocal kept, length
        if length != n:
            length, kept = n, table(n)
        return kept

    return get


def in_attribute(holder):
    def get(n):
        if getattr(holder, "length", 0) != n:
            holder.length, holder.kept = n, table(n)
        return holder.kept

    return get


def in_buffer():
    holder = nn.Module()

    def get(n):
        if not hasattr(holder, "kept"):
            holder.register_buffer("kept", table(n), persistent=False)
        return holder.kept

    return get


@dataclass(slots=True)
class Slots:
    length: int = 0
    kept: object = None


def caches():
    global TABLE, LENGTH
    TABLE, LENGTH = None, 0
    TABLES.clear()
    in_default.__defaults__[0].clear()
    kind = type("Holder", (), {"__module__": __name__})
    holders = kind(), type("Holder", (), {"__module__": __name__}), SimpleNamespace(), Slots(), nn.Module()
    functions = in_global, in_global_dict, in_default, in_closure(), in_buffer(), lru_cache(table), cache(table)
    return [*functions, *map(in_attribute, holders)]


@pytest.mark.mesh(2)
@pytest.mark.parametrize("plan_first", [True, False])
@pytest.mark.parametrize("wrapped", [True, False])
@pytest.mark.filterwarnings("ignore::shardwise.ScalingWarning")
def test_cached_tensors_break_neither_a_plan_nor_a_real_step(mesh, plan_first, wrapped):
    def model(x):
        return sum(x * get(len(x)) + get(len(x)).median() for get in getters)

    getters, x = caches(), torch.linspace(-1, 1, 1600).view(40, 40)
    want = len(getters) * (x * table(40) + table(40).median())
    shardwise.init()
    step = shardwise.split(model, 0) if wrapped else model
    with large_from(2048):
        for plans in (plan_first, not plan_first, False):
            if plans:
                found = shardwise.plan(step, x, dim=0, ranks=2)
                assert found.ranks[0].peak == found.ranks[1].peak > x.nbytes
            else:
                assert_close(step(shardwise.shard(x, 0)).full_tensor(), want)


@pytest.mark.mesh(2)
def test_a_cached_tensor_keeps_the_piece_that_a_real_step_computed(mesh):
    def model(x):
        return x * cached(len(x))

    cached, x = lru_cache(table), torch.ones(40, 40)
    with large_from(2048):
        shardwise.split(model, 0, shardwise.init())(x)
        pieces = aliases_of(cached(40))._pieces
        (piece,) = pieces.values()
        shardwise.plan(shardwise.split(model, 0), x, dim=0, ranks=2)
    assert [id(kept) for kept in pieces.values()] == [id(piece)]


@pytest.mark.mesh(2)
def test_a_cached_tensor_that_the_plan_needs_whole_stays_deferred(mesh):
    def model(x, reads):
        mask = cached(len(x))
        return x * mask + (mask.view(torch.int32).sum() + (mask * x.sum()).sum()) * 0 if reads else x * mask

    cached, x = lru_cache(table), torch.ones(40, 40)
    step = shardwise.split(model, 0, shardwise.init())
    with large_from(2048):
        step(x, False)
        shardwise.plan(shardwise.split(model, 0), x, True, dim=0, ranks=2)
        with shardwise.no_gather(strict=True):
            assert_close(step(x, False).full_tensor(), table(40))
        assert_close(cached(40).clone(), table(40))


@pytest.mark.mesh(2)
@pytest.mark.parametrize("ranks", [1, 2, (2, 4)])
def test_a_split_tensor_that_a_real_step_has_cached_is_planned_on_the_plans_ranks(mesh, ranks):
    def step(x):
        if not cached:
            cached.append(x.exp())
        cached[0] += 1
        return (x * cached[0]).sum()

    cached, whole = [], torch.zeros(800, 64)
    x = shardwise.shard(whole, 0, mesh)
    step(x)
    if mesh.get_rank() == 0:
        found = shardwise.plan(step, whole, dim=(0, 0) if ranks == (2, 4) else 0, ranks=ranks)
        assert found.peak == pytest.approx(3 * whole.nbytes / math.prod(found.shape), rel=0.01)
    x += 1
    assert step(x) == 3 * whole.numel()


class Edges(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("features", torch.randn(4096, 64))
        self.mlp = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))

    def forward(self, x):
        i = torch.arange(len(x))
        return (x + self.mlp(self.features)) * (i[:, None] >= i[:256] * 16).float()[:, :64]


@pytest.mark.mesh(2)
@pytest.mark.cpu_only
def test_the_memory_of_deferred_tensors_is_that_of_a_real_step(mesh):
    def step(x):
        model(x).square().sum().backward()

    shardwise.init()
    model, whole = shardwise.split(Edges(), 0), torch.ones(4096, 64)
    planned, x = shardwise.plan(step, whole, dim=0, ranks=2).ranks[mesh.get_rank()], shardwise.shard(whole, 0)
    step(x)
    with shardwise.trace() as t:
        step(x)
    held = sum(t.nbytes for t in (x.to_local(), *model.state_dict().values()))
    assert planned.records == t.records
    assert planned.peak == pytest.approx(held + min(allocator_peak(lambda: step(x)) for _ in range(3)), rel=0.05)
