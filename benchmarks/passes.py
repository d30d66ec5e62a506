"""The passes over memory that a split layer makes, forward and backward, beside the plain layer on the piece."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

import shardwise
from shardwise._ops import fusing
from shardwise.testing._pool import RankPool
from tests.helpers.counting import among_fake_ranks
from tests.helpers.cuda_norms import norms_as_on_cuda

from .harness import start_table, verdict
from .kernels import QUIET, Kernel, kernels_of
from .stock_models import matching

CHANNELS, ROWS, RANKS = 32, 256, 4
CONVOLUTION, NORM = 1.15, 1.5
IMAGE, VOLUME = (2, CHANNELS, RANKS * ROWS, 128), (1, CHANNELS, RANKS * ROWS, 8, 32)


class Layer(NamedTuple):
    build: Callable[[], nn.Module]
    target: float | None = None
    """The most bytes, to the plain layer's."""
    shape: tuple[int, ...] = IMAGE


LAYERS = {
    "Convolution, 3 x 3": Layer(lambda: nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1), CONVOLUTION),
    "Convolution, stride 2": Layer(lambda: nn.Conv2d(CHANNELS, 2 * CHANNELS, 3, 2, 1), CONVOLUTION),
    "Convolution, 3-D": Layer(lambda: nn.Conv3d(CHANNELS, CHANNELS, 3, padding=1), CONVOLUTION, VOLUME),
    "Convolution, depthwise 7 x 7": Layer(
        lambda: nn.Conv2d(CHANNELS, CHANNELS, 7, padding=3, groups=CHANNELS), CONVOLUTION
    ),
    "Padding, then convolution": Layer(
        lambda: nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(CHANNELS, CHANNELS, 3)), CONVOLUTION
    ),
    "Batch norm": Layer(lambda: nn.BatchNorm2d(CHANNELS), NORM),
    "Group norm": Layer(lambda: nn.GroupNorm(8, CHANNELS), NORM),
    "Instance norm": Layer(lambda: nn.InstanceNorm2d(CHANNELS, affine=True), NORM),
    "Max pooling, 3 x 3 by 2": Layer(lambda: nn.MaxPool2d(3, 2, 1)),
    "Average pooling, 3 x 3": Layer(lambda: nn.AvgPool2d(3, 1, 1)),
    "Nearest resizing by 2": Layer(lambda: nn.Upsample(scale_factor=2)),
    "Bilinear resizing by 2": Layer(lambda: nn.Upsample(scale_factor=2, mode="bilinear")),
    "The same, corners aligned": Layer(lambda: nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)),
    "Dropout": Layer(lambda: _FusedDropout()),
}


class _FusedDropout(nn.Module):
    """The op that `nn.Dropout` calls on a GPU."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.native_dropout(x, 0.1, True)[0]


def both_passes(layer: nn.Module, x: Tensor) -> tuple[list[Kernel], list[Kernel]]:
    """Return the kernels of forward and of backward, after a step that fills the caches."""
    leaves, results = [x.requires_grad_(), *layer.parameters()], [layer(x)]
    upstream = torch.ones_like(results[0])

    def backward() -> None:
        torch.autograd.grad(results.pop(), leaves, upstream)

    backward()
    return kernels_of(lambda: results.append(layer(x))), kernels_of(backward)


def row_of(name: str, dtype: torch.dtype, cuda_norms: bool = True) -> list[str]:
    layer, whole = LAYERS[name].build().to(dtype), torch.ones(LAYERS[name].shape, dtype=dtype)
    # A fused op counts as one kernel, compiled or not. The tests check that the compiler makes it one.
    as_on_a_gpu = patch.object(fusing, "DEVICE_TYPES", {"cpu"})
    norms = norms_as_on_cuda() if cuda_norms else nullcontext()
    with among_fake_ranks(1, RANKS) as mesh, as_on_a_gpu, norms, torch.compiler.set_stance("force_eager"):
        x = shardwise.shard(whole, 2, mesh).clone()
        piece = x.to_local().clone()
        split, plain = both_passes(layer, x), both_passes(layer, piece)

    def passes(kernels: Sequence[Kernel]) -> float:
        return sum(kernel.bytes + kernel.read_again for kernel in kernels) / piece.nbytes

    ours, theirs, target = split[0] + split[1], plain[0] + plain[1], LAYERS[name].target
    ratio, excess = passes(ours) / passes(theirs), Counter[str]()
    for sign, kernels in ((1, ours), (-1, theirs)):
        for kernel in kernels:
            excess[kernel.name] += sign * passes([kernel])
    return [
        *(f"{passes(a):.1f} ({passes(b):.1f})" for a, b in zip(split, plain)),
        f"{len(ours)} ({len(theirs)})",
        f"{ratio:.2f}",
        verdict(ratio, target) if target else "",
        f"{sum(kernel.bytes for kernel in ours) / sum(kernel.bytes for kernel in theirs):.2f}",
        ", ".join(f"{kernel} {count:.1f}" for kernel, count in excess.most_common(3) if count >= 0.1),
    ]


def main(quick: bool, models: Sequence[str] = ()) -> None:
    if not (names := matching(LAYERS, models)):
        return
    title = (
        f"Passes over a piece of {ROWS} rows on rank 1 of {RANKS}, with the plain layer's in brackets. "
        "A kernel makes one pass over each operand and result, but a whole norm reads twice. "
        "The path is a GPU's, except where the type says otherwise"
    )
    header = ["Layer", "Type", "Forward", "Backward", "Kernels", "Ratio of bytes", "Target"]
    header += ["Without second reads", "Kernels with most excess"]
    print_row = start_table(title, header, [max(map(len, names)), 20, 11, 11, 7, 0, 20, 0, 60])
    with RankPool(1, device_type="cpu", env=QUIET) as pool:
        for name in names:
            for dtype in (torch.bfloat16,) if quick else (torch.bfloat16, torch.float32):
                for cuda_norms in (True, False) if LAYERS[name].target == NORM else (True,):
                    kind = str(dtype).removeprefix("torch.") + ("" if cuda_norms else ", CPU's path")
                    print_row([name, kind, *pool.run(row_of, name, dtype, cuda_norms)[0]])
