"""Medians, quantiles and k-th values along a split dim, against one process."""

import pytest
import torch

import shardwise
from shardwise.testing._thresholds import thresholds
from tests.compare import KINDS, check, split
from tests.traffic import traffic

WAYS = "linear", "lower", "higher", "midpoint", "nearest"


def of_all(x):
    q = x.new_tensor([0, 0.1, 0.5, 0.73, 1])
    return x.median(), x.nanmedian(), x.quantile(0.3), x.nanquantile(q, keepdim=True), x.flatten().kthvalue(3)


def of_rows(x):
    q = x.new_tensor([0.1, 0.5, 0.95])
    quantiles = [x.quantile(q, 1, interpolation=way) for way in WAYS]
    return x.median(1), x.nanmedian(-2, True), x.kthvalue(11, 1), x.nanquantile(0.4, 1, True), quantiles


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_values_indices_and_gradients_match_one_process(mesh, dtype):
    x = torch.randn(2, 11, 3, dtype=dtype, device=mesh.device_type, requires_grad=True)
    for kind, dims in zip(KINDS[1:], [1, 1] if mesh.ndim == 1 else [(1, 2), (0, 1)], strict=True):
        with shardwise.no_gather():
            check(lambda x: (of_all(x), of_rows(x)), [x], [split(x, mesh, dims, kind)])


@pytest.mark.mesh(2)
def test_many_rows_are_shared_out_whole(mesh):
    x = torch.randn(2, 11, 3, device=mesh.device_type, requires_grad=True)
    with thresholds(ROWS_PER_RANK=1), shardwise.no_gather():
        median, *_ = check(of_rows, [x], [split(x, mesh, 1, "ragged")])
    assert median[0].piece_sizes() == (2, 1)


@pytest.mark.mesh(3)
def test_ties_nans_and_infinities(mesh):
    x = torch.randint(-2, 3, (3, 11, 2), device=mesh.device_type).float()
    check(lambda x: (x.median(), x.median(1)), [x.requires_grad_()], [split(x, mesh, 1, "ragged")])
    x = x.detach()
    x[0, 3::4, 0], x[1, :, 1], x[2, :7, 0], x[2, 9, 1] = torch.nan, torch.nan, -torch.inf, torch.inf

    def values(x):
        return of_all(x)[:4], of_rows(x)[3:], x.median(1), x.nanmedian(1).values, x.kthvalue(10, 1).values

    check(values, [x], [split(x, mesh, 1, "empty")])
    check(lambda x: (x.median(), x.nanmedian()), [x.requires_grad_()], [split(x, mesh, 1, "ragged")])


@pytest.mark.mesh(2)
def test_other_dtypes_and_bad_arguments(mesh):
    extremes = torch.tensor([-(2**63), 2**63 - 1, 0, -1, 5], device=mesh.device_type)
    for x in (extremes, extremes.to(torch.uint8), torch.randn(9, device=mesh.device_type).bfloat16()):
        check(lambda x: (x.median(), [x.kthvalue(k).values for k in (1, len(x))]), [x], [split(x, mesh, 0, "ragged")])
    x = split(torch.randn(9, device=mesh.device_type), mesh, 0, "ragged")
    for bad in (lambda: x.kthvalue(10), lambda: x.quantile(1.5), lambda: x.quantile(0.5, interpolation="mean")):
        with pytest.raises(RuntimeError, match="out of range|in the range|interpolation"):
            bad()


@pytest.mark.mesh(2)
def test_the_traffic_does_not_grow_with_the_field(mesh):
    costs = []
    for rows in (8, 512):
        x = split(torch.randn(2, rows, 16, device=mesh.device_type), mesh, 1, "chunk")
        with traffic() as seen:
            x.median(), x.quantile(0.99)
        costs.append((seen.count, seen.sent))
    assert costs[0] == costs[1]


@pytest.mark.mesh(2)
def test_a_compiled_median(mesh):
    def middle(x):
        return x.median(), *x.median(1)

    x = torch.randn(2, 9, device=mesh.device_type, requires_grad=True)
    check(middle, [x], [split(x, mesh, 1, "ragged")], run=torch.compile(middle, backend="aot_eager", fullgraph=True))


@pytest.mark.mesh((2, 2))
def test_many_rows_of_a_second_split_dim_are_shared_out_whole_too(mesh):
    def middles(x):
        return x.median(0), x.kthvalue(3, 0), x.quantile(0.3, 0)

    x = torch.randn(32, 32, device=mesh.device_type, requires_grad=True)
    part = split(x, mesh, (0, 1), "chunk")
    with shardwise.no_gather():
        check(middles, [x], [part])
        check(middles, [x], [split(x, mesh, (1, 0), "empty")])
    with shardwise.trace() as seen:
        middles(part)
    assert sum(record.bytes for record in seen.records) < 2 * x.nbytes
