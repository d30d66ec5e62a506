"""What describes an architecture to the sweep."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

WIDTH, LENGTH = 128, 2048
"""A float32 activation or position table of LENGTH x WIDTH is 1 MiB, from which on shardwise calls a tensor large."""
SIDE, PATCH = 384, 8
"""An image of SIDE x SIDE pixels has a few more patches than LENGTH."""
SAFE_BATCH = 2
"""For a batch norm whose result is transposed to tokens. With one sample, torch's CPU kernel gives a wrong gradient."""
TOLERANCE, FLOAT64_TOLERANCE = 1e-3, 1e-5
"""The second is no tighter because many models compute norms and softmaxes in float32 regardless."""
CTC_TOLERANCE = 1e-2
"""Transformers computes this loss in float32 regardless, and its gradient over LENGTH frames rounds coarsely."""
RECURRENT = "Recurrent"

Inputs = dict[str, Any]


@dataclass(frozen=True)
class Architecture:
    name: str
    kind: str
    """The heading that it is counted under."""
    library: str
    """A module whose import does most of the work of importing the model."""
    build: Callable[[], nn.Module]
    inputs: Callable[[], Inputs]
    """The keyword arguments of a call, whole."""
    dim: Any
    """For `shardwise.split`."""
    training: bool = True
    """False for a model that has no setting to turn off its random draws on activations."""
    tolerance: float = TOLERANCE
    """For a tensor's error in float32, relative to its norm."""
