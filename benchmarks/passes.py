"""The kernels and bytes of a split layer's forward pass in bfloat16, on the path that a GPU takes."""

from collections.abc import Callable
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

import shardwise
from shardwise._ops import fusing
from shardwise._testing import RankPool
from shardwise._testing.counting import Kernels, among_fake_ranks

from .harness import print_table, verdict

SHAPE, TARGET = (2, 64, 256, 64), 3.0

LAYERS: dict[str, Callable[[Tensor, Tensor], object]] = {
    "Batch norm": lambda x, weight: F.batch_norm(x, None, None, weight, weight, True),
    "Group norm": lambda x, weight: F.group_norm(x, 8, weight, weight),
    "Dropout": lambda x, _: torch.native_dropout(x, 0.1, True),
    "Bilinear resizing by 2": lambda x, _: F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
}


def counted(name: str) -> list[tuple[int, float]]:
    """Kernels, and bytes for an element of the input: split, and then plain on the piece."""
    found, weight = [], torch.ones(SHAPE[1], dtype=torch.bfloat16)
    # A fused op counts as one kernel, compiled or not. The tests check that the compiler makes it one.
    as_on_a_gpu = patch.object(fusing, "DEVICE_TYPES", {"cpu"})
    with among_fake_ranks(1, 4) as mesh, as_on_a_gpu, torch.compiler.set_stance("force_eager"):
        split = shardwise.shard(torch.randn(SHAPE).bfloat16(), 2, mesh).clone()
        for x in (split, split.to_local()):
            LAYERS[name](x, weight)
            with Kernels() as kernels:
                LAYERS[name](x, weight)
            found.append((kernels.count, kernels.bytes / split.to_local().numel()))
    return found


def main(quick: bool) -> None:
    rows = []
    with RankPool(1, device_type="cpu") as pool:
        for name in LAYERS:
            ((ours, plain),) = pool.run(counted, name)
            cells = [f"{ours[0]} ({plain[0]})", f"{ours[1]:.1f} ({plain[1]:.1f})"]
            rows.append([name, *cells, verdict(ours[1] / plain[1], TARGET)])
    header = ["Layer", "Kernels (plain)", "Bytes an element (plain)", "Ratio of bytes"]
    print_table(f"Forward in bfloat16 on rank 1 of 4, of {SHAPE} split by height", header, rows)
