"""Ops on split tensors against one process."""

import pytest
import torch
import torch.nn.functional as F

import shardwise
from tests.compare import KINDS, check, split


def write(target, value):
    def f(x, w):
        x[target] = value(x, w)
        return x * 2

    return f


def through(view):
    def f(x, w):
        v = view(x)
        v.mul_(2)
        x.add_(1)
        return v * 1, x * 1

    return f


# Each takes x of shape (4, 6, 8) and a plain w of shape (8, 8), and must not gather along any dim of x.
LOCAL = {
    "pointwise": lambda x, w: F.gelu(x * w[0] + 1).sin() / w[:6].exp(),
    "linear": lambda x, w: F.linear(x, w, w[0]),
    "matmul": lambda x, w: x @ w,
    "sum": lambda x, w: (x.sum(), x.sum(1), x.sum((0, 2), keepdim=True)),
    "mean": lambda x, w: (x.mean(), x.mean(-1), x - x.mean(1, keepdim=True)),
    "mse": lambda x, w: F.mse_loss(x, w[:6].expand(4, 6, 8)),
    "permute": lambda x, w: x.permute(2, 0, 1).transpose(1, 2).unsqueeze(1).contiguous(),
    "flatten": lambda x, w: (x.flatten(), x.flatten(1), x.view(24, 8).sin().view(4, 6, 8)),
    "unflatten": lambda x, w: (x.view(2, 2, 3, 2, 2, 4), x.reshape(3, 64), x.transpose(0, 2).reshape(16, 12)),
    "slice": lambda x, w: (x[1:3], x[:, 1::2], x[..., -3:], x[:0]),
    "select": lambda x, w: (x[1], x[:, -1], x[..., 5], x[3, 0, 2]),
    "split": lambda x, w: (x.chunk(2, 0)[1], x.split([1, 5], 1), x.unbind(2)[3]),
    "expand": lambda x, w: x[:, :1].expand(2, 4, 6, 8),
    "like": lambda x, w: torch.ones_like(x) * x + x.new_full(x.shape, 3.0),
    "cast": lambda x, w: x.double().float(),
    "in_place": lambda x, w: x.mul_(w[0]).add_(x * 2).relu_() * 1,
    "out": lambda x, w: torch.add(x.detach(), w[0].detach(), out=torch.empty_like(x)),
    "write_row": write((slice(None), 0), lambda x, w: w[:4]),
    "write_slice": write(slice(1, 3), lambda x, w: x[2:4] * 3),
    "write_element": write((2, 3, 4), lambda x, w: 7.0),
    "through_select": through(lambda x: x[:, 2]),
    "through_reshape": through(lambda x: x.view(3, 64)),
    "through_flat_slice": through(lambda x: x.view(-1)[5:77]),
    "transpose_": lambda x, w: (x * 1).transpose_(0, 2).unsqueeze_(0),
    "as_strided": lambda x, w: x.as_strided((6, 2, 3), (8, 48, 2), 1),
}
GATHERING = {
    "sort": lambda x, w: x.flatten().sort().values,
    "linalg": lambda x, w: torch.linalg.svdvals(x.reshape(24, 8)),
    "unfold": lambda x, w: x.flatten().unfold(0, 5, 3),
}


def inputs(mesh, dims, kind):
    x, w = (torch.randn(shape, device=mesh.device_type, requires_grad=True) for shape in ((4, 6, 8), (8, 8)))
    return (x, w), (split(x, mesh, dims, kind), w)


def layouts(mesh):
    dims = [0, 1, 2, None] if mesh.ndim == 1 else [(0, 1), (2, 1), (1, 1), (None, 2)]
    return [(d, kind) for d in dims for kind in KINDS]


@pytest.mark.mesh(2, 3, (2, 2))
@pytest.mark.parametrize("name", LOCAL)
def test_op_matches_one_process_without_gathering(mesh, name):
    for dims, kind in layouts(mesh):
        with shardwise.no_gather():
            check(LOCAL[name], *inputs(mesh, dims, kind))


@pytest.mark.mesh(3, (2, 2))
@pytest.mark.parametrize("name", GATHERING)
@pytest.mark.filterwarnings("ignore::shardwise.GatherWarning")
def test_op_that_gathers_matches_one_process(mesh, name):
    for dims, kind in layouts(mesh):
        check(GATHERING[name], *inputs(mesh, dims, kind), atol=1e-4, rtol=1e-4)


@pytest.mark.mesh(2)
@pytest.mark.parametrize("lazy", [lambda z: z.conj(), lambda z: z.conj().imag], ids=["conjugate", "negative"])
def test_lazy_signs_survive_moves_inside_writes_and_views(mesh, lazy):
    def function(z, target):
        target.copy_(lazy(z))
        lazy(z).view(6, 5)[1:4].mul_(3)
        return lazy(z).view(2, 15) * 1, target * 1

    z, target = (torch.randn(5, 6, dtype=torch.complex128, device=mesh.device_type) for _ in "zt")
    for dim in (0, 1):
        check(function, [z, target], [split(z, mesh, dim), split(target, mesh, 1 - dim)])


@pytest.mark.mesh(3, timeout=60)
@pytest.mark.parametrize("name", ["det", "logdet", "inverse"])
def test_second_derivatives_of_matrices_where_a_rank_has_none(mesh, name):
    def slope(x):
        return torch.autograd.grad(getattr(torch, name)(x).square().sum(), x, create_graph=True)[0]

    whole = (torch.randn(2, 4, 4, dtype=torch.float64) + 4 * torch.eye(4)).requires_grad_()
    for dim in (0, 1):
        check(slope, [whole], [split(whole, mesh, dim, "chunk")])
