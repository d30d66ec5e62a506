"""These are the random ops. Each draw takes one key from torch's generator, and gives one tensor for all splits.

The fills, such as `normal_`, do the drawing. The other ops are made of fills the way torch makes them, so that they
equal torch's whenever the fills do. Plain and alpha dropout need no entry, since torch decomposes them itself.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.observers import activity
from shardwise._dispatch.call import Call, parameters_of
from shardwise._dispatch.gather import whole_arguments
from shardwise._dispatch.registry import decomposition
from shardwise._layout import Layout
from shardwise._layout.sizes import guard_or_false, statically_known_true
from shardwise._ops.fusing import is_worth_fusing
from shardwise._ops.pieces import accumulation_dtype, readonly_piece, wrap_result
from shardwise._ops.random import bits
from shardwise._ops.random.bits import FILLS
from shardwise._ops.random.keys import is_exact, key_for
from shardwise._tensor.core import ShardTensor, wrap
from shardwise._tensor.local import layout_on, piece, redistributed
from shardwise._tensor.spec import dense_spec
from shardwise._torch.dispatcher import disable_current_modes

aten = torch.ops.aten
SELU_SATURATION = 1.7580993408473766


def _sampled(call: Call, shape: Sequence[int], layout: Layout, sampler: bits.Sampler) -> Tensor:
    """Return this rank's piece of a new draw."""
    return bits.sample(key_for(call), shape, layout, sampler, call.traced)


def _mask(call: Call, shape: Sequence[int], layout: Layout, p: float) -> Tensor:
    """Return this rank's piece of a new draw of booleans, each true with probability `p`."""
    key, fuses = key_for(call), not call.traced and is_worth_fusing(math.prod(shape), call.x.device)
    mask = bits.mask(key, shape, layout, p) if fuses else None
    return bits.sample(key, shape, layout, partial(bits.chance, p=p), call.traced) if mask is None else mask


def _wrapped(call: Call, local: Tensor, shape: Sequence[int], layout: Layout) -> Tensor:
    return wrap(local, dense_spec(shape, None, local.dtype, layout, call.traced))


def _zeros_with_strides(x: Tensor) -> Tensor:
    """Return plain zeros with the strides that `x` has in one process, which decide which element gets which number."""
    span = x.storage_offset() + 1 + sum(max(n - 1, 0) * step for n, step in zip(x.shape, x.stride(), strict=True))
    return torch.zeros(int(span), dtype=x.dtype, device=x.device).as_strided(x.shape, x.stride(), x.storage_offset())


def _dry_run(call: Call, value: float = 1) -> None:
    """Have torch raise its own errors, by running the op on one element and a generator of no consequence."""
    with disable_current_modes(), torch.no_grad():
        args, kwargs = call.map_operands(lambda o: torch.full([1], value, device="cpu").to(o.tensor.dtype))
        if call.slot("generator").key != "generator":
            args.pop()
        call.op(*args, **{**kwargs, "generator": torch.Generator()})


def _on_any_rank(call: Call, faults: Tensor, layout: Layout) -> bool:
    """Tell whether any rank's piece has a fault. One number is all-reduced, so that all ranks raise."""
    with activity("validation"):
        return bool(wrap_result(call, faults.sum(), call.mesh.whole.summed_over(layout.split_axes)).item())


def _check_values(call: Call, x: Tensor, valid: Callable[[Tensor], Tensor]) -> None:
    """Raise torch's error unless all of `x` is valid. A compiled graph does not check, as in torch."""
    if call.traced:
        return
    layout = layout_on(call.mesh, x).reduced
    if _on_any_rank(call, valid(piece(x, layout).detach()).logical_not(), layout):
        _dry_run(call, -1)


def _with_zero_gradients(result: Tensor, *sources: Any) -> Tensor:
    """Give the arguments of a draw a gradient of zero, as torch does. That is not the same as none."""
    for x in sources:
        if isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled():
            never = torch.zeros((), dtype=torch.bool, device=result.device)
            result = torch.where(never, x.to(result.dtype), result) if result.is_floating_point() else result
    return result


def _arguments(call: Call) -> list[Any]:
    """Return the positional arguments after `self`, with their defaults."""
    return [call[p.name] for p in parameters_of(call.op).values() if p.position]


