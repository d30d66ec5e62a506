"""`flex_attention` and `varlen_attn` on a split sequence, against attention written out in one process."""

import re
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from unittest.mock import patch

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

import shardwise
from shardwise import GatherWarning
from shardwise._torch.versions import before
from tests.compare import check, split
from tests.ops.attending import CLOSE, as_if_long, compare, compiled, counted_scores, qkv, randn, settings
from tests.traffic import on_all_ranks

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def with_backward_on_cpu():
    """Torch refuses it there before our rule is reached."""
    return patch.object(flex, "_validate_device", lambda *_: None)


def written_out(q, k, v, score_mod=None, mask_mod=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    indices = torch.meshgrid(*(torch.arange(n, device=q.device) for n in scores.shape), indexing="ij")
    scores = score_mod(scores, *indices) if score_mod else scores
    seen = mask_mod(*indices) if mask_mod else torch.ones_like(scores, dtype=torch.bool)
    some = seen.any(-1, keepdim=True)
    scores = scores.masked_fill(~seen & some, -torch.inf)
    return (scores.softmax(-1) * some) @ v, scores.logsumexp(-1).masked_fill(~some[..., 0], -torch.inf)


def near(b, h, m, n):
    """Depends on every index. The first rows of sample 1 see nothing."""
    return (m >= n) & (m - n < 9 + 4 * h) & (n >= 7 * b)


def blocks_of(mask_mod, q, k):
    return create_block_mask(mask_mod, *q.shape[:2], q.shape[2], k.shape[2], q.device, BLOCK_SIZE=4)


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.slow
def test_as_torch_does_it(mesh, masked):
    def attend(q, k, v, slopes):
        def alibi(score, b, h, m, n):
            return score.tanh() + slopes[h] * (n - m) + b

        plain = flex_attention(q, k, v, block_mask=block_mask, enable_gqa=True, scale=0.4)
        out, aux = flex_attention(q, k, v, alibi, block_mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return plain, out, aux.lse

    wholes = [x.detach() for x in (*qkv(mesh, (2, 6), 37, 41, (2, 3)), randn(mesh, 6) / 9)]
    block_mask, dims = blocks_of(near, *wholes[:2]) if masked else None, (0, 2)[-mesh.ndim :]
    with as_if_long():
        out, parts = compare(mesh, attend, wholes, [dims, dims, dims, None])
        compare(mesh, attend, wholes, [None, 2, 2, 0], ["ragged"])
    assert out[0].placements == parts[0].placements


@pytest.mark.mesh(3)
@pytest.mark.parametrize("how", ["eager", "aot_eager", "inductor"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.slow
def test_gradients_reach_captured_tensors_and_come_from_the_log_sum_exp(mesh, how, masked):
    def run(attend, q, k, v, by_distance, by_key, number):
        def score_mod(score, b, h, m, n):
            return score * by_key[n] + by_distance[h, (m - n).abs()]

        def mask_mod(b, h, m, n):
            return near(b, h, m, n) & (number[m] == number[n])

        found = [*attend(q, k, v, score_mod, mask_mod), attend(q, k, v, None, mask_mod)[0]]
        return found[0], found[1].clamp(min=-99), found[2]

    def by_flex(q, k, v, score_mod, mask_mod):
        mask = (
            BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=4, mask_mod=mask_mod, seq_lengths=(37, 37)) if masked else None
        )
        out, aux = flex_attention(q, k, v, score_mod, mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return out, aux.lse

    def by_hand(q, k, v, score_mod, mask_mod):
        return written_out(q, k, v, score_mod, mask_mod if masked else None)

    number = torch.arange(37, device=mesh.device_type) // 25
    wholes = [*qkv(mesh, (2, 6), 37, 37, (2, 3)), randn(mesh, 6, 37), randn(mesh, 37), number]
    known = blocks_of(lambda b, h, m, n: near(b, h, m, n) & (number[m] == number[n]), *wholes[:2])
    lists = known.kv_num_blocks, known.kv_indices, known.full_kv_num_blocks, known.full_kv_indices
    ours = partial(run, by_flex) if how == "eager" else compiled(partial(run, by_flex), how)[0]
    # An exchange of heads ends in torch's own op, for which Inductor has no backward on the CPU.
    ring = settings(ulysses_degree=1) if how == "inductor" else nullcontext()
    with as_if_long(), with_backward_on_cpu(), ring:
        compare(mesh, partial(run, by_hand), wholes, [2, 2, 2, None, 0, 0], ["empty"], run=ours, atol=1e-4)


@pytest.mark.mesh(3)
@pytest.mark.slow
def test_a_captured_matrix_stays_split(mesh):
    def run(attend, q, k, v, bias):
        constant = bias.detach()  # torch has no backward for an index in several steps
        return attend(q, k, v, lambda score, b, h, m, n: score + bias[b, h, m, n] * constant[b][0][m][n])

    def transposed(attend, q, k, v, bias):
        return attend(q, k, v, lambda score, b, h, m, n: score + bias[b, h, m, n] * bias[b, h, n, m])

    def by_hand(*args):
        return written_out(*args)[0]

    def whole_indices(attend, q, k, v, bias):
        return attend(q, k, v, lambda score, b, h, m, n: score + bias[b, h, m, n] * bias[b, 0, m, n].detach())

    wholes = [*qkv(mesh, (2, 3), 20, 20), randn(mesh, 2, 3, 20, 20)]
    with as_if_long(), with_backward_on_cpu():
        for dim in (2, 3):
            compare(mesh, partial(whole_indices, by_hand), wholes, [2, 2, 2, dim], run=partial(run, flex_attention))
        with pytest.warns(GatherWarning, match="flex_attention .* gathers a captured tensor"):
            parts = [split(x, mesh, 2) for x in wholes]
            check(partial(transposed, by_hand), wholes, parts, run=partial(transposed, flex_attention), **CLOSE)


@pytest.mark.mesh(2)
def test_work_and_traffic_follow_the_block_mask(mesh):
    wholes = [x.detach() for x in qkv(mesh, (1, 8), 2048, 2048)]
    mask = create_block_mask(lambda b, h, m, n: (m >= n) & (m - n < 100), None, None, 2048, 2048, mesh.device_type)
    with counted_scores() as counts, shardwise.trace() as traced:
        compare(mesh, partial(flex_attention, block_mask=mask), wholes, [2] * 3, ["chunk"])
    assert sum(on_all_ranks(sum(counts))) < 0.25 * 2048**2
    assert sum(r.bytes for r in traced.records if r.kind == "ring") <= 128 * 8 * 2 * 4 * 4


@pytest.mark.mesh(2, timeout=600)
def test_one_graph_serves_many_lengths(mesh):
    def attend(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, m, n: score - (m - n).abs() / q.shape[2])

    run, counter = compiled(attend)
    for length in (21, 30, 37):
        compare(mesh, attend, [x.detach() for x in qkv(mesh, (1, 3), length, length)], [2] * 3, ["ragged"], run=run)
    assert counter.frame_count == 1


def by_document(query_starts, key_starts, left, right, q, k, v):
    """The last query of a document is level with its last key."""
    found = []
    for rows, keys in zip(pairwise(query_starts), pairwise(key_starts), strict=True):
        shift = (keys[1] - keys[0]) - (rows[1] - rows[0])

        def mask_mod(b, h, m, n, shift=shift):
            return ((m + shift - n <= left) | (left < 0)) & ((n - m - shift <= right) | (right < 0))

        parts = (x[slice(*at)].transpose(0, 1)[None] for x, at in ((q, rows), (k, keys), (v, keys)))
        found.append(written_out(*parts, None, mask_mod)[0][0].transpose(0, 1))
    return torch.cat(found)


@pytest.mark.mesh(3)
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (5, 0), (3, 4)], ids=str)
@pytest.mark.parametrize("how", ["eager", "aot_eager"])
def test_packed_documents(mesh, window, how):
    def attend(q, k, v, query_starts, key_starts):
        return varlen_attn(q, k, v, query_starts, key_starts, 30, 30, window_size=window)

    run = attend if how == "eager" else compiled(attend)[0]
    for starts in (([0, 3, 3, 33, 44],) * 2, ([0, 9, 12, 30, 44], [0, 4, 4, 34, 44])):
        bounds = [torch.tensor(x, dtype=torch.int32, device=mesh.device_type) for x in starts]
        wholes = [randn(mesh, 44, 2, 8) for _ in range(3)]
        with as_if_long():
            reference = partial(by_document, *starts, *window)
            compare(mesh, reference, wholes, [0] * 3, ["empty"], run=lambda *x, bounds=bounds: run(*x, *bounds))


@pytest.mark.mesh(2)
@pytest.mark.parametrize("starts", [[0, 30, 90], [0, 30, 20, 44]])
def test_varlen_refuses_bounds_that_do_not_fit(mesh, starts):
    q = split(randn(mesh, 44, 1, 8), mesh, 0, "chunk")
    bounds = torch.tensor(starts, dtype=torch.int32, device=mesh.device_type)
    with as_if_long(), pytest.raises(shardwise.ShardError, match="for 44 tokens"):
        varlen_attn(q, q, q, bounds, bounds, 30, 30)


@pytest.mark.mesh(2, (2, 2), timeout=600)
@pytest.mark.slow
def test_a_graph_has_torchs_own_op_where_heads_are_exchanged(mesh):
    def run(attend, q, k, v, by_distance):
        def score_mod(score, b, h, m, n):
            return score + by_distance[h, (m - n).abs()] * (b + 1)

        out, lse = attend(q, k, v, score_mod)
        return out, lse.clamp(min=-99)

    def by_flex(q, k, v, score_mod):
        out, aux = flex_attention(q, k, v, score_mod, mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return out, aux.lse

    wholes = [*qkv(mesh, (2, 4), 21, 21, (2, 2)), randn(mesh, 4, 21)]
    mask, dims = blocks_of(near, *wholes[:2]), (0, 2)[-mesh.ndim :]
    ours, by_hand = compiled(partial(run, by_flex))[0], partial(run, partial(written_out, mask_mod=near))
    with with_backward_on_cpu(), counted_scores() as tiles:
        out, parts = compare(mesh, by_hand, wholes, [dims] * 3 + [None], ["chunk"], run=ours, atol=1e-4)
    assert bool(tiles) == before("2.14") and out[0].placements == parts[0].placements


@pytest.mark.mesh(2, timeout=900)
@pytest.mark.slow
def test_inductor_generates_the_kernel(mesh):
    q, k, v = (randn(mesh, 2, heads, 160, 16).detach() for heads in (4, 2, 2))
    attend = partial(flex_attention, block_mask=create_block_mask(near, 2, 4, 160, 160, q.device), enable_gqa=True)
    parts = [split(x, mesh, 2, "ragged") for x in (q, k, v)]
    with torch.no_grad(), counted_scores() as tiles:
        found, codes = run_and_get_code(torch.compile(attend, dynamic=False), *parts)
    assert not tiles and any(re.search("(cpp|triton_tem)_fused.*flex", code) for code in codes)
    torch.testing.assert_close(shardwise.full(found), written_out(q, k, v, None, near)[0], **CLOSE)
