"""The sweep's results as lines for the terminal, and as a section of the docs."""

import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from tests.models.table import ZOO_HEADING, markdown_table, version_of
from tests.models.zoo.architecture import (
    CTC_TOLERANCE,
    FLOAT64_TOLERANCE,
    LENGTH,
    RECURRENT,
    TOLERANCE,
    WIDTH,
    Architecture,
)
from tests.models.zoo.catalogue import ARCHITECTURES, HELD_OUT
from tests.models.zoo.results import BACKWARD, PEAK, SHARE, Result

SECTION = """\
{heading}

A sweep builds {count} architectures from their libraries' own config classes. Each gets `shardwise.split(model, dim)`
and nothing else, and makes one eager training step on 2 CPU ranks. These results are for
{versions}.

```sh
make zoo                          # the sweep alone; `make models` runs it too
make zoo ARGS="OPT 'Qwen*' -v"    # a part, merged into the stored results
make zoo ARGS=--table             # writes this section
```

Most models have 2 layers of width {width} and about {length:,} tokens or patches, so that activations, masks and
position tables are [large](scaling.md). Texts come with padding, an attention mask and labels. Dropout is off.

- **Right:** the loss, the first output and each weight's gradient are within {tolerances[0]:g} of one process's,
  relative to their norms. If float32 rounds more coarsely, they must be within {tolerances[1]:g} in float64.
  Models with a CTC loss, which Transformers computes in float32 regardless, may be off by {tolerances[2]:g}.
- **Peak:** the most bytes that the allocator holds during the step on either rank, relative to one process, without
  weights and their gradients. Language models get below 0.5 because the ranks never make the whole attention mask.
- **Scales:** right, with a peak of at most {peak}, and with no `GatherWarning` or `ScalingWarning`. The target is
  {share:.0%} of the architectures that are not recurrent.
- **Quiet gathers:** the model gathers something without a warning, such as the ranks' totals for a `cumsum`, or the
  pieces of a position table's gradient. Among the models that scale, a rank sends at most
  {largest}.

Apart from the hybrid language models, every tenth name in alphabetical order is held out: nothing in shardwise was
changed by looking at those models.

{summary}

These do not scale:

{misses}

A model that shifts its attention scores from relative to absolute positions, as XLNet and the conformers do, reshapes
them across the cuts. That view is [a copy](behaviour.md#views-across-cuts), which one process does not make.
"""


def lines(architecture: Architecture, result: Result, verbose: bool) -> list[str]:
    figures = f"peak {result.peak:.2f}, {result.collectives} collectives, error {result.error:.0e}"
    figures += ", right in float64" * result.in_float64 + f", {result.seconds:.1f} s"
    verdict = "MISSES" if result.verdict == "right" and not result.passes(architecture) else result.verdict
    notes = [result.message, *result.warnings, *(f"{site} sends {n:,} bytes" for site, n in result.gathers.items())]
    found = [f"{architecture.name:28} {verdict:7} {figures if result.peak else ''}".rstrip()]
    return found + [f"    {note}" for note in notes if note] + ([result.details] if verbose and result.details else [])


def summary(architectures: Sequence[Architecture], results: Mapping[str, Result]) -> str:
    """A table with a row for each kind, and rows for all that are not recurrent."""

    def row(title: str, group: Sequence[Architecture]) -> list[str]:
        found = [results[one.name] for one in group if one.name in results]
        right = [result for result in found if result.verdict == "right"]
        size = str(len(group)) + f", {len(group) - len(found)} not run" * (len(found) < len(group))
        counts = len(right), sum(result.scales for result in right), sum(bool(result.gathers) for result in right)
        if not right:
            return [title, size, *map(str, counts), "-", "-"]
        peak, collectives = (statistics.median(getattr(one, name) for one in right) for name in ("peak", "collectives"))
        return [title, size, *map(str, counts), f"{peak:.2f}", f"{collectives:.0f}"]

    groups = {one.kind: [other for other in architectures if other.kind == one.kind] for one in architectures}
    parallel = [one for one in architectures if one.kind != RECURRENT]
    groups["**Not recurrent, worked on**"] = [one for one in parallel if one.name not in HELD_OUT]
    groups["**Not recurrent, held out**"] = [one for one in parallel if one.name in HELD_OUT]
    header = ["Kind", "Models", "Right", "Scale", "Quiet gathers", "Median peak", "Median collectives"]
    return markdown_table(header, (row(title, group) for title, group in groups.items() if group))


def _miss(architecture: Architecture, result: Result) -> list[str]:
    marks = " (held out)" * (architecture.name in HELD_OUT) + " (recurrent)" * (architecture.kind == RECURRENT)
    if result.verdict != "right":
        return [architecture.name + marks, "-", f"{result.verdict}: {result.message}"]
    warned = "; ".join(re.split(r"\. |, because", warning)[0] for warning in result.warnings[:1])
    return [architecture.name + marks, f"{result.peak:.2f}", f"`{warned}`" if warned else "-"]


def _largest_gathers(results: Mapping[str, Result]) -> str:
    sizes = [(site, size, name) for name, result in results.items() for site, size in result.gathers.items()]
    forward, backward = (
        max(((size, name) for site, size, name in sizes if site.endswith(BACKWARD) == wanted), default=(0, "none"))
        for wanted in (False, True)
    )
    return "{:,} bytes for one in forward ({}), and {:,} in backward ({})".format(*forward, *backward)


def section(results: Mapping[str, Result]) -> str:
    found = [(one, results[name]) for name, one in ARCHITECTURES.items() if name in results]
    return SECTION.format(
        heading=ZOO_HEADING,
        count=len(ARCHITECTURES),
        versions=", ".join(map(version_of, ("torch", "transformers", "diffusers", "timm"))),
        width=WIDTH,
        length=LENGTH,
        tolerances=(TOLERANCE, FLOAT64_TOLERANCE, CTC_TOLERANCE),
        peak=PEAK,
        share=SHARE,
        largest=_largest_gathers({one.name: result for one, result in found if result.scales}),
        summary=summary(list(ARCHITECTURES.values()), results),
        misses=markdown_table(["Model", "Peak", "First warning"], (_miss(*one) for one in found if not one[1].scales)),
    )


def write_section(page: Path, results: Mapping[str, Result]) -> None:
    """The section is the page's last."""
    page.write_text(f"{page.read_text().partition(ZOO_HEADING)[0].rstrip()}\n\n{section(results)}")
