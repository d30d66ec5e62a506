"""What a late peer costs a rank that has other work to do, inside one compiled function.

The source uses the collective's result before it starts on that work. Waiting there would add the
whole delay; waiting as late as the data allows hides it.
"""

import functools
import itertools
import operator
import time

import torch
from torch import Tensor
from torch.distributed.tensor import Partial, Replicate, Shard

from shardwise import collectives
from tests.helpers.ranks import rank_mesh

from .checks import expect, ramp
from .comparison import Step, Variant, compare
from .harness import awaited
from .libraries import LIBRARIES, PLAIN, SHARDWISE, labelled, on_pieces, pools

DELAY = 0.1
WHOLE = (1, 4, 512, 256)
MOVES = {"none": (Shard(1), Shard(1)), "all-reduce": (Partial(), Replicate()), "reshard": (Shard(1), Shard(2))}


def work(matrix: Tensor) -> Tensor:
    result = matrix
    for _ in range(4):
        result = result @ matrix
    return result


def side_that_outlasts_delay() -> int:
    """A matrix size whose work takes about twice the delay: less work could not hide it."""
    side, device = 256, rank_mesh().device_type
    while True:
        matrix = torch.eye(side, device=device)
        awaited(work(matrix))
        began = time.perf_counter()
        awaited(work(matrix))
        if time.perf_counter() - began > 2 * DELAY:
            return side
        side = side * 5 // 4


def build(side: int, library: str, traffic: str) -> Step:
    mesh, local = rank_mesh(), ramp(WHOLE, Shard(1))
    late = mesh.get_rank() == 1
    # The late rank has next to no work, so that the two do not compete for a core.
    matrix = torch.eye(8 if late else side, device=mesh.device_type)

    source, target = MOVES[traffic]
    # Shardwise has an all-reduce of plain tensors. The peers reduce by leaving Partial.
    on_plain = (library, traffic) == (SHARDWISE, "all-reduce")

    def beside(x: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
        if on_plain:
            x = collectives.all_reduce(x, "sum", mesh)
        elif library != PLAIN:
            x = x.redistribute(placements=[target]).to_local()
        return x * 2, work(matrix)

    both = on_pieces(PLAIN if on_plain else library, beside, source, "compiled")

    def step() -> list[Tensor]:
        if late:
            time.sleep(DELAY)
        return [awaited(result) for result in both(local, matrix)]

    moved = sum(ramp(WHOLE, target).chunk(mesh.size(), 1)) if source.is_partial() else ramp(WHOLE, target)
    expect("values", step(), [2 * moved, matrix])
    return step


def main(quick: bool) -> None:
    ways = {"work alone, compiled": (PLAIN, "none")}
    for library, traffic in itertools.product(LIBRARIES, ("all-reduce", "reshard")):
        ways[labelled(f"{library}, {traffic}", library, "compiled")] = library, traffic
    with pools() as run:
        side = max(run(PLAIN, side_that_outlasts_delay))
        variants = [Variant(name, way[0], functools.partial(build, side, *way)) for name, way in ways.items()]
        found = compare(run, variants, 3 if quick else 15, combine=operator.itemgetter(0))
    unhidden = 1 + 1e3 * DELAY / found.results[variants[0]].milliseconds
    found.show(
        f"Work beside a collective, on the early one of 2 ranks; the other is {1e3 * DELAY:.0f} ms late "
        f"(waiting before the work would give {unhidden:.2f})"
    )
