"""flash-linear-attention, mamba_ssm and causal-conv1d run split, with no gather, and give one process's results.

They share a module, since its ranks import the libraries anew.
"""

import functools
import importlib
import inspect
import sys
import warnings
from contextlib import contextmanager
from fnmatch import fnmatchcase
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

import shardwise
from shardwise._api.kernels.table import TABLE_ROWS
from shardwise.testing._thresholds import as_at_real_sizes, thresholds
from tests.compare import check, split
from tests.kernels.interpreted import libraries, own_ranks  # noqa: F401
from tests.kernels.libraries import FOLDER
from tests.large import warned

pytestmark = [pytest.mark.cpu_only, pytest.mark.usefixtures("own_ranks")]
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
CLOSE = {"atol": 2e-4, "rtol": 2e-4}
TOKENS = 11
DOCUMENTS = (0, 2, 3, 9, 11)


def rand(*shape):
    return torch.randn(shape, requires_grad=True)


def bounds():
    return torch.tensor(DOCUMENTS, dtype=torch.int32)


def seq_idx():
    return torch.repeat_interleave(bounds().diff())[None].int()


def tensors_of(result):
    if isinstance(result, tuple | list):
        return [x for item in result for x in tensors_of(item)]
    return [result] if isinstance(result, torch.Tensor) else []


def same_when_split(mesh, function, inputs, dims, module=None, kinds=("ragged", "empty"), backend=None):
    """`dims` has the dim to split in each of the first inputs. The others stay plain."""

    def flattened(*args):
        return tensors_of(function(*args))

    def without_gather(*args):
        with shardwise.no_gather():
            return (torch.compile(flattened, backend=backend) if backend else flattened)(*args)

    for kind in kinds:
        parts = [split(x, mesh, dim, kind) for x, dim in zip(inputs, dims)] + list(inputs[len(dims) :])
        result = check(flattened, inputs, parts, module, without_gather, **CLOSE)
    return result


def by(way):
    """Recurrences pass "states" wherever they can, or always exchange "heads"."""
    return thresholds(PASSING_FROM=0 if way == "states" else 2**40)


def with_random_weights(module):
    """Some weights start as zeros, which would hide the gradients behind them."""
    with torch.no_grad():
        for weight in module.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.1)
    return module


_DELTA = {"expand_v": 1, "head_dim": 16, "num_heads": 2}
FLA_LAYERS = {
    "GatedDeltaNet": {**_DELTA, "num_v_heads": 4, "conv_bias": True},
    "KimiDeltaAttention": _DELTA,
    "Comba": _DELTA,
    "GatedDeltaNet2": _DELTA,
    "DeltaNet": {"num_heads": 2},
    "GatedLinearAttention": {"num_heads": 2},
    "SimpleGatedLinearAttention": {"num_heads": 2},
    "MultiScaleRetention": {"num_heads": 2},
    "LinearAttention": {"num_heads": 2, "do_feature_map_norm": True},
    "GatedSlotAttention": {"num_heads": 2},
    "HGRNAttention": {},
    "HGRN2Attention": {"num_heads": 2, "expand_ratio": 16},
    "LightNetAttention": {"num_heads": 2, "expand_ratio": 16},
    "RWKV6Attention": {"num_heads": 2},
    "RWKV7Attention": {"head_dim": 16, "num_hidden_layers": 2},
}


def fla_layer(name):
    layers = libraries().fla.layers
    kind = getattr(layers, name, None) or importlib.import_module("fla.layers.simple_gla").SimpleGatedLinearAttention
    return with_random_weights(kind(hidden_size=32, layer_idx=0, **FLA_LAYERS[name]))


@pytest.mark.mesh(3, timeout=400)
@pytest.mark.parametrize(
    "name",
    ["GatedDeltaNet", "MultiScaleRetention", *map(slow, list(FLA_LAYERS)[1:7]), *map(slow, list(FLA_LAYERS)[8:])],
)
@pytest.mark.parametrize("way", ["states", slow("heads")])
def test_a_layer_of_fla(mesh, name, way):
    with by(way):
        same_when_split(mesh, lambda layer, x: layer(x), [rand(1, TOKENS, 32)], [1], fla_layer(name), ["empty"])


