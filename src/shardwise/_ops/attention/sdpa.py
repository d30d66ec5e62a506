"""This module splits `scaled_dot_product_attention`.

Torch's own op runs on the pieces if each rank has all the keys of its heads. Otherwise the blockwise op does.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwise._comm.observers import OBSERVERS, notify_choice
from shardwise._dispatch.call import Call, Operand
from shardwise._dispatch.deferred.aliases import is_or_was_deferred, record_of
from shardwise._dispatch.functional import plan_result
from shardwise._dispatch.padding import with_extra_row
from shardwise._dispatch.registry import Program, lowering
from shardwise._layout import Layout, Shape
from shardwise._layout.arranging import axes_on, with_free_splits
from shardwise._layout.layout import only_cuts
from shardwise._layout.sizes import equal, guard_or_false
from shardwise._ops.attention.blockwise import AttentionConfig, blockwise_attention, with_dims
from shardwise._ops.attention.deferred_masks import DeferredMask, traced_pattern
from shardwise._ops.attention.kernels import fuses_dropout
from shardwise._ops.attention.masks import AlignedMask, MaskPattern, MatrixMask, Unmasked
from shardwise._ops.attention.operands import OperandPlan, mask_resharder, mask_warning, piece_for, unexpanded_mask
from shardwise._ops.attention.places import place_of
from shardwise._ops.attention.settings import attention_settings
from shardwise._ops.attention.strategy import SHORT, AlignedOperand, Strategy
from shardwise._ops.attention.tiles import seeded
from shardwise._ops.pieces import call_with
from shardwise._ops.random.keys import is_exact, key_for, seed_for
from shardwise._tensor.deferred import Deferred
from shardwise._tensor.local import from_local, layout_on, piece
from shardwise._torch.attention import enabled_backends, kernel_settings
from shardwise._torch.device_cache import is_capturing
from shardwise._torch.dispatcher import disable_current_modes, is_any_autocast_enabled
from shardwise._torch.tracing import reproxied, uncached_fake_mode

LONG = 2048
"""From this many keys on, skipping the hidden ones is worth more than leaving a call to torch."""
KEPT_TILES = 2
"""A deferred mask's tiles are cached until they take this many times the memory of the queries."""


@lowering("scaled_dot_product_attention")
def attention(call: Call) -> Program:
    """Lower a call. Eager code keeps one program for each setting that affects torch's choice of a kernel.

    The result's strides depend on that choice, and so on more than the key of the dispatcher's cache.
    """
    if call.traced:
        call.check_not_empty()  # that choice asks
        return _lowered(call, type(call["attn_mask"]) is Deferred)
    op, has_dropout, programs = call.op, bool(call["dropout_p"]), dict[tuple[Any, ...], Program]()

    def by_kernel(*args: Any, **kwargs: Any) -> Any:
        deferred = len(args) > 3 and args[3] is not None and is_or_was_deferred(args[3])
        key = kernel_settings(), attention_settings(), deferred, *[x is not None and x.requires_grad for x in args[:4]]
        if has_dropout:
            key += (_must_draw_by_index(Call(op, args, kwargs)),)
        if key not in programs:
            programs[key] = _lowered(Call(op, args, kwargs), deferred)
        return programs[key](*args, **kwargs)

    return by_kernel


