"""Nothing gets a figure before its numbers are known to be right."""

from collections.abc import Mapping, Sequence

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


def expect_gradients(got: Mapping[str, Tensor], exact: Mapping[str, Tensor], rounded: Mapping[str, Tensor]) -> None:
    """Compare gradients, by name, with one process's in float32 (`exact`) and in the precision at hand (`rounded`).

    Each may be 3 times as far from the exact one as the rounded one is. It may also be off by 2%, since rounding flips
    a few ReLUs, and by a thousandth of the median gradient, since some are zero but for rounding.
    """
    if got.keys() != exact.keys():
        raise WrongNumbers(f"gives no gradient, or one too many, for {min(got.keys() ^ exact.keys())}")
    floor = 1e-3 * torch.stack([gradient.norm() for gradient in exact.values()]).median()
    for name, wanted in exact.items():
        if not (got[name] - wanted).norm() <= 3 * (rounded[name] - wanted).norm() + 2e-2 * wanted.norm() + floor:
            raise WrongNumbers(f"gives a wrong gradient for {name}")


def own_part(whole: Tensor, dim: int) -> Tensor:
    return whole.chunk(dist.get_world_size(), dim)[dist.get_rank()]


def ramp(shape: Sequence[int], placement: Placement) -> Tensor:
    """This rank's piece of a tensor of whole numbers that rise at another rate along each dim."""
    device = rank_mesh().device_type
    axes = [(2 * dim + 1) * torch.arange(n, dtype=torch.float32, device=device) for dim, n in enumerate(shape)]
    axes = [own_part(axis, 0) if placement.is_shard(dim) else axis for dim, axis in enumerate(axes)]
    return sum(axis.view(-1, *[1] * (len(shape) - 1 - dim)) for dim, axis in enumerate(axes))
