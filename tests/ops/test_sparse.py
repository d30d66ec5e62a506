"""A plain sparse matrix times a split tensor, and reductions over segments of a split tensor."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import shardwise
from shardwise._dispatch.gather import without_gather_warnings
from tests.compare import KINDS, check, split
from tests.large import large_from, warned

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

LAYOUTS = {"coo": torch.sparse_coo, "csr": torch.sparse_csr, "csc": torch.sparse_csc}
PRODUCTS = {
    "sparse.mm": torch.sparse.mm,
    "matmul": lambda a, x: a @ x,
    "vector": lambda a, x: a @ x.sum(1),
    "addmm": lambda a, x: torch.addmm(x.sum(0), a, x, beta=0.5, alpha=2),
    "sparse.addmm": lambda a, x: torch.sparse.addmm(torch.sparse.mm(a, x).sin(), a, x),
    "from the right": lambda a, x: x.T @ a.t(),
    "linear": lambda a, x: F.linear(x.T, a),
}


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def pattern(rows, columns):
    """The entries are in no order, and some repeat."""
    return torch.stack([torch.randint(rows, (30,)), torch.randint(columns, (30,))])


def matrix_of(places, values, shape, layout):
    matrix = torch.sparse_coo_tensor(places, values, shape, check_invariants=True)
    return matrix if layout == "coo" else matrix.coalesce().to_sparse(layout=LAYOUTS[layout])


def band(size, layout):
    rows = torch.arange(size).repeat(3)
    places = torch.stack([rows, (rows + torch.arange(-1, 2).repeat_interleave(size)).clamp(0, size - 1)])
    return matrix_of(places, torch.randn(3 * size), (size, size), layout)


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize(
    "layout", [pytest.param("coo", marks=pytest.mark.slow), "csr", pytest.param("csc", marks=pytest.mark.slow)]
)
def test_products(mesh, layout):
    """Of 11 columns, 3 rows are few enough to be summed over the ranks, and 4 are not."""
    x, values = randn(11, 4), randn(30).requires_grad_(layout != "csc")  # torch has no gradient for CSC
    for rows, kind in zip((11, 3, 4), KINDS[::-1]):
        places, part = pattern(rows, 11), split(x, mesh, (0, 1)[: mesh.ndim], kind)
        for product in PRODUCTS.values():

            def run(values, x, product=product, places=places, rows=rows):
                return product(matrix_of(places, values, (rows, 11), layout), x)

            with shardwise.no_gather():
                check(run, [values, x], [values, part])


@pytest.mark.mesh(3)
@pytest.mark.cpu_only
@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin"])
def test_reductions_of_a_product(mesh, reduce):
    x, values, places = randn(11, 4), randn(30), pattern(3, 11)

    def run(values, x):
        return torch.sparse.mm(matrix_of(places, values, (3, 11), "csr"), x, reduce)

    for dim, kind in zip((0, 0, 0, 1), (*KINDS, "empty")):
        with shardwise.no_gather():
            check(run, [values, x], [values, split(x, mesh, dim, kind)])


@pytest.mark.mesh(2)
@pytest.mark.parametrize("layout", ["coo", "csr"])
@pytest.mark.parametrize("product", [torch.sparse.mm, torch.mm])
def test_a_leaf_matrix_gets_the_gradient_of_one_process(mesh, layout, product):
    """That of `mm` is dense."""
    x, matrix, found = torch.randn(9, 2), band(9, layout).requires_grad_(), []
    for operand in (x, split(x, mesh, 0)):
        with without_gather_warnings():
            found += torch.autograd.grad(product(matrix, operand).square().sum(), matrix)
    assert found[0].layout is found[1].layout
    assert_close(found[1].to_dense(), found[0].to_dense())


@pytest.mark.mesh(2)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_product_sends_its_ghost_rows_once_in_each_pass(mesh, layout):
    matrix, x = band(1000, layout), split(torch.randn(1000, 8, requires_grad=True), mesh, 0, "chunk")
    model = shardwise.split(lambda x: matrix @ (matrix @ (matrix @ x)), 0, mesh)
    for _ in range(2):
        with shardwise.trace() as traffic:
            y = model(x)
            torch.autograd.grad(y, x, y)
    agreement, *exchanges = traffic.records  # the ranks agree once a step that the matrix has not changed
    assert [record.bytes for record in exchanges] == [8 * 4] * 6 and agreement.bytes < 100


@pytest.mark.mesh(2)
@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_a_product_sees_writes_to_the_matrix(mesh, layout):
    rows, columns, values, x = torch.arange(6), torch.arange(6), torch.ones(6), torch.arange(12.0).view(6, 2)
    if layout == "coo":
        places = torch.stack([rows, columns])
        matrix, columns = torch.sparse_coo_tensor(places, values, (6, 6)), places[1]
    else:
        matrix = torch.sparse_csr_tensor(torch.arange(7), columns, values, (6, 6))
    inner = matrix._indices()[1] if layout == "coo" else matrix.col_indices()
    writes = [lambda: values.mul_(2), lambda: columns.copy_(5 - rows), lambda: inner.fill_(1)]
    writes += [lambda: columns.data.copy_(rows), matrix.zero_]
    for write in (lambda: None, *writes):
        write()
        assert_close((matrix @ split(x, mesh, 0)).full_tensor(), matrix @ x)
    with torch.inference_mode():
        matrix = band(6, layout).mul_(0).add_(torch.eye(6).to_sparse(layout=LAYOUTS[layout]))
        assert_close((matrix @ split(x, mesh, 0)).full_tensor(), x)


@pytest.mark.mesh(2)
@pytest.mark.slow
def test_a_split_model_takes_a_sparse_argument(mesh):
    class Layer(torch.nn.Linear):
        def forward(self, x, matrix):
            return torch.sparse.mm(matrix, super().forward(x)) + x

    layer, x, matrix = Layer(3, 3), torch.randn(10, 3), band(10, "csr")
    want = layer(x, matrix)
    with shardwise.no_gather():
        model = shardwise.split(layer, 0, mesh)
        for run in (model, torch.compile(model, backend="aot_eager")):
            assert_close(run(x, matrix).full_tensor(), want)


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize(
    "reduce", ["mean", "max", *(pytest.param(r, marks=pytest.mark.slow) for r in ("sum", "min", "prod"))]
)
def test_segment_reduce(mesh, reduce):
    """Of 12 rows, 3 segments are few enough to be summed over the ranks, and 4 are not. Rounding makes ties."""
    x = randn(12, 3).round().detach().requires_grad_()
    for lengths, kind in zip(([0, 3, 1, 0, 6, 2, 0], [5, 0, 7], [1, 9, 1, 1]), KINDS):
        lengths, part = torch.tensor(lengths), split(x, mesh, (0, 1)[: mesh.ndim], kind)
        offsets = F.pad(lengths.cumsum(0), (1, 0)).int()
        for name, bounds, initial in (("lengths", lengths, None), ("offsets", offsets, 0.5)):

            def run(x, bounds, name=name, initial=initial):
                return torch.segment_reduce(x, reduce, **{name: bounds}, initial=initial)

            for given in (bounds, split(bounds, mesh, 0, kind)):
                with shardwise.no_gather():
                    check(run, [x, bounds], [part, given])


@pytest.mark.mesh(2)
def test_segments_in_a_batch_and_bad_segments(mesh):
    x = randn(2, 8, 3)
    for lengths in ([[3, 2, 3]] * 2, [[3, 2, 3], [1, 7, 0]]):

        def run(x, lengths=lengths):
            return torch.segment_reduce(x, "max", lengths=torch.tensor(lengths), axis=1)

        with without_gather_warnings():
            for dim in range(3):
                check(run, [x], [split(x, mesh, dim)])
    with without_gather_warnings(), pytest.raises(RuntimeError, match="sum to data"):
        torch.segment_reduce(split(x[0], mesh, 0), "sum", lengths=torch.tensor([3, 3]))


@pytest.mark.mesh(2)
def test_only_the_segment_at_a_cut_travels(mesh):
    x = split(torch.ones(1000, 8), mesh, 0, "chunk")
    for lengths in ([3] * 333 + [1], [1000]):
        with shardwise.trace() as traffic:
            torch.segment_reduce(x, "mean", lengths=torch.tensor(lengths))
        assert len(traffic.records) == 1 and traffic.bytes <= 8 * 4


@pytest.mark.mesh(2)
def test_a_maximum_over_one_long_segment_warns(mesh):
    x = split(torch.ones(100, 8), mesh, 0, "chunk")
    for reduce, count in (("sum", 0), ("max", 1)):
        with large_from(1000), warned() as found:
            torch.segment_reduce(x, reduce, lengths=torch.tensor([100]))
        assert ["one rank alone" in str(w.message) for w in found] == [True] * count


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize("kind", KINDS)
def test_repeat_interleave_by_split_counts(mesh, kind):
    x, counts = randn(3, 7), torch.tensor([2, 0, 0, 5, 1, 0, 3])
    for part in (x, split(x, mesh, (1, 0)[: mesh.ndim], "ragged")):
        with shardwise.no_gather():
            check(lambda x, n: x.repeat_interleave(n, -1), [x, counts], [part, split(counts, mesh, 0, kind)])
