"""Runs all benchmarks, or those named."""

import argparse
import importlib.metadata
import importlib.util
import time
from pathlib import Path

from . import (
    attention,
    checking,
    compiling,
    convolution,
    dispatch,
    files,
    generating,
    long_attention,
    memory,
    overlap,
    passes,
    ports,
    recurrences,
    reshard,
    scale,
    scaling,
    science,
    steps,
    whole_models,
)
from .comparison import Headlines
from .harness import describe_machine
from .libraries import PEERS, PHYSICSNEMO
from .stock_models import MODELS, matching
from .summary import draw, print_summary

BENCHMARKS = {
    "steps": steps.main,
    "ports": ports.main,
    "models": whole_models.main,
    "tracing": compiling.tracing,
    "compiling": compiling.main,
    "compiled-host": compiling.host_time,
    "generating": generating.main,
    "recurrences": recurrences.main,
    "science": science.main,
    "checking": checking.main,
    "passes": passes.main,
    "reshard": reshard.main,
    "memory": memory.main,
    "overlap": overlap.main,
    "dispatch": dispatch.main,
    "convolution": convolution.main,
    "attention": attention.main,
    "long-attention": long_attention.main,
    "files": files.main,
    "scale": scale.main,
    "scaling": scaling.main,
}
CHOICES = {
    "steps": steps.MODELS,
    "ports": ports.FAMILIES,
    "models": whole_models.ALL_MODELS,
    "passes": passes.LAYERS,
    "recurrences": recurrences.HYBRIDS,
    "science": science.cases(),
    **dict.fromkeys(("tracing", "compiling", "compiled-host"), MODELS),
}
"""The benchmarks whose rows `--models` picks from."""
CHARTED = ("steps", "ports", "models", "reshard", "dispatch", "convolution", "attention")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(BENCHMARKS))
    parser.add_argument("--quick", action="store_true", help="smaller tensors and fewer rounds: a smoke run")
    parser.add_argument(
        "--models",
        nargs="+",
        default=[],
        metavar="WORD",
        help=f"in {', '.join(CHOICES)}: only the models or layers with one of these words in their name",
    )
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="draw this run's headline ratios")
    options = parser.parse_args()
    names = options.names or [name for name in BENCHMARKS if name != "scaling"]  # which needs an extra of its own
    for name in names:
        if name not in BENCHMARKS:
            parser.error(f"no benchmark is called {name!r}; choose from {', '.join(BENCHMARKS)}")
    known = [row for name in names for row in CHOICES.get(name, ())]
    for word in options.models:
        if not matching(known, [word]):
            parser.error(f"these benchmarks have no model called {word!r}; they have {'; '.join(known) or 'none'}")
    if options.chart:
        if not set(names) & set(CHARTED):
            parser.error(f"--chart needs one of {', '.join(CHARTED)}")
        if options.chart.suffix not in (".svg", ".png") or not options.chart.parent.is_dir():
            parser.error("--chart needs a .svg or .png file in a folder that exists")
        if not importlib.util.find_spec("matplotlib"):
            parser.error('--chart needs matplotlib: pip install ".[bench]"')

    print(describe_machine())
    if PHYSICSNEMO in PEERS:
        print(f"PhysicsNeMo {importlib.metadata.version('nvidia-physicsnemo')}", flush=True)
    else:
        print('PhysicsNeMo is left out. To add it: make bench PEERS=1, or pip install ".[peers]"', flush=True)
    began = time.monotonic()
    headlines: Headlines = {}
    for name in names:
        picked = {"models": options.models} if name in CHOICES else {}
        headlines |= BENCHMARKS[name](quick=options.quick, **picked) or {}
    if headlines:
        print_summary(headlines)
    if options.chart:
        draw(headlines, options.chart)
    print(f"\nThe run took {(time.monotonic() - began) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
