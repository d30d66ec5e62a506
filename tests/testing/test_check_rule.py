"""`testing` finds a rule or a `local_map` that is not true of its kernel."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import shardwise
from shardwise.testing import check, check_rule
from shardwise.testing._worker import pickled_by_value


def test_true_rules_pass_and_tell_their_splits():
    class Running(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            x.data_ptr()
            return x.cumsum(1)

        @staticmethod
        def backward(ctx, grad):
            return grad.flip(1).cumsum(1).flip(1)

    @torch.library.custom_op("test_check_rule::twice", mutates_args=())
    def twice(x: Tensor) -> Tensor:
        return x * 2

    twice.register_autograd(lambda ctx, grad: twice(grad))
    shardwise.rule(Running, "rows _ _ -> rows _ _")
    shardwise.rule(twice, "... -> ...")
    found = check_rule(lambda x: twice(Running.apply(x)), torch.randn(4, 3, 1), ranks=2)
    assert found == [(0, 0), (0, 1)]  # the second moves to the rows


@pytest.mark.cpu_only
def test_function_is_checked_by_its_class():
    class Mean(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.rows = len(x)
            return torch.from_numpy(x.detach().numpy().mean(0))

        @staticmethod
        def backward(ctx, grad):
            return grad.expand(ctx.rows, -1) / ctx.rows

    shardwise.rule(Mean, "rows _ -> _", mean="rows")
    assert (0, 0) in check_rule(Mean, torch.randn(5, 3), ranks=2)


@pytest.mark.mesh(2)
def test_apply_is_pickled_once_a_mesh_has_patched_it(mesh):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

    x = shardwise.ones(4, dim=0, device_mesh=mesh)
    assert pickle.loads(pickled_by_value(Double.apply))(x).sum() == 8


def test_write_that_the_rule_leaves_out_is_found():
    def accumulate(x, total):
        total.numpy()[:] += x.detach().long().numpy()
        return x * 2

    shardwise.rule(accumulate, "n, n -> n")
    with pytest.raises(AssertionError, match="dim 0 of tensor 0, .* after the call, input 1 differs"):
        check_rule(accumulate, (torch.full((4,), 2.0), torch.zeros(4, dtype=torch.long)), ranks=2)


@pytest.mark.slow
def test_rule_that_never_applies_fails():
    def running(x):
        return x.cumsum(0)

    shardwise.rule(running, "n _ -> n _")
    with pytest.raises(AssertionError, match="No split .* numbers of dims"):
        check_rule(running, torch.randn(4), ranks=2)


@pytest.mark.slow
def test_local_map_round_attention_is_found():
    attend = shardwise.local_map(lambda x: F.scaled_dot_product_attention(x, x, x))
    with pytest.raises(AssertionError, match="output 0 is off"):
        check(attend, torch.randn(1, 6, 4), 1, ranks=2)


@pytest.mark.parametrize("halo", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_local_map_is_checked_for_its_halo(halo):
    blur = shardwise.local_map(lambda x: F.avg_pool1d(x, 5, 1, 2), halo=halo)
    if halo == 2:
        check(blur, torch.randn(1, 9), 1, ranks=2)
    else:
        with pytest.raises(AssertionError, match="output 0 is off"):
            check(blur, torch.randn(1, 9), 1, ranks=2)
