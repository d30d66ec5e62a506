"""Handles the three cases in which a deferred tensor beside a split operand is more than a plain operand.

- Split values are written into it. It then becomes a ShardTensor.
- It is a table that a split index reads, as the edges of a mesh read the features of its nodes. The ranks then share
  out its rows.
- An elementwise op builds a mask from split vectors, such as padding or the documents' ids. The mask has a row and a
  column for each token, so a piece of it grows with the square of the tokens. The vectors are therefore gathered, and
  the mask is deferred. That choice rests on shapes and dtypes, never on whether an operand is deferred, since that may
  differ between ranks.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from shardwise._dispatch.call import (
    Call,
    TensorArgument,
    tensor_arguments,
)
from shardwise._dispatch.deferred.aliases import (
    aliases_of,
    deferring,
)
from shardwise._dispatch.registry import Program, decomposition_for, program_wrapper
from shardwise._dispatch.writes import out_names
from shardwise._layout import Layout, Split
from shardwise._layout.guessing import dims_like, guess_layout, is_large
from shardwise._layout.sizes import equal, guard_or_false
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.deferred import Deferred
from shardwise._tensor.local import redistributed, whole
from shardwise._tensor.scope import SCOPE
from shardwise._torch.autograd import current_autograd_node
from shardwise._torch.dispatcher import (
    OpOverload,
    tree_map_only,
)
from shardwise._torch.dynamo import dynamo_frame, is_past_dynamo
from shardwise._torch.functions import in_function_forward
from shardwise._torch.tracing import active_fake_mode

aten = torch.ops.aten

_BIASES = {"add", "sub", "where", "masked_fill", "minimum"}
_LOGIC = {f"{kind}_{name}" for kind in ("logical", "bitwise") for name in ("and", "or", "xor")}
_MASK_OPS = {*_BIASES, *_LOGIC, "eq", "ne", "lt", "le", "gt", "ge", "mul", "maximum"}
"""The elementwise ops with which models build masks."""


def beside_split_operands(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], operands: list[TensorArgument]
) -> Any:
    """Prepare a call that has both deferred and split operands.

    Return NotImplemented if it is to run as usual. A deferred tensor becomes a ShardTensor when split values are
    written into it, and so does a copy that gets them.
    """
    split = [x for _, _, x in operands if type(x) is ShardTensor and x._spec.layout.splits]
    if (
        split
        and type(x := args[0]) is Deferred
        and op._schema.is_mutable
        and op.namespace == "aten"
        and _name_of(op) in _MASK_OPS
    ):
        tensors = [x for _, _, x in operands]
        if aliases_of(x).stored is None and not out_names(op) and _may_gather(tensors) and _builds_mask(op, tensors):
            return _with_whole_vectors(op, args, kwargs)
    for parameter, _, x in operands:
        if parameter.written and type(x) is Deferred and split and (aliases := aliases_of(x)).stored is None:
            aliases.make_split(_layout_for(aliases.geometry.shape, split, x))
    if split and type(x := args[0]) is Deferred:
        layout = _layout_for(x.shape, split) if decomposition_for(op, "into whole") else _layout_for_table(op, args)
        if layout is not None and aliases_of(x).is_heavy(x):
            return op(redistributed(x, layout), *args[1:], **kwargs)
    return NotImplemented


def _layout_for(shape: Sequence[int], split: list[ShardTensor], written: Deferred | None = None) -> Layout:
    """Choose the layout for a deferred tensor of `shape` that gets values from the operands `split`.

    It is that of an operand of the same shape, or else has the cuts of the model's input, or of an operand, with a dim
    as long. Failing those, the tensor is split along the dims in which its view `written` gets split values. That is
    also done if this view is a box, and its values are split along other dims, as a spectrum's are until the inverse
    transform moves them back.
    """
    layouts = [x._spec.layout.reduced for x in split]
    for x, layout in zip(split, layouts, strict=True):
        if equal(x.shape, shape):
            return layout
    if SCOPE.like is not None and SCOPE.like.mesh is layouts[0].mesh:
        layouts.insert(0, SCOPE.like)
    like = next((like for like in layouts if dims_like(shape, like)), None)
    if written is not None and equal(split[0].shape, written.shape):
        source = split[0]._spec.layout
        dims = [written._view.dim_of_root(each.dim) for each in source.splits]
        follows = like is None or (written.ndim == len(shape) and set(dims).isdisjoint(dims_like(shape, like)))
        if follows and None not in dims and len(set(dims)) == len(dims):
            cuts = [Split.chunked(d, each.axes, shape[d], source.mesh) for d, each in zip(dims, source.splits)]
            return source.mesh.whole.with_splits(cuts)
    return guess_layout(tuple(shape), like or layouts[0])


def _layout_for_table(op: OpOverload, args: Sequence[Any]) -> Layout | None:
    """Return the layout in which the ranks should share out the rows of `args[0]`, and then fetch those that they need.

    None unless `op` is a look-up in a large table. A table with more rows than are looked up, such as a vocabulary, is
    not worth the collectives.
    """
    table = args[0]
    found = _dim_and_index(op, args)
    if found is None or not table.ndim or not is_large(table.shape, table.itemsize):
        return None
    dim, index = found[0] % table.ndim, found[1]
    if type(index) is not ShardTensor or index.dtype not in (torch.int32, torch.int64):
        return None
    if not guard_or_false(table.shape[dim] <= index.numel()):
        return None
    rows = guess_layout((table.shape[dim],), index._spec.layout.reduced)
    return rows.with_splits(split.at(dim) for split in rows.splits) if rows.splits else None


def _dim_and_index(op: OpOverload, args: Sequence[Any]) -> tuple[int, Tensor] | None:
    if op is aten.index_select.default:
        return args[1], args[2]
    if op is aten.embedding.default and not any(args[3:]):  # without scale_grad_by_freq and sparse
        return 0, args[1]
    if op is aten.index.Tensor:
        given = [(dim, index) for dim, index in enumerate(args[1]) if index is not None]
        return given[0] if len(given) == 1 else None
    return None


def _builds_mask(op: OpOverload, tensors: Sequence[Tensor]) -> bool:
    """Return whether a call of one of the `_MASK_OPS` builds a mask. The caller checks that no gradient is needed."""
    try:
        shape = torch.broadcast_shapes(*(x.shape for x in tensors))
    except RuntimeError:  # the op raises torch's own error
        return False
    split = [x for x in tensors if type(x) is ShardTensor and x._spec.layout.splits]
    if len(shape) < 2 or min(shape[-2:]) < 2 or not split or not is_large(shape, max(x.itemsize for x in tensors)):
        return False
    if not all(map(_is_split_vector, split)):
        return False
    has_matrix = any(x.shape[-2:] == shape[-2:] for x in tensors)
    has_keys, is_square = any(x.shape[-1] > 1 for x in split), shape[-1] == shape[-2]
    if any(x.is_floating_point() or x.is_complex() for x in split):
        # These may be activations, unless they are a bias for each key, shaped as attention takes it.
        is_bias = all(x.ndim == 4 and x.shape[-2] == 1 for x in split) and _name_of(op) in _BIASES
        return is_bias and has_matrix and is_square
    if is_square:
        return has_keys or has_matrix
    return has_keys and has_matrix and all(x.dtype is torch.bool for x in tensors)


def _is_split_vector(x: ShardTensor) -> bool:
    return (x.ndim == 1 or 1 in x.shape[-2:]) and any(split.dim >= x.ndim - 2 for split in x._spec.layout.splits)


def _name_of(op: OpOverload) -> str:
    return op.overloadpacket.__name__.removesuffix("_")


@program_wrapper(_MASK_OPS)
def _keep_mask_deferred(call: Call, usual: Program) -> Program:
    """Wrap the program of a call that builds a mask, so that it gathers the vectors and defers the result."""
    op = call.op
    if not call.keeps_split or (call.traced and not _is_in_whole_graph()):
        return usual
    if not _builds_mask(op, [x.tensor for x in call.operands]):
        return usual

    def program(*args: Any, **kwargs: Any) -> Any:
        if _may_gather([x for _, _, x in tensor_arguments(op, args, kwargs)]):
            return _with_whole_vectors(op, args, kwargs)
        return usual(*args, **kwargs)

    return program


def _may_gather(tensors: list[Tensor]) -> bool:
    """Return whether a mask from these tensors could stay deferred.

    It can only in the model's own code, without a gradient, and in a graph only if that cannot break, since a break
    would compute the mask whole.
    """
    is_models = _is_in_whole_graph() if active_fake_mode() else SCOPE.in_model
    is_forward = current_autograd_node() is None and not in_function_forward()
    return is_models and is_forward and not any(x.requires_grad for x in tensors)


def _is_in_whole_graph() -> bool:
    return (frame := dynamo_frame()) is not None and bool(frame.one_graph)


def _with_whole_vectors(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run the op on the gathered vectors. In Dynamo's run the result is plain, and the backend defers it later."""
    args, kwargs = tree_map_only(ShardTensor, whole, (args, kwargs))
    with deferring(op.overloadpacket.__name__) if SCOPE.in_model and is_past_dynamo() else nullcontext():
        return op(*args, **kwargs)
