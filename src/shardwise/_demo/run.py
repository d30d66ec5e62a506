"""Train whole and split, and report how the two compare."""

import math
import statistics
import sys
import tempfile
from pathlib import Path

from shardwise.testing._pool import RankPool

from .field import Field, FieldError, open_field, write_waves
from .model import Splits
from .train import train_split, train_whole

# Sums are taken in another order when split, and training compounds the rounding.
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-3, 1e-6


def run_demo(path: Path | None, steps: int) -> int:
    """Train on this file, or on generated waves, and return the exit status."""
    with tempfile.TemporaryDirectory() as folder:
        if path is None:
            path = Path(folder, "waves.npy")
            write_waves(path)
        try:
            field = open_field(path)
        except FieldError as error:
            print(f"error: {error}", file=sys.stderr)
            return 2
        return compare(field, steps)


def compare(field: Field, steps: int) -> int:
    """Train both ways and return the exit status."""
    _, time, space, _ = field.shape
    splits = Splits(time=uneven_halves(time - 1), space=uneven_halves(space))
    print(f"Training a transformer to predict the next time step of a field of shape {field.shape}.")
    print("Two ranks split it unevenly: by time into {} and {} steps,".format(*splits.time), end=" ")
    print("and by space into {} and {} points.".format(*splits.space))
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