@pytest.mark.mesh(3, timeout=400)
@pytest.mark.parametrize(
    "name", ["MultiScaleRetention", slow("GatedDeltaNet"), slow("KimiDeltaAttention"), slow("RWKV7Attention")]
)
def test_a_layer_of_fla_on_packed_documents(mesh, name):
    def run(layer, x):
        return layer(x, cu_seqlens=bounds())

    same_when_split(mesh, run, [rand(1, TOKENS, 32)], [1], fla_layer(name), ["ragged"])


@pytest.mark.mesh(3, timeout=400)
@pytest.mark.parametrize(
    "name", ["GatedLinearAttention", slow("GatedDeltaNet"), slow("RWKV7Attention"), slow("GatedSlotAttention")]
)
def test_a_layer_of_fla_goes_on_from_its_cache(mesh, name):
    @torch.no_grad()
    def run(layer, prompt, more, token):
        cache = sys.modules["fla.models.cache_utils"].Cache()
        return [layer(x, past_key_values=cache, use_cache=True)[0] for x in (prompt, more, token)]

    inputs = [rand(1, 7, 32), rand(1, 2, 32), rand(1, 1, 32)]
    *_, last = same_when_split(mesh, run, inputs, [1, 1], fla_layer(name).eval(), ["ragged"])
    assert type(last) is torch.Tensor, "a decoding step has communicated"


@pytest.mark.mesh(3)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("states", [False, True])
def test_the_short_convolution_and_token_shift_of_fla(mesh, packed, states):
    modules, count = libraries().fla.modules, len(DOCUMENTS) - 1 if packed else 1
    shift = sys.modules["fla.modules.token_shift"].token_shift

    def run(conv, x, residual, cache=None, last=None):
        cu_seqlens = bounds() if packed else None
        convolved = conv(x, residual, cache=cache, output_final_state=states, cu_seqlens=cu_seqlens)
        return convolved, shift(x, cu_seqlens, last, states)

    inputs = [rand(1, TOKENS, 8), rand(1, TOKENS, 8), *[rand(count, 8, 4), rand(count, 8)] * states]
    conv = modules.ShortConvolution(8, 4, bias=True)
    same_when_split(mesh, run, inputs, [1, 1], conv, ["empty"])
    same_when_split(mesh, run, inputs, [1, 1, 0, 1] if packed else [1, 1], conv, ["ragged"])


@pytest.mark.mesh(3)
@pytest.mark.parametrize("states", [False, True])
def test_packed_convolutions_where_fla_does_not_count_empty_documents(mesh, states):
    """Releases such as 0.4 number the documents by their chunks, and an empty one has none."""
    conv, index = libraries().fla.modules.ShortConvolution(8, 4), sys.modules["fla.ops.utils.index"]
    numbered = index._segmented_arange

    def run(conv, x, cache=None):
        with patch.object(index, "_segmented_arange", lambda counts: numbered(counts[counts > 0])):
            return conv(x, cache=cache, cu_seqlens=bounds())

    inputs = [rand(1, TOKENS, 8), *[rand(len(DOCUMENTS) - 1, 8, 4)] * states]
    same_when_split(mesh, run, inputs, [1], conv, ["chunk"])


@pytest.mark.mesh(3)
@pytest.mark.parametrize("groups", [1, 2])
def test_the_states_of_gsa_have_a_head_for_each_group(mesh, groups):
    @torch.no_grad()
    def run(q, k, v, s):
        return tensors_of(libraries().fla.ops.chunk_gsa(q, k, v, s, F.logsigmoid(s), output_final_state=True))

    inputs = [torch.randn(1, 3, heads, 16) for heads in (4, groups, groups, groups)]
    with warned() as seen:
        check(run, inputs, [split(x, mesh, 1, "chunk") for x in inputs], **CLOSE)
    assert "Repeat k, v, s and g" in str(seen[0].message)


@pytest.mark.mesh(3)
@pytest.mark.parametrize("shape", [(4, 1, 8), (1, 4, 8)])
def test_the_short_convolution_of_fla_takes_one_token_and_a_split_cache(mesh, shape):
    def run(conv, cache, x):
        with torch.no_grad():
            return conv.step(x, x, cache, output_final_state=True)

    inputs = [torch.randn(4, 8, 4), torch.randn(shape)]
    same_when_split(mesh, run, inputs, [0], libraries().fla.modules.ShortConvolution(8, 4))


