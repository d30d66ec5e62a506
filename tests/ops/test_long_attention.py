"""Attention on long sequences: even work, skipped blocks, masks that are analysed once, and the settings."""

import gc
import random
import tracemalloc
from functools import partial

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import shardwise
from benchmarks.attention_counts import MASKS, counts_for
from shardwise import ShardError
from shardwise._comm.groups import mesh_info_of
from shardwise._dispatch.gather import without_gather_warnings
from shardwise._layout import Split
from shardwise._ops.attention import masks
from shardwise._ops.attention.schedule import RingGroup
from shardwise._torch.distributed import fake_world
from tests.compare import check, split
from tests.ops.attending import (
    CLOSE,
    as_if_long,
    compare,
    compiled,
    counted_scores,
    documents,
    qkv,
    randn,
    sdpa,
    seeded,
    settings,
    window,
)
from tests.traffic import on_all_ranks

causal = partial(sdpa, is_causal=True, enable_gqa=True)
grouped = partial(sdpa, enable_gqa=True)


def sent(traced, kind):
    return sum(record.bytes for record in traced.records if record.kind == kind)


@pytest.mark.mesh(2, 3, (2, 2))
@pytest.mark.parametrize("kind", ["chunk", "ragged", "empty"])
def test_causal_work_is_even(mesh, kind):
    with counted_scores() as counts:
        compare(mesh, causal, qkv(mesh, (1, 2), 2048, 2048, (1, 1)), [2] * 3, [kind], atol=1e-4)
    work = on_all_ranks(sum(counts))
    assert sum(work) == 2048 * 2049 // 2
    assert max(work) <= 1.1 * sum(work) / len(work)


@pytest.mark.mesh(3)
def test_a_window_computes_and_sends_only_what_is_near(mesh):
    wholes = [*qkv(mesh, (1, 8), 3072, 3072, (1, 2)), window(3072, 96, mesh.device_type)]
    with counted_scores() as counts:
        _, parts = compare(mesh, grouped, wholes, [2, 2, 2, -1], ["chunk"], atol=1e-4)
    assert sum(on_all_ranks(sum(counts))) < 0.15 * 3072**2
    with shardwise.trace() as traced:
        grouped(*parts)
    assert on_all_ranks(sent(traced, "ring")) == [96 * 2 * 2 * 4 * 4] * 2 + [0]


@pytest.mark.mesh(3)
def test_packed_documents_are_balanced_sample_by_sample(mesh):
    packed = [documents(lengths, mesh.device_type) for lengths in ([1400, 300, 348], [900, 48, 600, 500])]
    mask = torch.stack(packed)[:, None]
    with counted_scores() as counts:
        compare(mesh, sdpa, [*qkv(mesh, (2, 24), 2048, 2048), mask], [2, 2, 2, -1], ["chunk"], atol=1e-4)
    work = on_all_ranks(sum(counts))
    assert sum(work) < 1.5 * mask.sum()
    assert max(work) < 1.1 * sum(work) / 3


@pytest.mark.mesh(2)
@pytest.mark.parametrize("heads", [1, 2], ids=["ring", "exchange"])
def test_padded_keys_are_skipped(mesh, heads):
    mask = (torch.arange(2048, device=mesh.device_type) < 500)[None]
    with counted_scores() as counts:
        compare(mesh, sdpa, [*qkv(mesh, (1, heads), 2048, 2048), mask], [2, 2, 2, -1], ["ragged"], atol=1e-4)
    assert 0 < sum(counts) < 2048 * 600 * heads / 2


def random_mask(rng, batch, queries, keys, device):
    """Rectangles, some with holes, and so rows without keys too."""
    shape = rng.choice([(), (batch[0], 1), (1, batch[1]), batch])
    seen = torch.zeros(*shape, rng.choice([queries, queries, 1]), keys, dtype=torch.bool, device=device)
    for part in seen.view(-1, *seen.shape[-2:]):
        for _ in range(rng.randint(0, 3)):
            rows, columns = (slice(*sorted(rng.sample(range(n + 1), 2))) for n in part.shape)
            part[rows, columns] = torch.rand_like(part[rows, columns], dtype=torch.float32) < rng.choice([0.5, 1])
    hidden = rng.choice([None, -torch.inf, torch.finfo(torch.float32).min, -1e9])
    bias = torch.randn(seen.shape, device=device) * rng.choice([0, 1])
    return seen if hidden is None else bias.where(seen, hidden)


