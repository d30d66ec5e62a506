"""The ops of a decoding step: plain queries attend to a split cache, and plain rows are added to it."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import shardwise
from shardwise.testing._thresholds import thresholds
from tests.compare import KINDS, split
from tests.helpers.traffic import traffic
from tests.ops.attending import CLOSE, compare, compiled, qkv, sdpa

pytestmark = pytest.mark.cpu_only


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_plain_queries_take_one_collective(mesh, dtype):
    k, v = torch.randn(2, 2, 2, 11, 8, dtype=dtype)
    seen = torch.rand(2, 1, 3, 11) < 0.4
    seen[0, 0, 0], seen[1, 0, 0, :8] = False, False  # no rank, and only the last, has a key for this query
    swamped = torch.zeros(seen.shape, dtype=dtype).masked_fill(~seen, torch.finfo(dtype).min)
    close = {"atol": 2e-2, "rtol": 2e-2} if dtype is torch.bfloat16 else CLOSE
    for q in (torch.randn(2, 4, 3, 8, dtype=dtype), torch.randn(2, 3, 4, 8, dtype=dtype).transpose(1, 2)):
        for kind in (*KINDS, "last"):
            parts = [split(x, mesh, 2, kind) for x in (k, v)]
            for mask in (None, seen, seen[:1, :, :1], swamped):
                attend = partial(sdpa, attn_mask=mask, enable_gqa=True, scale=None if mask is seen else 0.2)
                with traffic() as sent:
                    found, want = attend(q, *parts), attend(q, k, v)
                assert type(found) is torch.Tensor and found.stride() == want.stride() and sent.count == 1
                assert_close(found, want, **close)


@pytest.mark.mesh(3)
@pytest.mark.parametrize(("limit", "collectives"), [(1 << 22, 1), (0, 2)])
def test_large_results_are_merged_by_two_reductions(mesh, limit, collectives):
    with thresholds(MERGED_BYTES=limit):
        _, parts = compare(mesh, sdpa, qkv(mesh, (2, 2), 3, 11), [None, 2, 2])
        with traffic() as sent:
            sdpa(*(x.detach() for x in parts))
    assert sent.count == collectives


@pytest.mark.mesh(2)
def test_bad_arguments_raise_after_good_ones(mesh):
    q, k = torch.randn(1, 4, 1, 8), split(torch.randn(1, 2, 9, 8), mesh, 2)
    sdpa(q, k, k, torch.ones(1, 1, 1, 9, dtype=torch.bool), enable_gqa=True)
    for mask, grouped in ((torch.ones(1, 1, 1, 8, dtype=torch.bool), True), (None, False)):
        with pytest.raises(RuntimeError, match="broadcast|must match"):
            sdpa(q, k, k, mask, enable_gqa=grouped)


@pytest.mark.mesh(3)
@pytest.mark.parametrize("kind", ["ragged", "empty", "last"])
@pytest.mark.parametrize("compiles", [False, True])
def test_one_row_is_written_in_place_without_traffic(mesh, kind, compiles):
    def write(cache, index, new):
        return cache.index_copy_(-2, index, new)

    run = compiled(write)[0] if compiles else write
    want = torch.randn(2, 7, 3)
    cache = split(want, mesh, 1, kind)
    across_cuts = cache.view(2, 21).view(2, 3, 7)
    for row in range(7):
        new, version = torch.randn(2, 1, 3), cache._version
        with traffic() as sent:
            assert run(cache, torch.tensor([row]), new) is cache
        write(want, torch.tensor([row]), new)
        assert not sent.count and (compiles or cache._version > version)
        assert_close([shardwise.full(cache), shardwise.full(across_cuts)], [want, want.view(2, 3, 7)])
    for row in (-1, 7):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            run(cache, torch.tensor([row]), new)
