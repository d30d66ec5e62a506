"""The subclass, its bridges to local tensors, dispatch and the compile boundary. Knows no particular op."""

# `core` comes first: its methods call the other modules, which all need the class.
from shardwise._tensor.core import ShardTensor

# isort: split
# These add methods and hooks to it.
from shardwise._tensor import backward, copying, graph_inputs, inplace_views  # noqa: F401

__all__ = ["ShardTensor"]
