"""Attention alone on a long sequence, forward plus backward, with causal, window and document masks."""

import functools
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import shardwise
from tests.helpers.ranks import rank_mesh
from tests.helpers.saved import allocator_peak

from .attention_counts import DOCUMENTS, print_counts
from .checks import expect, own_part
from .comparison import Figure, Step, Variant, compare
from .harness import DEVICE_TYPE, print_table, verdict
from .libraries import PLAIN, SHARDWISE, Run, pools
from .reshard import exchange
from .zigzag import ZigzagAttention, biases_for, tokens_of

HEADS, WIDTH, LAYERS, WINDOW, LONG_WINDOW = 4, 32, 2, 96, 512
sdpa = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)


@dataclass(frozen=True)
class Job:
    tokens: int
    key_heads: int
    mask: str

    def whole_mask(self) -> Tensor | None:
        at = torch.arange(self.tokens, device=rank_mesh().device_type)
        if self.mask == "window":
            return (at[:, None] >= at) & (at[:, None] - WINDOW < at)
        document = torch.bucketize(at, at.new_tensor([int(end * self.tokens) for end in DOCUMENTS]), right=True)
        return (document[:, None] == document).tril() if self.mask == "documents" else None


@functools.lru_cache(1)
def reference(job: Job) -> tuple[list[Tensor], list[Tensor]]:
    """q, k, v and the result's gradient; and one process's result and gradients."""
    torch.manual_seed(0)
    heads, mask = (HEADS, job.key_heads, job.key_heads, HEADS), job.whole_mask()
    wholes = [torch.randn(1, count, job.tokens, WIDTH, device=rank_mesh().device_type) for count in heads]
    return wholes, _layers(lambda *qkv: sdpa(*qkv, mask, is_causal=mask is None), wholes)


def _layers(attend: Callable[..., Tensor], tensors: list[Tensor]) -> list[Tensor]:
    out, k, v = leaves = [x.detach().requires_grad_() for x in tensors[:3]]
    for _ in range(LAYERS):
        out = attend(out, k, v)
    return [out, *torch.autograd.grad(out, leaves, tensors[3])]


def _checked(job: Job, step: Callable[[], list[Tensor]], tokens: Tensor) -> Step:
    expect("values or gradients", step(), [x[:, :, tokens] for x in reference(job)[1]], 1e-3)
    return step


def unchanged(job: Job) -> Step:
    """The mask is split by keys, as Transformers' is, and is new at each step."""
    mesh, mask = rank_mesh(), job.whole_mask()
    parts = [shardwise.shard(x, 2, mesh) for x in reference(job)[0]]
    mask = mask if mask is None else shardwise.shard(mask, 1, mesh)

    def step() -> list[Tensor]:
        new = mask if mask is None else mask.detach().clone()
        return [x.to_local() for x in _layers(lambda *qkv: sdpa(*qkv, new, is_causal=new is None), parts)]

    return _checked(job, step, own_part(torch.arange(job.tokens), 0))


def zigzag(job: Job) -> Step:
    """The tokens are dealt out and the mask is cut up beforehand, untimed."""
    tokens, mask = tokens_of(dist.get_rank(), job.tokens), job.whole_mask()
    parts, biases = [x[:, :, tokens] for x in reference(job)[0]], mask if mask is None else biases_for(mask)
    return _checked(job, lambda: _layers(lambda *qkv: ZigzagAttention.apply(*qkv, biases), parts), tokens)


def head_exchange(job: Job) -> Step:
    """Every rank has the whole mask, as a bias. Keys are repeated until each rank can have a head."""
    mesh, mask, parts = rank_mesh(), job.whole_mask(), [own_part(x, 2).clone() for x in reference(job)[0]]
    bias = mask if mask is None else torch.where(mask, 0.0, -torch.inf)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (x.expand(-1, max(job.key_heads, mesh.size()), -1, -1) for x in (k, v))
        out = sdpa(*(exchange(x, mesh, join=2, cut=1) for x in (q, k, v)), bias, is_causal=bias is None)
        return exchange(out, mesh, join=1, cut=2)

    return _checked(job, lambda: _layers(attend, parts), own_part(torch.arange(job.tokens), 0))


