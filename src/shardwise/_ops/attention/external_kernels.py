"""This module runs attention on a kernel that is not torch's, such as flash-attn's or a user's own.

If an exchange of heads gives each rank whole sequences, the caller runs the kernel once, between `to_whole_sequences`
and `from_whole_sequences`. Otherwise `attend_with_kernel` runs it on each tile of a ring.

Here q, k and v have their tokens along the dim `token`, counted from the front. Their other dims are any samples, the
heads and the width, in that order. `window_span` is the most keys that a query sees, or -1 if that is not known.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise._cache import BoundedCache
from shardwise._comm.observers import OBSERVERS, notify_choice
from shardwise._graph.library import graph_call
from shardwise._layout.arranging import axes_on, one_range_each
from shardwise._layout.sizes import guard_or_false
from shardwise._ops.attention.blockwise import AttentionConfig, AttentionPlan
from shardwise._ops.attention.kernels import KernelOptions
from shardwise._ops.attention.masks import Unmasked
from shardwise._ops.attention.operands import piece_for
from shardwise._ops.attention.settings import attention_settings
from shardwise._ops.pieces import accumulation_dtype
from shardwise._plan_seam import replaced_in_plan
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import common_mesh, layout_on, redistributed, traced, whole
from shardwise._torch.dispatcher import disable_current_modes
from shardwise._torch.higher_order import as_top_level_code

_PLANS: BoundedCache[tuple[Any, ...], AttentionPlan] = BoundedCache(64)


def _plan_for(operands: Sequence[Tensor], token: int, window_span: int) -> AttentionPlan:
    """Return the plan for operands in the kernel's own order of dims. Eager code caches it."""
    split = [x for x in operands if type(x) is ShardTensor]
    is_traced = traced(split[0])
    key = (
        token,
        window_span,
        attention_settings(),
        *[x._spec if type(x) is ShardTensor else x.shape for x in operands],
    )
    if not is_traced and (known := _PLANS.get(key)):
        return known
    mesh, (q, k, _) = reduce(common_mesh, [x._spec.layout.mesh for x in split]), operands
    # Under a window that is shorter than a piece, a ring sends less than an exchange of heads.
    ranks = mesh.count(axes_on(layout_on(mesh, k), [token]))
    sparse = window_span >= 0 and guard_or_false(window_span * ranks <= k.shape[token])
    attention, rows = AttentionPlan(mesh, _rows_last(operands, token), sparse, is_traced), q.ndim - 2
    attention.order = None if token == rows else (*range(token), rows, *range(token, rows), rows + 1)
    return attention if is_traced else _PLANS.store(key, attention)


def _rows_last(operands: Sequence[Tensor], token: int) -> list[Tensor]:
    return [x.movedim(token, -2) for x in operands]


def _own_rows(attention: AttentionPlan, x: Tensor, dim: int) -> Tensor:
    """Return this rank's piece of a tensor whose first dim corresponds to the dim `dim` of the scores."""
    rows = attention.strategy.rows
    layout = rows.with_splits(split.at(0) for split in rows.on(dim % len(attention.shape)))
    return piece_for(x, layout, x.ndim, attention.strategy.work_axes)


@graph_call
def to_whole_sequences(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    token: int,
    window_span: int,
    by_sample: Sequence[Tensor],
    by_head: Sequence[Tensor],
) -> list[Tensor]:
    """Exchange heads, and return this rank's pieces of all the tensors. Return no tensors if the call needs a ring.

    The tensors in `by_sample` have a row for each sample, and those in `by_head` one for each query head.
    """
    attention = _plan_for([q, k, v], token, window_span)
    if not attention.strategy.has_whole_sequences:
        return []
    if OBSERVERS and attention.strategy.method and not traced(q):
        notify_choice(attention.strategy.method)
    pieces = [x.movedim(-2, token) for x in attention.reshard(*_rows_last([q, k, v], token))]
    return [*pieces, *(_own_rows(attention, x, 0) for x in by_sample), *(_own_rows(attention, x, -3) for x in by_head)]


@graph_call
def from_whole_sequences(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None, token: int, window_span: int
) -> list[Tensor]:
    """Join the result and any log-sum-exp that the kernel has given for the pieces of `to_whole_sequences`.

    The log-sum-exp has the tokens last. It stays split by heads, so that nothing is sent for it unless it is used.
    """
    attention = _plan_for([q, k, v], token, window_span)
    found = [attention.result(out.movedim(token, -2)).movedim(-2, token)]
    return found if lse is None else [*found, attention.statistic(lse, attention.strategy.rows)]


def attend_with_kernel(
    config: AttentionConfig,
    operands: Sequence[Tensor],
    starts: Sequence[Tensor],
    sinks: Tensor | None,
    token: int,
    window_span: int,
    with_lse: bool,
) -> list[Tensor]:
    """Run ring attention on `config.kernel`, and return the result and, `with_lse`, the log-sum-exp.

    `starts` are the extras of the config's pattern.
    """
    q, has_mask = operands[0], config.causal or not isinstance(config.pattern, Unmasked)
    if has_mask:
        operands = [_with_one_range(x, token) for x in operands]
    attention, extras = _plan_for(operands, token, window_span), [whole(x) for x in starts]
    if sinks is not None:
        extras.append(_own_rows(attention, sinks.detach(), -3)[:, None, None])
    config = config._replace(sinks=sinks is not None)
    out, *lse = attention.run(config, _rows_last(operands, token), extras, [], int(with_lse))
    out = out.movedim(-2, token)
    if operands[0] is not q and type(q) is ShardTensor:
        out = redistributed(out, q._spec.layout.reduced.without(q.ndim - 1))
    return [out, *lse]


