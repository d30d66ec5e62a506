"""The demo's command line: `python -m shardwise._demo [FIELD.npy] [--steps N]`."""

import argparse
import math
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from shardwise._testing import RankPool

from .field import Field, FieldError, open_field, write_waves
from .model import Splits
from .train import train_split, train_whole

# Sums are taken in another order when split, and training compounds the rounding.
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-3, 1e-6


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m shardwise._demo",
        description="Train a space-time transformer on two ranks, and compare it with one process.",
    )
    parser.add_argument("field", nargs="?", type=Path, help="a .npy file: (batch, time, space, channel)")
    parser.add_argument("--steps", type=int, default=20, help="training steps (default: %(default)s)")
    options = parser.parse_args(argv)
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    with tempfile.TemporaryDirectory() as folder:
        path = options.field
        if path is None:
            path = Path(folder, "waves.npy")
            write_waves(path)
        try:
            field = open_field(path)
        except FieldError as error:
            print(f"error: {error}", file=sys.stderr)
            return 2
        return compare(field, options.steps)


def compare(field: Field, steps: int) -> int:
    """Train both ways and return the exit status."""
    _, time, space, _ = field.shape
    splits = Splits(time=uneven_halves(time - 1), space=uneven_halves(space))
    print(f"Predicting the next time step of a (batch, time, space, channel) = {field.shape} field.")
    print(f"The ranks hold {splits.time} time steps to attend over space,")
    print(f"and {splits.space} points to attend over time.")
    print("Step 1 compiles the model, which can take a minute or two.", flush=True)

    expected = train_whole(field, splits, steps)
    with RankPool(2) as pool:
        histories = pool.run(train_split, field, splits, expected, timeout=None)

    for rank, history in enumerate(histories):
        for step, ((loss, _), want) in enumerate(zip(history, expected), start=1):
            if not math.isclose(loss, want, rel_tol=RELATIVE_TOLERANCE, abs_tol=ABSOLUTE_TOLERANCE):
                print(f"error: step {step}: rank {rank} has loss {loss}, one process {want}", file=sys.stderr)
                return 1
    print(f"\nThe losses match one process's, within {RELATIVE_TOLERANCE:.1%}.")
    if steps > 1:
        median = statistics.median(seconds for _, seconds in histories[0][1:])
        print(f"Median step time after compiling: {median * 1e3:.1f} ms.")
    return 0


def uneven_halves(length: int) -> tuple[int, int]:
    return length - length // 3, length // 3


if __name__ == "__main__":
    sys.exit(main())