@pytest.mark.mesh(3, 5, (2, 2))
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_random_masks_and_splits(mesh, seed):
    rng = random.Random(seed)
    tokens = [2] if mesh.ndim == 1 else [2, (0, 2), (2, 1), (2, None)]
    with as_if_long():
        for _ in range(8):
            batch, queries, keys = (2, 4), rng.randint(9, 50), rng.randint(9, 50)
            wholes = qkv(mesh, batch, queries, keys, rng.choice([batch, (2, 2), (1, 1)]), rng.choice([4, 4, 6]))
            mask, q_dim = random_mask(rng, batch, queries, keys, mesh.device_type), rng.choice([*tokens, *tokens, None])
            k_dim = rng.choice(tokens) if q_dim is None or rng.random() < 0.3 else q_dim
            parts = [
                split(x, mesh, dim, kind) if dim else x for x, dim, kind in _lying(rng, wholes, [q_dim, k_dim, k_dim])
            ]
            lying = rng.choice([None, -1, -2])
            with without_gather_warnings():
                check(causal, wholes, parts, **CLOSE)
                check(
                    grouped, [*wholes, mask], [*parts, split(mask, mesh, lying, "ragged") if lying else mask], **CLOSE
                )


def _lying(rng, wholes, dims):
    return [(x, dim, rng.choice(["chunk", "ragged", "empty"])) for x, dim in zip(wholes, dims, strict=True)]


@pytest.mark.mesh((2, 2))
def test_tokens_from_two_split_dims_move_and_are_skipped(mesh):
    def attend(image, mask):
        x = image.flatten(2, 3)
        return sdpa(x, x.sin(), x.cos(), is_causal=True), sdpa(x, x, x, mask)

    with as_if_long():
        compare(mesh, attend, [randn(mesh, 1, 1, 7, 9, 4), window(63, 12, mesh.device_type)], [(2, 3), None])


@pytest.mark.mesh(3)
def test_moved_queries_keep_their_dropout_and_second_derivatives(mesh):
    def twice(q, k, v, mask):
        return torch.autograd.grad(sdpa(q, k, v, mask).square().sum(), (q, k, v), create_graph=True)

    wholes, attend = qkv(mesh, (1, 1), 40, 40, dtype=torch.float64), seeded(partial(causal, dropout_p=0.3))
    parts = [split(x, mesh, 2) for x in wholes]
    unmoved = attend(*parts)[0].full_tensor()
    with as_if_long(), sdpa_kernel(SDPBackend.MATH), shardwise.trace() as traced:
        torch.testing.assert_close(attend(*parts)[0].full_tensor(), unmoved)
        compare(mesh, twice, [*wholes, documents([30, 10], mesh.device_type)], [2, 2, 2, -1])
        with shardwise.exact_random():
            compare(mesh, attend, wholes, [2] * 3)
    assert any(record.kind == "balance" for record in traced.records)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("how", ["eager", "checkpointed", "compiled"])
def test_a_mask_is_analysed_once_and_again_when_it_changes(mesh, how):
    def layers(x, mask):
        for _ in range(3):
            x = checkpoint(sdpa, x, x, x, mask, use_reentrant=False) if how == "checkpointed" else sdpa(x, x, x, mask)
        return x

    run, x = compiled(layers)[0] if how == "compiled" else layers, randn(mesh, 1, 2, 48, 4)
    mask, part = window(48, 5, mesh.device_type), split(x.detach(), mesh, 2).requires_grad_()
    pieces = split(mask, mesh, -1)

    def reshards():
        with shardwise.trace() as traced:
            out = run(part, pieces)
            (grad,) = torch.autograd.grad(out, part, out.detach())
        want = layers(x, mask)
        found, want = [out.full_tensor(), grad.full_tensor()], [want, *torch.autograd.grad(want, x, want)]
        torch.testing.assert_close(found, want, atol=1e-4, rtol=1e-4)
        return sum(record.kind == "reshard" for record in traced.records)

    with as_if_long():
        assert [reshards(), reshards()] == [1, 0]
        mask[40:, 0] = True
        if mesh.get_rank() == 0:  # with no version counter to tell
            pieces.to_local().data[40:, 0] = True
        assert [reshards(), reshards()] == [1, 0]


