"""How ShardTensors enter and leave a compiled graph."""

from shardwise._compile import boundary, caching, errors, graph_inputs, higher_order  # noqa: F401  # they add hooks
