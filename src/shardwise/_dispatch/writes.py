"""Runs ops that write in place or to `out=`. The target keeps its layout, and the other operands move to match it.

Autograd must see a write on the ShardTensor itself, to keep its version and its views right. So a write is prepared
above autograd, and runs below it.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from shardwise._dispatch.call import Call, parameters_of, tensor_arguments
from shardwise._dispatch.element_writes import assigns_to_itself, write_on_owner
from shardwise._dispatch.functional import local_op, sharding_for
from shardwise._dispatch.gather import gather_and_run, gather_warning, whole_arguments
from shardwise._dispatch.propagation import Sharding
from shardwise._dispatch.registry import Program, Rule, decomposition_for, rule_for, works_along_split_dims
from shardwise._layout import Layout
from shardwise._layout.sizes import dense_strides, equal
from shardwise._refusal import refusal
from shardwise._tensor.backward import keep_gradient_in_place
from shardwise._tensor.core import ShardTensor, make_alias_of
from shardwise._tensor.deferred import Deferred
from shardwise._tensor.local import piece, redistributed, takes_split_gradient, to_local
from shardwise._tensor.materialized import MaterializedView, note_write, overwrite
from shardwise._torch.dispatcher import (
    OpOverload,
    cpp_binding_of,
    is_composite,
    skipping_interception,
    tracking_versions,
)
from shardwise._torch.state import storage_state
from shardwise._torch.tracing import note_differentiable_write


@cache
def functional_variant(op: OpOverload) -> OpOverload | None:
    """Return the overload that returns what `op` writes to its first argument or to `out=`, as `add` is for `add_`."""

    def inputs(op: OpOverload) -> list[str]:
        return [str(a.type) for a in op._schema.arguments if not a.is_out]

    name = op.overloadpacket.__name__
    name = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
    family = getattr(getattr(torch.ops, op.namespace), name, None)
    overloads = [getattr(family, overload) for overload in family.overloads()] if family else []
    return next((o for o in overloads if not o._schema.is_mutable and inputs(o) == inputs(op)), None)


@cache
def out_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_out]


def write_step_above(op: OpOverload) -> Callable[[OpOverload, Sequence[Any], dict[str, Any]], Any]:
    """Return the step of a write above autograd."""
    if out_names(op) and functional_variant(op):
        return _run_out_variant
    decomposes = is_composite(op) and not rule_for_write(op)
    return partial(_before_write, cpp_binding_of(op), decomposes)


def _before_write(
    run: Callable[..., Any], decomposes: bool, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Prepare the operands' gradients, and pass the write on to autograd.

    `element_writes.is_for_a_write` looks for this function on the stack, by its name.
    """
    found = tensor_arguments(op, args, kwargs)
    targets = [x for parameter, _, x in found if parameter.written and type(x) is ShardTensor]
    if not targets:
        return _write_to_plain(op, args, kwargs)
    if op is torch.ops.aten.copy_.default and not args[0].ndim and assigns_to_itself(*args[:2]):
        return args[0]
    if torch.is_grad_enabled():
        # Autograd's formula for the op will hand a plain operand a split gradient; this makes it plain.
        for parameter, slot, x in found:
            if x.requires_grad and type(x) is not ShardTensor and not parameter.written:
                call, args, kwargs = Call(op, args, kwargs), list(args), dict(kwargs)
                slot.put(args, kwargs, _with_plain_gradient(x, targets[0], call.mesh.whole))
            elif x.requires_grad and type(x) is ShardTensor and not parameter.written:
                keep_gradient_in_place(x)
            elif x.requires_grad:
                if type(x) is ShardTensor and storage_state(x).is_memory_of_leaf:
                    raise refusal(
                        f"{op} cannot write to {x!r}, which has the memory of a leaf that needs a gradient. "
                        "Write to a clone, or under torch.no_grad()."
                    )
                x.grad_fn  # noqa: B018  # a view whose base has since come to need a gradient would pass for a leaf
    if decomposes:
        return NotImplemented
    with skipping_interception():
        result = run(*args, **kwargs)
    for target in targets:
        if target._spec.traced and target.requires_grad and torch.is_grad_enabled():
            chain = target._materialized.chain if type(target._materialized) is MaterializedView else ()
            note_differentiable_write(chain[-1].base_local if chain else target._local)
    return result