def _with_one_range(x: Tensor, token: int) -> Tensor:
    """Give each rank one contiguous range of tokens, since a kernel masks by position in its tile.

    Tokens that were flattened together with their samples are not split like that.
    """
    if type(x) is not ShardTensor or not (layout := x._spec.layout).on(token) or layout.plain_split(token):
        return x
    return redistributed(x, one_range_each(layout.reduced, token, x.shape[token])[0])


_TRIAL_CUT, _TRIAL_TOKENS = 19, 48
_TRIAL_ERROR = 0.05
"""This is the relative error that a trial allows. bfloat16 stays well below it, and the wrong backward well above."""


Attend = Callable[[Tensor, Tensor, Tensor, bool], Sequence[Tensor]]
"""This maps q, k and v, laid out as for an `AttentionKernel`, and a causal flag to the result and the log-sum-exp."""


class AutogradKernel(NamedTuple):
    """This makes an `AttentionKernel` of a differentiable function that returns attention and its log-sum-exp.

    A tile's weights are its own softmax times its `share` of each row's sum. So backward runs the tile's forward again,
    and sends the gradient times that share through it. That leaves out how the tiles of a row compete, which can be put
    in by either of two ways. A fused backward reads the row's result for it, and so finds it if the result over all
    keys is written over the tile's. Otherwise it is the gradient of the log-sum-exp, which most fused kernels ignore.
    """

    attend: Attend
    reads_result: bool
    """This is true if backward takes the first of those two ways."""
    lse_dtype: torch.dtype

    def forward(self, q: Tensor, k: Tensor, v: Tensor, options: KernelOptions) -> Sequence[Tensor]:
        return self.attend(q, k, v, options.causal)

    def backward(
        self, tensors: Sequence[Tensor], lse: Tensor, options: KernelOptions, _: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        (grad, q, k, v, out, *lse_grad), wide = tensors, accumulation_dtype(lse.dtype)
        with _own_graph():
            leaves = [x.detach().requires_grad_() for x in (q, k, v)]
            own, own_lse = self.attend(leaves[0], leaves[1], leaves[2], options.causal)
            with torch.no_grad():
                share, by_lse = (own_lse - lse).exp(), [x.squeeze(-1) for x in lse_grad]
                if self.reads_result:
                    own.data.copy_(out)
                else:
                    by_lse.append((grad.to(wide) * (own.to(wide) - out)).sum(-1))
                results, grads = [own], [(grad * share.unsqueeze(-1)).to(own.dtype)]
                if by_lse and own_lse.requires_grad:
                    results, grads = [own, own_lse], [*grads, (share * sum(by_lse)).to(own_lse.dtype)]
            return torch.autograd.grad(results, leaves, grads)


@contextmanager
def _own_graph() -> Iterator[None]:
    """Record an autograd graph that no checkpoint or activation offloading around the call can see."""
    with as_top_level_code(), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        yield


@replaced_in_plan
def validated_kernel(
    attend: Attend, sizes: Sequence[Sequence[int]], dtype: torch.dtype, device: torch.device, causal: bool, trains: bool
) -> AutogradKernel | None:
    """Try `attend` on random inputs, and return a kernel with which two tiles equal one call, or None.

    `sizes` has the heads and the width of each of q, k and v.
    """
    own_draws = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
    # A kernel may refuse the lengths of tiles, in any way.
    with disable_current_modes(), _own_graph(), own_draws, suppress(Exception):
        generator = torch.Generator().manual_seed(0)
        shapes = [(1, heads, _TRIAL_TOKENS, width) for heads, width in (*sizes, (sizes[0][0], sizes[2][1]))]
        q, k, v, grad = (torch.randn(shape, generator=generator, device="cpu").to(device, dtype) for shape in shapes)
        v[:, :, :_TRIAL_CUT] += 2  # so that it matters how the tiles compete
        return _matching_kernel(attend, [x.requires_grad_(trains) for x in (q, k, v)], grad[:, :, _TRIAL_CUT:], causal)
    return None


def _matching_kernel(attend: Attend, operands: Sequence[Tensor], grad: Tensor, causal: bool) -> AutogradKernel | None:
    """Run the trial, in which the later queries attend to the earlier keys in one tile and to their own in another."""
    (q, k, v), early, late = operands, slice(_TRIAL_CUT), slice(_TRIAL_CUT, None)
    out, lse = (x[:, :, late] for x in attend(q, k, v, causal))
    tiles = [
        (q[:, :, late], k[:, :, keys], v[:, :, keys], KernelOptions(None, on_diagonal, 1.0))
        for keys, on_diagonal in ((early, False), (late, causal))
    ]
    kernels = [AutogradKernel(attend, reads_result, lse.dtype) for reads_result in (True, False)]
    first, second = ((own_lse - lse).exp()[..., None] * own for own, own_lse in (kernels[0].forward(*x) for x in tiles))
    # A weight that the kernel has captured would get no gradient, and random draws would differ in backward.
    again = attend(q.detach(), k.detach(), v.detach(), causal)[0][:, :, late]
    if again.requires_grad or not _is_near(again, out, _TRIAL_ERROR / 50) or not _is_near(first + second, out):
        return None
    if not q.requires_grad:
        return kernels[0]
    q_grad, k_grad = torch.autograd.grad(out, (q, k), grad)
    for kernel in kernels:
        a, b = (kernel.backward([grad, *tile[:3], out], lse, tile[3], ()) for tile in tiles)
        if _is_near(a[0] + b[0], q_grad[:, :, late]) and _is_near(torch.cat([a[1], b[1]], 2), k_grad):
            return kernel
    return None


def _is_near(found: Tensor, wanted: Tensor, error: float = _TRIAL_ERROR) -> bool:
    return bool((found - wanted.float()).norm() <= error * wanted.float().norm())
