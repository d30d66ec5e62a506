"""`rule(..., attention=...)`: a user's kernel that returns attention and its log-sum-exp."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import GatherWarning, ShardError
from tests.compare import check, split
from tests.kernels import flash
from tests.ops.attending import CLOSE, as_if_long, compare, compiled, randn

pytestmark = pytest.mark.cpu_only
HEADS_FIRST = "b h s _, b h t _, b h t _ -> b h s _, b h s"


def written_out(q, k, v, is_causal=False, scale=0.3, slope=0.0, window=None):
    assert type(q) is torch.Tensor
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    behind = torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])
    scores = (q @ k.mT * scale - slope * behind).masked_fill((behind < 0) & is_causal, -torch.inf)
    scores = scores if window is None else scores.masked_fill(behind > window, -torch.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


class Fused(torch.autograd.Function):
    """Its backward reads the result, and ignores the gradient of the log-sum-exp."""

    @staticmethod
    def forward(ctx, q, k, v, causal):
        ctx.settings = flash.Settings(3, 0.4, causal, -1, -1, 2.0)
        out, lse = flash.forward(ctx.settings, q, k, v)
        ctx.save_for_backward(q, k, v, out, lse)
        return out, lse

    @staticmethod
    def backward(ctx, grad, _):
        saved = ctx.saved_tensors
        return *flash.backward(ctx.settings, grad.contiguous(), *saved, *map(torch.empty_like, saved[:3]))[:3], None


def tokens_first(mesh, heads, tokens=23):
    return [randn(mesh, 1, tokens, count, 8) for count in (2 * heads, heads, heads)]


def heads_first(mesh, heads):
    return [x.detach().transpose(1, 2).requires_grad_() for x in tokens_first(mesh, heads)]


@pytest.mark.mesh(3)
@pytest.mark.parametrize("heads", [1, 3])
@pytest.mark.parametrize("causal", [False, True])
def test_a_kernel_with_a_differentiable_log_sum_exp(mesh, heads, causal):
    shardwise.rule(written_out, HEADS_FIRST, attention="s t")
    with as_if_long(), shardwise.trace() as traced:
        compare(mesh, partial(written_out, is_causal=causal), heads_first(mesh, heads), [2] * 3)
    assert ("keys passed" if heads == 1 else "heads exchanged") in traced.choices[0].method


@pytest.mark.mesh(2)
@pytest.mark.parametrize("causal", [False, True])
def test_a_fused_kernel_in_a_ring_under_a_checkpoint(mesh, causal):
    shardwise.rule(Fused, "q: b s h _, k: b t h _, v: b t h _ -> b s h _, b h s", attention="s t")
    attend = partial(checkpoint, lambda *x: Fused.apply(*x, causal), use_reentrant=False)
    with as_if_long(), shardwise.trace() as traced:
        compare(mesh, attend, tokens_first(mesh, 1), [1] * 3)
    assert "keys passed" in traced.choices[0].method


@pytest.mark.mesh(2, timeout=600)
@pytest.mark.parametrize("heads", [1, 2])
def test_compiled_without_a_dim_of_samples(mesh, heads):
    def kernel(q, k, v, causal, scale):
        out, lse = written_out(*(x.transpose(0, 1) for x in (q, k, v)), causal, scale)
        return out.transpose(0, 1), lse.T

    shardwise.rule(kernel, "s h _, t h _, t h _ -> s h _, s h", attention="s t")
    attend = partial(kernel, causal=True, scale=0.2)
    wholes = [x.detach()[0].requires_grad_() for x in tokens_first(mesh, heads)]
    compare(mesh, attend, wholes, [0] * 3, ["ragged"], run=compiled(lambda *x: attend(*x))[0])


@pytest.mark.mesh(2)
@pytest.mark.parametrize(
    ("options", "reason"), [({"slope": 0.2}, "two blocks did not give"), ({"window": 60}, "a window")]
)
def test_a_kernel_that_depends_on_positions_never_runs_on_blocks(mesh, options, reason):
    def kernel(q, k, v, is_causal, slope=0.0, window=None):
        return written_out(q, k, v, is_causal, slope=slope, window=window)

    kernel.__qualname__ = f"with_{next(iter(options))}"  # a kernel warns once for each line
    shardwise.rule(kernel, HEADS_FIRST, attention="s t")
    attend, wholes = partial(kernel, is_causal=True, **options), [randn(mesh, 1, 1, 80, 8) for _ in range(3)]
    with pytest.warns(GatherWarning, match=reason):
        check(attend, wholes, [split(x, mesh, 2) for x in wholes], **CLOSE)
    compare(mesh, attend, [randn(mesh, 1, 3, 80, 8) for _ in range(3)], [2] * 3, atol=1e-4)


@pytest.mark.mesh(2)
def test_a_kernel_whose_backward_cannot_serve_blocks_is_gathered(mesh):
    def kernel(q, k, v):
        out, lse = written_out(q, k, v)
        return out, lse.detach()

    shardwise.rule(kernel, HEADS_FIRST, attention="s t")
    wholes = [randn(mesh, 1, 1, 20, 8) for _ in range(3)]
    with pytest.warns(GatherWarning, match="two blocks did not give"):
        check(kernel, wholes, [split(x, mesh, 2) for x in wholes], **CLOSE)
    compare(mesh, kernel, [x.detach() for x in wholes], [2] * 3)


@pytest.mark.mesh(2)
def test_a_weight_that_the_kernel_has_captured_keeps_its_gradient(mesh):
    scale = torch.tensor(0.3, requires_grad=True)

    def kernel_with_weight(q, k, v):
        return written_out(q, k, v, scale=scale)

    shardwise.rule(kernel_with_weight, HEADS_FIRST, attention="s t")
    wholes = [randn(mesh, 1, 1, 20, 8) for _ in range(3)]
    with pytest.warns(GatherWarning, match="two blocks did not give"):
        found = kernel_with_weight(*(split(x, mesh, 2) for x in wholes))
    grads = [torch.autograd.grad(out.square().sum(), scale) for out, _ in (found, kernel_with_weight(*wholes))]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize(
    "dims",
    [
        "b h s _, b h t _, b h t _ -> b h s _",
        "b h _ s, b h _ t, b h _ t -> b h _ s, b h s",
        "b h s _, b t h _, b t h _ -> b h s _, b h s",
    ],
)
def test_labels_that_are_not_attentions_are_refused(dims):
    with pytest.raises(ShardError, match="needs .* Write it as in"):
        shardwise.rule(lambda q, k, v: None, dims, attention="s t")
