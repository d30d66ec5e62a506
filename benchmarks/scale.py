"""One rank's costs on 8, 64 and 512 ranks. The other ranks are torch's fake process group, which moves no data.

The rank's piece and its arithmetic are the same on every mesh, so that only the work of planning can grow.
"""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.utils import fresh_cache
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from shardwise import ShardTensor
from shardwise._torch.distributed import fake_world
from tests.helpers.traffic import traffic

from .harness import Ratio, Timings, interleave, print_table, timing_pool, verdict

RANKS, OWN = (8, 64, 512), 1
COMPILE_TARGET, CACHED_TARGET, TOKENS = 3.0, 1.2, 1024


@dataclass(frozen=True)
class Case:
    dim: int
    shape: Callable[[int], tuple[int, ...]]
    """Of this rank's piece, given the number of ranks."""
    run: Callable[[Tensor], Tensor]

    def split(self, mesh: DeviceMesh, variant: int = 0) -> Tensor:
        """Uneven pieces. Each `variant` lengthens the last one, so that it has no cached plan."""
        shape = self.shape(mesh.size())
        sizes = [shape[self.dim] + (1, 0, 0, -1)[rank % 4] for rank in range(mesh.size())]
        sizes[-1] += variant
        return ShardTensor.from_local(torch.randn(shape), mesh, [Shard(self.dim)], sizes).requires_grad_()


def cases() -> dict[str, Case]:
    matrix, kernel, projection = torch.randn(16, 16), torch.randn(8, 8, 3, 3), torch.randn(24, 8)

    def reshard(x: Tensor) -> Tensor:
        return (x.redistribute(placements=[Shard(1)]) * 2).redistribute(placements=[Shard(0)])

    def attention(x: Tensor) -> Tensor:
        q, k, v = F.linear(x, projection).transpose(1, 2).chunk(3, -1)
        return x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)

    return {
        "Small ops": Case(1, lambda ranks: (2, 8, 16), lambda x: F.gelu(F.linear(x + x, matrix)).softmax(-1)),
        "Reshard": Case(0, lambda ranks: (8, 4096), reshard),
        "Halo conv": Case(2, lambda ranks: (1, 8, 16, 32), lambda x: F.conv2d(x, kernel, stride=2, padding=1)),
        "Attention": Case(1, lambda ranks: (1, TOKENS // ranks, ranks, 8), attention),
    }


def deliver_zeros(group: dist.ProcessGroup, got: Tensor, *others: object) -> SimpleNamespace:
    """The fake group's all-to-all makes up data peer by peer and never says that it is done. Neither is our cost."""
    got.zero_()
    return SimpleNamespace(get_future=lambda: SimpleNamespace(done=lambda: True), wait=lambda: True)


@contextlib.contextmanager
def meshes(counts: tuple[int, ...]) -> Iterator[dict[str, DeviceMesh]]:
    with fake_world(OWN, max(counts)), patch.object(dist.ProcessGroup, "alltoall_base", deliver_zeros):
        yield {str(count): DeviceMesh("cpu", list(range(count))) for count in counts}


def step(run: Callable[[Tensor], Tensor], x: Tensor) -> None:
    y = run(x)
    torch.autograd.grad(y, x, y.detach())


def eager(name: str, rounds: int) -> tuple[Timings, Timings, list[str]]:
    """The first step on a new split, a later one, and what a step sends."""
    case = cases()[name]
    with meshes(RANKS) as by_count:
        fresh = {n: iter([case.split(mesh, 1 + i) for i in range(6)]) for n, mesh in by_count.items()}
        first = interleave({n: lambda xs=xs: step(case.run, next(xs)) for n, xs in fresh.items()}, 5)
        steps = {n: functools.partial(step, case.run, case.split(mesh)) for n, mesh in by_count.items()}
        cached, sent = interleave(steps, rounds, calls=10), []
        for again in steps.values():
            with traffic() as seen:
                again()
            sent.append(f"{seen.sent:,}")
    return first, cached, sent


def compiled(name: str, inductor: bool) -> tuple[list[int], list[float]]:
    """The nodes of the forward and backward graphs, and the seconds to compile both, with dynamic sizes."""
    case, nodes, seconds = cases()[name], [], []

    def count(graph: torch.fx.GraphModule, inputs: object) -> object:
        nodes[-1] += len(graph.graph.nodes)
        return make_boxed_func(graph)

    with meshes(RANKS) as by_count:
        for mesh in itertools.chain([by_count["8"]], by_count.values()):  # the first also loads the compiler
            torch.compiler.reset()
            nodes.append(0)
            x, backend = case.split(mesh), "inductor" if inductor else aot_autograd(fw_compiler=count)
            torch._dynamo.maybe_mark_dynamic(x, case.dim)
            with fresh_cache():
                began = time.perf_counter()
                step(torch.compile(case.run, fullgraph=True, backend=backend), x)
                seconds.append(time.perf_counter() - began)
    return nodes[1:], seconds[1:]


def main(quick: bool) -> None:
    rows, counts = [], [str(count) for count in RANKS]

    def add(name: str, measure: str, values: list[str], ratio: float | None = None, target: float = 0) -> None:
        cell = ratio if isinstance(ratio, Ratio) else f"{ratio:.2f}" if ratio else ""
        rows.append([name, measure, *values, cell, verdict(ratio, target) if target else ""])

    with timing_pool(1, "cpu") as pool:
        for name in cases():
            ((first, cached, sent),) = pool.run(eager, name, 3 if quick else 40, timeout=600)
            for measure, timings, target in (("First step, ms", first, 0), ("Cached step, ms", cached, CACHED_TARGET)):
                times = [f"{timings.milliseconds(count):.2f}" for count in counts]
                add(name, measure, times, timings.ratio(counts[-1], counts[0]), target)
            if name == "Small ops":
                continue
            add(name, "Bytes sent", sent)
            for inductor in (False,) if quick else (False, True):
                ((nodes, seconds),) = pool.run(compiled, name, inductor, timeout=1200)
                if not inductor:
                    add(name, "Graph nodes", list(map(str, nodes)), nodes[-1] / nodes[0])
                measure = "Compiling with Inductor, s" if inductor else "Tracing alone, s"
                add(name, measure, [f"{s:.1f}" for s in seconds], seconds[-1] / seconds[0], COMPILE_TARGET)
    header = ["Job", "Measure", *(f"{count} ranks" for count in RANKS), "512 to 8", "Target"]
    print_table("Forward and backward on one rank of a pretended mesh", header, rows)
