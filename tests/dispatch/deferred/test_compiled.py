"""Inside a graph too, a large plain tensor is computed for this rank's rows alone, and plain code stays plain."""

import io
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.func import functional_call
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import shardwise
from shardwise import ShardTensor
from tests.compare import check, split
from tests.compile.test_caches import afresh, hits_and_misses
from tests.dispatch.deferred.test_rows import (
    CALLS,
    MADE,
    ROWS,
    WIDTH,
    Layers,
    Maker,
    assert_same_gradients,
    random_program,
)
from tests.dispatch.deferred.watching import LIMIT, randn
from tests.large import large_from, warned


class Graphs(list):
    """A backend that keeps the forward and backward graphs."""

    def __init__(self):
        torch.compiler.reset()
        self.backend = aot_autograd(fw_compiler=self.keep, partition_fn=min_cut_rematerialization_partition)

    def keep(self, module, inputs):
        self.append(module)
        return torch._functorch.aot_autograd.make_boxed_func(module.forward)

    def compile(self, function, fullgraph=True):
        return torch.compile(function, backend=self.backend, fullgraph=fullgraph)

    @property
    def nodes(self):
        return [
            node for module in self for node in module.graph.nodes if isinstance(node.target, torch._ops.OpOverload)
        ]

    @property
    def largest(self):
        """The most elements that an op computes, in the call that was traced."""
        values = torch.utils._pytree.tree_leaves([n.meta["val"] for n in self.nodes if not n.target.is_view])
        counts = [x.numel() for x in values if isinstance(x, torch.Tensor)]
        return max(n if type(n) is int else n.node.hint for n in counts)


def quick(names, *chosen):
    return [name if name in chosen else pytest.param(name, marks=pytest.mark.slow) for name in names]


def assert_alike(model, run, x):
    check(lambda m, x: run(x) if m is model else shardwise.unsplit(m)(x), [shardwise.full(x)], [x], model)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("name", quick(MADE, "mlp", "window"))
def test_each_rank_computes_its_rows(mesh, name):
    graphs, model = Graphs(), shardwise.split(Maker(MADE[name]), 0, mesh)
    with large_from(LIMIT), shardwise.no_gather(strict=True):
        assert_alike(model, graphs.compile(model), randn(ROWS, WIDTH))
    assert graphs.largest <= 0.65 * ROWS * WIDTH


@pytest.mark.mesh(2)
@pytest.mark.parametrize(
    ("make", "warns"),
    [(lambda m: m.positions, False), (lambda m: m.positions[None, :ROWS], False), (lambda m: m.positions * 2, True)],
    ids=["weight", "view", "computed"],
)
def test_a_weight_that_is_cut_gives_no_warning(mesh, make, warns):
    model = Maker(make)
    model.positions = torch.nn.Parameter(randn(ROWS, WIDTH))
    shardwise.split(model, 0, mesh)
    with large_from(LIMIT), warned() as seen:
        assert_alike(model, Graphs().compile(model, fullgraph=False), randn(ROWS, WIDTH))
    assert [w.category for w in seen] == [shardwise.ScalingWarning] * warns


@pytest.mark.slow
@pytest.mark.mesh(3)
@pytest.mark.parametrize("name", MADE)
def test_with_any_cuts(mesh, name):
    model = shardwise.split(Maker(MADE[name]), 0, mesh)
    run = Graphs().compile(model)
    with large_from(LIMIT), shardwise.no_gather(strict=True):
        for dim, kind in [(0, "ragged"), (0, "empty"), (1, "ragged")]:
            assert_alike(model, run, split(randn(ROWS, WIDTH), mesh, dim, kind))


