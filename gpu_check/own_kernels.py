"""A compiled Triton kernel that has no rule, in an autograd Function, eager and under Inductor."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any
from unittest import SkipTest

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.testing import assert_close

import shardwise
from shardwise._lowering.gather import without_gather_warnings
from shardwise._testing.splits import split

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
        def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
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


OWN_KERNELS: dict[str, Callable[[DeviceMesh, str], float | None]] = {
    "Triton kernel without a rule": partial(_without_a_rule, False),
    "compiled Triton kernel without a rule": partial(_without_a_rule, True),
}
