"""The state that one test could leave for the next, and the one place where it is reset.

Pools of ranks are reused from test to test, so each rank calls `reset` before a test, as the pytest process does.

Two things stay. Cached plans and process groups are keyed by all that they depend on, and are slow to make again; a
test that changes how plans are made does so with `thresholds`, which drops them. And a rule stays with the kernel that
it was given for, so a test gives rules only to kernels of its own.
"""

import random
import sys

import numpy as np
import torch

import shardwise
from shardwise._api.rule import RULE_CALLS
from shardwise._comm.groups import DEVICE_TYPES
from shardwise._compile import dynamic_dims
from shardwise._dispatch import gather
from shardwise._ops.attention import deferred_masks
from shardwise._ops.indexing import routing
from shardwise._runtime import start
from shardwise._torch.distributed import DEFAULT_MESH


def reset(*, static_first):
    """Without `static_first`, a compiled function gets symbolic split dims from its first call."""
    _reset_shardwise(static_first)
    _reset_torch()
    if accelerate := sys.modules.get("accelerate.state"):
        accelerate.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.GradientState._reset_state()
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)


def _reset_shardwise(static_first):
    shardwise.set_attention(ulysses_degree="auto", fused_dropout="auto")
    dynamic_dims.STATIC_FIRST = static_first
    start._default = None
    DEFAULT_MESH.set("")
    if not torch.cuda.is_available():
        DEVICE_TYPES.discard("cuda")  # a mesh of fake GPUs would change how every later backward runs
    RULE_CALLS.clear()  # the rules that `shardwise.testing` repeats on its ranks
    gather.WARNED.clear()
    routing._KEPT.clear()
    routing._ALIVE.clear()
    deferred_masks._RECORDS.clear()


def _reset_torch():
    torch.set_default_dtype(torch.float32)
    torch.set_default_device(None)
    torch.set_grad_enabled(True)
    frames = sys.modules.get("torch._dynamo.convert_frame")
    if frames is not None and frames.input_codes.seen:  # most tests compile nothing, and a reset is slow
        torch.compiler.reset()
