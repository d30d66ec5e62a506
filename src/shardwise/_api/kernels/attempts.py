"""One pass of a user's autograd Function on ShardTensors, which is undone if it turns out to need their memory.

C++ offers no hook at the moment that it asks for an address, so the request can only be noticed by its error. That
follows from what all ranks know, and so all of them repeat the pass together.
"""

import random
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise._api.kernels.copies import same_bits, version_or_zero
from shardwise._comm.refusal import refusal
from shardwise._compat.addresses import refusing_address
from shardwise._compat.dispatcher import is_about_missing_memory, without_modes
from shardwise._ops.random.keys import default_generator
from shardwise._tensor.core import NEEDS_WHOLE, ShardTensor
from shardwise._tensor.materialized import writes_to


class Attempt(ExitStack):
    """What a pass may have changed by the time that it asks for memory.

    A `thorough` one, which is the first of its pass, also keeps what costs more: the states of Python's and NumPy's
    generators, and copies of the plain tensors that need no gradient, to which another kernel may write unseen.
    """

    def __init__(self, name: str, given: Iterable[Any], thorough: bool) -> None:
        super().__init__()
        self.name, self._thorough = name, thorough
        self.gathered: list[Tensor] = []
        """The ShardTensors of the first Triton launch, which has gathered them without a warning."""
        self._host_states: Any = (random.getstate(), np.random.get_state()) if thorough else None
        self._generators = {torch.default_generator: torch.default_generator.get_state()}
        self._counts: list[tuple[Tensor, tuple[int, int]]] = []
        self._values: list[tuple[Tensor, Tensor]] = []
        self._containers: list[tuple[Any, Any]] = []
        self.watch(given)

    def watch(self, given: Iterable[Any]) -> None:
        for x in {id(x): x for x in given}.values():
            if type(x) in (list, dict):
                self._containers.append((x, x.copy()))
            if not isinstance(x, Tensor) or x.layout is not torch.strided or x.is_meta:
                continue
            if not x.is_cpu and (generator := default_generator(x.device)) not in self._generators:
                self._generators[generator] = generator.get_state()
            if type(x) is ShardTensor:
                self.enter_context(refusing_address(x))
            if self._thorough and type(x) is Tensor and not x.requires_grad:
                with without_modes():
                    self._values.append((x, x.clone()))
            else:
                self._counts.append((x, _counts_of(x)))

    def undo(self) -> None:
        if written := [x for x, counts in self._counts if _counts_of(x) != counts]:
            raise refusal(
                f"{self.name} wrote to a tensor of shape {tuple(written[0].shape)}, and then asked for the memory of a "
                "split one. It cannot be run again on whole tensors, since it would write twice. Add "
                f"shardwise.rule({self.name}) before its first call, which gives it whole tensors from the start."
            )
        for x, values in self._values:
            if not same_bits(x, values):
                with without_modes():
                    x.data.copy_(values)
        for container, items in self._containers:
            container.clear()
            (container.extend if type(container) is list else container.update)(items)
        for generator, state in self._generators.items():
            generator.set_state(state)
        if self._host_states:
            random.setstate(self._host_states[0])
            np.random.set_state(self._host_states[1])


def _counts_of(x: Tensor) -> tuple[int, int]:
    return version_or_zero(x), writes_to(x) if type(x) is ShardTensor else 0


def asks_for_memory(error: BaseException | None) -> bool:
    """Whether the error, or one that led to it, is that of a request for a wrapper's address or array."""
    if error is None or NEEDS_WHOLE in str(error) or is_about_missing_memory(error):
        return error is not None
    return asks_for_memory(error.__cause__ or error.__context__)


class _Running(threading.local):
    attempt: Attempt | None = None


RUNNING = _Running()


@contextmanager
def running(attempt: Attempt | None) -> Iterator[None]:
    outer, RUNNING.attempt = RUNNING.attempt, attempt
    try:
        yield
    finally:
        RUNNING.attempt = outer
