"""A split module among other code: its copies, direct calls of its parts, and taking the split off."""

import copy
import functools
import io
import pickle
import pickletools
import warnings
from importlib import import_module

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import shardwise
from shardwise import ShardError, ShardTensor
from shardwise._tensor.deferred import Deferred
from tests.large import large_from, warned


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        self.blocks = nn.ModuleList([nn.Linear(4, 4)])
        self.scale = 1.0

    def forward(self, x):
        return self.blocks[0](self.encoder(x)) * self.scale

    def embed(self, x):
        x = self.encoder(x)
        return self.blocks[0](x)  # one cause, and so one warning


class Headed(nn.Module):
    def __init__(self):
        super().__init__()
        self.model, self.head = Net(), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.model(x))


def made(mesh, kind=Net):
    """A split model, a plain one with the same weights, and an input."""
    torch.manual_seed(0)
    plain = kind().to(mesh.device_type).eval()
    return shardwise.split(copy.deepcopy(plain), 0), plain, torch.randn(9, 4).to(mesh.device_type)


def assert_split(found, expected, **tolerance):
    assert type(found) is ShardTensor
    assert_close(found.full_tensor(), expected, **tolerance)


def pickled(model):
    return pickle.loads(pickle.dumps(model))


def replica_of(model):
    replica = model._replicate_for_data_parallel()
    replica._parameters = model._parameters
    return replica


@pytest.mark.mesh(2)
@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, pickled, replica_of])
def test_a_copy_runs_itself(mesh, copied):
    model, plain, x = made(mesh)
    other = copied(copied(model))
    other.scale = 3.0
    assert type(other) is Net
    assert_split(other(x), 3 * plain(x))
    assert_split(model(x), plain(x))


@pytest.mark.mesh(2)
def test_a_model_that_the_first_release_has_pickled_runs(mesh):
    """Its pickles hold this class by name, these five attributes, and a mark on each weight. They hold nothing else."""
    _, plain, x = made(mesh)
    released = copy.deepcopy(plain)
    entry = object.__new__(pickle.loads(b"cshardwise._api.split.wrapper\n_Entry\n."))
    vars(entry).update(method=released.forward, dim=0, device_mesh=None, names=["x"], takes_any=False)
    released.forward = entry
    for weight in released.parameters():
        weight._shardwise_bucketed = 1

    model = pickled(released)
    found, expected = model(x), plain(x)
    assert_split(found, expected)
    found.sum().backward()
    expected.sum().backward()
    assert_close([weight.grad for weight in model.parameters()], [weight.grad for weight in plain.parameters()])
    assert_split(shardwise.split(copy.deepcopy(model), 0)(x), expected)
    assert_close(shardwise.unsplit(model)(x), expected)


@pytest.mark.mesh(2)
def test_the_names_in_a_pickled_model_stay(mesh):
    """Users store these names with `torch.save(model)`, so none of them may move or be renamed."""
    model = shardwise.split(Net().to(mesh.device_type), 0, whole=["blocks.0"])
    shardwise.tile(model.encoder, 0)
    lines = [argument for op, argument, _ in pickletools.genops(pickle.dumps(model, protocol=2)) if op.name == "GLOBAL"]
    assert {line for line in lines if line.startswith("shardwise")} == {
        *(f"shardwise._api.split.copies {name}" for name in ("_created", "_reduce", "_replicate")),
        *(f"shardwise._api.split.models {name}" for name in ("_MethodSettings", "_rebind")),
        *(f"shardwise._api.split.parts {name}" for name in ("_DirectCallHooks", "_after_call")),
        "shardwise._api.split.whole_modules WholeForward",
        "shardwise._api.split.wrapper _Entry",
        "shardwise._api.tiling _in_tiles",
    }


@pytest.mark.slow
@pytest.mark.mesh(2)
def test_copies_of_a_model_that_accelerate_has_wrapped(mesh):
    model, plain, x = made(mesh)
    accelerator = import_module("accelerate").Accelerator(cpu=mesh.device_type == "cpu", mixed_precision="bf16")
    accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
    rounded = {"atol": 0.03, "rtol": 0}
    for other in (copy.deepcopy(model), pickled(model)):
        other.scale = 3.0
        assert_split(other(x), 3 * plain(x), **rounded)
        assert_close(shardwise.unsplit(other)(x), 3 * plain(x), **rounded)
    assert_split(torch.compile(model, backend="eager", fullgraph=True)(x), plain(x), **rounded)
    assert_split(accelerator.unwrap_model(model, keep_fp32_wrapper=False)(x), plain(x))


