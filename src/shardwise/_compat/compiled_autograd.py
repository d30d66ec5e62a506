"""Compiled autograd, which has Dynamo trace a whole backward pass."""

from contextlib import AbstractContextManager

from torch._dynamo import compiled_autograd

from shardwise._compat.dispatcher import never_compile


@never_compile
def is_compiling_backward_passes() -> bool:
    return compiled_autograd.compiled_autograd_enabled


@never_compile
def usual_backward_passes() -> AbstractContextManager[None]:
    return compiled_autograd._disable()
