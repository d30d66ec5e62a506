"""How ShardTensors enter and leave a compiled graph."""

from shardwise._compile import boundary, caching, graph_inputs  # noqa: F401  # they add methods and hooks
