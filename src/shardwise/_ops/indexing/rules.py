"""The rules for indexing by integer tensors along whole dims. `lookups.py` and `scatters.py` handle split dims."""

import torch

from shardwise._dispatch.call import Call
from shardwise._dispatch.registry import DimLabels
from shardwise._ops.rules import LabelList, along, dims_named, independent_except, rule


def _labels(call: Call, name: str | None) -> LabelList:
    """Return the labels of `self`, with `name` for the indexed dim."""
    return [name if dim in dims_named(call, "dim") else dim for dim in range(call.x.ndim)]


def index_select_labels(call: Call) -> DimLabels | None:
    if not call.x.ndim or not call["index"].ndim:
        return DimLabels([_labels(call, None), [None] * call["index"].ndim], [_labels(call, None)])
    return DimLabels([_labels(call, None), ["index"]], [_labels(call, "index")])


def gather_labels(call: Call) -> DimLabels | None:
    if call["sparse_grad"] or call["index"].ndim != call.x.ndim:
        return None
    return DimLabels([_labels(call, None), _labels(call, "index")], [_labels(call, "index")], broadcasts=False)


def index_update_labels(call: Call) -> DimLabels:
    """Label `index_add` and its relatives. Their index stays whole, even if it has as many dims as `self`."""
    dims = independent_except(call, dims_named(call, "dim"))
    inputs = [[None] * len(ls) if o.name == "index" else ls for o, ls in zip(call.operands, dims.inputs, strict=True)]
    return dims._replace(inputs=inputs)


def _list_labels(call: Call) -> tuple[LabelList, list[LabelList], LabelList] | None:
    """Return the labels of `self`, of each index, and of `self[indices]`, or None if an index is a mask."""
    lists = {dim: index for dim, index in enumerate(call["indices"]) if index is not None}
    if not lists or any(index.dtype in (torch.bool, torch.uint8) for index in lists.values()):
        return None
    own: LabelList = [None if dim in lists else dim for dim in range(call.x.ndim)]
    free = [label for label in own if label is not None]
    index_dims = list(range(-max(index.ndim for index in lists.values()), 0))
    at = min(lists) if max(lists) - min(lists) + 1 == len(lists) else 0
    return own, [list(range(-index.ndim, 0)) for index in lists.values()], [*free[:at], *index_dims, *free[at:]]


def index_labels(call: Call) -> DimLabels | None:
    found = _list_labels(call)
    return found and DimLabels([found[0], *found[1]], [found[2]])


def index_put_labels(call: Call) -> DimLabels | None:
    found, ndim = _list_labels(call), call["values"].ndim
    if found is None or ndim > len(found[2]):
        return None
    return DimLabels([found[0], *found[1], found[2][len(found[2]) - ndim :]], [found[0]])


rule("index_select", index_select_labels, takes_empty=True)
rule("gather", gather_labels, takes_empty=True)
rule("scatter scatter_add scatter_reduce", along("dim"), takes_empty=True)
rule("index_add index_copy index_fill index_reduce", index_update_labels, takes_empty=True)
rule("index.Tensor _unsafe_index.Tensor", index_labels, takes_empty=True)
rule("index_put _unsafe_index_put", index_put_labels, takes_empty=True)
rule(
    "take",
    lambda call: DimLabels([[None] * call.x.ndim, range(call["index"].ndim)], [range(call["index"].ndim)]),
    takes_empty=True,
)
rule("bucketize.Tensor isin.Tensor_Tensor isin.Tensor_Scalar", "...", takes_empty=True)
rule("searchsorted.Tensor", "_, ..., _ | ... _, ... values, ... _ -> ... values", takes_empty=True)