def _lowered(call: Call, deferred: bool) -> Program:
    """Build the program of one call. `deferred` says that its mask is deferred, or was."""
    op, (shape, stride, dtype) = call.op, one_process_result(call)
    q, k, v, mask = (call[name] for name in ("query", "key", "value", "attn_mask"))
    if not guard_or_false(k.shape[-2] == v.shape[-2]):
        call.validate()  # a fused kernel may not raise
    if any(guard_or_false(x.numel() == 0) for x in (q, k, v)):
        return lambda *args, **_: (args[0].new_zeros(shape) + sum(x.narrow(-1, 0, 0).sum() for x in args[:3])).to(dtype)
    if not equal(k.shape[:-2], v.shape[:-2]):
        return lambda *args, **kwargs: _with_like_keys_and_values(Call(op, args, kwargs), shape[:-2])
    mask = mask if mask is None else unexpanded_mask(mask)
    ndim, scores, operands = len(shape), (*shape[:-1], k.shape[-2]), [q, k, v, *([] if mask is None else [mask])]
    casts = [
        is_any_autocast_enabled() and x.is_floating_point() and x.dtype not in (dtype, torch.float64) for x in operands
    ]
    # Whether the mask is constant, and has one row for all queries or a row for each.
    by_key = mask is not None and not mask.requires_grad and mask.ndim > 0 and not guard_or_false(mask.shape[-1] == 1)
    is_padding = mask is not None and by_key and (mask.ndim == 1 or guard_or_false(mask.shape[-2] == 1))
    is_matrix = by_key and not is_padding
    sparse = is_matrix and not guard_or_false(scores[-1] <= SHORT)
    plan = OperandPlan(call.mesh, scores, operands, call["enable_gqa"], sparse)
    strategy, method = plan.strategy, plan.strategy.method

    result = plan_result(call, shape, stride, dtype, _like_the_query(call, shape, strategy.result_layout))
    stays = strategy.rows.mesh is call.mesh and strategy.rows.matches(result.value)
    rows, conform = (result.value, result.spec.conform) if stays else (strategy.rows, Tensor.contiguous)
    causal, dropout = call["is_causal"], call["dropout_p"]
    fused_dropout = bool(dropout) and _is_dropout_fused(q)
    # Torch's kernel needs the generator seeded for this rank, which a graph can do only inside the op for blocks.
    torch_may_draw = fused_dropout and fuses_dropout(q) and not call.traced and not _must_draw_by_index(call)
    in_blocks = (
        _is_shared_out(strategy.keys, ndim - 2)
        or (dropout and not torch_may_draw)
        or (causal and _is_shared_out(strategy.rows, ndim - 2))
        or (is_padding and strategy.exchange and guard_or_false(scores[-1] >= LONG))
        or (deferred and is_matrix and guard_or_false(scores[-1] >= LONG))
    )
    options = {name: call[name] for name in ("dropout_p", "is_causal", "scale", "enable_gqa")}
    by_torch = _by_torch(options, plan.layouts, strategy.rows, ndim, plan.group)

    pattern: MaskPattern = Unmasked()
    reshard_mask, numbers = None, list[int]()
    if mask is not None and is_matrix and in_blocks:
        pattern, numbers, reshard_mask = _matrix(call, mask, plan, dtype if casts[3] else mask.dtype)
        casts[3] = False
    elif mask is not None:
        pattern = AlignedMask(is_padding)
        reshard_mask = mask_resharder(call, "attn_mask", mask, plan.layouts[3], ndim, strategy.work_axes)
    config = AttentionConfig(
        pattern, causal, call["scale"], enabled_backends(), dropout, False, _is_fused_on_cpu(call), method
    )
    traced = call.traced
    by_tiles = deferred and sparse and in_blocks and (not traced or guard_or_false(scores[-1] >= LONG))

    def program(*args: Any, **kwargs: Any) -> Any:
        tensors = [*args[:3], unexpanded_mask(args[3])] if reshard_mask else args[:3]
        tensors = [x.to(dtype) if cast else x for x, cast in zip(tensors, casts, strict=True)]
        if OBSERVERS and method and not (in_blocks or traced):
            notify_choice(method)
        pieces = [*plan.reshard(*tensors[:3]), *([reshard_mask(tensors[3])] if reshard_mask and not by_tiles else ())]
        if in_blocks:
            call_config, extras, more = config, [with_dims(x, ndim) for x in pieces[3:]], list[int]()
            if by_tiles and reshard_mask and isinstance(pattern, MatrixMask):
                cache_bytes = None if traced else KEPT_TILES * pieces[0].nbytes
                tiled, extras, more = _by_tiles(
                    pattern, tensors[3], lambda x: with_dims(reshard_mask(x), ndim), cache_bytes
                )
                call_config = call_config._replace(pattern=tiled)
            noise = _noise(Call(op, args, kwargs), scores, strategy, fused_dropout) if dropout else []
            call_config, inputs = call_config._replace(fused_dropout=len(noise) == 2), [*pieces[:3], *extras, *noise]
            (local,) = blockwise_attention(
                scores, strategy.rows, strategy.keys, call_config, inputs, [*numbers, *more], conform
            )
        elif dropout:
            seed, _ = _noise(Call(op, args, kwargs), scores, strategy, True)
            with seeded(seed, [place_of(strategy.rows, d, n) for d, n in enumerate(scores[:-1])], pieces[0].device):
                local = by_torch(pieces)
        else:
            local = by_torch(pieces)
        return from_local(local, rows, rows, result.spec, result.plain)

    return program


def _matrix(
    call: Call, like: Tensor, plan: OperandPlan, dtype: torch.dtype
) -> tuple[MaskPattern, list[int], Callable[[Tensor], Tensor]]:
    """Return the pattern of a mask with a row for each query, its numbers, and a function that takes its piece.

    That function sends nothing, since the pattern reshards the mask only when its values are new.
    """
    target, ndim = plan.layouts[3], plan.strategy.row + 2
    shape, source = AlignedOperand.of(like.shape, layout_on(target.mesh, like), ndim)
    source = target if only_cuts(source, target) else source
    warn = mask_warning(call, "attn_mask", like, target, ndim)

    def take(mask: Tensor) -> Tensor:
        if warn:
            warn()
        return piece_for(mask, source, ndim, set())

    return MatrixMask(source.static, target.static, dtype), [*shape, *source.flat_sizes, *target.flat_sizes], take


