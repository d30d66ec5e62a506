"""An attention block on a split sequence, forward plus backward: projections, head exchange and causal attention."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.experimental import context_parallel

from tests.helpers.ranks import rank_mesh

from .checks import expect, own_part
from .comparison import Headlines, Step, Variant, compare
from .libraries import DTENSOR, MODES, PEERS, PHYSICSNEMO, PLAIN, SHARDWISE, Wrap, pools, prepared, reduced, wrapper
from .reshard import exchange

SUBJECT, TARGET = "shardwise, compiled", 1.05


@dataclass(frozen=True)
class Case:
    tokens: int
    """On each rank."""
    width: int
    heads: int
    rounds: int


FULL = Case(tokens=1024, width=256, heads=8, rounds=30)
QUICK = Case(tokens=256, width=128, heads=4, rounds=6)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


Attend = Callable[[Attention, Tensor, DeviceMesh, Wrap], Tensor]


def unchanged(block: Attention, local: Tensor, mesh: DeviceMesh, wrap: Wrap) -> Tensor:
    return block(wrap(local, mesh, Shard(1))).redistribute(placements=[Shard(1)]).to_local()


def by_hand(block: Attention, local: Tensor, mesh: DeviceMesh, wrap: Wrap) -> Tensor:
    """One all-to-all takes q, k and v from tokens to heads, and another takes the result back."""
    packed = block.qkv(local).unflatten(-1, (3, block.heads, -1))
    return block.out(exchange(_attend(exchange(packed, mesh, join=1, cut=3)), mesh, join=2, cut=1).flatten(2))


def by_redistribute(block: Attention, local: Tensor, mesh: DeviceMesh, wrap: Wrap) -> Tensor:
    """The same, with a peer doing the two exchanges."""
    packed = block.qkv(local).unflatten(-1, (3, block.heads, -1))
    mixed = _attend(wrap(packed, mesh, Shard(1)).redistribute(placements=[Shard(3)]).to_local())
    return block.out(wrap(mixed.contiguous(), mesh, Shard(2)).redistribute(placements=[Shard(1)]).to_local().flatten(2))


def _attend(packed: Tensor) -> Tensor:
    q, k, v = packed.permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def operands(case: Case) -> tuple[Attention, Tensor, Tensor]:
    """The block, the whole input and the whole gradient of the result."""
    mesh = rank_mesh()
    torch.manual_seed(0)
    x, upstream = (torch.randn(1, case.tokens * mesh.size(), case.width, device=mesh.device_type) for _ in "xy")
    return Attention(case.width, case.heads).to(mesh.device_type), x, upstream


def check(case: Case, found: Sequence[Tensor], tokens: Tensor) -> None:
    """Against one process. `tokens` are the positions that this rank has."""
    block, x, upstream = operands(case)
    result = block(x.requires_grad_())
    gradient, *weights = torch.autograd.grad(result, [x, *block.parameters()], upstream)
    expect("values", found[:1], [result[:, tokens]], 1e-3)
    expect("gradients", found[1:], [gradient[:, tokens], *weights], 1e-3)


def summed(weights: Sequence[Tensor], mesh: DeviceMesh) -> list[Tensor]:
    started = [functional.all_reduce(weight, "sum", mesh) for weight in weights]
    return [functional.wait_tensor(weight) for weight in started]


def build(case: Case, library: str, way: Attend, mode: str) -> Step:
    mesh, wrap, attend, (block, x, upstream) = rank_mesh(), wrapper(library), MODES[mode](way), operands(case)
    local, upstream = own_part(x, 1).clone().requires_grad_(), own_part(upstream, 1).clone()
    if way is unchanged and library in PEERS:
        block = prepared(library, block)

    def step() -> list[Tensor]:
        result = attend(block, local, mesh, wrap)
        gradient, *weights = torch.autograd.grad(result, [local, *block.parameters()], upstream)
        return [result, gradient, *(map(reduced, weights) if way is unchanged else summed(weights, mesh))]

    check(case, step(), own_part(torch.arange(x.shape[1]), 0))
    return step


def build_ring(case: Case) -> Step:
    """`context_parallel` cuts whole buffers in place, and deals the tokens out to balance the causal mask."""
    mesh, (block, *wholes) = rank_mesh(), operands(case)
    wholes.append(torch.arange(wholes[0].shape[1], device=mesh.device_type)[None])

    def step() -> tuple[list[Tensor], Tensor]:
        x, upstream, tokens = buffers = [whole.clone() for whole in wholes]
        with context_parallel(mesh, buffers=buffers, buffer_seq_dims=[1, 1, 1], no_restore_buffers=set(buffers)):
            result = block(x.requires_grad_())
            gradient, *weights = torch.autograd.grad(result, [x, *block.parameters()], upstream)
        return [result, gradient, *summed(weights, mesh)], tokens[0]

    check(case, *step())
    return step


def main(quick: bool) -> Headlines:
    case = QUICK if quick else FULL
    ways = [("hand-written", PLAIN, by_hand), (SHARDWISE, SHARDWISE, unchanged)]
    for peer in PEERS:
        ways += [(f"{peer}, heads moved by hand", peer, by_redistribute), (peer, peer, unchanged)]
    variants = [
        Variant(f"{name}, {mode}", library, functools.partial(build, case, library, way, mode))
        for name, library, way in ways
        # PhysicsNeMo's `from_local` breaks the graph.
        for mode in ("compiled in parts" if library == PHYSICSNEMO else "compiled", "eager")
    ]
    variants.append(Variant("DTensor, context_parallel, eager", DTENSOR, functools.partial(build_ring, case)))
    with pools() as run:
        found = compare(run, variants, case.rounds)
    title = f"Attention block, forward and backward: 2 ranks, {case.tokens} tokens each"
    found.show(f"{title}, width {case.width}, {case.heads} heads, float32", SUBJECT, None if quick else TARGET)
    return {"Attention, to compiled hand-written": found.headline(SUBJECT)}
