"""A tensor that eager code has left deferred enters a compiled region."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import shardwise
from shardwise._dispatch.deferred.aliases import aliases_of
from shardwise._tensor.deferred import Deferred
from shardwise._torch.tensors import can_forbid_reading
from shardwise._torch.versions import before
from tests.compare import check, split
from tests.compile.test_caches import afresh, hits_and_misses
from tests.dispatch.deferred.test_compiled import quick
from tests.dispatch.deferred.test_rows import CALLS, ROWS, WIDTH, Maker, assert_same_gradients
from tests.dispatch.deferred.watching import LIMIT, randn
from tests.large import large_from, warned


def compiler(**options):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    return counter, lambda function: torch.compile(function, backend=counter, **{"fullgraph": True} | options)


class Block(nn.Linear):
    def forward(self, x, mask, tables, edges):
        x = super().forward(x * tables[0] + tables[1]) * edges
        return F.scaled_dot_product_attention(x[None], x[None], x[None], mask)[0]


class Blocks(Maker):
    def __init__(self):
        super().__init__(None)
        self.blocks = nn.ModuleList(Block(WIDTH, WIDTH).double() for _ in range(2))

    def forward(self, x):
        angles = torch.outer(self.at.double(), self.table[0].detach())
        made = self.at[:, None] >= self.at, (angles.cos(), angles.sin()), self.mlp(self.features)
        for block in self.blocks:
            x = block(x, *made)
        return x


@pytest.mark.mesh(2)
@pytest.mark.oldest_torch
def test_blocks_that_are_compiled_one_by_one(mesh):
    (counter, compiled), plain, model = compiler(), Blocks(), shardwise.split(Blocks(), 0, mesh)
    for block in model.blocks:
        block.forward = compiled(block.forward)
    with large_from(LIMIT), warned() as seen:
        for _ in range(2):
            losses = [each(randn(ROWS, WIDTH).requires_grad_()).square().sum() for each in (model, plain)]
            for loss in losses:
                loss.backward()
            assert_close(*losses)
            assert_same_gradients(model, plain)
    assert counter.frame_count == 1
    assert {w.category for w in seen} == {shardwise.ScalingWarning}


class Masked(Blocks):
    def forward(self, x):
        at = torch.arange(x.shape[0])
        angles = torch.outer(at.double(), self.table[0].detach())
        made = self.made = (at[:, None] >= at).expand(1, -1, -1), (angles.cos(), angles.sin()), 0.5
        for block in self.blocks:
            x = block(x, *made)
        return x


@pytest.mark.skipif(not can_forbid_reading(), reason="this build of torch cannot make a tensor without memory")
@pytest.mark.mesh(2)
@pytest.mark.parametrize("backend", ["aot_eager", "eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_block_gets_only_its_rows_of_a_mask_or_table(mesh, backend):
    plain, model = Masked(), shardwise.split(Masked(), 0, mesh)
    for block in model.blocks:
        block.compile(backend=backend, fullgraph=True)
    with large_from(LIMIT), shardwise.no_gather(strict=True):
        for step, (rows, kind) in enumerate([(49, "chunk"), (70, "ragged"), (53, "ragged"), (61, "chunk")]):
            x = randn(rows, WIDTH).requires_grad_()
            with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
                losses = [model(split(x, mesh, 0, kind)).square().sum(), plain(x).square().sum()]
            assert_close(*losses)
            sum(losses).backward()
            assert_same_gradients(model, plain)
            assert [aliases_of(x).stored for x in (model.made[0], *model.made[1])] == [None] * 3


HOW = "checkpoint", "empty piece", "one rank reads all", "one rank breaks the graph"


@pytest.mark.mesh(3)
@pytest.mark.parametrize("how", quick(HOW, "checkpoint"))
def test_a_block_with_its_rows(mesh, how):
    seen, is_alone = [], mesh.get_rank() == 0 and how.startswith("one rank")

    def block(x, mask, table):
        x = x * table
        if is_alone and how.endswith("all"):
            seen.append(table.sum())
        elif is_alone:
            torch._dynamo.graph_break()
        return (x + table.sin()).masked_fill(mask[:, :WIDTH], 0.0)

    def model(x, w, block=block):
        at = torch.arange(ROWS)
        made = at[:, None] > at, w[:, None] * w[:WIDTH]
        for _ in range(2):
            x = CALLS.get(how, CALLS["plain"])(block, x, *made)
        return x

    run, compiled = shardwise.split(model, [0], mesh), compiler(fullgraph=not how.endswith("graph"))[1](block)
    x, w = randn(ROWS, WIDTH).requires_grad_(), randn(ROWS)
    parts = [split(x, mesh, 0, "empty" if how == "empty piece" else "ragged"), w]
    with large_from(LIMIT), warned() as warnings:
        check(model, [x, w], parts, run=lambda x, w: run(x, w, compiled))
    assert bool(warnings) == (bool(seen) or not can_forbid_reading())
    assert_close(seen[2:], seen[:2])


def written(grid, w):
    grid[1:].add_(w[1:].sin())


def with_a_break(grid, w):
    total = grid.sum()
    torch._dynamo.graph_break()
    grid.add_(w.sin())
    return total


HELPERS = {
    "read": lambda grid, w: grid.sin() * w,
    "itself": lambda grid, w: grid,
    "view": lambda grid, w: grid[2:].t(),
    "written": written,
    "break": with_a_break,
}


@pytest.mark.mesh(2)
@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize("name", quick(HELPERS, "view", "written"))
def test_a_compiled_helper(mesh, name, needs_grad):
    def model(x, w, helper=HELPERS[name]):
        grid = (w if needs_grad else w.detach()) * torch.ones(WIDTH)
        assert (type(grid) is Deferred) == (helper is not HELPERS[name])
        earlier, view = grid * 2, grid[:, :1]
        result = helper(grid, w)
        if result is not None:
            result = result.add_(w[0, 0]).sum()
        return x * grid + earlier + view, result

    _, compiled = compiler(fullgraph=name != "break")
    run, helper = shardwise.split(model, [0], mesh), compiled(HELPERS[name])
    inputs = [randn(ROWS, WIDTH), randn(ROWS, 1).requires_grad_()]
    with large_from(LIMIT), warned():
        for stance in ("default", "fail_on_recompile"):
            with torch.compiler.set_stance(stance):
                check(model, inputs, inputs, run=lambda x, w: run(x, w, helper))


def through_data(grid):
    grid.data[3:].mul_(2)


def new_data(grid):
    grid.data = grid * 2


@pytest.mark.mesh(2)
@pytest.mark.parametrize("needs_grad", [False, True])
@pytest.mark.parametrize("write", [through_data, new_data])
def test_a_block_writes_without_changing_the_version(mesh, write, needs_grad):
    if write is new_data and before("2.14"):
        pytest.skip("A graph with split results cannot give any input new data.")

    def block(x, grid):
        write(grid)
        return x + grid

    def model(x, w, block=block):
        grid = (w if needs_grad else w.detach()) + torch.ones(WIDTH)
        return block(x, grid) + grid

    run, compiled = shardwise.split(model, [0], mesh), compiler()[1](block)
    inputs = [randn(ROWS, WIDTH), randn(ROWS, 1).requires_grad_()]
    with large_from(LIMIT), warned():
        for stance in ("default", "fail_on_recompile"):
            with torch.compiler.set_stance(stance):
                check(model, inputs, inputs, run=lambda x, w: run(x, w, compiled))


@pytest.mark.mesh(2)
@pytest.mark.skipif(before("2.14"), reason="a graph with split results cannot give any input new data")
def test_a_view_keeps_its_values_when_its_base_gets_new_data(mesh):
    def block(x, grid, column):
        new_data(grid)
        return x + grid + column

    def model(x, w, block=block):
        grid = w + torch.ones(WIDTH)
        return block(x, grid, column := grid[:, :1]) + grid * column

    run, compiled = shardwise.split(model, [0], mesh), compiler()[1](block)
    inputs = [randn(ROWS, WIDTH), randn(ROWS, 1)]
    with large_from(LIMIT), warned():
        check(model, inputs, inputs, run=lambda x, w: run(x, w, compiled))


@pytest.mark.slow
@pytest.mark.mesh(2, timeout=400)
def test_the_cache_tells_inputs_apart_whose_boxes_look_alike(mesh):
    def block(x, table):
        return x + table.sum(0)

    def model(count, block, x, w):
        return block(x, (w * torch.ones(WIDTH)).expand(count, -1, -1))

    inputs, found = [randn(ROWS, WIDTH), randn(ROWS, 1)], []
    with large_from(LIMIT), warned():
        for count in (2, 3, 2):
            run = shardwise.split(partial(model, count, afresh(block)), [0], mesh)
            check(partial(model, count, block), inputs, inputs, run=run)
            found.append(hits_and_misses())
    assert found == [(0, 1), (0, 1), (1, 0)]


@pytest.mark.mesh(2)
def test_one_rank_may_call_a_compiled_helper(mesh):
    largest = compiler()[1](lambda a, b: (a.max() + b.min(), a.detach()[0]))

    def make(m):
        hidden = m.mlp(m.features)
        if mesh.get_rank() == 0 and type(hidden) is Deferred:
            assert_close(largest(hidden, hidden)[0], hidden.max() + hidden.min())
        return hidden

    x = randn(ROWS, WIDTH)
    with large_from(LIMIT), shardwise.no_gather(strict=True):
        check(lambda m, x: m(x), [x], [x], shardwise.split(Maker(make), 0, mesh))


class Cached(Maker):
    def forward(self, x):
        if not hasattr(self, "cos"):
            self.register_buffer("cos", self.grid().detach().cos())
            self.sin = self.grid().detach().sin()
        return x * self.cos + self.sin * self.column, self.grid()


@pytest.mark.mesh(2)
def test_tables_from_an_eager_step_and_a_compiled_loss(mesh):
    (counter, compiled), plain, model = compiler(), Cached(None), shardwise.split(Cached(None), 0, mesh)
    loss_of = lambda y, grid: y.square().sum() + grid.sin().sum()  # noqa: E731
    compiled_model, compiled_loss = compiled(model), compiled(loss_of)
    with large_from(LIMIT), warned():
        for run, loss in [(model, compiled_loss)] * 2 + [(compiled_model, loss_of)] * 2:
            losses = loss(*run(randn(ROWS, WIDTH))), loss_of(*plain(randn(ROWS, WIDTH)))
            assert_close(*losses)
            sum(losses).backward()
            assert_same_gradients(model, plain)
    assert counter.frame_count == 2


@pytest.mark.mesh(2)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_with_frozen_tables(mesh, mode):
    (counter, compiled), plain, model = compiler(), Cached(None), shardwise.split(Cached(None), 0, mesh)
    x, compiled_model = randn(ROWS, WIDTH), compiled(model)
    with large_from(LIMIT), warned(), mode(), torch._inductor.config.patch(freezing=mode is torch.no_grad):
        for run in (model, compiled_model, compiled_model):
            y, grid = run(x)
            assert_close((y.full_tensor(), grid), plain(x))
    assert counter.frame_count == 1
