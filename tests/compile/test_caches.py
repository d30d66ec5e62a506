"""Compiled code from a warm cache, in new processes, is right for sizes that the first run never saw."""

import os
from pathlib import Path

import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.distributed.tensor import Shard

from shardwise import ShardTensor
from shardwise._compat.versions import before
from shardwise._testing import RankPool, rank_mesh
from tests.compare import check, split


def run(lengths):
    mesh = rank_mesh()
    torch.manual_seed(0)

    def on_split(x, weight):
        return F.linear(x, weight).transpose(0, 1).softmax(0)

    def on_local(local):
        return ShardTensor.from_local(local, mesh, [Shard(1)]).redistribute(placements=[Shard(2)]).to_local()

    weight = torch.randn(4, 4, device=mesh.device_type, requires_grad=True)
    compiled = [torch.compile(function, fullgraph=True, dynamic=True) for function in (on_split, on_local)]
    for length, kind in lengths:
        whole = torch.randn(3, length, 4, device=mesh.device_type, requires_grad=True)
        part = split(whole, mesh, 1, kind)
        check(on_split, [whole, weight], [part, weight], run=compiled[0])
        assert torch.equal(compiled[1](part.to_local().detach()), whole.chunk(2, 2)[mesh.get_local_rank()])
    assert not counters["aot_autograd"]["autograd_cache_saved"], "that cache loses the guards on the pieces' sizes"
    return counters["inductor"]["fxgraph_cache_hit"]


def built_kernels():
    folder = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])
    return {path: path.stat().st_mtime_ns for kind in ("so", "cubin") for path in folder.rglob(f"*.{kind}")}


def test_warm_cache():
    with RankPool(2) as pool:
        pool.run(run, [(10, "chunk")], timeout=400)
    cold = built_kernels()
    with RankPool(2) as pool:
        pool.run(run, [(10, "chunk")], timeout=400)
        assert cold and built_kernels() == cold
        hits = pool.run(run, [(21, "ragged"), (13, "chunk")], timeout=400)
    # Torch 2.14 reuses only the kernels of graphs with collectives.
    assert min(hits) >= 3 or before("2.16"), hits
