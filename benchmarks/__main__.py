"""Runs all benchmarks, or those named."""

import argparse

from . import attention, convolution, dispatch, files, memory, overlap, reshard
from .harness import describe_machine

BENCHMARKS = {
    "reshard": reshard.main,
    "memory": memory.main,
    "overlap": overlap.main,
    "dispatch": dispatch.main,
    "convolution": convolution.main,
    "attention": attention.main,
    "files": files.main,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(BENCHMARKS))
    parser.add_argument("--quick", action="store_true", help="smaller tensors and fewer rounds: a smoke run")
    options = parser.parse_args()
    for name in options.names:
        if name not in BENCHMARKS:
            parser.error(f"no benchmark is called {name!r}; choose from {', '.join(BENCHMARKS)}")

    print(describe_machine(), flush=True)
    for name in options.names or BENCHMARKS:
        BENCHMARKS[name](quick=options.quick)


if __name__ == "__main__":
    main()
