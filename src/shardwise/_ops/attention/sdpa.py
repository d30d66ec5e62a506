"""`scaled_dot_product_attention`. Torch's own runs on the pieces if each rank has all keys of its heads."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise._compat.dispatcher import autocasting, without_modes
from shardwise._compat.kernels import kernel_settings
from shardwise._compat.tracing import FakeTensorMode, reproxied
from shardwise._lowering.call import Call, Operand
from shardwise._lowering.functional import result_of
from shardwise._lowering.gather import gather_warning_for
from shardwise._lowering.padding import with_extra_row
from shardwise._lowering.registry import Program, lowering
from shardwise._ops.attention.exchange import exchange_together
from shardwise._ops.attention.ring import attend_in_blocks
from shardwise._ops.attention.strategy import Aligned, Strategy, choose_strategy
from shardwise._ops.pieces import changed
from shardwise._ops.random.keys import is_exact, key_for
from shardwise._sharding import Layout, Shape
from shardwise._sharding.arranging import adopting, axes_on
from shardwise._sharding.sizes import equal, guard_or_false, statically_known_true
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import from_local, layout_on, piece, to_local


@lowering("scaled_dot_product_attention")
def attention(call: Call) -> Program:
    """The strides of the result depend on torch's choice of a kernel, and so on more than a program's key."""
    if call.traced:
        call.check_not_empty()  # that choice asks
        return _lowered(call)
    op, programs = call.op, dict[tuple[Any, ...], Program]()

    def by_kernel(*args: Any, **kwargs: Any) -> Any:
        key = kernel_settings(), *[x is not None and x.requires_grad for x in args[:4]]
        if key not in programs:
            programs[key] = _lowered(Call(op, args, kwargs))
        return programs[key](*args, **kwargs)

    return by_kernel


def _lowered(call: Call) -> Program:
    op, (shape, stride, dtype) = call.op, _one_process_result(call)
    q, k, v, mask = (call[name] for name in ("query", "key", "value", "attn_mask"))
    if not guard_or_false(k.shape[-2] == v.shape[-2]):
        call.validate()  # a fused kernel may not raise
    if any(guard_or_false(x.numel() == 0) for x in (q, k, v)):
        return lambda *args, **_: (args[0].new_zeros(shape) + sum(x.narrow(-1, 0, 0).sum() for x in args[:3])).to(dtype)
    if not equal(k.shape[:-2], v.shape[:-2]):
        return lambda *args, **kwargs: _with_like_keys_and_values(Call(op, args, kwargs), shape[:-2])
    operands = [q, k, v] if mask is None else [q, k, v, without_repeats(mask)]
    casts = [autocasting() and x.is_floating_point() and x.dtype not in (dtype, torch.float64) for x in operands]

    ndim, scores = len(shape), (*shape[:-1], k.shape[-2])
    parts = [Aligned.of(x.shape, layout_on(call.mesh, x), ndim) for x in operands]
    grouped = (
        call["enable_gqa"] and not guard_or_false(k.shape[-3] == 1) and not guard_or_false(k.shape[-3] == shape[-3])
    )
    group = shape[-3] // k.shape[-3] if grouped else 1
    strategy = choose_strategy(scores, group, parts[0], parts[1], parts[2], None if mask is None else parts[3])
    layouts = [parts[0].taking(strategy.rows.splits), strategy.keys, strategy.keys]
    if mask is not None:
        layouts.append(parts[3].taking([*strategy.rows.splits, *strategy.columns]))
    takes = exchange_together(operands[:3], layouts, strategy.working, group) or _apart(
        operands, layouts, ndim, strategy
    )
    take_mask = None if mask is None else mask_taker(call, "attn_mask", operands[3], layouts[3], ndim, strategy.working)

    result = result_of(call, shape, stride, dtype, _like_the_query(call, shape, strategy.home))
    stays = strategy.rows.matches(result.value)
    rows, conform = (result.value, result.spec.conform) if stays else (strategy.rows, Tensor.contiguous)
    causal, dropout, scale = call["is_causal"], call["dropout_p"], call["scale"]
    in_blocks = (
        _is_shared_out(strategy.keys, ndim - 2) or dropout or (causal and _is_shared_out(strategy.rows, ndim - 2))
    )
    by_torch = _by_torch(
        {name: call[name] for name in ("is_causal", "scale", "enable_gqa")}, layouts, strategy.rows, ndim, group
    )

    def program(*args: Any, **kwargs: Any) -> Any:
        tensors = [*args[:3], without_repeats(args[3])] if take_mask else args[:3]
        tensors = [x.to(dtype) if cast else x for x, cast in zip(tensors, casts, strict=True)]
        pieces = [*takes(*tensors[:3]), *([take_mask(tensors[3])] if take_mask else ())]
        if in_blocks:
            noise = _noise(Call(op, args, kwargs), scores, strategy) if dropout else None
            local = attend_in_blocks(
                scores,
                strategy.rows,
                strategy.keys,
                pieces,
                noise,
                conform,
                causal=causal,
                dropout=dropout,
                scale=scale,
            )
        else:
            local = by_torch(pieces)
        return from_local(local, rows, rows, result.spec, result.plain)

    return program


def _apart(operands: list[Tensor], layouts: list[Layout], ndim: int, strategy: Strategy) -> Callable[..., list[Tensor]]:
    places = [_place(x, layout, ndim, strategy.working) for x, layout in zip(operands[:3], layouts, strict=False)]
    return lambda *tensors: [to_local(x, *place) for x, place in zip(tensors, places, strict=True)]


def _is_shared_out(layout: Layout, dim: int) -> bool:
    """Whether more than one rank has a part of `dim`."""
    return layout.mesh.count(axes_on(layout, [dim])) > 1


def _like_the_query(call: Call, shape: Shape, home: Layout) -> Layout:
    """Also where the work is not: along the query's width, and along dims of size 1."""
    lying = call.layout.reduced
    if home.matches(lying):
        return lying
    return adopting(lying, home.splits) if equal(call.x.shape, shape) else home