@pytest.mark.mesh(3)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("offsets", [0, 3, "each"])
def test_the_rotary_embedding_of_fla(mesh, packed, offsets):
    rotary = libraries().fla.modules.RotaryEmbedding(8)
    offsets = torch.arange(len(DOCUMENTS) - 1 if packed else 2) * 2 if offsets == "each" else offsets

    def run(q, k):
        return rotary(q, k, offsets, bounds() if packed else None, max_seqlen=32)

    same_when_split(mesh, run, [rand(2 - packed, TOKENS, 1, 12), rand(2 - packed, TOKENS, 1, 8)], [1, 1])


@pytest.mark.mesh(3)
def test_the_norms_and_activations(mesh):
    modules, ssm = libraries().fla.modules, libraries().mamba_ssm.ops.triton
    acts, (kda, gdn) = modules.activations, (sys.modules[f"fla.ops.{op}.gate"] for op in ("kda", "gated_delta_rule"))

    def run(x, y, w, b, linear):
        return [
            modules.norm.layernorm.group_norm(x, w, b, y, prenorm=True, num_groups=2),
            modules.norm.layernorm.rms_norm_linear(x, w, None, linear, b),
            modules.norm.fused_norm_gate.layer_norm_gated(x, y, w, b),
            modules.norm.fused_norm_gate.rms_norm_swish_gate_linear(x, y, w, None, linear, b),
            modules.norm.layernorm_gated.rmsnorm_fn(x, w, None, y),
            ssm.layernorm_gated.layernorm_fn(x, w, b, y, group_size=4),
            ssm.layer_norm.rms_norm_fn(x, w, None, y, prenorm=True),
            ssm.layer_norm.layer_norm_fn(x, w, b, x1=y, weight1=b),
            modules.L2Norm()(x),
            *[f(x) for f in (acts.sigmoid, acts.logsigmoid, acts.swish, acts.ACT2FN["silu"])],
            *[f(x, y) for f in (acts.swiglu, acts.sigmoidglu)],
            *[f(x, y, linear, b) for f in (acts.swiglu_linear, acts.sigmoidglu_linear)],
            kda.fused_kda_gate(x.unflatten(-1, (2, 4)), w[:2], b),
            gdn.fused_gdn_gate(x, w, b),
        ]

    same_when_split(mesh, run, [rand(2, 4, 8), rand(2, 4, 8), rand(8), rand(8), rand(8, 8)], [1, 1], kinds=["empty"])


@pytest.mark.mesh(3)
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("use_l2warp", [False, True])
def test_the_losses_of_fla(mesh, reduction, use_l2warp):
    modules, target = libraries().fla.modules, torch.tensor([[-100, -100, 3, 0, -100, 8, 1, 1, 5]])

    def run(x, target, weight, bias):
        fused = modules.FusedLinearCrossEntropyLoss(reduction=reduction, use_l2warp=use_l2warp, l2_penalty_factor=0.5)
        logits = F.linear(x, weight).flatten(0, 1)
        rows = modules.fused_cross_entropy.cross_entropy_loss(logits, target.flatten(), inplace_backward=True)
        penalized = sys.modules["fla.modules.l2warp"].l2_warp(rows[0].sum(), F.linear(x, weight), 0.5)
        return fused(x, target, weight, bias), rows, penalized

    same_when_split(mesh, run, [rand(1, 9, 8), target, rand(9, 8), rand(9)], [1, 1])


@pytest.mark.slow
@pytest.mark.mesh(2, timeout=400)
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", ["GatedDeltaNet", "RetNet"])
def test_a_model_of_fla_trains_and_generates(mesh, name, padded):
    models = libraries().fla.models
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 24, **_DELTA}
    config = getattr(models, f"{name}Config")(**sizes, fuse_cross_entropy=False, fuse_linear_cross_entropy=True)
    model, ids = with_random_weights(getattr(models, f"{name}ForCausalLM")(config)), torch.randint(3, 24, (2, TOKENS))
    mask = {"attention_mask": (torch.arange(TOKENS) >= torch.tensor([[0], [3]])).long()} if padded else {}
    same_when_split(mesh, lambda model, ids: model(ids, labels=ids, **mask).loss, [ids], [1], model, ["ragged"])
    want = model.eval().generate(ids, max_new_tokens=3, **mask)
    with thresholds(**as_at_real_sizes(ids.numel())), shardwise.no_gather():
        got = shardwise.split(model, 1, mesh).generate(ids, max_new_tokens=3, **mask)
    assert torch.equal(got, want)


