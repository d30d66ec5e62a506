"""The headline ratios of a run, as a table and as a chart."""

from pathlib import Path

from .comparison import Headlines
from .harness import Ratio, print_table
from .libraries import DTENSOR, PHYSICSNEMO, SHARDWISE

# The chart has no background, so its ink must show on white and on black.
INK = "#7d8590"
COLOURS = {SHARDWISE: "#2f81f7", DTENSOR: "#d9822b", PHYSICSNEMO: "#8b949e"}
NO_FIGURE = "cannot"
GAP = 0.8
"""The space between two jobs, in bars."""


def print_summary(headlines: Headlines) -> None:
    libraries = _libraries_in(headlines)
    rows = [
        [job, *(_cell(ratios[library]) if library in ratios else "" for library in libraries)]
        for job, ratios in headlines.items()
    ]
    print_table("Time, to the baseline; for a peer, its fastest variant", ["Job and baseline", *libraries], rows)


def draw(headlines: Headlines, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    bars: dict[str, list[tuple[float, Ratio | None]]] = {library: [] for library in _libraries_in(headlines)}
    middles, heights = [], [max(len(ratios), 1.5) + GAP for ratios in headlines.values()]
    for ratios, height in zip(headlines.values(), heights):
        middles.append(sum(heights[: len(middles)]) + height / 2)
        for index, (library, ratio) in enumerate(ratios.items()):
            bars[library].append((middles[-1] + index - (len(ratios) - 1) / 2, ratio))

    inked = dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), INK)
    # Text stays text, and the same figures give the same bytes.
    with matplotlib.rc_context(inked | {"svg.fonttype": "none", "font.sans-serif": "DejaVu Sans", "svg.hashsalt": "-"}):
        figure = Figure(figsize=(8, 1 + 0.19 * sum(heights)), layout="constrained")
        axes = figure.subplots()
        for library, found in bars.items():
            places, lengths = zip(*((place, ratio or 0) for place, ratio in found))
            axes.barh(places, lengths, 0.9, color=COLOURS[library], label=library)
            for place, ratio in found:
                clear_of_line = max(ratio or 0, 1), place
                axes.annotate(_cell(ratio), clear_of_line, (4, 0), textcoords="offset points", va="center", fontsize=9)
        axes.axvline(1, color=INK, linewidth=1, linestyle="--", zorder=0, label="baseline")
        axes.set_yticks(middles, [job.replace(", to ", "\nto ") for job in headlines])
        axes.set_xlabel("Time, to the baseline: median and range (shorter is better)")
        axes.set_ylim(sum(heights), 0)
        axes.margins(x=0.3)
        axes.tick_params(left=False)
        axes.spines[["top", "right", "left"]].set_visible(False)
        figure.legend(loc="outside upper center", ncols=1 + len(bars), frameon=False)
        figure.savefig(path, transparent=True, metadata={"Date": None})


def _libraries_in(headlines: Headlines) -> list[str]:
    return [library for library in COLOURS if any(library in ratios for ratios in headlines.values())]


def _cell(ratio: Ratio | None) -> str:
    return NO_FIGURE if ratio is None else str(ratio)
