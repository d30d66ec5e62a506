"""The error type, the warning types, and the helper with which their messages name ranks."""

from collections.abc import Iterable


class ShardError(RuntimeError):
    """Shardwise cannot give the one-process result. The message has the cause, the shapes and the fix."""

    __module__ = "shardwise"


class GatherWarning(UserWarning):
    """An op needed a split tensor whole, so every rank received all of it."""

    __module__ = "shardwise"


class ScalingWarning(UserWarning):
    """Something large is whole on every rank, or runs on one rank alone, so more ranks will not make it cheaper."""

    __module__ = "shardwise"


def ranks_named(ranks: Iterable[int]) -> str:
    """Return the ranks in words, such as "rank 3" or "ranks 0-5, 8"."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    parts = parts if len(parts) <= 6 else [*parts[:3], "...", parts[-1]]
    return f"rank{'s' * (sum(map(len, runs)) > 1)} {', '.join(parts)}"
