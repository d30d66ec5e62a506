"""A graph that writes to an input refuses another input in the same memory, however the two were made."""

import numpy as np
import pytest
import torch
from torch.distributed.tensor import Shard
from torch.testing import assert_close

from shardwise import ShardError, ShardTensor

pytestmark = pytest.mark.cpu_only


def write_then_read(x, a, b):
    a.mul_(2)
    return x.sum() + b.sum()


@pytest.mark.mesh(2)
@pytest.mark.parametrize("kind", ["plain", "numpy", "split"])
def test_inputs_that_come_to_overlap_are_refused(mesh, kind):
    def pair(first, second):
        array = np.ones(12, np.float32)
        memory = torch.from_numpy(array)
        a, b = (memory[part] if kind == "plain" else torch.from_numpy(array[part]) for part in (first, second))
        return ShardTensor.from_local(a, mesh, [Shard(0)]) if kind == "split" else a, b

    x = ShardTensor.from_local(torch.ones(3), mesh, [Shard(0)])
    run = torch.compile(write_then_read, backend="aot_eager", fullgraph=True)
    assert_close(run(x, *pair(slice(0, 5), slice(5, 10))), torch.tensor(11.0))
    for first, second in ((slice(0, 5), slice(4, 9)), (slice(6, 11), slice(2, 7)), (slice(1, 6), slice(1, 6))):
        with pytest.raises(ShardError, match="shares memory"):
            run(x, *pair(first, second))
