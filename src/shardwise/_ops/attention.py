"""`scaled_dot_product_attention`. Torch's own runs on the pieces if each rank has all keys of its heads."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise._layout import Layout, Shape
from shardwise._layout.arranging import adopting, axes_on
from shardwise._layout.sizes import always, equal, holds
from shardwise._ops.attention_plan import Part, Plan, plan_attention
from shardwise._ops.attention_ring import attend_in_blocks
from shardwise._ops.keys import is_exact, key_for
from shardwise._ops.pieces import changed
from shardwise._tensor.bridge import assemble, layout_on, localize, piece
from shardwise._tensor.call import Call, Operand
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.functional import result_of
from shardwise._tensor.gather import announce_gathers
from shardwise._tensor.rules import across
from shardwise._torch.dispatcher import autocasting, without_modes
from shardwise._torch.kernels import kernel_settings
from shardwise._torch.tracing import FakeTensorMode, in_sight

_cached_plan = lru_cache(maxsize=256)(plan_attention)


@across("scaled_dot_product_attention")
def attention(call: Call) -> Any:
    if call.traced:
        call.assume_not_empty()  # the choice of a kernel asks
    shape, stride, dtype = _one_process_result(call)
    q, k, v, mask = (call[name] for name in ("query", "key", "value", "attn_mask"))
    if not holds(k.shape[-2] == v.shape[-2]):
        call.validate()  # a fused kernel may not raise
    if any(holds(x.numel() == 0) for x in (q, k, v)):
        nothing = sum(x.narrow(-1, 0, 0).sum() for x in (q, k, v))
        return (q.new_zeros(shape) + nothing).to(dtype)
    if not equal(k.shape[:-2], v.shape[:-2]):
        return _with_like_keys_and_values(call, shape[:-2])
    operands = [q, k, v] if mask is None else [q, k, v, without_repeats(mask)]
    if autocasting():
        operands = [x.to(dtype) if x.is_floating_point() and x.dtype is not torch.float64 else x for x in operands]

    ndim, scores = len(shape), (*shape[:-1], k.shape[-2])
    parts = [Part.of(x.shape, layout_on(call.grid, x), ndim) for x in operands]
    grouped = call["enable_gqa"] and not holds(k.shape[-3] == 1) and not holds(k.shape[-3] == shape[-3])
    group = shape[-3] // k.shape[-3] if grouped else 1
    planner = plan_attention if call.traced else _cached_plan
    plan = planner(scores, group, parts[0], parts[1], parts[2], None if mask is None else parts[3])

    layouts = [parts[0].taking(plan.rows.splits), plan.keys, plan.keys]
    pieces = [piece_for(x, layout, ndim, plan.working) for x, layout in zip(operands, layouts, strict=False)]
    if mask is not None:
        layouts.append(parts[3].taking([*plan.rows.splits, *plan.columns]))
        pieces.append(mask_piece(call, "attn_mask", operands[3], layouts[3], ndim, plan.working))

    result = result_of(call, shape, stride, dtype, _like_the_query(call, shape, plan.home))
    stays = plan.rows.matches(result.value)
    causal, dropout, scale = call["is_causal"], call["dropout_p"], call["scale"]
    if _is_shared_out(plan.keys, ndim - 2) or dropout or (causal and _is_shared_out(plan.rows, ndim - 2)):
        noise = _noise(call, scores, plan) if dropout else None
        conform = result.spec.conform if stays else Tensor.contiguous
        local = attend_in_blocks(
            scores, plan.rows, plan.keys, pieces, noise, conform, causal=causal, dropout=dropout, scale=scale
        )
    else:
        local = _by_torch(call, pieces, layouts, plan.rows, ndim, group)
    rows = result.value if stays else plan.rows
    return assemble(local, rows, rows, result.spec, result.plain)


def _is_shared_out(layout: Layout, dim: int) -> bool:
    """Whether more than one rank has a part of `dim`."""
    return layout.grid.count(axes_on(layout, [dim])) > 1


def _like_the_query(call: Call, shape: Shape, home: Layout) -> Layout:
    """Also where the work is not: along the query's width, and along dims of size 1."""
    lying = call.layout.settled
    if home.matches(lying):
        return lying
    return adopting(lying, home.splits) if equal(call.x.shape, shape) else home


class _StandIn(NamedTuple):
    shape: Shape
    stride: Shape
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


def _one_process_result(call: Call) -> tuple[Shape, Shape, torch.dtype]:
    """Its shape, strides and dtype. Fused kernels have strides of their own, which the meta device would not tell."""
    args, kwargs = call.mapped(
        lambda o: _StandIn(o.tensor.shape, o.tensor.stride(), o.tensor.dtype, o.tensor.device, o.tensor.requires_grad)
    )
    if call.traced:
        shape, stride, dtype = _rehearsed(call.fake_mode(), args, kwargs)
        return tuple(map(in_sight, shape)), stride, dtype
    device = call.x.device.type
    settings = kernel_settings(), torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    return _remembered(settings, *args, **kwargs)


