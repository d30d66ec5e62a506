"""Dropout in attention as a GPU runs it by default. The CPU has no such kernel, so one is written out here."""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import ShardError
from shardwise._ops.attention import sdpa as lowering
from shardwise._ops.attention import tiles
from shardwise._ops.attention.kernels import repeat_kv
from shardwise._torch import device_cache
from shardwise.testing._thresholds import thresholds
from tests.compare import split
from tests.ops.attending import CLOSE, as_if_long, compiled, sdpa, settings
from tests.traffic import on_all_ranks

pytestmark = pytest.mark.cpu_only

P, TOKENS = 0.25, 48


def scores_of(q, k, options):
    scores = q @ repeat_kv(k, q.shape[1]).mT * options.scale + (0 if options.bias is None else options.bias)
    return scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -torch.inf) if options.causal else scores


def factors_of(scores, seed, p):
    return (torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed))) >= p) / (1 - p)


def forward(q, k, v, options):
    """As CUDA's kernels do, it returns where the generator started, and then advances that by the size of its work."""
    scores, seed = scores_of(q, k, options), torch.randint(1 << 31, ())
    torch.rand(scores.numel())
    kept = scores.softmax(-1).nan_to_num() * factors_of(scores, seed, options.dropout)
    return kept @ repeat_kv(v, q.shape[1]), scores.logsumexp(-1), seed


def backward(tensors, lse, options, state):
    grad, q, k, v, out = tensors
    scores, (k, v) = scores_of(q, k, options), (repeat_kv(x, q.shape[1]) for x in (k, v))
    weights, factors = (scores - lse.unsqueeze(-1)).exp(), factors_of(scores, *state, options.dropout)
    slopes = weights * ((grad @ v.mT) * factors - (grad * out).sum(-1, keepdim=True)) * options.scale
    return slopes @ k, slopes.mT @ q, (weights * factors).mT @ grad


@contextmanager
def with_a_fused_kernel():
    """Gives a list that gets an entry for each tile that runs on the kernel, and refuses unfused draws."""
    calls = []
    kernel = SimpleNamespace(forward=lambda *args: calls.append(1) or forward(*args), backward=backward)
    with (
        thresholds(),  # which forgets the programs
        patch.object(lowering, "fuses_dropout", lambda q: True),
        patch.object(tiles, "fused_kernel", lambda backends, *_: kernel if backends else None),
    ):
        yield calls


def kept_by(run, mesh, heads, causal, dims=2, kind="ragged"):
    """Which weights a call keeps, which shows with the identity for V. All gradients must be those for that mask."""
    torch.manual_seed(2)
    q, k, grad = torch.randn(3, 1, heads, TOKENS, TOKENS)
    wholes = [x.requires_grad_() for x in (q, k, torch.eye(TOKENS).repeat(1, heads, 1, 1))]
    parts = [split(x, mesh, dims, kind) for x in wholes]
    out = run(*parts)
    grads = torch.autograd.grad(out, parts, grad)
    kept = shardwise.full(out) != 0
    want = (sdpa(q, k, wholes[2].detach(), is_causal=causal) * kept / (1 - P)) @ wholes[2]
    assert_close([shardwise.full(x) for x in (out, *grads)], [want, *torch.autograd.grad(want, wholes, grad)], **CLOSE)
    found = on_all_ranks((kept.tolist(), torch.rand(2).tolist()))
    assert found == found[:1] * len(found), "the ranks' copies of the result, and their generators, are equal"
    return kept


def assert_independent(kept):
    """Squares of 16 by 16 weights, of all heads, are compared. Those are all below a causal mask's diagonal."""
    squares = torch.cat([kept[0, :, 16:32, :16], kept[0, :, 32:, :16], kept[0, :, 32:, 16:32]]).flatten(1).float()
    assert abs(squares.mean() - (1 - P)) < 0.05 and (squares.corrcoef().triu(1).abs() < 0.27).all()


