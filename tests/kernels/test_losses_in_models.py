"""Whole language models with Liger's kernels or TRL's LM head, against one process."""

import copy
from importlib import import_module
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

import shardwise
from shardwise.testing._costs import measure
from tests.kernels.interpreter import interpreted

pytestmark = pytest.mark.cpu_only


def language_model(family="qwen3", vocabulary=40, **options):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"head_dim": 8, "num_hidden_layers": 1, "vocab_size": vocabulary, "use_cache": False}
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes, **options))


def batch(rows, length, prompt):
    tokens = torch.randint(40, (rows, length), generator=torch.Generator().manual_seed(0))
    return {"input_ids": tokens, "labels": tokens.masked_fill(torch.arange(length) < prompt, -100)}


def step(model, inputs, fields):
    output = model(**inputs)
    gradients = torch.autograd.grad(output.loss, list(model.parameters()))
    return [shardwise.full(output[name]) for name in fields], gradients


def assert_as_one_process(mesh, prepare, inputs, fields, compiled=False):
    want, model = step(prepare(), inputs, fields), shardwise.split(prepare(), 1, mesh)
    if compiled:
        model.compile(backend="aot_eager")
    with shardwise.no_gather():
        assert_close(step(model, inputs, fields), want, atol=1e-5, rtol=1e-4)


def with_trls_head(**options):
    model = language_model(**options)
    import_module("trl.trainer.utils").add_fused_lm_head(model, outputs=("log_probs", "entropy", "is_top1"))
    return model


@pytest.mark.mesh(2)
@pytest.mark.parametrize(
    ("as_on_a_gpu", "compiled"), [(False, False), (True, False), pytest.param(False, True, marks=pytest.mark.slow)]
)
def test_trls_head(mesh, as_on_a_gpu, compiled):
    """On a GPU, TRL picks the scored tokens by a mask. The first rank then has none."""
    utils, inputs = import_module("trl.trainer.utils"), {**batch(1, 12, 8), "fused_lm_head": True}
    with patch.object(utils, "_use_triton", lambda device: as_on_a_gpu):
        assert_as_one_process(mesh, with_trls_head, inputs, ["loss", "log_probs", "entropy", "is_top1"], compiled)


@pytest.mark.slow
@pytest.mark.mesh(2, timeout=300)
def test_trls_head_with_a_real_vocabulary_takes_half_the_memory_and_sends_only_gradients(mesh):
    inputs = {**batch(1, 512, 0), "fused_lm_head": True}
    plain, model = (with_trls_head(vocabulary=49152) for _ in range(2))
    shardwise.split(model, 1, mesh)
    whole, part = (measure(lambda run: run(**inputs).loss, [each], {})[0] for each in (plain, model))
    assert part.memory < 0.53 * whole.memory and not part.gathers
    assert part.sent < 1.1 * sum(p.nbytes for p in plain.parameters())


@pytest.mark.slow
@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize(
    ("family", "options", "compiled"),
    [
        ("qwen3", {}, False),
        ("llama", {}, True),
        ("gemma2", {"sliding_window": 4}, False),
        ("mixtral", {"num_local_experts": 4}, False),
    ],
)
def test_a_model_with_liger_applied(mesh, family, options, compiled):
    """This is the call that `use_liger_kernel=True` makes. It also changes the model's module, so that is restored."""
    modeling = import_module(f"transformers.models.{family}.modeling_{family}")
    plain = language_model(family, **options)
    with interpreted("liger_kernel.transformers.monkey_patch"), patch.dict(vars(modeling)):
        from liger_kernel.transformers.monkey_patch import _apply_liger_kernel_to_instance

        def with_liger():
            _apply_liger_kernel_to_instance(model := copy.deepcopy(plain))
            return model

        inputs = {**batch(2, 9, 6), "return_token_accuracy": True}
        assert_as_one_process(mesh, with_liger, inputs, ["loss", "token_accuracy"], compiled)
        assert_close(step(with_liger(), inputs, ["loss"])[0], step(plain, batch(2, 9, 6), ["loss"])[0])