@decomposition([*FILLS, "bernoulli_"], "first")
def fill(call: Call) -> Any:
    x, numbers, layout = call.x, _arguments(call), call.layout.reduced
    if type(x) is not ShardTensor:
        return NotImplemented
    if is_exact(call):
        if any(operand.layout.splits for operand in call.operands[1:]):
            return NotImplemented
        args, kwargs = call.map_operands(
            lambda o: _zeros_with_strides(x) if o is call.operands[0] else piece(o.tensor, call.mesh.whole)
        )
        return x.copy_(call.op(*args, **kwargs))
    _dry_run(call)
    if any(
        statically_known_true(step == 0) and guard_or_false(n > 1) for n, step in zip(x.shape, x.stride(), strict=True)
    ):
        with disable_current_modes():  # torch's error for overlapping elements, which an empty piece would not get
            torch.empty(1, device="cpu").expand(2).uniform_()
    if call.op is aten.bernoulli_.Tensor:
        p = call["p"]
        torch.empty(p.shape, device="meta").expand(x.shape)  # raises unless `p` broadcasts
        _check_values(call, p, lambda p: (p >= 0) & (p <= 1))
        local = _sampled(call, x.shape, layout, partial(bits.open_unit, dtype=accumulation_dtype(p.dtype)))
        heads = _wrapped(call, local, x.shape, layout) < p
        return x.copy_(_with_zero_gradients(heads.to(x.dtype), p))
    name, dtype, shape = call.name, x.dtype.to_real(), tuple(x.shape)
    if x.is_complex():
        shape += (2,)
        numbers = [numbers[0], numbers[1] / math.sqrt(2)] if name == "normal_" else numbers
    if name == "bernoulli_":
        local = _mask(call, shape, layout, *numbers)
    else:
        local = _sampled(call, shape, layout, lambda z: FILLS[name](z, dtype, *numbers).to(dtype))
    return x.copy_(_wrapped(call, torch.view_as_complex(local) if x.is_complex() else local, x.shape, layout))


@decomposition("uniform normal_functional cauchy random log_normal exponential geometric bernoulli", "first")
def filled_copy(call: Call) -> Any:
    x, numbers = call.x, _arguments(call)
    in_order = call.op in (aten.bernoulli.default, aten.bernoulli.p)
    out = torch.empty_like(x, memory_format=torch.contiguous_format if in_order else torch.preserve_format)
    if type(x) is not ShardTensor:
        out = redistributed(out, call.mesh.whole)
    numbers = [x.detach()] if call.op is aten.bernoulli.default else numbers
    getattr(out, call.name.removesuffix("_functional") + "_")(*numbers, generator=call["generator"])
    return _with_zero_gradients(out, x)


LIKES = {"rand_like": "uniform_", "randn_like": "normal_", "randint_like": "random_"}


@decomposition(" ".join(LIKES), "first")
def filled_like(call: Call) -> Any:
    bounds = _arguments(call)
    if bounds and isinstance(bounds[0], Tensor):
        if bounds[0].ndim or not bounds[0].is_cpu:
            return NotImplemented
        bounds = [int(bounds[0])]
    out = aten.empty_like.default(call.x, **{k: v for k, v in call.kwargs.items() if k != "generator"})
    return getattr(out, LIKES[call.name])(*bounds, generator=call.get("generator"))


@decomposition("normal", "first")
def normal(call: Call) -> Tensor:
    mean, std = call["mean"], call["std"]
    _dry_run(call)
    if isinstance(std, Tensor):
        _check_values(call, std, lambda std: std >= 0)
    tensors = [operand.tensor.detach() for operand in call.operands]
    like = tensors[0] if len(tensors) == 1 else tensors[0] + tensors[1]
    if type(like) is not ShardTensor:
        like = redistributed(like, call.mesh.whole)
    out = torch.empty_like(like, dtype=call.x.dtype, memory_format=torch.contiguous_format)
    out.normal_(0, 1 if isinstance(std, Tensor) else std, generator=call["generator"])
    if isinstance(std, Tensor):
        out.mul_(std.detach())
    return _with_zero_gradients(out.add_(mean.detach() if isinstance(mean, Tensor) else mean), mean, std)


