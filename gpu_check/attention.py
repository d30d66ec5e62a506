"""Attention on each of CUDA's kernels, by each method."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import cast
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import shardwise
from gpu_check.compare import Function, Step
from shardwise import collectives
from shardwise._ops.attention import schedule
from shardwise._ops.attention.tiles import Dropout
from shardwise.testing._splits import split

SHORT, LONG = 200, 1100
"""Tokens. Only the second are enough for queries to move and, inside `_as_if_long`, for blocks to be skipped."""
DOCUMENTS = [0, 130, 140, 800, LONG]
KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
sdpa = partial(F.scaled_dot_product_attention, enable_gqa=True)
_causal = partial(sdpa, is_causal=True)


@contextmanager
def _as_if_long(mesh: DeviceMesh) -> Iterator[None]:
    """A GPU looks at a mask only from some 10,000 tokens on, too many for float64. This gives it the CPU's limit."""
    schedule.ring_group_for.cache_clear()
    try:
        with patch.object(schedule, "DEVICE_CALL", schedule.CPU_CALL):
            yield
    finally:
        schedule.ring_group_for.cache_clear()


def _attention(
    kernel: str, heads: tuple[int, int], attend: Callable[..., Tensor], tokens: int = SHORT, reaches: str = ""
) -> Step:
    """`heads` are those of the queries and of the keys. With 8 of the latter they are exchanged, and with one not."""
    return Step(
        lambda: Function(attend),
        lambda: [torch.randn(1, count, tokens, 64) for count in (*heads, heads[1])],
        [2, 2, 2],
        kernel and f"_scaled_dot_product_{kernel}_attention",
        half_only=kernel != "efficient",
        attention=KERNELS.get(kernel),
        setting=_as_if_long if tokens == LONG else nullcontext,
        reaches=reaches,
    )


