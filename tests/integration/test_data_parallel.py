"""DDP, FSDP2 and tensor parallelism beside a split input, each against one process over several steps."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import Replicate, Shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import ShardError, ShardTensor
from shardwise.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from tests.compare import split

SGD = partial(torch.optim.SGD, lr=0.3, momentum=0.5)


def convolutions():
    blocks = [nn.Sequential(nn.Conv1d(3, 3, 3, padding=1), nn.GroupNorm(1, 3), nn.Tanh()) for _ in range(2)]
    return nn.Sequential(*blocks, nn.Conv1d(3, 3, 1)).double()


def whole(x):
    return x.full_tensor() if hasattr(x, "placements") else x


def train(model, place, shape=(4, 3, 7), loss=lambda y: y.sin().mean(), make=SGD):
    """Each step adds up two batches and clips. SGD, unlike Adam, notices a gradient that is off by a factor."""
    optimizer = make(model.parameters())
    generator, norms = torch.Generator(torch.get_default_device()).manual_seed(1), []
    for kind in ("ragged", "empty", "last"):
        for _ in range(2):
            loss(model(place(torch.randn(shape, dtype=torch.float64, generator=generator), kind))).backward()
        norms.append(whole(nn.utils.clip_grad_norm_(model.parameters(), 0.5)))
        optimizer.step()
        optimizer.zero_grad()
    return norms, [whole(p.detach()) for p in model.parameters()]


def unsplit(x, kind):
    return x


def ddp(model, mesh):
    return DistributedDataParallel(model, process_group=mesh.get_group())


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def fsdp(model, mesh):
    for layer in model:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize("wrap", [ddp, fsdp])
@pytest.mark.parametrize("sync", ["never", "before", "after"])
def test_data_parallel_on_the_same_ranks_or_on_another_axis(mesh, wrap, sync):
    replicas, space = (mesh, mesh) if mesh.ndim == 1 else (mesh["x"], mesh["y"])
    model = convolutions()
    want = train(copy.deepcopy(model), unsplit)
    model = wrap(shardwise.sync(model, space) if sync == "before" else model, replicas)
    if sync == "after":
        shardwise.sync(model, space)

    def place(x, kind):
        return split(x if replicas is space else x.chunk(2)[replicas.get_local_rank()], space, 2, kind)

    with shardwise.no_gather():
        assert_close(train(model, place), want)


@pytest.mark.mesh((2, 2))
def test_fsdp_in_mixed_precision_with_checkpointed_layers_resumes_from_a_checkpoint(mesh, tmp_path):
    def build():
        model, policy = convolutions(), MixedPrecisionPolicy(torch.float32)
        plain = copy.deepcopy(model)
        for i, layer in enumerate(shardwise.sync(model)):
            model[i] = fully_shard(Recomputed(layer), mesh=mesh["x"], mp_policy=policy)
        return plain, fully_shard(model, mesh=mesh["x"], mp_policy=policy)

    def place(x, kind):
        return split(x.chunk(2)[mesh.get_local_rank("x")], mesh["y"], 2, kind)

    (plain, model), (_, resumed) = build(), build()
    assert_close(train(model, place), train(plain, unsplit), atol=1e-4, rtol=1e-4)
    dcp.save(model.state_dict(), checkpoint_id=tmp_path)
    dcp.load(resumed.state_dict(), checkpoint_id=tmp_path)
    assert_close(train(resumed, place), train(model, place), atol=0, rtol=0)


@pytest.mark.mesh((2, 2))
@pytest.mark.parametrize("wrap", [fsdp, lambda model, mesh: parallelize_module(model, mesh, {"*": ColwiseParallel()})])
def test_sync_makes_the_copies_of_split_parameters_equal(mesh, wrap):
    def build(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))

    for over in (None, mesh["y"]):
        model = shardwise.sync(wrap(build(mesh.get_local_rank("y")), mesh["x"]), over)
        assert_close([whole(p) for p in model.parameters()], list(build(0).parameters()), atol=0, rtol=0)


@pytest.mark.mesh(2)
def test_sync_of_an_unsharded_fsdp_model_does_not_delay_its_gradients(mesh):
    model = convolutions()
    want = train(copy.deepcopy(model), unsplit)
    layers = list(fsdp(model, mesh))
    for layer in layers:
        layer.unshard()
    shardwise.sync(model)
    for layer in layers:
        layer.reshard()
    assert_close(train(model, lambda x, kind: split(x, mesh, 2, kind)), want)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(4), nn.Linear(4, 12), nn.Linear(4, 4)
        self.up, self.down, self.head = nn.Linear(4, 5), nn.Linear(5, 4), nn.Linear(4, 5)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (-1, 6)).transpose(1, 2).chunk(3, -1)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return self.head(x + self.down(self.up(x).tanh()))


def plan(sequence=False):
    styles = {name: ColwiseParallel() for name in ("qkv", "up")} | {"head": ColwiseParallel(use_local_output=False)}
    if sequence:
        rows = RowwiseParallel(output_layouts=Shard(1))
        return styles | {"norm": SequenceParallel(), "out": rows, "down": rows}
    return styles | {"out": RowwiseParallel(), "down": RowwiseParallel()}


def over_classes(logits):
    labels = torch.arange(logits.shape[1]).remainder(5).expand(logits.shape[:2])
    return F.cross_entropy(logits.transpose(1, 2), labels, label_smoothing=0.1)


@pytest.mark.mesh((2, 2))
@pytest.mark.parametrize(("space", "tp", "sequence"), [("x", "y", False), ("y", "x", False), ("both", "y", True)])
def test_tensor_parallel_beside_a_split_input_with_a_loss_over_split_classes(mesh, space, tp, sequence):
    model = Block().double()
    want = train(copy.deepcopy(model), unsplit, (2, 5, 4), over_classes)
    parallelize_module(shardwise.sync(model), mesh[tp], plan(sequence))

    def place(x, kind):
        return split(x, mesh, (1, None), kind) if space == "both" else split(x, mesh[space], 1, kind)

    assert_close(train(model, place, (2, 5, 4), over_classes), want)
    logits = model(place(torch.randn(2, 5, 4).double(), "ragged"))
    assert logits.placements == ((Shard(1), Shard(2)) if tp == "y" else (Shard(2), Shard(1)))
    with shardwise.no_gather():
        over_classes(logits).backward()


@pytest.mark.mesh((2, 2))
def test_a_split_vocabulary_beside_split_tokens(mesh):
    model = nn.Sequential(nn.Embedding(5, 4), nn.Tanh(), nn.Linear(4, 5, bias=False)).double()
    model[2].weight = model[0].weight

    def tokens(x, kind):
        return x.abs().mul(3).long() % 5

    want = train(copy.deepcopy(model), tokens, (2, 5), over_classes)
    styles = {"0": RowwiseParallel(input_layouts=Replicate()), "2": ColwiseParallel()}
    parallelize_module(model, mesh["y"], styles)
    assert_close(train(model, lambda x, kind: split(tokens(x, kind), mesh["x"], 1, kind), (2, 5), over_classes), want)


@pytest.mark.slow
@pytest.mark.mesh((2, 2))
def test_tensor_parallel_beside_a_split_input_compiles(mesh):
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4)).double()
    want = train(copy.deepcopy(model), unsplit, (2, 9, 4))
    parallelize_module(model, mesh["y"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    model.compile(backend="aot_eager", fullgraph=True)
    assert_close(train(model, lambda x, kind: split(x, mesh["x"], 1, kind), (2, 9, 4)), want)


@pytest.mark.mesh((2, 2))
@pytest.mark.filterwarnings("ignore::shardwise.GatherWarning")
def test_data_parallel_beside_tensor_parallel(mesh):
    plain = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4)).double()
    want, replicas = train(copy.deepcopy(plain), unsplit, (4, 4)), mesh["x"]

    def parallel():
        return parallelize_module(copy.deepcopy(plain), mesh["y"], {"1": ColwiseParallel(), "3": RowwiseParallel()})

    def own_samples(x, kind):
        return x.chunk(2)[replicas.get_local_rank()]

    assert_close(train(ddp(parallel(), replicas), own_samples, (4, 4)), want)
    columns = parallelize_module(copy.deepcopy(plain), mesh["y"], {"1": ColwiseParallel(output_layouts=Replicate())})
    for model in (parallel(), columns):
        with pytest.raises(ShardError, match="ignored_params"):
            fully_shard(model, mesh=replicas)
        assert isinstance(model[1].weight, ShardTensor)
    model = parallel()
    fully_shard(model, mesh=replicas, ignored_params={p for p in model.parameters() if isinstance(p, ShardTensor)})
    with shardwise.no_gather():
        assert_close(train(model, lambda x, kind: split(x, replicas, 0, kind), (4, 4)), want)


@pytest.mark.mesh(3)
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=["loop", "foreach", "fused"])
def test_one_optimizer_and_one_clip_for_dtensors_and_split_parameters(mesh, options):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2), nn.Tanh(), nn.Linear(2, 4)).double()
    make = partial(torch.optim.AdamW, lr=0.1, **options)
    want = train(copy.deepcopy(model), unsplit, (5, 4), make=make)
    parallelize_module(model, mesh, {"1": ColwiseParallel(), "3": RowwiseParallel(output_layouts=Replicate())})
    fully_shard(model[0], mesh=mesh)
    assert {type(p).__name__ for p in model.parameters()} == {"DTensor", ShardTensor.__name__, "Parameter"}
    assert_close(train(model, unsplit, (5, 4), make=make), want)


class Stack(nn.Sequential):
    def twice(self, x):
        return self.forward(self.forward(x))


@pytest.mark.mesh((2, 2))
@pytest.mark.parametrize("method", ["__call__", "twice"])
def test_under_fsdp_each_modules_gradients_travel_in_one_bucket(mesh, method):
    model = nn.Sequential(*(Stack(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)) for _ in range(3))).double()
    plain, whole_x = copy.deepcopy(model), torch.randn(5, 3, dtype=torch.float64)
    shardwise.sync(model, mesh["y"])
    for block in model:
        register_fsdp_forward_method(fully_shard(block, mesh=mesh["x"]), "twice")

    def loss(blocks, x):
        for block in blocks:
            x = getattr(block, method)(x)
        return x.sin().sum()

    for _ in range(3):
        x = split(whole_x, mesh["y"], 0, "empty").requires_grad_()
        loss(model, x)  # a forward pass without a backward must not make the next one late
        with shardwise.trace() as traced:
            loss(model, x).backward()
        loss(plain, whole_x).backward()
        assert [record.kind for record in traced.records if record.backward] == ["bucket"] * 3
        assert_close([whole(p.grad) for p in model.parameters()], [p.grad for p in plain.parameters()])
