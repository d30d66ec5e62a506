"""Users' scripts, for torchrun to start by name. They cover how a job begins, how it fails and how it ends."""

import os
import socket
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

import shardwise
from gpu_check.capture import captured_step
from gpu_check.layers import LAYERS
from gpu_check.parallel import compare_updates, convolutions, images, loss_of, state_of, train
from gpu_check.trainers import with_lightning, with_transformers
from shardwise.testing._worker import without_tf32

BACKEND = "backend: "
"""The start of the line in which a job names its backend."""


def _init() -> DeviceMesh:
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname()
    with patch.object(socket, "gethostname", lambda: host):
        return shardwise.init(timeout=120)


def _one_layer() -> None:
    LAYERS["group norm"](_init(), "float32")


def _capture() -> None:
    """The graph is still alive when the process ends, so the exit must not wait for it."""
    globals()["graph"] = captured_step(_init(), "float32", compiled=False)


def _loader() -> None:
    """A worker cuts the samples, and they reach the GPU from pinned memory."""
    device, samples = _init().device_type, images(6)
    plain, model = convolutions().to(device), shardwise.sync(convolutions().to(device))
    start, loader = state_of(plain), shardwise.DataLoader(list(samples), 2, batch_size=2, num_workers=1)

    def loss(model: torch.nn.Module, x: Tensor) -> Tensor:
        assert isinstance(x, shardwise.ShardTensor) and x.device.type == device, "a batch is not split on the device"
        return loss_of(model, x)

    train(model, loader, loss)
    train(plain, samples.to(device).split(2))
    compare_updates(start, state_of(model), state_of(plain))


def _diverging(cause: str) -> None:
    """At the third step, the last rank makes one collective more, or has other data. Every rank must be told."""
    device, rank = _init().device_type, dist.get_rank()
    model, steps = shardwise.sync(convolutions().to(device)), []
    try:
        for step, batch in enumerate(images(8, 1).to(device)):
            is_odd = step == 2 and rank == dist.get_world_size() - 1
            x = shardwise.shard(batch + (is_odd and cause == "different data"), 2)
            if is_odd and cause == "different calls":
                x.amax().item()
            loss = loss_of(model, x)
            loss.backward()
            steps.append(loss.item())
    except shardwise.ShardError as error:
        assert cause in str(error) and __file__ in str(error), "the error lacks the cause or the script's line"
        assert 2 <= len(steps) <= 4, f"rank {rank} raised after {len(steps)} steps"
    else:
        raise AssertionError(f"rank {rank} raised no ShardError")


class Job(NamedTuple):
    script: Callable[[], None]
    ranks: int = 2
    library: str = "torch"
    apart: bool = True
    """Whether ranks that share a device act as separate nodes, so that they get NCCL all the same."""


JOBS = {
    "torchrun, a CUDA graph and then a clean exit": Job(_capture),
    "torchrun, one rank makes an extra collective": Job(partial(_diverging, "different calls")),
    "torchrun, one rank has other data": Job(partial(_diverging, "different data")),
    "torchrun, DataLoader": Job(_loader),
    "torchrun, Lightning": Job(with_lightning, library="lightning"),
    "torchrun, Transformers' Trainer": Job(with_transformers, library="transformers"),
    "torchrun, init on 2 ranks": Job(_one_layer, apart=False),
    "torchrun, init on 1 rank": Job(_one_layer, ranks=1, apart=False),
}
"""The most important come first."""


def main(job: Job) -> None:
    rank = os.environ["RANK"]
    if job.apart and job.ranks > torch.cuda.device_count():
        os.environ.update(NCCL_HOSTID=f"node-{rank}", NCCL_NET="Socket")
        os.environ.update(GROUP_RANK=rank, LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    without_tf32()
    job.script()
    if rank == "0":
        print(f"\n{BACKEND}{dist.get_backend_config()}", flush=True)


if __name__ == "__main__":
    main(JOBS[sys.argv[1]])
