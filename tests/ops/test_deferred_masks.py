"""Attention in a split model computes a deferred mask tile by tile, so a window is linear in time and memory."""

import gc
import random
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import ShardTensor
from shardwise._ops.attention import deferred_masks
from shardwise._tensor.deferred import Deferred
from shardwise._torch.versions import before
from shardwise.testing._thresholds import LONG_SEQUENCES, thresholds
from tests.compare import check, split
from tests.dispatch.deferred.masks import LOWEST, MASKS, distance, random_mask, window
from tests.dispatch.deferred.test_compiled import Graphs, quick
from tests.helpers.saved import allocator_peak
from tests.ops.attending import CLOSE, compiled, counted_scores, qkv, sdpa, settings
from tests.traffic import on_all_ranks

SIZE = 48


def as_if_long(strip=1024):
    return thresholds(**LONG_SEQUENCES, LARGE=1024, CPU_STRIP=strip, DEVICE_STRIP=strip)


def compare(mesh, function, wholes=None, dims=(2, 2, 2), kinds=("ragged",)):
    wholes = wholes or qkv(mesh, (2, 2), SIZE, SIZE)
    for kind in kinds:
        parts = [x if dim is None else split(x, mesh, dim, kind) for x, dim in zip(wholes, dims, strict=True)]
        model = shardwise.split(function, list(dims), mesh)
        with shardwise.no_gather():
            check(function, wholes, parts, run=model, **CLOSE)


def with_mask(make, **options):
    return lambda q, k, v: sdpa(q, k, v, make(SIZE), **options)


def counting(owner, name):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@pytest.mark.mesh(2, 3, (2, 2))
def test_usual_masks(mesh):
    dims = [2] * 3 if mesh.ndim == 1 else [(0, 2)] * 3
    with as_if_long(), counting(deferred_masks, "_analyse_record") as analysed:
        for name, make in MASKS.items():
            analysed.reset_mock()
            compare(mesh, with_mask(make), dims=dims, kinds=["empty" if mesh.size() == 2 else "ragged"])
            assert analysed.call_count == (name != "scattered"), name


@pytest.mark.mesh(3)
@pytest.mark.parametrize("strip", [pytest.param(256, marks=pytest.mark.slow), 1 << 20])
def test_random_masks(mesh, strip):
    def make(seed, n):
        mask = random_mask(random.Random(seed), n, 2)
        return mask if mask.dtype is torch.bool else torch.where(mask > 0, 0.0, [-torch.inf, LOWEST][seed % 2])

    with as_if_long(strip):
        for seed in range(8):
            compare(mesh, with_mask(partial(make, seed + strip)))


@pytest.mark.mesh(2)
@pytest.mark.parametrize("dims", [(2, None, None), (None, 2, 2), (0, 0, 0), (1, 1, 1), (2, 1, 1)])
def test_other_splits(mesh, dims):
    with as_if_long(), counting(deferred_masks, "_analyse_record") as analysed:
        for name in ("documents", "left padding", "alibi"):
            compare(mesh, with_mask(MASKS[name]), dims=dims, kinds=["ragged", "empty"])
    assert analysed.call_count == 6


@pytest.mark.mesh((2, 2))
def test_tokens_from_two_split_dims(mesh):
    def attend(*pictures):
        return sdpa(*(x.flatten(2, 3) for x in pictures), MASKS["left padding"](SIZE))

    with as_if_long():
        compare(mesh, attend, [x.unflatten(2, (6, 8)) for x in qkv(mesh, (2, 2), SIZE, SIZE)], [(2, 3)] * 3)


