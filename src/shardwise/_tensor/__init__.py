"""The subclass, the ways to and from its local piece, and its gradients. It knows no particular op."""

# These fill in `IMPL`, or add hooks to torch.
from shardwise._tensor import backward, checkpoint, conversions, copying, offloading  # noqa: F401
from shardwise._tensor.core import ShardTensor

__all__ = ["ShardTensor"]
