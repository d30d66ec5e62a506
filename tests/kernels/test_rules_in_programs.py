"""Kernels with rules beside the rest of torch, and on calls where the pieces could mislead them."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import ShardError
from shardwise._api.kernels.planning import plans_made
from tests.compare import KINDS, check, split
from tests.kernels.test_rules import Gate, Scale, cases, centre, describe, loss, parts_of, plain, smooth, tensors
from tests.large import large_from


@pytest.mark.mesh(2, 3)
def test_piece_of_a_contiguous_tensor_is_contiguous(mesh):
    def pairs(x, gate):
        rows = [y.as_strided((y.numel(),), (1,)).view(y.shape) for y in (x, gate)]  # as a kernel reads a pointer
        return rows[0] * rows[1] + F.pad(rows[0], (1, -1))

    shardwise.rule(pairs, "b t, b t -> b t", halo={"t": (1, 0)})
    wholes = tensors((2, 7), (2, 7))
    for kind in KINDS:
        check(pairs, wholes, parts_of(wholes, (1, None), mesh, kind))


@pytest.mark.mesh(2)
def test_batch_of_one_is_not_broadcast_unless_the_rule_says_so(mesh):
    def packed(x, states):
        return x + states.flatten()

    def shared(x, states):
        return x + states

    shardwise.rule(packed, "b _, b _ -> b _")
    wholes = tensors((1, 8), (4, 2))
    with shardwise.no_gather(), pytest.raises(ShardError, match="size 1 in 'x'.*grouped='b'"):
        packed(*parts_of(wholes, (None, 0), mesh, "chunk"))
    shardwise.rule(shared, "b _, b _ -> b _", grouped="b")
    wholes = tensors((1, 2), (5, 2))
    for kind in KINDS:
        with shardwise.no_gather():
            check(shared, wholes, parts_of(wholes, (None, 0), mesh, kind))


@pytest.mark.mesh(2)
def test_weight_that_one_rank_does_not_use(mesh):
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 3)])

        def forward(self, x, choice):
            y = torch.zeros_like(x)
            for i in choice.unique().tolist():
                y[choice == i] = self.experts[i](x[choice == i])[:, :2]
            return y

    shardwise.rule(Routed, "n _, n -> n _")
    wholes = *tensors((4, 2)), torch.tensor([0, 0, 1, 1])
    check(lambda m, *args: m(*args), wholes, parts_of(wholes, (0, 0), mesh, "chunk"), module=Routed().double())


@pytest.mark.mesh(2)
def test_module_that_checkpoints_inside(mesh):
    class Decay(nn.Module):
        def __init__(self):
            super().__init__()
            self.rate = nn.Parameter(torch.randn(4))

        def forward(self, x):
            return checkpoint(lambda x: (x.cumsum(0) * self.rate[: x.shape[1]]).sin(), x, use_reentrant=False)

    shardwise.rule(Decay, "_ h, self.rate: h -> _ h")
    wholes = tensors((5, 4))
    for kind in KINDS:
        check(lambda m, x: m(x), wholes, parts_of(wholes, (1,), mesh, kind), module=Decay().double())


@pytest.mark.mesh(2)
def test_mean_without_items(mesh):
    describe()
    wholes = *[x.detach() for x in tensors((5, 4), (4, 6))], torch.full((5,), -100)
    check(loss, wholes, parts_of(wholes, (0, None, 0), mesh, "ragged"))
    wholes = tensors((0, 3))
    check(centre, wholes, parts_of(wholes, (0,), mesh, "chunk"))


@pytest.mark.mesh(2)
def test_rows_beside_a_counted_mean_are_refused(mesh):
    def head(x, target):
        return F.cross_entropy(x, target), x * 2

    shardwise.rule(head, "n _, n -> , n _", mean="n", count=lambda target: (target != -100).sum())
    wholes = *tensors((4, 3)), torch.tensor([-100, -100, 1, 2])
    with pytest.raises(ShardError, match="beside a mean"):
        check(head, wholes, parts_of(wholes, (0, 0), mesh, "chunk"))


@pytest.mark.mesh(2)
def test_when_compares_dtypes_and_tuples(mesh):
    def cast(x, dtype, dims):
        plain(x)
        return x.to(dtype).flip(dims)

    shardwise.rule(cast, "n _ -> n _", when={"dtype": torch.float32, "dims": (1,)})
    wholes = tensors((5, 3))
    check(lambda x: cast(x, torch.float32, (1,)), wholes, parts_of(wholes, (0,), mesh, "ragged"))


@pytest.mark.mesh(2)
def test_second_derivative(mesh):
    describe()

    def penalty(function, x, *rest):
        (grad,) = torch.autograd.grad(function(x, *rest).sin().sum(), x, create_graph=True)
        return grad.square().sum()

    for name in ("halo", "mean", "rows", "sum"):
        function, wholes, dims = cases()[name]
        check(lambda *args: penalty(function, *args), wholes, parts_of(wholes, dims, mesh, "ragged"))  # noqa: B023


@pytest.mark.mesh(2)
def test_inference_mode(mesh):
    describe()
    for function, wholes, dims in cases().values():
        with torch.inference_mode():
            wholes = [x.detach().clone() for x in wholes]
            check(function, wholes, parts_of(wholes, dims, mesh, "ragged"))


@pytest.mark.mesh(2)
def test_autocast(mesh):
    def project(x, weight):
        plain(x, weight)
        return x @ weight

    shardwise.rule(project, "n k, k m -> n m", summed="k")
    wholes = [x.detach().float().requires_grad_() for x in tensors((5, 4), (4, 3))]
    for dim in (0, 1):
        run = torch.autocast("cpu", torch.bfloat16)(project)
        check(run, wholes, parts_of(wholes, (dim, None), mesh, "empty"), atol=0.1, rtol=0.05)


@pytest.mark.mesh((2, 2))
def test_two_split_dims(mesh):
    def box(x):
        plain(x)
        return F.avg_pool2d(x, 3, 1, 1)

    def average(x, mask):
        plain(x)
        return (x * mask).sum() / mask.sum()

    shardwise.rule(box, "_ h w -> _ h w", halo={"h": 1, "w": 1})
    shardwise.rule(average, "_ h w, h w ->", mean="h w", count=lambda mask: mask.sum())
    (x,), mask = tensors((2, 5, 4)), torch.arange(20).view(5, 4) > 13
    for sizes in ({0: (2, 3), 1: (3, 1)}, {0: (0, 5), 1: (1, 3)}):
        part = shardwise.shard(x.detach(), (1, 2), mesh, sizes=sizes).requires_grad_()
        with shardwise.no_gather():
            check(box, (x,), (part,))
            check(average, (x, mask), (part, mask))


@pytest.mark.slow
@pytest.mark.mesh(2)
def test_inductor_with_dynamic_sizes(mesh):
    describe()

    def step(x, taps, weight, table, target):
        y = Scale.apply(smooth(x, taps, "constant")[0].T, 0.5, weight)
        return loss(y, table, target)

    run = torch.compile(step, fullgraph=True, dynamic=True)
    for length, kind in ((11, "chunk"), (14, "ragged"), (9, "empty")):
        wholes = *tensors((1, 2, length), (2, 2, 4), (2,), (2, 6)), torch.arange(length) % 6
        with shardwise.no_gather():
            check(step, wholes, parts_of(wholes, (2, None, None, None, 0), mesh, kind), run=run)


@pytest.mark.mesh(2)
def test_op_under_torch_func(mesh):
    @torch.library.custom_op("test_rules_in_programs::running", mutates_args=())
    def running(x: torch.Tensor) -> torch.Tensor:
        return x.cumsum(-1)

    running.register_fake(torch.empty_like)
    running.register_vmap(lambda info, dims, x: (running(x), dims[0]))
    shardwise.rule(running, "... _ -> ... _")
    x = torch.randn(3, 5, 4)
    with shardwise.no_gather():
        assert_close(shardwise.full(torch.vmap(running)(split(x, mesh, 1, "ragged"))), x.cumsum(-1))


@pytest.mark.mesh(2)
def test_op_plans_once_for_pieces_that_stay(mesh):
    @torch.library.custom_op("test_rules_in_programs::product", mutates_args=())
    def product(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        assert x.is_contiguous() and y.is_contiguous() and x.numel()
        return (x * y).sum(1)

    product.register_fake(lambda x, y: x.sum(1))
    shardwise.rule(product, "b n, b n -> b", summed="n")
    wholes = torch.randn(2, 5), torch.randn(2, 5)
    for dims, kind in (((1, None), "ragged"), ((1, 1), "empty"), ((1, 1), "ragged")):
        with shardwise.no_gather():
            check(product, wholes, parts := parts_of(wholes, dims, mesh, kind))
    before = plans_made()
    product(*parts)
    assert plans_made() == before
    shardwise.rule(product, "b _, b _ -> _")
    with shardwise.no_gather(), pytest.raises(ShardError, match="needs the split dim whole"):
        product(*parts)


@pytest.mark.mesh(2)
def test_deferred_operands_in_a_split_model(mesh):
    def from_memory(x):
        assert type(x) is torch.Tensor
        return x.cumsum(-1)

    def add(x, y):
        return from_memory(x) + from_memory(y)

    def alone(x):
        return from_memory(x)

    class Model(nn.Module):
        def forward(self, x):
            return add(x, torch.ones(x.shape)) + alone(torch.ones(x.shape))

    shardwise.rule(add, "n _, n _ -> n _")
    shardwise.rule(alone, "n _ -> n _")
    x = torch.randn(9, 8)
    with large_from(64):
        assert_close(shardwise.full(shardwise.split(Model(), 0, mesh)(x)), Model()(x))


def test_aliases_of_apply_from_before_the_first_mesh():
    program = """
import torch, shardwise
from shardwise._torch.patches import install

class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)

def closure(apply):
    return lambda: apply

class Holder:
    def __init__(self):
        self.apply = Double.apply

table, row, closed, holder = {"double": Double.apply}, [Double.apply], closure(Double.apply), Holder()
install("mesh")
assert [table["double"], row[0], closed(), holder.apply] == [Double.apply] * 4
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.mesh(2)
def test_module_under_fsdp2(mesh):
    describe()
    whole, x = Gate(), torch.randn(1, 6, 4, 3)
    model = fully_shard(shardwise.sync(copy.deepcopy(whole), mesh), mesh=mesh)
    for module, given in ((whole, x), (model, split(x, mesh, 1, "ragged"))):
        with shardwise.no_gather():
            module(given).square().sum().backward()
    assert_close([p.grad.full_tensor() for p in model.parameters()], [p.grad for p in whole.parameters()])


def test_plan_counts_no_gather():
    describe()
    gate = Gate()
    with shardwise.no_gather():
        shardwise.plan(lambda x: gate(x).sum().backward(), torch.randn(1, 64, 4, 3), dim=1, ranks=2)
