"""A round trip from Shard(1) to Shard(2) and back, forward plus backward, from and to local tensors."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.distributed._functional_collectives as functional
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from shardwise import ShardTensor
from shardwise._testing import RankPool, rank_mesh

from .harness import Timings, awaited, interleave, print_table, verdict

BASELINE, SUBJECT = "hand-written, compiled", "shardwise, compiled"


@dataclass(frozen=True)
class Case:
    piece: tuple[int, ...]
    target: float
    rounds: int
    calls: int


LARGE = Case(piece=(1, 2, 12288, 1536), target=0.6, rounds=12, calls=1)
SMALL = Case(piece=(1, 2, 16, 64), target=1.1, rounds=60, calls=20)


def with_shardwise(local: Tensor, mesh: DeviceMesh) -> Tensor:
    batch, time, space, width = local.shape
    whole = (batch, time * mesh.size(), space, width)
    x = ShardTensor.from_local(local, mesh, [Shard(1)], sharding_shapes="chunk", global_shape=whole)
    x = x.redistribute(placements=[Shard(2)]) * 2
    return x.redistribute(placements=[Shard(1)]).to_local()


def with_dtensor(local: Tensor, mesh: DeviceMesh) -> Tensor:
    x = DTensor.from_local(local, mesh, [Shard(1)], run_check=False)
    x = x.redistribute(placements=[Shard(2)]) * 2
    return x.redistribute(placements=[Shard(1)]).to_local()


def by_hand(local: Tensor, mesh: DeviceMesh) -> Tensor:
    return exchange(exchange(local, mesh, join=1, cut=2) * 2, mesh, join=2, cut=1)


def exchange(local: Tensor, mesh: DeviceMesh, join: int, cut: int) -> Tensor:
    """The usual even all-to-all. Packing and unpacking copy only where the strides demand it."""
    outgoing = local.unflatten(cut, (mesh.size(), -1)).movedim(cut, 0).contiguous()
    incoming = functional.wait_tensor(functional.all_to_all_single(outgoing, None, None, mesh))
    return incoming.movedim(0, join).flatten(join, join + 1)


ROUND_TRIPS = {"hand-written": by_hand, "shardwise": with_shardwise, "DTensor": with_dtensor}


def measure(case: Case) -> Timings:
    mesh = rank_mesh()
    torch.manual_seed(mesh.get_rank())
    local, upstream = (torch.randn(case.piece, dtype=torch.bfloat16, device=mesh.device_type) for _ in "xy")
    local.requires_grad_()

    def step(round_trip: Callable[[Tensor, DeviceMesh], Tensor]) -> tuple[Tensor, Tensor]:
        result = round_trip(local, mesh)
        (gradient,) = torch.autograd.grad(result, local, upstream)
        return result, awaited(gradient)

    variants = {}
    for name, round_trip in ROUND_TRIPS.items():
        compiled = torch.compile(round_trip, fullgraph=True, dynamic=False)
        variants[f"{name}, compiled"] = functools.partial(step, compiled)
        variants[f"{name}, eager"] = functools.partial(step, round_trip)
    for name, variant in variants.items():
        result, gradient = variant()
        assert torch.equal(result, 2 * local), f"{name} gives wrong values"
        assert torch.equal(gradient, 2 * upstream), f"{name} gives a wrong gradient"
    return interleave(variants, case.rounds, case.calls)


def main(quick: bool) -> None:
    cases = [replace(SMALL, rounds=6)] if quick else [LARGE, SMALL]
    with RankPool(2) as pool:
        for case in cases:
            timings = Timings.of_slowest(pool.run(measure, case, timeout=1800))
            rows = []
            for name in timings.seconds:
                ratio = timings.ratio(name, BASELINE)
                target = verdict(ratio, case.target) if name == SUBJECT else ""
                rows.append([name, f"{timings.milliseconds(name):.2f}", f"{ratio:.2f}", target])
            print_table(
                f"Round trip, forward and backward: 2 {pool.device_type} ranks, {case.piece} bf16 each",
                ["Variant", "ms", "To compiled hand-written", "Target"],
                rows,
            )
