"""Message passing on a fixed mesh: MeshGraphNet, and Anemoi's graph transformer beside its own sharded version."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import shardwise

from .science import Case

LAYERS = 6


def sphere(nodes: int) -> Tensor:
    """The edges of a triangulation of random points, after `order_graph`. Anemoi needs each in both directions."""
    from scipy.spatial import ConvexHull

    points = nn.functional.normalize(torch.randn(nodes, 3, dtype=torch.float64))
    corners = torch.from_numpy(ConvexHull(points).simplices).long()
    edges = torch.stack([corners.flatten(), corners.roll(1, 1).flatten()])
    edges = torch.cat([edges, edges.flip(0)], 1).unique(dim=1)
    return shardwise.order_graph(edges, points, ranks=2).edge_index


def mesh_graph_net(quick: bool) -> tuple[nn.Module, list[Any]]:
    from physicsnemo.models.meshgraphnet import MeshGraphNet
    from torch_geometric.data import Data

    nodes = 200 if quick else 4000
    edges = sphere(nodes)
    graph = Data(edge_index=edges, num_nodes=nodes)
    return MeshGraphNet(8, 4, 3, processor_size=LAYERS), [torch.randn(nodes, 8), torch.randn(edges.shape[1], 4), graph]


def anemoi(quick: bool) -> tuple[nn.Module, list[Any]]:
    from anemoi.models.distributed.shapes import GraphShardInfo
    from anemoi.models.layers.processor import GraphTransformerProcessor

    nodes, width = (200, 16) if quick else (6000, 128)
    model = GraphTransformerProcessor(
        num_layers=LAYERS,
        num_channels=width,
        num_chunks=2,
        num_heads=4,
        mlp_hidden_ratio=4,
        edge_dim=4,
        layer_kernels={},
        graph_attention_backend="pyg",
    )
    edges = sphere(nodes)
    return model, [torch.randn(nodes, width), 1, GraphShardInfo(), torch.randn(edges.shape[1], 4), edges]


def with_edges_at_their_targets(model: nn.Module, dim: int) -> Callable[..., Tensor]:
    """The split model on inputs that are cut once, as the port's are, at the sizes that `order_graph` gives."""
    model = shardwise.split(model, dim)

    @functools.cache
    def cut(x: Tensor, batch: int, info: Any, edge_attr: Tensor, edges: Tensor) -> list[Any]:
        first = int((edges[1] < len(x) // 2).sum())
        sizes = first, edges.shape[1] - first
        edge_attr, edges = shardwise.shard(edge_attr, 0, sizes=sizes), shardwise.shard(edges, 1, sizes=sizes)
        return [shardwise.shard(x, 0), batch, info, edge_attr, edges]

    return lambda *inputs: model(*cut(*inputs))


def sharded_by_anemoi(
    model: nn.Module, x: Tensor, batch: int, _: Any, edge_attr: Tensor, edges: Tensor
) -> Callable[[], Tensor]:
    """Its halo exchange, on inputs that are cut once, with one all-reduce for all gradients."""
    from anemoi.models.distributed.khop_edges import shard_edges_1hop
    from anemoi.models.distributed.shapes import GraphShardInfo, get_shard_sizes

    group = dist.group.WORLD
    sizes = get_shard_sizes(x, 0, group)
    edge_attr, edges, edge_sizes = shard_edges_1hop(edge_attr, edges, len(x), len(x), group)
    piece, info = x.split(sizes)[dist.get_rank()], GraphShardInfo(sizes, edge_sizes)

    def step() -> Tensor:
        model.zero_grad()
        loss = model(piece, batch, info, edge_attr, edges, group).square().sum() / x.numel()
        loss.backward()
        gradients = [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
        summed = torch.cat([*gradients, loss.detach().view(1)])
        dist.all_reduce(summed)
        return summed[-1]

    return step


CASES = [
    Case("MeshGraphNet, 6 layers", "physicsnemo", mesh_graph_net, dim=0),
    Case("Anemoi's graph transformer", "anemoi", anemoi, dim=0, port=sharded_by_anemoi),
    Case(
        "Anemoi, edges cut at their targets",
        "anemoi",
        anemoi,
        0,
        split=with_edges_at_their_targets,
        port=sharded_by_anemoi,
    ),
]
