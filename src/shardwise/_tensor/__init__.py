"""The subclass, its bridges to local tensors, dispatch and the compile boundary. Knows no particular op."""

# `core` comes first: its methods call the other modules, which all need the class.
from shardwise._tensor.core import ShardTensor

__all__ = ["ShardTensor"]
