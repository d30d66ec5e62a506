"""Triton's interpreter, with the parts that it lacks for Liger's and cut-cross-entropy's kernels."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np

from tests.kernels.libraries import load

LIBDEVICE = {"rsqrt": lambda x: 1 / np.sqrt(x), "tanh": np.tanh, "log1p": np.log1p, "expm1": np.expm1}


@contextmanager
def interpreted(*libraries):
    """Load the libraries and run their own kernels on the CPU, each with the first of its tuning's settings."""
    load("triton")
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import Autotuner, JITFunction, interpreter

    builder, convert, tune = interpreter.InterpreterBuilder, interpreter._implicit_cvt, Autotuner.run

    def in_numpy(function):
        def kernel(x, **_):
            return tl.tensor(interpreter.TensorHandle(function(x.handle.data), x.dtype.scalar), x.type)

        return kernel

    def with_floats(x):
        if not isinstance(x, float):
            return convert(x)
        return tl.tensor(interpreter.TensorHandle(np.array([x], np.float32), tl.float32), tl.float32)

    def splat(self, block, x):
        """The interpreter would broadcast the result of a comparison in the type of its operands."""
        return interpreter.TensorHandle(np.full(block.shape, x.data.flat[0], x.data.dtype), x.dtype.scalar)

    def untuned(self, *args, **kwargs):
        with patch.object(self, "configs", self.configs[:1]):
            return tune(self, *args, **kwargs)

    def helper(self, *args, **kwargs):
        """Torch may have imported Triton, and so defined `tl.sum`, before the interpreter was on."""
        return interpreter.InterpretedFunction(self.fn)(*args, **kwargs)

    with ExitStack() as stack:
        for name, function in LIBDEVICE.items():  # first, since the libraries import these by name
            stack.enter_context(patch.object(libdevice, name, in_numpy(function)))
        stack.enter_context(patch.object(interpreter, "_implicit_cvt", with_floats))
        stack.enter_context(patch.object(builder, "create_splat", splat))
        stack.enter_context(patch.object(Autotuner, "run", untuned))
        stack.enter_context(patch.object(JITFunction, "__call__", helper))
        stack.enter_context(np.errstate(all="ignore"))
        for name in libraries:
            load(name)
        yield
