"""Backward passes that must not hold more copies of a piece than one process holds of the tensor."""

import pytest
import torch
import torch.nn.functional as F

from tests.compare import KINDS, check, split
from tests.helpers.saved import allocator_peak


def skewed(scores):
    """The shift from relative to absolute positions of Transformer-XL and the conformers."""
    heads, queries, offsets = scores.shape
    padded = F.pad(scores, (1, 0)).view(heads, offsets + 1, queries)
    return padded[:, 1:].view(heads, queries, offsets)[..., :queries] * 2


def twice_reshaped(x):
    hidden = x.sin()
    return hidden.view(2, 13, 7)[:, 1:].cos(), hidden.view(14, 13).cos(), hidden.view(2, 13, 7), hidden


def written_through_a_reshape(x):
    hidden = x * 2
    hidden.view(2, 13, 7)[:, 3:].mul_(3)
    return hidden.sin()


def differentiated_twice(x):
    return torch.autograd.grad(skewed(x.sin()).square().sum(), x, create_graph=True)[0]


@pytest.mark.mesh(2, 3, (2, 2))
@pytest.mark.parametrize("function", [skewed, twice_reshaped, written_through_a_reshape, differentiated_twice])
def test_reshapes_across_cuts_give_one_process_gradients(mesh, function):
    x = torch.randn(2, 7, 13, dtype=torch.float64, requires_grad=True)
    for kind in KINDS:
        for dims in [(1,), (2,)] if mesh.ndim == 1 else [(0, 1), (1, 2)]:
            check(function, [x], [split(x, mesh, dims, kind)])


def peak_of_backward(function, x):
    result = function(x)
    gradient = torch.ones_like(result)
    return allocator_peak(lambda: torch.autograd.grad(result, x, gradient))


@pytest.mark.mesh(2)
@pytest.mark.cpu_only
def test_the_gradient_of_a_reshape_across_cuts_is_moved_once(mesh):
    x = torch.randn(1, 512, 1023, requires_grad=True)
    assert peak_of_backward(skewed, split(x, mesh, 1, "chunk")) <= 0.55 * peak_of_backward(skewed, x)


@pytest.mark.mesh(2)
@pytest.mark.cpu_only
@pytest.mark.parametrize("pool", [F.max_pool2d, F.avg_pool2d])
def test_the_backward_of_pooling_holds_two_pieces(mesh, pool):
    x = split(torch.randn(1, 4, 256, 256, requires_grad=True), mesh, 2)
    assert peak_of_backward(lambda x: pool(x, 3, 2, 1), x) <= 2.1 * x.to_local().nbytes
