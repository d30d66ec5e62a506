"""Kernels that torch's compiler fuses, for work that eager ops would do in many passes over a GPU's memory.

Each is an op, so that dispatch modes see one kernel. The CPU takes another way, and needs no compiler.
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
"""A smaller tensor is not worth the seconds that compiling takes."""


def is_worth_fusing(elements: int, device: torch.device) -> bool:
    """All ranks agree, if `elements` is those of the whole tensor."""
    return device.type in DEVICE_TYPES and elements >= ELEMENTS


def define_fused_op(schema: str, formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """An op without a gradient that runs `formula` compiled. Where compiling fails it warns, and runs it as it is."""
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
