"""Autograd's features on split tensors."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Shard
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import ShardTensor, full
from tests.compare import check, split

MESHES = pytest.mark.mesh(2, 3, (2, 2))
pytestmark = pytest.mark.filterwarnings("ignore::shardwise.GatherWarning")


def layouts(mesh):
    return [(d, kind) for d in ([0, 1] if mesh.ndim == 1 else [(0, 1), (1, 1)]) for kind in ("ragged", "empty")]


def inputs(mesh, dtype=torch.float64):
    return [torch.randn(4, 6, dtype=dtype, device=mesh.device_type, requires_grad=True) for _ in "xw"]


def check_all(mesh, cases, dtype=torch.float64, wrap=lambda function: function):
    """Each case takes a split x and a plain w of the same shape."""
    x, w = inputs(mesh, dtype)
    for name, function in cases.items():
        for dims, kind in layouts(mesh):
            try:
                check(wrap(function), (x, w), (split(x, mesh, dims, kind), w))
            except Exception as error:
                raise AssertionError(f"{name}, split along {dims}, {kind}") from error


def assign(x, w):
    x = x.clone()
    x[1:3] = w[0]
    x[:, 4] *= w[1, 1]
    x[[0, 3]] = w[2:]
    return x


# These are defined for complex numbers too.
GENERAL = {
    "broadcast": lambda x, w: x * w + x * w[0] + x * w[:, :1] + x * w[0, 0],
    "split row broadcasts": lambda x, w: x[1:2] * w + x[:, 2:3] * x,
    "in place": lambda x, w: x.clone().mul_(w[0]).addcmul_(w, w[:, :1]),
    "assign": assign,
    "matmul": lambda x, w: x @ w.mH @ w,
    "centred": lambda x, w: (x - x.mean(1, keepdim=True)) * w[0] / x.std(0),
    "scan": lambda x, w: (x * w).cumsum(1).cumprod(0),
    "norm": lambda x, w: x / (x * w).norm(dim=1, keepdim=True),
    "moves": lambda x, w: torch.cat([x.flip(0, 1), w, x.conj().roll(2, 1)], 1).reshape(6, 12)[1:, ::2],
    "flat": lambda x, w: torch.cat([x.flatten(), w[0]]).roll(3)[2:] * w[0, 0],
    "mask": lambda x, w: x[w.real > 0] * w[0, 0],
}
REAL = {
    "softmax": lambda x, w: (x * w).softmax(1) + x.log_softmax(0),
    "extremes": lambda x, w: x * (x * w).amax(1, True) * x.max(0).values + x.topk(2).values.sum(),
    "layers": lambda x, w: F.layer_norm(F.gelu(F.linear(x, w, w[:, 0])), (4,), w[:, 1], w[:, 2]),
    "loss": lambda x, w: F.cross_entropy(x * w, torch.arange(4, device=x.device)) + F.mse_loss(x, w),
}


@MESHES
def test_plain_and_broadcast_operands_get_the_whole_gradient(mesh):
    check_all(mesh, GENERAL)


@MESHES
def test_complex_gradients(mesh):
    parts = {
        "parts": lambda x, w: (x.real * w.imag, x.conj().imag, x.abs(), torch.view_as_real(x * w), x.conj().view(3, 8)),
        "write to parts": lambda x, w: (x.imag.mul_(w.real) * 1, x.conj()[1:].add_(w[0]) * 1, x.mH.sum(0)),
    }
    check_all(mesh, GENERAL | parts, torch.complex128)


@MESHES
def test_second_derivatives(mesh):
    def penalty(function):
        return lambda x, w: torch.autograd.grad(function(x, w).sin().sum(), (x, w), create_graph=True)

    check_all(mesh, GENERAL | REAL, wrap=penalty)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad * w, grad * x


class ScaleWithSetup(Scale):
    @staticmethod
    def forward(x, w):
        return x * w

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)


class ScaleRebinding(Scale):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        w = w.clone()
        return x * w


class ScaleDelegating(Scale):
    class Kernel:
        def forward(self, a, b):
            return a * b

    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return ScaleDelegating.Kernel().forward(x, w.clone())


class Total(torch.autograd.Function):
    """Its backward never meets a split tensor."""

    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        return x.sum()

    @staticmethod
    def backward(ctx, grad):
        return grad.expand(ctx.shape)


@MESHES
def test_user_functions(mesh):
    cases = {
        function.__name__: lambda x, w, f=function.apply: (f(x, w), f(x, w[0]), f(x, w[:, :1] * 2))
        for function in (Scale, ScaleWithSetup, ScaleRebinding, ScaleDelegating)
    }
    check_all(mesh, cases | {"Total": lambda x, w: Total.apply(x * w)})


@MESHES
def test_hooks_and_retained_gradients(mesh):
    def run(x, w):
        seen = []
        w.register_hook(lambda grad: grad.clamp(-1, 1))
        x.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.norm()))
        for _ in range(2):
            h = x * w[0]
            h.retain_grad()
            h.register_hook(lambda grad: grad / grad.norm() + w.detach())
            h.reshape(3, 8).sin().mean().backward()
        return [full(t) for t in (x.grad, h.grad, *seen)], w.grad

    for dims, kind in layouts(mesh):
        x, w = inputs(mesh)
        found = run(split(x, mesh, dims, kind), w.detach().requires_grad_())
        assert type(found[1]) is torch.Tensor
        assert_close(found, run(x, w))


@MESHES
def test_gradient_of_a_leaf_lies_as_the_leaf_does(mesh):
    """Otherwise `x.grad.to_local()` would not belong to `x.to_local()`."""
    views = [lambda x: x.view(3, 8), lambda x: x[1], lambda x: x[:, 1:].t(), lambda x: x.unfold(1, 2, 1)]
    views += [lambda x: x.view(-1)[3:], lambda x: x.diagonal(), lambda x: x[1, 2], lambda x: x.t().reshape(2, 12)]
    for dims, kind in layouts(mesh):
        for i, view in enumerate(views):
            whole, _ = inputs(mesh)
            x = split(whole, mesh, dims, kind)
            for t in (x, whole):
                view(t).sin().sum().backward()
            assert isinstance(x.grad, ShardTensor), (i, dims, kind)
            assert_close(x.grad.to_local(), split(whole.grad, mesh, dims, kind).to_local(), msg=f"{i} {dims} {kind}")


@MESHES
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(mesh, reentrant):
    def run(x, w, function):
        checkpoint(function, x, w, use_reentrant=reentrant).sin().sum().backward()
        return full(x.grad), w.grad

    for function in (REAL | {name: GENERAL[name] for name in ("moves", "scan", "assign")}).values():
        for dims, kind in layouts(mesh):
            x, w = inputs(mesh)
            found = run(split(x, mesh, dims, kind), w.detach().requires_grad_(), function)
            assert type(found[1]) is torch.Tensor
            assert_close(found, run(x, w, function))


@MESHES
def test_unused_outputs(mesh):
    cases = {
        "parts": lambda x, w: (x.chunk(2, 0)[1] * w[0], x.unbind(1)[2]),
        "statistics": lambda x, w: (torch.var_mean(x * w, 1)[1], torch.std_mean(x, 0)[0]),
        "nothing left": lambda x, w: (x * w)[:0].sum() + x[:, :1].sum(),
    }
    check_all(mesh, cases)


def in_place_on_view(x, w):
    x = x * 2
    x[3:-3, 1:].mul_(w[0, 1:])
    x[5] = w[0]
    return x


@pytest.mark.mesh(3)
def test_nothing_of_global_size_is_allocated(mesh):
    whole, w = (torch.randn(n, 16, device=mesh.device_type, requires_grad=True) for n in (600, 16))
    target = split(torch.randint(16, (600,), device=w.device), mesh, 0, "chunk")
    cases = {
        "mean": lambda x, w: x.mean(),
        "statistics": lambda x, w: x.var(0) + x.amax(0) + x.norm(dim=0) + x.max(0).values + x.logsumexp(0),
        "linear": lambda x, w: F.layer_norm(F.linear(x, w, w[0]), (16,), w[1]).softmax(0),
        "slice": lambda x, w: x[1:, 2:] + x[7:8, 2:] + x[3, 4],
        "row": lambda x, w: x[7],
        "element": lambda x, w: x[:, 2][7] * x.view(-1)[40],
        "last rows": lambda x, w: x[-2:].full_tensor(),
        "unused part": lambda x, w: x.chunk(2, 1)[0].sum() + x.chunk(2, 0)[0].sum() + x.unbind(1)[3].sum(),
        "moves": lambda x, w: F.pad(x.roll(5, 0).flip(0), (0, 0, 1, 1)).view(-1, 7).cumsum(0),
        "write": in_place_on_view,
        "write by index": lambda x, w: x.clone().index_fill_(1, target.new_tensor([1, 2]), 0.0),
        "write by mask": lambda x, w: x.clone().index_put_((x > 0,), w[0, 0]),
        "mask": lambda x, w: x[x > 0].sum() + x.clone().masked_fill_(x > 0, w[0, 0]).sum(),
        "loss": lambda x, w: F.cross_entropy(x, target, label_smoothing=0.1),
        "function": lambda x, w: Scale.apply(x, w[0]),
    }
    largest = {}
    for name, function in cases.items():
        x = split(whole, mesh, 0, "chunk")
        with shardwise.no_gather():
            loss = function(x, w).sum()
            with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as seen:
                loss.backward()
        events = seen.profiler.kineto_results.events()
        largest[name] = max(event.nbytes() for event in events if event.name() == "[memory]")
    assert {name: size for name, size in largest.items() if size > 0.8 * whole.nbytes} == {}


@pytest.mark.mesh(2)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x + y,
        lambda x, y: torch.add(x, y, alpha=1.0),
        lambda x, y: x.t().t() + y.view(5, 3),
        lambda x, y: x.clone().add_(y),
        lambda x, y: torch.cat([x, y], 1)[:, :3] + y,
    ],
)
def test_leaves_do_not_share_the_memory_of_their_gradients(mesh, function):
    """Autograd adopts a gradient that nothing else refers to, and two wrappers may hide one piece."""
    wholes = [torch.randn(5, 3, device=mesh.device_type, requires_grad=True) for _ in "xy"]
    parts, given = [split(whole, mesh, 0) for whole in wholes], torch.randn(5, 3, device=mesh.device_type)
    upstream = split(given, mesh, 0)
    for _ in range(3):
        function(*parts).backward(upstream)
    wanted = torch.autograd.grad(function(*wholes), wholes, 3 * given)
    assert_close([part.grad.full_tensor() for part in parts], list(wanted))
    assert_close(upstream.full_tensor(), given)


@pytest.mark.mesh(2)
def test_pieces_do_not_share_the_memory_of_their_gradients(mesh):
    pieces = [torch.ones(2, 3, device=mesh.device_type, requires_grad=True) for _ in "xy"]
    upstream = torch.ones(2, 3, device=mesh.device_type)
    for _ in range(3):
        x, y = (ShardTensor.from_local(piece, mesh, [Shard(0)]) for piece in pieces)
        (x + y).to_local().backward(upstream)
        x, y = (ShardTensor.from_local(piece, mesh, [Shard(0)]) for piece in pieces)
        x.clone().add_(y).backward(torch.ones(x.shape, device=mesh.device_type))
    assert_close([piece.grad for piece in pieces], [6 * torch.ones_like(upstream)] * 2)
    assert_close(upstream, torch.ones_like(upstream))


@pytest.mark.mesh(2)
def test_a_hook_on_a_leaf_writes_through_detach(mesh):
    x, seen = (split(torch.ones(5, 3, device=mesh.device_type), mesh, 0) for _ in "xy")

    def note(grad):
        seen.detach().add_(grad)

    x.requires_grad_().register_hook(note)
    (x * 2).sum().backward()
    assert_close(seen.full_tensor(), torch.full((5, 3), 3.0, device=mesh.device_type))
