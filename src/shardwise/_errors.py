"""The error type and the warning types."""


class ShardError(RuntimeError):
    """Shardwise cannot give the one-process result. The message has the cause, the shapes and the fix."""

    __module__ = "shardwise"


class GatherWarning(UserWarning):
    """An op needed a split tensor whole, so every rank received all of it."""

    __module__ = "shardwise"


class ScalingWarning(UserWarning):
    """Something large is whole on every rank, or runs on one rank alone, so more ranks will not make it cheaper."""

    __module__ = "shardwise"


class MismatchWarning(UserWarning):
    """Ranks that split one sample between them have been given different samples."""

    __module__ = "shardwise"
