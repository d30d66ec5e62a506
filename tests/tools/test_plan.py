"""`shardwise.plan` against real runs."""

import copy
import gc
from types import FunctionType

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import ShardError, _plan_seam
from shardwise._dispatch.gather import WARNED
from shardwise._ops.attention import tiles
from tests.helpers.saved import allocator_peak
from tests.helpers.traffic import traffic

pytestmark = pytest.mark.plans


def conv_net(width=16):
    layers = [nn.Conv2d(4, width, 3, padding=1), nn.GroupNorm(4, width), nn.GELU()]
    layers += [nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(width, 4, 3, padding=1))


def block(heads=4):
    return nn.TransformerEncoderLayer(64, heads, 256, dropout=0.0, batch_first=True, norm_first=True)


CASES = {
    "conv": (conv_net, (2, 4, 258, 64), 2),
    "heads": (block, (2, 514, 64), 1),
    "ring": (lambda: block(1), (1, 1026, 64), 1),
}


def trainer(model):
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x, y):
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, optimizer


@pytest.mark.mesh(2, 4)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.cpu_only
def test_matches_a_real_step(mesh, case):
    build, shape, dim = CASES[case]
    torch.manual_seed(0)
    model = shardwise.sync(build(), mesh)
    step, optimizer = trainer(model)
    whole = torch.randn(shape)
    plans = [shardwise.plan(step, whole, whole, dim=dim, ranks=mesh.size()) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(plans)
    planned = plans[0].ranks[dist.get_rank()]

    x, y = shardwise.shard((whole, whole), dim, mesh)
    step(x, y)
    with traffic() as seen:
        step(x, y)
    # The profiler misses a buffer that happens to be freed on one of gloo's threads.
    grown = min(allocator_peak(lambda: step(x, y)) for _ in range(3))
    state = [t for values in optimizer.state.values() for t in values.values()]
    peak = grown + sum(t.nbytes for t in (x.to_local(), y.to_local(), *model.state_dict().values(), *state))
    print(
        f"{case} rank {dist.get_rank()} of {mesh.size()}: sent {seen.sent}, peak {peak}, plan {planned.peak / peak:.3f}"
    )
    assert (planned.bytes, len(planned.records)) == (seen.sent, seen.count)
    assert planned.peak == pytest.approx(peak, rel=0.15)


@pytest.mark.mesh((2, 2))
def test_large_pieces_on_two_mesh_dims(mesh):
    def step(batch):
        x = F.avg_pool2d(batch["x"] * batch["scale"], 3, 1, 1)
        torch.fft.rfft2(F.dropout(x)).abs().sum().backward()

    batch = {"x": torch.ones(1, 3, 600, 500, requires_grad=True), "scale": torch.ones(3, 1, 1), "name": "storm"}
    options = {"dim": {"x": (2, 3)}, "sizes": {0: [450, 150], 1: [250, 250]}}
    with shardwise.trace() as outer:
        planned = shardwise.plan(step, batch, ranks=(2, 2), **options).ranks[dist.get_rank()]
    assert not outer.records and batch["x"].grad is None
    for _ in range(2):
        split = shardwise.shard({**batch, "x": batch["x"].detach()}, device_mesh=mesh, **options)
        split["x"].requires_grad_()
        with shardwise.trace() as t:
            step(split)
    assert planned.records == t.records


def test_leaves_the_training_state_as_it_was():
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(conv_net(), nn.Dropout())
        optimizer = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        def step(x):
            optimizer.zero_grad()
            with torch.autocast("cpu"):
                model.last = checkpoint(model, x, use_reentrant=False).square().mean()
            model.last.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            model[0][0].bias.data = model[0][0].bias.data * 0.5
            return model.last.item()

        return model, optimizer, step

    x, found = torch.randn(2, 4, 8, 8), []
    for plans in (False, True):
        model, optimizer, step = build()
        for _ in range(2):
            waiting = model[0][3].weight.square().sum()
            if plans:
                plan = shardwise.plan(step, x, dim=2, ranks=2)
                assert "is taken as 0.0" in str(plan) and not dist.is_initialized()
            waiting.backward()  # it would refuse a weight that has been written to
            grads = copy.deepcopy([p.grad for p in model.parameters()])
            loss = step(x)
        found.append((loss, grads, model.state_dict(), optimizer.state_dict()["state"], torch.get_rng_state()))
    assert_close(found[1], found[0], rtol=0, atol=0)


def test_ignores_views_whose_base_has_changed():
    def planned():
        return shardwise.plan(lambda x: x.exp().sum(), torch.ones(1000), dim=0, ranks=2).peak

    before = planned()
    weight, activation = torch.ones(4, requires_grad=True), torch.ones(4, requires_grad=True).clone()
    views = list(weight.chunk(2))
    with torch.no_grad():
        views.append(activation[:2])
        weight.mul_(2)
    activation.mul_(2)
    assert planned() == before > 0
    assert all(view.tolist() == [2, 2] for view in views)


def test_a_step_that_no_machine_could_hold():
    with torch.device("meta"):
        model, x = conv_net(64), torch.empty(1, 4, 1 << 18, 1 << 18)
    plan = shardwise.plan(lambda model, x: model(x).mean().backward(), model, x, dim=(2, 3), ranks=(16, 32))
    assert list(plan.ranks) == [0, 272, 511] and "ranks 0, 272, 511 were simulated" in str(plan)
    activation = 64 * 4 * (1 << 36) // 512
    assert 5 * activation < plan.peak < 12 * activation
    halos = [sum(r.bytes for r in plan.ranks[rank].records if r.kind == "halo") for rank in (0, 272)]
    assert halos[1] == pytest.approx(2 * halos[0], rel=1e-3), "a corner has half the neighbours"
    assert all(p.is_meta and p.grad is None for p in model.parameters())


@pytest.mark.parametrize(
    ("masked", "options"),
    [
        pytest.param(True, {}, marks=pytest.mark.slow),
        (True, {"dropout_p": 0.1}),
        (False, {"dropout_p": 0.1, "is_causal": True}),
    ],
    ids=["mask", "mask and dropout", "causal and dropout"],
)
def test_a_few_parts_of_each_tile_of_attention_give_the_whole_plan(monkeypatch, masked, options):
    def step(x, mask):
        F.scaled_dot_product_attention(x, x, x, mask if masked else None, **options).sum().backward()

    def planned(length):
        x = torch.empty(1, 1, length, 8, device="meta", requires_grad=True)
        mask = torch.empty(1, 1, length, length, dtype=torch.bool, device="meta")
        parts.clear()
        ranks = shardwise.plan(step, x, mask, dim=2, ranks=2).ranks.values()
        return [(rank.peak, rank.records) for rank in ranks], len(parts)

    parts, bias = [], tiles.Scores._bias
    monkeypatch.setattr(tiles.Scores, "_bias", lambda *args: parts.append(None) or bias(*args))
    (found, few), (_, for_longer) = planned(5001), planned(100_001)
    monkeypatch.setattr(tiles, "part_starts", tiles.part_starts.__wrapped__)
    wanted, many = planned(5001)
    assert found == wanted
    assert few < many
    assert for_longer < 4 * few, "though there are 400 times as many scores"


def test_names_the_lines_and_keeps_the_warning_for_the_real_run():
    def step():
        x = shardwise.randn(1 << 20, dim=0)
        return x.mode().values

    line = step.__code__.co_firstlineno + 2
    plan = shardwise.plan(step, dim=None, ranks=64)
    (record,), largest = plan.ranks[63].records, plan.ranks[63].memory[0]
    assert (record.line, record.gathered_for, record.bytes) == (line, "aten.mode.default", 63 * 4 << 14)
    assert (largest.file, largest.line) == (__file__, line) and largest.bytes >= 4 << 20
    assert not any(site[1] == line for site in WARNED if site[0] == __file__)


def test_simulates_the_rank_with_the_largest_piece():
    plan = shardwise.plan(torch.exp, torch.ones(1005), dim=0, ranks=6, sizes=[1, 1000, 1, 1, 0, 2])
    assert plan.peak == plan.ranks[1].peak == 8000


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x, index: index.unique(), "needs a tensor's values"),
        (lambda x, index: torch.ones(int(index.sum())), "needs a tensor's values"),
        (lambda x, index: x.sum(0).tolist(), "needs a tensor's values"),
        (lambda x, index: x.from_local(x.to_local(), x.device_mesh, x.placements), "infers sizes"),
    ],
)
def test_refuses_what_depends_on_data(step, message):
    x, index = torch.empty(9, 2, device="meta"), torch.empty(5, dtype=torch.int64, device="meta")
    with pytest.raises(ShardError, match=f"test_plan.py:{step.__code__.co_firstlineno}, which {message}"):
        shardwise.plan(step, x, index, dim=0, ranks=2)
    assert not dist.is_initialized()


