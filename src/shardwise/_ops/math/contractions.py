"""Matrix products.

Most are rules with a summed label. The kernels for experts and for 8 bits take only whole rows and a whole weight, so
they have decompositions that split the rows.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from shardwise._dispatch.call import Call
from shardwise._dispatch.gather import warn_of_gathers
from shardwise._dispatch.padding import with_extra_row
from shardwise._dispatch.registry import DimLabels, decomposition
from shardwise._layout import Layout
from shardwise._layout.arranging import in_ranges
from shardwise._layout.sizes import guard_or_false
from shardwise._ops.pieces import own_piece, shared_piece, wrap_result
from shardwise._ops.rules import rule

ARRAY_FUNCTIONS = {
    "einsum": torch.einsum,
    "tensordot": lambda a, b, axes=2: torch.tensordot(a, b, axes),
    "transpose": lambda a, axes: a.permute(*axes),
}
"""The functions that array libraries look for in the `shardwise` module. They take NumPy's arguments."""

rule("linear", "... inner, cols inner, cols? -> ... cols", summed="inner", added="bias")
rule("mm", "rows inner, inner cols -> rows cols", summed="inner")
rule("bmm", "batch rows inner, batch inner cols -> batch rows cols", summed="inner")
rule("mv", "rows inner, inner -> rows", summed="inner")
rule("dot vdot", "inner, inner ->", summed="inner")
rule("addmm", "rows? cols?, rows inner, inner cols -> rows cols", summed="inner", added="self")
rule("addmv", "rows?, rows inner, inner -> rows", summed="inner", added="self", takes_empty=False)
rule(
    "baddbmm",
    "batch? rows? cols?, batch rows inner, batch inner cols -> batch rows cols",
    summed="inner",
    added="self",
)
rule(
    "matmul",
    "... rows inner, ... inner cols -> ... rows cols | ... rows inner, inner -> ... rows"
    "| inner, ... inner cols -> ... cols | inner, inner ->",
    summed="inner",
)
rule(
    "addbmm",
    "rows? cols?, batch rows inner, batch inner cols -> rows cols",
    summed="batch inner",
    added="self",
    takes_empty=False,
)
rule("addr", "rows? cols?, rows, cols -> rows cols", takes_empty=True)
rule("bilinear", "... a, ... b, cols a b, cols -> ... cols", summed="a b", added="bias", takes_empty=False)


def equation(call: Call) -> DimLabels | None:
    """Return the labels of an `einsum`, which are the letters of its equation."""
    call.validate()
    if len(call.operands) == 1:  # the result may be a view, which torch's own decomposition keeps one
        return None
    left, arrow, right = call["equation"].replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        right = "." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))

    def labels(subscripts: str, ndim: int) -> list[Hashable]:
        return [x for letter in subscripts for x in (range(len(subscripts) - 1 - ndim, 0) if letter == "." else letter)]

    inputs = [labels(subscripts, o.tensor.ndim) for subscripts, o in zip(left.split(","), call.operands, strict=True)]
    output = labels(right, len(call.output.shape))
    return DimLabels(
        inputs, [output], frozenset(label for subscripts in inputs for label in subscripts if label not in output)
    )


rule("einsum", equation, takes_empty=True)


FEWEST_ROWS = 32
"""A piece is padded by this many rows if it has fewer, since CUDA's product of integers refuses up to 16."""


def _by_rows(call: Call, *weights: str) -> Layout | None:
    """Return a layout that splits only the rows, for the first operand and the result, or None if nothing is split.

    It warns if one of the arguments `weights` must be gathered.
    """
    if call.x.ndim != 2 or not call.layout.splits:
        return None
    warn_of_gathers(call, [(operand, call.mesh.whole) for operand in call.operands if operand.name in weights])
    return in_ranges(call.layout, call.x.shape, [0], whole=[1])


def _whole(call: Call, name: str, layout: Layout) -> Tensor | None:
    """Return the argument `name` whole, for work that is split as in `layout`."""
    return None if call[name] is None else shared_piece(call[name], call.mesh.whole, layout)


def _enough(local: Tensor, fewest: int) -> Tensor:
    """Return `local` with rows of zeros added, if it may have fewer than `fewest`."""
    if guard_or_false(local.shape[0] >= fewest):
        return local
    if local.itemsize == 1 and local.is_floating_point():  # which torch cannot pad
        return with_extra_row(local.view(torch.uint8), 0, 0, fewest).view(local.dtype)
    return with_extra_row(local, 0, 0, fewest)


@decomposition("_grouped_mm")
def experts(call: Call) -> Any:
    """Multiply each rank's rows by their experts. `offs`, where each expert's rows end, is shifted to the piece."""
    if call["offs"] is None or call["mat2"].ndim != 3 or call["bias"] is not None:
        return NotImplemented
    if (layout := _by_rows(call, "mat2")) is None:
        return NotImplemented
    local, (split,) = own_piece(call.x, layout), layout.splits
    ends = (own_piece(call["offs"], call.mesh.whole) - split.start(call.mesh)).clamp(0, local.shape[0])
    found = call.op(_enough(local, 1).contiguous(), _whole(call, "mat2", layout), ends, None, call["out_dtype"])
    return wrap_result(call, found.narrow(0, 0, local.shape[0]), layout)


@decomposition("_int_mm")
def product_of_integers(call: Call) -> Any:
    call.validate()
    if (layout := _by_rows(call, "mat2")) is None:
        return NotImplemented
    local = own_piece(call.x, layout)
    found = call.op(_enough(local, FEWEST_ROWS).contiguous(), _whole(call, "mat2", layout))
    return wrap_result(call, found.narrow(0, 0, local.shape[0]), layout)


@decomposition("_scaled_mm")
def scaled_product(call: Call) -> Any:
    """Multiply in float8, with one scale for the left operand or one for each of its rows.

    Scales by block are stored in tiles, which cannot be split by rows, so those calls gather.
    """
    scale = call["scale_a"]
    by_row = (
        scale.ndim == 2 and guard_or_false(scale.shape[0] == call.x.shape[0]) and guard_or_false(scale.shape[1] == 1)
    )
    if not (by_row or guard_or_false(scale.numel() == 1)) or (layout := _by_rows(call, "mat2")) is None:
        return NotImplemented
    local, rest = (
        own_piece(call.x, layout),
        [_whole(call, name, layout) for name in ("scale_b", "bias", "scale_result")],
    )
    # One row with one scale would be taken for a tensor with one scale, which the other operand's must match.
    scale = _enough(own_piece(scale, layout), 2).contiguous() if by_row else _whole(call, "scale_a", layout)
    options = call["out_dtype"], call["use_fast_accum"]
    found = call.op(_enough(local, 2).contiguous(), _whole(call, "mat2", layout), scale, *rest, *options)
    return wrap_result(call, found.narrow(0, 0, local.shape[0]), layout)
