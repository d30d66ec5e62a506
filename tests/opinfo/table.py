"""Writes the operator page of the docs from the results."""

import textwrap
from collections import defaultdict

import torch

from tests.helpers.ranks import ranks_in_words
from tests.opinfo.report import Totals, share

INTRO = """\
# Operators

What each PyTorch operator does with a split tensor. `make sweep` measures it, and `python -m tests.opinfo --table`
writes this page. These results are from torch {version}, on {ranks}.

## Method

The operators and their inputs come from PyTorch's operator database, `op_db`, without those that take no dense tensor.
The sweep picks several float64 samples, and a 0-dim, an empty, a complex and an integer one where they exist. It splits
the first tensor along each dim, into even, ragged and empty pieces. The other tensors are split alike, split
differently, replicated or plain.

Values, written inputs, gradients, some second derivatives that are not NaN, and the in-place and `out=` forms must
match one process to about 1e-9. The bound is 1e-5 for the two low-rank factorisations, whose derivatives are
ill-conditioned, and 2e-3 for `cov` with float32 weights. An operator is right if all its cases are.

A dim is *independent* if the operator gives the same result piece by piece as on the whole, for several cuts and
orders of the values. The operator *works on* every other dim.

## Totals

| Mesh and compiler | Cases | Operators right | Refuse | Wrong | Other failures | Local along independent dims |
|---|---|---|---|---|---|---|
{totals}

Reductions, softmax, scans of sums, `topk`, contractions, slices, joins, pads, `roll`, `flip`, `diff` and the stock
losses never gather along the split dim, and the sweep checks that. The exceptions are spectral and nuclear norms,
`multilabel_margin_loss`, and the chunked `linear_cross_entropy` with a split weight. `ctc_loss` shares out the samples,
and a sample's rank holds its whole table of frames x (2 x target length + 1) numbers.

## Each operator

Each operator is listed under the worst that it did on 2 ranks, with the other tensors split alike or plain. The heading
is for a split along a dim that it works on, and the words in bold are for an independent dim.
The worst case may be a rare one: a convolution gathers a split weight, while a split input
[takes a halo](layers.md#windows).

- *Local:* forward sends nothing. The result may be a pending sum.
- *Communicates:* forward sends data, such as partial results or a halo, without gathering an operand.
- *Gathers:* forward or backward gives every rank a whole operand, with a `GatherWarning`.
- *Random:* it is compared under `exact_random()`, so its usual traffic is not measured.

{ops}
"""

ENTRIES = {
    "fails": "Raises another error, or gives another answer",
    "refuses": "Raises `ShardError`",
    "gathers": "Gathers",
    "communicates": "Communicates",
    "random": "Random",
    "local": "Local",
}
"""What an operator can do along a split dim, worst first, and the page's words for it."""


def page(results):
    totals = [_totals_row(key, summaries) for key, summaries in sorted(results.items())]
    return INTRO.format(
        ranks=ranks_in_words(),
        version=torch.__version__.partition("+")[0],
        totals="\n".join(totals),
        ops=operator_lists(results["2"]),
    )


def operator_lists(summaries):
    """The operators' names, grouped by what they do along a dim that they work on, and then along the other dims."""
    groups = defaultdict(lambda: defaultdict(list))
    for name, summary in sorted(summaries.items(), key=lambda item: item[0].lower()):
        if summary["verdict"]:
            groups[summary["working"] or None][summary["independent"] or None].append(f"`{name}`{_remark(summary)}")
    order, paragraphs = [*ENTRIES, None], []
    for working in sorted(groups, key=order.index):
        paragraphs.append(f"### {ENTRIES[working] if working else 'Works on no dim'}")
        for independent in sorted(groups[working], key=order.index):
            label = f"{ENTRIES[independent]} along an independent dim" if independent else "With no independent dim"
            names = ", ".join(groups[working][independent])
            paragraphs.append(textwrap.fill(f"**{label}:** {names}", 120, break_on_hyphens=False))
    return "\n\n".join(paragraphs)


def _remark(summary):
    return {"right": "", "refused": " (refuses some cases)"}.get(summary["verdict"], " (fails some cases)")


def _totals_row(key, summaries):
    totals = Totals.of(summaries, compiled=" " in key)
    verdicts = totals.verdicts
    cells = [
        key.replace(" ", ", "),
        f"{totals.cases:,}",
        share(verdicts["right"], verdicts.total()),
        verdicts["refused"],
        verdicts["WRONG"],
        verdicts["error"] + verdicts["hang"] + verdicts["crash"],
        "-" if totals.compiled else share(totals.local, totals.independent),
    ]
    return f"| {' | '.join(map(str, cells))} |"
