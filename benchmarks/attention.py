"""An attention block on a split sequence, forward plus backward: projections, head exchange and causal attention."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from shardwise import ShardTensor
from shardwise._testing import RankPool, rank_mesh

from .harness import Timings, interleave, print_table, verdict
from .reshard import exchange

BASELINE, SUBJECT = "hand-written, compiled", "shardwise, compiled"
TARGET = 1.05


@dataclass(frozen=True)
class Case:
    tokens: int
    """On each rank."""
    width: int
    heads: int
    rounds: int


FULL = Case(tokens=1024, width=256, heads=8, rounds=40)
QUICK = Case(tokens=256, width=128, heads=4, rounds=6)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


def with_shardwise(block: Attention, local: Tensor, mesh: DeviceMesh) -> Tensor:
    batch, tokens, width = local.shape
    whole = (batch, tokens * mesh.size(), width)
    return block(ShardTensor.from_local(local, mesh, [Shard(1)], "chunk", whole)).to_local()


def by_hand(block: Attention, local: Tensor, mesh: DeviceMesh) -> Tensor:
    """One all-to-all takes q, k and v from tokens to heads, and another takes the result back."""
    packed = block.qkv(local).unflatten(-1, (3, block.heads, -1))
    q, k, v = exchange(packed, mesh, join=1, cut=3).permute(2, 0, 3, 1, 4)
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return block.out(exchange(mixed.transpose(1, 2), mesh, join=2, cut=1).flatten(2))


def measure(case: Case) -> Timings:
    mesh = rank_mesh()
    torch.manual_seed(0)
    block = Attention(case.width, case.heads).to(mesh.device_type)
    torch.manual_seed(1 + mesh.get_rank())
    local, upstream = (torch.randn(1, case.tokens, case.width, device=mesh.device_type) for _ in "xy")
    local.requires_grad_()

    def step(attend: Callable[[Attention, Tensor, DeviceMesh], Tensor], sums: bool) -> list[Tensor]:
        result = attend(block, local, mesh)
        gradient, *weights = torch.autograd.grad(result, [local, *block.parameters()], upstream)
        if not sums:
            weights = [functional.all_reduce(weight, "sum", mesh) for weight in weights]
            weights = [functional.wait_tensor(weight) for weight in weights]
        return [result, gradient, *weights]

    variants = {}
    for name, attend in (("hand-written", by_hand), ("shardwise", with_shardwise)):
        compiled = torch.compile(attend, fullgraph=True, dynamic=False)
        variants[f"{name}, compiled"] = functools.partial(step, compiled, attend is with_shardwise)
        variants[f"{name}, eager"] = functools.partial(step, attend, attend is with_shardwise)
    expected = variants[BASELINE]()
    for name, variant in variants.items():
        torch.testing.assert_close(variant(), expected, atol=1e-3, rtol=1e-3, msg=f"{name} gives other values")
    return interleave(variants, case.rounds)


def main(quick: bool) -> None:
    case = QUICK if quick else FULL
    with RankPool(2) as pool:
        timings = Timings.of_slowest(pool.run(measure, case, timeout=1800))
        rows = []
        for name in timings.seconds:
            ratio = timings.ratio(name, BASELINE)
            target = verdict(ratio, TARGET) if name == SUBJECT and not quick else ""
            rows.append([name, f"{timings.milliseconds(name):.2f}", f"{ratio:.2f}", target])
        print_table(
            f"Attention block, forward and backward: 2 {pool.device_type} ranks, {case.tokens} tokens each, "
            f"width {case.width}, {case.heads} heads, float32",
            ["Variant", "ms", "To compiled hand-written", "Target"],
            rows,
        )
