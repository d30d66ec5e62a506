"""What every layer owes its neighbours in a model: one process's dtypes and strides, and no memory held back."""

import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Partial
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import shardwise
from shardwise import ShardTensor
from shardwise._layout.strides import looks_channels_last
from shardwise.testing._thresholds import thresholds
from tests.compare import check, split
from tests.helpers.saved import saved_bytes


def layers(device):
    torch.manual_seed(0)
    modules = [
        nn.Conv2d(4, 4, 1),
        nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
        nn.ConvTranspose2d(4, 4, 3, 2),
        nn.MaxPool2d(3, 2, 1),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.AdaptiveAvgPool2d((1, 2)),
        nn.AdaptiveMaxPool2d(3),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.ReplicationPad2d((0, 0, 1, 1)),
        nn.ChannelShuffle(2),
        nn.GroupNorm(2, 4),
        nn.BatchNorm2d(4),
    ]
    return [*(module.to(device) for module in modules), partial(torch.roll, shifts=2, dims=2)]


@pytest.mark.mesh(3)
def test_channels_stay_last_where_they_do_in_one_process(mesh):
    def strides(layer, x):
        y = layer(x.contiguous(memory_format=torch.channels_last)[:, :4])
        return y, [step for step, size in zip(y.stride(), y.shape, strict=True) if size > 1]

    whole = torch.randn(2, 6, 9, 5, requires_grad=True)
    for layer in layers(whole.device):
        check(partial(strides, layer), [whole], [split(whole, mesh, 2, "empty")])


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 1, 4, 5), (2, 3, 1, 1), (1, 3, 4, 1), (2, 3, 2, 1, 4)])
def test_channels_last_is_judged_as_torch_does(shape):
    last = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    for x in (torch.empty(shape), torch.empty(shape, memory_format=last), torch.empty(shape).transpose(1, 2)):
        # This kernel lays its result out by that judgement.
        found = F.interpolate(x, scale_factor=2).stride()
        assert looks_channels_last(x.shape, x.stride()) == (found[-1] != 1) or x.shape[1] == 1


@pytest.mark.mesh(3)
def test_autocast_gives_the_dtypes_of_one_process(mesh):
    def with_cache(x):
        return torch.cat([torch.empty(0, dtype=x.dtype), x], 2)

    def largest(x):
        return x.scatter_reduce(2, torch.zeros_like(x, dtype=torch.int64), x, "amax")

    whole = torch.randn(2, 4, 9, 5, dtype=torch.bfloat16, requires_grad=True)
    x = split(whole, mesh, 2, "empty")
    volume = lambda x: F.adaptive_max_pool3d(x, 2)  # noqa: E731
    with torch.autocast(mesh.device_type, torch.bfloat16):
        for layer in (*layers(whole.device), lambda x: x + x, torch.clone, with_cache, largest, volume):
            got = layer(x)
            assert got.dtype is shardwise.full(got).dtype is layer(whole).dtype, layer
        assert ShardTensor.from_local(whole.detach(), mesh, [Partial()]).neg().placements == (Partial(),)
        assert F.max_pool2d(x.half(), 3).dtype is torch.float16
    assert (x + x).dtype is torch.bfloat16


@pytest.mark.mesh(3)
def test_a_checkpoint_frees_the_input(mesh):
    def region(layer, x):
        x = x * 2
        inputs.append(weakref.ref(x.detach().to_local().untyped_storage()))
        return layer(x) * 2

    x, inputs = split(torch.randn(2, 4, 9, 5, requires_grad=True), mesh, 2, "empty"), []
    for layer in layers(x.device):
        y = checkpoint(region, layer, x, use_reentrant=False)
        assert inputs[-1]() is None, layer
        y.relu_().sum().backward()


@pytest.mark.mesh(3)
def test_an_empty_piece_keeps_no_copy_of_the_weight(mesh):
    layer, whole = nn.Conv2d(64, 64, 1), torch.randn(1, 64, 3, 1, requires_grad=True)
    with saved_bytes(layer.parameters()) as saved:
        kept = layer(split(whole, mesh, 2, "empty"))
    assert kept.requires_grad and saved.bytes <= whole.nbytes
    check(lambda layer, x: layer(x), [whole], [split(whole, mesh, 2, "empty")], layer)


@pytest.mark.mesh(3)
def test_a_selective_checkpoint_gets_its_products_back_unchanged(mesh):
    def region(layer, x):
        x = layer(x)[:, :1]
        x = F.scaled_dot_product_attention(x, x, x[..., :2]).sin()  # no fused kernel takes these widths
        return (x.mT @ x).sin()

    def checkpointed(layer, x):
        products = [torch.ops.aten.convolution.default, torch.ops.aten.mm.default, torch.ops.aten.bmm.default]
        contexts = partial(create_selective_checkpoint_contexts, products)
        return checkpoint(region, layer, x, use_reentrant=False, context_fn=contexts)

    layer, whole = nn.Conv2d(2, 2, 3, padding=1).double(), torch.randn(1, 2, 9, 5).double().requires_grad_()
    with thresholds(COPY_BYTES=0, WEIGHT_COPIES=0):
        check(region, [whole], [split(whole, mesh, 2, "empty")], layer, run=checkpointed)


@pytest.mark.mesh(3)
def test_an_empty_batch_leaves_running_statistics_alone(mesh):
    whole = torch.randn(0, 4, 9, 5, requires_grad=True)
    check(lambda layer, x: (layer(x), *layer.buffers()), [whole], [split(whole, mesh, 2)], nn.BatchNorm2d(4))


@pytest.mark.mesh(3)
def test_recurrent_cells_train_on_a_split_batch(mesh):
    whole = torch.randn(7, 4, requires_grad=True)
    cells = {torch.nn.LSTMCell: lambda cell, x: cell(x, (x, x)), torch.nn.GRUCell: lambda cell, x: cell(x, x)}
    for kind, step in cells.items():
        with shardwise.no_gather():
            check(step, [whole], [split(whole, mesh, 0, "empty")], kind(4, 4))
