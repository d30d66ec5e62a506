"""The parameters have that kernel's names, without those for caches. As there, the sinks get no gradient."""

import torch

from tests.kernels import flash


def _flash_attn_forward(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, causal, window_size, softcap, s_aux=None):
    starts = cu_seqlens_q, cu_seqlens_k
    return flash.forward(flash.Settings(3, softmax_scale, causal, *window_size, softcap, starts, None, s_aux), q, k, v)


def _flash_attn_backward(
    dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, softmax_scale, causal, window_size, softcap
):
    settings = flash.Settings(3, softmax_scale, causal, *window_size, softcap, (cu_seqlens_q, cu_seqlens_k))
    return flash.backward(settings, dout, q, k, v, out, softmax_lse, dq, dk, dv)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, sinks, rows, keys, scale, *options):
        ctx.options = rows, keys, scale or q.shape[-1] ** -0.5, *options
        out, lse = _flash_attn_forward(q, k, v, *ctx.options, sinks)
        ctx.save_for_backward(q, k, v, out, lse)
        return out, lse

    @staticmethod
    def backward(ctx, dout, _):
        grads = map(torch.empty_like, (saved := ctx.saved_tensors)[:3])
        return *_flash_attn_backward(dout.contiguous(), *saved, *grads, *ctx.options)[:3], *[None] * 7


def flash_attn_func(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, s_aux=None):
    return _Attention.apply(q, k, v, s_aux, None, None, softmax_scale, causal, window_size, softcap)


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    s_aux=None,
):
    return _Attention.apply(q, k, v, s_aux, cu_seqlens_q, cu_seqlens_k, softmax_scale, causal, window_size, softcap)
