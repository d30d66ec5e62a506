"""Transformers' models with recurrent layers, after one line, against one process."""

import copy
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import shardwise
from benchmarks.hybrid_models import HYBRIDS, VOCABULARY, build
from shardwise import ShardTensor
from shardwise.testing._thresholds import thresholds
from tests.compare import split
from tests.helpers.traffic import traffic
from tests.large import warned

pytestmark = pytest.mark.cpu_only

ONE_OF_EACH_KIND = ["Qwen3_5", "Mamba2", "Jamba", "MiniMax", "RecurrentGemma", "Rwkv", "xLSTM"]
NAMES = [name if name in ONE_OF_EACH_KIND else pytest.param(name, marks=pytest.mark.slow) for name in HYBRIDS]
METHODS = {"heads": 2**40, "states": 0}


def by(method):
    return thresholds(PASSING_FROM=METHODS[method])


def small(name, **changes):
    """The states decay slowly, so that a rank's result depends on the pieces of all ranks before it."""
    model = build(name, **{"xLSTM": {"chunk_size": 4}, "MiniMax": {"block_size": 5}}.get(name, {}), **changes)
    for key, weight in model.named_parameters():
        if key.endswith("A_log"):
            weight.detach().uniform_(-4, -2)
    return model


def padded(length):
    tokens = torch.randint(3, VOCABULARY, (2, length))
    tokens[0, : length // 3] = 0
    return tokens


def step(model, tokens, **packing):
    loss = model(input_ids=tokens, labels=tokens, **packing or {"attention_mask": (tokens > 0).long()}).loss
    loss.backward()
    return {"loss": shardwise.full(loss.detach())} | {key: weight.grad for key, weight in model.named_parameters()}


def assert_same_step(found, want, tolerance=2e-4):
    floor = 1e-3 * max(x.norm() for x in want.values() if x is not None)
    for key, x in want.items():
        assert found[key] is x or (found[key] - x).norm() <= tolerance * max(x.norm(), floor), key


@pytest.mark.mesh(3)
@pytest.mark.parametrize("name", NAMES)
def test_a_step_gathers_nothing_and_its_collectives_do_not_grow(mesh, name):
    model, counts = small(name), []
    for length, kind in (16, "empty"), (16, "chunk"), (48, "chunk"):
        tokens, ours = padded(length), shardwise.split(copy.deepcopy(model), 1, mesh)
        with by("states"), warned() as warnings, traffic() as seen:
            found = step(ours, split(tokens, mesh, 1, kind))
        assert_same_step(found, step(copy.deepcopy(model), tokens))
        assert not warnings
        counts.append(seen.count)
    assert counts[2] <= counts[1]


@pytest.mark.mesh(2)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["Qwen3_5", "Mamba2"])
def test_checkpointing(mesh, name, method):
    model, tokens = small(name), padded(24)
    ours = copy.deepcopy(model)
    ours.gradient_checkpointing_enable()
    with by(method):
        found = step(shardwise.split(ours, 1, mesh), split(tokens, mesh, 1, "empty"))
    assert_same_step(found, step(model, tokens))