def _with_plain_gradient(x: Tensor, target: ShardTensor, whole: Layout) -> Tensor:
    """Wrap the plain operand of a write, so that its gradient is plain too.

    If the operand is expanded to the target's shape, its gradient is summed piece by piece.
    """
    layout = target._spec.layout.reduced
    if layout.splits and equal(x.shape, target.shape) and takes_split_gradient(x, layout):
        return redistributed(x, layout)
    extra = target.ndim - x.ndim
    if type(x) is Deferred and all(
        s.dim >= extra and equal([x.shape[s.dim - extra]], [s.extent]) for s in layout.splits
    ):
        return redistributed(x, layout.with_splits(s.at(s.dim - extra) for s in layout.splits))
    return to_local(x, whole, whole)


def _write_to_plain(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Write split values into a plain target. They are gathered, unless the op has an "into whole" decomposition."""
    variant = functional_variant(op)
    handler = variant and decomposition_for(variant, "into whole")
    result = handler(Call(variant, args, kwargs)) if variant and handler else NotImplemented
    if result is not NotImplemented:
        return args[0].copy_(result)
    args, kwargs = whole_arguments(Call(op, args, kwargs))
    return op(*args, **kwargs)


def _run_out_variant(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an op with `out=` as its functional variant, and copy the results to the targets."""
    variant, names = functional_variant(op), out_names(op)
    assert variant is not None
    if torch.is_grad_enabled() and any(x.requires_grad for _, _, x in tensor_arguments(op, args, kwargs)):
        raise RuntimeError(f"{op}: functions with out= arguments do not support automatic differentiation.")
    targets = [kwargs[name] for name in names]
    options = {name: value for name, value in kwargs.items() if name not in names}
    dtype = parameters_of(op).get("dtype")
    if (
        dtype
        and dtype.position is None
        and torch.Tag.reduction in variant.tags
        and options.get("dtype") is None
        and torch.can_cast(args[0].dtype, targets[0].dtype)
    ):
        options["dtype"] = targets[0].dtype  # reductions accumulate in the dtype of `out`
    results = variant(*args, **options)
    results = results if isinstance(results, tuple) else (results,)
    for target, result in zip(targets, results, strict=True):
        pairs = zip(target, result, strict=True) if isinstance(target, list) else [(target, result)]
        for out, value in pairs:
            _copy_to_out(op, out, value)
    if not op._schema.returns:
        return None
    return targets[0] if len(targets) == 1 else tuple(targets)


def _copy_to_out(op: OpOverload, out: Tensor, value: Tensor) -> None:
    if not torch.can_cast(value.dtype, out.dtype):
        raise RuntimeError(f"{op}: result type {value.dtype} can't be cast to the output type {out.dtype}")
    if not equal(out.shape, value.shape):
        if type(out) is ShardTensor:
            raise refusal(
                f"{op} cannot resize {out!r} to {tuple(value.shape)}. Give `out` that shape, or leave it out."
            )
        out.resize_(value.shape)
    out.copy_(value)


def rule_for_write(op: OpOverload) -> Rule | None:
    """Return the op's own rule, or else that of its functional variant."""
    variant = functional_variant(op)
    return rule_for(op) or (rule_for(variant) if variant else None)


def lower_write(call: Call) -> Program:
    """Build the program for a write, below autograd."""
    op, variant = call.op, functional_variant(call.op)
    if torch.Tag.inplace_view in op.tags:
        return lambda *args, **kwargs: _run_inplace_view(op, variant, args, kwargs)
    if out_names(op) and variant:
        return lambda *args, **kwargs: _run_out_variant(op, args, kwargs)
    written = [o for o in call.operands if parameters_of(op)[o.name].written]
    if len(written) == 1 and written[0] is call.operands[0] and type(call.x) is ShardTensor:
        rule = rule_for_write(op)
        sharding = sharding_for(call, rule, follow_first=True)
        stays = sharding and sharding.inputs[0] is call.layout and sharding.outputs[0].matches(call.layout)
        if (
            rule
            and sharding
            and stays
            and not (sharding.blocked and variant and decomposition_for(variant, "into whole"))
        ):
            program = _local_write(call, rule, sharding)
            return program if call.x.ndim else write_on_owner(program)
        if call.layout.partials:
            return lambda *args, **kwargs: _write_to_partial(op, args, kwargs)
        if variant and (sharding or works_along_split_dims(variant)):
            return lambda *args, **kwargs: _write_result(op, args[0], variant(*args, **kwargs))
    if is_composite(op):
        return lambda *args, **kwargs: NotImplemented
    return lambda *args, **kwargs: _gather_and_write(Call(op, args, kwargs))


def _write_result(op: OpOverload, x: Tensor, result: Tensor) -> Tensor:
    refuse_resize(op, x, result.shape)
    return x.copy_(result)


def refuse_resize(op: OpOverload, x: Tensor, shape: Sequence[int]) -> None:
    if not equal(x.shape, shape):
        raise refusal(f"{op} cannot resize {x!r} to {tuple(shape)}. Use the op that returns a new tensor.")


def _local_write(call: Call, rule: Rule, sharding: Sharding) -> Program:
    """Build the program in which each rank writes to its own piece."""
    run = local_op(call, rule, sharding._replace(is_empty=False))
    slots = list(zip((operand.slot for operand in call.operands), sharding.inputs, strict=True))
    warn = gather_warning(call, sharding.gathered, not sharding.blocked) if sharding.gathered else None
    is_empty = sharding.is_empty

    def program(*args: Any, **kwargs: Any) -> Any:
        if warn:
            warn()
        local, kwargs = list(args), dict(kwargs)
        for slot, layout in slots:
            slot.put(local, kwargs, piece(slot.get(local, kwargs), layout))
        if not is_empty:
            with tracking_versions():
                run(*local, **kwargs)
        note_write(args[0])
        return args[0]

    return program


def _write_to_partial(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Write to a tensor of partial values.

    It is reduced, written, and made partial again, because its other views share the layout.
    """
    x, layout = args[0], args[0]._spec.layout
    with torch.no_grad():
        reduced = op(redistributed(x, layout.reduced), *args[1:], **kwargs)
    overwrite(x, piece(reduced, layout))
    return x


def _gather_and_write(call: Call) -> Any:
    with torch.no_grad():
        return gather_and_run(call)


def _run_inplace_view(op: OpOverload, variant: OpOverload | None, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an op such as `transpose_`, by turning the tensor into the view that the op's functional variant returns."""
    x = args[0]
    if op is torch.ops.aten.detach_.default:
        return x
    if op.overloadpacket is torch.ops.aten.resize_ and type(x) is ShardTensor:
        shape = args[1]
        if equal(x.shape, shape):
            return x
        if math.prod(shape) <= x.numel() and kwargs.get("memory_format") in (None, torch.contiguous_format):
            variant, args, kwargs = torch.ops.aten.as_strided.default, (x, shape, dense_strides(shape)), {}
    if variant is None or not variant.is_view or type(x) is not ShardTensor:
        raise refusal(f"{op} cannot give {x!r} other memory or another size. Make a new tensor instead.")
    # A materialised view must go on seeing the tensor as it was.
    was_viewed = x._was_viewed
    make_alias_of(x, variant(torch.ops.aten.alias.default(x), *args[1:], **kwargs))
    x._was_viewed = was_viewed
    return x
