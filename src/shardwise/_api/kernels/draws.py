"""This module notices a kernel that draws random numbers on split pieces, where all ranks would draw the same ones."""

from contextlib import nullcontext

import torch
from torch import Tensor

from shardwise._ops.random.keys import default_generator
from shardwise._torch.checkpoints import len_torch_dispatch_stack
from shardwise._torch.device_cache import is_capturing
from shardwise._torch.dispatcher import disable_current_modes

HAS_DRAWN = (
    "has a rule and has drawn random numbers, so the ranks would get the same for different rows. Move the draw out of "
    "it, or limit the rule to the calls without one, by `when`."
)


def random_state(device: torch.device) -> Tensor | None:
    """Return the state of the device's generator.

    Return None while a CUDA graph is captured. That follows an ordinary call, which has been checked.
    """
    return None if is_capturing(device) else default_generator(device).get_state()


def has_drawn(device: torch.device, state: Tensor | None) -> bool:
    """Tell whether the device's generator has moved since `random_state` returned `state`."""
    with disable_current_modes() if len_torch_dispatch_stack() else nullcontext():
        return state is not None and not torch.equal(state, default_generator(device).get_state())
