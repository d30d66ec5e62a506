"""What shardwise sends of the gradients of FSDP2's weights, and that the weights train as in one process."""

import copy
import gc
import weakref
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise._tensor.weight_grads import fsdp
from tests.compare import split

PASSES = 3


class Block(nn.Module):
    """`tied` is used twice and also plainly, `early` only if asked for, and the norm's gradients are complete."""

    def __init__(self):
        super().__init__()
        self.tied, self.early, self.frozen = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)
        self.norm = nn.BatchNorm1d(4, track_running_stats=False)

    def forward(self, x, early):
        x = self.tied(self.frozen(self.norm(self.tied(x))).tanh())
        return self.early(x) if early else x, self.tied.weight.mean().cos()


class Network(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.first, self.blocks, self.reentrant = nn.Linear(4, 4), nn.ModuleList([Block(), Block()]), reentrant

    def forward(self, x, early=True):
        x, penalties = self.first(x), 0
        for block in self.blocks:
            run = block if self.reentrant is None else partial(checkpoint, block, use_reentrant=self.reentrant)
            x, penalty = run(x, early)
            penalties = penalties + penalty
        return x.sin().mean() + penalties


def whole(x):
    return x.full_tensor() if hasattr(x, "placements") else x


def sharded(model, mesh, **options):
    for module in (*shardwise.sync(model).blocks, model):
        fully_shard(module, mesh=mesh, **options)
    return model


@contextmanager
def bucket_bytes():
    """Gives a list, to which it adds the bytes of the gradients that shardwise has summed."""
    found = []
    with shardwise.trace() as traced:
        yield found
    found.append(sum(record.bytes for record in traced.records if record.kind == "bucket"))


def train(model, plain, space, replicas=None, holds=True, dtype=torch.float64, scale=1.0, tolerance=1e-9):
    """Two optimizer steps of each model. Returns the bytes of gradients that each pass of the last one has sent."""
    count, own = (1, 0) if replicas is None else (replicas.size(), replicas.get_local_rank())
    optimizers = torch.optim.SGD(model.parameters(), 0.5), torch.optim.SGD(plain.parameters(), 0.5 * scale)
    start = nn.utils.parameters_to_vector(plain.parameters())
    for _ in range(2):
        sent = []
        for i, kind in enumerate(("ragged", "empty", "last")):
            samples = torch.randn(count, 7, 4, dtype=dtype)
            model.set_requires_gradient_sync(not holds or i == PASSES - 1)
            with bucket_bytes() as found:
                model(split(samples[own], space, 0, kind), early=i == 0).backward()
            sent += found
            (sum(plain(x, early=i == 0) for x in samples) / count).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    got, want = (torch.cat([whole(p.detach()).flatten() for p in one.parameters()]) for one in (model, plain))
    assert (got - want).norm() < tolerance * (want - start).norm()
    assert not fsdp._HELD and "grad" not in vars(nn.Parameter)
    return sent


def pair(dtype=torch.float64, **options):
    model = Network(**options).to(dtype)
    return model, copy.deepcopy(model)


@pytest.mark.mesh(3)
@pytest.mark.parametrize(("holds", "reentrant"), [(False, None), (True, None), (True, False), (False, True)])
def test_fsdp_on_the_ranks_of_the_split_sums_the_gradients_alone(mesh, holds, reentrant):
    model, plain = pair(reentrant=reentrant)
    assert train(sharded(model, mesh), plain, mesh, holds=holds) == [0] * PASSES


@pytest.mark.mesh((2, 2))
@pytest.mark.parametrize("over", ["all ranks", "hsdp", "hsdp, replicated along the split"])
def test_fsdp_on_a_mesh_that_contains_the_split_sums_the_gradients_alone(mesh, over):
    model, plain = pair()
    sharded(model, init_device_mesh(mesh.device_type, (4,)) if over == "all ranks" else mesh)
    space, replicas = (mesh["x"], mesh["y"]) if "replicated" in over else (mesh["y"], mesh["x"])
    for module in (model, *model.blocks):
        module.set_force_sum_reduction_for_comms(True)  # gloo has no sum with a factor
        module.set_gradient_divide_factor(8)
    assert train(model, plain, space, replicas, scale=0.5) == [0] * PASSES


@pytest.mark.mesh((2, 2))
@pytest.mark.parametrize(("mixed", "compiled"), [(False, False), (True, False), (False, True)])
def test_beside_fsdp_on_other_ranks_the_gradients_are_sent_when_it_reduces(mesh, mixed, compiled):
    model, plain = pair()
    policy = MixedPrecisionPolicy(torch.float32, torch.float64) if mixed else MixedPrecisionPolicy()
    for block in model.blocks if compiled else ():
        block.compile(backend="aot_eager")
    sharded(model, mesh["x"], mp_policy=policy)
    sent = train(model, plain, mesh["y"], mesh["x"], tolerance=1e-4 if mixed else 1e-9)
    assert sent == [0, 0, 5 * (16 + 4) * 8]


@pytest.mark.mesh(2)
def test_compiled_blocks_leave_their_sums_to_fsdp(mesh):
    model, plain = pair()
    for block in model.blocks:
        block.compile(backend="aot_eager")
    assert train(sharded(model, mesh), plain, mesh, holds=False) == [0] * PASSES


@pytest.mark.mesh(3)
@pytest.mark.parametrize("reduced", [torch.bfloat16, torch.float32])
def test_bfloat16_parts(mesh, reduced):
    model, plain = pair(torch.float32)
    sharded(model, mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduced))
    assert train(model, plain, mesh, dtype=torch.float32, tolerance=0.05) == [0] * PASSES


