"""Transformers' and diffusers' own ways to flash-attn, in split models."""

import copy
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

import shardwise
from shardwise.testing._thresholds import as_at_real_sizes, thresholds
from tests.kernels import flash
from tests.ops.attending import as_if_long, compare, randn

pytestmark = pytest.mark.cpu_only
HUB = "kernels-community/vllm-flash-attn3"
TOKENS = 26


@contextmanager
def available():
    """Transformers offers flash-attn on a GPU only, and would download a hub kernel."""
    from transformers import modeling_flash_attention_utils as utils
    from transformers.integrations import flash_attention, hub_kernels
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as MASKS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as FUNCTIONS

    flash.flash_attn_2(), flash.flash_attn_3()
    with ExitStack() as stack:
        stack.enter_context(patch.object(utils, "is_flash_attn_2_available", lambda: True))
        stack.enter_context(patch.object(utils, "_loaded_implementation", None))
        stack.enter_context(patch.object(hub_kernels, "load_and_register_attn_kernel", lambda *_: flash.hub_kernel()))
        stack.enter_context(patch.dict(FUNCTIONS._global_mapping, {HUB: flash_attention.flash_attention_forward}))
        stack.enter_context(patch.dict(MASKS._global_mapping, {HUB: MASKS["flash_attention_2"]}))
        yield


MODELS = {
    "llama": ("flash_attention_2", {}),
    "gemma2": ("flash_attention_3", {"sliding_window": 7, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 1}),
    "gpt_oss": (HUB, {"sliding_window": 7, "num_local_experts": 2, "num_experts_per_tok": 1}),
}


def built(name, key_heads, layers=2):
    from transformers import AutoConfig, AutoModelForCausalLM

    implementation, options = MODELS[name]
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 4, "num_key_value_heads": key_heads, "head_dim": 8}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = AutoConfig.for_model(name, **sizes, **heads, **tokens, **options, initializer_range=0.3)
    model = AutoModelForCausalLM.from_config(config)
    model.config._attn_implementation = implementation
    return model


def batches():
    ids, at = torch.randint(1, 50, (2, TOKENS)), torch.arange(TOKENS)
    positions, starts = torch.cat([at[:5], at[:3], at[:18]])[None], torch.tensor([0, 5, 8, TOKENS], dtype=torch.int32)
    lengths = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "max_length_q": 18, "max_length_k": 18}
    yield {"input_ids": ids}
    yield {"input_ids": ids, "attention_mask": torch.stack([at >= 4, (at < 11) & (at != 3)]).long()}
    yield {"input_ids": ids[:1], "attention_mask": (at >= 15).long()[None]}
    yield {"input_ids": ids[:1], "position_ids": positions}
    yield {"input_ids": ids[:1], "position_ids": positions, **lengths}


def gradients(model):
    found = {name: shardwise.full(p.grad) for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return found


@pytest.mark.mesh(2, timeout=600)
@pytest.mark.parametrize("key_heads", [1, 2])
@pytest.mark.parametrize("name", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in list(MODELS)[1:])])
def test_a_training_step_on_dense_padded_and_packed_batches(mesh, name, key_heads):
    with available(), as_if_long():
        reference = built(name, key_heads)
        model = shardwise.split(copy.deepcopy(reference), dim=1, device_mesh=mesh)
        for batch in batches():
            flash.SCORES.clear()
            expected = reference(**batch, labels=batch["input_ids"], use_cache=False)
            expected.loss.backward()
            scores = sum(flash.SCORES)
            flash.SCORES.clear()
            with shardwise.no_gather():
                found = model(**batch, labels=batch["input_ids"], use_cache=False)
                found.loss.backward()
            assert 0 < sum(flash.SCORES) < 0.8 * scores
            assert_close(shardwise.full(found.logits), expected.logits, atol=1e-4, rtol=1e-4)
            assert_close(gradients(model), gradients(reference), atol=1e-4, rtol=1e-4)


