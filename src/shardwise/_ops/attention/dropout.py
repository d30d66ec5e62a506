"""Which weights attention's dropout keeps: the same for every split, or drawn tile by tile as fused kernels do."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise._comm.observers import is_pretended
from shardwise._layout import Shape
from shardwise._ops.random import bits
from shardwise._ops.random.keys import default_generator
from shardwise._ops.ring import Place, indices_of, length_of


class Dropout(NamedTuple):
    p: float
    noise: Tensor
    """A random key. Inside `exact_random`, which of this rank's weights are kept."""
    seed: Tensor | None
    """For fused dropout, a number on the host from which each tile gets a seed of its own. The key is then unused."""

    def factors(self, kept: Tensor, dtype: torch.dtype) -> Tensor:
        return kept.to(dtype).mul_(0 if self.p == 1 else 1 / (1 - self.p))

    def drawn(self, shape: Shape, places: Sequence[Place], device: torch.device) -> Tensor:
        """Which weights are kept at these `places`, one for each dim, of a matrix of `shape`."""
        if self.seed is not None:
            kept = torch.empty([length_of(place) for place in places], dtype=torch.bool, device=device)
            generator = torch.Generator(device).manual_seed(_seed_of_tile(self.seed, places))
            return kept.bernoulli_(1 - self.p, generator=generator)
        key, index = self.noise.unbind(), self.noise.new_zeros(())
        for size, place in zip(shape, places, strict=True):
            index = index.unsqueeze(-1) * size + indices_of(place, device)
        return bits.chance(bits.mixed(index.add_(key[0]).mul_(key[2]), key), 1 - self.p)


@contextmanager
def seeded(seed: Tensor, places: Sequence[Place], device: torch.device) -> Iterator[None]:
    """Seed the device's generator for the tile at `places`, since a fused kernel takes no other.

    Its state is then put back. So the ranks' generators stay in step, however much each kernel has drawn.
    """
    generator = default_generator(device)
    state = generator.get_state()
    generator.manual_seed(_seed_of_tile(seed, places))
    try:
        yield
    finally:
        generator.set_state(state)


def _seed_of_tile(seed: Tensor, places: Sequence[Place]) -> int:
    """No two tiles have the same corner, unless two ranks do the same work or one is empty."""
    corner = [place.start if isinstance(place, slice) else int(place[:1].sum()) for place in places]
    return 0 if is_pretended() else hash((*seed.tolist(), *corner)) % (1 << 63)