def _one_process_result(call: Call) -> tuple[Shape, Shape, torch.dtype]:
    """Its shape, strides and dtype. Fused kernels have strides of their own, which the meta device would not tell."""

    def fake(operand: Operand) -> Tensor:
        x = operand.tensor
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device, requires_grad=x.requires_grad)

    mode = call.fake_mode() or FakeTensorMode()
    # Without a graph, which a checkpoint around this call would take part in.
    with without_modes(), mode, torch.no_grad():
        args, kwargs = call.mapped(fake)
        out = F.scaled_dot_product_attention(*args, **kwargs)
    return tuple(map(reproxied, out.shape)), out.stride(), out.dtype


def _with_like_keys_and_values(call: Call, batch: Shape) -> Any:
    def spread(x: Tensor) -> Tensor:
        if call["enable_gqa"] and not guard_or_false(x.shape[-3] == batch[-1]):
            x = x.unsqueeze(-3).expand(*x.shape[:-2], batch[-1] // x.shape[-3], -1, -1).flatten(-4, -3)
        return x.expand(*batch, -1, -1)

    return changed(call, key=spread(call["key"]), value=spread(call["value"]))


def without_repeats(mask: Tensor) -> Tensor:
    """An expanded plain mask as it was before, so that it is neither copied nor saved at full size."""
    if type(mask) is not ShardTensor and not mask.requires_grad:
        for dim, step in enumerate(mask.stride()):
            if statically_known_true(step == 0) and guard_or_false(mask.shape[dim] > 1):
                mask = mask.narrow(dim, 0, 1)
    return mask


def _for_own_dims(x: Tensor, layout: Layout, ndim: int) -> Layout:
    layout = layout.with_splits(split.at(split.dim - ndim + x.ndim) for split in layout.splits)
    current = layout_on(layout.mesh, x)
    return current if layout.matches(current) else layout


def _place(x: Tensor, layout: Layout, ndim: int, working: set[int]) -> tuple[Layout, Layout]:
    layout = _for_own_dims(x, layout, ndim)
    copies = working - layout.split_axes
    return layout, layout.summed_over(copies) if copies else layout


def piece_for(x: Tensor, layout: Layout, ndim: int, working: set[int]) -> Tensor:
    """The piece of `x` in a layout for `ndim` dims, where the mesh axes `working` share the work."""
    return to_local(x, *_place(x, layout, ndim, working))


def mask_taker(
    call: Call, name: str, like: Tensor, layout: Layout, ndim: int, working: set[int]
) -> Callable[[Tensor], Tensor]:
    """`piece_for` what is added to scores. A single row or column of them may be shared without a word."""
    operand, place = (
        Operand(name, call.slot(name), like, layout_on(call.mesh, like)),
        _place(like, layout, ndim, working),
    )
    is_matrix = like.ndim > 1 and not any(guard_or_false(n == 1) for n in like.shape[-2:])
    warn = gather_warning_for(call, [(operand, place[0])], to_align=True) if is_matrix else None

    def take(mask: Tensor) -> Tensor:
        if warn:
            warn()
        local = to_local(mask, *place)
        # A view would keep the whole mask alive until backward.
        return local.clone() if layout.splits and type(mask) is not ShardTensor and torch.is_grad_enabled() else local

    return take


def _noise(call: Call, shape: Shape, strategy: Strategy) -> Tensor:
    """A random key. Inside `exact_random`, which of this rank's weights are kept."""
    if not is_exact(call):
        return key_for(call)
    ones = torch.ones(shape, dtype=torch.promote_types(call.x.dtype, torch.float32), device=call.x.device)
    return piece(F.dropout(ones, call["dropout_p"]) != 0, strategy.rows).clone()


def _by_torch(
    options: dict[str, Any], layouts: list[Layout], rows: Layout, ndim: int, group: int
) -> Callable[[list[Tensor]], Tensor]:
    """Kernels answer an empty piece without a gradient, so a piece that may be empty gets a row that is dropped."""
    holders = {dim: [i for i, layout in enumerate(layouts) if layout.on(dim)] for dim in rows.split_dims}

    def attend(pieces: list[Tensor]) -> Tensor:
        kept = {}
        for dim, found in holders.items():
            size = pieces[found[0]].shape[dim - ndim]
            if not guard_or_false(size > 0):
                kept[dim] = size
                for i in found:
                    extra = group if dim == ndim - 3 and i not in (1, 2) else 1
                    pieces[i] = with_extra_row(pieces[i], dim - ndim + pieces[i].ndim, 0, extra)
        q, k, v, *mask = pieces
        out = F.scaled_dot_product_attention(q, k, v, mask[0] if mask else None, **options)
        for dim, size in kept.items():
            out = out.narrow(dim, 0, size)
        return out

    return attend
