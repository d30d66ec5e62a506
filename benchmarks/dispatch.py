"""The overhead of small eager ops, with and without a cached plan, and the memory of the plan caches."""

import functools
import gc
import itertools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import Replicate, Shard

from shardwise import ShardTensor
from tests.helpers.ranks import rank_mesh

from .checks import expect
from .comparison import Headlines, Step, Variant, compare
from .harness import print_table
from .libraries import DTENSOR, LIBRARIES, PLAIN, SHARDWISE, Failure, pools, wrapper
from .memory import resident_bytes

TARGET, ROWS, WIDTH, LENGTHS = 0.5, 8, 16, 10_000
KINDS = (PLAIN, *LIBRARIES)


def chain(x: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    return F.gelu(F.linear(x + y, weight)).transpose(0, 1).softmax(-1)


def step_of(library: str, rows: int, backward: bool) -> Step:
    """The weight is frozen, so that no variant communicates and only the overhead is left."""
    mesh, wrap = rank_mesh(), wrapper(library)
    torch.manual_seed(0)
    weight = torch.randn(WIDTH, WIDTH, device=mesh.device_type)
    if library == DTENSOR:  # takes no plain weight
        weight = wrap(weight, mesh, Replicate())
    torch.manual_seed(1 + mesh.get_rank())
    x, y = (wrap(torch.randn(2, rows, WIDTH, device=mesh.device_type), mesh, Shard(1)) for _ in "xy")
    if not backward:
        return lambda: (chain(x, y, weight),)
    upstream = wrap(torch.randn(rows, 2, WIDTH, device=mesh.device_type), mesh, Shard(0))
    x, y = x.requires_grad_(), y.requires_grad_()
    return lambda: torch.autograd.grad(chain(x, y, weight), (x, y), upstream)


def cached(library: str, backward: bool) -> Step:
    step = step_of(library, ROWS, backward)
    if library != PLAIN:
        pieces = [result.to_local() for result in step()]
        expect("gradients" if backward else "values", pieces, step_of(PLAIN, ROWS, backward)(), 1e-4)
    return step


def unplanned(library: str, backward: bool, rounds: int) -> Step:
    """Every call has a length that no call had before, in any library: PhysicsNeMo shares DTensor's plans."""
    cached(library, backward)
    lengths = itertools.count(ROWS + 1 + 2 * KINDS.index(library) + backward, 2 * len(KINDS))
    steps = iter([step_of(library, rows, backward) for rows in itertools.islice(lengths, 1 + rounds)])
    return lambda: next(steps)()


def works(library: str) -> None:
    for backward in (False, True):
        cached(library, backward)


def growth(lengths: int) -> list[int]:
    """Resident bytes after each fifth of the lengths. The pieces are tiny, so that only the caches can grow."""
    mesh, found = rank_mesh(), []
    weight, count = torch.randn(WIDTH, WIDTH, device=mesh.device_type), itertools.count(2)
    for _ in range(5):
        for length in itertools.islice(count, lengths // 5):
            sizes = (length // 100 + 1, length % 100 + 1)
            local = torch.randn(2, sizes[mesh.get_local_rank()], WIDTH, device=mesh.device_type)
            x = ShardTensor.from_local(local, mesh, [Shard(1)], sizes)
            chain(x, x, weight).redistribute(placements=[Shard(2)])
        gc.collect()
        found.append(resident_bytes("VmRSS"))
    return found


def main(quick: bool) -> Headlines:
    rounds, first_calls, lengths = (5, 3, LENGTHS // 10) if quick else (40, 15, LENGTHS)
    title, headlines = f"Add, linear, gelu, transpose and softmax on (2, {ROWS}, {WIDTH}) a rank", {}
    with pools() as run:
        baseline = PLAIN if isinstance(run(DTENSOR, works, DTENSOR), Failure) else DTENSOR
        kinds = sorted(KINDS, key=lambda kind: kind != baseline)
        for backward, passes in ((False, ""), (True, " with backward")):
            variants = [Variant(kind, kind, functools.partial(cached, kind, backward)) for kind in kinds]
            found = compare(run, variants, rounds, calls=100)
            found.show(f"{title}{passes}: cached plans", SHARDWISE, TARGET if baseline == DTENSOR else None, "µs")
            headlines[f"Small ops{passes}, to {baseline}"] = found.headline(SHARDWISE)
        for backward, passes in ((False, ""), (True, " with backward")):
            variants = [
                Variant(kind, kind, functools.partial(unplanned, kind, backward, first_calls)) for kind in kinds
            ]
            compare(run, variants, first_calls).show(f"{title}{passes}: first calls")
    # Ranks on which a peer has run would have its garbage to reuse.
    with pools(env=None) as run:
        sizes = run(SHARDWISE, growth, lengths)[0]
    print_table(
        "Resident memory of one shardwise rank, as that chain and a reshard meet new uneven splits",
        ["Splits seen", "MiB"],
        [[f"{(i + 1) * lengths // 5:,}", f"{size / 2**20:.1f}"] for i, size in enumerate(sizes)],
    )
    return headlines
