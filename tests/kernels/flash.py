"""The Python of flash-attn 2 and 3, round CPU code in place of their compiled `fwd` and `bwd`.

That code follows `csrc/flash_attn/flash_api.cpp` and `hopper/flash_api.cpp`: what they check, how they read a window,
and the log-sum-exp's shape and its value for a row without keys. Unlike them it takes float32, for tight comparisons.
Its backward uses the result and the log-sum-exp that it is given, as theirs does.
"""

import sys
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from itertools import pairwise
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import torch

from tests.kernels.libraries import FOLDER, load

SCORES = []
"""For each call of a forward kernel on this rank, how many scores it has not masked."""
HUB_NAME = "_vllm_flash_attn3_cuda_0123abc"


class Settings(NamedTuple):
    version: int
    scale: float
    causal: bool
    left: int
    right: int
    softcap: float
    starts: tuple = (None, None)
    slopes: torch.Tensor | None = None
    sinks: torch.Tensor | None = None


def _check(settings, q, k, v, *others):
    given = [x for x in (q, k, v, *others, *settings.starts, settings.slopes, settings.sinks) if x is not None]
    assert not any(type(x).__name__ in ("ShardTensor", "Deferred") for x in given), "a tensor without memory"
    assert all(x.stride(-1) == 1 for x in given), "a last dim that is not contiguous"
    assert q.dtype == k.dtype == v.dtype and q.shape[-1] % 8 == 0 and q.shape[-2] % k.shape[-2] == 0
    assert all(x is None or x.dtype is torch.int32 for x in settings.starts)
    assert q.ndim == k.ndim == (4 if settings.starts[0] is None else 3) and (q.ndim == 3 or len(q) == len(k) > 0)


def _sequences(settings, q):
    """Where each sequence's queries are, where its keys are, and where its log-sum-exp is."""
    if q.ndim == 4:
        return [(i, i, i) for i in range(len(q))]
    rows, keys = ([slice(*ends) for ends in pairwise(x.tolist())] for x in settings.starts)
    return [(a, b, (slice(None), a)) for a, b in zip(rows, keys, strict=True)]


