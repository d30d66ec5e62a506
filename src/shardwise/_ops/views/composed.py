"""Ops that are best spelled in others, mostly as a view, a copy and perhaps a write."""

from typing import Any

import torch
from torch import Tensor

from shardwise._dispatch.call import Call
from shardwise._dispatch.gather import warn_of_gathers
from shardwise._dispatch.registry import decomposition
from shardwise._tensor.core import ShardTensor
from shardwise._tensor.local import layout_on, redistributed, whole
from shardwise._torch.dispatcher import run_generic_kernel, tree_map_only

_VIEWS = """alias as_strided detach diagonal expand narrow permute select slice split split_with_sizes squeeze t
    transpose unbind unfold unsqueeze view view_as_real view_as_complex"""


def _view(call: Call, suffix: str) -> Any:
    """Return the view op whose name is that of the call's op without `suffix`."""
    return getattr(torch.ops.aten, call.name.removesuffix(suffix))


@decomposition([f"{view}_copy" for view in _VIEWS.split()])
def copy_of_view(call: Call) -> Any:
    view = torch.ops.aten.reshape if call.op is torch.ops.aten.view_copy.default else _view(call, "_copy")
    found = view(*call.args, **call.kwargs)
    return tree_map_only(Tensor, lambda t: t.clone(memory_format=torch.contiguous_format), found)


@decomposition("select_scatter slice_scatter diagonal_scatter")
def write_to_copy(call: Call) -> Any:
    x, source, *rest = call.args
    if type(x) is ShardTensor:
        call.validate()
    elif x.ndim != source.ndim or _view(call, "_scatter") is not torch.ops.aten.slice:
        return NotImplemented
    else:
        x = redistributed(x, layout_on(call.mesh, source).reduced.without(call["dim"] % x.ndim))
    x = x.clone()
    _view(call, "_scatter")(x, *rest, **call.kwargs).copy_(source)
    return x


@decomposition("rot90")
def generic_kernel(call: Call) -> Any:
    """Run torch's own kernel, which is made of ops that have rules."""
    return run_generic_kernel(call.op, call.args, call.kwargs)


@decomposition("tensor_split.tensor_indices_or_sections", "first")
def split_at_indices(call: Call) -> Any:
    """Gather split indices first, since torch reads them straight from memory."""
    x, indices = call.operands
    if type(indices.tensor) is not ShardTensor:
        return NotImplemented
    warn_of_gathers(call, [(indices, call.mesh.whole)])
    return x.tensor.tensor_split(whole(indices.tensor), call["dim"])


@decomposition("resize_as_", "first")
def resize_as(call: Call) -> Any:
    x, template = call.args
    return x.resize_(template.shape, **call.kwargs)
