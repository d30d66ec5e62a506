"""This module wraps torch's fused attention kernels, which also return the log-sum-exp by which tiles are merged."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardwise._torch.attention import CUDNN, EFFICIENT, FLASH, enabled_backends
from shardwise._torch.dispatcher import disable_current_modes

aten = torch.ops.aten


class Window(NamedTuple):
    """A window says how many keys a query sees before and after its own, or -1 for all.

    The diagonal is aligned at the end, so the last query's own key is the last key.
    """

    left: int = -1
    right: int = -1
    starts: Tensor | None = None
    """For packed documents, this has the cumulative lengths of the queries in one row and of the keys in another."""
    longest: int = 0
    """No document has more queries or keys than this."""


class KernelOptions(NamedTuple):
    """These are the arguments of one kernel call beside q, k and v."""

    bias: Tensor | None
    causal: bool
    """This is set only for as many queries as keys, since kernels align the diagonal differently."""
    scale: float
    dropout: float = 0.0
    window: Window | None = None
    """This is set only for a kernel that supports windows, which torch's do not."""


class AttentionKernel(Protocol):
    """A kernel computes one tile, forward and backward.

    Its tensors are (batch, head, row, width), alike in batch, and not empty. Query heads may share a head of keys.
    """

    @property
    def forward(self) -> Callable[[Tensor, Tensor, Tensor, KernelOptions], Sequence[Tensor]]:
        """This maps q, k and v to the result, the log-sum-exp, and the generator state that dropout started from."""

    @property
    def backward(self) -> Callable[[Sequence[Tensor], Tensor, KernelOptions, Sequence[Tensor]], Sequence[Tensor]]:
        """This maps (gradient, q, k, v, result), the log-sum-exp and any such state to the gradients of q, k and v.

        The result and the log-sum-exp are those over all keys. The gradients of k and v may have a head for each head
        of q. A kernel whose log-sum-exp is differentiable gets that gradient as a sixth tensor, if there is one.
        """


class _TorchKernel(NamedTuple):
    forward: Callable[[Tensor, Tensor, Tensor, KernelOptions], Sequence[Tensor]]
    backward: Callable[[Sequence[Tensor], Tensor, KernelOptions, Sequence[Tensor]], Sequence[Tensor]]


def fuses_dropout(q: Tensor) -> bool:
    """Tell whether torch has a fused kernel with dropout for this device and dtype, and `sdpa_kernel` allows one."""
    return q.is_cuda and q.dtype is not torch.float64 and bool(enabled_backends())


def fused_kernel(
    backends: tuple[int, ...], q: Tensor, k: Tensor, v: Tensor, biased: bool, causal: bool, dropout: float
) -> AttentionKernel | None:
    """Return the first of `backends` that takes these arguments, forward and backward, or None."""
    if q.is_cpu:
        return _CPU if FLASH in backends and q.shape[-1] == v.shape[-1] > 0 and not dropout else None
    if not q.is_cuda or not backends or any(not x.shape[-1] or x.shape[-1] % 8 for x in (q, v)):
        return None
    return _cuda_kernel(backends, q.device, q.dtype, (q.shape, k.shape, v.shape), biased, causal, dropout)


@lru_cache(maxsize=4096)
def _cuda_kernel(
    backends: tuple[int, ...],
    device: torch.device,
    dtype: torch.dtype,
    shapes: tuple[torch.Size, ...],
    biased: bool,
    causal: bool,
    dropout: float,
) -> AttentionKernel | None:
    def probe(*shape: int) -> Tensor:
        return torch.empty(shape[-1], dtype=dtype, device=device).expand(shape)

    # Backward may run outside the user's `sdpa_kernel`. Some widths have a forward kernel only.
    allowed = sdpa_kernel([SDPBackend(backend) for backend in backends])
    with allowed, disable_current_modes(), torch.inference_mode(False), torch.enable_grad():
        q, k, v = (probe(*shape).requires_grad_() for shape in shapes)
        bias = probe(*q.shape[:3], k.shape[2]) if biased else None
        grouped = cuda.SDPAParams(q, k, v, bias, dropout, causal, q.shape[1] != k.shape[1])
        k, v = (probe(*q.shape[:2], *shape[2:]).requires_grad_() for shape in shapes[1:])
        candidates = {
            FLASH: (_FLASH, cuda.can_use_flash_attention, grouped),
            CUDNN: (_CUDNN, cuda.can_use_cudnn_attention, grouped),
            EFFICIENT: (
                _EFFICIENT,
                cuda.can_use_efficient_attention,
                cuda.SDPAParams(q, k, v, bias, dropout, causal, False),
            ),
        }
        return next((kernel for kernel, takes, call in map(candidates.__getitem__, backends) if takes(call)), None)


