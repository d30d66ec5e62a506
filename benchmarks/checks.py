"""Nothing gets a figure before its numbers are known to be right."""

from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import Placement

from tests.helpers.ranks import rank_mesh

AT_THE_CUT = "the input at the cut"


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


def expect_gradients(
    got: Mapping[str, Tensor], exact: Mapping[str, Tensor], rounded: Mapping[str, Tensor], in_bfloat16: bool
) -> None:
    """Compare gradients, by name, with one process's in float32 (`exact`) and in bfloat16 (`rounded`).

    Each may be 5% from the exact one, since rounding flips a few ReLUs. In bfloat16 a weight's may also be 3 times as
    far as the rounded one is, and the input's at the cut 1.5 times, which a missing halo exceeds.
    """
    if got.keys() != exact.keys():
        raise WrongNumbers(f"gives no gradient, or one too many, for {min(got.keys() ^ exact.keys())}")
    typical = torch.stack([gradient.norm() for gradient in exact.values()]).median()
    for name, wanted in exact.items():
        rounding = (rounded[name] - wanted).norm()
        allowed = 0.05 * wanted.norm() + in_bfloat16 * (1.5 if name == AT_THE_CUT else 3) * rounding
        if rounding > 10 * wanted.norm():  # it is zero but for rounding, as that of a bias before a batch norm is
            allowed = max(10 * rounding, 0.05 * typical)
        if not (got[name] - wanted).norm() <= allowed:
            raise WrongNumbers(f"gives a wrong gradient for {name}")


def own_part(whole: Tensor, dim: int) -> Tensor:
    return whole.chunk(dist.get_world_size(), dim)[dist.get_rank()]


def ramp(shape: Sequence[int], placement: Placement) -> Tensor:
    """This rank's piece of a tensor of whole numbers that rise at another rate along each dim."""
    device = rank_mesh().device_type
    axes = [(2 * dim + 1) * torch.arange(n, dtype=torch.float32, device=device) for dim, n in enumerate(shape)]
    axes = [own_part(axis, 0) if placement.is_shard(dim) else axis for dim, axis in enumerate(axes)]
    return sum(axis.view(-1, *[1] * (len(shape) - 1 - dim)) for dim, axis in enumerate(axes))