@pytest.mark.mesh(2)
@pytest.mark.parametrize("name", ["Qwen3_5", "Mamba2"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_rounds_about_as_in_one_process(mesh, name, autocast):
    model, tokens = small(name).to(torch.float32 if autocast else torch.bfloat16), padded(24)
    exact = step(copy.deepcopy(model).float(), tokens)
    for method in METHODS:
        with by(method), torch.autocast("cpu", enabled=autocast):
            found = step(shardwise.split(copy.deepcopy(model), 1, mesh), tokens)
            want = step(copy.deepcopy(model), tokens)
        for key, x in exact.items():
            assert (found[key] - x).norm() <= 4 * (want[key] - x).norm() + 0.02 * x.norm(), (method, key)


@pytest.mark.slow
@pytest.mark.mesh(2, timeout=600)
@pytest.mark.parametrize(("name", "method"), [("Qwen3_5Moe", "heads"), ("Mamba2", "states"), ("Mamba2", "heads")])
def test_a_compiled_model(mesh, name, method):
    model, tokens = small(name), padded(12)
    ours = shardwise.split(copy.deepcopy(model), 1, mesh)
    with by(method), warned() as warnings:
        found = step(torch.compile(ours, backend="aot_eager", fullgraph=True), tokens)
    assert_same_step({key.removeprefix("_orig_mod."): x for key, x in found.items()}, step(model, tokens))
    assert not warnings


@pytest.mark.mesh(2)
@pytest.mark.parametrize("name", NAMES)
def test_generate_decodes_from_a_split_prompt(mesh, name):
    model, tokens = small(name, use_cache=True, **({"mode": "inference"} if name == "xLSTM" else {})).eval(), padded(21)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    options |= {"input_ids": tokens, "attention_mask": (tokens > 0).long()}
    ours, want = shardwise.split(copy.deepcopy(model), 1, mesh), model.generate(**options)
    for method in METHODS:
        with by(method), thresholds(STEP_TOKENS=1), warned() as warnings, traffic() as seen:
            found = ours.generate(**options)
        assert torch.equal(found.sequences, want.sequences) and seen.count and not warnings
        assert_close(found.logits, want.logits, atol=2e-4, rtol=2e-4)


def kernelized_for_documents(model):
    """Swaps kernels in as `kernelize` does. They run Transformers' own function on each document, on plain tensors."""

    def swap(wrapper, split_dims, joined_dim):
        def kernel(_, *args, seq_idx=None, cu_seqlens=None, **kwargs):
            kwargs.pop("position_ids", None)
            bounds = seq_idx if cu_seqlens is None else cu_seqlens
            assert not any(isinstance(x, ShardTensor) for x in (*args, bounds, *kwargs.values()))
            cuts = (seq_idx[0].diff().nonzero()[:, 0] + 1 if cu_seqlens is None else cu_seqlens[1:-1]).tolist()
            named = {**dict(enumerate(args)), **kwargs}
            results = []
            for index in range(len(cuts) + 1):
                own = named | {key: named[key].tensor_split(cuts, dim)[index] for key, dim in split_dims.items()}
                results.append(type(wrapper)()(*[own.pop(i) for i in range(len(args))], **own))
            if isinstance(results[0], tuple):
                return torch.cat([result[0] for result in results], joined_dim), None
            return torch.cat(results, joined_dim)

        wrapper.forward = MethodType(kernel, wrapper)

    kinds = {
        "causal_conv1d_fn": ({0: 2}, 2),
        "chunk_gated_delta_rule": (dict.fromkeys([0, 1, 2, "g", "beta"], 1), 1),
        "mamba_chunk_scan_combined": (dict.fromkeys([0, 1, 3, 4], 1), 1),
    }
    for module in model.modules():
        for name, wrapper in getattr(module, "_kernel_funcs", {}).items():
            if name in kinds:
                swap(wrapper, *kinds[name])
            elif name == "mamba_split_conv1d_scan_combined":
                wrapper.forward = MethodType(lambda *args, **kwargs: None, wrapper)
    return model


@pytest.mark.mesh(3)
@pytest.mark.parametrize("name", ["Qwen3_5", "Bamba"])
def test_packed_documents_stay_apart_in_a_swapped_kernel(mesh, name):
    lengths, model, tokens = torch.tensor([7, 2, 12]), small(name), torch.randint(3, VOCABULARY, (1, 21))
    packing = {"cu_seq_lens_q": F.pad(lengths.cumsum(0), (1, 0)), "seq_idx": torch.repeat_interleave(lengths)[None]}
    packing["position_ids"] = torch.cat([torch.arange(n) for n in lengths])[None]
    ours = shardwise.split(kernelized_for_documents(copy.deepcopy(model)), 1, mesh)
    with by("states"), warned() as warnings:
        found = step(ours, tokens, **packing)
    assert_same_step(found, step(kernelized_for_documents(model), tokens, **packing))
    assert not warnings


@pytest.mark.mesh(3)
@pytest.mark.parametrize("lora", [False, True])
def test_experts_take_each_ranks_own_tokens(mesh, lora):
    model, tokens = small("Qwen3_5Moe", num_hidden_layers=1, layer_types=["linear_attention"]), padded(12)
    if lora:
        import peft

        config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    ours, sent = shardwise.split(copy.deepcopy(model), 1, mesh), []
    experts = next(module for module in ours.modules() if type(module).__name__.endswith("Experts"))
    experts.register_forward_pre_hook(lambda *_: sent.append(seen.count))
    experts.register_forward_hook(lambda *_: sent.append(seen.count))
    with traffic() as seen:
        found = step(ours, split(tokens, mesh, 1, "empty"))
    assert_same_step(found, step(model, tokens))
    assert lora or sent[0] == sent[1]
