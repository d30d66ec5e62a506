"""How ShardTensors enter and leave a compiled graph. Inside the graph there are only pieces and the ops of `_graph`.

`boundary.py` flattens a ShardTensor, or its gradient, into plain tensors and back, and `dynamic_dims.py` decides which
of its sizes are symbols. `caching.py` gives the graph its cache key, and `call_checks.py` wraps each call of it.
`higher_order.py` receives `torch.cond` and its kin: `control_flow.py` runs their bodies on ShardTensors, and
`control_flow_op.py` makes that one call of the graph.
"""

from shardwise._compile import boundary, caching, call_checks, higher_order  # noqa: F401  # they add hooks
