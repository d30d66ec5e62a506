"""Norms over split dims."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import shardwise
from shardwise.testing._thresholds import thresholds
from tests.compare import KINDS, check, split
from tests.helpers.counting import Kernels, among_fake_ranks
from tests.helpers.cuda_norms import norms_as_on_cuda
from tests.helpers.saved import saved_bytes
from tests.traffic import on_all_ranks, traffic

SHAPE = (3, 6, 7, 5)
NORMS = {
    "batch": lambda: nn.BatchNorm2d(6),
    "batch_cumulative": lambda: nn.BatchNorm2d(6, momentum=None, affine=False),
    "group": lambda: nn.GroupNorm(3, 6),
    "instance": lambda: nn.InstanceNorm2d(6, affine=True, track_running_stats=True),
    "layer": lambda: nn.LayerNorm(SHAPE[2:]),
    "layer_bare": lambda: nn.LayerNorm(SHAPE[1:], elementwise_affine=False),
    "rms": lambda: nn.RMSNorm(SHAPE[1:]),
}


def built(name, dtype=torch.float32):
    norm = NORMS[name]().to(dtype)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    return norm


def with_buffers(norm, x):
    return [norm(x), *(buffer.clone() for buffer in norm.buffers())]


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize("name", NORMS)
def test_values_gradients_and_running_statistics(mesh, name):
    for dtype, tolerance in ((torch.float32, 1e-4), (torch.float64, 1e-10)):
        whole = torch.randn(SHAPE, dtype=dtype, requires_grad=True)
        for dims, kind in zip([(0, 2), (1, 3), (2, 3), (3, 0), (2, 1), (2, 2)], KINDS * 2):
            part = split(whole, mesh, dims[: mesh.ndim], kind)
            with shardwise.no_gather():
                check(with_buffers, [whole], [part], built(name, dtype), atol=tolerance, rtol=tolerance)


@pytest.mark.mesh(3)
@pytest.mark.parametrize("name", ["batch", "batch_cumulative", "group", "instance", "layer_bare", "layer", "rms"])
def test_long_rows(mesh, name):
    """These take kernels that reduce a row in one pass."""
    shape = (*SHAPE[:-1], 40)
    wide = {
        "layer_bare": nn.LayerNorm(shape[1:], elementwise_affine=False),
        "layer": nn.LayerNorm(shape[2:]),
        "rms": nn.RMSNorm(shape[1:], elementwise_affine=False),
    }
    norm = wide.get(name) or built(name)
    for dim, kind in ((2, "ragged"), (2, "empty"), (0, "ragged")):
        whole = torch.randn(shape, dtype=torch.float64, requires_grad=True)
        check(with_buffers, [whole], [split(whole, mesh, dim, kind)], copy.deepcopy(norm).double())

    whole, weights = (torch.randn(shape) + 1e3).requires_grad_(), torch.randn(shape)
    part, want = split(whole, mesh, 2), copy.deepcopy(norm).double()(whole.double())
    got = norm(part).full_tensor()
    assert_close(got.double(), want, atol=1e-3, rtol=1e-3)
    slopes = [torch.autograd.grad((y * weights).sum(), x)[0] for y, x in ((got, part), (want, whole))]
    assert_close(slopes[0].full_tensor(), slopes[1], atol=1e-3, rtol=1e-3)


@pytest.mark.mesh(3)
@pytest.mark.parametrize("name", NORMS)
def test_second_derivatives(mesh, name):
    def slope(norm, x):
        return torch.autograd.grad(norm(x).sin().sum(), x, create_graph=True)[0]

    whole = torch.randn(SHAPE, dtype=torch.float64, requires_grad=True)
    check(slope, [whole], [split(whole, mesh, 2, "empty")], built(name, torch.float64))


@pytest.mark.mesh(2)
@pytest.mark.parametrize("name", ["batch", "group", "instance", "layer"])
def test_a_large_mean_and_half_precision(mesh, name):
    for whole, tolerance in ((torch.randn(SHAPE) + 1e4, 5e-3), ((torch.randn(SHAPE) * 300).half(), 5e-3)):
        norm = built(name, whole.dtype)
        want = copy.deepcopy(norm).double()(whole.double())
        got = norm(split(whole, mesh, 2)).full_tensor()
        assert got.dtype is whole.dtype
        assert_close(got.double(), want, atol=tolerance, rtol=tolerance)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("name", ["batch", "group", "instance", "layer", "rms"])
def test_one_exchange_and_no_extra_copy(mesh, name):
    norm, whole = built(name), torch.randn(SHAPE, requires_grad=True)
    with saved_bytes(norm.parameters()) as saved, traffic() as seen:
        y = norm(split(whole, mesh, 2))
    assert y.requires_grad and seen.count == 1
    assert sum(on_all_ranks(saved.bytes)) < 1.2 * whole.nbytes


@pytest.mark.mesh(2, timeout=300)
@pytest.mark.parametrize("kind", ["ragged", pytest.param("empty", marks=pytest.mark.slow)])
def test_compiled(mesh, kind):
    net = nn.Sequential(*map(built, ["instance", "layer", "group", "batch"]))
    whole = torch.randn(SHAPE, requires_grad=True)
    run = torch.compile(with_buffers, backend="aot_eager", fullgraph=True)
    check(with_buffers, [whole], [split(whole, mesh, 2, kind)], net, run, atol=2e-3, rtol=1e-3)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("batch", [1, 2])
def test_large_pieces_with_an_offset_and_a_constant_channel(mesh, batch):
    whole = torch.randn(batch, 4, 150, 64, dtype=torch.float64) + 50
    whole[:, 0] = 3
    for norm in (nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.LayerNorm([150, 64])):
        whole.requires_grad_()
        check(
            lambda norm, x: norm(x),
            [whole],
            [split(whole, mesh, 2, "chunk")],
            module=norm.double(),
            atol=1e-8,
            rtol=1e-7,
        )


@pytest.mark.mesh(2)
def test_a_weight_that_is_computed_from_the_input_has_a_differentiable_gradient(mesh):
    def gradient(leaf):
        x = leaf * 1
        y = torch.nn.functional.layer_norm(x, (6,), x.tanh().mean(0))
        return torch.autograd.grad(y.sin().sum(), leaf, create_graph=True)

    whole = torch.randn(3, 6, dtype=torch.float64, requires_grad=True)
    check(gradient, [whole], [split(whole, mesh, 1, "ragged")])


@pytest.mark.mesh(2)
@pytest.mark.parametrize("name", ["batch", "group", "instance", "layer", "rms"])
def test_a_selective_checkpoint_that_would_keep_the_norms_results(mesh, name):
    def region(norm, x):
        return norm(x).sin()

    kept = [torch.ops.aten.native_batch_norm.default, torch.ops.aten.native_group_norm.default]
    run = partial(
        checkpoint, region, use_reentrant=False, context_fn=partial(create_selective_checkpoint_contexts, kept)
    )
    whole = torch.randn(SHAPE, dtype=torch.float64, requires_grad=True)
    with thresholds(VECTORISED_FROM=1):
        check(region, [whole], [split(whole, mesh, 2, "chunk")], built(name, torch.float64), run)


DEVICES = {"cpu": nullcontext, "cuda": norms_as_on_cuda}
PRECISIONS = [(torch.float32,) * 2, (torch.bfloat16,) * 2, (torch.bfloat16, torch.float32), (torch.float16,) * 2]
"""The dtypes of the input and of the weights. The third pair is what autocast leaves."""


def layers_for(shape):
    """The first weight of each is zero, as in a residual block that starts as the identity."""
    channels, ndim = shape[1], len(shape) - 2
    batch, instance = (getattr(nn, f"{name}Norm{ndim}d") for name in ("Batch", "Instance"))
    layers = [batch(channels), instance(channels, affine=True), nn.GroupNorm(2, channels), nn.LayerNorm(shape[2:])]
    layers += [nn.GroupNorm(1, channels, affine=False), nn.RMSNorm(shape[2:], 1e-5)]
    for parameter in (p for layer in layers for p in layer.parameters()):
        nn.init.normal_(parameter).data.view(-1)[0] = 0
    return layers


def channels_last(x):
    if x.ndim == 3:
        return x.mT.contiguous().mT
    return x.contiguous(memory_format=torch.channels_last if x.ndim == 4 else torch.channels_last_3d)


def moved_channels(x):
    """The same, but for the stride of a single sample, by which torch's kernels take it for contiguous."""
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def outcome(layer, x, upstream):
    layer, x = copy.deepcopy(layer), x.detach().requires_grad_()
    y = layer(x)
    gradients = torch.autograd.grad(y, [x, *layer.parameters()], upstream)
    return [shardwise.full(t).detach() for t in (y, *gradients, *layer.buffers())]


