"""The real kernels of flash-attn 2 and 3, and the one that Inductor generates for `flex_attention`."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest import SkipTest

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import shardwise
from gpu_check.attention import DOCUMENTS, LONG
from shardwise.testing._splits import split

LIBRARIES = {"flash-attn 2": "flash_attn", "flash-attn 3": "flash_attn_interface"}
CALLS: list[dict[str, Any]] = [{}, {"causal": True}, {"window_size": (150, 70)}, {"causal": True, "softcap": 2.0}]
ERROR = 0.02
"""Of each tensor's norm. One process's own rounding to bfloat16 is about a fifth of that."""


def _require_gpu(mesh: DeviceMesh, precision: str) -> None:
    if mesh.device_type != "cuda" or precision != "bfloat16":
        raise SkipTest("these attention kernels are checked on a GPU in bfloat16 only")


def _errors(attend: Callable[..., Any], shapes: list[tuple[int, ...]], dim: int, mesh: DeviceMesh) -> list[float]:
    """Of the split result and gradients, against one process's."""
    torch.manual_seed(0)
    *wholes, grad = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in (*shapes, shapes[0]))
    found: list[list[Tensor]] = []
    for inputs in (wholes, [split(x, mesh, dim, "ragged") for x in wholes]):
        leaves = [x.detach().requires_grad_() for x in inputs]
        with shardwise.no_gather():
            out = attend(*leaves)
            out = out[0] if isinstance(out, tuple) else out
            found.append([shardwise.full(x.detach()).float() for x in (out, *torch.autograd.grad(out, leaves, grad))])
    return [float((ours - theirs).norm() / theirs.norm()) for theirs, ours in zip(*found, strict=True)]


def _judged(errors: list[float]) -> float:
    assert all(error <= ERROR for error in errors), f"the results and gradients are off by {errors}"
    return max(errors) / ERROR


def _flash(library: str, key_heads: int, mesh: DeviceMesh, precision: str) -> float:
    """8 heads of keys are exchanged, and one goes round a ring."""
    _require_gpu(mesh, precision)
    if not find_spec(LIBRARIES[library]):
        raise SkipTest(f"{library} is not installed")
    module, errors = import_module(LIBRARIES[library]), []
    starts = torch.tensor(DOCUMENTS, dtype=torch.int32, device="cuda")
    bounds = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": LONG, "max_seqlen_k": LONG}
    shapes: list[tuple[int, ...]] = [(LONG, heads, 64) for heads in (8, key_heads, key_heads)]
    for options in CALLS:
        errors += _errors(partial(module.flash_attn_func, **options), [(1, *shape) for shape in shapes], 1, mesh)
        errors += _errors(partial(module.flash_attn_varlen_func, **bounds, **options), shapes, 0, mesh)
    return _judged(errors)


def _generated_flex(mesh: DeviceMesh, precision: str) -> float:
    _require_gpu(mesh, precision)
    mask = create_block_mask(lambda b, h, m, n: (m >= n) & (m - n < 100 + 50 * h), None, 8, LONG, LONG, "cuda")
    attend = partial(flex_attention, score_mod=lambda score, b, h, m, n: score + (n - m) * h / 256, block_mask=mask)
    return _judged(_errors(torch.compile(attend, dynamic=False), [(1, 8, LONG, 64)] * 3, 2, mesh))


FLASH_ATTN: dict[str, Callable[[DeviceMesh, str], float | None]] = {
    **{f"{library}, heads exchanged": partial(_flash, library, 8) for library in LIBRARIES},
    **{f"{library}, ring": partial(_flash, library, 1) for library in LIBRARIES},
    "compiled flex_attention, heads exchanged": _generated_flex,
}