@pytest.mark.mesh(2)
def test_options_of_the_call(mesh):
    def twice_derived(q, k, v):
        return torch.autograd.grad(sdpa(q, k, v, window(SIZE)).square().sum(), q, create_graph=True)[0]

    def dropping(q, k, v):
        torch.manual_seed(0)
        with shardwise.exact_random(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return sdpa(q, k, v, window(SIZE), dropout_p=0.3)

    with as_if_long():
        compare(mesh, dropping)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            compare(mesh, twice_derived)
        with settings(ulysses_degree=2):
            compare(mesh, with_mask(MASKS["alibi"]))
    with thresholds(LARGE=1024, SHORT=8):  # too little work to skip any
        compare(mesh, with_mask(MASKS["left padding"]))


@pytest.mark.mesh(2)
@pytest.mark.parametrize("name", ["written", "by rows"])
def test_in_inference_and_under_autocast(mesh, name):
    function, wholes = with_mask(MASKS[name]), [x.detach() for x in qkv(mesh, (2, 2), SIZE, SIZE)]
    with as_if_long(), torch.inference_mode(), torch.autocast(mesh.device_type, torch.bfloat16):
        found = shardwise.full(shardwise.split(function, 2, mesh)(*wholes))
        torch.testing.assert_close(found, function(*wholes), atol=0.03, rtol=0.03)


@pytest.mark.mesh(2)
def test_plain_keys_need_no_collective(mesh):
    q, k, v = qkv(mesh, (2, 2), SIZE, SIZE)
    with as_if_long(), shardwise.trace() as traced:
        shardwise.split(lambda q: sdpa(q, k, v, window(SIZE)), 2, mesh)(split(q, mesh, 2, "ragged"))
    assert not traced.records


@pytest.mark.mesh(2)
def test_a_learned_bias_is_computed_for_the_queries_rows(mesh):
    def attend(q, k, v, table):
        return sdpa(q, k, v, table[distance(SIZE).abs()].permute(2, 0, 1))

    wholes = [*qkv(mesh, (1, 2), SIZE, SIZE), torch.randn(SIZE, 2, requires_grad=True)]
    with as_if_long(), shardwise.trace() as traced:
        compare(mesh, attend, wholes, [2, 2, 2, None])
    assert traced.choices[0].method.startswith("keys passed among 2 ranks")


@pytest.mark.mesh(2)
def test_layers_share_one_analysis_until_the_mask_is_written(mesh):
    def layers(q, k, v):
        mask = window(SIZE)[None, None].clone()
        for number in range(4):
            if number == 2:
                mask[..., :3] = True
            q = sdpa(q, k, v, mask[:, :, :, :SIZE])
        return q

    with as_if_long(), counting(deferred_masks, "_analyse_record") as analysed:
        compare(mesh, layers)
        assert analysed.call_count == 2
    del analysed
    gc.collect()
    assert not deferred_masks._ANALYSES


@pytest.mark.mesh(3)
@pytest.mark.parametrize("dims", [(2, 2, 2), (2, None, None)])
@pytest.mark.parametrize("when", range(3))
def test_one_rank_alone_may_give_the_mask_memory(mesh, dims, when):
    def layers(q, k, v):
        mask = MASKS["documents"](SIZE)
        for number in range(3):
            if number == when and dist.get_rank() == 1:
                mask.data_ptr()
            if number < 2:
                q = checkpoint(sdpa, q, k, v, mask, use_reentrant=False)
        return q

    with as_if_long():
        compare(mesh, layers, dims=dims)


def _two_layers(make, q, k, v):
    mask = make(q.shape[2])
    return sdpa(sdpa(q, k, v, mask), k, v, mask)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("name", quick(MASKS, "left padding"))
def test_in_a_graph(mesh, name):
    function, graphs, wholes = partial(_two_layers, MASKS[name]), Graphs(), qkv(mesh, (2, 2), SIZE, SIZE)
    with as_if_long(), counting(deferred_masks, "_analyse_record") as analysed:
        run = graphs.compile(shardwise.split(function, 2, mesh))
        check(function, wholes, [split(x, mesh, 2, "ragged") for x in wholes], run=run, **CLOSE)
    assert analysed.call_count == (name != "scattered")
    assert name == "scattered" or graphs.largest <= 2 * 2 * SIZE * 4


@pytest.mark.slow
@pytest.mark.mesh(3)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_graph_follows_new_sizes_and_new_padding(mesh, backend):
    def attend(q, k, v, lengths):
        return _two_layers(lambda n: window(n) & (torch.arange(n) < lengths)[:, None, None], q, k, v)

    with as_if_long(), counting(deferred_masks, "_analyse_record") as analysed:
        run, counter = compiled(shardwise.split(attend, 2, mesh), backend)
        for tokens, length in [(48, 20), (57, 20), (57, 41), (66, 41)]:
            wholes = [*qkv(mesh, (2, 2), tokens, tokens), torch.tensor([[tokens], [length]])]
            check(attend, wholes, wholes, run=run, **CLOSE)
    assert (counter.frame_count, analysed.call_count) == (2, 4)


@pytest.mark.oldest_torch
@pytest.mark.skipif(not before("2.12"), reason="newer torch takes either a mask or is_causal")
@pytest.mark.mesh(2)
def test_with_a_causal_mask_too(mesh):
    with as_if_long():
        for name in ("documents", "alibi", "additive"):
            compare(mesh, with_mask(MASKS[name], is_causal=True))


def _vectors():
    return torch.arange(SIZE) < torch.tensor([[SIZE], [30]]), torch.arange(SIZE) // torch.tensor([[13], [20]])


def _in_place(pad, ids):
    return torch.where(window(SIZE), 0.0, LOWEST).repeat(2, 1, 1, 1).masked_fill_(~pad[:, None, None], LOWEST)


FROM_SPLIT_VECTORS = {
    "padding": lambda pad, ids: window(SIZE) & pad[:, None, None],
    "documents": lambda pad, ids: (ids[:, None, :, None] == ids[:, None, None]) & window(SIZE),
    "bias": lambda pad, ids: torch.where(window(SIZE), 0.0, -torch.inf) + ids[:, None, None] * 0.5,
    "in place": _in_place,
}


@pytest.mark.mesh(2, 3)
@pytest.mark.parametrize("name", FROM_SPLIT_VECTORS)
def test_a_mask_from_split_vectors_stays_deferred(mesh, name):
    def attend(q, k, v, pad, ids):
        mask = FROM_SPLIT_VECTORS[name](pad, ids)
        assert type(mask) is (Deferred if type(q) is ShardTensor else torch.Tensor)
        return sdpa(q, k, v, mask)

    with as_if_long():
        compare(mesh, attend, [*qkv(mesh, (2, 2), SIZE, SIZE), *_vectors()], [2, 2, 2, 1, 1], ["ragged", "empty"])


@pytest.mark.mesh(2)
@pytest.mark.parametrize("name", quick(FROM_SPLIT_VECTORS, "documents"))
def test_a_mask_from_split_vectors_in_a_whole_graph(mesh, name):
    def attend(q, k, v, pad, ids):
        return sdpa(q, k, v, FROM_SPLIT_VECTORS[name](pad, ids))

    graphs, wholes = Graphs(), [*qkv(mesh, (2, 2), SIZE, SIZE), *_vectors()]
    parts = [split(x, mesh, 2 if x.ndim > 2 else 1, "ragged") for x in wholes]
    with as_if_long():
        check(attend, wholes, parts, run=graphs.compile(shardwise.split(attend, 2, mesh)), **CLOSE)
    assert graphs.largest <= 2 * 2 * SIZE * 4


@pytest.mark.mesh(2)
def test_activations_stay_split(mesh):
    def model(x):
        square, ids = window(SIZE).float(), x.long()
        return square * x, square + x, x[:, None] + x, square[:, :40] * ids[:, None], ids[:, None] == torch.arange(SIZE)

    with as_if_long(), torch.no_grad():
        assert {type(x) for x in shardwise.split(model, 0, mesh)(torch.randn(SIZE))} == {ShardTensor}


def _step(q, additive):
    at = torch.arange(q.shape[2], device=q.device)
    mask = (at <= at[:, None]) & (at > at[:, None] - 64) & (q[:, :1, None, :, 0] < 9)
    return sdpa(q, q, q, torch.where(mask, 0.0, LOWEST) if additive else mask).sum()


@pytest.mark.mesh(2)
@pytest.mark.parametrize("additive", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_window_is_linear(mesh, additive):
    model, found = shardwise.split(partial(_step, additive=additive), 2, mesh), []
    for tokens in (1 << 14, 1 << 16):
        q = torch.randn(1, 1, tokens, 8, requires_grad=True)
        with counted_scores() as scores, counting(deferred_masks.RecordedMask, "at") as computed:
            peak = allocator_peak(lambda: model(q).backward())  # noqa: B023
        elements = sum(torch.Size(call.args[0].shape_at(call.args[1])).numel() for call in computed.call_args_list)
        found.append(torch.tensor(on_all_ranks([peak, sum(scores), elements])).amax(0))
    assert (found[1] <= 4.4 * found[0]).all(), found


def test_the_plan_of_a_window_is_linear():
    def step(q):
        shardwise.split(partial(_step, additive=True), 2)(q).backward()

    inputs = [torch.empty(1, 2, tokens, 16, device="meta", requires_grad=True) for tokens in (1 << 14, 1 << 16)]
    short, long = (shardwise.plan(step, q, dim=2, ranks=2).peak for q in inputs)
    assert long <= 4 * short
