"""flash-linear-attention, mamba_ssm and causal-conv1d on the CPU.

Their Triton kernels are the real ones, in Triton's interpreter. The two CUDA extensions are replaced by the libraries'
own references, behind the checks that the extensions make. All this stays in the process, and fla also replaces some of
Transformers' models, so a test module that uses it asks for `own_ranks`.
"""

import functools
import sys
import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from tests.kernels.libraries import load


@pytest.fixture(scope="module")
def own_ranks():
    """The module's tests get new ranks, which end with it."""
    from tests.conftest import GPUS, shared_pool

    pools = [shared_pool(size, "cpu") if GPUS else shared_pool(size) for size in (2, 3, 4)]
    for pool in pools:
        pool.close()
    yield
    for pool in pools:
        pool.close()


def _require_memory(*tensors):
    for x in tensors:
        assert x is None or (type(x) in (torch.Tensor, torch.nn.Parameter) and x.data_ptr()), "a null pointer"


def _gradients(function, inputs, grads):
    """The gradient of each input that is not None. Autograd is off inside a custom op, unless its keys are restored."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        leaves = [x if x is None else x.detach().requires_grad_() for x in inputs]
        total = sum((y * grad).sum() for y, grad in zip(function(*leaves), grads) if grad is not None)
        found = iter(torch.autograd.grad(total, [x for x in leaves if x is not None]))
    return [x if x is None else next(found) for x in leaves]


def _convolve(x, weight, bias, initial, seq_idx, final, silu):
    _require_memory(x, weight, bias, initial, seq_idx, final)
    channels_last = x.stride(1) == 1 and x.stride(2) > 1
    assert channels_last or x.stride(2) == 1
    assert channels_last or (seq_idx is None and initial is None and final is None), "only for channels last"
    assert not channels_last or x.shape[1] % 8 == x.stride(0) % 8 == x.stride(2) % 8 == 0, "not aligned"
    assert seq_idx is None or (seq_idx.dtype is torch.int32 and seq_idx.is_contiguous())
    assert initial is None or initial.stride(1) == 1
    reference = sys.modules["causal_conv1d.causal_conv1d_interface"].causal_conv1d_ref
    found = reference(x, weight, bias, initial, final is not None, None, "silu" if silu else None, seq_idx)
    return (found, None) if final is None else found


def _conv_forward(x, weight, bias, seq_idx, initial, out, final, silu):
    for target, value in zip((out, final), _convolve(x, weight, bias, initial, seq_idx, final, silu)):
        if target is not None:
            target.copy_(value)


def _conv_backward(x, weight, bias, dout, seq_idx, initial, dfinal, dx, dweight, dbias, dinitial, silu):
    assert not dout.stride(1) == 1 < dout.stride(2) or dout.stride(0) % 8 == dout.stride(2) % 8 == 0, "not aligned"
    forward = functools.partial(_convolve, seq_idx=seq_idx, final=dfinal, silu=silu)
    found = _gradients(forward, (x, weight, bias, initial), (dout, dfinal))
    for target, value in zip((dx, dweight, dbias, dinitial), found):
        if target is not None:
            target.copy_(value)


def _conv_update(x, state, weight, bias, out, silu, cache_seqlens, indices):
    _require_memory(x, state, weight, bias)
    assert indices is None
    reference = sys.modules["causal_conv1d.causal_conv1d_interface"].causal_conv1d_update_ref
    out.copy_(reference(x, state, weight, bias, "silu" if silu else None, cache_seqlens))


def _scan(u, delta, A, B, C, D, z, delta_bias, softplus):
    _require_memory(u, delta, A, B, C, D, z, delta_bias)
    assert all(x is None or x.stride(-1) == 1 or x.shape[-1] == 1 for x in (u, delta, B, C, z))
    reference = sys.modules["mamba_ssm.ops.selective_scan_interface"].selective_scan_ref
    return reference(u, delta, A, B, C, D, z, delta_bias, softplus, True)


def _scan_forward(*inputs):
    out, last = _scan(*inputs)
    return [out, last.repeat_interleave(2, -1).unsqueeze(2), out]


def _scan_backward(u, delta, A, B, C, D, z, delta_bias, dout, states, out, dz, softplus, recompute):
    inputs = (u, delta, A, B, C, D, z, delta_bias)
    *others, gate, bias = _gradients(functools.partial(_scan, softplus=softplus), inputs, (dout, None))
    return [*others, bias, gate if dz is None else dz.copy_(gate), *[out] * recompute]


class _Index(int):
    """A loop's variable, which is a tensor in a compiled kernel and an int in the interpreter."""

    def to(self, dtype):
        return self

    def __mul__(self, other):
        return _Index(int(self) * other) if isinstance(other, int) else NotImplemented

    def __sub__(self, other):
        return _Index(int(self) - other) if isinstance(other, int) else NotImplemented


def _complete_the_interpreter():
    """It cannot time an autotuner's configs, lacks libdevice, and turns a broadcast comparison into integers."""
    from triton import language
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder
    from triton.runtime.jit import JITFunction

    run, broadcast = Autotuner.run, InterpreterBuilder.create_splat

    def run_first_config(self, *args, **kwargs):
        self.configs = self.configs[:1]
        return run(self, *args, **kwargs)

    def broadcast_in_dtype(self, kind, scalar):
        result = broadcast(self, kind, scalar)
        result.data = result.data.astype(bool) if scalar.data.dtype == bool else result.data
        return result

    # Torch has imported Triton before the interpreter was on, so functions such as `tl.sigmoid` are not interpreted.
    interpreted = functools.cache(InterpretedFunction)
    JITFunction.__call__ = lambda self, *args, **kwargs: interpreted(self.fn)(*args, **kwargs)
    Autotuner.run, InterpreterBuilder.create_splat = run_first_config, broadcast_in_dtype
    sys.modules["fla.ops.utils.op"].tldevice = SimpleNamespace(log1p=lambda x: language.log(1 + x))
    for name, module in list(sys.modules.items()):
        if name.startswith("fla.ops."):
            module.range = lambda *bounds: list(map(_Index, range(*bounds)))


@functools.cache
def libraries():
    """The three packages, by their names."""
    extensions = {
        "causal_conv1d_cuda": SimpleNamespace(
            causal_conv1d_fwd=_conv_forward, causal_conv1d_bwd=_conv_backward, causal_conv1d_update=_conv_update
        ),
        "selective_scan_cuda": SimpleNamespace(fwd=_scan_forward, bwd=_scan_backward),
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = {name: load(name, extensions) for name in ("causal_conv1d", "mamba_ssm", "fla")}
    _complete_the_interpreter()
    torch.cuda.device = lambda index: nullcontext()
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(multi_processor_count=1)
    return SimpleNamespace(**found)
