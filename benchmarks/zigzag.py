"""A hand-written causal ring. Rank r of n holds chunks r and 2n - 1 - r of the tokens, which makes the work even."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function

from shardwise._ops.attention.kernels import AttentionKernel, KernelOptions, fused_kernel
from shardwise._torch.attention import enabled_backends

ALL = slice(None)


def tokens_of(rank: int, length: int) -> Tensor:
    chunks = torch.arange(length).chunk(2 * dist.get_world_size())
    return torch.cat([chunks[rank], chunks[-1 - rank]])


def biases_for(mask: Tensor) -> list[Tensor]:
    """For each step, its part of a whole mask that hides at least the future."""
    rank, count = dist.get_rank(), dist.get_world_size()
    rows, found = mask[tokens_of(rank, len(mask))], []
    for step, (queries, keys) in enumerate(_parts(len(rows))):
        seen = rows[:, tokens_of((rank - step) % count, len(mask))][queries, keys]
        found.append(torch.where(seen, 0.0, -1e30)[None, None])
    return found


def _parts(rows: int) -> list[tuple[slice, slice]]:
    """For each step, the queries and the keys that meet."""
    rank, early, late = dist.get_rank(), slice(rows // 2), slice(rows // 2, None)
    return [(ALL, ALL), *((ALL, early) if step <= rank else (late, ALL) for step in range(1, dist.get_world_size()))]


def _pass_on(x: Tensor) -> tuple[Tensor, list[Any]]:
    rank, count, got = dist.get_rank(), dist.get_world_size(), torch.empty_like(x)
    calls = [dist.P2POp(dist.isend, x, (rank + 1) % count), dist.P2POp(dist.irecv, got, (rank - 1) % count)]
    return got, dist.batch_isend_irecv(calls)


def _arrived(x: Tensor, works: list[Any]) -> Tensor:
    for work in works:
        work.wait()
    return x


def _steps(
    q: Tensor, k: Tensor, v: Tensor, biases: Sequence[Tensor] | None
) -> Iterator[tuple[AttentionKernel, slice, slice, Tensor, KernelOptions]]:
    """The next keys travel during the work on these."""
    both, parts = torch.stack([k, v]), _parts(q.shape[2])
    for step, (queries, keys) in enumerate(parts):
        coming = _pass_on(both) if step + 1 < len(parts) else None
        options = KernelOptions(biases and biases[step], step == 0 and not biases, q.shape[-1] ** -0.5)
        kernel = fused_kernel(enabled_backends(), q, k, v, bool(biases), options.causal, 0.0)
        yield kernel, queries, keys, both[..., keys, :], options
        both = _arrived(*coming) if coming else both


class ZigzagAttention(Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, biases: Sequence[Tensor] | None) -> Tensor:
        out = lse = None
        for kernel, queries, _, both, options in _steps(q, k, v, biases):
            found, found_lse, *_ = kernel.forward(q[:, :, queries], *both, options)
            if out is None:
                out, lse = found, found_lse
            else:
                out[:, :, queries].lerp_(found, (found_lse - lse[:, :, queries]).sigmoid().unsqueeze(-1))
                lse[:, :, queries] = torch.logaddexp(lse[:, :, queries], found_lse)
        ctx.biases = biases
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        q, k, v, out, lse = ctx.saved_tensors
        q_grad, coming = torch.zeros_like(q), None
        for kernel, queries, keys, both, options in _steps(q, k, v, ctx.biases):
            tensors = [grad[:, :, queries], q[:, :, queries], *both, out[:, :, queries]]
            q_term, *terms = kernel.backward(tensors, lse[:, :, queries], options, [])
            q_grad[:, :, queries] += q_term
            sums = _arrived(*coming) if coming else k.new_zeros(2, *k.shape)
            sums[..., keys, :] += torch.stack(terms).unflatten(2, (k.shape[1], -1)).sum(3)
            coming = _pass_on(sums)
        return q_grad, *_arrived(*coming), None
