"""`nn.SyncBatchNorm` on split inputs. Torch's layer refuses the CPU, so that one check is turned off."""

import copy
import pickle
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import shardwise
from gpu_check.parallel import sync_batch_norm_on_the_cpu
from shardwise import ShardError, ShardTensor, full
from shardwise._comm.groups import mesh_info_of
from shardwise._ops.norm.synced import count_plain_inputs_once
from tests.compare import KINDS, split
from tests.helpers.cuda_norms import norms_as_on_cuda


@contextmanager
def on_any_device():
    with sync_batch_norm_on_the_cpu(), shardwise.no_gather():
        yield


def layers(group=None, **options):
    torch.manual_seed(0)
    plain = nn.BatchNorm2d(3, **options).double()
    for weight in plain.parameters():
        nn.init.normal_(weight)
    return plain, nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain), group)


def compare(plain, layer, samples, own, place, replicas=None, run=None):
    """One process takes all `samples`, and this replica the slice `own`. `replicas` sum the weights' gradients."""
    whole, weights = samples.clone().requires_grad_(), torch.randn_like(samples)
    x = place(samples[own]).requires_grad_()
    want = plain(whole)
    with on_any_device():
        got = (run or layer)(x)
        grads = torch.autograd.grad((got * weights[own]).sum(), [x, *layer.parameters()])
    wanted = torch.autograd.grad((want * weights).sum(), [whole, *plain.parameters()])
    for grad in grads[1:] if replicas else ():
        dist.all_reduce(grad, group=replicas)
    assert not isinstance(x, ShardTensor) or got.piece_sizes() == x.piece_sizes()
    assert_close([full(got), full(grads[0]), *grads[1:]], [want[own], wanted[0][own], *wanted[1:]])
    assert_close(layer.state_dict(), plain.state_dict())


def images(*shape):
    return torch.randn(shape, dtype=torch.float64) * 3 + 5


@pytest.mark.mesh(2, 3)
@pytest.mark.parametrize("options", [{}, {"momentum": None, "affine": False}, {"track_running_stats": False}])
def test_one_replica(mesh, options):
    plain, layer = layers(**options)
    shardwise.sync(layer)
    for kind in KINDS:
        for dim, memory_format in ((2, torch.contiguous_format), (3, torch.channels_last), (1, torch.channels_last)):
            samples = images(2, 3, 5, 4).contiguous(memory_format=memory_format)
            compare(plain, layer, samples, slice(None), partial(split, mesh=mesh, dims=dim, kind=kind))


@pytest.mark.mesh(2)
@pytest.mark.parametrize("device", [nullcontext, norms_as_on_cuda])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_float32_weights_and_channels_last(mesh, device, dtype):
    for kind in ("chunk", "empty"):
        (plain, layer), samples = layers(), images(2, 3, 9, 8).to(dtype)
        whole, upstream = samples.double().requires_grad_(), torch.randn_like(samples)
        x = split(samples, mesh, 2, kind).contiguous(memory_format=torch.channels_last).requires_grad_()
        with device(), on_any_device():
            y = layer.float()(x)
            got = y, *torch.autograd.grad(y, [x, *layer.parameters()], upstream), layer.running_var
        exact = plain(whole)
        want = exact, *torch.autograd.grad(exact, [whole, *plain.parameters()], upstream.double()), plain.running_var
        assert (y.dtype, y.stride()) == (dtype, x.stride())
        for found, wanted in zip(got, want, strict=True):
            assert (full(found) - wanted).norm() <= max(torch.finfo(dtype).eps, 2e-6) * wanted.norm()


@pytest.mark.mesh((2, 2))
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("group", ["world", "replicas"])
def test_beside_data_parallel_replicas(mesh, axis, group):
    """The replicas have 1 and 2 samples. The last input is plain, as it is after global pooling."""
    space, replicas = mesh[mesh.mesh_dim_names[axis]], mesh.get_group(1 - axis)
    plain, layer = layers(replicas if group == "replicas" else None)
    count_plain_inputs_once(layer, mesh_info_of(space))
    own = slice(1, 3) if mesh.get_local_rank(1 - axis) else slice(0, 1)
    for kind in KINDS:
        compare(plain, layer, images(3, 3, 5, 2), own, partial(split, mesh=space, dims=2, kind=kind), replicas)
    compare(plain, layer, images(3, 3, 1, 1), own, torch.clone, replicas)


@pytest.mark.mesh(2)
def test_a_plain_input_counts_once_in_a_copy_of_the_model_too(mesh):
    plain, layer = layers()
    for _ in range(2):
        count_plain_inputs_once(layer, mesh_info_of(mesh))
    assert len(layer._forward_pre_hooks) == 1
    compare(plain, pickle.loads(pickle.dumps(copy.deepcopy(layer))), images(2, 3, 1, 1), slice(None), torch.clone)


@pytest.mark.mesh(2)
@pytest.mark.slow
def test_compiled(mesh):
    plain, layer = layers()
    count_plain_inputs_once(layer, mesh_info_of(mesh))
    run = torch.compile(lambda x: layer(x * 2 / 2), backend="aot_eager")
    for place in (lambda x: split(x, mesh, 2), torch.clone):
        compare(plain, layer, images(2, 3, 5, 4), slice(None), place, run=run)


@pytest.mark.mesh(2)
def test_counts_that_torch_cannot_hold_are_refused(mesh):
    def combine(rows, dtype):
        piece = torch.zeros(1, 1, 1).expand(1, 1, rows // 2)
        x = ShardTensor.from_local(piece, mesh, [Shard(2)], "chunk", (1, 1, rows))
        counts = torch.full([2], rows, dtype=torch.float64).to(dtype)
        statistics = torch.tensor([[1.0], [3.0]]), torch.ones(2, 1)
        return torch.batch_norm_gather_stats_with_counts(x, *statistics, None, None, 0.1, 0.0, counts)

    assert_close(combine(65504, torch.float16), (torch.tensor([2.0]), torch.tensor([0.5**0.5])))
    with pytest.raises(ShardError, match="only 65,504 values"):
        combine(65536, torch.float16)
    with on_any_device(), pytest.raises(ShardError, match="one value for each channel"):
        layers()[1](split(images(1, 3, 1, 1), mesh, 1))


@pytest.mark.mesh(2)
def test_a_second_derivative_is_refused_as_in_torch(mesh):
    x = split(images(2, 3, 5, 4), mesh, 2).requires_grad_()
    with on_any_device():
        (slope,) = torch.autograd.grad(layers()[1](x).sin().sum(), x, create_graph=True)
        with pytest.raises(ShardError, match="has no second one"):
            slope.square().sum().backward()


@pytest.mark.mesh(2)
def test_a_constant_channel_with_a_large_mean_gives_the_bias(mesh):
    layer = nn.SyncBatchNorm(3)
    with on_any_device():
        assert_close(full(layer(split(torch.full((2, 3, 4, 4), 2.0**20), mesh, 2, "chunk"))), torch.zeros(2, 3, 4, 4))
