"""The one error type and the one warning type."""


class ShardError(RuntimeError):
    """Shardwise cannot give the one-process result. The message has the cause, the shapes and the fix."""

    __module__ = "shardwise"


class GatherWarning(UserWarning):
    """An op needed a split tensor whole, so every rank received all of it."""

    __module__ = "shardwise"
