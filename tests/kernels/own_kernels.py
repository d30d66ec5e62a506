"""Kernels as users write them. Import this by `libraries.load`, which turns on Triton's interpreter."""

import ctypes

import numpy as np
import torch
import triton
import triton.language as tl
from torch.utils import dlpack


def running_sum_source(x, w, y, rows, x_row, x_column, y_row, y_column, COLUMNS: tl.constexpr):
    """Each row is `w` times the sum of the rows so far, so no rank can compute its piece alone."""
    column = tl.arange(0, COLUMNS)
    total = tl.load(w + column) * 0
    for row in tl.static_range(7):
        total += tl.load(x + row * x_row + column * x_column, mask=row < rows + column * 0, other=0)
        tl.store(y + row * y_row + column * y_column, total * tl.load(w + column), mask=row < rows + column * 0)


running_sum = triton.jit(running_sum_source)
tuned_sum = triton.autotune(
    [triton.Config({}, num_warps=n) for n in (1, 2)], key=[], do_bench=lambda run, quantiles: [run() or 0] * 3
)(triton.heuristics({"COLUMNS": lambda arguments: arguments["w"].numel()})(running_sum))


def by_triton(x, w, y, kernel=running_sum):
    kernel[(1,)](x, w, y, x.shape[0], *x.stride(), *y.stride(), COLUMNS=4)


def by_autotuned_triton(x, w, y):
    tuned_sum[(1,)](x, w, y, x.shape[0], *x.stride(), y_row=y.stride(0), y_column=y.stride(1))


def on_arrays(as_array):
    def kernel(x, w, y):
        as_array(y)[...] = as_array(x).cumsum(0) * as_array(w)

    return kernel


def at_address(x):
    """What ctypes, CuPy and Numba do with a tensor."""
    memory = (ctypes.c_float * (1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride())))).from_address
    flat = np.ctypeslib.as_array(memory(x.data_ptr()))
    return np.lib.stride_tricks.as_strided(flat, x.shape, [4 * step for step in x.stride()])


def by_torch(x, w, y):
    y.copy_(x.cumsum(0) * w)


by_address = on_arrays(at_address)
by_numpy = on_arrays(lambda x: x.detach().numpy())
by_dlpack = on_arrays(lambda x: np.from_dlpack(x.detach()))
by_cpp = on_arrays(lambda x: torch.from_dlpack(dlpack.to_dlpack(x)).numpy())  # this takes the address in C++


def function_of(forward_kernel, backward_kernel=None):
    """A new Function, of which shardwise has learned nothing yet."""
    backward_kernel = backward_kernel or forward_kernel

    class RunningSum(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            y = torch.empty_like(x)
            forward_kernel(x, w, y)
            ctx.save_for_backward(x, w)
            return y

        @staticmethod
        def backward(ctx, grad):
            x, w = ctx.saved_tensors
            reverse, sums = torch.empty_like(x), torch.empty_like(x)
            backward_kernel(grad.flip(0), w, reverse)
            backward_kernel(x, torch.ones_like(w), sums)
            return reverse.flip(0), (sums * grad).sum(0)

    return RunningSum
