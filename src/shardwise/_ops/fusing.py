"""Kernels that `torch.compile` fuses, for work that eager ops would do in many passes over a GPU's memory.

Each is a custom op, so that dispatch modes see one kernel. Callers ask `is_worth_fusing` and keep an unfused way, which
the CPU always takes, so that it needs no compiler.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise._graph.library import define_op
from shardwise._torch.dynamo import TorchDynamoException, never_compile

DEVICE_TYPES = {"cuda"}
ELEMENTS = 1 << 20
"""A tensor with fewer elements than this is not worth the seconds that compiling takes."""


def is_worth_fusing(elements: int, device: torch.device) -> bool:
    """Return whether to use a fused kernel. Pass the whole tensor's number of `elements`, so that all ranks agree."""
    return device.type in DEVICE_TYPES and elements >= ELEMENTS


def define_fused_op(schema: str, formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Define an op with this `schema` that runs `formula`, compiled at its first call. The op has no gradient.

    If compiling fails, the op warns once and runs `formula` eagerly from then on.
    """
    chosen: list[Callable[..., Tensor]] = []

    @never_compile
    def kernel(*args: Any) -> Tensor:
        chosen[:] = chosen or [torch.compile(formula, dynamic=True)]
        try:
            return chosen[0](*args)
        except TorchDynamoException as error:
            cause = str(error).strip().partition("\n")[0]
            warnings.warn(f"shardwise cannot compile {formula.__name__}, and runs it unfused: {cause}", stacklevel=1)
            chosen[0] = formula
            return formula(*args)

    return define_op(schema, kernel, formula)
