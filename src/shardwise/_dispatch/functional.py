"""Builds the programs of ops that return new tensors: take the operands' pieces, run the op, and wrap its results.

Autograd sees the local op, so no op needs a rule for its backward, and second derivatives come for free.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from shardwise._dispatch.call import ArgumentSlot, Call
from shardwise._dispatch.gather import gather_and_run, gather_warning
from shardwise._dispatch.padding import with_padding
from shardwise._dispatch.propagation import Sharding, is_omitted_result, preserved_partials, propagate
from shardwise._dispatch.registry import Program, Rule, decomposition_for, lowering, program_wrapper, rule_for
from shardwise._dispatch.scaling import plain_operand_check, with_scaling_check
from shardwise._layout import Layout, Shape
from shardwise._layout.arranging import with_split
from shardwise._layout.guessing import balanced_layout, dims_like, is_large, over_longest
from shardwise._layout.sizes import dense_strides, guard_or_false
from shardwise._layout.strides import looks_channels_last
from shardwise._tensor.core import ShardTensor, wrap
from shardwise._tensor.local import (
    add_same_layout,
    from_local,
    from_local_tracked,
    redistributed,
    shared_local,
    to_local,
)
from shardwise._tensor.spec import Spec, dense_spec, order_of
from shardwise._torch.dispatcher import OpOverload, cpp_binding_of, is_any_autocast_enabled, is_composite, tree_map_only

_KEEP_LAYOUT = "clone", "_to_copy", "new_"
"""Ops whose names start so are never rebalanced, because autograd makes a leaf's gradient with them."""
SHRINKAGE = 16
"""A sum with so many times fewer elements than its operand counts as a statistic of it, and not as a transform."""
_PRODUCTS = frozenset(["addbmm", "addmm", "baddbmm", "bmm", "linear", "matmul", "mm", "prelu"])
"""The ops with weights that autocast runs in half precision on every device.

`convolution` is not among them on the CPU. `conv2d` and its like are, and autocast has cast their weights before that.
"""


class ResultPlan(NamedTuple):
    """Says how a local result becomes the op's result. Use it as `from_local(local, *plan)`."""

    value: Layout
    """The layout in which the local op leaves the result, which may have partial values."""
    grad: Layout
    """The layout in which the local op needs the result's gradient."""
    spec: Spec
    """The spec of the tensor that the caller gets."""
    plain: bool
    """Whether the caller gets a plain tensor in place of a ShardTensor."""


def lower_functional(call: Call) -> Program:
    """Build the program for a call of an op that is neither a view nor a write."""
    program = (_rebalancing_program(call) if call.keeps_split else None) or with_scaling_check(
        call, _choose_program(call)
    )
    wrapper = program_wrapper.find(call.op)
    return wrapper(call, program) if wrapper else program


def _choose_program(call: Call) -> Program:
    """Choose how the call runs.

    The rule is used if it can keep every split. Otherwise the lowering is tried, and then the decomposition. If both
    decline, the rule moves the splits to other dims. A composite op without a rule is left for torch to decompose. The
    last resort is to gather.
    """
    is_dense = all(operand.tensor.layout is torch.strided for operand in call.operands)
    op, rule, handler = call.op, rule_for(call.op), decomposition_for(call.op, "across" if is_dense else "sparse")
    corrected = _correct_strides(call)
    sharding = sharding_for(call, rule)
    lower = None if sharding and not sharding.blocked else lowering.find(op)
    if lower and (program := lower(call)) is not NotImplemented:
        return _from_sub_meshes(op, program) if call.spans_meshes else program
    if rule and sharding and not (sharding.blocked and sharding.gathered and all(o.is_whole for o in sharding.outputs)):
        program = _local_program(call, rule, sharding)
    elif is_composite(op) and not sharding:
        program = lambda *args, **kwargs: NotImplemented  # noqa: E731
    else:
        program = lambda *args, **kwargs: gather_and_run(Call(op, args, kwargs))  # noqa: E731
    if handler is None or (sharding and not sharding.blocked):
        return program

    inferred: dict[str, Any] = {}

    def handled(*args: Any, **kwargs: Any) -> Any:
        # The cached properties of one call hold for the next, which so needs no run on meta tensors.
        again = Call(op, args, kwargs)
        vars(again).update(inferred)
        if corrected and "outputs" not in vars(again):
            _correct_strides(again)
        result = handler(again)
        inferred.update({name: value for name, value in vars(again).items() if name in ("outputs", "result_dtype")})
        return program(*args, **kwargs) if result is NotImplemented else result

    return handled


