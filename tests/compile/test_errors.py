"""An error inside one rank's graph reaches the others, although that rank makes no further call."""

import time

import pytest
import torch

import shardwise
from shardwise import ShardError


@pytest.mark.mesh(2, timeout=60)
@pytest.mark.cpu_only
def test_an_index_out_of_range_in_one_ranks_graph_reaches_its_peer(mesh, tmp_path):
    run = torch.compile(lambda x, index: x.gather(1, index).sum(), backend="aot_eager", fullgraph=True)
    x, told = shardwise.shard(torch.ones(4, 3), 0, mesh), tmp_path / "told"
    index = shardwise.shard(torch.tensor([[0], [1], [2], [7]]), 0, mesh)
    assert run(x, index % 3) == 4
    if mesh.get_local_rank():
        with pytest.raises(RuntimeError, match="index 7 is out of bounds"):
            run(x, index)
        while not told.exists():
            time.sleep(0.05)
    else:
        with pytest.raises(ShardError, match="index 7 is out of bounds"):
            run(x, index)
        told.touch()
    shardwise.init()