def _autocast_dtype(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if torch.is_autocast_enabled(q.device.type) else q.dtype


def _in_window(sample: object, head: object, query: Tensor, key: Tensor) -> Tensor:
    return (query >= key) & (query - key < 150)


def _window(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    at = torch.arange(q.shape[2], device=q.device)
    return sdpa(q, k, v, _in_window(0, 0, at[:, None], at))


def _by_distance(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A bias as in ALiBi, which every block needs. Its values are exact in bfloat16."""
    at = torch.arange(q.shape[2], device=q.device)
    return sdpa(q, k, v, ((at[:, None] - at).abs() / -64).to(_autocast_dtype(q)))


def _padded(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return sdpa(q, k, v, torch.arange(q.shape[2], device=q.device)[None] < 700)


def _masked_by_lowest(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """As Transformers builds its masks. A fused kernel overflows on a block that holds nothing else."""
    dtype = _autocast_dtype(q)
    return sdpa(q, k, v, torch.full([q.shape[2]] * 2, torch.finfo(dtype).min, dtype=dtype, device=q.device).triu(1))


def _documents(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    document = torch.bucketize(torch.arange(LONG), torch.tensor(DOCUMENTS), right=True).to(q.device)
    return sdpa(q, k, v, (document[:, None] == document).tril())


def _varlen(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Torch's own has no kernel for float64, so one process gets the same as a mask."""
    if not isinstance(q, shardwise.ShardTensor):
        return _documents(q, k, v)
    starts = torch.tensor(DOCUMENTS, dtype=torch.int32, device=q.device)
    q, k, v = (x[0].transpose(0, 1).to(_autocast_dtype(q)) for x in (q, k, v))
    out = varlen_attn(q, k, v, starts, starts, LONG, LONG, window_size=(-1, 0))
    return cast(Tensor, out).transpose(0, 1)[None]


def _flex(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Likewise. Torch refuses a backward on the CPU before shardwise is reached."""
    if not isinstance(q, shardwise.ShardTensor):
        return _window(q, k, v)
    block_mask = flex_attention.create_block_mask(_in_window, None, None, LONG, LONG, q.device)
    q, k, v = (x.to(_autocast_dtype(q)) for x in (q, k, v))
    with patch.object(flex_attention, "_validate_device") if q.is_cpu else nullcontext():
        return flex_attention.flex_attention(q, k, v, block_mask=block_mask, enable_gqa=True)


def _fused_dropout(kernel: str, heads: int, mesh: DeviceMesh, precision: str) -> None:
    """With the identity for V, the result is the weights that dropout has kept. Backward must have the same.

    One head goes round a ring, and 8 are exchanged. The settings are the defaults.
    """
    torch.manual_seed(0)
    options = {"device": mesh.device_type, "dtype": getattr(torch, precision)}
    q, k, grad = (torch.randn(1, heads, 128, 128, **options) / 2 for _ in range(3))
    v = split(torch.eye(128, **options).repeat(1, heads, 1, 1).requires_grad_(), mesh, 2)
    has_kernel = mesh.device_type == "cuda" and (precision == "bfloat16" or kernel == "efficient")
    unfused = patch.object(Dropout, "drawn", side_effect=AssertionError("dropout is not fused"))
    with sdpa_kernel(KERNELS[kernel]) if has_kernel else nullcontext(), unfused if has_kernel else nullcontext():
        attend = partial(checkpoint, sdpa, use_reentrant=False)
        kept = attend(split(q, mesh, 2), split(k, mesh, 2), v, dropout_p=0.25)
        kept.backward(grad)
    kept, found = shardwise.full(kept.detach()).float(), shardwise.full(v.grad).float()
    weights = (q.float() @ k.float().mT / 128**0.5).softmax(-1)
    assert abs(float((kept == 0).float().mean()) - 0.25) < 0.02, "another share was dropped"
    assert_close(kept, weights * (kept != 0) / 0.75, atol=0, rtol=5e-2)
    assert_close(found, kept.mT @ grad.float(), atol=3e-3, rtol=0)
    halves = (kept != 0).float().view(2 * heads, -1)
    assert float(halves.corrcoef().triu(1).abs().max()) < 0.06, "two heads, or two runs of queries, have like masks"
    draws = collectives.all_gather(torch.rand(1, device=mesh.device_type), 0, mesh)
    assert len(set(draws.tolist())) == 1, "the ranks' generators are out of step"


def _decoding(masked: bool, mesh: DeviceMesh, precision: str) -> None:
    """One plain query to split keys. With the mask, the first rank sees no key of the first sample."""
    torch.manual_seed(0)
    options = {"device": mesh.device_type, "dtype": getattr(torch, precision)}
    q, k, v = (torch.randn(2, heads, tokens, 64, **options) for heads, tokens in ((8, 1), (2, SHORT), (2, SHORT)))
    first = torch.tensor([SHORT - 3, 0], device=q.device).view(2, 1, 1, 1)
    mask = torch.arange(SHORT, device=q.device) >= first if masked else None
    found = sdpa(q, split(k, mesh, 2), split(v, mesh, 2), mask)
    tolerance = 3e-2 if precision == "bfloat16" else 2e-3
    assert_close(found.double(), sdpa(q.double(), k.double(), v.double(), mask), atol=tolerance, rtol=0)


ATTENTION: dict[str, Callable[[DeviceMesh, str], float | None]] = {
    **{f"{kernel} attention, heads exchanged": _attention(kernel, (8, 8), _causal) for kernel in KERNELS},
    **{f"{kernel} attention, causal ring": _attention(kernel, (1, 1), _causal, LONG) for kernel in KERNELS},
    **{f"{kernel} attention, fused dropout": partial(_fused_dropout, kernel, 1) for kernel in KERNELS},
    **{f"{kernel} attention, dropout, heads exchanged": partial(_fused_dropout, kernel, 8) for kernel in KERNELS},
    "attention, a decoding step": partial(_decoding, False),
    "attention, a padded decoding step": partial(_decoding, True),
    "flash attention, ring": _attention("flash", (1, 1), sdpa),
    "flash attention, ring, grouped queries": _attention("flash", (4, 1), _causal),
    "cudnn attention, ring, grouped queries": _attention("cudnn", (4, 1), _causal),
    "flash attention, heads and a ring": _attention("flash", (4, 2), _causal),
    "efficient attention, with a bias": _attention("efficient", (1, 1), _by_distance),
    "cudnn attention, with a bias": _attention("cudnn", (1, 1), _by_distance),
    "efficient attention, sliding window": _attention("efficient", (1, 1), _window, LONG, "_analyse_rows"),
    "cudnn attention, sliding window": _attention("cudnn", (1, 1), _window, LONG, "_analyse_rows"),
    "efficient attention, mask of finfo.min": _attention("efficient", (1, 1), _masked_by_lowest, LONG, "_analyse_rows"),
    "attention, padded keys": _attention("", (1, 1), _padded, LONG, "_block_states"),
    "attention, packed documents": _attention("", (4, 2), _documents, LONG, "_analyse_rows"),
    "varlen_attn": _attention("", (2, 2), _varlen, LONG, "_check_bounds"),
    "flex_attention": _attention("", (4, 2), _flex, LONG, "_on_grid"),
}