def _from_sub_meshes(op: OpOverload, program: Program) -> Program:
    """Wrap a lowering's program, so that it gets its operands on the mesh that spans theirs."""

    def on_one_mesh(*args: Any, **kwargs: Any) -> Any:
        call = Call(op, args, kwargs)
        return program(*call.args, **call.kwargs)

    return on_one_mesh


def _correct_strides(call: Call) -> bool:
    """Give `call.output` channels-last strides if the real kernel would, and return whether it has been changed.

    Traced calls are left alone, since a graph goes by what its fake tensors say.
    """
    rule = rule_for(call.op)
    keeps = None if call.traced or not rule else rule.channels_last
    tensors = (o.tensor for o in call.operands if o.tensor.layout is torch.strided)
    if not keeps or not any(looks_channels_last(x.shape, x.stride()) for x in tensors) or not keeps(call):
        return False
    shape = call.output.shape
    call.outputs[0] = call.output._replace(stride=dense_strides(shape, [0, *range(2, len(shape)), 1]))
    return True


def sharding_for(call: Call, rule: Rule | None, follow_first: bool = False) -> Sharding | None:
    """Return the layouts that `rule` gives the call, or None if it does not cover the call. See `propagate`."""
    if any(operand.tensor.layout is not torch.strided for operand in call.operands):
        return None
    try:
        dims = rule and rule.relate(call)
        if not rule or not dims or not all(call.outputs):
            return None
    except NotImplementedError:  # torch cannot tell the result's shape without data
        return None
    return propagate(call, rule, dims, preserved_partials(call, rule), follow_first)


def plan_result(call: Call, shape: Shape, stride: Shape | None, dtype: torch.dtype, value: Layout) -> ResultPlan:
    """Plan how a local result in the layout `value` becomes a tensor of the global `shape` for the caller.

    Partial values are reduced, unless the user has asked to keep them, and a result that is then whole is plain. In a
    split model, they are reduce-scattered instead if the result is large, or if it is a transform of its operand.
    `stride` only gives the order of the dims in memory, and None means contiguous.
    """
    asked = _keeps_partial(call) or (bool(value.partials) and value.partials == call.layout.partials)
    layout = value if asked else value.reduced
    if value.partials and not asked and call.keeps_split and _is_worth_scattering(call, shape, dtype):
        layout = _scatter_layout(call, value, shape)
    spec = dense_spec(shape, stride and order_of(shape, stride), dtype, layout, call.traced)
    value = spec.layout if layout is value else value  # the interned one, which `from_local` knows by identity
    return ResultPlan(value, value.reduced, spec, layout.is_whole and call.has_split_operand)


def _is_worth_scattering(call: Call, shape: Shape, dtype: torch.dtype) -> bool:
    """Return whether a sum over the ranks should stay split.

    A spectrum may be small, while the field that is computed back from it is large. If the spectrum were plain, that
    field would be too. So a sum that is not much smaller than its split operands stays split, down to a fraction of the
    usual size.
    """
    if is_large(shape, dtype.itemsize):
        return True
    counts = [operand.tensor.numel() for operand in call.operands if operand.layout.splits]
    return (
        is_large(shape, SHRINKAGE * dtype.itemsize)
        and bool(counts)
        and all(guard_or_false(count <= SHRINKAGE * math.prod(shape)) for count in counts)
    )


def _scatter_layout(call: Call, partial: Layout, shape: Shape) -> Layout:
    """Choose the layout to reduce-scatter `partial` into. It has an operand's cuts, if the result has a dim as long."""
    axes = {axis for axis, _ in partial.partials}
    for operand in call.operands:
        for split in operand.layout.splits:
            dims = dims_like(shape, operand.layout.with_splits([split]))
            if dims and set(split.axes) == axes and not split.strided and not partial.on(dims[0]):
                return with_split(partial.reduced, split.at(dims[0]))
    return over_longest(partial.reduced, shape, axes)


