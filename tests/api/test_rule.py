"""`shardwise.rule`, for users' own ops."""

import functools
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor

import shardwise
from shardwise import ShardError, ShardTensor
from tests.compare import KINDS, check, split
from tests.traffic import traffic

MESHES = pytest.mark.mesh(2, 3, (2, 2))


def custom(name, function):
    op = torch.library.custom_op(f"test_rule::{name}", function, mutates_args=())
    op.register_fake(function)

    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    def backward(ctx, *grads):
        with torch.enable_grad():
            inputs = [x.detach().requires_grad_() for x in ctx.saved_tensors]
            return torch.autograd.grad(function(*inputs), inputs, grads)

    op.register_autograd(backward, setup_context=setup_context)
    return op


@functools.cache
def ops():
    """Registered once in each process."""

    def affine(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
        return x @ w + bias

    def ranked(x: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        return x.cumsum(-1) * scale, x.amax(-1)

    def moments(x: Tensor) -> tuple[Tensor, Tensor]:
        return x * x, (x * x).sum(0)

    def scaled(x: Tensor, w: Tensor) -> Tensor:
        return x.cumsum(0) * w

    found = SimpleNamespace(**{f.__name__: custom(f.__name__, f) for f in (affine, ranked, moments, scaled)})
    shardwise.rule(found.affine, "rows inner, inner cols, cols -> rows cols", summed="inner", added="bias")
    shardwise.rule(torch.ops.test_rule.ranked, "... last, last -> ... last, ...", whole="last")
    shardwise.rule(found.moments, "rows cols -> rows cols, cols", summed="rows")
    return found


def tensors(mesh, *shapes):
    return [torch.randn(shape, dtype=torch.float64, device=mesh.device_type, requires_grad=True) for shape in shapes]


def layouts(mesh):
    return [(dims, kind) for dims in ([0, 1] if mesh.ndim == 1 else [(0, 1), (1, 1)]) for kind in KINDS]


@MESHES
def test_free_label_stays_split_without_traffic(mesh):
    x, w, bias = tensors(mesh, (5, 4), (4, 3), (3,))
    for kind in KINDS:
        part = split(x, mesh, 0, kind)
        with traffic() as seen:
            results = ops().affine(part, w, bias), *ops().ranked(part, w[:, 0])
        assert seen.count == 0
        assert all(result.piece_sizes() == part.piece_sizes() for result in results)


@MESHES
def test_summed_added_and_whole_labels_and_several_results(mesh):
    x, w, bias, scale = tensors(mesh, (5, 4), (4, 3), (3,), (4,))
    for dims, kind in layouts(mesh):
        part = split(x, mesh, dims, kind)
        with shardwise.no_gather():
            check(ops().affine, (x, w, bias), (part, w, bias))
            check(ops().affine, (x, w, bias), (x, split(w, mesh, dims, kind), bias))
            check(ops().moments, (x,), (part,))
            check(lambda x: ops().moments(x)[0], (x,), (part,))
            check(ops().ranked, (x, scale), (split(x, mesh, dims if mesh.ndim == 1 else 1, kind), scale))


@pytest.mark.mesh(2)
def test_rule_is_used_in_a_graph(mesh):
    x, w, bias = tensors(mesh, (5, 4), (4, 3), (3,))

    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])

    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad @ w.t(), x.t() @ grad, grad.sum(0)

    affine = ops().affine
    affine.register_autograd(backward, setup_context=setup_context)
    compiled = torch.compile(lambda *args: affine(*args).sin(), backend="aot_eager", fullgraph=True, dynamic=False)
    for dim, kind in ((0, "ragged"), (1, "empty")):
        with shardwise.no_gather():
            check(lambda *args: affine(*args).sin(), (x, w, bias), (split(x, mesh, dim, kind), w, bias), run=compiled)


@MESHES
@pytest.mark.filterwarnings("ignore::shardwise.GatherWarning")
def test_op_without_a_rule_gathers(mesh):
    x, w = tensors(mesh, (5, 4), (5, 4))
    for dims, kind in layouts(mesh):
        part = split(x, mesh, dims, kind)
        assert isinstance(check(ops().scaled, (x, w), (part, w)), ShardTensor)
        with shardwise.no_gather(), pytest.raises(ShardError, match="test_rule.scaled"):
            ops().scaled(part, w)


@pytest.mark.parametrize(
    ("dims", "options", "complaint"),
    [
        ("a b -> a b", {}, "labels 1 arguments"),
        ("a b, a b -> a -> b", {}, "no label"),
        ("a 2, a b -> a b", {}, "no label"),
        ("... a ..., a -> a", {}, "twice"),
        ("a b, a b -> a", {"summed": "c"}, "no label"),
        ("a b, a b -> a b", {"whole": "a,b"}, "no label"),
        ("a b, a b -> a", {"summed": "b", "added": "bias"}, "argument names"),
    ],
)
def test_bad_pattern_is_refused(dims, options, complaint):
    with pytest.raises(ShardError, match=complaint):
        shardwise.rule(ops().scaled, dims, **options)


def test_plain_function_is_refused():
    with pytest.raises(ShardError, match="takes an operator"):
        shardwise.rule(torch.sin, "...")