def _by_head(x, heads):
    return x.float().repeat_interleave(heads // x.shape[1], 1).transpose(0, 1)


def _scores(settings, q, k, most_keys):
    """The scores of one sequence, and their derivative by the products."""
    (_, rows, _), keys, left, right = q.shape, k.shape[1], settings.left, settings.right
    if settings.version == 2:
        left, right = (-1 if reach >= most_keys else reach for reach in (left, right))
        right = most_keys if left >= 0 > right else right
    right = 0 if settings.causal else right
    scores, slope = q @ k.mT * settings.scale, settings.scale
    if settings.softcap > 0:
        capped = (scores / settings.softcap).tanh()
        scores, slope = capped * settings.softcap, slope * (1 - capped**2)
    ahead = torch.arange(keys) - torch.arange(keys - rows, keys)[:, None]
    if settings.slopes is not None:
        scores = scores - settings.slopes[:, None, None] * ahead.abs()
    hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
    return scores.masked_fill(hidden, -torch.inf), slope


def forward(settings, q, k, v, most_keys=None):
    _check(settings, q, k, v)
    heads, seen = q.shape[-2], 0
    out = (
        torch.full_like(q, torch.nan) if settings.version == 2 else q.new_full((*q.shape[:-1], v.shape[-1]), torch.nan)
    )
    lse = torch.full((*q.shape[:-3], heads, q.shape[-3]), torch.nan)
    for rows, keys, at in _sequences(settings, q):
        scores, _ = _scores(settings, _by_head(q[rows], heads), _by_head(k[keys], heads), most_keys or k.shape[1])
        total, seen = scores.logsumexp(-1), seen + int((scores > -torch.inf).sum())
        total = total if settings.sinks is None else total.logaddexp(settings.sinks.float()[:, None])
        out[rows] = ((scores - total[..., None]).exp().nan_to_num(0) @ _by_head(v[keys], heads)).transpose(0, 1)
        lse[at] = total.masked_fill(total == -torch.inf, torch.inf) if settings.version == 2 else total
    SCORES.append(seen)
    return out, lse


def backward(settings, dout, q, k, v, out, lse, dq, dk, dv, most_keys=None):
    _check(settings, q, k, v, dout, out, dq, dk, dv)
    heads = q.shape[-2]
    assert lse.is_contiguous() and lse.dtype is torch.float32 and lse.shape == (*q.shape[:-3], heads, q.shape[-3])
    assert dout.dtype == out.dtype == q.dtype
    for x in (dq, dk, dv):
        x.fill_(torch.nan)
    for rows, keys, at in _sequences(settings, q):
        g, o, a, b, c = (_by_head(x, heads) for x in (dout[rows], out[rows], q[rows], k[keys], v[keys]))
        scores, slope = _scores(settings, a, b, most_keys or k.shape[1])
        weights = (scores - lse[at][..., None]).exp().nan_to_num(0)
        score_grad = weights * (g @ c.mT - (g * o).sum(-1, keepdim=True)) * slope
        dq[rows] = (score_grad @ b).transpose(0, 1)
        for target, found in ((dk, score_grad.mT @ a), (dv, weights.mT @ g)):
            target[keys] = found.unflatten(0, (k.shape[-2], -1)).sum(1).transpose(0, 1)
    return dq, dk, dv, torch.zeros_like(lse)


def _fwd(q, k, v, out, slopes, dropout, scale, causal, left, right, softcap, probabilities, generator, *packing):
    assert out is None and not probabilities and not dropout
    settings = Settings(2, scale, causal, left, right, softcap, packing[:2] or (None, None), slopes)
    return *forward(settings, q, k, v, *packing[2:]), q.new_empty(0), torch.zeros(2, dtype=torch.int64)


def _varlen_fwd(q, k, v, out, rows, keys, used, leftpad, table, slopes, most_rows, most_keys, dropout, scale, _, *rest):
    assert used is leftpad is table is None and rows.diff().max() <= most_rows and keys.diff().max() <= most_keys
    return _fwd(q, k, v, out, slopes, dropout, scale, *rest, rows, keys, most_keys)


def _bwd(*args):
    slopes, dropout, scale, causal, left, right, softcap, _, _, _ = args[9:]
    assert not dropout
    *grads, sums = backward(Settings(2, scale, causal, left, right, softcap, slopes=slopes), *args[:9])
    return *grads, torch.nn.functional.pad(sums, (0, -sums.shape[-1] % 128))


def _varlen_bwd(*args):
    rows, keys, slopes, most_rows, most_keys, dropout, scale, _, causal, left, right, softcap, _, _, _ = args[9:]
    assert not dropout and rows.diff().max() <= most_rows and keys.diff().max() <= most_keys
    found = backward(Settings(2, scale, causal, left, right, softcap, (rows, keys), slopes), *args[:9], most_keys)
    return *found[:3], torch.zeros(args[1].shape[1], len(args[1]) + 128 * (len(rows) - 1))


def _fwd_kvcache(q, k_cache, v_cache, k, v, lengths, *rest):
    """For a cache that is as full in every sample."""
    (*unused, scale, causal, left, right, softcap, _, _), used = rest, int(lengths[0])
    settings = Settings(2, scale, causal, left, right, softcap)
    _check(settings, q, k_cache, v_cache, k, v, lengths)
    assert all(x is None for x in unused)
    if k is not None:
        k_cache[:, used : used + k.shape[1]], v_cache[:, used : used + k.shape[1]] = k, v
        used += k.shape[1]
    return forward(settings, q, k_cache[:, :used], v_cache[:, :used])


def _fwd_3(q, k, v, *args):
    (rows, keys), (most_rows, most_keys) = args[4:6], args[9:11]
    assert all(x is None for x in (*args[:4], *args[6:9], *args[11:20]))
    assert rows is None or (rows.diff().max() <= most_rows and keys.diff().max() <= most_keys)
    scale, causal, left, right, chunk, softcap, *_ = args[20:]
    assert not chunk
    return *forward(Settings(3, scale, causal, left, right, softcap, (rows, keys)), q, k, v), None, None


def _bwd_3(*args):
    rows, keys, used_rows, used_keys, _, _, scale, causal, left, right, softcap, _, _ = args[9:]
    assert used_rows is used_keys is None
    return backward(Settings(3, scale, causal, left, right, softcap, (rows, keys)), *args[:9])


@cache
def flash_attn_2():
    kernels = {"fwd": _fwd, "varlen_fwd": _varlen_fwd, "bwd": _bwd, "varlen_bwd": _varlen_bwd}
    extension = ModuleType("flash_attn_2_cuda")
    vars(extension).update(kernels, fwd_kvcache=_fwd_kvcache)
    module = load("flash_attn.flash_attn_interface", {"flash_attn_2_cuda": extension})
    module.flash_attn_gpu = extension  # another test may have imported it with a replacement of its own
    for name in ("forward", "backward", "varlen_forward", "varlen_backward"):
        op = getattr(module, f"_flash_attn_{name}")
        op.register_kernel("cpu")(op._init_fn)
    return module


@cache
def flash_attn_3():
    """It is installed as the module `flash_attn_interface`."""
    extensions = {name: ModuleType(name) for name in ("flash_attn_3", "flash_attn_3._C")}
    sys.path.append(str(FOLDER / "hopper"))
    try:
        module = load("flash_attn_interface", extensions)
    finally:
        sys.path.pop()
        for name in extensions:  # diffusers would take the package for installed
            del sys.modules[name]
    module.flash_attn_3_cuda = SimpleNamespace(fwd=_fwd_3, bwd=_bwd_3)
    return module


@cache
def hub_kernel():
    """A kernel with sinks, imported as the package `kernels` imports one from the hub."""
    spec = spec_from_file_location(HUB_NAME, Path(__file__).parent / "hub_flash" / "__init__.py")
    sys.modules[HUB_NAME] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