def autocast_dtype(call: Call) -> torch.dtype | None:
    """Return the dtype to which autocast casts this call's float32 operands. It is None but for the `_PRODUCTS`."""
    if not is_any_autocast_enabled() or call.op.name().removeprefix("aten::") not in _PRODUCTS:
        return None
    device = call.x.device.type
    casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return dtype if casts and (dtype := torch.get_autocast_dtype(device)) is not torch.float32 else None


def _local_program(call: Call, rule: Rule, sharding: Sharding) -> Program:
    """Build the program of a rule: move each operand to its layout, run the op on the pieces, and wrap the results."""
    outputs = [
        None
        if is_omitted_result(out.shape) and not layout.splits
        else plan_result(call, out.shape, out.stride, out.dtype, layout)
        for out, layout in zip(call.outputs, sharding.outputs, strict=True)
        if out
    ]
    run = local_op(call, rule, sharding)
    slots = list(zip((operand.slot for operand in call.operands), sharding.inputs, sharding.gradients, strict=True))
    warn = _gather_warning(call, sharding) if sharding.gathered else None
    check_operands = (
        None if sharding.contracts else plain_operand_check(call, [(slot, value) for slot, value, _ in slots])
    )
    positional = all(type(slot.key) is int and slot.item is None for slot, _, _ in slots)
    places: list[Any] = [(slot.key, value, grad) for slot, value, grad in slots]
    cast = autocast_dtype(call)

    def program(*args: Any, **kwargs: Any) -> Any:
        if warn:
            warn()
        if check_operands:
            check_operands(args, kwargs)
        local = list(args)
        if positional:
            for i, value, grad in places:
                local[i] = to_local(local[i], value, grad, cast)
        else:
            kwargs = dict(kwargs)
            for slot, value, grad in slots:
                slot.put(local, kwargs, to_local(slot.get(local, kwargs), value, grad, cast))
        result = run(*local, **kwargs)
        if isinstance(result, Tensor):
            return from_local(result, *outputs[0]) if outputs[0] else result
        return type(result)(
            from_local(t, *out) if out and t is not None else t for t, out in zip(result, outputs, strict=True)
        )

    if _rounds_partials(call, sharding):
        return _in_float32(program, call)
    stays = all(value is operand.layout for operand, value in zip(call.operands, sharding.inputs, strict=True))
    output = outputs[0] if len(outputs) == 1 and call.returns_one_tensor else None
    if stays and positional and output and not (output.value.partials or output.plain or call.traced):
        specs = {getattr(argument, "_spec", None) for argument in call.args}
        if rule.passes_gradient and len(specs) == 1 and not call.kwargs and call.layout.splits:
            return _gradient_passing_program(
                run, output.spec.cast(call.x.dtype)
            )  # under autocast the plan says float32
        return _fast_program(run, places, output.spec, cast)
    return program


def _gather_warning(call: Call, sharding: Sharding) -> Callable[[], None]:
    piece_bytes = math.prod(call.output.shape) * call.output.dtype.itemsize // len(call.mesh.ranks)
    return gather_warning(call, sharding.gathered, not sharding.blocked, piece_bytes)


def _fast_program(
    run: Callable[..., Any], places: list[tuple[int, Layout, Layout]], spec: Spec, cast: torch.dtype | None
) -> Program:
    """Build a program with few Python calls for the commonest case, in which no operand or result moves."""

    def program(*args: Any, **kwargs: Any) -> Any:
        nonlocal spec
        local = list(args)
        for i, value, grad in places:
            x = local[i]
            if x.requires_grad and is_grad_enabled():
                local[i] = (
                    shared_local(x) if grad is value and type(x) is ShardTensor else to_local(x, value, grad, cast)
                )
            elif type(x) is ShardTensor:
                local[i] = x._local
        result = run(*local, **kwargs)
        if result.dtype is not spec.dtype:  # only a run tells what autocast gives
            spec = spec.cast(result.dtype)
        if type(result) is not Tensor:
            return from_local(result, spec.layout, spec.layout, spec)
        return from_local_tracked(result, spec, None) if result.requires_grad else wrap(spec.conform(result), spec)

    return program