@pytest.mark.mesh(2)
def test_an_analysis_ends_with_its_mask(mesh):
    x = split(randn(mesh, 1, 1, 48, 4), mesh, 2)
    with as_if_long():
        sdpa(x, x, x, window(48, 4, mesh.device_type))
        gc.collect()
        before, mask = len(masks._ANALYSES), window(48, 5, mesh.device_type)
        sdpa(x, x, x, mask)
    assert len(masks._ANALYSES) == before + 1
    del mask
    assert len(masks._ANALYSES) == before


@pytest.mark.mesh(4, 6, (2, 2))
def test_heads_that_do_not_divide_are_exchanged_within_a_ring(mesh):
    wholes, ring = qkv(mesh, (1, 4), 45, 45, (1, 2)), mesh.size() // 2
    with as_if_long(), shardwise.trace() as traced:
        out, parts = compare(mesh, causal, wholes, [2] * 3)
        compare(mesh, grouped, [*wholes, randn(mesh, 1, 4, 1, 45)], [2, 2, 2, -1])
    assert out.piece_sizes() == parts[0].piece_sizes()
    method = f"heads exchanged among 2 ranks, keys passed among {ring} ranks"
    assert {choice.method[: len(method)] for choice in traced.choices} == {method}
    assert method in str(traced)


@pytest.mark.mesh(4)
def test_the_degree_can_be_set(mesh):
    wholes, mask = qkv(mesh, (1, 8), 20, 20, (1, 4)), window(20, 3, mesh.device_type)
    methods = {1: "keys passed among 4", 2: "heads exchanged among 2 ranks, keys", 4: "heads exchanged among 4"}
    for degree, method in methods.items():
        with settings(ulysses_degree=degree), as_if_long(), shardwise.trace() as traced:
            compare(mesh, causal, wholes, [2] * 3)
            compare(mesh, grouped, [*wholes, mask], [2, 2, 2, None])
        assert len(traced.choices) == 4 and all(choice.method.startswith(method) for choice in traced.choices)
    with settings(ulysses_degree=3), pytest.raises(ShardError, match="divisor of 4"):
        compare(mesh, causal, wholes, [2] * 3)
    with pytest.raises(ShardError, match="'auto' or a positive int"):
        shardwise.set_attention(ulysses_degree="ring")


@pytest.mark.mesh(4, timeout=600)
@pytest.mark.slow
def test_a_compiled_mixture_serves_many_lengths(mesh):
    run, counter = compiled(causal, dynamic=True)
    with as_if_long():
        for length in (45, 52):
            compare(mesh, causal, qkv(mesh, (1, 6), length, length, (1, 2)), [2] * 3, ["ragged"], run=run)
    assert counter.frame_count == 1


def test_plan_shows_the_choice():
    def step(q, k, mask):
        (causal(q, k, k) + grouped(q, k, k, mask)).sum().backward()

    q, k = (torch.empty(1, heads, 4096, 16, device="meta", requires_grad=True) for heads in (28, 4))
    mask = torch.empty(1, 1, 4096, 4096, dtype=torch.bool, device="meta")
    text = str(shardwise.plan(step, q, k, mask, dim=2, ranks=8))
    assert "heads exchanged among 4 ranks, keys passed among 2 ranks" in text
    assert "keys passed among 8 ranks" in text


def kept_weights(mesh, heads, run):
    """With equal weights and the identity as values, the result shows which weights were kept."""
    q = split(torch.zeros(1, heads, 64, 64, device=mesh.device_type), mesh, 2, "chunk")
    v = split(torch.eye(64, device=mesh.device_type).repeat(1, heads, 1, 1), mesh, 2, "chunk").requires_grad_()
    out = run(q, q, v)
    upstream = torch.randn(out.shape, device=mesh.device_type)
    (grad,) = torch.autograd.grad(out, v, upstream)
    weights = out.full_tensor().detach()
    torch.testing.assert_close(grad.full_tensor(), weights.mT @ upstream)  # backward has drawn the same
    return weights


