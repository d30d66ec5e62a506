"""Weather models keep their graphs in buffers, and only the grid's values come in. Nothing large is whole in them."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardwise
from tests.compare import check, split
from tests.helpers.saved import allocator_peak, saved_bytes
from tests.large import large_from, warned

POINTS, NODES, FIELDS, WIDTH = 601, 203, 3, 32
LIMIT = 2048


def mlp(inputs):
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))


class Edges(nn.Module):
    """Three edges lead to each target. They are sorted by target, and have fixed and learned features."""

    def __init__(self, sources, targets):
        super().__init__()
        target = torch.arange(targets).repeat_interleave(3)
        source = (target * sources // targets + torch.randint(-9, 9, target.shape)) % sources
        self.register_buffer("index", torch.stack([source, target]))
        self.register_buffer("fixed", torch.randn(len(target), 2))
        self.learned = nn.Parameter(torch.randn(len(target), 1))

    def features(self):
        return torch.cat([self.fixed, self.learned], 1)


class Interaction(Edges):
    """As in GraphCast: an MLP on each edge and its two nodes, and a sum into zeros."""

    def __init__(self, sources, targets):
        super().__init__(sources, targets)
        self.embed, self.on_edges, self.on_nodes = mlp(3), mlp(3 * WIDTH), mlp(2 * WIDTH)

    def forward(self, senders, receivers):
        source, target = self.index
        sent = self.on_edges(torch.cat([self.embed(self.features()), senders[source], receivers[target]], 1))
        total = torch.zeros(receivers.shape, dtype=sent.dtype, device=sent.device)
        total.scatter_add_(0, target[:, None].expand(sent.shape), sent)
        return receivers + self.on_nodes(torch.cat([total, receivers], 1))


class ChunkedAttention(Edges):
    """As in Anemoi: attention along the edges, for one chunk of the targets after another."""

    def __init__(self, sources, targets):
        super().__init__(sources, targets)
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.embed, self.on_nodes = nn.Linear(3, WIDTH), mlp(WIDTH)

    def attend(self, senders, receivers, features, index):
        used, source = index[0].unique(return_inverse=True)
        senders, target, edges = senders[used], index[1], self.embed(features)
        keys, values = (layer(senders).index_select(0, source) + edges for layer in (self.key, self.value))
        weights = (self.query(receivers).index_select(0, target) * keys).view(-1, 4, WIDTH // 4).mean(2).exp()
        weights = weights / weights.new_zeros(len(receivers), 4).index_add_(0, target, weights)[target]
        sent = (values.view(-1, 4, WIDTH // 4) * weights[..., None]).flatten(1)
        total = torch.zeros(receivers.shape, dtype=sent.dtype, device=sent.device).index_add(0, target, sent)
        return self.on_nodes(total + receivers)

    def forward(self, senders, receivers):
        found = torch.empty(receivers.shape, dtype=receivers.dtype, device=receivers.device)
        features, rows = self.features(), -(-len(receivers) // 3)
        for start in range(0, len(receivers), rows):
            own, edges = slice(start, start + rows), slice(3 * start, 3 * (start + rows))
            index = self.index[:, edges].clone()
            index[1] -= start
            found[own] = self.attend(senders, receivers[own], features[edges], index)
        return found


class Forecaster(nn.Module):
    """From the grid to a mesh, along the mesh, and back to the grid."""

    def __init__(self, layer, checkpoints):
        super().__init__()
        self.register_buffer("places", torch.randn(NODES, 3))
        self.on_grid, self.on_mesh, self.last = mlp(FIELDS), mlp(3), nn.Linear(WIDTH, FIELDS)
        self.encoder, self.processor, self.decoder = layer(POINTS, NODES), layer(NODES, NODES), layer(NODES, POINTS)
        self.checkpoints = checkpoints

    def run(self, layer, *args):
        return checkpoint(layer, *args, use_reentrant=False) if self.checkpoints else layer(*args)

    def forward(self, x):
        grid = self.on_grid(x)
        mesh = self.run(self.encoder, grid, self.on_mesh(self.places))
        mesh = self.run(self.processor, mesh, mesh)
        return self.last(self.run(self.decoder, mesh, grid))


def step(model, x):
    loss = model(x).square().mean()
    return shardwise.full(loss), torch.autograd.grad(loss, list(model.parameters()))


def models(layer, checkpoints):
    torch.manual_seed(0)
    plain = Forecaster(layer, checkpoints).double()
    return plain, shardwise.split(copy.deepcopy(plain), dim=0), torch.randn(POINTS, FIELDS, dtype=torch.float64)


@pytest.mark.mesh(2, 3)
@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("layer", [Interaction, ChunkedAttention])
def test_values_and_gradients_are_those_of_one_process(mesh, layer, checkpoints):
    plain, model, x = models(layer, checkpoints)
    wanted = step(plain, x)
    for limit in (LIMIT, 16 * LIMIT):  # with the second, a chunk of the mesh is small and the mesh is large
        with large_from(limit), warned():
            for kind in ("ragged", "empty"):
                assert_close(step(model, split(x, mesh, 0, kind)), wanted)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("layer", [Interaction, ChunkedAttention])
def test_the_peak_falls_without_a_warning(mesh, layer, checkpoints):
    plain, model, x = models(layer, checkpoints)
    with large_from(LIMIT), warned() as heard:
        step(model, x)
        peak = allocator_peak(lambda: model(x).square().mean().backward())
    assert not [str(warning.message) for warning in heard]
    assert peak <= 0.62 * allocator_peak(lambda: plain(x).square().mean().backward())


@pytest.mark.mesh(2, 3)
@pytest.mark.parametrize("kind", ["ragged", "empty"])
@pytest.mark.parametrize(
    "rows, modes, stays_split", [(64, 4, True), (65, 4, False), (48, 3, False)], ids=["transform", "statistic", "tiny"]
)
def test_a_small_spectrum_stays_split(mesh, kind, rows, modes, stays_split):
    x, basis = torch.randn(rows, 4, dtype=torch.float64, requires_grad=True), torch.randn(modes, rows).double()

    def transform(x):
        return torch.einsum("mr,rc->mc", basis, x)

    with large_from(LIMIT), warned():
        found = check(transform, [x], [split(x, mesh, 0, kind)], run=shardwise.split(transform, dim=0))
    assert isinstance(found, shardwise.ShardTensor) == stays_split


LOOK_UPS = {
    "index": lambda table, index: table[index],
    "index_select": lambda table, index: table.T.index_select(-1, index).T,
    "embedding": lambda table, index: nn.functional.embedding(index, table),
}


class ReadsNodes(nn.Module):
    def __init__(self, look_up):
        super().__init__()
        self.register_buffer("places", torch.randn(NODES, 3))
        self.embed, self.look_up = mlp(3), LOOK_UPS[look_up]

    def forward(self, index):
        return self.look_up(self.embed(self.places), index)


@pytest.mark.mesh(2, 3)
@pytest.mark.parametrize("look_up", LOOK_UPS)
def test_a_table_that_a_split_index_reads_is_computed_in_pieces(mesh, look_up):
    plain = ReadsNodes(look_up).double()
    model = shardwise.split(copy.deepcopy(plain), dim=0)
    for count in (NODES - 1, NODES, 2 * NODES):
        index = torch.randint(NODES, (count,))
        with large_from(LIMIT), warned():
            for kind in ("ragged", "empty"):
                assert_close(step(model, split(index, mesh, 0, kind)), step(plain, index))
            sizes = []
            for net in (model, plain):
                with saved_bytes(net.parameters()) as saved:
                    found = net(index)
                sizes.append(saved.bytes)
                del found
        assert (sizes[0] <= 0.62 * sizes[1]) == (count >= NODES)


@pytest.mark.mesh(2)
def test_a_table_from_positions_that_have_been_read_whole(mesh):
    def rotated(x):
        positions = torch.arange(len(x), device=x.device) + 1
        assert positions.sum() > positions.max()  # after two readings it keeps its value, and drops its operands
        return x * (positions[:, None] * torch.ones(64, dtype=x.dtype, device=x.device)).cos()

    x = torch.randn(POINTS, 1, dtype=torch.float64, requires_grad=True)
    with large_from(LIMIT), shardwise.no_gather(strict=True):
        check(rotated, [x], [split(x, mesh, 0)], run=shardwise.split(rotated, dim=0))