def repeat_kv(x: Tensor, heads: int) -> Tensor:
    """Repeat each head of keys or values for the query heads that share it."""
    if x.shape[-3] in (1, heads):
        return x.expand(*x.shape[:-3], heads, -1, -1)
    return x.repeat_interleave(heads // x.shape[-3], -3)


def _cpu(q: Tensor, k: Tensor, v: Tensor, options: KernelOptions) -> Sequence[Tensor]:
    bias, causal, scale, _, _ = options
    return torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)


def _cpu_backward(
    tensors: Sequence[Tensor], lse: Tensor, options: KernelOptions, _: Sequence[Tensor]
) -> Sequence[Tensor]:
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return tuple(backward(*tensors, lse, 0.0, options.causal, attn_mask=options.bias, scale=options.scale))


def _flash(q: Tensor, k: Tensor, v: Tensor, options: KernelOptions) -> Sequence[Tensor]:
    _, causal, scale, dropout, _ = options
    found = torch._scaled_dot_product_flash_attention(q, k, v, dropout, causal, scale=scale)
    return *found[:2], *found[6:8]


def _flash_backward(
    tensors: Sequence[Tensor], lse: Tensor, options: KernelOptions, state: Sequence[Tensor]
) -> Sequence[Tensor]:
    (_, causal, scale, dropout, _), lengths = options, [x.shape[2] for x in tensors[1:3]]
    state = state or [lse.new_empty(shape, dtype=torch.uint64) for shape in ([2], [])]
    backward = aten._scaled_dot_product_flash_attention_backward
    return tuple(backward(*tensors, lse.contiguous(), None, None, *lengths, dropout, causal, *state, scale=scale))


def _aligned(bias: Tensor | None, q: Tensor) -> Tensor | None:
    """Lay a bias out as CUDA's kernels need it: at full shape, with rows that start at multiples of 16 elements."""
    if bias is None:
        return None
    keys = bias.shape[-1]
    return F.pad(bias.to(q.dtype), (0, -keys % 16)).contiguous()[..., :keys].expand(*q.shape[:3], keys)


def _rows_before_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def _efficient(q: Tensor, k: Tensor, v: Tensor, options: KernelOptions) -> Sequence[Tensor]:
    bias, causal, scale, dropout, _ = options
    k, v = (repeat_kv(x, q.shape[1]) for x in (k, v))
    out, lse, *state = torch._scaled_dot_product_efficient_attention(
        q, k, v, _aligned(bias, q), True, dropout, causal, scale=scale
    )
    return out, lse[..., : q.shape[2]], *state


def _efficient_backward(
    tensors: Sequence[Tensor], lse: Tensor, options: KernelOptions, state: Sequence[Tensor]
) -> Sequence[Tensor]:
    (grad, q, k, v, out), (bias, causal, scale, dropout, _) = tensors, options
    k, v = (repeat_kv(x, q.shape[1]) for x in (k, v))
    # The kernel reads these two as its own forward lays them out.
    out = _rows_before_heads(out)
    lse = F.pad(lse, (0, 0 if torch.version.hip else -q.shape[2] % 32), value=torch.inf).contiguous()
    state, wanted = state or [torch.zeros((), dtype=torch.int64, device="cpu")] * 2, [True, True, True, False]
    backward = aten._scaled_dot_product_efficient_attention_backward
    return tuple(backward(grad, q, k, v, _aligned(bias, q), out, lse, *state, dropout, wanted, causal, scale=scale)[:3])


def _cudnn(q: Tensor, k: Tensor, v: Tensor, options: KernelOptions) -> Sequence[Tensor]:
    bias, causal, scale, dropout, _ = options
    found = torch._scaled_dot_product_cudnn_attention(q, k, v, _aligned(bias, q), True, dropout, causal, scale=scale)
    return found[0], found[1].reshape(q.shape[:3]), *found[6:8]


def _cudnn_backward(
    tensors: Sequence[Tensor], lse: Tensor, options: KernelOptions, state: Sequence[Tensor]
) -> Sequence[Tensor]:
    (grad, q, k, v, out), (bias, causal, scale, dropout, _) = tensors, options
    # Torch keeps a cuDNN graph for the strides of q, k and v, and reuses it whatever those of the others are. These
    # get the strides that forward gives its result, as they have in a call that is not ours.
    grad, q, out = map(_rows_before_heads, (grad, q, out))
    state, lengths = state or [lse.new_zeros((), dtype=torch.int64)] * 2, (q.shape[2], k.shape[2])
    arguments = grad, q, k, v, out, lse.unsqueeze(-1).contiguous(), *state, _aligned(bias, q), None, None, *lengths
    return tuple(aten._scaled_dot_product_cudnn_attention_backward(*arguments, dropout, causal, scale=scale))


_CPU = _TorchKernel(_cpu, _cpu_backward)
_FLASH = _TorchKernel(_flash, _flash_backward)
_EFFICIENT = _TorchKernel(_efficient, _efficient_backward)
_CUDNN = _TorchKernel(_cudnn, _cudnn_backward)