def assert_within_roundings(layer, whole, upstream, mesh, kind, order, roundings):
    """Each result is within so many roundings of the exact one, in the L2 norm."""
    exact = outcome(copy.deepcopy(layer).double(), whole.double(), upstream.double())
    found = outcome(layer, order(split(whole, mesh, 2, kind)), order(split(upstream, mesh, 2, kind)))
    assert found[0].dtype is whole.dtype
    for i, (got, want) in enumerate(zip(found, exact, strict=True)):
        error = (got.double() - want).norm() / want.double().norm()
        assert error <= roundings * torch.finfo(whole.dtype).eps / 2, (layer, whole.dtype, order, kind, i)


@pytest.mark.mesh(3)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("shape", "large"), [((2, 4, 40), True), ((1, 4, 9, 5), False), ((3, 4, 9, 5), True), ((2, 4, 7, 3, 2), False)]
)
def test_each_kernel_in_each_precision_and_memory_format(mesh, device, shape, large):
    """The gradient has a mean and follows the input, so the parts of the input's gradient partly cancel."""
    sizes = {"VECTORISED_FROM": 1, "GATHERING_RANKS": 2} if large else {"VECTORISED_FROM": 999}
    x = torch.randn(shape) + torch.randn(*shape[:2], *[1] * (len(shape) - 2))
    upstream = torch.randn(shape) + x / 2 + 0.5
    with DEVICES[device](), thresholds(**sizes), shardwise.no_gather():
        for dtype, of_weights in PRECISIONS:
            for order, kind in ((torch.clone, "chunk"), (channels_last, "chunk"), (moved_channels, "empty")):
                for layer in layers_for(shape)[: 6 if dtype is of_weights else 5]:
                    args = layer.to(of_weights), x.to(dtype), upstream.to(dtype), mesh, kind, order
                    assert_within_roundings(*args, roundings=12 if dtype is torch.float32 else 2.5)


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize("name", NORMS)
def test_the_kernels_of_cuda_beside_splits_of_other_dims(mesh, name):
    for dtype, tolerance in ((torch.float32, 1e-4), (torch.float64, 1e-10)):
        whole = torch.randn(SHAPE, dtype=dtype, requires_grad=True)
        for dims in ((0, 2), (1, 3), (2, 3)):
            part = split(whole, mesh, dims[: mesh.ndim], "chunk")
            with norms_as_on_cuda():
                check(with_buffers, [whole], [part], built(name, dtype), atol=tolerance, rtol=tolerance)