@pytest.mark.mesh(2)
@pytest.mark.parametrize("heads", [1, 2], ids=["ring", "exchange"])
def test_fused_dropout(mesh, heads):
    attend = partial(sdpa, dropout_p=0.25)
    ways = attend, partial(checkpoint, attend, use_reentrant=False), compiled(attend)[0]
    found = []
    with settings(fused_dropout=True):
        for run in ways:
            torch.manual_seed(1)
            found.append(kept_weights(mesh, heads, run))
        later = kept_weights(mesh, heads, attend)
    kept = found[0] > 0
    assert all(torch.equal(weights, found[0]) for weights in found) and not torch.equal(later, found[0])
    torch.testing.assert_close(found[0], kept / 64 / 0.75)
    assert abs(kept.float().mean() - 0.75) < 0.03
    quarters = kept.unflatten(2, (2, 32)).unflatten(4, (2, 32)).transpose(3, 4).reshape(-1, 1024).float()
    assert (quarters.corrcoef().triu(1).abs() < 0.15).all()
    torch.manual_seed(1)
    assert not torch.equal(kept_weights(mesh, heads, attend), found[0])


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("even", [True, False])
def test_work_is_even_on_many_ranks(mask, even):
    for ranks in (2, 3, 8, 64):
        counts = counts_for(mask, ranks, even)
        assert counts.busiest <= 1.1 and counts.pairs <= 1.1, (ranks, counts)


@pytest.mark.parametrize("is_causal", [False, True])
def test_the_schedule_for_many_ranks_takes_little_memory(is_causal):
    ranks, piece = 512, 4096
    with fake_world(ranks // 3, ranks):
        mesh = mesh_info_of(init_device_mesh("cpu", (ranks,)))
    layout = mesh.whole.with_splits([Split(2, (0,), (piece,) * ranks)])
    numbers = 1, 8, ranks * piece, ranks * piece, *layout.flat_sizes * 2
    tracemalloc.start()
    try:
        schedule = RingGroup(4, layout.static, layout.static, numbers, 64, False).dense(is_causal, False, True)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    last_read = max(part.place.stop for part in schedule.queries) if is_causal else ranks * piece
    fetched = [rows.stop - rows.start for stage in schedule.stages if stage.fetch for _, rows in stage.fetch.got]
    assert sum(fetched) == last_read - piece


@pytest.mark.mesh(2)
def test_a_few_queries_go_to_the_keys(mesh):
    """As Transformers folds grouped heads into the queries' length, to generate for a padded batch."""

    def traffic_for(keys):
        wholes = [*qkv(mesh, (2, 2), 4, keys), torch.rand(2, 1, 1, keys, device=mesh.device_type) < 0.8]
        _, parts = compare(mesh, sdpa, wholes, [2, 2, 2, 3])
        with shardwise.trace() as traced:
            sdpa(*parts)
        return traced.bytes

    assert traffic_for(50) == traffic_for(800)


@pytest.mark.mesh(3)
def test_attention_over_a_short_time_dim_is_split_by_space(mesh):
    def written_out(q, k, v):
        weights = torch.einsum("bqxhc,bkxhc->bqkxh", q, k).masked_fill(~past[:, :, None, None], -torch.inf).softmax(2)
        return torch.einsum("bqkxh,bkxhc->bqxhc", weights, v)

    def fused(*operands):
        return sdpa(*(x.movedim(1, 3) for x in operands), past).movedim(3, 1)

    wholes, past = [randn(mesh, 1, 6, 30, 2, 32) for _ in range(3)], window(6, 4, mesh.device_type)
    for attend in (written_out, fused):
        out, parts = compare(mesh, attend, wholes, [1] * 3, ["empty", "chunk"], atol=1e-3)
        with shardwise.trace() as traced:
            out = attend(*(x.requires_grad_() for x in (part.detach() for part in parts)))
            out.backward(out.detach())
        assert out.placements == parts[0].placements
        assert traced.bytes <= 1.1 * 8 * parts[0].to_local().nbytes * 2 / 3  # four tensors there and back
