"""The subclass, the ways to and from its local piece, and its gradients. It knows no particular op."""

# The first five add methods and hooks to the class, and to torch.
from shardwise._tensor import backward, checkpoint, copying, methods, offloading  # noqa: F401
from shardwise._tensor.core import ShardTensor

__all__ = ["ShardTensor"]