@pytest.mark.mesh(2)
def test_masks_count_as_keeping_every_element(mesh):
    def step(x):
        plain = x.full_tensor()
        picked = x[x[:, 0] > 0], x.nonzero(), plain[plain[:, 0] > 0], plain.masked_select(plain > 0), plain.nonzero()
        x[x[:, 0] > 0] = 2 * picked[0]
        shapes.append([part.shape for part in picked])

    shapes, whole = [], torch.ones(1001, 3)
    planned = shardwise.plan(step, whole, dim=0, ranks=2)
    step(shardwise.shard(whole, 0, mesh))
    assert shapes[0] == shapes[1] == shapes[2]
    assert planned.notes and all("keep every element" in note for note in planned.notes)


@pytest.mark.mesh(2)
def test_random_look_ups_send_about_what_is_planned(mesh):
    def step(table, index):
        table[index].sum().backward()

    table, index = torch.randn(1 << 16, 16, requires_grad=True), torch.randint(1 << 16, (1 << 12,))
    planned = shardwise.plan(step, table, index, dim=0, ranks=2)
    with shardwise.trace() as t:
        step(shardwise.shard(table.detach(), 0, mesh).requires_grad_(), shardwise.shard(index, 0, mesh))
    assert planned.bytes == pytest.approx(t.bytes, rel=0.1) and "taken as random" in planned.notes[0]


