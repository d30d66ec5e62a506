"""Nothing gets a figure before its numbers are known to be right."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import Placement

from shardwise._testing import rank_mesh


class WrongNumbers(Exception):
    pass


def expect(what: str, got: Sequence[Tensor], want: Sequence[Tensor], tolerance: float = 0.0) -> None:
    """Each tensor may be off by `tolerance` times its largest entry."""
    for found, wanted in zip(got, want, strict=True):
        found, wanted = found.detach(), wanted.detach()
        if found.shape != wanted.shape:
            raise WrongNumbers(f"gives {what} of a wrong shape")
        if not ((found - wanted).abs().max() <= tolerance * wanted.abs().max() if tolerance else found.equal(wanted)):
            raise WrongNumbers(f"gives wrong {what}")


def own_part(whole: Tensor, dim: int) -> Tensor:
    return whole.chunk(dist.get_world_size(), dim)[dist.get_rank()]


def ramp(shape: Sequence[int], placement: Placement) -> Tensor:
    """This rank's piece of a tensor of whole numbers that rise at another rate along each dim."""
    device = rank_mesh().device_type
    axes = [(2 * dim + 1) * torch.arange(n, dtype=torch.float32, device=device) for dim, n in enumerate(shape)]
    axes = [own_part(axis, 0) if placement.is_shard(dim) else axis for dim, axis in enumerate(axes)]
    return sum(axis.view(-1, *[1] * (len(shape) - 1 - dim)) for dim, axis in enumerate(axes))
