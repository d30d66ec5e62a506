"""A function that returns attention and its log-sum-exp as the kernel of tiles, with its own backward by autograd.

A tile's weights are its own softmax times its `share` of each row's total. So backward runs the tile's forward again,
and sends the gradient times that share through it. That leaves out how the tiles of a row compete, which can be put in
by either of two ways. A fused backward reads the row's result for it, and so finds it if the result over all keys
is written over the tile's. Otherwise it is the gradient of the log-sum-exp, which most fused kernels ignore.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise._comm.observers import is_pretended
from shardwise._ops.attention.kernels import Options
from shardwise._ops.pieces import accumulator
from shardwise._torch.dispatcher import disable_current_modes
from shardwise._torch.higher_order import as_top_level_code

_TRIAL_CUT, _TRIAL_TOKENS = 19, 48
_TRIAL_ERROR = 0.05
"""Of a tensor's norm. Rounding to bfloat16 stays well below it, and the wrong way of backward well above."""


Attend = Callable[[Tensor, Tensor, Tensor, bool], Sequence[Tensor]]
"""From q, k and v, as a `Kernel` gets them, and whether the tile is causal, to the result and the log-sum-exp."""


class ByAutograd(NamedTuple):
    attend: Attend
    reads_result: bool
    """Which of the two ways its backward needs."""
    lse_dtype: torch.dtype

    def forward(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Sequence[Tensor]:
        return self.attend(q, k, v, options.causal)

    def backward(
        self, tensors: Sequence[Tensor], lse: Tensor, options: Options, _: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        (grad, q, k, v, out, *lse_grad), wide = tensors, accumulator(lse.dtype)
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
    """Autograd records here, out of sight of any checkpoint or offloading around the call."""
    with as_top_level_code(), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        yield


def tried(
    attend: Attend, sizes: Sequence[Sequence[int]], dtype: torch.dtype, device: torch.device, causal: bool, trains: bool
) -> ByAutograd | None:
    """The kernel with which two tiles give what one call does, on random q, k and v with these heads and widths."""
    if is_pretended():
        return ByAutograd(attend, True, accumulator(dtype))
    own_draws = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
    # A kernel may refuse the lengths of tiles, in any way.
    with disable_current_modes(), _own_graph(), own_draws, suppress(Exception):
        generator = torch.Generator().manual_seed(0)
        shapes = [(1, heads, _TRIAL_TOKENS, width) for heads, width in (*sizes, (sizes[0][0], sizes[2][1]))]
        q, k, v, grad = (torch.randn(shape, generator=generator, device="cpu").to(device, dtype) for shape in shapes)
        v[:, :, :_TRIAL_CUT] += 2  # so that it matters how the tiles compete
        return _matching(attend, [x.requires_grad_(trains) for x in (q, k, v)], grad[:, :, _TRIAL_CUT:], causal)
    return None


def _matching(attend: Attend, operands: Sequence[Tensor], grad: Tensor, causal: bool) -> ByAutograd | None:
    """The later queries attend to the earlier keys in one tile, and to their own in another."""
    (q, k, v), early, late = operands, slice(_TRIAL_CUT), slice(_TRIAL_CUT, None)
    out, lse = (x[:, :, late] for x in attend(q, k, v, causal))
    tiles = [
        (q[:, :, late], k[:, :, keys], v[:, :, keys], Options(None, on_diagonal, 1.0))
        for keys, on_diagonal in ((early, False), (late, causal))
    ]
    kernels = [ByAutograd(attend, reads_result, lse.dtype) for reads_result in (True, False)]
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