@pytest.mark.mesh(2)
@pytest.mark.parametrize("dtypes", [(torch.float16, torch.float32), (torch.float32, torch.float16)])
def test_a_part_near_the_end_of_float16_does_not_overflow(mesh, dtypes):
    model = shardwise.sync(nn.Linear(1, 1, bias=False))
    fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(*dtypes))
    model(shardwise.shard(torch.tensor([[40000.0], [0.0]]), dim=0, device_mesh=mesh)).sum().backward()
    assert whole(model.weight.grad).item() == 40000


@pytest.mark.mesh(2)
def test_ignored_weights_are_still_sent(mesh):
    model, plain = pair()
    sharded(model, mesh, ignored_params={model.first.weight})
    assert train(model, plain, mesh) == [16 * 8] * PASSES


def watch_weight(layer, seen):
    handles = []

    def register(layer, args):
        handles.append(handles or layer.weight.register_hook(lambda grad: seen.append(grad.clone())))

    layer.register_forward_pre_hook(register)


def watch_module(layer, seen):
    layer.register_full_backward_hook(lambda layer, *_: seen.append(layer.weight.grad.clone()))


@pytest.mark.mesh(2)
@pytest.mark.parametrize(
    ("watch", "when"),
    [(watch_weight, "on one rank"), (watch_weight, "later"), (watch_module, "on all ranks"), (watch_module, "later")],
)
def test_hooks_see_whole_gradients(mesh, watch, when):
    model, plain = pair()
    sharded(model, mesh).set_requires_gradient_sync(False)
    got, want, watches = [], [], when != "on one rank" or dist.get_rank() == 0
    for i in range(3):
        if i == ("later" in when) and watches:
            watch(model.blocks[1].early, got)
            watch(plain.blocks[1].early, want)
        x = torch.randn(7, 4, dtype=torch.float64)
        model.set_requires_gradient_sync(i == 2)
        model(split(x, mesh, 0)).backward()
        plain(x).backward()
    assert len(got) == (2 if "later" in when else 3 * watches)
    assert_close(got, want)
    assert_close([whole(p.grad) for p in model.parameters()], [p.grad for p in plain.parameters()])


@pytest.mark.mesh(2)
def test_one_rank_may_hook_every_weight_that_fsdp_reduces_together(mesh):
    model, got, want = shardwise.sync(nn.Linear(4, 4, bias=False)), [], []
    plain, x = copy.deepcopy(model), torch.randn(7, 4)
    fully_shard(model, mesh=mesh)
    if dist.get_rank() == 0:
        watch_weight(model, got)
        watch_weight(plain, want)
    model(split(x, mesh, 0)).sin().sum().backward()
    plain(x).sin().sum().backward()
    assert_close([whole(model.weight.grad), *got], [plain.weight.grad, *want])


@pytest.mark.mesh(2)
def test_the_program_finds_whole_gradients_in_unsharded_weights(mesh):
    model, plain = pair()
    sharded(model, mesh).set_requires_gradient_sync(False)
    model.set_reshard_after_backward(False)
    x = torch.randn(7, 4, dtype=torch.float64)
    for _ in range(2):
        model(split(x, mesh, 0)).backward()
        plain(x).backward()
        assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])
    got = torch.autograd.grad(model(split(x, mesh, 0)), model.first.weight)
    assert_close(got, torch.autograd.grad(plain(x), plain.first.weight))


@pytest.mark.mesh(2)
def test_a_model_that_is_dropped_while_it_accumulates_is_freed(mesh):
    model = sharded(Network(), mesh)
    model.set_requires_gradient_sync(False)
    model(split(torch.randn(7, 4), mesh, 0)).backward()
    alive = weakref.ref(model)
    del model
    for _ in range(2):
        gc.collect()
    assert alive() is None and not fsdp._HELD and "grad" not in vars(nn.Parameter)
