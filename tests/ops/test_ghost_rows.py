"""The routing of a graph's look-ups is worked out once, and is never stale."""

import copy
import gc
import weakref
from collections import Counter
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import shardwise
from shardwise import ShardError, full
from shardwise._ops.indexing import routing
from shardwise._torch import device_cache
from shardwise.testing._thresholds import as_at_real_sizes, thresholds
from tests.helpers.counting import Kernels

NODES, WIDTH, LAYERS = 12, 4, 3


def ring():
    """Two edges into each node, in the order of their targets."""
    target = torch.arange(NODES).repeat_interleave(2)
    return torch.stack([(target + torch.tensor([-1, 1]).repeat(NODES)) % NODES, target])


def layer(h, edges):
    messages = (h[edges[0]] * h.index_select(0, edges[1])).tanh()
    return torch.zeros_like(h).scatter_add_(0, edges[1].view(-1, 1).expand_as(messages), messages)


def passes(h, edges, layer=layer):
    for _ in range(LAYERS):
        h = layer(h, edges)
    return h


class Net(nn.Module):
    def __init__(self, how="argument"):
        super().__init__()
        self.how, self.linear = how, nn.Linear(WIDTH, WIDTH, dtype=torch.float64)
        self.register_buffer("edges", ring())

    def forward(self, h, edges=None):
        edges, run = self.edges if edges is None else edges, layer
        if self.how == "loops":
            edges = torch.cat([edges, torch.arange(len(h)).repeat(2, 1)], 1)
        if self.how == "checkpoint":
            keeps = partial(create_selective_checkpoint_contexts, [torch.ops.aten.index_select.default])
            run = partial(checkpoint, layer, use_reentrant=False, context_fn=keeps)
        return passes(self.linear(h), edges, run)


def features():
    torch.manual_seed(0)
    return torch.randn(NODES, WIDTH, dtype=torch.float64)


def traced_step(run, whole, edges, mesh, sizes=None):
    """Compare one step with one process, and count the collectives by kind."""
    x, h = whole.clone().requires_grad_(), shardwise.shard(whole, 0, mesh, sizes=sizes).requires_grad_()
    want = passes(x, full(edges))
    want.square().sum().backward()
    with shardwise.trace() as seen:
        got = run(h, edges)
        got.square().sum().backward()
    assert_close((full(got), full(h.grad)), (want, x.grad))
    return Counter(call.kind for call in seen.records)