@decomposition("native_dropout", "first")
def native_dropout(call: Call) -> tuple[Tensor, Tensor]:
    x, p = call.x, call["p"]
    if (
        call["train"] is not False
        and 0 <= p < 1
        and x.is_floating_point()
        and call.layout.splits
        and not is_exact(call)
    ):
        layout = call.layout.reduced
        kept = _mask(call, x.shape, layout, 1 - p)
        y = (readonly_piece(x, layout) * kept).mul_(1 / (1 - p))
        return wrap_result(call, y, layout, x.stride()), wrap_result(call, kept, layout, x.stride())
    mask = torch.empty_like(x, dtype=torch.bool)
    if call["train"] is False:
        return x.clone(), mask.fill_(True)
    if is_exact(call):  # the fused kernel has its own way of drawing
        mask.copy_(call.op(_zeros_with_strides(x), p, True)[1])
    else:
        mask.bernoulli_(1 - p)
    return (x * mask).mul_(0.0 if p == 1 else 1 / (1 - p)), mask


@decomposition("feature_dropout feature_dropout_ feature_alpha_dropout feature_alpha_dropout_", "first")
def feature_dropout(call: Call) -> Any:
    """Drop whole channels. Torch's decomposition would draw plain noise for some splits, and so other numbers."""
    x, p = call.x, call["p"]
    if not (call["train"] and 0 < p < 1) or x.ndim < 2 or guard_or_false(x.numel() == 0):
        return NotImplemented
    shape = (*x.shape[:2], *[1] * (x.ndim - 2))
    layout = call.layout.reduced.without(*range(2, x.ndim))
    local = torch.empty(layout.local_shape(shape), dtype=x.dtype.to_real(), device=x.device)
    keep = _wrapped(call, local, shape, layout).bernoulli_(1 - p)
    multiply = x.mul_ if call.name.endswith("_") else x.mul
    if "alpha" not in call.name:
        return multiply(keep.div_(1 - p))
    scale = 1 / math.sqrt((SELU_SATURATION**2 * p + 1) * (1 - p))
    shift = (keep - 1).mul_(SELU_SATURATION * scale).add_(SELU_SATURATION * scale * p)
    return multiply(keep.mul_(scale)).add_(shift)


@decomposition("rrelu_with_noise rrelu_with_noise_ rrelu_with_noise_functional", "first")
def rrelu(call: Call) -> Any:
    x, noise, lower, upper = call.x, call["noise"], call["lower"], call["upper"]
    in_place, functional = call.name.endswith("_"), call.name.endswith("_functional")
    if type(x) is not ShardTensor:
        return NotImplemented
    _dry_run(call)
    noise = noise.clone() if functional else noise
    if not call["training"]:
        result = torch.nn.functional.leaky_relu(x, (lower + upper) / 2, in_place)
        return (result, noise) if functional else result
    slopes = torch.empty_like(x, memory_format=torch.contiguous_format)
    if is_exact(call):  # torch draws for the negative elements only, so this needs all values
        with torch.no_grad():
            values = whole_arguments(call)[0][0]
            drawn = torch.empty_like(values, memory_format=torch.contiguous_format)
            aten.rrelu_with_noise.default(values, drawn, lower, upper, True, call["generator"])
        slopes.copy_(drawn)
    else:
        slopes.uniform_(lower, upper, generator=call["generator"]).masked_fill_(x > 0, 1)
    noise.copy_(slopes)
    result = x.mul_(slopes) if in_place else x * slopes
    return (result, noise) if functional else result


@decomposition("multinomial", "first")
def multinomial(call: Call) -> Any:
    """Draw from each row independently. Split categories are gathered, and then drawn from in the same way."""
    x, count, layout = call.x.detach(), call["num_samples"], call.layout.reduced
    if is_exact(call) or x.ndim not in (1, 2) or not x.is_floating_point() or not guard_or_false(count > 0):
        return NotImplemented
    if not guard_or_false(x.shape[-1] >= (1 if call["replacement"] else count)):
        return NotImplemented  # as above, for torch to raise
    if layout.on(x.ndim - 1):
        with torch.no_grad():
            x, layout = whole_arguments(call)[0][0], call.mesh.whole
    weights = piece(x, layout).double()
    if not call.traced:
        faults = ~(weights.isfinite() & (weights >= 0)).all(-1) | (weights.sum(-1) <= 0)
        if _on_any_rank(call, faults, layout):
            return NotImplemented
    chances = partial(bits.open_unit, dtype=torch.float64)
    if call["replacement"]:
        edges = weights.cumsum(-1).contiguous()
        points = _sampled(call, (*x.shape[:-1], count), layout, chances)
        return wrap_result(call, torch.searchsorted(edges, points * edges[..., -1:]), layout)
    # A race of exponential clocks: the first to ring are a sample without replacement.
    clocks = _sampled(call, x.shape, layout, chances).log_().neg_()
    return wrap_result(call, (weights / clocks).topk(count).indices, layout)
