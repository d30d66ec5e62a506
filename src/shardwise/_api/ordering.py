"""This module renumbers a graph so that neighbouring nodes lie on the same rank, and each edge with its target."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from shardwise._errors import ShardError
from shardwise._layout.cuts import chunks
from shardwise._runtime.start import mesh_for
from shardwise._tensor.conversions import full


class GraphOrder(NamedTuple):
    """The result of `order_graph`. Its tensors are plain, and on the device of the edges."""

    nodes: Tensor
    """The old number of each node, so that `x[order.nodes]` is in the new order."""
    edges: Tensor
    """The old number of each edge, so that `edge_attr[order.edges]` is in the new order."""
    edge_index: Tensor
    """The edges with the nodes' new numbers, sorted by target and then by source."""
    node_sizes: tuple[int, ...]
    """The `sizes` with which to split the nodes."""
    edge_sizes: tuple[int, ...]
    """The `sizes` that put each edge on the rank of its target."""
    remote_share: float
    """The share of edges whose source is on another rank than their target."""

    def restore(self, x: Tensor, dim: int = 0) -> Tensor:
        """Put values for each node back into the old order. A ShardTensor stays split, and gradients flow."""
        return _restored(x, dim, self.nodes, "nodes")

    def restore_edges(self, x: Tensor, dim: int = 0) -> Tensor:
        """Put values for each edge back into the old order."""
        return _restored(x, dim, self.edges, "edges")


def _restored(x: Tensor, dim: int, order: Tensor, what: str) -> Tensor:
    if not -x.ndim <= dim < x.ndim or x.shape[dim] != len(order):
        raise ShardError(f"The graph has {len(order)} {what}, but dim {dim} of shape {tuple(x.shape)} does not.")
    return x.index_select(dim, _inverse(order).to(x.device))


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).index_copy_(0, order, torch.arange(len(order), device=order.device))


def order_graph(
    edge_index: Tensor,
    positions: Tensor | None = None,
    *,
    num_nodes: int | None = None,
    ranks: int | None = None,
    method: Literal["bisection", "rcm", "metis"] | None = None,
) -> GraphOrder:
    """Renumber a graph's nodes and sort its edges, so that few messages leave their rank.

    It works on the whole graph, on the CPU, and every rank that calls it gets the same result. In that result,
    `edge_index` has the new numbers, and `nodes` and `edges` have the old number of each node and edge, so that
    `x[order.nodes]` is in the new order. `node_sizes` and `edge_sizes` are the `sizes` for `shard` or `load`, and
    `restore` and `restore_edges` put values back into the old order.

    Args:
        edge_index: A tensor of shape (2, edges), with the sources in the first row and the targets in the second.
        positions: A tensor of shape (nodes, coordinates). On a sphere, give x, y and z.
        num_nodes: The number of nodes. By default it is that of the positions, or else the highest index plus one.
        ranks: The number of pieces. By default it is the size of the mesh that `init` has made.
        method: "bisection" halves the nodes along their longest extent, again and again, and is the default if there
            are positions. "rcm" is SciPy's reverse Cuthill-McKee order, and the default otherwise. "metis" partitions
            the graph with pymetis. It cuts fewer edges on many ranks, and its pieces differ a little in size.
    """
    method = method or ("rcm" if positions is None else "bisection")
    ranks = mesh_for("order_graph without `ranks`", None).size() if ranks is None else ranks
    edges = full(edge_index).cpu()
    points = None if positions is None else full(positions).detach().cpu()
    count = _node_count(edges, points, num_nodes)
    if type(ranks) is not int or ranks < 1:
        raise ShardError(f"order_graph got ranks={ranks!r}. Give a number from 1 up.")

    edges, sizes = edges.long(), tuple(chunks(count, ranks))
    if method == "bisection" and points is not None:
        nodes = _bisected(points.double(), torch.arange(count, device="cpu"), sizes)
    elif method in ("rcm", "metis"):
        nodes, sizes = _by_edges(edges, sizes, method)
    else:
        raise ShardError(f'order_graph got method={method!r}. Use "rcm", "metis", or "bisection" with positions.')

    edges = _inverse(nodes)[edges]
    edge_order = (edges[1] * count + edges[0]).argsort(stable=True)
    edges = edges[:, edge_order]
    source_rank, target_rank = torch.bucketize(edges, edges.new_tensor(sizes).cumsum(0), right=True)
    return GraphOrder(
        nodes.to(edge_index.device),
        edge_order.to(edge_index.device),
        edges.to(edge_index.device, edge_index.dtype),
        sizes,
        tuple(target_rank.bincount(minlength=ranks).tolist()),
        int((source_rank != target_rank).sum()) / max(len(edge_order), 1),
    )


def _node_count(edges: Tensor, points: Tensor | None, given: int | None) -> int:
    """Return the number of nodes, or raise if the arguments describe no graph."""
    if edges.ndim != 2 or len(edges) != 2 or edges.dtype not in (torch.int32, torch.int64):
        raise ShardError(
            f"order_graph got an edge_index of shape {tuple(edges.shape)} and {edges.dtype}. Give int64 or int32 "
            "values of shape (2, edges)."
        )
    low, high = map(int, edges.aminmax()) if edges.numel() else (0, -1)
    count = given if given is not None else high + 1 if points is None or not points.ndim else len(points)
    if points is not None and not (points.ndim == 2 and len(points) == count and points.shape[1]):
        raise ShardError(f"order_graph got positions of shape {tuple(points.shape)}. Give ({count}, coordinates).")
    if points is not None and not points.isfinite().all():
        raise ShardError("order_graph got positions that are NaN or infinite. Replace those, or give no positions.")
    if low < 0 or high >= count:
        raise ShardError(f"order_graph got edges between the nodes {low} to {high}, but there are {count} nodes.")
    return count


def _bisected(points: Tensor, nodes: Tensor, sizes: Sequence[int]) -> Tensor:
    """Order `nodes` by recursive bisection, so that each run of `sizes` is a compact box."""
    if not len(nodes):
        return nodes
    own = points[nodes]
    nodes = nodes[own[:, (own.amax(0) - own.amin(0)).argmax()].argsort(stable=True)]
    if len(sizes) == 1:
        return nodes
    first, second = sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :]
    return torch.cat([_bisected(points, nodes[: sum(first)], first), _bisected(points, nodes[sum(first) :], second)])


def _by_edges(edges: Tensor, sizes: tuple[int, ...], method: str) -> tuple[Tensor, tuple[int, ...]]:
    """Return the order of the nodes and the sizes of its pieces, by RCM or METIS.

    Both libraries need an undirected graph without self-loops.
    """
    count = sum(sizes)
    edges = edges[:, edges[0] != edges[1]]
    if not edges.numel():
        return torch.arange(count, device="cpu"), sizes
    try:
        from scipy.sparse import csgraph, csr_array

        if method == "metis":
            import pymetis
    except ImportError as error:
        raise ShardError(f'order_graph needs {error.name} for "{method}": pip install "shardwise[graphs]".') from error

    both = torch.cat([edges, edges.flip(0)], 1).numpy()
    graph = csr_array((both[0] >= 0, tuple(both)), shape=(count, count))
    nodes = torch.from_numpy(csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True).copy()).long()
    if method == "rcm" or not 1 < len(sizes) < count:
        return nodes, sizes
    _, parts = pymetis.part_graph(len(sizes), pymetis.CSRAdjacency(graph.indptr, graph.indices))
    owner = nodes.new_tensor(parts)[nodes]
    return nodes[owner.argsort(stable=True)], tuple(owner.bincount(minlength=len(sizes)).tolist())