@pytest.mark.mesh(2, 3)
@pytest.mark.parametrize("is_uneven", [False, True])
def test_a_fixed_graph_makes_one_exchange_a_layer_and_pass_and_reads_no_value(mesh, is_uneven):
    sizes = (5, 0, 7)[:: 4 - mesh.size()] if is_uneven else (NODES // mesh.size(),) * mesh.size()
    edges = shardwise.shard(ring(), 1, mesh, sizes=[2 * n for n in sizes])
    traced_step(passes, features(), edges, mesh, sizes)
    kinds = traced_step(passes, features(), edges, mesh, sizes)
    assert (kinds["look-up"], kinds["routing"]) == (2 * LAYERS, 0)
    h = shardwise.shard(features(), 0, mesh, sizes=sizes).requires_grad_()
    with Kernels() as kernels:
        passes(h, edges).sum().backward()
    assert not {"nonzero", "_unique2", "aminmax", "bincount", "equal", "ne", "_local_scalar_dense"} & set(kernels.names)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_graph_finds_each_routing_once_a_run(mesh, backend):
    edges, run = shardwise.shard(ring(), 1, mesh), torch.compile(passes, backend=backend, fullgraph=True)
    traced_step(run, features(), edges, mesh)
    kinds = traced_step(run, features(), edges, mesh)
    assert (kinds["look-up"], kinds["routing"]) == (2 * LAYERS, 2)
    edges.copy_(ring().flip(1))
    traced_step(run, features(), edges, mesh)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("is_split", [False, True])
def test_a_write_inside_a_graph_gets_a_new_routing(mesh, is_split):
    def run(h, index):
        index = index + 0
        first = h[index]
        index[1:].mul_(5).remainder_(NODES)
        return first, h[index]

    index = shardwise.shard(ring()[0], 0, mesh) if is_split else ring()[0]
    got = torch.compile(run, backend="aot_eager", fullgraph=True)(shardwise.shard(features(), 0, mesh), index)
    assert_close([full(x) for x in got], run(features(), ring()[0]))


@pytest.mark.mesh(2)
@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("how", ["argument", "buffer", "loops", "checkpoint"])
def test_a_split_model_compares_plain_edges_once_a_call(mesh, how, is_large, monkeypatch):
    h, plain, edges = features(), Net(how), ring()
    args = (h,) if how == "buffer" else (h, edges)
    with thresholds(**as_at_real_sizes(NODES) if is_large else {}):
        model = shardwise.split(copy.deepcopy(plain), dim=0, device_mesh=mesh)
        model(*args).sum().backward()
        with monkeypatch.context() as patched, shardwise.trace() as seen:
            patched.setattr(routing, "locate", None)
            model(*args).sum().backward()
        assert sum(call.kind == "routing" for call in seen.records) == 2
        for written in (edges, plain.edges, model.edges):
            written.numpy()[0, 3] = 9
        model.zero_grad()
        got, want = model(*args), plain(*args)
        (got.square().sum() + want.square().sum()).backward()
    assert_close((full(got), model.linear.weight.grad), (want, plain.linear.weight.grad))


def on_first_rank_then_sent(edges):
    if dist.get_rank() == 0:
        edges[0, 0] = 7
    dist.broadcast(edges, 0)


WRITES = {
    "in place": lambda edges: edges[0].add_(5).remainder_(NODES),
    "data": lambda edges: edges.data.copy_(ring().flip(1)),
    "new data": lambda edges: setattr(edges, "data", (edges + 5) % NODES),
}
PLAIN_WRITES = {"numpy": lambda edges: edges.numpy().__setitem__((0, 0), 7), "broadcast": on_first_rank_then_sent}


@pytest.mark.mesh(2)
@pytest.mark.parametrize("is_inference", [False, True])
@pytest.mark.parametrize("is_split", [False, True])
def test_no_write_leaves_a_stale_routing(mesh, is_split, is_inference):
    writes = WRITES | ({"piece": lambda edges: edges.to_local()[0].fill_(3)} if is_split else PLAIN_WRITES)
    with torch.inference_mode(is_inference):
        h = shardwise.shard(features(), 0, mesh)
        for name, write in writes.items():
            edges = shardwise.shard(ring(), 1, mesh) if is_split else ring()
            if name == "piece" and is_inference:
                edges.to_local()
            layer(h, edges)
            write(edges)
            assert_close(full(layer(h, edges)), layer(features(), full(edges)), msg=name)


@pytest.mark.mesh(2, 3)
def test_one_rank_may_write_to_a_piece_that_it_holds_and_read_any(mesh):
    edges, other = shardwise.shard(ring(), 1, mesh), shardwise.shard(ring(), 1, mesh)
    piece = edges.to_local().numpy() if dist.get_rank() == 0 else None
    for step in range(3):
        traced_step(passes, features(), edges, mesh)
        traced_step(passes, features(), other, mesh)
        if piece is not None:
            piece[0, step] = NODES - 2
            other.to_local().sum()


@pytest.mark.mesh(2)
def test_a_model_may_write_to_its_index_between_two_layers(mesh):
    class Rewires(nn.Module):
        def forward(self, h):
            edges = ring()
            h = layer(h, edges)
            return layer(h, edges.mul_(5).remainder_(NODES))

    assert_close(full(shardwise.split(Rewires(), dim=0, device_mesh=mesh)(features())), Rewires()(features()))


@pytest.mark.mesh(2)
def test_an_unseen_write_during_a_call_is_refused(mesh):
    class Rewires(nn.Module):
        def forward(self, h):
            index = torch.arange(NODES)
            first = h[index]
            index.numpy()[:] = 0
            return first + h[index]

    with pytest.raises(ShardError, match="by a write that torch does not count"):
        shardwise.split(Rewires(), dim=0, device_mesh=mesh)(features())


@pytest.mark.mesh(2)
def test_a_captured_look_up_compares_its_index_so_that_a_replay_cannot_be_stale(mesh):
    h, index = shardwise.shard(features(), 0, mesh), shardwise.shard(ring()[0], 0, mesh).clone()
    h[index]
    with (
        patch.object(device_cache, "GRAPH_DEVICE", "cpu"),
        patch.object(device_cache, "_READ_BY_GRAPHS", {}),
        patch.multiple(torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True),
    ):
        assert_close(full(h[index]), features()[ring()[0]])
        index._local.data.zero_()  # as a replay finds it: with new values, and the counts of the capture
        with pytest.raises(ShardError, match="capture it again"):
            h[index]


@pytest.mark.mesh(2)
def test_a_known_index_is_still_checked_against_each_op_and_table(mesh):
    h, index = shardwise.shard(features(), 0, mesh), shardwise.shard(torch.tensor([11, 0, 3, -2]), 0, mesh)
    assert_close(full(h[index]), features()[full(index)])
    with pytest.raises(IndexError, match="index -2 is out of bounds"):
        h.index_select(0, index)
    with pytest.raises(IndexError, match="index 11 is out of bounds"):
        h[:8][index]
    assert_close(full(shardwise.shard(features(), 0, mesh, sizes=(2, 10))[index]), features()[full(index)])


@pytest.mark.mesh(2)
@pytest.mark.parametrize("kept_bytes", [0, 1 << 20])
def test_new_indices_in_each_step_take_bounded_memory(mesh, kept_bytes):
    h = shardwise.shard(features(), 0, mesh)
    gc.collect()
    before = set(routing._ALIVE)
    with thresholds(KEPT_BYTES=kept_bytes):
        for _ in range(70):
            index = torch.randint(NODES, (40,))
            assert_close(full(h[index]), full(h)[index])
    storage = weakref.ref(index.untyped_storage())
    del index
    gc.collect()
    assert storage() is None and len(set(routing._ALIVE) - before) == (64 if kept_bytes else 1)


@pytest.mark.mesh(2)
def test_only_a_small_target_of_messages_is_split_like_the_nodes(mesh):
    def model(h, edges):
        source, target = edges
        messages = h[source]
        degrees = target.new_zeros(NODES).index_add_(0, target, torch.ones_like(target))
        table = h[:4].new_zeros(NODES, WIDTH)
        table.numpy()[1] = degrees.tolist()[1]
        sums = messages.new_zeros(NODES, WIDTH).index_add_(0, target, messages)
        assert type(sums) is type(h)
        return sums + table

    got = shardwise.split(model, 0, mesh)(shardwise.shard(features(), 0, mesh), shardwise.shard(ring(), 1, mesh))
    assert_close(full(got), model(features(), ring()))


@pytest.mark.mesh(2)
def test_routing_of_single_elements_is_not_kept_for_backward(mesh):
    x, index = torch.randn(40_000, 4, requires_grad=True), torch.randint(40_000, (40_000, 4))
    part, before = shardwise.shard(x.detach(), 0, mesh).requires_grad_(), set(routing._ALIVE)
    picked = part.gather(0, shardwise.shard(index, 0, mesh))
    assert set(routing._ALIVE) <= before | set(routing._KEPT)
    picked.sum().backward()
    x.gather(0, index).sum().backward()
    assert_close(full(part.grad), x.grad)
