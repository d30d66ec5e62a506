"""Gathers are visible, and moves are as small as they can be."""

import gc
import inspect
import warnings
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

import shardwise
from shardwise import GatherWarning, ShardError, full
from shardwise._dispatch import dispatch, gather
from shardwise._tensor import spec
from tests.compare import KINDS, split
from tests.traffic import on_all_ranks, traffic

MESHES = pytest.mark.mesh(2, 3, (2, 2))


@contextmanager
def gather_warnings():
    """As a new process would see them."""
    found = []
    with patch.object(gather, "WARNED", set()), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield found
    found += [warning for warning in seen if warning.category is GatherWarning]


@MESHES
def test_warning_comes_once_per_call_site(mesh):
    with gather_warnings() as seen:
        for length in (10, 10, 12):
            x = split(torch.randn(length, device=mesh.device_type), mesh, 0, "empty")
            _, first = x.cummax(0), inspect.currentframe().f_lineno
            _, second = x.cummax(0), inspect.currentframe().f_lineno
    assert [(warning.filename, warning.lineno) for warning in seen] == [(__file__, first), (__file__, second)]
    assert all(part in str(seen[0].message) for part in ("aten.cummax", f"test_gather.py:{first}", "40 bytes"))


@pytest.mark.mesh(2)
def test_warning_that_is_an_error_is_raised_every_time(mesh):
    x = split(torch.randn(10, device=mesh.device_type), mesh, 0)
    with gather_warnings():
        warnings.simplefilter("error", GatherWarning)
        for _ in range(2):
            with pytest.raises(GatherWarning):
                x.cummax(0)


@MESHES
def test_result_is_split_again(mesh):
    whole, index = torch.randn(5, 4, device=mesh.device_type), torch.tensor([19, 2], device=mesh.device_type)
    for kind in KINDS:
        x = split(whole, mesh, 0, kind)
        with gather_warnings() as seen:
            found = x.put(index, whole[0, :2])
        assert len(seen) == 1
        assert (found.placements, found.piece_sizes()) == (x.placements, x.piece_sizes())
        assert_close(full(found), whole.put(index, whole[0, :2]))


@MESHES
def test_no_gather_raises_on_every_rank_before_any_traffic(mesh):
    whole = torch.randn(11, device=mesh.device_type)  # an FFT gathers only if the length has no two factors
    order = torch.randperm(11, device=whole.device)
    uses = [lambda x: x.cummax(0), torch.fft.fft, lambda x: whole.clone().add_(x)]
    uses += [lambda x: whole.clone().scatter_(0, split(order, mesh, 0), x)]
    for kind in KINDS:
        x = split(whole, mesh, 0, kind)
        for use in uses:
            with traffic() as seen, shardwise.no_gather(), pytest.raises(ShardError, match="gathers"):
                use(x)
            assert seen.count == 0
        with shardwise.no_gather():
            assert_close(x.full_tensor(), whole)


@pytest.mark.mesh(2)
def test_no_gather_stops_a_graph_compiled_earlier(mesh):
    whole = torch.randn(10, device=mesh.device_type)

    def ordered(x):
        values, _ = x.cummax(0)
        return values

    x, compiled = split(whole, mesh, 0, "empty"), torch.compile(ordered, backend="aot_eager")
    with gather_warnings() as seen:
        assert_close(full(compiled(x)), whole.cummax(0).values)
    assert [(warning.filename, warning.lineno) for warning in seen] == [(__file__, ordered.__code__.co_firstlineno + 1)]
    with shardwise.no_gather(), pytest.raises(ShardError, match="aten.cummax"):
        compiled(x)
    assert_close(full(compiled(x)), whole.cummax(0).values)


@pytest.mark.mesh(2, 3)
def test_operands_align_by_the_cheapest_move(mesh):
    def elements_sent(function, *operands):
        with shardwise.no_gather(), traffic() as seen:
            found = function(*operands)
        assert_close(full(found), function(*map(full, operands)))
        return sum(on_all_ranks(seen.sent)) // found.itemsize

    ranks, whole = mesh.size(), torch.randn(12, 6, device=mesh.device_type)
    rows, columns, ragged = split(whole, mesh, 0, "chunk"), split(whole, mesh, 1, "chunk"), split(whole, mesh, 0)
    owners = [[rank for rank, n in enumerate(x.piece_sizes()) for _ in range(n)] for x in (rows, ragged)]
    strays, crossing = 6 * sum(a != b for a, b in zip(*owners)), 72 - 72 // ranks
    assert elements_sent(torch.add, rows, ragged) == strays
    assert elements_sent(torch.add, rows, columns) == crossing
    assert elements_sent(torch.addcmul, columns, rows, rows) == crossing
    assert elements_sent(torch.add, split(whole, mesh, None), ragged) == 0
    assert elements_sent(torch.add, split(whole[:1], mesh, 0), rows) == 6 * (ranks - 1)

    large = split(torch.randn(5, 12, 6, device=whole.device), mesh, 1, "chunk")
    for small, cost in ((ragged, strays), (columns, crossing)):
        assert elements_sent(torch.mul, small, large) == elements_sent(torch.mul, large, small) == cost


@pytest.mark.mesh(2)
def test_caches_stay_bounded(mesh):
    def run(lengths):
        for length in lengths:
            x = shardwise.redistribute(torch.ones(length, 2, device=mesh.device_type), mesh, placements)
            assert (x + x).t().shape == (2, length)
        gc.collect()
        return len(dispatch._PROGRAMS), len(spec._SPECS)

    placements = [torch.distributed.tensor.Shard(0)]
    dispatch._PROGRAMS.clear()
    with patch.object(dispatch._PROGRAMS, "limit", 20):
        assert run(range(10, 50)) == run(range(50, 130))
        assert len(dispatch._PROGRAMS) == 20


@pytest.mark.mesh(3)
@pytest.mark.filterwarnings("ignore::shardwise.GatherWarning")
def test_an_op_whose_rule_must_gather_splits_its_result_again(mesh):
    whole = torch.randn(10, device=mesh.device_type)
    x = split(whole, mesh, 0)
    values = x.cummax(0).values
    assert values.piece_sizes() == x.piece_sizes()
    assert torch.equal(values.full_tensor(), whole.cummax(0).values)


@pytest.mark.mesh(2)
def test_a_split_tensor_cannot_be_the_data_of_a_plain_one(mesh):
    plain = torch.ones(4, device=mesh.device_type)
    with pytest.raises(shardwise.ShardError, match="new nn.Parameter"):
        plain.data = split(plain, mesh, 0)
