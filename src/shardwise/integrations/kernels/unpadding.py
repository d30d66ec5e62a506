"""Taking the padding out of a batch before a kernel for packed sequences, and putting it back afterwards."""

import math
from typing import Any

import torch
from torch import Tensor

from shardwise._api.kernels.call import KernelCall
from shardwise._api.kernels.table import register_handler
from shardwise._graph.library import graph_call
from shardwise._layout import Split
from shardwise._tensor.conversions import full
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import redistributed
from shardwise.integrations.kernels.fla import in_fla


@register_handler(in_fla("*.utils*", "IndexFirstAxis"), "x indices")
def _without_padding(call: KernelCall) -> Any:
    return call["x"].index_select(0, _split_as(call["x"], call["indices"]))


@register_handler(in_fla("*.utils*", "IndexPutFirstAxis"), "x indices first_axis_dim")
def _flat_with_padding(call: KernelCall) -> Any:
    return _looked_up(call["x"], full(call["indices"]), call["first_axis_dim"])


@register_handler(
    "transformers.modeling_flash_attention_utils:_pad_input flash_attn.bert_padding:pad_input",
    "hidden_states indices batch seqlen",
)
def _with_padding(call: KernelCall) -> Any:
    rows, indices = call["hidden_states"], full(call["indices"])
    if not isinstance(rows, ShardTensor) or not rows._spec.layout.on(0) or not len(indices):
        return call.run(indices=indices)
    return _looked_up(rows, indices, call["batch"], call["seqlen"])


def _looked_up(rows: Tensor, indices: Tensor, *shape: int) -> Tensor:
    """Zeros with these first dims, and `rows` at the flat `indices`. Each rank looks up the rows of its own part."""
    numbers = torch.arange(len(indices), device=rows.device)
    sources = _split_as(rows, numbers.new_full((math.prod(shape),), -1).index_put_((indices,), numbers).view(shape))
    return rows[sources.clamp(min=0)].masked_fill(sources[(..., *[None] * (rows.ndim - 1))] < 0, 0)


@graph_call
def _split_as(x: Tensor, indices: Tensor) -> Tensor:
    """`indices` with its last dim in equal pieces on the ranks that split `x`, so that the rows it picks are split."""
    if type(x) is not ShardTensor or not x._spec.layout.splits:
        return indices
    layout = x._spec.layout.reduced
    split = Split.chunked(indices.ndim - 1, tuple(sorted(layout.split_axes)), indices.shape[-1], layout.mesh)
    return redistributed(indices, layout.with_splits([split]))
