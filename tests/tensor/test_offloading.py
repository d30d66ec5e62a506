"""Saved tensors that are offloaded to the host."""

import pytest
import torch
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise import ShardError
from tests.compare import KINDS, check, split


def block(layer, x):
    return layer(x).softmax(1) * x


@pytest.mark.mesh(3)
@pytest.mark.parametrize("pinned", [False, True])
def test_a_checkpoint_offloads_only_its_piece(mesh, pinned):
    whole, layer = (
        torch.randn(2, 9, 8, dtype=torch.float64, requires_grad=True),
        shardwise.sync(nn.Linear(4, 4).double()),
    )
    hooks = save_on_cpu(pinned)
    hooks.pack_hook = lambda x, pack=hooks.pack_hook: packed.append(x) or pack(x)
    for kind in KINDS:
        for view in (
            lambda x: x[..., ::2],
            lambda x: x[..., 4:].transpose(0, 1),
            lambda x: x[:, 1:, :1].expand(-1, -1, 4),
        ):

            def run(layer, x, view=view):
                with hooks, shardwise.no_gather():
                    return checkpoint(block, layer, view(x), use_reentrant=False)

            packed, part = [], split(whole, mesh, (1,), kind)
            check(lambda layer, x, view=view: block(layer, view(x)), [whole], [part], layer, run)
            assert {type(x) for x in packed} == {torch.Tensor}
            assert sum(x.numel() for x in packed) <= part.to_local().numel() // 2


@pytest.mark.plans
@pytest.mark.parametrize("pinned", [pytest.param(False, marks=pytest.mark.slow), True])
def test_plan_counts_it_on_the_host(pinned):
    layers = nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(12))
    optimizer = torch.optim.AdamW(layers.parameters())

    def step(x, hooks):
        for layer in layers:
            with hooks:
                x = checkpoint(layer, x, use_reentrant=False)
        x.sum().backward()
        optimizer.step()

    def planned(hooks, **options):
        return shardwise.plan(lambda x: step(x, hooks), torch.empty(8192, 64, device="meta"), dim=0, ranks=2, **options)

    piece, weights = 4096 * 64 * 4, 12 * 64 * 64 * 4
    kept, offloaded = planned(torch.enable_grad()), planned(save_on_cpu(pinned))
    assert kept.host == 0 and kept.peak > 13 * piece and "host" not in repr(kept)
    assert 12 * piece <= offloaded.host <= 13 * piece and offloaded.peak < 6 * piece and "host" in repr(offloaded)
    shared, on_host = (planned(torch.enable_grad(), fsdp=2, fsdp_offload=offloads) for offloads in (False, True))
    assert on_host.host == pytest.approx(4 * weights / 2, rel=0.01)  # with their gradients and AdamW's two moments
    assert shared.peak - on_host.peak == pytest.approx(3 * weights / 2, rel=0.1)
    with pytest.raises(ShardError, match="fsdp=None"):
        planned(torch.enable_grad(), fsdp_offload=True)
