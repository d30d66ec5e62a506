"""The command line: `python -m shardwise demo [FIELD] [--steps N]`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from shardwise._demo.run import run_demo


def _main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m shardwise",
        description="Split a tensor over ranks, in pieces of any size, and get what one process would give.",
    )
    demo = parser.add_subparsers(title="commands", dest="command", required=True).add_parser(
        "demo",
        help="train a space-time transformer on two local ranks, beside one process",
        description="Train a compiled space-time transformer on a field that is split unevenly over two local ranks, "
        "and compare each step's loss with one process's. It needs a C++ compiler, and no torchrun.",
        epilog="The exit status is 0 if the losses match, 1 if they do not, and 2 for unusable input.",
    )
    demo.add_argument(
        "field",
        nargs="?",
        type=Path,
        metavar="FIELD",
        help="a .npy file of shape (batch, time, space, channel) (default: generated waves)",
    )
    demo.add_argument("--steps", type=int, default=20, metavar="N", help="training steps (default: %(default)s)")
    options = parser.parse_args(argv)
    if options.steps < 1:
        demo.error("--steps must be at least 1")
    return run_demo(options.field, options.steps)


if __name__ == "__main__":
    sys.exit(_main())