@lru_cache(maxsize=256)
def _remembered(settings: object, *args: Any, **kwargs: Any) -> tuple[Shape, Shape, torch.dtype]:
    return _rehearsed(FakeTensorMode(), args, kwargs)


def _rehearsed(mode: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Shape, Shape, torch.dtype]:
    def made(x: Any) -> Any:
        if not isinstance(x, _StandIn):
            return x
        return torch.empty_strided(x.shape, x.stride, dtype=x.dtype, device=x.device, requires_grad=x.requires_grad)

    # Without a graph, which a checkpoint around this call would take part in.
    with without_modes(), mode, torch.no_grad():
        out = F.scaled_dot_product_attention(*map(made, args), **{name: made(x) for name, x in kwargs.items()})
    return tuple(out.shape), out.stride(), out.dtype


def _with_like_keys_and_values(call: Call, batch: Shape) -> Any:
    def spread(x: Tensor) -> Tensor:
        if call["enable_gqa"] and not holds(x.shape[-3] == batch[-1]):
            x = x.unsqueeze(-3).expand(*x.shape[:-2], batch[-1] // x.shape[-3], -1, -1).flatten(-4, -3)
        return x.expand(*batch, -1, -1)

    return changed(call, key=spread(call["key"]), value=spread(call["value"]))


def without_repeats(mask: Tensor) -> Tensor:
    """An expanded plain mask as it was before, so that it is neither copied nor saved at full size."""
    if type(mask) is not ShardTensor and not mask.requires_grad:
        for dim, step in enumerate(mask.stride()):
            if always(step == 0) and holds(mask.shape[dim] > 1):
                mask = mask.narrow(dim, 0, 1)
    return mask


def _for_own_dims(x: Tensor, layout: Layout, ndim: int) -> Layout:
    layout = layout.with_splits(split.at(split.dim - ndim + x.ndim) for split in layout.splits)
    current = layout_on(layout.grid, x)
    return current if layout.matches(current) else layout


def piece_for(x: Tensor, layout: Layout, ndim: int, working: set[int]) -> Tensor:
    """The piece of `x` in a layout for `ndim` dims, where the mesh axes `working` share the work."""
    layout = _for_own_dims(x, layout, ndim)
    copies = working - layout.split_axes
    return localize(x, layout, layout.summed_over(copies) if copies else layout)


def mask_piece(call: Call, name: str, mask: Tensor, layout: Layout, ndim: int, working: set[int]) -> Tensor:
    """The same for what is added to scores. A single row or column of them may be shared without a word."""
    operand = Operand(name, call.slot(name), mask, layout_on(call.grid, mask))
    if mask.ndim > 1 and not any(holds(n == 1) for n in mask.shape[-2:]):
        announce_gathers(call, [(operand, _for_own_dims(mask, layout, ndim))], to_align=True)
    local = piece_for(mask, layout, ndim, working)
    # A view would keep the whole mask alive until backward.
    return local.clone() if layout.splits and type(mask) is not ShardTensor and torch.is_grad_enabled() else local


def _noise(call: Call, shape: Shape, plan: Plan) -> Tensor:
    """A random key. Inside `exact_random`, which of this rank's weights are kept."""
    if not is_exact(call):
        return key_for(call)
    ones = torch.ones(shape, dtype=torch.promote_types(call.x.dtype, torch.float32), device=call.x.device)
    return piece(F.dropout(ones, call["dropout_p"]) != 0, plan.rows).clone()


def _by_torch(call: Call, pieces: list[Tensor], layouts: list[Layout], rows: Layout, ndim: int, group: int) -> Tensor:
    """Kernels answer an empty piece without a gradient, so a piece that may be empty gets a row that is dropped."""
    kept = {}
    for dim in rows.split_dims:
        holders = [i for i, layout in enumerate(layouts) if layout.on(dim)]
        size = pieces[holders[0]].shape[dim - ndim]
        if not holds(size > 0):
            kept[dim] = size
            for i in holders:
                extra = group if dim == ndim - 3 and i not in (1, 2) else 1
                pieces[i] = F.pad(pieces[i], [0, 0] * (ndim - 1 - dim) + [0, extra])
    q, k, v, *mask = pieces
    options = {name: call[name] for name in ("is_causal", "scale", "enable_gqa")}
    out = F.scaled_dot_product_attention(q, k, v, mask[0] if mask else None, **options)
    for dim, size in kept.items():
        out = out.narrow(dim, 0, size)
    return out
