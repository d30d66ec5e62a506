"""The training loop, which one process runs on the whole field and each rank runs on its piece."""

import logging
import time
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

from shardwise import ShardTensor
from shardwise.testing._worker import rank_device

from .field import Field
from .model import TIME, SpaceTimeTransformer, Splits


def train_whole(field: Field, splits: Splits, steps: int) -> list[float]:
    """Train eagerly in this process, on plain tensors, and return each step's loss."""
    values = field.read(0, field.shape[TIME])
    return [loss for loss, _ in _train(values[:, :-1], values[:, 1:], splits, steps, compiled=False)]


def train_split(field: Field, splits: Splits, expected: Sequence[float]) -> list[tuple[float, float]]:
    """Train as one rank, and return each step's loss and seconds. Rank 0 prints them beside the expected losses."""
    # On a machine that has CUDA's tools but no GPU, the compiler would warn of that, although the demo needs none.
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    mesh = init_device_mesh(rank_device(), (dist.get_world_size(),))
    rank = mesh.get_local_rank()
    start = sum(splits.time[:rank])
    # One step more than this rank's share, since each step's target is the next.
    values = field.read(start, start + splits.time[rank] + 1).to(mesh.device_type)
    inputs, targets = (
        ShardTensor.from_local(piece.contiguous(), mesh, [Shard(TIME)]) for piece in (values[:, :-1], values[:, 1:])
    )

    history = []
    for step, (loss, seconds) in enumerate(_train(inputs, targets, splits, len(expected), compiled=True)):
        history.append((loss, seconds))
        if rank == 0:
            if step == 0:
                print(f"\nstep  {mesh.size()} ranks   one process  difference  step time")
            losses = f"{loss:8.6f}  {expected[step]:11.6f}  {abs(loss - expected[step]):10.1e}"
            duration = f"{seconds * 1e3:6.0f} ms" if step else f"{seconds:6.0f} s, with compiling"
            print(f"{step + 1:4}  {losses}  {duration}", flush=True)
    return history


def _train(
    inputs: Tensor, targets: Tensor, splits: Splits, steps: int, *, compiled: bool
) -> Iterator[tuple[float, float]]:
    torch.manual_seed(0)
    model = SpaceTimeTransformer(inputs.shape[-1], splits).to(inputs.device)
    # Adam would hide a gradient that is wrong by a constant factor; SGD shows it in the next loss.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.8)

    def loss_of(inputs: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(model(inputs), targets)

    forward = torch.compile(loss_of, fullgraph=True) if compiled else loss_of
    for _ in range(steps):
        began = time.perf_counter()
        optimizer.zero_grad()
        loss = forward(inputs, targets)
        loss.backward()
        optimizer.step()
        yield loss.item(), time.perf_counter() - began