@pytest.mark.mesh(3)
@pytest.mark.parametrize(
    "given", ["", "seq_idx", "initial_states", "seq_idx initial_states", "initial_states final", "out"]
)
def test_causal_conv1d(mesh, given):
    convolve = libraries().causal_conv1d.causal_conv1d_fn

    def run(x, weight, bias, initial):
        out = torch.zeros(1, 3, 8).mT if given == "out" else None
        options = {"seq_idx": seq_idx(), "initial_states": initial.mT}
        options = {name: value for name, value in options.items() if name in given}
        final = {"return_final_states": "final" in given or given == "out", "final_states_out": out}
        return convolve(x.mT, weight, bias, activation="silu", **options, **final), out

    # With one token, a piece's strides no longer tell that its channels come last.
    kinds = ["ragged", "empty", lambda total, count: [*[1] * (count - 1), total - count + 1]]
    same_when_split(mesh, run, [rand(1, TOKENS, 8), rand(8, 4), rand(8), rand(1, 3, 8)], [1], kinds=kinds)


@contextmanager
def packages_on_the_cpu():
    """The models of Transformers that are first imported in here call the packages' kernels."""
    packages = libraries()
    from transformers.integrations import hub_kernels

    with patch.dict(hub_kernels._PACKAGE_SUPPORTED_DEVICES, dict.fromkeys(vars(packages), ("cpu",))):
        yield


@pytest.mark.mesh(3)
@pytest.mark.parametrize("packed", [False, True])
def test_the_convolution_of_transformers_on_the_package(mesh, packed):
    with packages_on_the_cpu():
        from transformers.models.lfm2.modeling_lfm2 import causal_conv1d_fn

    def run(x, weight):
        return causal_conv1d_fn(x.mT, weight, None, activation="silu", seq_idx=seq_idx() if packed else None)

    kinds = ["ragged", "empty", lambda total, count: [*[1] * (count - 1), total - count + 1]]
    same_when_split(mesh, run, [rand(1, TOKENS, 8), rand(8, 4)], [1], kinds=kinds)


_MAMBA2 = {"headdim": 16, "d_state": 16, "chunk_size": 16, "expand": 1}
MAMBAS = {
    "Mamba": ("Mamba", {"d_state": 4}),
    "Mamba, unfused": ("Mamba", {"d_state": 4, "use_fast_path": False}),
    "Mamba2": ("Mamba2", {**_MAMBA2, "ngroups": 2, "bias": True}),
    "Mamba2, unfused": ("Mamba2", {**_MAMBA2, "headdim": 4, "use_mem_eff_path": False}),
    "Mamba2, with an MLP": ("Mamba2", {**_MAMBA2, "expand": 2, "d_ssm": 32, "norm_before_gate": True}),
    "Mamba2, without a norm": ("Mamba2", {**_MAMBA2, "rmsnorm": False, "D_has_hdim": True}),
}


def mamba(name):
    kind, options = MAMBAS[name]
    return with_random_weights(getattr(libraries().mamba_ssm, kind)(32, layer_idx=0, **options))


@pytest.mark.mesh(3, timeout=400)
@pytest.mark.parametrize("name", [*list(MAMBAS)[:3], *map(slow, list(MAMBAS)[3:])])
@pytest.mark.parametrize("way", ["states", slow("heads")])
def test_a_layer_of_mamba_ssm(mesh, name, way):
    batch = 1 if "Mamba2" in name else 2
    with by(way):
        same_when_split(mesh, lambda layer, x: layer(x), [rand(batch, TOKENS, 32)], [1], mamba(name), ["empty"])


@pytest.mark.mesh(3, timeout=400)
@pytest.mark.parametrize("name", ["Mamba", slow("Mamba2")])
def test_a_fused_layer_saves_only_its_share_for_backward(mesh, name):
    def saved_bytes(x):
        sizes = {}

        def note(tensor):
            storage = getattr(tensor, "_local", tensor).untyped_storage()
            sizes[storage.data_ptr()] = storage.nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            layer(x)
        return sum(size for key, size in sizes.items() if key not in [w.data_ptr() for w in layer.parameters()])

    layer, x = mamba(name), rand(1, 48, 32)
    assert saved_bytes(split(x, mesh, 1, "chunk")) <= saved_bytes(x) / mesh.size()


