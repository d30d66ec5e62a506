"""Matrix products."""

from collections.abc import Hashable

import torch

from shardwise._dispatch.call import Call
from shardwise._dispatch.registry import DimLabels
from shardwise._ops.forms import rule

ARRAY_FUNCTIONS = {
    "einsum": torch.einsum,
    "tensordot": lambda a, b, axes=2: torch.tensordot(a, b, axes),
    "transpose": lambda a, axes: a.permute(*axes),
}
"""With numpy's arguments."""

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
    call.validate()
    if len(call.operands) == 1:  # the result may be a view, which torch's own decomposition keeps one
        return None
    left, arrow, right = call["equation"].replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        right = "." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))

    def labels(term: str, ndim: int) -> list[Hashable]:
        return [x for letter in term for x in (range(len(term) - 1 - ndim, 0) if letter == "." else letter)]

    inputs = [labels(term, o.tensor.ndim) for term, o in zip(left.split(","), call.operands, strict=True)]
    output = labels(right, len(call.output.shape))
    return DimLabels(inputs, [output], frozenset(label for term in inputs for label in term if label not in output))


rule("einsum", equation, takes_empty=True)
