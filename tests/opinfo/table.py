"""Writes the operator page of the docs from the results."""

import torch

from shardwise.testing._pool import ranks_in_words
from tests.opinfo.report import Totals, share

INTRO = """\
# Operators

What each PyTorch operator does with a split tensor. `make sweep` measures it, and `python -m tests.opinfo --table`
writes this page. These results are from torch {version}, on {ranks}.

## Method

The operators and their inputs come from PyTorch's operator database, `op_db`. For each operator the sweep picks
several float64 samples, and a 0-dim, an empty, a complex and an integer one where they exist. It splits the first
tensor along each dim, into `torch.chunk`, ragged and empty pieces. The other tensors are split alike, split
differently, replicated or plain. Values, written inputs, gradients, some second derivatives, and the in-place and
`out=` forms are compared with one process, to about 1e-9 in float64 (1e-5 for the two low-rank
factorisations, whose derivatives are ill-conditioned, and 2e-3 for `cov` with float32 weights).
A second derivative that is NaN in one process is not
compared. An operator is right if all its cases are.

A dim is *independent* if the plain operator on pieces, joined, equals the operator on the whole, for several cuts
and several orders of the values. Every other dim counts as one that the operator *works on*.

## Totals

| Mesh and compiler | Cases | Operators right | Refuse | Wrong | Other failures | Local along independent dims |
|---|---|---|---|---|---|---|
{totals}

Along the split dim itself, reductions, softmax, scans of sums, `topk`, contractions, slices, joins, pads, `roll`,
`flip`, `diff` and the stock losses never gather, and the sweep checks that. The exceptions are spectral and nuclear
norms, `multilabel_margin_loss`, and the chunked `linear_cross_entropy` with a split weight.
If two operands are split along dims that do
not match, the cheaper one may be gathered.

`ctc_loss` runs through a whole sequence, so it shares out the samples. A sample's rank gets only the classes that its
target names, but holds its whole table of alignments, of frames x (2 x target length + 1) numbers.

Operators with no dense tensor among their inputs, such as `arange`, are left out.

## Each operator

An entry is the worst that was seen on 2 ranks, with the other tensors split alike or plain.

| Entry | Meaning |
|---|---|
| local | Forward sends nothing. The result may be a pending sum. |
| communicates | Forward sends data, such as partial results or border rows, without gathering an operand. |
| gathers | Forward or backward gives every rank a whole operand, with a `GatherWarning`. |
| random | Draws random numbers. It is compared under `exact_random()`, so its usual traffic is not measured. |
| refuses | Raises `ShardError` on every rank. |
| fails | Raises another error, or gives another answer. |
| - | The samples have no such dim. |

| Operator | Along an independent dim | Along a dim that it works on |
|---|---|---|
{ops}
"""


def page(results):
    totals = [_totals_row(key, summaries) for key, summaries in sorted(results.items())]
    ops = [
        f"| `{name}`{_remark(summary)} | {summary['independent'] or '-'} | {summary['working'] or '-'} |"
        for name, summary in sorted(results["2"].items(), key=lambda item: item[0].lower())
        if summary["verdict"]
    ]
    return INTRO.format(
        ranks=ranks_in_words(),
        version=torch.__version__.partition("+")[0],
        totals="\n".join(totals),
        ops="\n".join(ops),
    )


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
