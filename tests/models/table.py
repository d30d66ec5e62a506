"""Writes the models page of the docs from the results."""

from collections.abc import Iterable, Sequence
from importlib import metadata

from tests.helpers.ranks import ranks_in_words
from tests.models.case import Case
from tests.models.compare import FLOAT32_SHARE, FLOAT64_SHARE
from tests.models.plan import MODES, SPLITS, runs_of
from tests.models.report import megabytes
from tests.models.results import Result, Results

PACKAGES = ("torch", "timm", "transformers", "diffusers", "monai", "neuraloperator")
NOT_RUN = "not run"
ZOO_HEADING = "## Stock models after `split`"
"""The page ends with this section, which the sweep in `zoo` writes."""

PAGE = """\
# Models

These models run as their libraries ship them, on split inputs, and are compared with one process. A few run in many
splits and modes, and [a wide sweep](#stock-models-after-split) checks the memory of the rest. The first results come
from {ranks}, and
{versions}.

```sh
make models                                            # everything; installs the `models` extra
make models ARGS="vit llama --mode eager --split 2x2"  # a part, merged into the stored results
make models ARGS=--table                               # writes this page, but for its last section
```

## Method

A run is one forward and backward pass in float64, after `shardwise.sync(model)`, with dropout off. Every rank compares
the output, the loss, all gradients and all buffers with one eager process. A tensor may be off by {float64:g} of one
process's rounding error, which is the largest difference between its float32 and float64 results, and at least one
float32 rounding. A model that computes a part in float32 regardless may be off by {float32:g} times that error.

Compiled runs use `fullgraph=True` and include the loss. The split dims are dynamic with `aot_eager`, and static under
Inductor, which builds scalar kernels (`cpp.simdlen=1`) except for `distilgpt2`, whose loss they round too coarsely.

{splits}

## Results

Of the [cases](#cases), {right} are right in each of these runs, with no gather. Those that split one dim only have no
`2x2` run. The others are:

{verdicts}

"Gathers" is a right result with a `GatherWarning`. "No compile" means that the plain model does not compile either.
{notes}
## Memory and traffic

These are eager runs on the `uneven` split, in MB for rank 0 + rank 1. "Saved" is what autograd keeps for backward,
without parameters and buffers, and the ratios compare its sum over the ranks with one process's. Backward traffic
includes the weights' gradients.

{costs}

## Cases

Only the two pretrained models have their full depth. The others keep every kind of layer, as few times as possible.

{cases}
"""


def page(cases: Sequence[Case], results: Results) -> str:
    columns = [(mode, split) for mode, splits in MODES.items() for split in splits]
    notes = [f"- `{case.name}`: {note}\n" for case in cases for note in _notes(case, results)]
    verdicts = {case.name: [_verdict(case, run, results) for run in columns] for case in cases}
    others = {name: row for name, row in verdicts.items() if not set(row) <= {"right", "-"}}
    costs = ["Saved", "Ratio", "Ratio, `even`", "Sent forward", "Sent backward"]
    return PAGE.format(
        ranks=ranks_in_words(),
        versions=", ".join(map(version_of, PACKAGES)),
        float64=FLOAT64_SHARE,
        float32=FLOAT32_SHARE,
        splits=markdown_table(["Split", "Pieces"], ([f"`{name}`", split.about] for name, split in SPLITS.items())),
        right=len(cases) - len(others),
        verdicts=markdown_table(
            ["Case", *(f"{mode}, {split}" for mode, split in columns)],
            ([f"`{name}`", *row] for name, row in others.items()),
        ),
        notes="".join(["\n", *notes]) if notes else "",
        costs=markdown_table(["Case", *costs], ([f"`{case.name}`", *_costs(case, results)] for case in cases)),
        cases=markdown_table(
            ["Case", "Model and input", "In float32 regardless"],
            ([f"`{case.name}`", case.about, case.float32_inside or "-"] for case in cases),
        ),
    )


def version_of(package: str) -> str:
    try:
        return f"{package} {metadata.version(package).partition('+')[0]}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _verdict(case: Case, run: tuple[str, str], results: Results) -> str:
    if run not in runs_of(case):
        return "-"
    if (result := results.get((case.name, *run))) is None:
        return NOT_RUN
    return "gathers" if result.verdict == "right" and result.gathers else result.verdict


def _notes(case: Case, results: Results) -> list[str]:
    found = [results[key] for run in runs_of(case) if (key := (case.name, *run)) in results]
    gathers = [gather for result in found for gather in result.gathers]
    notes = []
    for op in dict.fromkeys(gather.op for gather in gathers):
        size = max(gather.bytes for gather in gathers if gather.op == op)
        notes.append(f"`{op}` gathers up to {size:,} bytes. {case.gathers.get(op, '')}".rstrip())
    return notes + list(dict.fromkeys(f"{result.verdict}: {result.message}" for result in found if result.message))


def _costs(case: Case, results: Results) -> list[str]:
    def cells(mode: str, split: str, *formats: str) -> list[str]:
        result: Result | None = results.get((case.name, mode, split))
        if result is None or not result.sent_forward:
            return [NOT_RUN if result is None else "-"] * len(formats)
        sizes = {name: megabytes(getattr(result, name)) for name in ("saved", "sent_forward", "sent_backward")}
        return [text.format(ratio=result.saved_ratio, **sizes) for text in formats]

    return [
        *cells("eager", "uneven", "{saved}", "{ratio:.2f}"),
        *cells("eager", "even", "{ratio:.2f}"),
        *cells("eager", "uneven", "{sent_forward}", "{sent_backward}"),
    ]
