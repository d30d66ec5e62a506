"""What changes on many ranks: graphs hold sizes as formulas, and halos and rings go to their peers only."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import shardwise
from shardwise import ShardError, ShardTensor
from shardwise._comm import exchange
from shardwise._compile import dynamic_dims
from shardwise._layout import cuts, formulas
from shardwise._layout.formulas import KeyedSizes
from shardwise._torch.distributed import fake_world
from shardwise.testing._pool import RankPool
from tests.compare import check
from tests.helpers.ranks import rank_mesh
from tests.traffic import traffic

SPLITS = [(9, 12, 10, 11), (13, 8, 14, 9), (10, 15, 9, 12), (11, 11, 11, 10), (0, 20, 1, 9)]


@pytest.fixture(scope="module")
def as_many():
    """Runs a job on four ranks that count as many. Others may not share them, since their caches outlast the job."""

    def patched(job, *args):
        formulas.LISTED = exchange.FEW_RANKS = 1
        return job(*args)

    with RankPool(4, device_type="cpu") as pool:
        yield lambda job, *args: pool.run(patched, job, *args, timeout=900)


def split_as(sizes, dim, *shape):
    torch.manual_seed(0)
    whole = torch.randn(*shape[:dim], sum(sizes), *shape[dim:], dtype=torch.float64, requires_grad=True)
    return whole, shardwise.shard(whole.detach(), dim, rank_mesh(), sizes=sizes).requires_grad_()


def compiled(function, backend="aot_eager", static_first=False, **options):
    torch.compiler.reset()
    dynamic_dims.STATIC_FIRST = static_first
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True, **options), counter


def image_block(conv, x):
    y = F.interpolate(conv(F.pad(x, (0, 0, 2, 1))), scale_factor=2.0)
    return torch.cat([y[:, :, 1:], x[:, :, :2]], 2).flatten(2).sin().unflatten(2, (-1, 4))


def attention_block(linear, x):
    q, k, v = linear(x).unflatten(-1, (3, 1, 2)).permute(2, 0, 3, 1, 4)
    return x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def reshard_block(linear, x):
    y = shardwise.redistribute(linear(x), placements=[Shard(2)]).cumsum(1)
    y = shardwise.redistribute(y, placements=[Shard(1)])
    return y[..., :2] * x, y.rebalance() if isinstance(y, ShardTensor) else y


BLOCKS = {
    "image": (image_block, lambda: nn.Conv2d(2, 2, 3, 2, 1), 2, (1, 2, 4)),
    "attention": (attention_block, lambda: nn.Linear(2, 6), 1, (2, 2)),
    "reshard": (reshard_block, lambda: nn.Linear(2, 6), 1, (2, 2)),
}


def check_block(name, backend, splits, static_ranks=()):
    block, module, dim, shape = BLOCKS[name]
    (run, counter), graphs = compiled(block, backend, rank_mesh().get_rank() in static_ranks), []
    for sizes in splits:
        whole, part = split_as(sizes, dim, *shape)
        for variant in (block, run):
            check(block, [whole], [part], module().double(), variant)
        graphs.append(counter.frame_count)
    return graphs


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.slow
def test_one_graph_serves_many_splits(as_many, name):
    for graphs in as_many(check_block, name, "aot_eager", SPLITS[:3]):
        assert graphs == [1, 1, 1]


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.slow
def test_a_static_graph_makes_the_collectives_of_one_with_formulas(as_many, name):
    assert as_many(check_block, name, "aot_eager", SPLITS[:2], (1, 2)) == [[1, 1], [1, 2], [1, 2], [1, 1]]


@pytest.mark.slow
@pytest.mark.parametrize("name", BLOCKS)
def test_under_inductor(as_many, name):
    as_many(check_block, name, "inductor", SPLITS[2:])


@pytest.mark.slow
def test_a_graph_that_needs_the_peers_sizes_is_compiled_once_more():
    def job():
        formulas.LISTED = 1
        run, counter = compiled(lambda x: x.flip(0) * x.piece_sizes()[2])
        for sizes in [*SPLITS[:3], (14, 9, 8, 12)]:
            whole, part = split_as(sizes, 0)
            assert_close(run(part).full_tensor(), whole.flip(0) * sizes[2])
        return counter.frame_count

    assert shardwise.testing.run(job, ranks=4) == [2] * 4


@pytest.mark.slow
def test_inferred_sizes(as_many):
    def job():
        mesh, most, formulas.MOST_LISTED = rank_mesh(), formulas.MOST_LISTED, 1
        run, counter = compiled(lambda local: ShardTensor.from_local(local, mesh, [Shard(0)]).rebalance() * 2)
        try:
            for sizes in SPLITS[:3]:
                whole, part = split_as(sizes, 0, 3)
                local = part.to_local().detach().requires_grad_()
                got = run(local).full_tensor()
                assert_close(got, whole * 2)
                assert_close(torch.autograd.grad(got, local, whole)[0], 2 * local)
        finally:
            formulas.MOST_LISTED = most
        return counter.frame_count

    assert max(as_many(job)) <= 2


def test_long_pieces_leave_a_graph():
    """The product of these sizes is beyond 64 bits."""

    def job():
        with fake_world(1, 8):
            mesh, sizes = DeviceMesh("cpu", list(range(8))), [1 << 20, 3] * 4
            run, _ = compiled(lambda local: ShardTensor.from_local(local, mesh, [Shard(0)], sizes) * 2)
            y = run(torch.ones(3, requires_grad=True))
            return list(y.piece_sizes()) == sizes, y.to_local().tolist()

    with RankPool(1, device_type="cpu") as pool:
        assert pool.run(job) == [(True, [2, 2, 2])]


def test_halos_and_rings_are_sent_to_peers_only(as_many):
    def job():
        with traffic() as seen:
            F.avg_pool1d(split_as(SPLITS[0], 2, 1, 1)[1], 3, 1, 1)
            F.scaled_dot_product_attention(*[split_as(SPLITS[0], 1, 1, 2)[1]] * 3)
        return seen.calls

    for calls in as_many(job):
        assert calls.count("pairwise") == 4 and "all_to_all" not in calls


def test_distances_are_sent_to_peers_only(as_many):
    def gradients(a, b):
        return torch.autograd.grad(torch.cdist(a, b).sin().sum(), (a, b), create_graph=True)

    def job():
        (a, a_part), (b, b_part) = split_as(SPLITS[0], 0, 3), split_as(SPLITS[4], 0, 3)
        check(gradients, [a + 0.5, b], [a_part + 0.5, b_part])
        with traffic() as seen:
            torch.cdist(a_part, b_part)
        return seen.calls

    for calls in as_many(job):
        assert "pairwise" in calls and "all_to_all" not in calls


def test_graph_and_halo_do_not_grow_with_the_mesh():
    def job():
        conv, found = nn.Conv1d(2, 2, 3, 2, 1), []
        with fake_world(1, 512):
            for count in (16, 512):
                sizes = [8, 8, 9, 7] * (count // 4)
                x = ShardTensor.from_local(
                    torch.ones(1, 2, 8), DeviceMesh("cpu", list(range(count))), [Shard(2)], sizes
                )
                run, counter = compiled(lambda x: conv(x), "eager")
                with traffic() as seen:
                    run(x)
                found.append((len(counter.graphs[0].graph.nodes), seen.sent))
        return found

    with RankPool(1, device_type="cpu") as pool:
        ((few, many),) = pool.run(job)
    assert few == many and few[1] > 0


@pytest.mark.parametrize("seed", range(20))
def test_a_formula_gives_the_sizes_that_a_tuple_does(seed):
    rng = random.Random(seed)
    listed = tuple(rng.choice([0, 1, 5, 300]) for _ in range(12))
    own = rng.randrange(12)
    formula = KeyedSizes.holding(listed, own)
    formula.keep()
    for _ in range(4):
        total, a, b, c = rng.randrange(900), rng.randrange(-9, 9), rng.randrange(1, 4), rng.randrange(1, 4)
        step = rng.choice(
            [
                lambda s, n=(total, a, b, c): cuts.recut(s, *n),
                lambda s, n=b: cuts.scaled(s, n),
                lambda s, n=(b, c): cuts.padded(s, *n),
                lambda s, n=total: cuts.summed(s, cuts.even(n, len(s))),
                lambda s: cuts.subdivided(s, 2),
            ]
        )
        listed, formula = step(listed), step(formula)
        assert isinstance(formula, formulas.Formula) and formula[own] == listed[own]
        assert formulas.cut_of(formula, own) == sum(listed[:own]) and formula.total == sum(listed)
        assert formulas.unflatten(formulas.static_part(formula), iter(formulas.flatten(formula))) == listed


def test_a_formula_does_not_double_for_ever():
    listed = (3, 0, 7) * 4
    formula = KeyedSizes.holding(listed, 1)
    formula.keep()
    for _ in range(12):
        listed, formula = (cuts.summed(cuts.recut(s, 39, -1), cuts.recut(s, 1)) for s in (listed, formula))
        assert len(formulas.flatten(formula)) <= formulas.MOST_NUMBERS and tuple(formula) == listed


def test_sizes_that_were_dropped_raise(monkeypatch):
    monkeypatch.setattr(formulas, "KEPT_TABLES", 1)
    monkeypatch.setattr(KeyedSizes, "_recent", type(KeyedSizes._recent)())
    old, new = (KeyedSizes.holding((n, 0, 7), 0) for n in (1, 2))
    old.keep()
    new.keep()
    assert new.listed() == (2, 0, 7)
    with pytest.raises(ShardError, match="Run its backward sooner"):
        old.listed()


@pytest.mark.slow
def test_nine_real_ranks():
    splits = [(9, 12, 10, 11, 8, 9, 13, 8, 10), (12, 9, 0, 14, 8, 1, 9, 10, 11)]
    with RankPool(9, device_type="cpu") as pool:
        for name in BLOCKS:
            pool.run(check_block, name, "aot_eager", splits, timeout=900)
