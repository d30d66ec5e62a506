"""Which weights attention's dropout keeps: the same for every split, or drawn tile by tile as fused kernels do."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise._comm.observers import is_pretended
from shardwise._comm.ring import Place, indices_of, length_of
from shardwise._ops.random import bits
from shardwise._sharding import Shape


class Dropout(NamedTuple):
    p: float
    noise: Tensor
    """A random key. Inside `exact_random`, which of this rank's weights are kept."""
    fused: bool
    """Whether each tile has a seed of its own. The key is then on the CPU."""

    def factors(self, kept: Tensor, dtype: torch.dtype) -> Tensor:
        return kept.to(dtype).mul_(0 if self.p == 1 else 1 / (1 - self.p))

    def drawn(self, shape: Shape, places: Sequence[Place], device: torch.device) -> Tensor:
        """Which weights are kept at these `places`, one for each dim, of a matrix of `shape`."""
        if self.fused:
            kept = torch.empty([length_of(place) for place in places], dtype=torch.bool, device=device)
            return kept.bernoulli_(1 - self.p, generator=torch.Generator(device).manual_seed(self._seed(places)))
        key, index = self.noise.unbind(), self.noise.new_zeros(())
        for size, place in zip(shape, places, strict=True):
            index = index.unsqueeze(-1) * size + indices_of(place, device)
        return bits.chance(bits.mixed(index.add_(key[0]).mul_(key[2]), key), 1 - self.p)

    @contextmanager
    def seeding(self, places: Sequence[Place], device: torch.device) -> Iterator[None]:
        """A fused kernel takes no generator, so the device's own is lent to it."""
        generator = torch.get_device_module(device).default_generators[device.index]
        state = generator.get_state()
        generator.manual_seed(self._seed(places))
        try:
            yield
        finally:
            generator.set_state(state)

    def _seed(self, places: Sequence[Place]) -> int:
        """No two tiles have the same corner, unless two ranks do the same work."""
        corner = [place.start if isinstance(place, slice) else int(place[0]) for place in places]
        return 0 if is_pretended() else hash((*self.noise[:2].tolist(), *corner)) % (1 << 63)
