"""Ops that treat every element alone, that make a tensor like another, or that ask about a tensor's memory.

CUDA's fused recurrent cells are here too. They are spelled out in elementwise ops, as torch does on the CPU.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise._dispatch.call import Call
from shardwise._dispatch.registry import RULES_BY_TAG, DimLabels, Rule, decomposition
from shardwise._layout import Layout
from shardwise._layout.guessing import guess_layout, is_large
from shardwise._layout.sizes import equal
from shardwise._ops.rules import along, rule
from shardwise._tensor.core import ShardTensor, is_adopting_gradient, wrap
from shardwise._tensor.scope import SCOPE
from shardwise._tensor.spec import dense_spec, order_of
from shardwise._torch.autograd import accumulating_leaf


def broadcast(call: Call) -> DimLabels:
    """Return the labels of an elementwise op, whose operands are aligned at their last dims."""
    inputs = [range(-operand.tensor.ndim, 0) for operand in call.operands]
    return DimLabels(inputs, [range(-len(output.shape), 0) if output else () for output in call.outputs])


RULES_BY_TAG[torch.Tag.pointwise] = Rule(broadcast, takes_empty=True)
rule("add clone", broadcast, takes_empty=True, additive=True, passes_gradient=True)
rule("sub neg", broadcast, takes_empty=True, additive=True)
# Torch has not tagged these.
rule(
    """_to_copy copy fill zero masked_fill complex polar rsub floor_divide isclose gelu gelu_backward threshold_backward
    hardswish hardswish_backward hardsigmoid_backward hardtanh_backward hardshrink_backward softshrink_backward
    elu_backward leaky_relu_backward softplus_backward mish_backward log_sigmoid log_sigmoid_backward
    _prelu_kernel""",
    broadcast,
    takes_empty=True,
)
# Nor had it these before 2.12.
rule("leaky_relu _conj_physical", broadcast, takes_empty=True)
rule("glu", along("dim"))
rule("empty_like zeros_like ones_like full_like", broadcast, takes_empty=True, reads_values=False)


@decomposition("new_empty new_zeros new_ones new_full new_empty_strided")
def new_tensor(call: Call) -> Any:
    """Make a tensor that is split as `self` is, if it has the same number of dims and the same sizes in the split ones.

    In a split model, any large one that torch's own ops or their derivatives make is split. So is a small one that may
    be the target of a graph's messages: it holds floats, is as long as the input, and is shorter than `self`.
    """
    x, shape, layout = call.x, tuple(call["size"]), call.layout.reduced
    alike, dtype = has_split_dims_of(x, shape), call["dtype"] or x.dtype
    args, kwargs = call.map_operands(lambda operand: operand.tensor._local)  # type: ignore[attr-defined]
    guesses = not alike and call.keeps_split and is_large(shape, dtype.itemsize)
    layout = guess_layout(shape, layout) if guesses else layout
    if not alike and call.keeps_split and not call.traced and (like := _input_layout_for(x, shape)):
        guesses = guesses or (dtype.is_floating_point and all(shape[d] < x.shape[d] for d in like.split_dims))
        layout = like
    if not (alike or guesses) or not layout.splits or _is_for_plain_leaf():
        return call.op(*args, **kwargs)
    stride = call.get("stride")
    spec = dense_spec(shape, stride and order_of(shape, stride), dtype, layout, call.traced)
    call.slot("size").put(args, kwargs, layout.local_shape(shape))
    if stride:
        call.slot("stride").put(args, kwargs, spec.local_stride)
    return wrap(call.op(*args, **kwargs), spec)


def _input_layout_for(x: Any, shape: Sequence[int]) -> Layout | None:
    """Return the layout of the running model's input, if it splits the same dims as `x` and fits `shape`."""
    like, own = SCOPE.like, x._spec.layout
    if like is None or len(shape) != x.ndim or like.mesh != own.mesh or like.split_dims != own.split_dims:
        return None
    is_plain = len(like.splits) == len(like.split_dims) and not any(split.strided for split in like.splits)
    return like.reduced if is_plain and all(shape[split.dim] == split.total for split in like.splits) else None


def has_split_dims_of(x: Any, shape: Sequence[int]) -> bool:
    """Return whether `shape` has as many dims as `x`, and the same sizes along those that `x` splits.

    As in torch's factories, a size in `shape` may be a tensor of one element or a NumPy integer.
    """
    dims = x._spec.layout.split_dims
    sizes = [n if isinstance(n, torch.SymInt) else int(n) for n in shape]
    return len(shape) == x.ndim and equal([sizes[dim] for dim in dims], [x.shape[dim] for dim in dims])


def _is_for_plain_leaf() -> bool:
    """Return whether autograd is making the `.grad` of a plain tensor like a gradient that a hook has split."""
    return is_adopting_gradient() and type(accumulating_leaf()) is not ShardTensor


@decomposition("is_same_size")
def is_same_size(call: Call) -> bool:
    return equal(call["self"].shape, call["other"].shape)


@decomposition("_has_same_storage_numel")
def has_same_storage_numel(call: Call) -> bool:
    """Compare the wrappers' storages, whose sizes are those of one process. `torch.func.jvp` asks this."""
    a, b = (x.untyped_storage().nbytes() // x.itemsize for x in call.args)
    return bool(a == b)


@decomposition("is_pinned")
def is_pinned(call: Call) -> bool:
    assert isinstance(call.x, ShardTensor)
    return call.x._local.is_pinned()


def _gates(call: Call, side: str) -> Tensor:
    gates, bias = call[f"{side}_gates"], call[f"{side}_bias"]
    return gates if bias is None else gates + bias


@decomposition("_thnn_fused_lstm_cell", "first")
def lstm_cell(call: Call) -> Any:
    """Return the hidden state, the cell state, and the workspace that the fused backward would read."""
    input_gate, keep_gate, candidate, output_gate = (_gates(call, "input") + _gates(call, "hidden")).chunk(4, 1)
    input_gate, keep_gate, candidate, output_gate = (
        input_gate.sigmoid(),
        keep_gate.sigmoid(),
        candidate.tanh(),
        output_gate.sigmoid(),
    )
    cell = keep_gate * call["cx"] + input_gate * candidate
    return output_gate * cell.tanh(), cell, torch.cat([input_gate, keep_gate, candidate, output_gate], 1).detach()


@decomposition("_thnn_fused_gru_cell", "first")
def gru_cell(call: Call) -> Any:
    """Return the hidden state, and the workspace that the fused backward would read."""
    given, hidden, old = _gates(call, "input").chunk(3, 1), _gates(call, "hidden").chunk(3, 1), call["hx"]
    reset, keep_gate = (given[0] + hidden[0]).sigmoid(), (given[1] + hidden[1]).sigmoid()
    candidate = (given[2] + reset * hidden[2]).tanh()
    return candidate + keep_gate * (old - candidate), torch.cat(
        [reset, keep_gate, candidate, old, hidden[2]], 1
    ).detach()


@decomposition("record_stream", "first")
def record_stream(call: Call) -> None:
    """Record the stream on the piece, since that is the memory which the stream uses."""
    assert isinstance(call.x, ShardTensor)
    call.x._local.record_stream(call["s"])