@pytest.mark.mesh(3, timeout=400)
@pytest.mark.parametrize("name", ["Mamba2", slow("Mamba2, unfused")])
def test_mamba2_on_packed_documents(mesh, name):
    def run(layer, x, documents):
        return layer(x, seq_idx=documents)

    same_when_split(mesh, run, [rand(1, TOKENS, 32), seq_idx()], [1, 1], mamba(name), ["ragged"])


@pytest.mark.mesh(3, timeout=400)
@pytest.mark.parametrize("name", ["Mamba", slow("Mamba2, unfused")])
def test_mamba_decodes_from_its_states(mesh, name):
    @torch.no_grad()
    def run(layer, prompt, split_token, token):
        cache, found = libraries().mamba_ssm.utils.generation.InferenceParams(32, 2), []
        for x in (prompt, split_token, token):
            found.append(layer(x, inference_params=cache))
            cache.seqlen_offset += x.shape[1]
        return found, cache.key_value_memory_dict[0]

    inputs = [rand(2, 7, 32), rand(2, 1, 32), rand(2, 1, 32)]
    with warnings.catch_warnings():
        warnings.simplefilter("error", shardwise.GatherWarning)
        warnings.filterwarnings("ignore", ".*aten.copy_")  # the layer copies the prompt's last rows into its cache
        check(run, inputs, [split(inputs[0], mesh, 1), split(inputs[1], mesh, 0), inputs[2]], mamba(name), **CLOSE)


@pytest.mark.slow
@pytest.mark.mesh(2, timeout=400)
@pytest.mark.parametrize("way", ["states", "heads"])
@pytest.mark.parametrize("op", ["gated_delta_rule", "mamba2"])
def test_initial_and_final_states_have_gradients(mesh, op, way):
    def delta_rule(q, k, v, g, beta, state):
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return libraries().fla.ops.chunk_gated_delta_rule(q, k, v, F.logsigmoid(g), beta.sigmoid(), **options)

    def mamba2(C, B, x, dt, _, state):
        scan = libraries().mamba_ssm.ops.triton.ssd_combined.mamba_chunk_scan_combined
        return scan(x, dt, -torch.ones(2), B, C, 16, initial_states=state, dt_softplus=True, return_final_states=True)

    inputs = [rand(1, 5, heads, 16) for heads in (1, 1, 2)] + [rand(1, 5, 2), rand(1, 5, 2), rand(1, 2, 16, 16)]
    with by(way):
        same_when_split(mesh, mamba2 if op == "mamba2" else delta_rule, inputs, [1] * 5, kinds=["ragged"])


@pytest.mark.slow
@pytest.mark.mesh(2, timeout=400)
@pytest.mark.parametrize("op", ["fused_chunk_simple_gla", "chunk_simple_gla"])
@pytest.mark.parametrize("gate", ["g", "g_gamma"])
def test_states_are_passed_between_pieces_of_several_chunks(mesh, op, gate):
    def run(q, k, v, g, state):
        decay = {"g": F.logsigmoid(g + 4), "g_gamma": torch.tensor([-0.02])}[gate]
        options = {gate: decay, **({"state_v_first": True} if op == "chunk_simple_gla" else {})}
        return getattr(libraries().fla.ops, op)(q, k, v / 8, initial_state=state, output_final_state=True, **options)

    inputs = [*(rand(1, 150, 1, 16) for _ in "qkv"), rand(1, 150, 1), rand(1, 1, 16, 16)]
    with by("states"):
        same_when_split(mesh, run, inputs, [1] * 4, kinds=["chunk"])


@pytest.mark.slow
@pytest.mark.mesh((2, 2), timeout=400)
@pytest.mark.parametrize("way", ["states", "heads"])
@pytest.mark.parametrize("name", ["MultiScaleRetention", "Mamba", "Mamba2"])
def test_a_split_batch_beside_a_split_sequence(mesh, name, way):
    layer = mamba(name) if name in MAMBAS else fla_layer(name)
    with by(way):
        same_when_split(mesh, lambda layer, x: layer(x), [rand(2, 7, 32)], [(0, 1)], layer, ["chunk"])


@pytest.mark.slow
@pytest.mark.mesh(2, timeout=400)
@pytest.mark.parametrize("name", ["GatedLinearAttention", "Mamba"])
def test_a_compiled_layer(mesh, name):
    layer = mamba(name) if name in MAMBAS else fla_layer(name)
    same_when_split(mesh, lambda layer, x: layer(x), [rand(1, TOKENS, 32)], [1], layer, ["ragged"], "aot_eager")


