"""flash-attn's functions on split tensors, against the same functions in one process."""

import random
import sys
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from itertools import accumulate
from unittest.mock import patch

import pytest
import torch

import shardwise
from shardwise import GatherWarning
from tests.compare import check, split
from tests.kernels import flash
from tests.ops.attending import CLOSE, as_if_long, compare, compiled, randn, seeded, settings
from tests.traffic import on_all_ranks

pytestmark = pytest.mark.cpu_only
LIBRARIES = {"2": flash.flash_attn_2, "3": flash.flash_attn_3, "hub": flash.hub_kernel}
each_library = pytest.mark.parametrize("library", LIBRARIES)


def operands(mesh, batch, queries, keys, heads=(2, 1), width=8):
    sizes = zip((queries, keys, keys), (*heads, heads[1]), strict=True)
    return [randn(mesh, *batch, tokens, count, width) for tokens, count in sizes]


def starts_of(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def with_detached_lse(function):
    """The libraries ignore its gradient."""

    def run(*args):
        found = function(*args)
        return [found[0], *(x.detach() for x in found[1:])] if isinstance(found, tuple) else found

    return run


def options_for(library, mesh, heads, draw):
    options = {"causal": draw.random() < 0.6, "softcap": draw.choice([0.0, 2.0])}
    options |= {"window_size": draw.choice([(-1, -1), (-1, -1), (5, 0), (0, 3), (3, 4), (14, -1), (-1, 2)])}
    options |= {"softmax_scale": draw.choice([None, 0.5])}
    extra = {"2": {"return_attn_probs": draw.random() < 0.5}, "3": {}, "hub": {"s_aux": torch.randn(heads)}}
    return options | extra[library]


@pytest.mark.mesh(3, (2, 2))
@each_library
def test_random_dense_calls(mesh, library):
    draw, module = random.Random(library), LIBRARIES[library]()
    for _ in range(8):
        heads, width = draw.choice([(2, 1), (4, 2), (6, 3), (6, 6)]), draw.choice([8, 5 if library == "2" else 16])
        queries, keys = draw.choice([(29, 29), (29, 29), (17, 31), (25, 18), (1, 30)])
        wholes = operands(mesh, [draw.choice([1, 2])], queries, keys, heads, width)
        attend = with_detached_lse(partial(module.flash_attn_func, **options_for(library, mesh, heads[0], draw)))
        dims = draw.choice([1, 1, 1, 0, 2]) if mesh.ndim == 1 else draw.choice([(0, 1), (1, 1), (2, 1)])
        with as_if_long() if draw.random() < 0.7 else nullcontext():
            lying = [draw.choice([dims, dims, None]), dims, dims]
            compare(mesh, attend, wholes, lying, [draw.choice(["ragged", "empty"])])


@pytest.mark.mesh(3)
@each_library
def test_random_packed_calls(mesh, library):
    draw, module = random.Random(library), LIBRARIES[library]()
    for _ in range(10):
        queries = [draw.choice([0, 1, 2, 3, 3, 20]) for _ in range(9)] + [2]
        keys = draw.choice([queries, [draw.choice([0, 1, 4, 20]) for _ in range(9)] + [25]])
        heads = draw.choice([(2, 1), (2, 2), (6, 3)])
        bounds = {"cu_seqlens_q": starts_of(queries), "cu_seqlens_k": starts_of(keys)}
        options = options_for(library, mesh, heads[0], draw) | {"max_seqlen_q": 25, "max_seqlen_k": 25}
        attend = with_detached_lse(partial(module.flash_attn_varlen_func, **bounds, **options))
        with as_if_long():
            wholes = operands(mesh, [], sum(queries), sum(keys), heads)
            compare(mesh, attend, wholes, [0] * 3, [draw.choice(["ragged", "empty"])])


@pytest.mark.mesh(2)
@pytest.mark.parametrize("heads", [1, 2])
def test_samples_that_were_flattened_into_the_tokens(mesh, heads):
    def attend(*tensors):
        q, k, v = (x.flatten(0, 1) for x in tensors)
        starts = starts_of([11] * 3)
        return flash.flash_attn_2().flash_attn_varlen_func(q, k, v, starts, starts, 11, 11).unflatten(0, (3, 11))

    out, parts = compare(mesh, attend, operands(mesh, [3], 11, 11, (heads, heads)), [1] * 3)
    assert out.placements == parts[0].placements


@pytest.mark.mesh(3)
def test_operands_that_are_packed_into_one_tensor(mesh):
    module, starts = flash.flash_attn_2(), starts_of([9, 14])
    q, kv, qkv = randn(mesh, 1, 23, 4, 8), randn(mesh, 1, 23, 2, 2, 8), randn(mesh, 1, 23, 3, 3, 8)

    def attend(q, kv, qkv):
        return (
            module.flash_attn_kvpacked_func(q, kv, causal=True),
            module.flash_attn_qkvpacked_func(qkv, window_size=(3, 3)),
            module.flash_attn_varlen_kvpacked_func(q[0], kv[0], starts, starts, 14, 14, causal=True),
            module.flash_attn_varlen_qkvpacked_func(qkv[0], starts, 14),
            flash.flash_attn_3().flash_attn_qkvpacked_func(qkv, causal=True),
            flash.flash_attn_3().flash_attn_qkvpacked_func(qkv.flatten(2, 3)[:, :, :8], num_heads_q=4),
        )

    compare(mesh, attend, [q, kv, qkv], [1] * 3)


@pytest.mark.mesh(3)
def test_the_ring_is_balanced_and_every_score_is_computed_once_by_the_kernel(mesh):
    parts = [split(x.detach(), mesh, 1, "chunk") for x in operands(mesh, [1], 768, 768, (1, 1))]
    flash.SCORES.clear()
    flash.flash_attn_2().flash_attn_func(*parts, causal=True)
    counts = on_all_ranks(sum(flash.SCORES))
    assert sum(counts) == 768 * 769 // 2 and max(counts) < 1.1 * sum(counts) / 3


@pytest.mark.mesh(2)
def test_heads_are_exchanged_for_one_call_of_the_kernel_and_a_short_window_sends_its_keys(mesh):
    attend = partial(flash.flash_attn_2().flash_attn_func, causal=True)
    parts = [split(x.detach(), mesh, 1, "chunk") for x in operands(mesh, [1], 256, 256, (4, 2))]
    flash.SCORES.clear()
    with shardwise.trace() as exchanged:
        attend(*parts)
    assert len(flash.SCORES) == 1 and len(exchanged.records) == 2
    with shardwise.trace() as windowed:
        attend(*parts, window_size=(15, 0))
    assert sum(record.bytes for record in windowed.records) <= 16 * 2 * 2 * 8 * 4


@pytest.mark.mesh(2)
def test_many_short_documents_take_few_calls(mesh):
    parts = [split(x.detach(), mesh, 0, "chunk") for x in operands(mesh, [], 303, 303)]
    starts = starts_of([3] * 101)
    flash.SCORES.clear()
    flash.flash_attn_2().flash_attn_varlen_func(*parts, starts, starts, 3, 3, causal=True)
    assert len(flash.SCORES) <= 4 and sum(on_all_ranks(sum(flash.SCORES))) == 2 * 6 * 101


@pytest.mark.mesh(2, timeout=600)
@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_serves_other_lengths_and_documents(mesh, heads, backend):
    module = flash.flash_attn_2()

    def attend(q, k, v, starts):
        packed = module.flash_attn_varlen_func(q[0], k[0], v[0], starts, starts + 0, 40, 40, causal=True, softcap=3.0)
        return module.flash_attn_func(q, k, v, causal=True) + packed

    (run, counter), graphs = compiled(attend, backend, dynamic=True), []
    for lengths in ([4, 3, 14], [20, 2, 9]):
        wholes = [*operands(mesh, [1], sum(lengths), sum(lengths), (2 * heads, heads)), starts_of(lengths)]
        compare(mesh, attend, wholes, [1, 1, 1, None], ["ragged"], run=run)
        graphs.append(counter.frame_count)
    assert graphs[0] == graphs[1]


@pytest.mark.mesh(2, timeout=600)
def test_sinks_in_a_compiled_ring_with_an_empty_piece(mesh):
    module = flash.hub_kernel()

    def attend(q, k, v, sinks):
        return module.flash_attn_func(q, k, v, causal=True, window_size=(6, 0), s_aux=sinks)[0]

    compare(
        mesh,
        attend,
        [*operands(mesh, [1], 19, 19), torch.randn(2)],
        [1, 1, 1, None],
        ["empty"],
        run=compiled(attend)[0],
    )


@pytest.mark.mesh(4)
def test_heads_are_exchanged_within_a_ring(mesh):
    attend = with_detached_lse(partial(flash.hub_kernel().flash_attn_func, causal=True, s_aux=torch.randn(4)))
    with as_if_long(), settings(ulysses_degree=2), shardwise.trace() as traced:
        compare(mesh, attend, operands(mesh, [1], 30, 30, (4, 2)), [1] * 3)
    assert "heads exchanged among 2 ranks, keys passed among 2 ranks" in traced.choices[0].method


@pytest.mark.mesh(2, 3)
def test_alibi_goes_by_heads(mesh):
    attend = partial(flash.flash_attn_2().flash_attn_func, causal=True, alibi_slopes=torch.rand(4))
    compare(mesh, attend, operands(mesh, [1], 13, 13, (4, 2)), [1] * 3)


@pytest.mark.mesh(2)
def test_dropout_is_gathered_and_draws_as_in_one_process(mesh):
    module, wholes = flash.flash_attn_2(), [x.detach() for x in operands(mesh, [1], 9, 9, (2, 2))]
    fwd = module.flash_attn_gpu.fwd

    def dropping(q, k, v, out, slopes, p, *rest):
        return fwd(q, k, v * (torch.rand(v.shape) > p), out, slopes, 0.0, *rest)

    with patch.object(module.flash_attn_gpu, "fwd", dropping), pytest.warns(GatherWarning, match="its dropout"):
        check(seeded(partial(module.flash_attn_func, dropout_p=0.5)), wholes, [split(x, mesh, 1) for x in wholes])


@pytest.mark.mesh(2)
def test_flash_attention_4_goes_by_heads(mesh, tmp_path):
    """Its Python needs CUDA's own packages, so this has only its signature."""
    package = tmp_path / str(mesh.get_rank()) / "_flash_attn4_cuda_0123abc"
    package.mkdir(parents=True)
    (package / "interface.py").write_text(
        "from tests.kernels.flash import hub_kernel\n"
        "def flash_attn_func(q, k, v, softmax_scale=None, causal=False, window_size=(None, None),\n"
        "                    learnable_sink=None, softcap=0.0, pack_gqa=None):\n"
        "    return hub_kernel().flash_attn_func(q, k, v, softmax_scale, causal, s_aux=learnable_sink)\n"
    )
    with patch.object(sys, "path", [*sys.path, str(package.parent)]):
        attend = import_module("_flash_attn4_cuda_0123abc.interface").flash_attn_func
    attend = with_detached_lse(partial(attend, causal=True, learnable_sink=torch.randn(4)))
    compare(mesh, attend, operands(mesh, [1], 9, 9, (4, 2)), [1] * 3)


@pytest.mark.mesh(2)
def test_a_split_cache_gets_its_new_keys(mesh):
    def step(q, k_cache, v_cache, k, v):
        return flash.flash_attn_2().flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=7, causal=True)

    wholes = [x.detach() for x in (*operands(mesh, [1], 2, 12, (4, 2)), *operands(mesh, [1], 2, 2, (4, 2))[1:])]
    with pytest.warns(GatherWarning):
        check(step, wholes, [wholes[0], *(split(x, mesh, 1) for x in wholes[1:3]), *wholes[3:]], **CLOSE)


@pytest.mark.mesh(2)
def test_a_library_whose_inner_functions_have_changed_is_gathered(mesh):
    module, wholes = flash.flash_attn_3(), operands(mesh, [1], 9, 9)
    backward = module._flash_attn_backward
    changed = patch.object(module, "_flash_attn_backward", lambda *args, novel=None: backward(*args))
    with changed, pytest.warns(GatherWarning, match="flash_attn_func"):
        check(module.flash_attn_func, wholes, [split(x, mesh, 1) for x in wholes], **CLOSE)
