"""How ShardTensors enter and leave a compiled graph."""

from shardwise._compile import boundary, graph_inputs, higher_order  # noqa: F401  # they add methods and hooks
