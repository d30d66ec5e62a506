"""Reductions across the split, and sums that are still pending."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Partial
from torch.testing import assert_close

import shardwise
from shardwise import ShardTensor
from tests.compare import KINDS, check, split

MESHES = pytest.mark.mesh(2, 3, (2, 2))


def layouts(mesh):
    return [(d, kind) for d in ([0, 1] if mesh.ndim == 1 else [(0, 1), (1, 1)]) for kind in ("ragged", "empty", "last")]


def check_all(mesh, cases, *wholes, **tolerance):
    """The first tensor is split in every way, and the others stay plain."""
    for name, function in cases.items():
        for dims, kind in layouts(mesh):
            try:
                with shardwise.no_gather():
                    check(function, wholes, (split(wholes[0], mesh, dims, kind), *wholes[1:]), **tolerance)
            except Exception as error:
                raise AssertionError(f"{name}, split along {dims}, {kind}") from error


EXTREMES = {
    "max": lambda x: (x.max(), x.min(), *x.max(1), *x.min(0, True)),
    "amax": lambda x: (x.amax(1), x.amin((0, 1))),
    "aminmax": lambda x: x.detach().aminmax(dim=1),
    "arg": lambda x: (x.argmax(), x.argmin(), x.argmax(1), x.argmin(0, True), x.t().argmax(), x.flatten().argmin(0)),
    "truth": lambda x: ((x > 0).any(), (x > -9).all(), (x > 0).any(1), (x > 0).all(0), x.count_nonzero(1)),
}
SUMS = {
    "sum": lambda x: (x.sum(), x.sum(1), x.nansum(0), x.mean(), x.mean(1), x.nanmean(1)),
    "spread": lambda x: (x.var(), x.std(1), *torch.var_mean(x, 1, correction=0, keepdim=True)),
    "prod": lambda x: (x.prod(), x.prod(1), x.cumprod(1), x.cumsum(1)),
    "norm": lambda x: (x.norm(), *(x.norm(p, 1) for p in (0, 1, 3, -1, math.inf, -math.inf)), F.normalize(x)),
    "exponentials": lambda x: (x.softmax(1), x.log_softmax(0), x.logsumexp(1)),
    "topk": lambda x: (*x.topk(3), *x.topk(2, 0, largest=False)),
    "diff": lambda x: x.diff(2),
}


@MESHES
def test_reductions_over_ragged_and_empty_pieces(mesh):
    x = torch.randn(4, 7, dtype=torch.float64, device=mesh.device_type, requires_grad=True)
    check_all(mesh, EXTREMES | SUMS, x)


@MESHES
def test_ties_infinities_and_nan_give_the_first_global_index(mesh):
    rows = [[1, 2, 0, 2, 0, 2], [-math.inf] * 6, [math.inf] * 6, [1, 1, 1, math.nan, 0, math.nan]]
    x = torch.tensor(rows, device=mesh.device_type)
    check_all(mesh, EXTREMES, x[:3].clone().requires_grad_())
    check_all(mesh, EXTREMES | {name: SUMS[name] for name in ("sum", "exponentials")}, x)
    check_all(mesh, EXTREMES, x.nan_to_num(0, 5, -5).to(torch.int8))


@MESHES
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_is_rounded_once(mesh, dtype):
    # Each half's sum overflows float16, and swallows the small terms in bfloat16.
    row = torch.tensor([2.0**15] * 5 + [1, 2] + [-(2.0**15)] * 5, device=mesh.device_type).to(dtype)
    whole, ones = torch.stack([row, row]), torch.ones_like(row)
    for kind in KINDS:
        x = split(whole, mesh, 1, kind)
        with shardwise.no_gather():
            found = x.sum(1), x.mean(1) * 12, x @ ones, F.linear(x, ones[None])[:, 0], x.cumsum(1)[:, -1]
            found += (torch.einsum("ij,j->i", x, ones), torch.einsum("ij->i", x))
        for total in found:
            assert_close(shardwise.full(total), whole.new_full((2,), 3), atol=0, rtol=0)


@MESHES
def test_losses_with_weights_ignored_targets_and_split_classes(mesh):
    x = torch.randn(6, 5, dtype=torch.float64, device=mesh.device_type, requires_grad=True)
    target = torch.tensor([1, 1, 1, 4, 0, 3], device=x.device)
    weight, soft = torch.rand_like(x[0]), torch.rand_like(x)

    def each(loss, *args, **options):
        return lambda x: [loss(x, *args, reduction=r, **options) for r in ("mean", "sum", "none")]

    cases = {
        "weights": each(F.cross_entropy, target, weight, ignore_index=1),
        "smoothing": each(F.cross_entropy, target, weight, ignore_index=1, label_smoothing=0.2),
        "smoothing alone": each(F.cross_entropy, target, label_smoothing=0.2),
        "probabilities": each(F.cross_entropy, soft, weight, label_smoothing=0.1),
        "all ignored": each(F.nll_loss, torch.full_like(target, -100)),
        "image": lambda x: F.cross_entropy(x.t()[None, :, :, None], target[None, :, None], weight, ignore_index=4),
        "logits": each(F.binary_cross_entropy_with_logits, soft, weight, pos_weight=weight),
        "l1": each(F.l1_loss, soft),
        "huber": each(F.huber_loss, soft),
        "kl": lambda x: F.kl_div(x, soft, reduction="batchmean"),
    }
    check_all(mesh, cases, x)


def pending(whole, mesh, op="sum"):
    """Unequal terms that reduce to `whole`."""
    index, count = mesh.mesh.flatten().tolist().index(mesh.get_rank()), mesh.size()
    centred = index - (count - 1) / 2
    term = {"sum": whole / count + centred, "avg": whole + centred, "max": whole - index, "min": whole + index}[op]
    x = ShardTensor.from_local(term.detach(), mesh, [Partial(op)] * mesh.ndim)
    return x.requires_grad_(whole.requires_grad)


def assign(x, w):
    x[1] = 2.0
    x[:, :2] += w[:, :2]
    x[x > 1] = 0
    return x * 1


PENDING = {
    "numbers": lambda x, w: (x + 1, 1 - x, x * -2, x / 2, 2 / x, x.add(3, alpha=2), x + torch.tensor(1.0)),
    "tensors": lambda x, w: (
        x + w,
        w - x,
        x + x,
        x - 2 * x,
        x * x,
        -x,
        x @ w.t(),
        torch.cat([x, w]),
        x.where(w > 0, w),
    ),
    "nonlinear": lambda x, w: (x.relu(), x.max(), x > 0, x.long(), x.softmax(0), x.detach().sum(dtype=torch.int64)),
    "linear": lambda x, w: (x.sum(0), x.mean(), x.t()[1:].reshape(-1), torch.stack([x, x]), F.pad(x, (1, 1), value=2)),
    "like": lambda x, w: (torch.ones_like(x), torch.full_like(x, 3), x.new_ones(x.shape), x.clone().fill_(2)),
    "in place": lambda x, w: x.add_(1).sub_(w).add_(x * 2).neg_().mul_(w).clamp_(min=0) * 1,
    "into plain": lambda x, w: w.add_(x) * 1,
    "copy": lambda x, w: x.copy_(w) * 1,
    "assign": assign,
}


@MESHES
@pytest.mark.parametrize("op", ["sum", "avg", "max"])
def test_pending_reduction_acts_as_its_result(mesh, op):
    x, w = (torch.randn(3, 4, dtype=torch.float64, device=mesh.device_type, requires_grad=True) for _ in "xw")
    for name, function in PENDING.items():
        try:
            check(function, (x, w), (pending(x, mesh, op), w))
        except Exception as error:
            raise AssertionError(name) from error


@MESHES
def test_pending_scalar_is_reduced_for_python(mesh):
    x = pending(torch.tensor(6.0, device=mesh.device_type), mesh)
    assert (x.item(), float(x), int(x), f"{x:.2f}", bool(x - 6), bool(x == 6)) == (6, 6, 6, "6.00", False, True)
    with pytest.raises(shardwise.ShardError, match="needs the whole tensor"):
        x.tolist()
