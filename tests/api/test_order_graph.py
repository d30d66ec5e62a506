"""Ordering a graph keeps its results, and keeps most messages on their rank."""

import pytest
import torch
from torch.testing import assert_close

import shardwise
from shardwise import ShardError, full

METHODS = ["bisection", "rcm", "metis"]


def shuffled_grid(side):
    """The edges and positions of a square grid whose nodes and edges come in a random order."""
    torch.manual_seed(0)
    names = torch.randperm(side * side).view(side, side)
    pairs = [(names[1:], names[:-1]), (names[:, 1:], names[:, :-1])]
    edges = torch.cat([torch.stack(pair).flatten(1) for pair in pairs], 1)
    edges = torch.cat([edges, edges.flip(0)], 1)
    positions = torch.cartesian_prod(*[torch.arange(side)] * 2)[names.flatten().argsort()]
    return edges[:, torch.randperm(edges.shape[1])], positions


def ordered(edges, positions, method, **options):
    return shardwise.order_graph(edges, positions, method=method, **options)


@pytest.mark.parametrize("ranks", [1, 3, 8])
@pytest.mark.parametrize("method", METHODS)
def test_edges_lie_with_their_targets_and_few_cross(method, ranks):
    edges, positions = shuffled_grid(32)
    order = ordered(edges, positions, method, ranks=ranks)
    assert order.nodes[order.edge_index].equal(edges[:, order.edges])
    assert order.nodes.sort().values.equal(torch.arange(1024))
    assert order.edges.sort().values.equal(torch.arange(edges.shape[1]))
    node_rank, edge_rank = (torch.repeat_interleave(torch.tensor(n)) for n in (order.node_sizes, order.edge_sizes))
    assert node_rank[order.edge_index[1]].equal(edge_rank) and max(order.node_sizes) <= 1.05 * 1024 / ranks
    assert order.remote_share == pytest.approx(float((node_rank[order.edge_index[0]] != edge_rank).double().mean()))
    assert order.remote_share <= 0.25 * (node_rank[edges[0]] != node_rank[edges[1]]).double().mean()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("edges", [[[], []], [[1], [1]], [[0, 0, 3, 2], [3, 3, 0, 2]]])
@pytest.mark.parametrize("ranks", [2, 7])
def test_lone_nodes_loops_and_repeated_edges(method, edges, ranks):
    edges = torch.tensor(edges, dtype=torch.int32)
    order = ordered(edges, torch.zeros(5, 1), method, ranks=ranks)
    assert order.restore(torch.arange(5)[order.nodes]).equal(torch.arange(5)) and order.edge_index.dtype is torch.int32
    assert order.restore_edges(order.nodes[order.edge_index], 1).equal(edges.long())
    assert (sum(order.node_sizes), sum(order.edge_sizes), len(order.edge_sizes)) == (5, edges.shape[1], ranks)


@pytest.mark.mesh(2, 3)
def test_restored_results_and_gradients_are_those_of_one_process(mesh):
    def propagate(h, edges, weights):
        return torch.zeros_like(h).index_add(0, edges[1], h[edges[0]] * weights)

    edges, positions = shuffled_grid(7)
    x, weights = torch.randn(49, 3, requires_grad=True), torch.randn(edges.shape[1], 1)
    order = shardwise.order_graph(edges, positions, ranks=mesh.size())
    h = shardwise.shard(x[order.nodes], 0, mesh, sizes=order.node_sizes)
    new_edges = shardwise.shard(order.edge_index, 1, mesh, sizes=order.edge_sizes)
    new_weights = shardwise.shard(weights[order.edges], 0, mesh, sizes=order.edge_sizes)
    propagate(h, new_edges, new_weights)
    with shardwise.trace() as seen:
        got = propagate(h, new_edges, new_weights)
    assert [record.kind for record in seen.records] == ["look-up"]
    got, want = order.restore(got), propagate(x, edges, weights)
    assert_close(full(got), want)
    assert_close(*(torch.autograd.grad((y * positions[:, :1]).square().sum(), x) for y in (got, want)))


EDGES = torch.tensor([[0, 1], [1, 2]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"edge_index": torch.zeros(3, 2, dtype=torch.int64)}, r"shape \(2, edges\)"),
        ({"edge_index": EDGES.float()}, "int64 or int32"),
        ({"edge_index": EDGES - 1}, "nodes -1 to 1"),
        ({"positions": torch.zeros(2, 3)}, "but there are 2 nodes"),
        ({"positions": torch.zeros(3)}, r"Give \(3, coordinates\)"),
        ({"positions": torch.full((3, 2), torch.nan)}, "NaN"),
        ({"method": "bisection"}, "with positions"),
        ({"ranks": 0}, "from 1 up"),
    ],
)
def test_what_is_no_graph_is_refused(arguments, message):
    with pytest.raises(ShardError, match=message):
        shardwise.order_graph(**{"edge_index": EDGES, "ranks": 2, **arguments})


def test_values_of_another_length_are_not_restored():
    with pytest.raises(ShardError, match="has 3 nodes"):
        shardwise.order_graph(EDGES, ranks=2).restore(torch.zeros(4))


class EdgeSoftmax(torch.nn.Module):
    """As PyG writes it, with targets that are made from the messages."""

    def forward(self, x, edges):
        scores, index = x[edges[0]] * x[edges[1]], edges[1].view(-1, 1).expand(-1, x.shape[1])
        top = scores.new_zeros(x.shape).scatter_reduce_(0, index, scores.detach(), "amax", include_self=False)
        weights = (scores - top.index_select(0, edges[1])).exp()
        return weights.new_zeros(x.shape).scatter_add_(0, index, weights * scores)


@pytest.mark.mesh(2, 3)
def test_a_split_model_sends_nothing_for_edges_that_lie_with_their_targets(mesh):
    order, x = shardwise.order_graph(*shuffled_grid(7), ranks=mesh.size()), torch.randn(49, 2, requires_grad=True)
    model = shardwise.split(EdgeSoftmax(), dim=0, device_mesh=mesh)
    edges = shardwise.shard(order.edge_index, 1, mesh, sizes=order.edge_sizes)
    model(x, edges)
    with shardwise.trace() as seen:
        got = model(x, edges)
    assert [record.kind for record in seen.records] == ["look-up"]
    want = EdgeSoftmax()(x, order.edge_index)
    assert_close(full(got), want)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (got, want)))