@pytest.mark.mesh(2)
@pytest.mark.parametrize("how", quick(["plain", "checkpoint", "selective", "autocast", "inductor"], "checkpoint"))
def test_training(mesh, how):
    plain, model = (Layers(CALLS.get(how, CALLS["plain"])) for _ in range(2))
    graphs, x = Graphs(), randn(ROWS, WIDTH).to(torch.float32 if how == "autocast" else torch.float64)
    for each in (model, plain):
        each.to(x.dtype).mlp[1].inplace = how not in ("selective", "checkpoint")
    shardwise.split(model, 0, mesh)
    run = torch.compile(model, fullgraph=True) if how == "inductor" else graphs.compile(model)
    with large_from(LIMIT), shardwise.no_gather(strict=True):
        for each in (run, plain):
            with torch.autocast(mesh.device_type, torch.bfloat16, how == "autocast"):
                loss = each(x).square().sum()
            loss.backward()
    if how == "autocast":
        assert_close(*([p.grad for p in each.mlp.parameters()] for each in (model, plain)), atol=0.3, rtol=0.05)
    else:
        assert_same_gradients(model, plain)
    if how != "inductor":
        assert graphs.largest <= 0.65 * x.numel()
        assert sum(node.target is torch.ops.higher_order.with_effects for node in graphs[1].graph.nodes) <= 2


def by_length(x, weight):
    at = torch.arange(x.shape[0], device=x.device)
    mask = (at[:, None] >= at) & (at[:, None] < at + 9)
    x = x + F.embedding(at % 7, weight) * torch.outer(at.double(), weight[0]).cos()
    return F.scaled_dot_product_attention(x[None], x[None], x[None], mask)


@pytest.mark.mesh(2)
@pytest.mark.oldest_torch
def test_one_graph_serves_all_lengths_and_cuts(mesh):
    graphs, weight = Graphs(), randn(7, WIDTH).requires_grad_()
    run = shardwise.split(graphs.compile(by_length), [0], mesh)
    with large_from(LIMIT), shardwise.no_gather(strict=True):
        for rows, kind in [(49, "chunk"), (70, "ragged"), (53, "ragged")]:
            x = randn(rows, WIDTH)
            check(by_length, [x, weight], [split(x, mesh, 0, kind), weight], run=run)
    assert len(graphs) == 2
    assert graphs.largest <= 0.65 * 49**2


@pytest.mark.mesh(2)
@pytest.mark.parametrize("how", quick(["dynamic", "eager backend", "inference"], "eager backend"))
def test_other_ways_to_compile(mesh, how):
    options = {"backend": "eager" if how == "eager backend" else "aot_eager", "dynamic": how == "dynamic" or None}
    run = torch.compile(shardwise.split(by_length, [0], mesh), fullgraph=True, **options)
    inputs = [randn(49, WIDTH), randn(7, WIDTH).requires_grad_(how != "inference")]
    with large_from(LIMIT), shardwise.no_gather(strict=True), torch.inference_mode(how == "inference"):
        check(by_length, inputs, inputs, run=run)


def table(w):
    return w[:, None] * w[:WIDTH]


def transposed_in_place(x, w):
    found = table(w.detach()).t().contiguous()
    row = found[0]
    return x * found.t_().add_(1) * row[:, None]


def hooked(x, w):
    found = table(w)
    found.register_hook(lambda grad: grad * 2)
    return x * found.sin()


def split_in_a_checkpoint(x, w):
    def body(x):
        wide = x.new_zeros(WIDTH, 2 * ROWS)
        wide[:, ::2] = x.t().sin()
        return wide.cos(), table(w).sin()

    wide, found = CALLS["checkpoint"](body, x)
    return wide, x * found, found[1:]


UNRECORDED = {
    "transposed": transposed_in_place,
    "hooked": hooked,
    "checkpoint": split_in_a_checkpoint,
    "vmap": lambda x, w: x * (found := table(w)) + torch.vmap(lambda row: row * found[0])(found),
    "random": lambda x, w: x * (torch.ones(ROWS, WIDTH).uniform_() >= 0) * table(w),
    "by value": lambda x, w: x * (found := table(w)) + found[found > 0].sum(),
    "resized": lambda x, w: x + F.interpolate(table(w)[None, None, :6, :5], (ROWS, WIDTH), mode="bicubic")[0, 0],
}


