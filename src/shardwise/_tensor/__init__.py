"""The `ShardTensor` class, the conversions between it and its pieces, and its gradients. It knows no particular op.

A ShardTensor is a wrapper without memory that has the shape and strides of the whole tensor. It holds this rank's piece
and a `Spec`. An op unwraps its operands with `to_local`, runs plain kernels, and wraps the result with `from_local`.
Each of the two is the other's backward, so autograd differentiates the op without further help.

- `core` defines the class, and `spec` its metadata. `deferred` defines the class of a split model's lazy plain tensors,
  and `scope` says whether such a model is running.
- `local` has the two conversions as ops use them. `conversions` has them as users call them, with checks, and
  `placements` and `nests` read the users' arguments.
- `materialized`, `piece_writes` and `gathered_arrays` make aliases act as in one process, or refuse.
- `backward` keeps each gradient in the layout of its tensor, and `weight_grads` sums those of plain weights.
- `copying`, `checkpoint`, `offloading` and `subclasses` connect the class to other parts of torch.
"""

# These fill in `IMPL`, or add hooks to torch.
from shardwise._tensor import backward, checkpoint, conversions, copying, offloading  # noqa: F401
from shardwise._tensor.core import ShardTensor

__all__ = ["ShardTensor"]
