"""What a late peer costs a rank that has other work to do, inside one compiled function.

The source uses the collective's result before it starts on that work. Waiting there would add the
whole delay; waiting as late as the data allows hides it.
"""

import functools
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from shardwise import ShardTensor, collectives
from shardwise._testing import RankPool, rank_mesh

from .harness import Timings, awaited, interleave, print_table

DELAY = 0.1
BASELINE = "work alone"
PIECE = (1, 2, 512, 256)


def work(matrix: Tensor) -> Tensor:
    result = matrix
    for _ in range(4):
        result = result @ matrix
    return result


def work_alone(local: Tensor, matrix: Tensor, mesh: DeviceMesh) -> tuple[Tensor, Tensor]:
    return local * 2, work(matrix)


def beside_all_reduce(local: Tensor, matrix: Tensor, mesh: DeviceMesh) -> tuple[Tensor, Tensor]:
    return collectives.all_reduce(local, "sum", mesh) * 2, work(matrix)


def beside_reshard(local: Tensor, matrix: Tensor, mesh: DeviceMesh) -> tuple[Tensor, Tensor]:
    batch, steps, space, width = local.shape
    whole = (batch, steps * mesh.size(), space, width)
    x = ShardTensor.from_local(local, mesh, [Shard(1)], sharding_shapes="chunk", global_shape=whole)
    return x.redistribute(placements=[Shard(2)]).to_local() * 2, work(matrix)


FUNCTIONS = {
    BASELINE: work_alone,
    "work and all_reduce": beside_all_reduce,
    "work and reshard": beside_reshard,
}


def side_that_outlasts_delay(device: str) -> int:
    """A matrix size whose work takes about twice the delay: less work could not hide it."""
    side = 256
    while True:
        matrix = torch.eye(side, device=device)
        awaited(work(matrix))
        began = time.perf_counter()
        awaited(work(matrix))
        if time.perf_counter() - began > 2 * DELAY:
            return side
        side = side * 5 // 4


def measure(rounds: int) -> Timings:
    mesh = rank_mesh()
    late = mesh.get_rank() == 1
    local = torch.ones(PIECE, device=mesh.device_type)
    # The late rank has next to no work, so that the two do not compete for a core.
    side = 8 if late else side_that_outlasts_delay(mesh.device_type)
    matrix = torch.eye(side, device=mesh.device_type)

    def step(function: Callable[..., tuple[Tensor, Tensor]]) -> list[Tensor]:
        if late:
            time.sleep(DELAY)
        return [awaited(result) for result in function(local, matrix, mesh)]

    variants = {}
    for name, function in FUNCTIONS.items():
        variants[name] = functools.partial(step, torch.compile(function, fullgraph=True, dynamic=False))
        for got, want in zip(variants[name](), step(function)):
            assert torch.equal(got, want), f"{name} differs between compiled and eager code"
    return interleave(variants, rounds)


def main(quick: bool) -> None:
    with RankPool(2) as pool:
        early, _ = pool.run(measure, 3 if quick else 15, timeout=900)
    unhidden = 1 + 1e3 * DELAY / early.milliseconds(BASELINE)
    print_table(
        f"The early one of 2 {pool.device_type} ranks, with its peer {1e3 * DELAY:.0f} ms late "
        f"(waiting before the work would give {unhidden:.2f})",
        ["Compiled function", "ms", "To the work alone"],
        [[name, f"{early.milliseconds(name):.1f}", f"{early.ratio(name, BASELINE):.2f}"] for name in FUNCTIONS],
    )