@pytest.mark.slow
@pytest.mark.mesh(2)
def test_the_split_outlasts_accelerates_hooks(mesh):
    from accelerate import hooks

    for is_split_first in (True, False):
        model, plain, x = made(mesh)
        model = hooks.add_hook_to_module(model if is_split_first else copy.deepcopy(plain), hooks.ModelHook())
        assert_split((model if is_split_first else shardwise.split(model, 0))(x), plain(x))
        other = shardwise.unsplit(copy.deepcopy(model))
        assert torch.equal(other(x), plain(x))
        assert_nothing_left(hooks.remove_hook_from_module(other))
        assert_split(hooks.remove_hook_from_module(model)(x), plain(x))


@pytest.mark.mesh(2)
def test_a_copy_of_a_compiled_model_runs_itself(mesh):
    _, plain, x = made(mesh)
    other = copy.deepcopy(shardwise.split(torch.compile(plain, backend="eager"), 0))
    other.scale = 3.0
    assert_split(other(x), 3 * plain(x))


@pytest.mark.mesh(3)
def test_the_backbone_is_split_too(mesh):
    model, plain, x = made(mesh, Headed)
    assert_split(model.model(x), plain.model(x))
    shardwise.split(model.model, 1)
    shardwise.split(model, 0)
    x = x.view(3, 3, 4)
    assert [model(x).placements[0].dim, model.model(x).placements[0].dim] == [0, 1]
    assert type(shardwise.split(plain, 0, methods=["forward"]).model(x)) is torch.Tensor


@pytest.mark.mesh(2)
@pytest.mark.parametrize("outside", [True, False])
def test_a_compiled_backbone_takes_its_inputs_as_the_model_gives_them(mesh, outside):
    class Scaled(Headed):
        def forward(self, x):
            table = self.model(self.head.weight * 2)
            return x @ table.T, table

    model, plain, x = made(mesh, Scaled)
    (model if outside else model.model).compile(backend="eager", fullgraph=True)
    for found, expected in zip(model(x), plain(x), strict=True):
        assert_close(shardwise.full(found), expected)
    assert type(found) is torch.Tensor


@pytest.mark.mesh(2)
def test_another_part_stays_plain_and_says_so(mesh):
    model, plain, x = made(mesh)
    for call in (
        lambda m: m.encoder(x),
        lambda m: m.blocks[0](input=x),
        lambda m: m.encoder[:1](x),
        lambda m: m.embed(x),
    ):
        with large_from(x.nbytes), warned() as seen:
            if dist.get_rank() == 0:
                assert torch.equal(call(model), call(plain))
        assert ["called directly" in str(w.message) and w.filename == __file__ for w in seen] == [True][
            dist.get_rank() :
        ]
        with large_from(x.nbytes), shardwise.no_gather(strict=True), pytest.raises(ShardError, match="called directly"):
            call(model)
    with shardwise.no_gather(strict=True):
        with large_from(x.nbytes + 1):
            model.encoder(x)
        with large_from(x.nbytes):
            model(x).sum().backward()
            assert_split(model.encoder(shardwise.shard(x, 0)), plain.encoder(x))
            assert_split(shardwise.split(model, 0, methods=["embed"]).embed(x), plain.embed(x))
            shardwise.split(model.encoder, 0)
            assert_split(model.encoder(x), plain.encoder(x))


@pytest.mark.mesh(2)
def test_no_hook_of_ours_runs_inside_the_model(mesh):
    model, _, x = made(mesh, Headed)
    hooks = []
    model.model.encoder[2].register_forward_pre_hook(lambda *_: hooks.extend(m._forward_hooks.copy() for m in parts))
    parts = list(model.modules())
    model(x)
    assert len(hooks) == len(parts) and not any(hooks) and model.head._forward_hooks


@pytest.mark.libraries
@pytest.mark.mesh(2)
def test_the_usual_entry_points_of_libraries(mesh):
    import peft
    import timm
    import transformers

    ids, image = torch.randint(3, 50, (1, 21)), torch.randn(1, 3, 32, 32)
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=2, **sizes))
    bert = transformers.BertForMaskedLM(transformers.BertConfig(num_attention_heads=2, **sizes))
    t5 = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    )

    def with_lora(model):
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))

    lora = with_lora(copy.deepcopy(llama))
    for plain, dim, call in (
        (llama, 1, lambda m: m.model(ids)[0]),
        (llama, 1, lambda m: with_lora(copy.deepcopy(m))(ids)[0]),
        (bert, {"input_ids": 1}, lambda m: m.base_model(ids)[0]),
        (t5, 1, lambda m: m.get_encoder()(input_ids=ids)[0]),
        (lora, 1, lambda m: m.get_base_model().model(ids)[0]),
        (lora, {"input_ids": 1}, lambda m: m.base_model(ids)[0]),
        (lora, 1, lambda m: copy.deepcopy(m).merge_and_unload()(ids)[0]),
        (timm.create_model("test_resnet"), 2, lambda m: m.forward_features(image)),
    ):
        model = shardwise.split(copy.deepcopy(plain.eval()), dim)
        assert_split(call(model), call(plain))
        assert_nothing_left(shardwise.unsplit(model))