@pytest.mark.slow
@pytest.mark.mesh(2)
@pytest.mark.parametrize("name", UNRECORDED)
def test_what_a_record_cannot_follow(mesh, name):
    inputs = [randn(ROWS, WIDTH).requires_grad_(), randn(ROWS).requires_grad_()]
    with large_from(LIMIT), warned():
        check(UNRECORDED[name], inputs, inputs, run=Graphs().compile(shardwise.split(UNRECORDED[name], [0], mesh)))


@pytest.mark.mesh(2)
@pytest.mark.parametrize("needs_grad", quick([False, True], True))
def test_split_values_make_it_split(mesh, needs_grad):
    def model(x, weight):
        total = weight[:, None] * weight[:WIDTH]
        before, top = total * 2, total[:9]
        top += x[:9]
        total[20:, 3] = x[20:, 0]
        wide = x.new_zeros(WIDTH, 2 * ROWS)
        wide[:, ::2] = x.t()
        return total.sin() + weight[:, None] / weight[:WIDTH], x * before, wide

    inputs = [randn(ROWS, WIDTH).requires_grad_(), randn(ROWS).requires_grad_(needs_grad)]
    with large_from(LIMIT), shardwise.no_gather(strict=True):
        results = check(model, inputs, inputs, run=Graphs().compile(shardwise.split(model, [0], mesh)))
    assert {type(x) for x in results} == {ShardTensor}


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


def other_uses(x, w):
    grid, small = w[:, None] * w[:WIDTH], w.detach().clone()
    early = small[:, None] * small[:WIDTH]
    small.mul_(3)
    chosen = torch.cond(w.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (early,))
    y = x * grid + early + Doubled.apply(grid) + grid.sum()
    return y, grid, grid[2:].t(), chosen


@pytest.mark.mesh(2)
def test_other_uses_get_it_whole(mesh):
    run = Graphs().compile(shardwise.split(other_uses, [0], mesh))

    def written_afterwards(function, x, w):
        y, grid, view, chosen = function(x, w)
        assert {type(grid), type(view), type(chosen)} == {torch.Tensor}
        return y, grid.add_(w[:WIDTH].sin()), view, chosen

    inputs = [randn(ROWS, WIDTH), randn(ROWS).requires_grad_()]
    with large_from(LIMIT), warned():
        check(partial(written_afterwards, other_uses), inputs, inputs, run=partial(written_afterwards, run))


@pytest.mark.mesh(2)
@pytest.mark.parametrize("fullgraph", [True, False])
def test_one_rank_may_look_at_the_whole(mesh, fullgraph):
    seen, looks = [], mesh.get_rank() == 0

    def make(m):
        hidden = m.mlp(m.features)
        if looks:
            seen.append(hidden.sum())
            if not fullgraph:
                torch._dynamo.graph_break()
        return hidden.sin()

    model = shardwise.split(Maker(make), 0, mesh)
    with large_from(LIMIT), warned() as warnings:
        assert_alike(model, Graphs().compile(model, fullgraph), randn(ROWS, WIDTH))
    assert_close(seen[:1], seen[1:])
    assert bool(warnings) != fullgraph


@pytest.mark.mesh(2)
def test_plain_code_sends_nothing(mesh):
    rank = mesh.get_rank()

    def model(x):
        alone = torch.ones(ROWS, ROWS).sum() if rank == 0 else None
        y = x * (torch.ones(ROWS, 1) * torch.ones(WIDTH))
        own = y.to_local()
        count = torch.zeros(ROWS, WIDTH)
        count[0] += 1
        dist.all_reduce(count)
        return alone, (own[:, None] * own).mean(), count, (y + count).sum()

    x = randn(ROWS, WIDTH)
    with large_from(LIMIT), warned():
        alone, mean, count, total = Graphs().compile(shardwise.split(model, 0, mesh))(x)
    own = x.chunk(2)[rank]
    assert alone == (ROWS**2 if rank == 0 else None)
    assert_close((mean, total), ((own[:, None] * own).mean(), x.sum() + 2 * WIDTH))
    assert count[:2, 0].tolist() == [2, 0]