_SMALL = {"vocab_size": 24, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
_SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2}
HYBRIDS = {
    "Qwen3_5": (
        "Qwen3_5TextConfig",
        {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
        | {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 2},
        "chunk_gated_delta_rule_fwd",
    ),
    "Bamba": (
        "BambaConfig",
        {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_expand": 1, "mamba_d_state": 16, "mamba_chunk_size": 16},
        "_mamba_chunk_scan_combined_fwd",
    ),
}


@pytest.mark.slow
@pytest.mark.mesh(2, timeout=600)
@pytest.mark.parametrize("name", HYBRIDS)
def test_a_hybrid_of_transformers_on_the_packages(mesh, name):
    config, options, kernel = HYBRIDS[name]
    with packages_on_the_cpu():
        import transformers

        model = getattr(transformers, f"{name}ForCausalLM")(getattr(transformers, config)(**_SMALL, **options))
    module = sys.modules["mamba_ssm.ops.triton.ssd_combined" if "mamba" in kernel else "fla.ops.gated_delta_rule.chunk"]
    ids = torch.randint(3, 24, (1, TOKENS))

    def loss(model, ids):
        return model(ids, labels=ids, use_cache=False).loss

    with patch.object(module, kernel, wraps=getattr(module, kernel)) as spy:
        same_when_split(mesh, loss, [ids], [1], model.train(), ["ragged"])
    assert spy.call_count >= 2, "the model has not called the package's kernel"
    want = model.eval().generate(ids, max_new_tokens=3)
    with shardwise.no_gather():
        got = shardwise.split(model, 1, mesh).generate(ids, max_new_tokens=3)
    assert torch.equal(got, want)


@pytest.mark.mesh(3)
def test_every_row_has_the_signature_of_the_installed_kernel(mesh):
    roots = tuple(vars(libraries()))
    modules = {name: vars(module) for name, module in list(sys.modules.items()) if name.startswith(roots)}
    rows = [(name, entry) for name, entry in TABLE_ROWS if name.startswith(("fla.", "*mamba_ssm", "*causal_conv1d"))]
    assert len(rows) > 60
    for name, entry in rows:
        pattern, attribute = name.split(":")
        matches = [found for key, found in modules.items() if fnmatchcase(key, pattern)]
        kernels = {found[attribute] for found in matches if attribute in found}
        assert len(kernels) == 1, f"{name} names {kernels}"
        function = inspect.unwrap(getattr(kernel := kernels.pop(), "forward", kernel))
        parameters, source = inspect.signature(function).parameters, inspect.getsource(function)
        in_kwargs = [word for word in entry.signature if f"'{word}'" in source.replace('"', "'")]
        assert set(entry.signature) <= {*parameters, *in_kwargs}, name
        required = {key for key, p in parameters.items() if p.default is p.empty} - {"ctx", "kwargs"}
        assert required <= set(entry.signature), name


@pytest.mark.mesh(3)
def test_a_hub_build_is_split_unless_its_signature_has_changed(mesh, tmp_path):
    libraries()
    source = (FOLDER / "causal_conv1d/causal_conv1d_interface.py").read_text()
    # This build has learned to look ahead, for which the halo lies on the wrong side.
    source += """
def causal_conv1d_fn(x, weight, bias=None, seq_idx=None, initial_states=None, return_final_states=False,
                     final_states_out=None, activation=None, *, ahead=0):
    return CausalConv1dFn.apply(F.pad(x[..., ahead:], (0, ahead)), weight, bias, None, None, False, None, activation)
"""
    name = f"_mamba_ssm_cuda_{mesh.get_rank()}a1b2c3"
    folder = tmp_path / name / "_causal_conv1d"
    folder.mkdir(parents=True)
    (folder / "causal_conv1d_interface.py").write_text(source)
    inputs = [rand(1, 8, TOKENS), rand(8, 4)]
    parts = [split(inputs[0], mesh, 2), inputs[1]]
    with patch.object(sys, "path", [*sys.path, str(tmp_path)]):
        convolve = importlib.import_module(f"{name}._causal_conv1d.causal_conv1d_interface").causal_conv1d_fn
    same_when_split(mesh, convolve, inputs, [2])
    with pytest.warns(shardwise.GatherWarning, match="signature differs in 'ahead'"):
        check(functools.partial(convolve, ahead=2), inputs, parts)