def _mistral(window: int | None, width: int, heads: int) -> Any:
    from transformers import MistralConfig, MistralModel

    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": width, "num_attention_heads": heads, "num_key_value_heads": 2}
    config = MistralConfig(vocab_size=100, num_hidden_layers=LAYERS, sliding_window=window, use_cache=False, **sizes)
    return MistralModel(config).to(rank_mesh().device_type)


def _gradient(model: Any, *inputs: Tensor) -> Tensor:
    return torch.autograd.grad(model(*inputs).last_hidden_state[..., 0].sum(), model.embed_tokens.weight)[0]


def mistral(tokens: int, window: int | None) -> Step:
    mesh, model = rank_mesh(), _mistral(window, 256, 8)
    ids, step = torch.randint(100, (1, tokens), device=mesh.device_type), functools.partial(_gradient, model)
    split = shardwise.shard(ids, 1, mesh)
    expect("gradients", [step(split)], [step(ids)], 1e-3)
    return functools.partial(step, split)


def growth(lengths: list[int], padded: bool) -> list[tuple[float, float]]:
    """For each length, the peak in MiB and the CPU time in ms of a step of a narrow Mistral after `split`."""
    mesh, found = rank_mesh(), []
    model = shardwise.split(_mistral(LONG_WINDOW, 32, 2), 1, mesh)
    for tokens in lengths:
        ids = torch.randint(100, (1, tokens), device=mesh.device_type)
        inputs = [ids, (torch.arange(tokens, device=ids.device) < tokens - 300).long()[None]][: 1 + padded]
        step = functools.partial(_gradient, model, *inputs)
        if tokens == lengths[0]:  # one process needs quadratic memory
            expect("gradients", [step()], [_gradient(_mistral(LONG_WINDOW, 32, 2), *inputs)], 1e-3)
        peak = allocator_peak(step) / 2**20
        found.append((peak, 1000 * min(timeit.repeat(step, timer=time.thread_time, repeat=3, number=1))))
    return found


def print_growth(run: Run, lengths: list[int]) -> None:
    rows = []
    for name, padded in (("A window", False), ("A window and padding", True)):
        slowest = torch.tensor(run(SHARDWISE, growth, lengths, padded)).amax(0).tolist()
        rows.append([name, *(f"{peak:,.0f} MiB, {milliseconds:,.0f} ms" for peak, milliseconds in slowest)])
    title = f"Mistral after split, with a window of {LONG_WINDOW}: peak and CPU time of a step on 2 ranks"
    print_table(title, ["Mask", *(f"{tokens:,} tokens" for tokens in lengths)], rows)


def main(quick: bool) -> None:
    tokens, rounds = (1024, 2) if quick else (8192, 8)
    jobs = {
        "Causal, 1 KV head": (Job(tokens, 1, "causal"), 1.05),
        "Causal, 2 KV heads": (Job(tokens, 2, "causal"), 1.05),
        f"Window of {WINDOW}": (Job(tokens, 2, "window"), 1.0),
        f"{len(DOCUMENTS) + 1} packed documents": (Job(tokens, 2, "documents"), 1.0),
    }
    ways, rows = [(SHARDWISE, unchanged), (PLAIN, zigzag), (PLAIN, head_exchange)], []
    with pools() as run:
        for name, (job, target) in jobs.items():
            variants = [Variant(way.__name__, library, functools.partial(way, job)) for library, way in ways]
            found = [x for x in compare(run, variants, rounds).results.values() if isinstance(x, Figure)]
            ratio = min(figure.ratio for figure in found[1:]).inverse()
            times = [f"{figure.milliseconds:,.0f}" for figure in found]
            rows.append([name, *times, ratio, "" if quick else verdict(ratio, target)])
        print_table(
            f"{LAYERS} calls, forward and backward, in ms: 2 ranks, {tokens} tokens, {HEADS} heads of {WIDTH}",
            ["Mask", "shardwise", "Zigzag ring", "Head exchange", "To the best", "Target"],
            rows,
        )
        if find_spec("transformers"):
            windows = {"causal": None, "window": WINDOW}
            variants = [Variant(name, SHARDWISE, functools.partial(mistral, tokens, n)) for name, n in windows.items()]
            title = f"Mistral of {LAYERS} layers, forward and backward: 2 ranks, {tokens} tokens, a window of {WINDOW}"
            compare(run, variants, rounds).show(title, "window", None if quick else 0.5)
            if DEVICE_TYPE == "cpu":
                print_growth(run, [1024, 4096] if quick else [4096, 16384, 65536])
    print_counts()