def test_a_count_that_follows_from_small_inputs_is_known():
    def step(ids):
        count = int((ids == 2).sum())
        assert (ids == 2).any()
        sizes.add(count)

    sizes = set()
    assert not shardwise.plan(step, torch.arange(100) % 4, dim=0, ranks=4).notes
    assert sizes == {25}


def big_conv_net():
    with torch.device("meta"):
        return conv_net(64), torch.empty(1, 4, 8192, 4096)


def test_recommends_the_fewest_ranks_that_fit():
    model, x = big_conv_net()

    def step(x):
        model(x).mean().backward()

    memory = 8 << 30
    found = shardwise.plan(step, x, memory=memory)
    ranks = torch.Size(found.shape).numel()
    assert found.peak <= memory < shardwise.plan(step, x, dim=2, ranks=ranks // 2).peak
    assert found.peak == shardwise.plan(step, x, dim=found.dim, ranks=found.shape).peak
    assert f"over {ranks} ranks" in found.advice[0] and found.advice[0] in str(found)
    assert shardwise.plan(step, x, memory=1 << 40).shape == (1,)


def test_names_the_line_that_limits_the_scaling():
    model, x = big_conv_net()

    def step(x):
        table = torch.ones(1 << 32)
        (model(x).mean() + table[0]).backward()

    verdict, limit = shardwise.plan(step, x, memory=8 << 30).advice
    assert "No split fits" in verdict and f"test_plan.py:{step.__code__.co_firstlineno + 1} 16.0 GiB" in limit


def wide_layers():
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(nn.Linear(512, 512) for _ in range(12))

        def forward(self, x):
            for layer in self.blocks:
                x = layer(x).tanh()
            return x

    torch.manual_seed(0)
    return Stack()


@pytest.mark.mesh(2, 4)
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.cpu_only
@pytest.mark.slow
def test_data_parallel_memory_matches_a_real_step(mesh, wrapper):
    whole, model = torch.randn(64, 512), wide_layers()
    if wrapper == "ddp":
        model = DistributedDataParallel(model)
    step, optimizer = trainer(model)
    planned = shardwise.plan(step, whole, whole, ranks=1, fsdp=mesh.size() if wrapper == "fsdp" else None)
    if wrapper == "fsdp":
        for part in (*model.blocks, model):
            fully_shard(part, mesh=mesh)
        step, optimizer = trainer(model)
    for _ in range(2):
        step(whole, whole)
    grown = min(allocator_peak(lambda: step(whole, whole)) for _ in range(3))
    state = [*model.parameters(), *(t for values in optimizer.state.values() for t in values.values())]
    held = sum((t.to_local() if hasattr(t, "to_local") else t).nbytes for t in state)
    buckets = sum(weight.nbytes for weight in model.parameters()) * (wrapper == "ddp")
    print(f"{wrapper} on {mesh.size()}: plan {planned.peak / (grown + held + buckets):.3f}")
    assert planned.peak == pytest.approx(grown + held + buckets + 2 * whole.nbytes, rel=0.2)


def test_hooks_of_weights_on_the_meta_device_run():
    """As those of an optimizer that steps in backward do."""
    layer, called = nn.Linear(4, 4, bias=False, device="meta"), []
    layer.weight.register_hook(lambda _: called.append("before"))
    layer.weight.register_post_accumulate_grad_hook(lambda _: called.append("after"))
    for _ in range(2):
        called.clear()
        shardwise.plan(lambda x: layer(x).sum().backward(), torch.empty(8, 4, device="meta"), dim=0, ranks=1)
        assert called == ["before", "after"]


def test_a_convolution_along_transposed_tokens():
    layer = nn.Conv1d(8, 8, 3, device="meta")
    found = shardwise.plan(
        lambda x: layer(x.mT).sum().backward(), torch.empty(1, 600, 8, device="meta"), dim=1, ranks=1
    )
    assert found.peak > 2 * 600 * 8 * 4


def test_a_tensor_that_escapes_has_no_values():
    def step(x):
        logged.append(x.sum())
        kept.add(logged[-1])
        dist.all_reduce(logged[-1])

    logged, kept = [0], set()
    plan = shardwise.plan(step, torch.ones(4), dim=0, ranks=2)
    assert logged == [0]
    assert "torch.distributed call at test_plan.py" in plan.notes[0]
    with pytest.raises(RuntimeError, match="made by shardwise.plan"):
        kept.pop().item()


@pytest.mark.parametrize("ranks", [0, (2, -1), 2.0, ()])
def test_bad_ranks(ranks):
    with pytest.raises(ShardError, match="number of ranks"):
        shardwise.plan(torch.exp, torch.ones(4), dim=0, ranks=ranks)


def test_a_reduction_over_two_of_three_mesh_dims():
    found = shardwise.plan(lambda x: x.sum((0, 1)), torch.ones(4, 4, 4), dim=(0, 1, 2), ranks=(2, 2, 2))
    assert "1 collective sent 24 B" in str(found)


def test_each_replaceable_function_has_a_substitute_that_ends_with_the_plan():
    code = _plan_seam.replaced_in_plan(len).__code__
    marked = [
        f for f in gc.get_objects() if type(f) is FunctionType and f.__code__ is code and f.__wrapped__ is not len
    ]
    replaced = []

    def step():
        replaced.extend(f for f in marked if _plan_seam.implementation_of(f) is not f)
        raise KeyError("the step's own error")

    with pytest.raises(KeyError, match="own error"):
        shardwise.plan(step, ranks=1)
    assert tiles.part_starts in marked and replaced == marked
    assert all(_plan_seam.implementation_of(f) is f for f in marked)
