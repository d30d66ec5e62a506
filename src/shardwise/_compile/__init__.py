"""How ShardTensors enter and leave a compiled graph."""

from shardwise._compile import (  # noqa: F401  # they add hooks
    boundary,
    caching,
    deferred_inputs,
    errors,
    graph_inputs,
    higher_order,
)