def _by_tiles(
    matrix: MatrixMask, mask: Tensor, take: Callable[[Tensor], Tensor], cache_bytes: int | None
) -> tuple[MaskPattern, list[Tensor], list[int]]:
    """Return the pattern, extras and further numbers of a mask that is or was deferred.

    In a graph, `cache_bytes` is None.
    """
    node = record_of(mask)
    if cache_bytes is not None:
        return DeferredMask(matrix, node, lambda: take(mask), cache_bytes), [], []
    return (node and traced_pattern(matrix, node)) or (matrix, [take(mask)], [])


def _is_fused_on_cpu(call: Call) -> bool:
    """Tell whether one process would give a call with a bias to the CPU's fused kernel, judging by its shapes.

    The other conditions come out in the same way for each tile.
    """
    q, k, v, mask = (call[name] for name in ("query", "key", "value", "attn_mask"))
    if mask is None or not mask.is_floating_point() or not q.is_cpu or q.ndim not in (3, 4):
        return False
    batch = -3 if call["enable_gqa"] else -2
    dense_rows = all(guard_or_false(x.stride(-1) == 1) for x in (q, k, v))
    return dense_rows and mask.ndim in (2, q.ndim) and q.ndim == k.ndim and equal(q.shape[:batch], k.shape[:batch])


def _is_shared_out(layout: Layout, dim: int) -> bool:
    """Tell whether more than one rank has a part of `dim`."""
    return layout.mesh.count(axes_on(layout, [dim])) > 1


def _like_the_query(call: Call, shape: Shape, result_layout: Layout) -> Layout:
    """Return the result's layout, which follows the query's even along its width and along dims of size 1."""
    source = call.layout.reduced
    if result_layout.matches(source):
        return source
    return with_free_splits(source, result_layout.splits) if equal(call.x.shape, shape) else result_layout


def one_process_result(call: Call) -> tuple[Shape, Shape, torch.dtype]:
    """Return the shape, strides and dtype that the result has in one process.

    This takes fake tensors, since fused kernels have strides of their own, which the meta device would not tell.
    """

    def fake(operand: Operand) -> Tensor:
        x = operand.tensor
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device, requires_grad=x.requires_grad)

    mode = call.fake_mode() or uncached_fake_mode()
    # Without a graph, which a checkpoint around this call would take part in.
    with disable_current_modes(), mode, torch.no_grad():
        args, kwargs = call.map_operands(fake)
        out = F.scaled_dot_product_attention(*args, **kwargs)
    return tuple(map(reproxied, out.shape)), out.stride(), out.dtype


def _with_like_keys_and_values(call: Call, batch: Shape) -> Any:
    """Repeat the call with keys and values expanded to one batch shape."""

    def spread(x: Tensor) -> Tensor:
        if call["enable_gqa"] and not guard_or_false(x.shape[-3] == batch[-1]):
            x = x.unsqueeze(-3).expand(*x.shape[:-2], batch[-1] // x.shape[-3], -1, -1).flatten(-4, -3)
        return x.expand(*batch, -1, -1)

    return call_with(call, key=spread(call["key"]), value=spread(call["value"]))


def _is_dropout_fused(q: Tensor) -> bool:
    asked = attention_settings().fused_dropout
    return fuses_dropout(q) if asked is None else asked


def _must_draw_by_index(call: Call) -> bool:
    """Tell whether no seed on the host may decide the draws: inside `exact_random`, or in a CUDA graph's capture."""
    return is_exact(call) or is_capturing(call.x.device)


def _noise(call: Call, shape: Shape, strategy: Strategy, fused: bool) -> Sequence[Tensor]:
    """Return dropout's tensors: a random key, after a seed if `fused`, or inside `exact_random` this rank's mask."""
    if not is_exact(call):
        return [seed_for(call), key_for(call)] if fused else [key_for(call)]
    ones = torch.ones(shape, dtype=torch.promote_types(call.x.dtype, torch.float32), device=call.x.device)
    return [piece(F.dropout(ones, call["dropout_p"]) != 0, strategy.rows).clone()]


def _by_torch(
    options: dict[str, Any], layouts: list[Layout], rows: Layout, ndim: int, group: int
) -> Callable[[list[Tensor]], Tensor]:
    """Return a function that runs torch's op on the pieces.

    Kernels answer an empty piece without a gradient, so a piece that may be empty gets an extra row that is dropped.
    """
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
