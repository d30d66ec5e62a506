"""A round trip from Shard(1) to Shard(2) and back, forward plus backward, from and to local tensors."""

import functools
from dataclasses import dataclass, replace

import torch
import torch.distributed._functional_collectives as functional
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from tests.helpers.ranks import rank_mesh

from .checks import expect
from .comparison import Headlines, Step, Variant, compare
from .harness import awaited
from .libraries import LIBRARIES, MODES, PLAIN, labelled, on_pieces, pools

SUBJECT = "shardwise, compiled"


@dataclass(frozen=True)
class Case:
    name: str
    piece: tuple[int, ...]
    target: float
    rounds: int
    calls: int


LARGE = Case("Large", piece=(1, 2, 12288, 1536), target=0.4, rounds=12, calls=1)
SMALL = Case("Small", piece=(1, 2, 16, 64), target=1.1, rounds=60, calls=20)


def by_redistribute(x: Tensor) -> Tensor:
    x = x.redistribute(placements=[Shard(2)]) * 2
    return x.redistribute(placements=[Shard(1)]).to_local()


def by_hand(local: Tensor, mesh: DeviceMesh) -> Tensor:
    return exchange(exchange(local, mesh, join=1, cut=2) * 2, mesh, join=2, cut=1)


def exchange(local: Tensor, mesh: DeviceMesh, join: int, cut: int) -> Tensor:
    """The usual even all-to-all. Packing and unpacking copy only where the strides demand it."""
    outgoing = local.unflatten(cut, (mesh.size(), -1)).movedim(cut, 0).contiguous()
    incoming = functional.wait_tensor(functional.all_to_all_single(outgoing, None, None, mesh))
    return incoming.movedim(0, join).flatten(join, join + 1)


@functools.lru_cache(1)
def operands(piece: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    mesh = rank_mesh()
    torch.manual_seed(mesh.get_rank())
    local, upstream = (torch.randn(piece, dtype=torch.bfloat16, device=mesh.device_type) for _ in "xy")
    return local.requires_grad_(), upstream


def build(piece: tuple[int, ...], library: str, mode: str) -> Step:
    local, upstream = operands(piece)
    if library == PLAIN:
        round_trip = functools.partial(MODES[mode](by_hand), mesh=rank_mesh())
    else:
        round_trip = on_pieces(library, by_redistribute, Shard(1), mode)

    def step() -> tuple[Tensor, Tensor]:
        result = round_trip(local)
        (gradient,) = torch.autograd.grad(result, local, upstream)
        return result, awaited(gradient)

    result, gradient = step()
    expect("values", [result], [2 * local])
    expect("gradients", [gradient], [2 * upstream])
    return step


def main(quick: bool) -> Headlines:
    headlines = {}
    names = {PLAIN: "hand-written"} | {library: library for library in LIBRARIES}
    with pools() as run:
        for case in [replace(SMALL, rounds=6)] if quick else [LARGE, SMALL]:
            variants = [
                Variant(labelled(name, library, mode), library, functools.partial(build, case.piece, library, mode))
                for library, name in names.items()
                for mode in ("compiled", "eager")
            ]
            found = compare(run, variants, case.rounds, case.calls)
            found.show(f"Round trip, forward and backward: 2 ranks, {case.piece} bf16 each", SUBJECT, case.target)
            headlines[f"{case.name} reshard, to compiled hand-written"] = found.headline(SUBJECT)
    return headlines