@pytest.mark.mesh(2, timeout=900)
@pytest.mark.parametrize("key_heads", [1, 2])
@pytest.mark.parametrize("how", ["compiled", "checkpointed"])
@pytest.mark.slow
def test_compiled_or_checkpointed_as_at_real_sizes(mesh, how, key_heads):
    with available(), thresholds(**as_at_real_sizes(TOKENS)):
        reference = built("llama", key_heads, layers=1)
        if how == "checkpointed":
            reference.gradient_checkpointing_enable()
        model = shardwise.split(copy.deepcopy(reference), dim=1, device_mesh=mesh)
        if how == "compiled":
            model.compile(backend="aot_eager")
        for batch in list(batches())[1::3]:
            with shardwise.no_gather():
                for each in (reference, model):
                    each(**batch, labels=batch["input_ids"], use_cache=False).loss.backward()
            assert_close(gradients(model), gradients(reference), atol=1e-4, rtol=1e-4)


@pytest.mark.mesh(2, timeout=600)
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in list(MODELS)[1:])])
def test_generate_leaves_the_cache_where_it_is(mesh, name, padded):
    ids, mask = torch.randint(1, 50, (2, 200)), torch.ones(2, 200, dtype=torch.long)
    mask[0, : 110 * padded] = 0
    options = {"attention_mask": mask, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with available():
        reference = built(name, 2).eval()
        model, sent = shardwise.split(copy.deepcopy(reference), dim=1, device_mesh=mesh), []
        for count in (1, 4):
            with shardwise.no_gather(), shardwise.trace() as traced:
                found = model.generate(ids, max_new_tokens=count, **options)
            sent.append(sum(record.bytes for record in traced.records if record.kind != "objects"))
        expected = reference.generate(ids, max_new_tokens=4, **options)
    assert_close([shardwise.full(x) for x in found.logits], list(expected.logits), atol=1e-4, rtol=1e-4)
    assert (sent[1] - sent[0]) / 3 < 100 * 2 * 8 * 4  # half the keys of one sample and layer


@contextmanager
def backends():
    from diffusers.models import attention_dispatch as dispatch

    two, three = flash.flash_attn_2(), flash.flash_attn_3()
    functions = {"flash_attn_func": two.flash_attn_func, "flash_attn_varlen_func": two.flash_attn_varlen_func}
    hub, names = dispatch._HUB_KERNELS_REGISTRY, dispatch.AttentionBackendName
    with (
        patch.multiple(dispatch, **functions, flash_attn_3_func=three.flash_attn_func),
        patch.object(hub[names.FLASH_HUB], "kernel_fn", two.flash_attn_func),
        patch.object(hub[names.FLASH_VARLEN_HUB], "kernel_fn", two.flash_attn_varlen_func),
        patch.object(hub[names._FLASH_3_VARLEN_HUB], "kernel_fn", three.flash_attn_varlen_func),
    ):
        yield dispatch.dispatch_attention_fn


@pytest.mark.mesh(2, timeout=600)
@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize("backend", ["flash", "flash_varlen", "flash_hub", "flash_varlen_hub", "_flash_3_varlen_hub"])
def test_the_backends_of_diffusers(mesh, backend, heads):
    wholes, padding = [randn(mesh, 2, 15, heads, 8) for _ in range(3)], torch.arange(15) < torch.tensor([[15], [9]])
    with backends() as dispatch:
        for mask in [None, padding] if "varlen" in backend else [None]:
            attend = partial(dispatch, attn_mask=mask, backend=backend)
            out, parts = compare(mesh, attend, wholes, [1] * 3, ["ragged"])
            assert out.placements == parts[0].placements


@pytest.mark.mesh(2, timeout=600)
def test_diffusers_op_round_flash_attn_3(mesh):
    """The op itself has a kernel for CUDA only, and no backward."""
    wholes = [randn(mesh, 2, 15, 1, 8).detach() for _ in range(3)]
    with backends() as dispatch:
        run = partial(dispatch, backend="_flash_3")
        compare(mesh, flash.flash_attn_3().flash_attn_func, wholes, [1] * 3, run=run)