class Cached(Maker):
    def forward(self, x):
        self.register_buffer("cos", self.grid().detach().cos())
        y, mask = x * self.cos, torch.zeros(x.shape, device="cpu")
        mask.numpy()[5:30] = 1
        return y * mask.to(x.device)


@pytest.mark.slow
@pytest.mark.mesh(2)
def test_a_table_is_saved_and_a_mask_is_written_by_numpy(mesh):
    plain, model, x, file = Cached(None), shardwise.split(Cached(None), 0, mesh), randn(ROWS, WIDTH), io.BytesIO()
    with large_from(LIMIT), warned():
        assert_close(Graphs().compile(model, False)(x).full_tensor(), plain(x))
    torch.save(model.state_dict(), file)
    file.seek(0)
    assert_close(torch.load(file, weights_only=True), plain.state_dict())


@pytest.mark.mesh(2)
def test_a_graph_outside_a_split_model_is_left_alone(mesh):
    seen = []

    def backend(module, inputs):
        seen.extend(node.target for node in module.graph.nodes if node.op == "call_function")
        return module.forward

    x = split(randn(ROWS, WIDTH), mesh, 0)
    with large_from(LIMIT), warned():
        torch.compile(lambda x: torch.add(x, torch.ones(ROWS, WIDTH)), backend=backend, fullgraph=True)(x)
    assert seen == [torch.ones, torch.add]


@pytest.mark.slow
@pytest.mark.mesh(2, timeout=400)
def test_the_cache_tells_graphs_that_defer_from_others(mesh):
    x, weight = randn(49, WIDTH), randn(7, WIDTH).requires_grad_()
    found = []
    for limit in (LIMIT, LIMIT, 1000 * LIMIT):
        with large_from(limit):
            run = afresh(shardwise.split(by_length, [0], mesh))
            check(by_length, [x, weight], [x, weight], run=run)
            found.append(hits_and_misses())
    assert found == [(0, 1), (1, 0), (0, 1)]


@pytest.mark.slow
@pytest.mark.mesh(3, timeout=600)
@pytest.mark.parametrize("seeds", [range(6), range(6, 24)], ids=str)
def test_random_programs(mesh, seeds):
    """Dynamo cannot trace the choices, so each program is first made a graph of torch's functions."""
    for seed in seeds:
        x = split(randn(ROWS, WIDTH), mesh, seed % 2, ("chunk", "ragged", "empty")[seed % 3])
        model = Maker(None)
        names = [name for name, _ in (*model.named_parameters(), *model.named_buffers())]
        model.make, model.forward = partial(random_program, seed), partial(lambda m: m.make(m), model)
        tensors = [*model.parameters(), *model.buffers()]
        program = make_fx(lambda *given: functional_call(model, dict(zip(names, given)), ()), pre_dispatch=True)  # noqa: B023
        function = partial(lambda program, x, *given: (x + program(*given)).sin(), program(*tensors))
        with large_from(LIMIT), warned():
            run = shardwise.split(Graphs().compile(function), [0], mesh)
            check(function, [x.full_tensor(), *tensors], [x, *tensors], run=run)


@pytest.mark.slow
@pytest.mark.mesh(2)
def test_a_graph_break_before_split_values_are_written(mesh):
    def model(x, breaks=False):
        wide = torch.zeros(WIDTH, 2 * ROWS, dtype=x.dtype)
        if breaks:
            torch._dynamo.graph_break()
        wide[:, ::2] = x.t()
        return wide.sin().sum()

    x, run = randn(ROWS, WIDTH).requires_grad_(), Graphs().compile(shardwise.split(model, 0, mesh), False)
    with large_from(LIMIT), warned() as warnings:
        check(model, [x], [x], run=partial(run, breaks=True))
    assert warnings
