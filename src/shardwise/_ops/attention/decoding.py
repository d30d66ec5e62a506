"""This is the fast path for a decoding step, in which a few plain queries attend to a split KV cache without gradients.

Each rank runs one fused kernel on its keys. One collective then shares the results and their log-sum-exps, by which
every rank merges them. The keys have a new length at each token, so nothing here is planned for a length.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._cache import BoundedCache
from shardwise._comm.observers import OBSERVERS, notify_choice
from shardwise._dispatch.call import Call
from shardwise._dispatch.registry import decomposition
from shardwise._layout import Shape
from shardwise._layout.guessing import is_large
from shardwise._ops.attention import passes
from shardwise._ops.attention.kernels import AttentionKernel, KernelOptions, fused_kernel
from shardwise._ops.attention.sdpa import one_process_result
from shardwise._ops.pieces import accumulation_dtype
from shardwise._tensor.core import ShardTensor
from shardwise._torch.attention import CUDNN, enabled_backends, kernel_settings
from shardwise._torch.dispatcher import DisableAutocast, is_any_autocast_enabled


class _DecodingPlan(NamedTuple):
    """The plan has the kernel, and the shape, strides and dtype of one process's result. It suits any key count."""

    kernel: AttentionKernel
    shape: Shape
    stride: Shape
    dtype: torch.dtype


_PLANS: BoundedCache[tuple[Any, ...], _DecodingPlan | None] = BoundedCache(256)


def _may_be_decoding(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, dropout: float = 0.0, causal: bool = False, **_: Any
) -> bool:
    if type(q) is not Tensor or type(k) is not ShardTensor or type(v) is not ShardTensor or k._spec.traced:
        return False
    if dropout or causal or q.requires_grad or k.requires_grad or v.requires_grad:
        return False
    # A bias may swamp the log-sum-exp of a row, which the general path takes care of.
    return mask is None or (type(mask) is Tensor and mask.dtype is torch.bool and mask.ndim == 4)


@decomposition("scaled_dot_product_attention", "first", when=_may_be_decoding)
def attend_to_cache(call: Call) -> Any:
    q, k, v, mask = *call.args[:3], call["attn_mask"]
    layout, shape = k._spec.layout, k._spec.shape
    if v._spec.layout is not layout or layout.partials or len(layout.splits) != 1 or not q.ndim == len(shape) == 4:
        return NotImplemented
    (split,), mesh = layout.splits, layout.mesh
    if split.dim != 2 or split.strided or not shape[2] or v.shape[:3] != shape[:3]:
        return NotImplemented
    if mask is not None and mask.shape[3] != shape[2]:
        return NotImplemented
    plan = _plan_for(call, q, k, v, mask)
    ranks = len(split.sizes)
    if plan is None or not passes.fits_one_message(plan.shape, accumulation_dtype(plan.dtype), ranks):
        return NotImplemented
    if OBSERVERS and ranks > 1:
        notify_choice(f"{ranks} results merged")
    with DisableAutocast():
        rows = split.rows(mesh.index(split.axes))
        own = _to_own_keys(plan, q, k._local, v._local, None if mask is None else mask[..., rows], call["scale"])
        values, lse = passes.stack_from_ranks(own, mesh, split.axes).split_with_sizes([plan.shape[3], 1], -1)
        out = (values * lse.softmax(0)).sum(0)
    if out.dtype is plan.dtype and out.stride() == plan.stride:
        return out
    return out.new_empty_strided(plan.shape, plan.stride, dtype=plan.dtype).copy_(out)


def _to_own_keys(
    plan: _DecodingPlan, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    """Attend to this rank's keys, and return the result with its log-sum-exp as one more column.

    A row that sees no key here gets zeros and the lowest finite log-sum-exp.
    """
    wide = accumulation_dtype(plan.dtype)
    if not k.shape[2]:
        own = q.new_zeros(*plan.shape[:3], plan.shape[3] + 1, dtype=wide)
        own[..., -1] = torch.finfo(wide).min
        return own
    if not q.dtype is k.dtype is v.dtype is plan.dtype:  # under autocast
        q, k, v = q.to(plan.dtype), k.to(plan.dtype), v.to(plan.dtype)
    bias = None if mask is None else q.new_full(mask.shape, -torch.inf).masked_fill_(mask, 0)
    out, lse, *_ = plan.kernel.forward(
        q, k, v, KernelOptions(bias, False, q.shape[3] ** -0.5 if scale is None else scale)
    )
    if mask is not None:
        lse = lse.where(mask.any(-1), torch.finfo(wide).min)
    return torch.cat([out, lse.unsqueeze(-1)], -1)


def _plan_for(call: Call, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> _DecodingPlan | None:
    """Return the cached plan, or None if no kernel takes the call. It rests on global sizes, so all ranks agree."""
    key = (
        *(q.shape, q.stride(), q.dtype, q.device, call["enable_gqa"], kernel_settings()),
        *(k.shape[:2], k.shape[3], k.stride(3), k.dtype, k.device, v.shape[3], v.stride(3), v.dtype, v.device),
        None if mask is None else (mask.shape[:3], mask.device),
        is_any_autocast_enabled()
        and torch.is_autocast_enabled(q.device.type)
        and torch.get_autocast_dtype(q.device.type),
    )
    if key not in _PLANS:
        _PLANS.store(key, _make_plan(call, q, k, v, mask is not None))
    plan = _PLANS.get(key)
    return None if plan is None or is_large(plan.shape, plan.dtype.itemsize) else plan


def _make_plan(call: Call, q: Tensor, k: Tensor, v: Tensor, masked: bool) -> _DecodingPlan | None:
    shape, stride, dtype = one_process_result(call)  # which raises for bad arguments
    heads_fit = k.shape[1] == q.shape[1] or (call["enable_gqa"] and k.shape[1] and q.shape[1] % k.shape[1] == 0)
    if 0 in shape or not heads_fit or len(k) != len(q) or not q.stride(3) == k.stride(3) == v.stride(3) == 1:
        return None
    if k.shape[3] != q.shape[3] or shape[:3] != q.shape[:3]:
        return None
    backends = tuple(backend for backend in enabled_backends() if backend != CUDNN)  # it builds a graph for each length
    q, k, v = (q.new_empty((), dtype=dtype).expand(x.shape) for x in (q, k, v))
    kernel = fused_kernel(backends, q, k, v, masked, False, 0.0)
    return None if kernel is None else _DecodingPlan(kernel, shape, stride, dtype)
