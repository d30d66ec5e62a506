"""A draw gets its randomness here: one key from torch's generator, or under `exact_random` torch's own numbers."""

import hashlib
import sys
from collections import deque
from contextlib import ContextDecorator
from typing import ClassVar

import torch
from torch import Tensor

from shardwise._comm.transfer import Transfer, finished
from shardwise._dispatch.call import Call
from shardwise._errors import ShardError
from shardwise._graph.collective_op import CollectiveOp, record_collective
from shardwise._ops.random import bits
from shardwise._refusal import refusal
from shardwise._torch.autograd import current_sequence_nr, get_sequence_nr
from shardwise._torch.device_cache import is_capturing
from shardwise._torch.dispatcher import disable_current_modes


class exact_random(ContextDecorator):
    """Within this context, random ops on ShardTensors give what they give on plain tensors with the same seed.

    Every rank draws the whole tensor, so this is for comparing runs. It applies to the whole process, and to
    eager code only: a compiled draw raises ShardError.
    """

    __module__ = "shardwise"
    _depth = 0
    _spans: ClassVar[deque[range]] = deque(maxlen=1024)
    """These are the ranges of the numbers of the autograd nodes that were made inside the context."""

    @torch.compiler.disable
    def __enter__(self) -> None:
        if not exact_random._depth:
            self._spans.append(range(get_sequence_nr(), sys.maxsize))
        exact_random._depth += 1

    @torch.compiler.disable
    def __exit__(self, *exception: object) -> None:
        exact_random._depth -= 1
        if not exact_random._depth:
            self._spans[-1] = range(self._spans[-1].start, get_sequence_nr())


def is_exact(call: Call) -> bool:
    """Tell whether this call draws under `exact_random`."""
    if call.traced or not exact_random._spans:
        return False
    # A checkpoint must repeat its draws as it first made them, wherever backward is called.
    node = current_sequence_nr()
    return bool(exact_random._depth) if node is None else any(node in span for span in exact_random._spans)


def default_generator(device: torch.device) -> torch.Generator:
    """Return the generator that draws on `device` use unless they are given one."""
    if device.type in ("cpu", "meta"):
        return torch.default_generator
    return torch.get_device_module(device).default_generators[device.index]


def key_for(call: Call) -> Tensor:
    """Return a new draw's key, by default from the generator of the call's device. A graph takes it when it runs."""
    device, generator = call.x.device, call.get("generator")
    if not call.traced:
        return bits.new_key(device, generator)
    if generator is not None:
        raise refusal(f"A compiled {call.op} cannot draw from `generator=`. Leave it out, or draw outside the graph.")
    like = torch.empty(0, dtype=torch.int64, device=device)
    return record_collective(
        "random key", CollectiveOp(_key_at_run_time), like, [], [bits.KEY_SIZE], on_refusal=lambda message: None
    )


def seed_for(call: Call) -> Tensor:
    """Return a number on the host that stands for the state of the device's generator, with no wait for the device.

    It draws nothing, so `key_for` must follow. A graph takes it when it runs.
    """
    if not call.traced:
        return _seed_of(call.x.device)
    like = torch.empty(0, dtype=torch.int64, device=call.x.device)
    return record_collective(
        "random seed", CollectiveOp(_seed_at_run_time, True), like, [], [1], on_refusal=lambda message: None
    )


def _seed_of(device: torch.device) -> Tensor:
    """Hash the generator's state. Give 0 while a CUDA graph is captured, when no state would hold for a replay."""
    seed = 0
    if not is_capturing(device):
        with disable_current_modes():
            state = default_generator(device).get_state().numpy()
        seed = int.from_bytes(hashlib.blake2b(state.data, digest_size=7).digest(), "little")
    return torch.full((1,), seed, dtype=torch.int64, device="cpu")


def _seed_at_run_time(like: Tensor, numbers: list[int]) -> Transfer:
    return finished(_seed_of(like.device))


def _key_at_run_time(like: Tensor, numbers: list[int]) -> Transfer:
    if exact_random._depth:
        raise ShardError(
            "A compiled function drew random numbers for a ShardTensor inside exact_random(), which works in eager "
            "code only. Run it uncompiled, say under torch.compiler.set_stance('force_eager')."
        )
    return finished(bits.new_key(like.device))