@pytest.mark.mesh(3)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("heads", [1, 3], ids=["ring", "exchange"])
def test_dropout_is_fused_by_default(mesh, heads, causal):
    attend = partial(sdpa, dropout_p=P, is_causal=causal)
    with as_if_long(), with_a_fused_kernel() as calls, patch.object(tiles.Dropout, "drawn", side_effect=AssertionError):
        for kind in ("chunk", "empty"):
            kept = kept_by(attend, mesh, heads, causal, kind=kind)
            assert_independent(kept)
            for run in (partial(checkpoint, attend, use_reentrant=False), attend):
                assert torch.equal(kept_by(run, mesh, heads, causal, kind=kind), kept)
        assert not torch.equal(kept_by(lambda *x: attend(*x) * 0 + attend(*x), mesh, heads, causal, kind=kind), kept)
    assert bool(calls) == (heads == 1), "with whole sequences, torch's own op does the work"


@pytest.mark.mesh(2)
@pytest.mark.parametrize("heads", [1, 2], ids=["ring", "exchange"])
def test_a_graph_fuses_dropout(mesh, heads):
    attend = partial(sdpa, dropout_p=P)
    with with_a_fused_kernel() as calls, patch.object(tiles.Dropout, "drawn", side_effect=AssertionError):
        kept = kept_by(run := compiled(attend)[0], mesh, heads, False)
        assert_independent(kept)
        assert torch.equal(
            kept_by(compiled(lambda *x: checkpoint(attend, *x, use_reentrant=False))[0], mesh, heads, False), kept
        )
        assert not torch.equal(kept_by(lambda *x: run(*x) * 0 + run(*x), mesh, heads, False), kept)
    assert calls


@pytest.mark.mesh((2, 2))
@pytest.mark.parametrize("heads", [1, 2], ids=["ring", "exchange"])
def test_ranks_that_do_the_same_work_draw_the_same(mesh, heads):
    with with_a_fused_kernel():
        assert_independent(kept_by(partial(sdpa, dropout_p=P), mesh, heads, False, dims=(None, 2)))


@pytest.mark.mesh(2)
@pytest.mark.parametrize("heads", [1, 2], ids=["ring", "exchange"])
def test_the_option_and_a_cuda_graph_give_one_mask_for_every_split(mesh, heads):
    attend = partial(sdpa, dropout_p=P)
    want = kept_by(attend, mesh, heads, False, kind="chunk")
    with with_a_fused_kernel() as calls:
        with settings(fused_dropout=False):
            assert torch.equal(kept_by(attend, mesh, heads, False), want)
        captures = {"is_initialized": lambda: True, "is_current_stream_capturing": lambda: True}

        def captured(*operands):
            with patch.object(device_cache, "GRAPH_DEVICE", "cpu"), patch.multiple(torch.cuda, **captures):
                out = attend(*operands)
                grads = torch.autograd.grad(out, operands, out.detach())
            return out, grads

        torch.manual_seed(2)
        q = split(torch.randn(3, 1, heads, TOKENS, TOKENS)[0], mesh, 2).requires_grad_()
        out, _ = captured(q, q, split(torch.eye(TOKENS).repeat(1, heads, 1, 1).requires_grad_(), mesh, 2))
        assert torch.equal(shardwise.full(out) != 0, want) and not calls


@pytest.mark.mesh(2)
def test_an_encoder_layer_reaches_the_fused_kernel(mesh):
    layer = shardwise.split(nn.TransformerEncoderLayer(8, 1, 8, batch_first=True), 1, mesh)
    with with_a_fused_kernel() as calls:
        layer(torch.randn(1, 12, 8)).sum().backward()
    assert calls


def test_a_misspelt_setting_raises():
    with pytest.raises(ShardError, match="fused_dropout must be"):
        shardwise.set_attention(fused_dropout="off")