def assert_nothing_left(model):
    assert b"shardwise" not in pickle.dumps(model)


@pytest.mark.oldest_torch
@pytest.mark.mesh(2)
def test_one_rank_takes_the_split_off_and_exports(mesh):
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            return x * weight

        @staticmethod
        def backward(ctx, grad):
            return grad, grad.sum(0)

    model, plain, x = made(mesh, Headed)
    for each in (model, plain):
        each.norm = nn.SyncBatchNorm(4)
    Doubled.apply(shardwise.split(model, 0)(x), model.head.bias).sum().backward()
    if dist.get_rank() == 0:
        assert shardwise.unsplit(model) is model
        assert_nothing_left(model)
        for ours, theirs in zip(model.modules(), plain.modules(), strict=True):
            assert vars(ours).keys() == vars(theirs).keys() and not (ours._forward_hooks or ours._forward_pre_hooks)
        assert not any(vars(weight) or weight._backward_hooks for weight in model.parameters())
        stored = io.BytesIO()
        torch.export.save(torch.export.export(model, (x,)), stored)
        stored.seek(0)
        runs = [model, pickled(model), torch.export.load(stored).module(), torch.fx.symbolic_trace(model)]
        if hasattr(torch.jit, "script"):
            with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
                runs += [torch.jit.script(model.model), torch.jit.trace(model.model, x)]
        for run, expected in zip(runs, [plain(x)] * 4 + [plain.model(x)] * 2, strict=False):
            assert_close(run(x), expected)
    assert_split(shardwise.split(model, 0)(x), plain(x))


class Remembering(Net):
    def forward(self, x):
        self.register_buffer("table", torch.arange(36.0, device=x.device).view(9, 4).cos())
        self.register_buffer("last", x * self.table)
        self.history = {"inputs": [x], "table": self.table.t() * 2}
        return super().forward(self.last)


@pytest.mark.mesh(3)
def test_what_the_model_has_kept_becomes_ordinary(mesh):
    model, plain, x = made(mesh, Remembering)
    with large_from(64):
        assert_split(model(x), plain(x))
    assert type(model.table) is type(model.history["table"]) is Deferred
    shardwise.unsplit(model)
    kept = [model.table, model.last, model.history["inputs"][0], model.history["table"]]
    assert {type(tensor) for tensor in kept} == {torch.Tensor}
    assert_close([model.state_dict(), model.history], [plain.state_dict(), plain.history])
    assert_nothing_left(model)


@pytest.mark.mesh(2)
def test_a_split_inside_somebodys_wrapper_is_taken_off(mesh):
    model, plain, x = made(mesh)
    inner = model.forward
    model.forward = functools.wraps(inner)(lambda x: inner(x) + 1)
    assert_split(model(x), plain(x) + 1)
    assert torch.equal(shardwise.unsplit(model)(x), plain(x) + 1)


@pytest.mark.mesh(2)
def test_unsplit_of_functions_and_of_what_it_cannot_take(mesh):
    def double(x):
        return 2 * x

    assert shardwise.unsplit(shardwise.split(double, 0)) is shardwise.unsplit(double) is double
    model = made(mesh)[0]
    model.table = nn.Parameter(shardwise.shard(torch.ones(4), 0))
    for given, message in (
        (torch.ones(2), "takes a module"),
        (torch.compile(shardwise.split(double, 0)), "Pass what shardwise.split returned"),
        (model, r"parameters \['table'\] are ShardTensors"),
    ):
        with pytest.raises(ShardError, match=message):
            shardwise.unsplit(given)


class Pipeline:
    def __init__(self):
        self.unet, self.text_encoder = Net(), Net()

    @property
    def components(self):
        return {"unet": self.unet, "text_encoder": self.text_encoder}

    def __call__(self, x):
        return self.unet(x).tolist()


@pytest.mark.mesh(2)
def test_unsplit_of_a_pipeline(mesh):
    pipeline, x = shardwise.split(Pipeline(), 0), torch.ones(9, 4)
    expected = pipeline(x)
    assert type(shardwise.unsplit(pipeline)) is Pipeline
    assert_nothing_left(pipeline)
    assert_close(pickled(pipeline)(x), expected, atol=1e-6, rtol=0)
