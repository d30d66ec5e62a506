"""Torch's modes, modules and optimizers, and the methods of Tensor that bypass the dispatcher."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import shardwise
from shardwise import ShardError, ShardTensor, full
from tests.compare import KINDS, check, split
from tests.traffic import traffic

MESHES = pytest.mark.mesh(2, 3, (2, 2))


def layouts(mesh):
    return [(d, kind) for d in ([0, 1] if mesh.ndim == 1 else [(0, 1), (1, 1)]) for kind in ("ragged", "empty")]


def randn(mesh, *shape):
    return torch.randn(shape, device=mesh.device_type)


@MESHES
def test_autocast_chooses_the_dtypes_of_one_process(mesh):
    def function(x, w):
        with torch.autocast(mesh.device_type, torch.bfloat16):
            h = F.linear(x, w, w[0])
            loss = F.cross_entropy(h, torch.arange(4, device=x.device))
            return h, h @ w, h.softmax(1), h.mean(1), (h + 1).prod(1), h.cumsum(1), torch.cat([h, x], 1), loss

    x, w = (randn(mesh, n, 6).mul(0.3).requires_grad_() for n in (4, 6))
    for dims, kind in layouts(mesh)[1:3]:
        with shardwise.no_gather():
            check(function, (x, w), (split(x, mesh, dims, kind), w), atol=0.06, rtol=0.05)


@MESHES
@pytest.mark.parametrize("mode", ["inference_mode", "no_grad"])
def test_modes_without_gradients(mesh, mode):
    def run(x, w):
        with getattr(torch, mode)():
            h = F.layer_norm(x @ w, (6,)).softmax(0)
            view = h.reshape(3, 8)
            view[1].zero_()
            h[:, 2:] += x[:, :4]
            x.view(8, 3)[2:5].mul_(2)
            results = h, view, x.t().contiguous(), x.to(torch.float64).var(1), x[x > 0]
            assert not any(t.requires_grad for t in results)
            return [full(t) for t in results], [t.is_inference() for t in (*results, x[1:])]

    x, w = randn(mesh, 4, 6), randn(mesh, 6, 6).requires_grad_()
    for dims, kind in layouts(mesh):
        assert_close(run(split(x, mesh, dims, kind), w), run(x.clone(), w))


@MESHES
def test_channels_last_survives(mesh):
    def function(x):
        x = x.contiguous(memory_format=torch.channels_last)
        results = x.relu(), x.clone(), x.double(), torch.cat([x, x], 2), x.flip(2), F.pad(x, (1, 1, 1, 1))
        results += (x - x.mean(2, True), torch.zeros_like(x))
        return [t.permute(0, 2, 3, 1).view(-1) for t in results]

    x = randn(mesh, 2, 3, 5, 4).requires_grad_()
    for dims in [1, 2, 3] if mesh.ndim == 1 else [(2, 3), (0, 2)]:
        for kind in ("ragged", "empty"):
            check(function, (x,), (split(x, mesh, dims, kind),))


def model(mesh, dims=None, kind=None):
    """A split parameter between two plain ones."""
    torch.manual_seed(1)
    table = randn(mesh, 4, 6)
    return nn.ParameterList([randn(mesh, 6), split(table, mesh, dims, kind) if kind else table, randn(mesh, 1)])


def backward(parameters):
    scale, table, shift = parameters
    (table * scale + shift).view(3, 8).sin().sum().backward()


@MESHES
def test_split_parameter_is_copied_converted_and_loaded(mesh):
    for dims, kind in layouts(mesh):
        ours, plain = model(mesh, dims, kind), model(mesh)
        backward(ours)
        twin = copy.deepcopy(ours).double()
        ours[1].data.zero_()
        assert isinstance(twin[1], nn.Parameter) and twin[1].piece_sizes() == ours[1].piece_sizes()
        assert_close(full(twin[1]), plain[1].double())
        assert not full(ours[1]).any()

        ours.load_state_dict(plain.state_dict())
        ours.to(torch.float64).zero_grad()
        twin[1].data = twin[1].data * 2
        plain.double()
        for parameters in (ours, plain):
            backward(parameters)
        assert_close([full(p.grad) for p in ours], [p.grad for p in plain])
        assert_close(full(twin[1]), plain[1] * 2)


@MESHES
@pytest.mark.parametrize("how", ["foreach", "fused"])
def test_optimizers_over_plain_and_split_parameters(mesh, how):
    def train(parameters, optimizer, options):
        optimizer, norms = optimizer(parameters, lr=0.1, **options, **{how: True}), []
        for order in (2, torch.inf):
            optimizer.zero_grad()
            backward(parameters)
            norms.append(nn.utils.clip_grad_norm_(parameters, 0.5, order, foreach=how == "foreach" or None))
            nn.utils.clip_grad_value_(parameters, 0.2)
            optimizer.step()
        return [full(p) for p in parameters], norms

    for optimizer, options in [(torch.optim.AdamW, {"amsgrad": True}), (torch.optim.SGD, {"momentum": 0.9})]:
        for dims, kind in layouts(mesh):
            with shardwise.no_gather():
                found = train(model(mesh, dims, kind), optimizer, options)
            assert_close(found, train(model(mesh), optimizer, options))


@MESHES
def test_gradient_scaler_skips_a_step_on_every_rank(mesh):
    def train(parameters):
        optimizer, scaler = torch.optim.SGD(parameters, lr=0.1), torch.amp.GradScaler(mesh.device_type, 8.0)
        for bad in (False, True, False):
            optimizer.zero_grad()
            scaler.scale((parameters[0] * parameters[1]).sum()).backward()
            if bad:
                parameters[1].grad[3, 5] = torch.inf
            scaler.step(optimizer)
            scaler.update()
        return [full(p) for p in parameters], scaler.get_scale()

    for dims, kind in layouts(mesh):
        with shardwise.no_gather():
            found = train(model(mesh, dims, kind))
        assert_close(found, train(model(mesh)))


@MESHES
def test_foreach_over_lists_that_lie_differently(mesh):
    def function(a, b, c):
        torch._foreach_mul_([a, b], [b * 1, c])
        sums = torch._foreach_add([a, b, c], [b, c, a], alpha=2)
        return sums, torch._foreach_norm([a, b, c]), torch._foreach_max([a.detach(), c.detach()])

    for needs_grad in (False, True):
        a, b, c = (randn(mesh, 4, 6).requires_grad_(needs_grad) for _ in "abc")
        with shardwise.no_gather():
            check(function, (a, b, c), (split(a, mesh, 0, "empty"), split(b, mesh, 1), c))


@MESHES
def test_masks_and_nonzero_stay_split_and_ragged(mesh):
    whole = randn(mesh, 9, 4)
    for kind in KINDS:
        x = split(whole, mesh, 0, kind)
        for pick in (lambda t: t[t > 0], lambda t: t.masked_select(t > 0), lambda t: (t > 0).nonzero()):
            with shardwise.no_gather():
                found = pick(x)
            assert_close(found.full_tensor(), pick(whole))
            assert list(found.piece_sizes()) == [(piece > 0).sum() for piece in whole.split(x.piece_sizes())]
        for pick in (lambda t: t[t[:, 0] > 0], lambda t: t[t > 9], lambda t: torch.where(t > 0)[1]):
            with shardwise.no_gather():
                found = pick(x)
            assert isinstance(found, ShardTensor)
            assert_close(found.full_tensor(), pick(whole))


@MESHES
def test_methods_that_bypass_the_dispatcher_work(mesh):
    uses = [
        lambda x: (len(x), x.type() == torch.empty(0).type(), x.is_shared() == x.is_cuda, x.dim_order(), x.nbytes),
        lambda x: (x.type(torch.float64), x.new(2, 3).shape, x.new([1, 2]), x.new_tensor([1.0])),
        lambda x: (*x, reversed(x)),
        lambda x: (bool(x[3, 2] > 0), x[1, 1].item(), 0.5 in x, x[2, 2].item() in x, [*range(x[0, 0].long() + 9)]),
        lambda x: (torch.as_tensor(x), torch.as_tensor(x, dtype=torch.float64), torch.asarray(x, copy=True)),
    ]
    whole = randn(mesh, 4, 6)
    for dims, kind in layouts(mesh):
        x = split(whole, mesh, dims, kind)
        for use in uses:
            check(use, (whole,), (x,))
        with pytest.warns(UserWarning, match="To copy construct"):
            assert_close(full(torch.tensor(x)), whole)
        with traffic() as seen:
            assert "shape=(4, 6)" in repr(x) and f"{x}" == str(x) == repr(x)
        assert seen.count == 0


@pytest.mark.mesh(2)
def test_methods_that_need_the_memory_refuse(mesh):
    x, plain = split(randn(mesh, 4, 6), mesh, 0), nn.Parameter(randn(mesh, 4, 6))
    uses = [ShardTensor.tolist, ShardTensor.numpy, ShardTensor.share_memory_, pickle.dumps, torch.from_dlpack]
    uses += [lambda x: torch.save(x, io.BytesIO()), lambda x: x.apply_(abs), lambda x: x.set_(plain.detach())]
    uses += [lambda x: setattr(x, "data", plain.data), ShardTensor.data_ptr]
    with traffic() as seen:
        for use in uses:
            with pytest.raises(ShardError, match=r"ShardTensor\(shape=\(4, 6\)"):
                use(x)
        assert not x.is_pinned()
    assert seen.count == 0
    copies = split(plain.detach(), mesh, None)
    assert copies.tolist() == plain.tolist()
    assert_close(pickle.loads(pickle.dumps(copies)), plain)
