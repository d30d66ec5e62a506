"""Users' own code, eager and under Inductor: a compiled Triton kernel that has no rule, and a padding that has one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any
from unittest import SkipTest

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.testing import assert_close

import shardwise
from gpu_check.compare import Function, Step
from shardwise._dispatch.gather import without_gather_warnings
from shardwise.testing._splits import split

ROWS, COLUMNS = 37, 64
tl: Any = None
"""Triton's language, which a kernel must find among its globals."""


def _reverse_rows(x, w, y):  # type: ignore[no-untyped-def]
    row, column = tl.program_id(0), tl.arange(0, 64)
    source = tl.num_programs(0) - 1 - row
    tl.store(y + row * 64 + column, tl.load(x + source * 64 + column) * tl.load(w + column))


def _function_of(kernel: Any) -> Callable[[Tensor, Tensor], Tensor]:
    def launch(x: Tensor, w: Tensor) -> Tensor:
        y = torch.empty_like(x := x.contiguous())
        kernel[(ROWS,)](x, w, y)
        return y

    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, w: Tensor) -> Tensor:
            ctx.save_for_backward(x, w)
            return launch(x, w)

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Any:
            x, w = ctx.saved_tensors
            return launch(grad, w), (launch(x, torch.ones_like(w)) * grad).sum(0)

    return lambda x, w: Reverse.apply(x.sin(), w).cos()


def _without_a_rule(compiles: bool, mesh: DeviceMesh, precision: str) -> None:
    if mesh.device_type != "cuda" or precision != "float32":
        raise SkipTest("Triton's compiled kernels are checked on a GPU in float32 only")
    globals()["tl"] = import_module("triton.language")
    function = _function_of(import_module("triton").jit(_reverse_rows))
    torch.manual_seed(0)
    x, w = (torch.randn(shape, device="cuda", requires_grad=True) for shape in ((ROWS, COLUMNS), (COLUMNS,)))
    found = []
    for run, leaf in (
        (function, x),
        (torch.compile(function, fullgraph=True, disable=not compiles), split(x, mesh, 0)),
    ):
        with without_gather_warnings():
            y = run(leaf, w)
            found.append([shardwise.full(t) for t in (y, *torch.autograd.grad(y.sum(), (leaf, w)))])
    assert_close(found[1], found[0], rtol=1e-4, atol=1e-4)


def _pad_sphere(x: Tensor) -> Tensor:
    top, bottom = x[..., :1, :].roll(x.shape[-1] // 2, -1), 0.5 * (x[..., -1:, :] + x[..., -1:, :].flip(-1))
    x = torch.cat([top, x, bottom], -2)
    return torch.cat([x[..., -1:], x, x[..., :1]], -1)


def _padded_convolution() -> nn.Module:
    shardwise.rule(_pad_sphere, "batch channels _ _", pads=True)
    return nn.Sequential(nn.Conv2d(8, 8, 1), Function(_pad_sphere), nn.Conv2d(8, 8, 3))


_PADDING = Step(_padded_convolution, lambda: [torch.randn(2, 8, 24, 46)], [3])

OWN_KERNELS: dict[str, Callable[[DeviceMesh, str], float | None]] = {
    "Triton kernel without a rule": partial(_without_a_rule, False),
    "compiled Triton kernel without a rule": partial(_without_a_rule, True),
    "padding by a rule": _PADDING,
    "compiled padding by a rule": replace(_PADDING, compiled=True),
}
