"""Compiled autograd, which has Dynamo trace a whole backward pass."""

from contextlib import AbstractContextManager

import torch

from shardwise._torch.dispatcher import never_compile


@never_compile
def is_compiling_backward_passes() -> bool:
    return torch._dynamo.compiled_autograd.compiled_autograd_enabled


@never_compile
def usual_backward_passes() -> AbstractContextManager[None]:
    return torch._dynamo.compiled_autograd._disable()
