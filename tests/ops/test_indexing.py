"""Look-ups, scatters and distances across a split, against one process."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import shardwise
from shardwise import ShardError, ShardTensor, full
from tests.compare import check, split
from tests.traffic import on_all_ranks, traffic

NODES, EDGES, WIDTH = 7, 12, 3


def wide(index):
    return index[:, None].expand(-1, WIDTH)


def columns(index):
    """An index that names other rows in each column."""
    return (index[:, None] * torch.arange(1, WIDTH + 1, device=index.device)) % NODES


def assigned(h, i, m):
    h[i] = m
    h[i[:3] - NODES] = 2.0
    return h * 1


# Each takes node features h, an index i with one entry for each edge, and edge features m.
LOOKUPS = {
    "index": lambda h, i, m: (h[i] * m, h[i - NODES], h[i.int()], h[i.view(3, 4)], h.t()[:, i], h[i[:0]]),
    "two indices": lambda h, i, m: (h[i, i % WIDTH], h[i[:, None], torch.tensor([2, -3], device=h.device)]),
    "one row": lambda h, i, m: (h[full(i)[0].view(1)], h.index_select(0, full(i)[1])),
    "index_select": lambda h, i, m: (h.index_select(0, i), h[:, 0].index_select(0, i), (h > 0).index_select(0, i)),
    "gather": lambda h, i, m: (h.gather(0, wide(i)), h.gather(0, columns(i)), h.gather(0, columns(i)[:, :2])),
    "take": lambda h, i, m: (h.take_along_dim(i[:, None], 0), h.take(i * 2)),
    "embedding": lambda h, i, m: (F.embedding(i, h), F.embedding(i.view(4, 3), h, padding_idx=2)),
}
SUMS = {
    "index_add": lambda h, i, m: (h.index_add(0, i, m, alpha=2), h.t().index_add(1, i, m.t())),
    "index_add_": lambda h, i, m: torch.zeros_like(h).index_add_(0, i, m),
    "scatter_add": lambda h, i, m: (h.scatter_add(0, wide(i), m), h.scatter_add(0, columns(i), m)),
    "scatter_add_": lambda h, i, m: h.new_zeros(NODES, WIDTH).scatter_add_(0, wide(i), m),
    "accumulate": lambda h, i, m: (h.index_put((i - NODES,), m, True), h.index_put_((i, i % WIDTH), m[:, 0], True)),
    "degree": lambda h, i, m: torch.ones_like(h[:, 0], dtype=torch.int64).index_add_(0, i, torch.ones_like(i)),
    "fill": lambda h, i, m: (h.index_fill(0, i[:4], 5.0), h.scatter(0, columns(i)[:2], 3.0)),
}
WRITES = {
    "setitem": assigned,
    "scatter": lambda h, i, m: (h.scatter(0, columns(i), m), h.index_copy(0, i, m)),
}


def graph(mesh, ties=False):
    h, m = (torch.randn(n, WIDTH, dtype=torch.float64, device=mesh.device_type) for n in (NODES, EDGES))
    h, m = (h.round(), m.round()) if ties else (h, m)
    i = torch.tensor([6, 0, 2, 2, 5, 6, 0, 3, 2, 6, 1, 0], device=mesh.device_type)
    return h.requires_grad_(), i, m.requires_grad_()


def placed(mesh, wholes, dims, kinds):
    return [x if d == "plain" else split(x, mesh, d, k) for x, d, k in zip(wholes, dims, kinds, strict=True)]


def splits(mesh, plain_target=False):
    """The dims and the kinds of piece of h, i and m."""
    if mesh.ndim == 1:
        found = [
            ((0, 0, 0), ("ragged", "last", "last")),
            ((0, "plain", 0), ("empty", None, "ragged")),
            ((0, "plain", "plain"), ("last", None, None)),
        ]
    else:
        found = [
            ((0, 0, 0), ("empty", "ragged", "last")),
            (((0, 1), (0, None), (0, 1)), ("ragged", "empty", "empty")),
            (((0, 1), 0, 0), ("chunk", "chunk", "ragged")),
            ((0, (None, 0), (None, 0)), ("ragged", "ragged", "ragged")),
        ]
    if plain_target:
        found += [(("plain", 0, 0), (None, "empty", "empty"))]
        found += [(((0, None), 0, 0), ("ragged",) * 3)] if mesh.ndim == 2 else []
    return found


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize("name", [*LOOKUPS, *SUMS, *WRITES])
def test_matches_one_process_without_gathering(mesh, name):
    if name in WRITES and mesh.device_type != "cpu":
        pytest.skip("which of several values stays is defined on the CPU only")
    for dims, kinds in splits(mesh, plain_target=name not in WRITES):
        wholes = graph(mesh)
        with shardwise.no_gather():
            check({**LOOKUPS, **SUMS, **WRITES}[name], wholes, placed(mesh, wholes, dims, kinds))


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin", "prod"])
@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.slow
def test_reductions_share_gradients_among_ties_and_zeros_as_one_process_does(mesh, reduce):
    def function(h, i, m):
        found = [h.scatter_reduce(0, wide(i), m, reduce, include_self=own) for own in (True, False)]
        found += [h.index_reduce(0, i, m, reduce, include_self=False)] if reduce != "sum" else []
        return found, h.clone().scatter_reduce_(0, columns(i), m, reduce, include_self=False)

    cases = splits(mesh, plain_target=True)
    for dims, kinds in (*cases[:2], cases[-1]):
        wholes = graph(mesh, ties=True)
        with shardwise.no_gather():
            check(function, wholes, placed(mesh, wholes, dims, kinds))


@pytest.mark.mesh(2)
def test_nan_and_other_dtypes_in_reductions(mesh):
    h, i, m = (x.detach() for x in graph(mesh))
    m[1, 0] = torch.nan
    cases = [(h, m, "amax"), (h.mul(4).long(), m[:, 1:2].mul(9).long().repeat(1, 3), "mean"), (h > 0, m > 1, "sum")]
    for h, m, reduce in cases:
        for target in (h, split(h, mesh, 0)):
            found = target.scatter_reduce(0, wide(split(i, mesh, 0)), split(m, mesh, 0), reduce)
            assert_close(full(found), h.scatter_reduce(0, wide(i), m, reduce), equal_nan=True)
    # Rounding after each term would stop at 256.
    ones = split(torch.ones(1024, dtype=torch.bfloat16, device=h.device), mesh, 0)
    total = split(h.new_zeros(2, dtype=torch.bfloat16), mesh, 0).index_add(0, torch.zeros_like(ones).long(), ones)
    assert full(total).tolist() == [1024, 0]


@pytest.mark.mesh(3)
def test_results_lie_as_the_index_or_the_target_does(mesh):
    wholes = graph(mesh)
    h, i, m = placed(mesh, wholes, (0, 0, 0), ("ragged", "last", "empty"))
    assert h[i].piece_sizes() == i.piece_sizes() == F.embedding(i, h).piece_sizes()
    assert h.index_add(0, i, m).piece_sizes() == h.piece_sizes()
    assert h[torch.randperm(NODES, device=h.device)].piece_sizes() == h.piece_sizes()
    assert h[wholes[1].repeat(NODES)].piece_sizes() == tuple(n * EDGES for n in h.piece_sizes())
    assert not isinstance(wholes[0].index_add(0, i, m), ShardTensor)


@pytest.mark.mesh(2)
def test_values_that_replace_a_plain_tensors_are_a_gather(mesh):
    h, i, m = graph(mesh)
    with shardwise.no_gather(), pytest.raises(ShardError, match="gathers"):
        h.detach().index_copy_(0, split(i[:3], mesh, 0), split(m[:3], mesh, 0))


@pytest.mark.mesh(2, (2, 2))
def test_rows_of_flattened_splits(mesh):
    x = torch.randn(2, 3, 4, 2, device=mesh.device_type, requires_grad=True)
    i = torch.randperm(24, device=x.device)[:9]

    def function(x, i):
        rows = x.flatten(0, 2)
        return rows[i], rows.index_add(0, i, rows[i - 1])

    with shardwise.no_gather():
        check(function, (x, i), (split(x, mesh, (1, 2)[: mesh.ndim]), split(i, mesh, 0)))


@pytest.mark.mesh(3)
def test_an_index_out_of_range_on_one_rank_raises_on_all(mesh):
    h, i, m = graph(mesh)
    h, m = split(h, mesh, 0), split(m, mesh, 0)
    uses = [(lambda i: h[i], -NODES - 1), (lambda i: h.index_select(0, i), -1), (lambda i: F.embedding(i, h), -1)]
    for use, lowest in (*uses, (lambda i: h.index_add(0, i, m), -1)):
        for bad in (NODES, lowest):
            i[-1] = bad
            with pytest.raises(IndexError, match=f"index {bad} is out of bounds .* size {NODES}"):
                use(split(i, mesh, 0))
    i[-1] = NODES
    with pytest.raises(RuntimeError, match="out of bounds"):
        h.gather(0, wide(split(i, mesh, 0)))


def propagate(h, src, dst):
    messages = (h[src] * h.index_select(0, dst)).tanh()
    total = torch.zeros_like(h).index_add_(0, dst, messages)
    index = dst[:, None].expand(-1, h.shape[1])
    return total + h.new_zeros(h.shape).scatter_reduce_(0, index, messages, "amax", include_self=False)


def ring(mesh, nodes, width):
    """Each node hears from the two before it and the two after it."""
    dst = torch.arange(nodes, device=mesh.device_type).repeat_interleave(4)
    src = (dst + torch.tensor([-2, -1, 1, 2], device=dst.device).repeat(nodes)) % nodes
    return torch.randn(nodes, width, device=dst.device, requires_grad=True), src, dst


def saved_bytes(function, *args):
    storages = {}

    def note(x):
        storage = (x.detach().to_local() if isinstance(x, ShardTensor) else x).untyped_storage()
        storages[storage.data_ptr()] = storage
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        function(*args)
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.mesh(3)
@pytest.mark.parametrize("edges", [0, "plain"])
def test_traffic_follows_the_distinct_remote_rows_and_memory_the_share(mesh, edges):
    sent = []
    for nodes in (18, 180):
        wholes = ring(mesh, nodes, 32)
        h, src, dst = placed(mesh, wholes, (0, edges, edges), ["ragged"] * 3)
        with traffic() as seen:
            h[src]
        # Four rows, which six edges name; their numbers; and eleven numbers for each peer.
        assert seen.sent == 4 * 32 * 4 + 4 * 4 + 2 * 11 * 8
        with traffic() as seen:
            propagate(h, src, dst).square().sum().backward()
        sent.append(seen.sent)
    assert sent[0] == sent[1]
    assert sum(on_all_ranks(saved_bytes(propagate, h, src, dst))) <= 1.2 * saved_bytes(propagate, *wholes)


@pytest.mark.mesh(3)
def test_second_derivatives(mesh):
    def function(h, i, m):
        energy = h.index_add(0, i, h[i - 1].sin() * m).scatter_add_(0, wide(i), m.square()).pow(3).sum()
        return torch.autograd.grad(energy, (h, m), create_graph=True)

    for dims, kinds in splits(mesh):
        wholes = graph(mesh)
        with shardwise.no_gather():
            check(function, wholes, placed(mesh, wholes, dims, kinds))


def clouds(mesh, points, others):
    shapes = ((2, points, 3), (2, others, 3))
    return [torch.randn(shape, dtype=torch.float64, device=mesh.device_type, requires_grad=True) for shape in shapes]


def neighbours(a, b):
    lengths = torch.cdist(a, b)
    nearest, index = lengths.topk(2, largest=False)
    return nearest, b[torch.arange(2, device=a.device).view(2, 1, 1), index] - a.unsqueeze(2)


@pytest.mark.mesh(3, (2, 2))
def test_nearest_neighbours(mesh):
    def function(a, b):
        flat = torch.cdist(a[0], b[0], p=1.5) if mesh.ndim == 1 else torch.cdist(a, b, p=1)[0]
        by_sorting = b.take_along_dim(torch.cdist(a, b).argsort(-1)[:, :, :1], 1)
        return neighbours(a, b), by_sorting, flat, flat.argmin(0), flat.argmin(1)

    pairs = [(1, 1)] * 2 if mesh.ndim == 1 else [(1, 1), ((0, 1), (0, 1)), ((1, None), 1), (1, (None, 1))]
    for turn, dims in enumerate(pairs):
        wholes = clouds(mesh, 5, 27 if turn % 2 else 6)
        with shardwise.no_gather():
            check(function, wholes, placed(mesh, wholes, dims, ("empty", "last") if turn % 2 else ("ragged", "empty")))


@pytest.mark.mesh(3)
def test_distances_keep_no_whole_set_and_have_second_derivatives(mesh):
    wholes = clouds(mesh, 4, 27)
    parts = placed(mesh, wholes, (1, 1), ("empty", "last"))
    kept = sum(on_all_ranks(saved_bytes(torch.cdist, *parts)))
    assert kept == sum(x.nbytes for x in (*wholes, torch.cdist(*wholes)))
    check(lambda a, b: torch.autograd.grad(torch.cdist(a, b).sin().sum(), (a, b), create_graph=True), wholes, parts)


@pytest.mark.mesh(2)
def test_a_write_that_would_resize_its_target_is_refused(mesh):
    a, b = (torch.randn(2, 3, 3, device=mesh.device_type) for _ in "ab")
    with pytest.raises(ShardError, match="cannot resize"):
        split(a[0, 0, 0], mesh, None).addbmm_(split(a, mesh, 0), b)


@pytest.mark.mesh(2, timeout=400)
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_serves_all_sizes_and_edges(mesh, backend):
    def function(h, src, dst):
        return torch.zeros_like(h).index_add_(0, dst, h[src].sin())

    counter = CompileCounterWithBackend(backend)
    run = torch.compile(function, backend=counter, fullgraph=True)
    for nodes, kind in ((9, "ragged"), (14, "chunk")):
        h, src, dst = ring(mesh, nodes, 3)
        wholes = (h, src, dst[torch.randperm(len(dst))])
        with shardwise.no_gather():
            check(function, wholes, placed(mesh, wholes, (0, 0, 0), [kind] * 3), run=run)
    assert counter.frame_count == 1


COMPILED = {
    "propagate": lambda h, i, m: propagate(h, i, i.flip(0)),
    "plain target": lambda h, i, m: torch.zeros(NODES, WIDTH, dtype=m.dtype, device=m.device).index_add_(
        0, i, m * h[i]
    ),
    "elements": lambda h, i, m: h.scatter_reduce(0, columns(i), h.gather(0, columns(i)) * m, "mean"),
    "embedding": lambda h, i, m: h.index_put((i,), F.embedding(i, h, padding_idx=2) * m, True),
}


@pytest.mark.slow
@pytest.mark.mesh(2, (2, 2), timeout=400)
@pytest.mark.parametrize("name", COMPILED)
def test_compiled(mesh, name):
    run = torch.compile(COMPILED[name], backend="aot_eager", fullgraph=True)
    for dims, kinds in splits(mesh)[: 2 // mesh.ndim]:
        wholes = graph(mesh, ties=True)
        with shardwise.no_gather():
            check(COMPILED[name], wholes, placed(mesh, wholes, dims, kinds), run=run)


@pytest.mark.slow
@pytest.mark.mesh(2, timeout=400)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_nearest_neighbours(mesh, backend):
    run = torch.compile(neighbours, backend=backend, fullgraph=True)
    for others, kinds in ((9, ("ragged", "chunk")), (27, ("empty", "last"))):
        wholes = clouds(mesh, 8, others)
        with shardwise.no_gather():
            check(neighbours, wholes, placed(mesh, wholes, (1, 1), kinds), run=run)
