"""One pass of a user's autograd Function on ShardTensors, which is undone if it turns out to need their memory.

C++ offers no hook at the moment that it asks for an address, so the request can only be noticed by its error. That
follows from what all ranks know, and so all of them repeat the pass together.
"""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from shardwise._api.kernels.copies import same_bits, version_or_zero
from shardwise._ops.random.keys import default_generator
from shardwise._refusal import refusal
from shardwise._tensor.core import NEEDS_WHOLE, ShardTensor
from shardwise._tensor.materialized import overwrite, writes_to
from shardwise._tensor.scope import SCOPE
from shardwise._torch.device_cache import is_capturing
from shardwise._torch.dispatcher import disable_current_modes
from shardwise._torch.tensors import is_about_missing_memory, lazy_clone, set_data_ptr_refusal


class Attempt:
    """The context of a pass. It notes what the pass may have changed by the time that it asks for memory.

    A `thorough` one, which is the first of its pass, also keeps what costs more: the states of Python's and NumPy's
    generators, and the values of all tensors but weights. Another can only tell that a tensor has been written.
    """

    def __init__(self, name: str, given: Iterable[Any], thorough: bool) -> None:
        self.name, self._thorough = name, thorough
        self.gathered: list[Tensor] = []
        """The ShardTensors of the first Triton launch, which has gathered them without a warning."""
        self._host_states: Any = (random.getstate(), np.random.get_state()) if thorough else None
        self._generators = {torch.default_generator: torch.default_generator.get_state()}
        self._tensors: list[tuple[Tensor, tuple[Any, ...], Tensor | None]] = []
        self._containers: list[tuple[Any, Any]] = []
        self._refusals: list[tuple[UntypedStorage, bool]] = []
        self.watch(given)

    def __enter__(self) -> None:
        self._outer, SCOPE.attempt = SCOPE.attempt, self

    def __exit__(self, *exception: object) -> None:
        SCOPE.attempt = self._outer
        for storage, before in reversed(self._refusals):
            set_data_ptr_refusal(storage, before)

    def watch(self, given: Iterable[Any]) -> None:
        for x in given:
            if type(x) in (list, dict):
                self._containers.append((x, x.copy()))
            if not isinstance(x, Tensor) or x.layout is not torch.strided or x.is_meta:
                continue
            has_state = not (x.is_cpu or is_capturing(x.device))  # CUDA refuses to give it during a capture
            if has_state and (generator := default_generator(x.device)) not in self._generators:
                self._generators[generator] = generator.get_state()
            self._tensors.append((x, _state_of(x), _values_of(x) if self._thorough else None))
            if type(x) is ShardTensor:
                self._refusals.append((storage := x.untyped_storage(), set_data_ptr_refusal(storage, True)))

    def undo(self) -> None:
        for x, state, values in [entry for entry in self._tensors if _may_have_changed(*entry)]:
            if values is None or _state_of(x)[2:] != state[2:]:
                raise refusal(
                    f"{self.name} wrote to a tensor of shape {tuple(x.shape)}, and then asked for the memory of a "
                    "split one. It cannot be run again on whole tensors, since it would write twice. Add "
                    f"shardwise.rule({self.name}) before its first call, which gives it whole tensors from the start."
                )
            with disable_current_modes():
                if type(x) is ShardTensor:
                    overwrite(x, values, counted=False)
                else:
                    x.data.copy_(values)
        for container, items in self._containers:
            container.clear()
            (container.extend if type(container) is list else container.update)(items)
        for generator, generator_state in self._generators.items():
            generator.set_state(generator_state)
        if self._host_states:
            random.setstate(self._host_states[0])
            np.random.set_state(self._host_states[1])


def _state_of(x: Tensor) -> tuple[Any, ...]:
    """Two counts of writes, and then what a write of the old values would not restore."""
    return (version_or_zero(x), writes_to(x), x._spec) if type(x) is ShardTensor else (version_or_zero(x), 0, x.shape)


def _values_of(x: Tensor) -> Tensor | None:
    """A piece is copied only if it is written. A plain tensor must keep its address, so it is copied at once."""
    with disable_current_modes():
        if type(x) is ShardTensor:
            clone = lazy_clone(x._local) if x._local.untyped_storage().resizable() else None
            return x._local.clone() if clone is None else clone
        return x.clone() if type(x) is Tensor and not x.requires_grad else None


def _may_have_changed(x: Tensor, state: tuple[Any, ...], values: Tensor | None) -> bool:
    """Another kernel may have written to a plain tensor through its address."""
    return _state_of(x) != state or (type(x) is Tensor and values is not None and not same_bits(x, values))


def asks_for_memory(error: BaseException | None) -> bool:
    """Whether the error, or one that led to it, is that of a request for a wrapper's address or array."""
    if error is None or NEEDS_WHOLE in str(error) or is_about_missing_memory(error):
        return error is not None
    return asks_for_memory(error.__cause__ or error.__context__)
