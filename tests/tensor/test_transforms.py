"""The transforms of `torch.func`, against one process."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.distributed.tensor import Shard
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close

import shardwise
from shardwise import ShardError, ShardTensor, full
from tests.compare import flat, split

pytestmark = pytest.mark.filterwarnings("ignore::shardwise.GatherWarning")


def written(x, w):
    y = x * w.sum()
    y[..., 1:4].mul_(w[:, 0, :1])
    return y


# Each takes x with or without its first dim.
FUNCTIONS = {
    "reductions": lambda x, w: (x * w[:, 0, :1]).softmax(-1) + x.var(-1, keepdim=True) + x.amax(-1, True) + x.mean(),
    "convolution": lambda x, w: F.conv1d(x, w, padding=1),
    "norms": lambda x, w: F.group_norm(F.layer_norm(x, (6,)).reshape(-1, 4, 6), 2, w[0, :, 0], w[1, :, 0]),
    "pooling": lambda x, w: F.interpolate(F.max_pool1d(x.reshape(-1, 4, 6) * w.sum(), 3, 1), 7, mode="linear"),
    "attention": lambda x, w: F.scaled_dot_product_attention(x.mT @ w[..., 0], x.mT, x.mT),
    "moves": lambda x, w: torch.cat([x.roll(1, -1), x.flip(-1).cumsum(-1)], -1)[..., 2:9].flatten(-2) * w.sum(),
    "write": written,
}


def loss(function):
    return lambda x, w: function(x, w).sin().sum()


TRANSFORMS = {
    "grad": lambda f, x, w: grad(loss(f), (0, 1))(x, w),
    "grad of grad": lambda f, x, w: grad(lambda w: grad(loss(f))(x, w).square().sum())(w),
    "vmap": lambda f, x, w: (vmap(f, (0, None))(x, w), vmap(f, (None, 0))(x, torch.stack([w, w * 2]))),
    "per sample": lambda f, x, w: vmap(grad(loss(f), 1), (0, None))(x, w),
    "jacrev": lambda f, x, w: jacrev(lambda x, w: f(x, w).sum(0), (0, 1))(x, w),
    "forward": lambda f, x, w: (jvp(f, (x, w), (x.cos(), w.cos())), jacfwd(f, 1)(x, w)),
    "hessian": lambda f, x, w: hessian(loss(f), 1)(x, w),
}


def wholes(result):
    return [full(t) for t in flat(result)]


@pytest.mark.mesh(2, (2, 2))
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_equal_one_process(mesh, name):
    x, w, transform = torch.randn(3, 4, 6).double(), torch.randn(4, 4, 3).double(), TRANSFORMS[name]
    for case, function in FUNCTIONS.items():
        want = wholes(transform(function, x, w))
        for dims, kind in [(2, "ragged"), (0, "empty")] if mesh.ndim == 1 else [((0, 2), "empty")]:
            found = wholes(transform(function, split(x, mesh, dims, kind), w))
            assert_close(found, want, msg=lambda text, where=(case, dims): f"{where}: {text}")


@pytest.mark.mesh(2)
def test_per_sample_gradients_of_a_synced_model(mesh):
    layers = nn.Conv1d(4, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Tanh(), nn.ConvTranspose1d(4, 2, 2, 2)
    model, x = shardwise.sync(nn.Sequential(*layers).double()), torch.randn(3, 4, 6).double()

    def run(x):
        def of_one(weights, sample):
            return functional_call(model, weights, sample[None]).square().mean()

        each = list(vmap(grad(of_one), (None, 0))(dict(model.named_parameters()), x).values())
        # The parameters themselves went in, so autograd goes on beneath the transforms.
        return wholes([each, torch.autograd.grad(sum(g.square().sum() for g in each), list(model.parameters()))])

    for dim, kind in ((2, "ragged"), (2, "empty"), (0, "empty")):
        assert_close(run(split(x, mesh, dim, kind)), run(x))


@pytest.mark.mesh(2)
def test_jvp_of_local_work_gathers_nothing(mesh):
    whole = torch.randn(5, 3)
    x = split(whole, mesh, 0)
    with shardwise.no_gather():
        found = jvp(lambda x: x.sin().softmax(0), (x,), (x * 2,))
    assert_close(wholes(found), list(jvp(lambda x: x.sin().softmax(0), (whole,), (whole * 2,))))


@pytest.mark.mesh(2)
def test_what_would_lose_a_batch_dim_or_a_derivative_is_refused(mesh):
    whole = torch.randn(4, 6)
    x = split(whole, mesh, 1)
    functions = [
        lambda t: shardwise.shard(t, 0, mesh).sum(),
        lambda t: ShardTensor.from_local(t, mesh, [Shard(0)]).sum(),
        lambda t: shardwise.local_map(lambda x, t: x * t.sum())(x, t).sum(),
    ]
    for function in functions:
        for transform in (grad, vmap, jacfwd, lambda f: vmap(grad(f))):
            with pytest.raises(ShardError, match="torch.func"):
                transform(function)(whole)
    with forward_ad.dual_level():
        for use in (lambda t: x * t, lambda t: shardwise.shard(t, 0, mesh)):
            with pytest.raises(ShardError, match="torch.func.jvp"):
                use(forward_ad.make_dual(whole, whole))


@pytest.mark.mesh(2)
def test_a_constant_is_split_and_joined_inside_a_transform(mesh):
    whole, kept = torch.randn(3, 11), []
    x = split(whole, mesh, 1).requires_grad_()

    def function(t):
        kept.append(shardwise.shard(whole * 2, 1, mesh))
        return (t * kept[0][:, :1] + t * x.full_tensor()).sum()

    found = grad(function)(whole)
    found.square().sum().backward()
    assert_close(wholes([found, x.grad]), [2 * whole[:, :1] + whole, 4 * whole[:, :1] + 2 * whole])
    # Nothing that was made or cached there keeps a wrapper of the transform.
    assert_close(full(kept[0].view(-1)[1:]), 2 * whole.view(-1)[1:])
    assert_close(full(x.detach().diagonal()), whole.diagonal())
