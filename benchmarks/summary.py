"""The headline ratios of a run, as a table and as a chart."""

from pathlib import Path

from .comparison import Headlines
from .harness import print_table
from .libraries import LIBRARIES

# The chart has no background, so its ink must show on white and on black.
INK, COLOURS = "#7d8590", ("#2f81f7", "#d9822b", "#8b949e")
NO_FIGURE = "cannot"


def print_summary(headlines: Headlines) -> None:
    rows = [[job, *(_cell(ratios[library]) for library in LIBRARIES)] for job, ratios in headlines.items()]
    print_table("Time, to the baseline; for a peer, its fastest variant", ["Job and baseline", *LIBRARIES], rows)


def draw(headlines: Headlines, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    inked = dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), INK)
    # Text stays text, and the same figures give the same bytes.
    with matplotlib.rc_context(inked | {"svg.fonttype": "none", "font.sans-serif": "DejaVu Sans", "svg.hashsalt": "-"}):
        figure = Figure(figsize=(7.5, 1 + 0.7 * len(headlines)), layout="constrained")
        axes, height = figure.subplots(), 0.8 / len(LIBRARIES)
        for index, (library, colour) in enumerate(zip(LIBRARIES, COLOURS)):
            ratios = [found[library] for found in headlines.values()]
            places = [job - 0.4 + (index + 0.5) * height for job in range(len(ratios))]
            axes.barh(places, [ratio or 0 for ratio in ratios], 0.9 * height, color=colour, label=library)
            for ratio, place in zip(ratios, places):
                clear_of_line = max(ratio or 0, 1), place
                axes.annotate(_cell(ratio), clear_of_line, (4, 0), textcoords="offset points", va="center", fontsize=9)
        axes.axvline(1, color=INK, linewidth=1, linestyle="--", zorder=0, label="baseline")
        axes.set_yticks(range(len(headlines)), [job.replace(", to ", "\nto ") for job in headlines])
        axes.set_xlabel("Time, to the baseline (shorter is better)")
        axes.invert_yaxis()
        axes.margins(x=0.08, y=0.02)
        axes.tick_params(left=False)
        axes.spines[["top", "right", "left"]].set_visible(False)
        figure.legend(loc="outside upper center", ncols=1 + len(LIBRARIES), frameon=False)
        figure.savefig(path, transparent=True, metadata={"Date": None})


def _cell(ratio: float | None) -> str:
    return NO_FIGURE if ratio is None else f"{ratio:.2f}"
