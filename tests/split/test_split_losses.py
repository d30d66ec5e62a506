"""A loss that is computed outside a split model stays split if it is passed to `split` too."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import shardwise
from tests.large import large_from


def dice(logits, target):
    """As libraries write it, with a one-hot target that starts as plain zeros."""
    hot = torch.zeros(logits.shape, dtype=logits.dtype, device=logits.device).scatter_(1, target, 1)
    overlap, total = (logits.softmax(1) * hot).sum((2, 3, 4)), (logits.softmax(1) + hot).sum((2, 3, 4))
    return 1 - (2 * overlap / total).mean() + F.cross_entropy(logits, target[:, 0])


def assert_scales(mesh, loss):
    torch.manual_seed(0)
    plain = nn.Conv3d(1, 5, 3, padding=1).double().to(mesh.device_type)
    x = torch.randn(2, 1, 13, 6, 7, dtype=torch.float64).to(mesh.device_type)
    target = torch.randint(5, x.shape).to(mesh.device_type)
    expected = loss(plain(x), target)
    model, run = shardwise.split(copy.deepcopy(plain), 2, mesh), shardwise.split(loss, 2, mesh)
    gradients = torch.autograd.grad(expected, list(plain.parameters()))
    for given in (target, shardwise.shard(target, 2, mesh)):
        with large_from(2048), shardwise.no_gather(strict=True), shardwise.trace() as traced:
            found = run(model(x), given)
            found_gradients = torch.autograd.grad(found, list(model.parameters()))
        assert_close([found, found_gradients], [expected, gradients], atol=1e-6, rtol=1e-6)
        assert max(record.bytes for record in traced.records) < target.nbytes / 3


@pytest.mark.mesh(2, 3)
def test_a_loss_that_makes_a_one_hot_target(mesh):
    assert_scales(mesh, dice)


@pytest.mark.libraries
@pytest.mark.mesh(2)
@pytest.mark.parametrize("name", ["Dice", "DiceCE", "DiceFocal", "GeneralizedDice", "Tversky", "Focal"])
def test_monais_losses(mesh, name):
    from monai import losses

    options = {"use_softmax" if name == "Focal" else "softmax": True}
    assert_scales(mesh, getattr(losses, f"{name}Loss")(to_onehot_y=True, **options))