@pytest.mark.mesh(3)
@pytest.mark.parametrize("device", DEVICES)
def test_a_large_mean_and_a_small_variance_cost_only_the_inputs_own_digits(mesh, device):
    shape = 2, 4, 25, 16
    x, upstream = torch.randn(shape) / 10 + 100, torch.randn(shape)
    with DEVICES[device]():
        for layer in layers_for(shape):
            for order, kind in ((torch.clone, "chunk"), (channels_last, "ragged"), (torch.clone, "empty")):
                assert_within_roundings(layer, x, upstream, mesh, kind, order, roundings=10 * 1000)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("device", DEVICES)
def test_float16_with_a_small_factor_and_a_scaled_loss(mesh, device):
    """The weight over the standard deviation is far below float16's range, and the gradient is not."""
    x, upstream = ((torch.randn(SHAPE) * 3000).half() for _ in range(2))
    for layer in layers_for(SHAPE)[1:3]:
        nn.init.constant_(layer.weight, 1e-3)
        with DEVICES[device]():
            assert_within_roundings(layer, x, upstream, mesh, "chunk", torch.clone, roundings=2.5)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("device", DEVICES)
def test_float16_with_a_gradient_whose_mean_cancels(mesh, device):
    """The gradient over the standard deviation is beyond float16's range until its mean is taken off."""
    x, upstream = (torch.randn(SHAPE) / 10).half(), (torch.randn(SHAPE) * 100 + 3e4).half()
    for layer in (nn.BatchNorm2d(6, affine=False), nn.GroupNorm(2, 6, affine=False), NORMS["layer_bare"]()):
        with DEVICES[device]():
            assert_within_roundings(layer, x, upstream, mesh, "chunk", torch.clone, roundings=2.5)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("device", DEVICES)