def _gradient_passing_program(run: Callable[..., Any], spec: Spec) -> Program:
    """Build the program of an op such as `a + b`, for which one autograd node hands the gradient to all operands."""

    def program(*operands: ShardTensor) -> Any:
        if is_grad_enabled() and (operands[0].requires_grad or operands[-1].requires_grad):
            return add_same_layout(run, spec, *operands)
        return wrap(spec.conform(run(*[x._local for x in operands])), spec)

    return program


def _rounds_partials(call: Call, sharding: Sharding) -> bool:
    """Return whether the ranks' partial values would be rounded to half precision, which one process does not do.

    `RowwiseParallel` accepts that, since a float32 product would cost it several times the speed.
    """
    new_sums = any(layout.partials != call.layout.partials for layout in sharding.outputs if layout.partials)
    return new_sums and call.x.dtype in (torch.float16, torch.bfloat16) and not _keeps_partial(call)


def _in_float32(program: Program, call: Call) -> Program:
    """Wrap `program`, so that the op runs on float32 copies and only its reduced result is rounded."""
    op, dtype = call.op, call.x.dtype

    def widened(*args: Any, **kwargs: Any) -> Any:
        if is_any_autocast_enabled():
            return program(*args, **kwargs)
        wide, kwargs = Call(op, args, kwargs).map_operands(
            lambda o: o.tensor.float() if o.tensor.dtype is dtype else o.tensor
        )
        return tree_map_only(Tensor, lambda result: result.to(dtype), op(*wide, **kwargs))

    return widened


def _keeps_partial(call: Call) -> bool:
    """Return whether the user has asked, for one of the operands, that partial values be left unreduced."""
    return any(type(o.tensor) is ShardTensor and o.tensor._spec.keeps_partial for o in call.operands)


def local_op(call: Call, rule: Rule, sharding: Sharding) -> Callable[..., Any]:
    """Return the op as this rank runs it, with the piece's shape as its size argument and empty pieces padded."""
    run = cpp_binding_of(call.op)
    if rule.size:
        run = _with_argument(run, call.slot(rule.size), sharding.outputs[0].local_shape(call.output.shape))
    if sharding.is_empty:
        run = with_padding(run, [operand.slot for operand in call.operands], sharding)
    return run


def _with_argument(run: Callable[..., Any], slot: ArgumentSlot, value: Any) -> Callable[..., Any]:
    def changed(*args: Any, **kwargs: Any) -> Any:
        local = list(args)
        slot.put(local, kwargs, value)
        return run(*local, **kwargs)

    return changed


def _rebalancing_program(call: Call) -> Program | None:
    """Build a program that first rebalances very uneven operands, or return None if none needs that.

    In a split model, this keeps a large op from running on a few ranks alone.
    """
    rule = rule_for(call.op)
    if not rule or not rule.reads_values or call.name.startswith(_KEEP_LAYOUT):
        return None
    split = [operand for operand in call.operands if operand.layout.splits]
    moves = [
        (o, better) for o in split if (better := balanced_layout(o.layout.reduced, tuple(o.tensor.shape), call.traced))
    ]
    # Beside an even operand, a small uneven one is a row that broadcasts.
    if not (moves and len(moves) == len(split) and _gives_a_large_result(call)):
        moves = [(o, better) for o, better in moves if is_large(o.tensor.shape, o.tensor.itemsize)]
    op, places = call.op, [(operand.slot, better) for operand, better in moves]

    def program(*args: Any, **kwargs: Any) -> Any:
        moved = list(args)
        for slot, layout in places:
            slot.put(moved, kwargs, redistributed(slot.get(moved, kwargs), layout))
        return op(*moved, **kwargs)

    return program if places else None


def _gives_a_large_result(call: Call) -> bool:
    try:
        return any(out and is_large(out.shape, out.dtype.itemsize) for out in call.outputs)
    except NotImplementedError:  # torch cannot tell without data
        return False