def test_a_piece_without_variance_and_no_eps(mesh, device):
    whole = torch.tensor([[[1.0, 1.0, 2.0, 4.0]] * 2], requires_grad=True)
    with DEVICES[device]():
        check(with_buffers, [whole], [split(whole, mesh, 2, "chunk")], nn.GroupNorm(1, 2, eps=0))


@pytest.mark.mesh(2)
@pytest.mark.parametrize("name", ["batch", "group", "instance"])
@pytest.mark.parametrize("of_input", [True, False])
def test_the_weights_gradients_come_with_the_norms_own_sum(mesh, name, of_input):
    norm, whole = shardwise.sync(built(name)), torch.randn(SHAPE, requires_grad=of_input)
    y = norm(split(whole, mesh, 2))
    with traffic() as seen:
        y.backward(y.detach())
    assert seen.count == 1
    check(with_buffers, [whole], [split(whole, mesh, 2)], norm, atol=1e-4, rtol=1e-4)


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize("name", ["batch", "group", "layer", "rms"])
def test_derivatives_of_the_weights_gradients_and_third_derivatives(mesh, name):
    """Torch's own batch norm and layer norm stop at the second."""

    def slopes(norm, x):
        found = [norm(x)]
        for _ in range(1 if name in ("batch", "layer") else 2):
            loss = sum(t.sin().sum() for t in found) / 10
            found = torch.autograd.grad(loss, [x, *norm.parameters()], create_graph=True)
        return found

    whole = torch.randn(SHAPE, dtype=torch.float64, requires_grad=True)
    for dims, kind in (((2, 0), "empty"), ((3, 1), "ragged")):
        parts = [split(whole, mesh, dims[: mesh.ndim], kind)]
        check(slopes, [whole], parts, shardwise.sync(built(name, torch.float64)))


class Largest(Kernels):
    """Notes the bytes of the largest result."""

    most = 0

    def __torch_dispatch__(self, *args, **kwargs):
        result = super().__torch_dispatch__(*args, **kwargs)
        found = result if isinstance(result, tuple) else [result]
        self.most = max([self.most, *(t.nbytes for t in found if type(t) is torch.Tensor and not t.is_meta)])
        return result


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("order", [torch.clone, channels_last])
@pytest.mark.parametrize(("dtype", "of_weights"), PRECISIONS)
def test_passes_over_the_piece_and_no_wider_temporary(device, order, dtype, of_weights):
    """Torch's own kernels make 8 passes, since they too read their operands for the sums and again after them."""
    shape = 2 if order is torch.clone else 1, 8, 256, 64
    on_cpu = {torch.float32: 11 if order is torch.clone else 10, torch.bfloat16: 10, torch.float16: 12}
    with among_fake_ranks(1, 2) as mesh, DEVICES[device]():
        x = order(shardwise.shard(torch.randn(shape).to(dtype), 2, mesh)).detach().requires_grad_()
        for layer in layers_for(shape)[:3]:
            upstream, size = layer.to(of_weights)(x).detach(), x.to_local().nbytes
            with Largest() as kernels:
                torch.autograd.grad(layer(x), [x, *layer.parameters()], upstream)
            copies = 4 * (upstream.is_contiguous() != x.is_contiguous())  # instance norm's result is contiguous
            assert kernels.most == size
            assert round(kernels.bytes / size) == (on_cpu[dtype] if device == "cpu" else 8) + copies, layer


@pytest.mark.parametrize(("name", "counts"), [("batch", (4, 4)), ("group", (5, 8))])
def test_the_number_of_kernels_on_cuda(name, counts):
    """Forward and backward, without the counter of batches, and without the addition that ends a sum on the CPU."""
    norm = built(name)
    with among_fake_ranks(1, 2) as mesh, norms_as_on_cuda():
        x = shardwise.shard(torch.randn(1, *SHAPE[1:]), 2, mesh).clone().requires_grad_()
        upstream = norm(x).detach()
        with Kernels() as forward:
            y = norm(x)
        with Kernels() as backward:
            torch.autograd.grad(y, [x, *norm.parameters()], upstream)
    assert tuple(kernels.count - kernels.names["add_"] for kernels in (forward, backward)) == counts
